"""Chained mode, when a container gets no DEL: the plugins before us never learn that it has gone."""

import json
from pathlib import Path

import pytest

from tests.kernel.test_lan import reboot
from tests.lab.conflists import FIREWALL, PORTMAP, bridge, chained, macvlan, native, ports, stock, wrapped
from tests.lab.dhcp import serve_dhcp
from tests.lab.host import HOME
from tests.lab.site import V4
from tests.lab.tools import newest_plugins
from tests.lab.traffic import reaches

PLUGINS = (bridge(dual=True, default=True), FIREWALL, PORTMAP)
FORMS = {
    "chained": chained(*PLUGINS),
    "native": chained(*native(*PLUGINS)),
    "before": stock(*PLUGINS, wrapped({"type": "tuning"})["plugins"][0]),
    "wrapped": wrapped(*PLUGINS),
}


def leases(lab):
    return [item for item in lab.state() if item.startswith("file ") and "/cni-order/" not in item]


@pytest.mark.parametrize(
    ("dead", "successor", "backend"),
    [
        *((form, form, "nft") for form in ("chained", "native", "before")),
        ("chained", "chained", "legacy"),
        ("chained", "wrapped", "nft"),
        ("wrapped", "chained", "nft"),
    ],
    indirect=["backend"],
)
def test_a_successor_gets_the_host_port_of_a_dead_container(lab, servers, backend, dead, successor):
    if dead == "native":
        lab.plugins = newest_plugins()
    bystander = lab.attached(FORMS[dead], runtime=ports(8081))
    old = lab.attached(FORMS[dead], runtime=ports(8080))
    old.destroy()

    new = lab.attached(FORMS[successor], runtime=ports(8080))

    for container, port in ((new, 8080), (bystander, 8081)):
        servers.listen(container.netns, 80)
        assert reaches(lab.lan.netns, V4.host, port) == V4.lan
    assert [item for item in lab.state() if old.id in item] == []


def test_a_live_container_keeps_its_host_port_and_the_claim_goes_with_its_del(lab, servers):
    conflist = FORMS["chained"]
    first = lab.attached(conflist, runtime=ports(8080))
    servers.listen(first.netns, 80)
    before = lab.state()

    second = lab.attached(conflist, runtime=ports(8080))

    assert reaches(lab.lan.netns, V4.host, 8080) == V4.lan
    lab.delete(conflist, second).ok()
    assert lab.state() == before


@pytest.mark.parametrize("data_dir", [None, "/run/cni", str(HOME / "elsewhere")])
@pytest.mark.parametrize("end", ["reboot", "death"])
def test_cleanup_frees_the_lease_and_the_next_add_starts(lab, servers, end, data_dir):
    pool = {"type": "host-local", "subnet": "10.88.0.0/30", **({"dataDir": data_dir} if data_dir else {})}
    conflist = chained(bridge(ipam=pool))
    old = lab.attached(conflist, "web")
    if data_dir and "elsewhere" in data_dir:  # Only the runtime's cache can tell of that one.
        lab.cache(conflist, old)
    reboot(lab, old) if end == "reboot" else old.destroy()

    lab.cli("cleanup").ok()

    new = lab.attached(conflist, "web")
    servers.listen(new.netns, 80)
    assert reaches(None, "10.88.0.2", 80)


def test_cleanup_leaves_a_lease_that_has_passed_to_another_container(lab):
    conflist = chained(bridge())
    lab.attached(conflist).destroy()
    Path("/var/lib/cni/networks/net/10.88.0.2").write_text("another\r\neth0")
    before = leases(lab)

    lab.cli("cleanup").ok()

    assert (lab.records(), leases(lab)) == ([], before)


def test_cleanup_leaves_a_lease_that_the_same_container_has_taken_since_its_del(lab):
    """Our part of the DEL failed. The next ADD has come as far as host-local, and has no address to show yet."""
    lab.attached(chained(bridge()), "web").destroy()
    (path,) = lab.records()
    path.write_text(json.dumps(json.loads(path.read_text()) | {"state": "deleting"}))
    Path("/var/lib/cni/networks/net/10.88.0.2").write_text("web\r\neth0")
    before = leases(lab)

    lab.cli("cleanup").ok()

    assert (lab.records(), leases(lab)) == ([], before)


def test_cleanup_says_that_it_leaves_another_ipam_plugins_lease(lab):
    serve_dhcp(lab, lab.plugins)
    container = lab.attached(conflist := chained(macvlan(ipam={"type": "dhcp"})))
    lab.cache(conflist, container)
    container.destroy()

    reply = lab.cli("cleanup")

    assert (reply.status, lab.records(), "leaving dhcp's lease" in reply.stderr) == (0, [], True)


def test_after_a_reboot_a_lease_that_the_same_container_has_just_taken_stays(lab):
    """As when leases are on a tmpfs, and the new ADD has come as far as host-local."""
    reboot(lab, lab.attached(chained(bridge()), "web"))
    lease = Path("/var/lib/cni/networks/net/10.88.0.2")
    lease.unlink()
    lease.write_text("web\r\neth0")

    lab.cli("cleanup").ok()

    assert lease.exists()
