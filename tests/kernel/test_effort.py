"""The programs that each verb starts and the files that it reads, counted and not timed."""

import sys
from functools import partial

import pytest

from tests.lab.conflists import FIREWALL, PORTMAP, bridge, chained, macvlan, ports, stock, wrapped
from tests.lab.host import HOME, stand_in

NOMAD = wrapped(bridge(), FIREWALL, PORTMAP)


def started(lab, verb, conflist, container, **keys):
    reply, programs = lab.traced(partial(lab.call, verb, conflist, container, **keys))
    reply.ok()
    return [argv[0] if "-S" not in argv else f"list {argv[-1][:7]}" for argv in programs]


def test_a_chained_add_starts_nothing(lab):
    container = lab.attached(stock(macvlan()))

    assert started(lab, "ADD", chained(), container, previous=container.result) == []


def test_a_script_in_iptables_place_is_not_asked_what_it_is_when_no_rule_is_ours_to_write(lab):
    stand_in("iptables", 'exec /usr/sbin/iptables-nft "$@"')

    assert started(lab, "ADD", wrapped(bridge(unknownKey=1)), lab.container()) == ["bridge"]


def test_version_starts_nothing_and_status_and_gc_ask_each_old_plugin_once(lab):
    netconf = lab.netconf(wrapped(macvlan(), macvlan(ifname="net1", start=200), PORTMAP, version="1.1.0"))

    programs = [
        [argv[0] for argv in lab.traced(partial(lab.invoke, verb, {**netconf, "cni.dev/attachments": []}))[1]]
        for verb in ("VERSION", "STATUS", "GC")
    ]

    assert programs == [[], ["macvlan", "portmap"], ["macvlan", "portmap"]]


def test_a_wrapper_without_rules_starts_its_delegates_and_nothing_else(lab, backend):
    lab.attached(NOMAD, runtime=ports(8080))
    conflist, container = wrapped(macvlan(), bridge(30, ifname="aux0", ipMasq=False)), lab.container()

    assert (
        started(lab, "ADD", conflist, container) == started(lab, "CHECK", conflist, container) == ["macvlan", "bridge"]
    )
    assert started(lab, "DEL", conflist, container) == ["bridge", "macvlan"]


def test_a_healthy_del_removes_the_rules_in_one_restore_and_its_delegates_remove_none(lab, backend):
    conflist, container = wrapped(bridge(), FIREWALL, PORTMAP, directRules=False), lab.container()
    assert started(lab, "ADD", conflist, container, runtime=ports(8080)) == ["bridge", "firewall", "portmap"]

    programs = started(lab, "DEL", conflist, container)

    assert programs[2:] == [f"iptables-{backend}-restore", "portmap", "firewall", "bridge"]
    assert backend == "legacy" or programs[:2] == ["list CNI-FOR", "list nat"]
    assert [flag for flag in ('"-D"', '"-X"', '"-F"') if flag in (HOME / "trace").read_text()] == []


def test_a_del_with_the_netns_gone_restores_once_for_each_family_and_its_repeat_never(lab, backend):
    conflist = wrapped(bridge(dual=True), FIREWALL, PORTMAP)
    container = lab.attached(conflist, runtime=ports(8080))
    container.destroy()

    first, second = ([name for name in started(lab, "DEL", conflist, container) if "restore" in name] for _ in range(2))

    assert (first, second) == ([f"iptables-{backend}-restore", f"ip6tables-{backend}-restore"], [])


def test_a_host_link_takes_one_transaction_each_way_and_lists_no_table(lab):
    conflist, container = wrapped(macvlan(), hostLink={}), lab.container()
    lab.attached(conflist)

    added, deleted = (sorted(started(lab, verb, conflist, container)) for verb in ("ADD", "DEL"))

    assert (added, deleted) == (["list filter", "macvlan", "nft"], ["macvlan", "nft"])


@pytest.mark.parametrize("conflist", [NOMAD, wrapped(macvlan(), hostLink={})], ids=["bridge", "host link"])
def test_add_and_a_healthy_del_read_no_other_attachments_record_or_lease(lab, conflist):
    others = [lab.attached(conflist) for _ in range(3)]
    container, trace = lab.container(), HOME / "files"

    for verb in ("ADD", "DEL"):
        lab.call(verb, conflist, container, prefix=["strace", "-s300", "-etrace=%file", f"-o{trace}"]).ok()

        touched = trace.read_text()
        assert container.id in touched
        assert [name for other in others for name in (other.id, f'/{other.addresses()[0]}"') if name in touched] == []
        assert '/attachments", O_RDONLY|O_NONBLOCK' not in touched  # That is how a folder is listed.


@pytest.mark.parametrize("container", [["--pid", "--fork", "--mount-proc"], ["--ipc"]], ids=["own PIDs", "host PIDs"])
def test_a_del_in_a_container_leaves_no_child_for_a_monitor_that_may_never_reap_it(lab, container):
    monitor = (
        "import ctypes, os, subprocess, sys\n"
        "PR_SET_CHILD_SUBREAPER = 36\n"
        "ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)\n"
        "subprocess.run(sys.argv[1:], check=True)\n"
        "try: sys.exit(f'it left {os.wait()}')\n"
        "except ChildProcessError: pass"
    )
    attached = lab.attached(conflist := wrapped(macvlan()))

    lab.delete(conflist, attached, prefix=["unshare", *container, sys.executable, "-c", monitor]).ok()

    assert attached.links() == []
