"""The host link's pure parts: its keys, its record, and the guard's programs, run here on made-up frames."""

import ipaddress
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cni_order.config.services import read_service
from cni_order.config.settings import read_settings
from cni_order.hostlink import guard, policy
from cni_order.hostlink.plan import make_plan, numbered
from cni_order.records.link import link_from_json
from cni_order.spec.addresses import Cidr
from cni_order.spec.errors import CniError
from cni_order.spec.value import replace

PRIMARY = [Cidr.parse("10.60.0.100/24"), Cidr.parse("fd00:60::100/64")]
OWN = {4: "10.60.0.100", 6: "fd00:60::100"}
FIXED = {4: "169.254.1.1", 6: "fd63:6e69:6f72::1"}


def settings(**link):
    return read_settings({"delegates": [{"type": "macvlan"}], "hostLink": link}, "net", "1.0.0", "eth0")


def plan(**link):
    read = settings(**link)
    read.problems.check()
    of_host = [Cidr.host(ip) for ip in ("10.60.0.5", "10.61.0.5", "fd00:60::5", "a3c::")]
    return make_plan(read.host_link, PRIMARY, 1500, False, of_host)


@pytest.mark.parametrize(
    ("link", "cause"),
    [
        ({"services": ["8500/tcp"]}, "must be an object"),
        ({"services": {"8500": "127.0.0.1:8500"}}, "must be one port"),
        ({"services": {"1-2/tcp": "127.0.0.1:8500"}}, "must be one port"),
        ({"services": {"icmp": "127.0.0.1:8500"}}, "must be one port"),
        *(
            ({"services": {"1/tcp": target}}, "must be like")
            for target in (8500, None, "127.0.0.1", "localhost:1", "127.0.0.1:0", "fd00::1:1", "[1.1.1.1]:1", ":1")
        ),
        ({"services": {"1/tcp": "127.0.0.1:1\n-j ACCEPT"}}, "must be like"),
        ({"services": {"1/tcp": "127.0.0.1:\u0661"}}, "must be like"),
        ({"services": {"1/tcp": "[::1]:1"}}, "can't redirect to ::1"),
        ({"services": {"1/tcp": "0.0.0.0:1"}}, "must be unicast"),
        ({"services": {"1/tcp": "127.0.0.1:1", "01/TCP": "127.0.0.1:2"}}, "given twice"),
        ({"services": {"1/tcp": "127.0.0.1:1"}, "addresses": ["fd00::1"]}, "no such address"),
        ({"services": {f"{n + 1}/tcp": "127.0.0.1:1" for n in range(257)}}, "the limit is 256"),
        *(({"allow": given}, 'must be a list or "any"') for given in ("all", "22/tcp", True, {})),
        ({"allow": ["any"]}, "must be like"),
        ({"from": ["10.88.0.1"]}, "must be a CIDR"),
        ({"clientAddress": True}, "must be a string"),
        *(({"ifname": name}, "means something else to the kernel") for name in ("all", "default", "h%d")),
        ({"backend": "nft"}, "must be one of auto, iptables, nftables"),
    ],
)
def test_a_bad_setting_is_named(link, cause):
    (problem,) = settings(**link).problems

    assert cause in problem.msg and problem.msg.startswith("hostLink.")


FULL = {
    "allow": ["icmp", "80/tcp"],
    "services": {"53/udp": "127.0.0.1:8600", "80/tcp": "[fd00::5]:8080"},
    "routes": ["10.9.0.0/24", "10.8.0.0/24"],
    "from": ["10.88.0.0/16"],
    "clientAddress": "keep",
}


def test_a_record_keeps_the_whole_plan_and_one_with_only_the_first_keys_stays_as_it_was():
    written = plan(**FULL).to_json()
    released = {
        key: written[key] for key in ("ifname", "mtu", "container", "fixed", "host", "routes", "allow", "mapsPorts")
    }

    assert link_from_json(written).to_json() == written
    assert (written["host"], written["services"]) == (["10.60.0.5/32", "fd00:60::5/128"], FULL["services"])
    assert link_from_json(released).to_json() == released and link_from_json(released).is_outdated
    with pytest.raises(ValueError, match="must be like"):
        link_from_json({**written, "services": {"53/udp": "1.1.1.1:1; flush ruleset"}})


def test_the_number_of_a_plan_is_the_same_in_every_release_and_tells_settings_apart():
    full = plan(**FULL)
    others = [plan(**{k: v for k, v in FULL.items() if k != key}) for key in FULL] + [plan(**{**FULL, "allow": "any"})]
    others += [replace(full, host=()), replace(full, fixed=full.fixed[:1])]
    others += [replace(full, services=(full.services[0], read_service("80/tcp", "[fd00::5]:8081")))]

    assert numbered(full).group == 0x77CF5317
    assert numbered(replace(full, routes=full.routes[::-1], container=(), mtu=9000)).group == numbered(full).group
    assert len({numbered(one).group for one in (full, *others)}) == 1 + len(others)


ALLOWED, DROPPED, LEFT_TO_THE_RULES = 0, 2, 0xFFFFFFFF


def passes(program, frame, mark=0):
    return verdict(program, frame, mark) != DROPPED


def verdict(program, frame, mark=0):
    """A classic BPF machine, as far as the guard uses one."""
    steps, place, a, x, memory = list(struct.iter_unpack("=HBBI", program)), 0, 0, 0, {}
    while True:
        code, yes, no, k = steps[place]
        place += 1
        if code == 0x06:
            return k
        if code & 7 == 5:
            holds = {0x05: None, 0x15: a == k, 0x25: a > k, 0x35: a >= k, 0x45: a & k != 0}[code]
            place += k if holds is None else yes if holds else no
        elif code == 0x02:
            memory[k] = a
        elif code in (0x01, 0xB1):
            x = k if code == 0x01 else 4 * (frame[k] & 15)
        elif code in (0x60, 0x54):
            a = memory[k] if code == 0x60 else a & k
        else:
            start = k + x * (code & 0x40 > 0)
            a = mark if k > 1 << 31 else int.from_bytes(frame[start : start + {0: 4, 8: 2, 16: 1}[code & 24]], "big")


def frame(source, destination, port=1, flags=0x10, options=0, fragment=0, protocol=6):
    ends = b"".join(ipaddress.ip_address(one).packed for one in (source, destination))
    tcp = struct.pack("!HH9xB6x", port, port, flags)
    if len(ends) == 8:
        return (
            struct.pack("!12xHB5xHxB2x", 0x0800, 0x45 + options, fragment, protocol) + ends + bytes(4 * options) + tcp
        )
    return struct.pack("!12xH6xBx", 0x86DD, protocol) + ends + tcp


@given(st.sampled_from([4, 6]).flatmap(lambda v: st.ip_addresses(v=v)), st.data())
def test_the_guard_passes_just_the_addresses_of_a_route(address, data):
    network = ipaddress.ip_network((address, data.draw(st.integers(1, address.max_prefixlen))), strict=False)
    other = type(address)(int(address) ^ 1 << data.draw(st.integers(0, address.max_prefixlen - 1)))
    routed, own = replace(plan(), routes=(Cidr.parse(str(network)),)), OWN[address.version]

    for one in (address, other):
        assert passes(guard.ingress(routed), frame(own, one)) == (one in network and one.packed[::4] != b"\x7f")
        assert passes(guard.egress(routed), frame(one, own)) == (one in network)
        assert not passes(guard.ingress(routed), frame(one, FIXED[address.version]))


@given(st.lists(st.tuples(st.integers(1, 40), st.integers(0, 5)), max_size=8), st.integers(1, 46), st.integers(0, 10))
def test_the_guard_passes_a_syn_ack_just_from_an_allowed_port_or_with_our_mark(spans, port, options):
    program = guard.egress(plan(allow=[f"{first}-{first + more}/tcp" for first, more in spans] + [f"{port}/udp"]))

    for version in (4, 6):
        syn_ack, other = (frame(FIXED[version], OWN[version], port, flags, options) for flags in (0x52, 0x02))
        assert passes(program, syn_ack) == any(first <= port <= first + more for first, more in spans)
        assert passes(program, syn_ack, policy.STAMP) and passes(program, other)


@given(st.integers(0, 2**32 - 1))
def test_the_guard_believes_our_whole_mark_and_no_other(mark):
    program, syn_ack = guard.egress(plan(allow=[])), frame(FIXED[4], OWN[4], 22, 0x12)

    assert (passes(program, syn_ack, mark), passes(program, syn_ack, policy.STAMP)) == (mark == policy.STAMP, True)


@given(st.lists(st.tuples(st.integers(1, 9), st.sampled_from(["tcp", "udp"]))), st.integers(1, 9), st.integers(0, 255))
def test_only_an_allowed_port_is_reached_unjudged(allow, port, protocol):
    program = guard.ingress(plan(allow=[f"{number}/{name}" for number, name in allow]))

    for version in (4, 6):
        for number, name in ((6, "tcp"), (17, "udp"), (protocol, {6: "tcp", 17: "udp"}.get(protocol))):
            if (version, number) not in ((4, 1), (6, 58), (6, 44)):
                found = verdict(program, frame(OWN[version], FIXED[version], port, flags=2, protocol=number))
                assert found == (ALLOWED if (port, name) in allow else LEFT_TO_THE_RULES)


def test_what_could_hide_its_port_or_its_flags_is_left_to_the_rules():
    program, v4, v6 = guard.ingress(plan(allow=["1/tcp", "1/udp"])), (OWN[4], FIXED[4]), (OWN[6], FIXED[6])
    plain = [frame(*v4, port=22), frame(*v6, port=22, flags=0x12), frame(*v4, protocol=17, fragment=0x2000)]
    unusual = [frame(*v4, fragment=0x2000), frame(*v4, protocol=17, fragment=1), frame(*v4, options=1)]
    unusual += [frame(*v6, protocol=60), frame(*v6, port=6 << 8, protocol=44), frame(*v6, port=17 << 8, protocol=44)]

    assert [verdict(program, one) for one in plain + unusual] == [ALLOWED] * 3 + [LEFT_TO_THE_RULES] * 6


def test_with_keep_the_guard_passes_replies_to_anybody_but_nothing_that_could_be_a_syn():
    program, v4, v6 = guard.ingress(plan(clientAddress="keep")), (OWN[4], "192.0.2.1"), (OWN[6], "2001:db8::1")
    replies = [frame(*ends, **keys) for ends in (v4, v6) for keys in ({"flags": 0x12}, {"protocol": 17})]
    hidden = [frame(*v4, fragment=0x2000), frame(*v4, flags=2, options=3), frame(*v6, flags=2), frame(*v6, protocol=60)]

    assert [passes(program, one) for one in replies + hidden] == [True] * 4 + [False] * 4
    assert not passes(program, frame(*v6, port=6 << 8, protocol=44))
    assert passes(program, frame(*v6, port=17 << 8, protocol=44))


def test_the_longest_lists_fit_into_the_kernels_limit():
    longest = plan(allow=[f"{2 * n + 1}/tcp" for n in range(256)], routes=[f"fd00::{n:x}0/127" for n in range(256)])

    assert guard.fits(longest)
    with pytest.raises(CniError, match="addresses are too many"):
        numbered(replace(longest, host=tuple(Cidr.host(f"fd00:60::1:{n:x}") for n in range(100))))
