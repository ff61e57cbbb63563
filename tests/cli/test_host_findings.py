"""Where a sound conflist can't work on this host, or the host keeps a sound container from working or stopping."""

import re
import socket
import subprocess

import pytest

from tests.lab.conflists import PORTMAP, bridge, job, macvlan, ports, ptp, stock, wrapped
from tests.lab.host import HOME, saved, sh, sysctl
from tests.lab.traffic import ask

ROUTER = "192.168.50.254"


def alarms(lab, *command):
    """The errors and warnings of a command."""
    findings = lab.cli(*command, "--json").json["findings"]
    return [finding for finding in findings if finding["severity"] in ("error", "warning")]


def doctor(lab):
    return alarms(lab, "doctor", "--conf-dir", HOME)


def ids(findings):
    return [finding["id"] for finding in findings]


def leasing(subnet, **keys):
    return {"type": "host-local", "subnet": subnet, **keys}


SUBNETS = {
    "a bridge on the router's half of the LAN": (bridge(ipam=leasing("192.168.50.128/25")), True),
    "ptp with the router as its gateway": (ptp(ipam=leasing("192.168.50.0/24", gateway=ROUTER)), True),
    "ptp on a part of the LAN": (ptp(ipam=leasing("192.168.50.128/25")), False),
    "a bridge within a VPN's route": (bridge(), False),
    "a bridge that is no gateway": (bridge(isGateway=False, ipMasq=False, ipam=leasing("192.168.50.128/25")), False),
}


@pytest.mark.parametrize("case", SUBNETS)
def test_subnets_overlap_is_given_just_where_the_host_loses_its_router(lab, servers, case):
    plugin, is_lost = SUBNETS[case]
    sh(f"ip route add default via {ROUTER}"), sh("ip route add 10.0.0.0/8 dev lan0")
    servers.listen(lab.lan.netns, 443)
    expected = ["subnets-overlap"] if is_lost else []
    assert ids(alarms(lab, "validate", saved(wrapped(plugin)))) == expected
    assert doctor(lab) == []  # A file that nobody uses does no harm.

    lab.attached(wrapped(plugin, probe=0))

    assert (set(ids(doctor(lab))), not ask(None, ROUTER, 443, timeout=0.5)) == (set(expected), is_lost)


def test_subnets_overlap_is_given_for_an_adopted_network_that_has_no_conflist(lab):
    conflist = stock(bridge(ipam=leasing("192.168.0.0/16")))
    lab.cache(conflist, lab.attached(conflist))
    lab.cli("adopt", "net").ok()

    (finding,) = doctor(lab)

    assert (finding["id"], finding["network"]) == ("subnets-overlap", "net")
    assert "plugins[0].ipam.subnet: 192.168.0.0/16 overlaps 192.168.50.0/24 on this host's lan0" in finding["message"]


@pytest.mark.parametrize("plugin", [bridge, ptp])
def test_the_setting_that_disables_ipv6_is_named(lab, plugin):
    sysctl("net.ipv6.conf.all.disable_ipv6", 1)
    conflist = wrapped(plugin(dual=True))
    assert alarms(lab, "validate", saved(wrapped(plugin()))) == []
    assert alarms(lab, "validate", saved(wrapped(macvlan(dual=True)))) == []
    assert "disable_ipv6" in lab.add(conflist, lab.container()).error()

    (finding,) = alarms(lab, "validate", saved(conflist))
    assert (finding["id"], ids(doctor(lab))) == ("ipv6-disabled", ["ipv6-disabled"])
    sysctl(re.search(r"set (\S+) = 0", finding["remedy"])[1], 0)

    assert alarms(lab, "validate", saved(conflist)) == [] and len(lab.attached(conflist).addresses()) == 2


def test_a_master_that_is_a_bridges_port_gives_way_to_the_bridge(lab):
    sh("ip link add outer up type bridge"), sh("ip link set lan0 master outer")
    (finding,) = alarms(lab, "validate", saved(wrapped(macvlan())))
    assert (finding["id"], finding["remedy"]) == ("master-conflict", "name outer instead")
    assert lab.add(wrapped(macvlan()), lab.container()).status == 1

    mended = wrapped(macvlan(master="outer"))

    assert alarms(lab, "validate", saved(mended)) == [] and lab.attached(mended)


@pytest.mark.parametrize("length", [0, 100], ids=["empty", "cut short"])
def test_a_cache_entry_that_a_power_cut_broke_is_named_also_once_the_record_is_gone(lab, length):
    conflist = wrapped(bridge())
    container = lab.attached(conflist, **job("web"))
    entry = lab.cache(conflist, container)
    assert doctor(lab) == []
    entry.write_text(entry.read_text()[:length])

    (finding,) = doctor(lab)
    assert (finding["id"], finding["containerID"], finding["workload"]) == ("cache-unusable", container.id, "web/group")
    container.destroy()
    lab.cli("cleanup").ok()

    (finding,) = doctor(lab)
    assert str(entry) in finding["message"]
    sh(re.match(r"Run (rm \S+),", finding["remedy"])[1])
    assert doctor(lab) == []


def test_a_port_that_nerdctl_only_holds_open_hides_nothing(lab):
    lab.attached(wrapped(bridge(), PORTMAP), runtime=ports(8080))
    with socket.create_server(("", 8080)) as held:
        holder = subprocess.Popen(["sleep", "infinity"], pass_fds=[held.fileno()])
        while_shared = ids(doctor(lab))
    try:
        assert (while_shared, doctor(lab)) == (["port-shadows-host"], [])
    finally:
        holder.kill()
        holder.wait()
