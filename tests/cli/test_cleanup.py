import fcntl
import json
import os
import re
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.lab.conflists import BANDWIDTH, FIREWALL, PORTMAP, bridge, chained, macvlan, ports, scripted, stock, wrapped
from tests.lab.host import DATA_DIR, HOME, sh, wait_until
from tests.lab.reloads import flush
from tests.lab.traffic import is_refused, reaches

NOMAD = (bridge(dual=True, macspoofchk=True), FIREWALL, PORTMAP, BANDWIDTH)
LINKED = wrapped(macvlan(dual=True), hostLink={"allow": ["8500/tcp", "8500/udp"]})
SWEEP = ("cleanup", "--network", "net", "--valid", "-")


def restores(started):
    return [argv[0] for argv in started if argv[0].endswith("-restore")]


def leak(lab, conflist, container_id=None):
    """As ctr leaves one on every exit."""
    container = lab.attached(conflist, container_id, runtime=ports(8081))
    container.destroy()
    lab.delete(conflist, container, runtime=None, previous=None).ok()


def test_dead_attachments_go_in_one_restore_for_each_family_and_live_ones_stay(lab):
    lab.attached(wrapped(*NOMAD), runtime=ports(8080))
    before = lab.state()
    for port in range(8081, 8085):
        lab.attached(wrapped(*NOMAD), runtime=ports(port)).destroy()

    reply, started = lab.traced(lambda prefix: lab.cli("cleanup", prefix=prefix))

    assert reply.ok().splitlines()[-1] == "4 removed, 0 failed, 1 live"
    assert restores(started) == ["iptables-nft-restore", "ip6tables-nft-restore"]
    assert lab.state() == before


def test_a_record_from_before_a_reboot_is_dead_whatever_is_at_its_path(lab):
    container = lab.attached(wrapped(macvlan()))
    container.sh("ip link set eth0 address 02:00:00:00:00:09")  # A new boot's interface has a new MAC.
    (path,) = lab.records()
    record = json.loads(path.read_text())
    path.write_text(json.dumps({**record, "origin": {**record["origin"], "bootID": "earlier"}}))

    lab.cli("cleanup").ok()

    assert (lab.records(), container.links()) == ([], ["eth0"])


def test_a_released_version_1_record_is_torn_down(lab):
    frozen = Path(__file__).parent.parent / "data/record-v1.json"
    path = DATA_DIR / "attachments/frozen-v1/vlan20@eth0.json"
    lease = Path("/var/lib/cni/networks/vlan20/192.168.50.100")
    for folder in (path.parent, lease.parent):
        folder.mkdir(parents=True)
    path.write_bytes(frozen.read_bytes())
    lease.write_bytes(b"frozen-v1\r\neth0")
    os.utime(lease, (0, 1))  # As old as the record, or it would be a later ADD's.

    lab.cli("cleanup").ok()

    assert (path.exists(), lease.exists()) == (False, False)


@pytest.mark.parametrize("args", [["cleanup"], [*SWEEP, "--force"], ["cleanup", "--all", "--force"], ["repair"]])
def test_a_dry_run_changes_nothing_and_the_real_one_does(lab, args):
    lab.attached(LINKED)
    lab.attached(wrapped(*NOMAD)).destroy()
    leak(lab, stock(*NOMAD))
    sh("nft flush chain inet cni_order judge_input")

    def everything():
        return lab.state(), {
            path: path.stat().st_mtime_ns for path in Path("/var/lib/cni").rglob("*") if not path.is_symlink()
        }

    before = everything()

    assert "would re" in lab.cli(*args, "--dry-run").ok()
    assert everything() == before
    lab.cli(*args).ok()
    assert everything() != before


def test_rules_with_no_record_are_only_reported_until_a_list_says_who_is_live(lab, backend):
    lab.attached(stock(*NOMAD), "abcdef0123456789", runtime=ports(8080))
    lab.attached(wrapped(*NOMAD), "recorded")
    leak(lab, stock(bridge(70), name="other"))
    before = lab.state()
    for container_id in ("dead-1", "dead-2"):
        leak(lab, stock(*NOMAD), container_id)
    leaking = lab.state()

    assert "net/dead-1" in lab.cli("cleanup").ok()
    assert lab.state() == leaking != before
    assert "2 removed" in lab.cli(*SWEEP, stdin=b"\r\nABCDEF012345\r\n\r\n").ok()
    assert lab.state() == before


def test_a_host_link_whose_record_is_lost_is_swept_by_its_mark(lab):
    lab.attached(LINKED, "live")
    before = lab.rules()
    lab.attached(LINKED, "lost").destroy()
    shutil.rmtree(DATA_DIR / "attachments/lost")

    lab.cli(*SWEEP, stdin=b"live").ok()

    assert lab.rules() == before


@pytest.mark.parametrize(
    ("args", "stdin", "cause"),
    [
        (SWEEP, b"\n", "--force"),
        (SWEEP, b"CONTAINER ID\nabc", "line 1"),
        (("cleanup", "--valid", "-"), b"abc", "--network"),
        (("cleanup", "--network", "net", "--valid", "/nowhere", "--force"), b"", "No such file"),
        (("cleanup", "--network", "../net"), b"", "--network"),
        (("cleanup", "--all", "--network", "net"), b"", "--all"),
    ],
)
def test_a_wrong_call_exits_2_and_changes_nothing(lab, args, stdin, cause):
    leak(lab, stock(bridge()))
    lab.attached(wrapped(bridge())).destroy()
    before = lab.state()

    reply = lab.cli(*args, stdin=stdin)

    assert (reply.status, lab.state()) == (2, before)
    assert cause in reply.stderr


def test_every_failure_is_listed_and_nothing_hangs(lab):
    lab.use_backend("legacy")
    for container_id, action in (("fails", {"exit": 1}), ("hangs", {"sleep": 600})):
        lab.attached(wrapped(macvlan(), scripted(DEL=action), timeout=3), container_id).destroy()
    lab.attached(wrapped(bridge()), "locked").destroy()

    with open("/run/xtables.lock") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        reply = lab.cli("cleanup", "--timeout", "1")

    assert reply.status == 1
    assert all(text in reply.stdout for text in ("fails/eth0: delegates[1]", "no answer within 3 s", "xtables lock"))
    lab.script(DEL={})
    assert lab.cli("cleanup").ok().endswith("3 removed, 0 failed, 0 live\n")


def test_a_damaged_record_is_reported_until_a_list_says_its_container_is_gone(lab):
    lab.attached(wrapped(bridge()), "live")
    before = lab.rules()
    lab.attached(wrapped(bridge()), "damaged").destroy()
    lab.records()[0].write_text("{")

    assert lab.cli("cleanup").status == 1
    assert "its leases, and perhaps rules, stay under net" in lab.cli(*SWEEP, stdin=b"live").stdout

    assert (lab.rules(), len(lab.records())) == (before, 1)


def test_all_refuses_while_attachments_are_live_and_then_removes_our_chains(lab, backend):
    container = lab.attached(LINKED)
    before = lab.state()

    assert (lab.cli("cleanup", "--all").status, lab.state()) == (1, before)
    container.destroy()
    lab.cli("cleanup", "--all").ok()

    assert (lab.rules(), lab.records()) == ([], [])


@pytest.mark.parametrize("record", ["in another folder", "damaged", "being added"])
def test_all_refuses_for_a_link_that_may_be_live_whatever_became_of_its_record(lab, record):
    if record == "being added":
        slow = wrapped(macvlan(), scripted(ADD={"sleep": 60}), hostLink={})
        lab.start([lab.executable], lab.environment("ADD", lab.container()), lab.netconf(slow))
        sleeper = wait_until(lambda: lab.calls("ADD"))[0]["pid"]
        assert "would remove" not in lab.cli("cleanup", "--dry-run").ok()
    else:
        lab.attached(wrapped(macvlan(), hostLink={}, dataDir=None if record == "damaged" else "/run/elsewhere"))
    if record == "damaged":
        lab.records()[0].write_text("")
        assert "may be unguarded" in lab.cli("repair").stdout
    before = lab.state()

    assert (lab.cli("cleanup", "--all").status, lab.state()) == (1, before)
    if record == "being added":
        os.kill(sleeper, 9)


def wait_for_the_next_file_time():
    """Wait until a new file would be dated after this moment. A file's time is only as fine as the kernel's tick."""
    now, probe = time.time(), HOME / "probe"

    def is_dated_later():
        probe.touch()
        return probe.stat().st_mtime > now

    wait_until(is_dated_later)


@pytest.mark.parametrize("address", ["10.88.0.2", "10.88.0.9"], ids=["same address", "another address"])
@pytest.mark.parametrize("first", [wrapped, chained])
def test_a_dead_record_spares_a_later_unrecorded_life_of_its_container(lab, first, address):
    plugins = (bridge(), FIREWALL, PORTMAP)
    old = lab.attached(first(*plugins), runtime=ports(8080))
    old.destroy()
    Path("/var/lib/cni/networks/net/10.88.0.2").unlink()
    wait_for_the_next_file_time()
    lab.attached(stock(*plugins), old.id, runtime=ports(8080), CNI_ARGS=f"IgnoreUnknown=1;IP={address}")
    theirs = [item for item in lab.state() if address in item and "/cni-order/" not in item]
    assert theirs

    lab.cli("cleanup").ok()

    assert [item for item in lab.state() if re.search(r"10\.88\.0\.[29]", item)] == theirs
    assert lab.records() == []


def test_all_removes_a_links_chains_that_neither_a_record_nor_a_jump_leads_to(lab, backend):
    lab.attached(LINKED).destroy()
    shutil.rmtree(DATA_DIR / "attachments")
    sh("nft flush map inet cni_order to_host")

    lab.cli("cleanup", "--all").ok()

    assert lab.rules() == []


def test_all_with_force_cuts_a_live_link_rather_than_leave_it_unguarded(lab):
    container = lab.attached(LINKED)

    lab.cli("cleanup", "--all", "--force").ok()

    assert (lab.rules(), container.links()) == ([], ["eth0"])
    lab.delete(LINKED, container).ok()


HIDE = ["sh", "-c", 'mount -t tmpfs tmpfs /run/netns && exec "$@"', "sh"]
VIEWS = {
    "private mounts": ["unshare", "--mount", *HIDE],
    "a container": ["unshare", "--mount", "--pid", "--fork", "--mount-proc", *HIDE],
    "another network": ["unshare", "--net"],
}


@pytest.mark.parametrize("path", ["/run/netns", "/var/run/netns"])
@pytest.mark.parametrize("view", VIEWS)
def test_what_cannot_be_seen_is_not_taken_for_dead(lab, view, path):
    live = lab.container()
    lab.add(wrapped(bridge()), live, CNI_NETNS=f"{path}/{live.name}").ok()
    before = lab.state()

    assert "can't be seen from here" in lab.cli("cleanup", prefix=VIEWS[view]).ok()
    assert lab.cli("list", "--json", prefix=VIEWS[view]).ok()[0]["state"] == "live"
    assert lab.state() == before


@pytest.mark.parametrize("cookie", [1, None], ids=["with a cookie", "on an older kernel"])
def test_a_mount_namespace_that_reuses_the_runtimes_inode_is_not_taken_for_the_runtimes(lab, cookie):
    lab.attached(wrapped(bridge()))
    # Inside the new namespace, make the record name its inode, as if the runtime's had ended.
    forge = (
        "import json, os, sys; record = json.load(open(sys.argv[1]));"
        f"record['origin']['mountNamespace'] = dict(inode=os.stat('/proc/self/ns/mnt').st_ino, cookie={cookie});"
        "record['created'] -= 5; json.dump(record, open(sys.argv[1], 'w')); os.execv(sys.argv[2], sys.argv[2:])"
    )
    view = [*VIEWS["private mounts"], sys.executable, "-c", forge, lab.records()[0]]

    assert "can't be seen from here" in lab.cli("cleanup", prefix=view).ok()
    assert len(lab.records()) == 1


def test_a_list_of_live_ids_settles_what_cannot_be_seen(lab):
    lab.attached(wrapped(bridge()), "live")
    before = lab.state()
    lab.attached(wrapped(bridge()), "dead").destroy()

    assert "1 removed" in lab.cli(*SWEEP, stdin=b"live", prefix=VIEWS["a container"]).ok()
    assert lab.state() == before


def test_private_mounts_do_not_hide_what_the_runtimes_own_view_shows_to_be_dead(lab):
    lab.attached(wrapped(bridge())).destroy()

    assert "1 removed" in lab.cli("cleanup", prefix=VIEWS["private mounts"]).ok()


@pytest.mark.parametrize("command", ["cleanup", "repair"])
@pytest.mark.parametrize(
    "exposure",
    ["chmod o+w .", "chmod g+w attachments", "chown 65534 attachments/c", "chmod 666 attachments/c/net@eth0.json"],
)
def test_a_data_folder_that_others_can_write_is_refused(lab, command, exposure):
    lab.attached(wrapped(scripted()), "c").destroy()
    *words, path = exposure.split()
    sh(*words, DATA_DIR / path)

    reply = lab.cli(command)

    assert (reply.status, lab.calls("DEL")) == (1, [])
    assert "others can write" in reply.stderr


def test_cleanup_and_repair_are_safe_beside_running_adds_and_dels(lab):
    conflist = wrapped(macvlan(), bridge(ifname="aux0"), hostLink={})
    lab.attached(conflist)
    before, containers = lab.state(), [lab.container() for _ in range(12)]

    def live(container):
        for verb in ("ADD", "CHECK", "DEL"):
            lab.call(verb, conflist, container).ok()

    with ThreadPoolExecutor(4) as pool:
        lives = [pool.submit(live, container) for container in containers]
        wait_until(
            lambda: [lab.cli(*SWEEP, "--force").ok(), lab.cli("repair").ok()] and all(one.done() for one in lives), 300
        )

    assert [one.result() for one in lives] == [None] * 12
    assert lab.state() == before


def test_repair_puts_the_policy_back_after_a_firewall_reload(lab, backend, servers):
    for port in (8500, 22):
        servers.listen(None, port)
    containers = [lab.attached(LINKED) for _ in range(2)]
    before = lab.state()
    flush()
    assert lab.state() != before

    reply, started = lab.traced(lambda prefix: lab.cli("repair", prefix=prefix))

    assert "restored" in reply.ok()
    assert (len(restores(started)), lab.state()) == (2, before)
    assert is_refused(servers, containers[0].netns, "169.254.1.1", 22)
    assert reaches(containers[1].netns, "169.254.1.1", 8500)
    assert restores(lab.traced(lambda prefix: lab.cli("repair", prefix=prefix))[1]) == []
