"""A runtime answers a failed CHECK by adding the container again in a new netns, and leaves its tasks in the old."""

import shutil

import pytest

from tests.lab.conflists import FIREWALL, PORTMAP, bridge, chained, macvlan, native, ports, stock, wrapped
from tests.lab.host import DATA_DIR, HOME, sh, stand_in, sysctl, wait_until
from tests.lab.processes import wait_for_name
from tests.lab.reloads import flush
from tests.lab.site import BACKENDS, Flow, Site
from tests.lab.tools import newest_plugins

NOMAD = (bridge(dual=True, macspoofchk=True), FIREWALL, PORTMAP)


@pytest.mark.parametrize("backend", BACKENDS)
def test_after_a_flush_check_passes_and_a_linked_host_port_works_again(lab, servers, backend):
    site = Site(lab, servers, backend)
    container = site.attach({"allow": []}, 8080)
    flush()

    reply = lab.check(container.conflist, container)

    assert (reply.ok(), "restored" in reply.stderr) == ("", True)
    site.expect(lambda net: {Flow(site.router, net.host, 8080): net.fixed})
    assert lab.check(container.conflist, container).stderr == ""


@pytest.mark.parametrize("rules", ["nft", "legacy", "native"])
def test_check_restores_its_own_rules_and_leases_and_leaves_the_others_to_their_own(lab, rules):
    lab.use_backend("legacy" if rules == "legacy" else "nft")
    lab.plugins = newest_plugins() if rules == "native" else lab.plugins
    conflist = wrapped(*(native(*NOMAD) if rules == "native" else NOMAD))
    first = lab.attached(conflist, runtime=ports(8080))
    second = lab.attached(conflist, runtime=ports(8081))
    before = lab.state()
    flush()
    shutil.rmtree("/var/lib/cni/networks/net")

    lab.check(conflist, first).ok()
    assert [rule for rule in lab.rules() if second.id in rule] == []
    lab.check(conflist, second).ok()

    assert lab.state() == before


def test_check_fails_for_a_guard_that_it_cannot_restore(lab):
    conflist = wrapped(bridge(macspoofchk=True))
    container = lab.attached(conflist)
    flush()
    stand_in("nft", '[ "$2" = -f ] && exit 1\nexec /usr/sbin/nft "$@"')

    assert "can't restore the macspoofchk rules" in lab.check(conflist, container).error()


def test_check_passes_as_the_bare_plugin_does_when_it_only_cannot_look(lab):
    conflist = wrapped(bridge())
    container = lab.attached(conflist)
    for name in ("iptables-nft", "iptables-nft-save", "iptables-nft-restore"):
        stand_in(name, "echo out of order >&2; exit 1")

    reply = lab.check(conflist, container)

    assert (reply.ok(), "out of order" in reply.stderr) == ("", True)


@pytest.mark.parametrize(("key", "value", "harmless"), [("ipv4.rp_filter", 1, False), ("ipv6.addr_gen_mode", 0, True)])
def test_a_setting_that_udev_or_network_manager_resets_fails_no_check(lab, key, value, harmless):
    conflist = wrapped(macvlan(dual=True), hostLink={})
    container = lab.attached(conflist)
    sysctl("net." + key.replace(".", f".conf.{container.result['interfaces'][-1]['name']}."), value)

    assert lab.cli("repair", "--check").status == (0 if harmless else 1)
    lab.check(conflist, container).ok()
    lab.cli("repair", "--check").ok()


def test_check_writes_no_rule_from_a_record_that_others_could_have_planted(lab):
    container = lab.attached(wrapped(bridge()))
    flush()
    DATA_DIR.chmod(0o777)

    assert "others can write" in lab.check(wrapped(bridge()), container).stderr
    assert lab.rules() == []


def run_in(lab, container, name="sleep"):
    """A process of that name. Then the netns loses its path."""
    program = HOME / name
    shutil.copy("/bin/sleep", program)
    child = lab.start(["nsenter", f"--net={container.netns}", program, "600"])
    wait_for_name(child, name)
    container.destroy(wait=False)
    return child


def links_of(child):
    return sh("ip -o addr", netns=f"/proc/{child.pid}/ns/net")


ATTACHMENTS = {
    "bridge": wrapped(*NOMAD),
    "macvlan with a link": wrapped(macvlan(), PORTMAP, hostLink={}),
}


@pytest.mark.parametrize("record", ["whole", "damaged", "of another network"])
@pytest.mark.parametrize("kind", ATTACHMENTS)
def test_an_add_is_refused_while_a_task_runs_in_the_old_netns(lab, kind, record):
    conflist = ATTACHMENTS[kind]
    old = lab.attached(conflist, "alloc", runtime=ports(8080))
    task = run_in(lab, old)
    if record == "damaged":
        lab.records()[0].write_text("{")
    again = {**conflist, "name": "other"} if record == "of another network" else conflist
    before, new = (lab.state(), links_of(task)), lab.container("alloc")

    message = lab.add(again, new, runtime=ports(8080)).error(7)

    assert "net/alloc/eth0" in message and f"sleep, process {task.pid}" in message
    assert ((lab.state(), links_of(task)), new.links()) == (before, [])


def test_an_add_that_cannot_see_the_task_is_refused_too(lab):
    task = run_in(lab, lab.attached(wrapped(bridge()), "alloc"))

    reply = lab.add(wrapped(bridge()), lab.container("alloc"), prefix=["unshare", "--pid", "--fork", "--mount-proc"])

    assert "can't be seen from here" in reply.error(7) and "10.88.0.2" in links_of(task)


def test_in_chained_mode_too(lab):
    fixed = {"type": "static", "addresses": [{"address": "10.88.0.7/16"}]}
    conflist = chained(bridge(ipam=fixed))
    task = run_in(lab, lab.attached(conflist, "alloc"))

    assert f"process {task.pid}" in lab.add(conflist, lab.container("alloc")).error(7)
    assert "10.88.0.7" in links_of(task)


def test_a_task_whose_interface_is_gone_is_not_left_behind_either(lab):
    old = lab.attached(wrapped(macvlan()), "alloc")
    old.sh("ip link del eth0")
    task = run_in(lab, old)

    assert f"process {task.pid}" in lab.add(wrapped(macvlan()), lab.container("alloc")).error(7)


def test_a_pause_container_alone_does_not_stop_the_add(lab):
    pause = run_in(lab, lab.attached(wrapped(macvlan()), "alloc"), "pause")

    new = lab.attached(wrapped(macvlan()), "alloc")

    assert (new.links(), "eth0" in links_of(pause), len(lab.records())) == (["eth0"], False, 1)


def test_a_task_gets_its_interface_again_in_its_own_netns(lab):
    container = lab.attached(wrapped(macvlan()))
    lab.start(["nsenter", f"--net={container.netns}", "sleep", "600"])
    wait_until(lambda: sh("ip", "netns", "pids", container.name))
    container.sh("ip link del eth0")

    lab.add(wrapped(macvlan()), container).ok()

    assert container.links() == ["eth0"]


def test_a_netns_that_only_a_task_holds_is_seen_and_said_to_be_live(lab):
    lab.attached(stock(bridge()))
    task = run_in(lab, lab.attached(wrapped(bridge())))

    listed, cleaned = lab.cli("list", "--json"), lab.cli("cleanup", "--json")

    assert ([(row["state"], row["verified"]) for row in listed.ok()], listed.stderr) == ([("live", True)], "")
    assert "cleanup-hidden" not in cleaned.stdout and "10.88.0.3" in links_of(task)
