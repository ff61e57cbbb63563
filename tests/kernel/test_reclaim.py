"""An ADD that needs what another attachment has: the dead give way, and the living don't."""

import shutil
from pathlib import Path

import pytest

from cni_order.records.locks import Locks
from tests.lab.conflists import FIREWALL, PORTMAP, bridge, chained, macvlan, ports, scripted, stock, wrapped
from tests.lab.host import DATA_DIR, HOME, sh, sysctl, wait_until
from tests.lab.traffic import reaches

LEASES = Path("/var/lib/cni/networks/net")
ONE_ADDRESS = bridge(ipam={"type": "host-local", "subnet": "10.88.0.0/30"})
FIXED = {"type": "static", "addresses": [{"address": "192.168.50.77/24"}]}
WANTING_THE_SAME = {
    "a pool of one": (wrapped(ONE_ADDRESS, FIREWALL, PORTMAP), {}),
    "a second chain's pool": (wrapped(macvlan(), {**ONE_ADDRESS, "ifname": "aux0"}), {}),
    "IP=": (wrapped(bridge(), FIREWALL), {"CNI_ARGS": "IgnoreUnknown=1;IP=10.88.0.7"}),
    "the ips capability": (wrapped(bridge(capabilities={"ips": True})), {"runtime": {"ips": ["10.88.0.7/16"]}}),
    "static, with a host link": (wrapped(macvlan(ipam=FIXED), FIREWALL, hostLink={}), {}),
}


@pytest.mark.parametrize("case", WANTING_THE_SAME)
def test_an_add_takes_its_address_from_a_dead_holder(lab, case):
    conflist, keys = WANTING_THE_SAME[case]
    dead = lab.attached(conflist, **keys)
    dead.destroy()

    new = lab.attached(conflist, **keys)

    assert [item for item in lab.state() if dead.id in item] == []
    assert len(lab.records()) == 1
    lab.check(conflist, new).ok()


def test_a_third_partys_ipam_may_say_in_its_own_words_that_its_pool_is_full(lab):
    plugin = HOME / "plugins/other-ipam"
    plugin.write_text("""#!/bin/sh\n/usr/lib/cni/host-local >/run/lab/out && exec cat /run/lab/out
echo '{"code": 999, "msg": "none to spare"}'; exit 1\n""")
    plugin.chmod(0o755)
    conflist = wrapped(bridge(ipam={"type": "other-ipam", "subnet": "10.88.0.0/30"}))
    lab.attached(conflist).destroy()

    assert lab.attached(conflist).addresses() == ["10.88.0.2"]


def test_a_full_pool_stays_full_while_its_holder_lives_even_without_a_path(lab):
    holder = lab.attached(wrapped(ONE_ADDRESS))
    before = lab.state()

    with open(holder.netns):
        holder.destroy(wait=False)
        assert "no IP addresses available" in lab.add(wrapped(ONE_ADDRESS), lab.container()).error()
        assert lab.state() == before


def test_as_many_adds_together_as_a_full_pool_has_dead_holders_all_start(lab):
    pool = {"type": "host-local", "subnet": "10.88.0.0/24", "rangeStart": "10.88.0.2", "rangeEnd": "10.88.0.9"}
    conflist = wrapped(bridge(ipam=pool), FIREWALL)
    for dead in [lab.attached(conflist) for _ in range(8)]:
        dead.destroy()
    containers = [lab.container() for _ in range(8)]

    adding = [lab.start([lab.executable], lab.environment("ADD", one), lab.netconf(conflist)) for one in containers]

    assert len({lab.finish(child).ok()["ips"][0]["address"] for child in adding}) == 8
    assert {path.parent.name for path in lab.records()} == {one.id for one in containers}


def test_a_dead_holder_that_another_call_lets_go_of_is_tried_again(lab):
    """A call that tears down several holds each only in its turn. strace makes the ADD linger after each warning."""
    (log := HOME / "log").touch()
    conflist = wrapped(ONE_ADDRESS, logFile=str(log))
    (dead := lab.attached(conflist)).destroy()
    lingering = ["strace", "-o/dev/null", "-P", log, "-einject=write:delay_exit=500000", lab.executable]

    with Locks(str(DATA_DIR), 1).container(dead.id):
        adding = lab.start(lingering, lab.environment("ADD", lab.container()), lab.netconf(conflist))
        wait_until(lambda: log.read_text().count("a call is working on it") == 2, longest_pause=0.01)

    assert lab.finish(adding).ok()["ips"][0]["address"] == "10.88.0.2/30"


@pytest.mark.parametrize("content", [b"", bytes(70)], ids=["empty", "zeros"])
@pytest.mark.parametrize("taker", ["cleanup", "DEL", "another's ADD", "its own ADD"])
def test_a_lease_that_a_power_cut_emptied_goes_with_its_record(lab, taker, content):
    conflist = wrapped(ONE_ADDRESS, FIREWALL)
    dead = lab.attached(conflist)
    dead.destroy()
    (LEASES / "10.88.0.2").write_bytes(content)

    if taker in ("cleanup", "DEL"):
        (lab.cli("cleanup") if taker == "cleanup" else lab.delete(conflist, dead)).ok()
        assert [item for item in lab.state() if "10.88.0.2" in item] == []

    assert lab.attached(conflist, dead.id if taker == "its own ADD" else None).addresses() == ["10.88.0.2"]


@pytest.mark.parametrize("holder", [wrapped, stock])
def test_an_empty_lease_stays_if_its_address_has_passed_to_a_live_container(lab, holder):
    dead = lab.attached(wrapped(ONE_ADDRESS))
    saved = {path: path.read_bytes() for path in lab.records()}
    lab.delete(wrapped(ONE_ADDRESS), dead).ok()
    dead.destroy()
    lab.attached(holder(ONE_ADDRESS))
    for path, record in saved.items():
        path.parent.mkdir()
        path.write_bytes(record)
    (LEASES / "10.88.0.2").write_bytes(b"")

    lab.cli("cleanup").ok()

    assert (LEASES / "10.88.0.2").exists()


@pytest.mark.parametrize("mode", ["wrapped", "chained"])
def test_a_host_port_of_a_dead_holder_reaches_the_new_container(lab, backend, servers, mode):
    plugins = (bridge(default=True), PORTMAP)
    conflist = wrapped(*plugins) if mode == "wrapped" else chained(*plugins, capabilities={"portMappings": True})
    sysctl("net.ipv4.ip_forward", 1)
    lab.attached(conflist, runtime=ports(8080)).destroy()

    new = lab.attached(conflist, runtime=ports(8080))

    servers.listen(new.netns, 80)
    assert reaches(lab.lan.netns, "192.168.50.1", 8080, timeout=2) == "192.168.50.254"


def test_two_live_containers_on_one_host_port_get_a_warning_that_names_the_other(lab):
    conflist = wrapped(bridge(), PORTMAP)

    def add(container_id, host_ip):
        mapping = {"HostPort": 8080, "ContainerPort": 80, "Protocol": "tcp", "HostIP": host_ip}
        reply = lab.add(conflist, lab.container(container_id), runtime={"portMappings": [mapping]})
        reply.ok()
        return reply.stderr

    assert (add("first", "192.168.50.1"), add("elsewhere", "127.0.0.1")) == ("", "")
    warned = add("second", "192.168.50.1")
    assert (warned.count("net/first/eth0 maps host port 8080/tcp"), "elsewhere" in warned) == (1, False)


@pytest.mark.parametrize("plugin", [bridge(), macvlan()], ids=["bridge", "macvlan"])
@pytest.mark.parametrize("asked", [False, True])
def test_an_address_whose_lease_was_lost_under_a_live_holder_is_refused(lab, plugin, asked):
    conflist = wrapped(plugin, FIREWALL, PORTMAP)
    holder = lab.attached(conflist, "holder", runtime=ports(8080))
    shutil.rmtree(LEASES)
    before, container = lab.state(), lab.container()
    args = f"IgnoreUnknown=1;IP={holder.addresses()[0]}" if asked else None

    assert "net/holder/eth0 still has it" in lab.add(conflist, container, CNI_ARGS=args).error(7)
    lab.delete(conflist, container).ok()

    assert (lab.state(), container.links()) == (before, [])


def test_the_same_address_is_let_in_on_another_master_or_from_another_ipam(lab):
    lab.uplink("lan1")
    lab.attached(wrapped(macvlan(start=77)))
    others = (wrapped(macvlan(start=77, master="lan1"), name="b"), wrapped(macvlan(ipam=FIXED), name="c"))

    assert [lab.attached(conflist).addresses() for conflist in others] == [["192.168.50.77"]] * 2


def test_a_failure_that_is_not_for_want_of_an_address_is_not_tried_again(lab):
    for dead in [lab.attached(wrapped(macvlan())) for _ in range(7)]:
        dead.destroy()
    conflist = wrapped(macvlan(master="lan9"), logLevel="debug")

    reply = lab.add(conflist, lab.container())

    assert "Link not found" in reply.error()
    assert (reply.stderr.count("ADD delegates[0]"), len(lab.records())) == (1, 7)


def test_only_the_dead_holder_of_the_address_that_is_asked_for_could_make_room(lab):
    lab.attached(stock(bridge()))
    lab.attached(wrapped(bridge(), scripted())).destroy()

    reply = lab.add(wrapped(bridge()), lab.container(), CNI_ARGS="IgnoreUnknown=1;IP=10.88.0.2")

    assert ("is not available" in reply.error(), lab.calls("DEL")) == (True, [])


def test_a_dead_record_that_cannot_be_removed_does_not_keep_a_failing_add_trying(lab):
    lab.attached(wrapped(ONE_ADDRESS)).destroy()
    sh("mount", "--bind", *lab.records() * 2)
    (LEASES / "10.88.0.2").write_text("another\r\neth0")

    reply = lab.add(wrapped(ONE_ADDRESS), lab.container(), prefix=["timeout", "60"])

    assert "no IP addresses available" in reply.error()
