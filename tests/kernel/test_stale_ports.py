"""A saved firewall brings back the port mappings of containers that have gone. They give way to a live one's."""

import pytest

from tests.lab.conflists import FIREWALL, PORTMAP, bridge, native, ports, scripted, stock, wrapped
from tests.lab.host import DATA_DIR, sh, sysctl
from tests.lab.namespaces import tmpfs
from tests.lab.reloads import flush, troubles
from tests.lab.tools import newest_plugins
from tests.lab.traffic import reaches

PLUGINS = (bridge(default=True), FIREWALL, PORTMAP)


def is_served(lab):
    return reaches(lab.lan.netns, "192.168.50.1", 8080, timeout=2) == "192.168.50.254"


def replace_and_restore(lab, conflist, how="iptables", **keys):
    """Returns the successor."""
    sysctl("net.ipv4.ip_forward", 1)
    old = lab.attached(conflist, runtime={"portMappings": [{**one, "containerPort": 79} for one in PORTS]})
    saved = sh("iptables-save") if how == "iptables" else "flush ruleset\n" + sh("nft list ruleset")
    lab.delete(conflist, old).ok()
    old.destroy()
    new = lab.attached(conflist, runtime=ports(8080), **keys)
    sh("iptables-restore" if how == "iptables" else "nft -f -", stdin=saved)
    return new


PORTS = ports(8080)["portMappings"]


@pytest.mark.parametrize("mender", ["repair", "CHECK"])
@pytest.mark.parametrize("case", ["another address", "the same address", "native"])
def test_a_restored_mapping_of_a_replaced_container_gives_way(lab, servers, case, mender):
    lab.plugins = newest_plugins() if case == "native" else lab.plugins
    conflist = wrapped(*(native(bridge(default=True), PORTMAP) if case == "native" else PLUGINS))
    asked = "IgnoreUnknown=1;IP=10.88.0.2" if case == "the same address" else None
    new = replace_and_restore(lab, conflist, "nft" if case == "native" else "iptables", CNI_ARGS=asked)
    servers.listen(new.netns, 80)
    stale = lab.state()
    assert (troubles(lab.cli("doctor", "--json")) - {"leaks"}, lab.state()) == ({"repair-needed"}, stale)

    (lab.cli("repair") if mender == "repair" else lab.check(conflist, new)).ok()

    assert is_served(lab)
    lab.cli("repair", "--check").ok()


@pytest.mark.parametrize("mender", ["repair", "CHECK"])
def test_a_restored_mapping_gives_way_though_its_address_has_passed_to_a_third(lab, servers, mender):
    conflist = wrapped(*PLUGINS)
    new = replace_and_restore(lab, conflist)
    servers.listen(new.netns, 80)
    lab.attached(conflist, CNI_ARGS="IgnoreUnknown=1;IP=10.88.0.2")

    (lab.cli("repair") if mender == "repair" else lab.check(conflist, new)).ok()

    assert is_served(lab)


@pytest.mark.parametrize("mender", ["repair", "CHECK"])
@pytest.mark.parametrize("earlier", [wrapped, stock], ids=["with a record", "without"])
def test_a_dead_mapping_that_stands_ahead_of_a_live_one_gives_way(lab, servers, earlier, mender):
    sysctl("net.ipv4.ip_forward", 1)
    old = lab.attached(earlier(*PLUGINS, scripted()), runtime=ports(8080))
    new = lab.attached(wrapped(*PLUGINS), runtime=ports(8080))
    servers.listen(new.netns, 80)
    assert (lab.cli("repair", "--json").ok()["changed"], is_served(lab)) == ([], False)
    old.destroy()

    (lab.cli("repair") if mender == "repair" else lab.check(wrapped(*PLUGINS), new)).ok()

    assert (is_served(lab), lab.calls("DEL")) == (True, [])


def test_a_mapping_whose_target_may_be_out_of_sight_stays(lab):
    replace_and_restore(lab, wrapped(*PLUGINS))
    hide = ["unshare", "--mount", "--pid", "--fork", "--mount-proc", "sh", "-c", 'umount -R /run/netns; exec "$@"', "-"]

    reply = lab.cli("repair", "--json", prefix=hide)

    assert troubles(reply) == {"port-taken"} and "10.88.0.2:79" in " ".join(lab.rules())


def test_repair_restores_the_rules_while_the_data_folder_is_read_only(lab):
    DATA_DIR.mkdir()
    tmpfs(DATA_DIR)
    lab.attached(wrapped(*PLUGINS), runtime=ports(8080))
    before = lab.state()
    sh(f"mount -o remount,ro {DATA_DIR}")
    flush()

    lab.cli("repair").ok()

    assert lab.state() == before


@pytest.mark.parametrize("port", [8080, 8081])
@pytest.mark.parametrize("first", [wrapped, stock], ids=["with a record", "without"])
def test_a_live_mapping_is_not_stale_because_another_containers_chain_has_the_same_name(lab, first, port):
    """The name is a hash of the network's name and the ID, run together."""
    lab.attached(first(bridge(70), PORTMAP, name="net1"), "23ab", runtime=ports(8080))
    second = lab.attached(conflist := wrapped(bridge(), PORTMAP), "123ab", runtime=ports(port))
    before = lab.rules()

    lab.check(conflist, second).ok()

    assert (lab.cli("repair", "--json").ok()["changed"], lab.rules()) == ([], before)


@pytest.mark.parametrize("command", ["repair", "cleanup"])
def test_a_live_containers_port_from_a_list_of_another_name_is_kept(lab, servers, command):
    """As a portmap after Multus writes it."""
    container = lab.attached(wrapped(bridge(default=True)))
    lab.add(stock({**PORTMAP, "prevResult": container.result}, name="outer"), container, runtime=ports(8080)).ok()
    servers.listen(container.netns, 80)

    lab.cli(command).ok()

    assert is_served(lab)
