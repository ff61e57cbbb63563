"""An ADD that needs what another attachment has: the dead give way, and the living don't."""

import shutil
from pathlib import Path

import pytest

from tests.lab.conflists import FIREWALL, PORTMAP, bridge, chained, macvlan, ports, scripted, stock, wrapped
from tests.lab.host import sh, sysctl, wait_until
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


def test_a_full_pool_stays_full_while_its_holder_lives_even_without_a_path(lab):
    holder = lab.attached(wrapped(ONE_ADDRESS))
    before = lab.state()

    with open(holder.netns):
        holder.destroy(wait=False)
        assert "no IP addresses available" in lab.add(wrapped(ONE_ADDRESS), lab.container()).error()
        assert lab.state() == before


def test_an_add_does_not_wait_for_a_dead_holder_that_a_call_is_working_on(lab):
    conflist = wrapped(ONE_ADDRESS, scripted(), timeout=60)
    dead = lab.attached(wrapped(ONE_ADDRESS, scripted(DEL={"wait_for": "/run/lab/go"})))
    dead.destroy()
    deleting = lab.start([lab.executable], lab.environment("DEL", dead), lab.netconf(conflist))
    wait_until(lambda: lab.calls("DEL"))

    reply = lab.add(conflist, lab.container())

    assert ("a call is working on it" in reply.stderr, deleting.poll()) == (True, None)
    assert "no IP addresses available" in reply.error()
    Path("/run/lab/go").touch()
    lab.finish(deleting).ok()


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


def test_a_failure_that_is_not_for_want_of_an_address_is_reported_as_it_was(lab):
    lab.attached(stock(macvlan()))
    lab.attached(wrapped(macvlan())).destroy()
    sh("ip link set lan0 down name lan9")

    assert "Link not found" in lab.add(wrapped(macvlan()), lab.container()).error()
    assert lab.records() == []


def test_a_dead_record_that_cannot_be_removed_does_not_keep_a_failing_add_trying(lab):
    lab.attached(wrapped(macvlan())).destroy()
    sh("mount", "--bind", *lab.records() * 2)
    sh("ip link set lan0 down name lan9")

    assert "Link not found" in lab.add(wrapped(macvlan()), lab.container(), prefix=["timeout", "20"]).error()
