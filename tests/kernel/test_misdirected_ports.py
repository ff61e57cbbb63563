"""A saved firewall brings back a dead container's host port, and its address has passed to one that wants no port."""

from pathlib import Path

import pytest

from tests.lab.conflists import FIREWALL, PORTMAP, bridge, chained, native, ports, stock, wrapped
from tests.lab.host import sh, sysctl
from tests.lab.reloads import troubles
from tests.lab.tools import newest_plugins
from tests.lab.traffic import is_refused, open_socket, reaches

HOSTS, CLIENTS = ("192.168.50.1", "fd00:50::1"), ("192.168.50.254", "fd00:50::254")
BRIDGE = bridge(dual=True, default=True)
PLUGINS = (BRIDGE, FIREWALL, PORTMAP)
NETWORKS = {
    "wrapped": wrapped(*PLUGINS),
    "legacy": wrapped(*PLUGINS),
    "native": wrapped(*native(BRIDGE, PORTMAP)),
    "chained": chained(*PLUGINS),
    "adopted": stock(*PLUGINS),
    "openPorts": wrapped(*PLUGINS, openPorts=True),
}
HIDDEN = ["unshare", "--mount", "--pid", "--fork", "--mount-proc", "sh", "-c", 'umount -R /run/netns; exec "$@"', "-"]


def start(lab, conflist, runtime=None):
    container = lab.attached(conflist, runtime=runtime)
    container.entry = lab.cache(conflist, container, runtime)
    return container


def pass_address_on(lab, servers, case="wrapped"):
    """Leave host port 8080 leading to an heir of its container's addresses, and 8081 to a live container of its own."""
    conflist = NETWORKS[case]
    sysctl("net.ipv4.ip_forward", 1)
    lab.wait_for_ipv6()
    if case == "native":
        lab.plugins = newest_plugins()
    elif case == "legacy":
        lab.use_backend("legacy")
    elif case == "adopted":
        lab.cli("adopt", "net").ok()
    dead, bystander = start(lab, conflist, ports(8080)), start(lab, conflist, ports(8081))
    if case == "native":
        saved = {"nft -f -": "flush ruleset\n" + sh("nft list ruleset")}
    else:
        saved = {f"{tool}-restore": sh(f"{tool}-save") for tool in ("iptables", "ip6tables")}
    lab.delete(conflist, dead).ok()
    dead.entry.unlink()
    dead.destroy()
    for bookmark in Path("/var/lib/cni/networks/net").glob("last_reserved_ip.*"):
        bookmark.unlink()  # So host-local starts again from its lowest address.
    heir = start(lab, conflist)
    for command, rules in saved.items():
        sh(command, stdin=rules)
    for container in (heir, bystander):
        servers.listen(container.netns, 80)
    assert reaches(lab.lan.netns, HOSTS[0], 8080)
    return heir


@pytest.mark.parametrize("command", ["repair", "cleanup"])
@pytest.mark.parametrize("case", NETWORKS)
def test_the_dead_containers_port_is_closed_and_the_live_ones_stays_open(lab, servers, case, command):
    heir = pass_address_on(lab, servers, case)
    before = lab.rules()
    assert (lab.cli(command, "--check").status, lab.rules()) == (1, before)

    lab.cli(command).ok()

    for host, client, address in zip(HOSTS, CLIENTS, heir.addresses(), strict=True):
        assert is_refused(servers, lab.lan.netns, host, 8080)
        assert reaches(lab.lan.netns, host, 8081) == client
        assert reaches(None, address, 80)
    assert [rule for rule in lab.rules() if "--ctorigdstport 8080" in rule] == []
    assert any("--ctorigdstport 8081" in rule for rule in lab.rules()) == (case == "openPorts")
    lab.cli(command, "--check").ok()


def test_doctor_reports_it_and_cleanup_of_unrecorded_rules_takes_the_rest(lab, servers):
    pass_address_on(lab, servers)
    said = lab.cli("doctor").stdout
    assert "mapping of host port 8080/tcp, which leads to net/" in said
    assert "error: repair would remove the dead container" in said

    lab.cli("repair").ok()
    lab.cli("cleanup", "--network", "net", "--unrecorded").ok()

    lab.cli("doctor").ok()
    assert [rule for rule in lab.rules() if "8080" in rule] == []


def test_a_udp_flow_that_came_by_the_dead_mapping_ends_with_it(lab, servers):
    pass_address_on(lab, servers)
    with open_socket(lab.lan.netns, HOSTS[0], "udp") as client:
        client.settimeout(10)
        client.connect((HOSTS[0], 8080))
        client.send(b"before")
        assert client.recv(100)

        lab.cli("repair").ok()

        client.send(b"after")
        with pytest.raises(ConnectionRefusedError):
            client.recv(100)


def test_where_its_container_may_be_out_of_sight_it_stays_and_repair_says_so(lab, servers):
    pass_address_on(lab, servers)

    assert troubles(lab.cli("repair", "--json", prefix=HIDDEN)) == {"repair-failed"}
    assert reaches(lab.lan.netns, HOSTS[0], 8080)


@pytest.mark.parametrize("owner", [stock, wrapped], ids=["with no record", "with a record"])
def test_the_mapping_of_a_live_container_stays_though_another_has_the_same_address(lab, owner):
    lab.attached(owner(bridge(), PORTMAP, name="first"), runtime=ports(8080))
    twin = lab.attached(wrapped(bridge(bridge="br1", isGateway=False, ipMasq=False)))
    before = lab.rules()
    assert twin.addresses() == ["10.88.0.2"]

    for command in (["repair"], ["cleanup"], ["cleanup", "--network", "net"]):
        assert (lab.cli(*command, "--json").ok()["changed"], lab.rules()) == ([], before)
