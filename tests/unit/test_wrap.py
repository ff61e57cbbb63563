"""wrap's decisions. tests/cli/test_wrap.py runs what it prints."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cni_order.commands.conflist.loading import interpret
from cni_order.commands.conflist.wrapping import wrap
from cni_order.spec.errors import CniError
from tests.lab.conflists import FIREWALL, PORTMAP, bridge, macvlan, stock, wrapped


def wrapping(document, file="net.conflist", host_link=False, chained=False, allow=()):
    data = document if isinstance(document, bytes) else json.dumps(document).encode()
    return wrap(file, data, host_link=host_link, chained=chained, allow=allow)


def rewritten(*args, **keys):
    return json.loads(wrapping(*args, **keys).text)


def test_plugins_become_delegates_and_their_capabilities_the_wrappers():
    shaping = {"type": "bandwidth", "capabilities": {"bandwidth": True, "unwanted": False}}

    assert rewritten({**stock(bridge(), PORTMAP, shaping), "disableCheck": True, "_note": "é"}) == {
        "cniVersion": "1.0.0",
        "name": "net",
        "disableCheck": True,
        "_note": "é",
        "plugins": [
            {
                "type": "cni-order",
                "capabilities": {"portMappings": True, "bandwidth": True, "ips": True},
                "delegates": [bridge(), PORTMAP, shaping],
            }
        ],
    }


KEYS = st.sampled_from(["name", "Name", "cniVersion", "cniversion", "mtu", "delegates", "primary", "plugins", "x"])
PLUGINS = st.lists(
    st.dictionaries(KEYS, st.sampled_from(["0.3.1", "other", 7, [], {}])).map(lambda keys: {"type": "vendor", **keys}),
    min_size=1,
    max_size=3,
)


@given(PLUGINS, st.booleans())
def test_each_plugin_is_sent_what_it_was_sent_before_and_wrapping_again_changes_nothing(plugins, chained):
    before = json.dumps(stock(*plugins)).encode()

    after = wrapping(before, chained=chained).text

    bare, ours = (interpret("net.conflist", data) for data in (before, after.encode()))
    assert (ours.problems, len(ours.ours)) == ([], 1)
    assert [(d.config, d.version) for d in ours.members] == [(d.config, d.version) for d in bare.members]
    assert wrapping(after.encode()).text == after


def test_one_plugins_file_becomes_a_list_under_its_name():
    done = wrapping({"cniVersion": "0.3.1", "name": "lan", **macvlan()}, "lan.conf", host_link=True)

    entry = {"type": "cni-order", "hostLink": {"allow": []}, "delegates": [macvlan()]}
    assert json.loads(done.text) == stock(entry, name="lan", version="0.3.1")
    assert done.needs_list_suffix


def test_only_a_link_that_wrap_adds_comes_with_a_word_about_the_hosts_ports():
    def says_so(document, **keys):
        return any("no port of the host" in line for line in wrapping(document, **keys).advice)

    assert says_so(stock(macvlan()), host_link=True)
    assert not says_so(stock(macvlan()))
    assert not says_so(wrapped(macvlan(), hostLink={"allow": []}), host_link=True)


@pytest.mark.parametrize("document", [macvlan(), {"plugins": [macvlan(name="own")]}])
def test_a_file_without_a_name_or_a_version_stays_without(document):
    assert rewritten(document, "net.conf") == {"plugins": [{"type": "cni-order", "delegates": [macvlan()]}]}


def test_chained_leaves_the_plugins_as_they_are():
    plugins = [bridge(name="own", ifname="x"), PORTMAP]

    assert rewritten(stock(*plugins), chained=True) == stock(
        *plugins, {"type": "cni-order", "capabilities": PORTMAP["capabilities"]}
    )


@pytest.mark.parametrize(
    ("link", "keys"),
    [
        (None, {}),
        (None, {"chained": True}),
        ({"allow": ["80/tcp"]}, {"host_link": True}),
        ({"allow": ["080/TCP", "icmp"]}, {"host_link": True, "allow": ["icmp", "80/tcp"]}),
        ({"allow": "any"}, {"host_link": True, "allow": ["any"]}),
    ],
)
def test_a_file_that_has_what_is_asked_for_comes_back_as_it_is(link, keys):
    text = json.dumps(wrapped(macvlan(), hostLink=link), indent="\t")

    assert wrapping(text.encode(), **keys).text == text


@pytest.mark.parametrize(
    "before", [stock(macvlan()), wrapped(macvlan()), stock(macvlan(), {"type": "cni-order"})], ids=str
)
def test_a_bare_wrapped_or_chained_file_gets_the_link_once(before):
    asked = {"host_link": True, "allow": ["8500/tcp", "icmp", "8500/tcp"]}

    after = wrapping(before, **asked)

    (entry,) = json.loads(after.text)["plugins"]
    assert (entry["hostLink"], entry["delegates"], after.advice) == ({"allow": ["8500/tcp", "icmp"]}, [macvlan()], [])
    assert wrapping(after.text.encode(), **asked).text == after.text


def test_a_chained_file_keeps_its_settings_and_later_plugins_when_it_gets_a_link():
    ours = {"type": "cni-order", "logLevel": "info", "capabilities": {"dns": True}}

    entry, last = rewritten(stock(macvlan(), PORTMAP, ours, {"type": "tuning"}), host_link=True)["plugins"]

    assert (entry["logLevel"], entry["delegates"], last) == ("info", [macvlan(), PORTMAP], {"type": "tuning"})
    assert entry["capabilities"] == {"dns": True, "portMappings": True, "ips": True}


def test_allow_replaces_a_links_list_keeps_its_other_keys_and_says_what_it_closes():
    done = wrapping(wrapped(macvlan(), HostLink={"Allow": ["22/tcp"], "mtu": 1400}), host_link=True, allow=["53/udp"])

    assert json.loads(done.text) == wrapped(macvlan(), hostLink={"allow": ["53/udp"], "mtu": 1400})
    assert done.advice == ["--allow replaces the link's list, which no longer has 22/tcp"]


@pytest.mark.parametrize("plugins", [[macvlan()], wrapped(macvlan())["plugins"]], ids=["bare", "wrapped"])
def test_how_a_file_was_saved_makes_no_difference(plugins):
    clean = json.dumps(stock(*plugins), indent=2).encode()

    assert wrapping(b"\xef\xbb\xbf" + clean.replace(b"\n", b"\r\n") + b"\r\n\r\n").text == wrapping(clean).text


@pytest.mark.parametrize(
    ("file", "document", "manager"),
    [
        ("87-podman.conflist", stock(bridge()), "podman"),
        ("web.conflist", stock(bridge(bridge="cni-podman1")), "podman"),
        ("web.conflist", {**stock(macvlan()), "args": {"podman_labels": {}}}, "podman"),
        ("web.conflist", stock(bridge(), {"type": "dnsname"}), "podman"),
        ("web.conflist", {**stock(bridge()), "nerdctlID": "1f"}, "nerdctl"),
        ("web.conflist", stock(bridge(bridge="nerdctl0")), "nerdctl"),
        ("web.conflist", stock(bridge(), FIREWALL), None),
    ],
)
def test_a_network_that_its_runtime_reads_back_is_chained(file, document, manager):
    done = wrapping(document, file)

    if manager:
        assert done.text == wrapping(document, file, chained=True).text
        assert f"in chained mode, so that {manager} still sees" in done.advice[0]
    else:
        assert (json.loads(done.text)["plugins"][0]["type"], done.advice) == ("cni-order", [])


def test_a_host_link_on_such_a_network_takes_delegates():
    done = wrapping(stock(macvlan()), "podman-lan.conflist", host_link=True)

    assert json.loads(done.text)["plugins"][0]["delegates"] == [macvlan()]
    assert "podman can't see a wrapped network's subnet" in done.advice[0]


@pytest.mark.parametrize(
    ("document", "keys", "cause"),
    [
        (stock({"type": "bond", "ifName": "bond0"}), {}, r"plugins\[0\].ifname: .*use --chained"),
        (stock({"type": "multus"}), {}, r"plugins\[0\].type: Multus .*wrap those networks instead"),
        ({"name": "multus-cni-network", "type": "multus-shim"}, {}, "wrap those networks instead"),
        (stock(bridge()), {"host_link": True}, "the host is already the gateway"),
        (wrapped(bridge()), {"host_link": True}, "the host is already the gateway"),
        (stock({"type": "cni-order"}), {"host_link": True}, "delegates"),
        (stock(macvlan(ipam={})), {"host_link": True}, "no IPv4 or IPv6 address"),
        (stock(macvlan(args=[])), {}, "args: must be an object"),
        (stock(macvlan(), {"mtu": 1}), {}, r"plugins\[1\].type: is missing"),
        (stock(), {}, "plugins: is missing or empty"),
        (stock(macvlan(), name="a b"), {}, "name: "),
        (b'{"type": "ptp", "mtu": 1, "mtu": 2}', {}, "mtu: stands twice"),
        (b'{"type": "ptp",}', {}, "a trailing comma"),
        (b'{"type": "ptp", "x": %s}' % (b"[" * 300 + b"]" * 300), {}, "nested too deeply"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_would_not_work_wrapped_is_refused_with_its_cause(document, keys, cause):
    with pytest.raises(CniError, match=cause):
        wrapping(document, **keys)
