"""A read that fails is not an absence, and a delegate's error is not excused by a stray word."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from tests.lab.conflists import FIREWALL, PORTMAP, bridge, macvlan, ports, scripted, stock, wrapped
from tests.lab.host import DATA_DIR, sh

NOMAD = wrapped(bridge(), FIREWALL, PORTMAP)
LEASES = Path("/var/lib/cni/networks/net")
EVERY_CLEANUP = [[], ["--network", "net", "--valid", "-"], ["--network", "net", "--unrecorded"]]


def spoiled(path, how):
    """Makes a file unreadable. Returns the command to run under, and what puts the file back."""
    if how == "EIO":
        return ["strace", "-o/dev/null", f"-P{path}", "-einject=openat:error=EIO"], lambda: None
    kept = Path(shutil.move(path, "/run/lab/kept"))
    path.mkdir() if how == "a folder" else os.mkfifo(path)
    return [], lambda: (path.rmdir() if how == "a folder" else path.unlink(), shutil.move(kept, path))


each_way = pytest.mark.parametrize("how", ["EIO", "a folder", "a FIFO"])


@each_way
def test_a_lock_that_cannot_be_opened_is_not_held(lab, how):
    container = lab.attached(NOMAD, runtime=ports(8080))
    container.destroy()
    before = lab.state()
    prefix, mend = spoiled(DATA_DIR / "lock", how)

    assert "can't take the lock" in lab.cli("cleanup", prefix=prefix).stderr
    assert "can't take the lock" in lab.delete(NOMAD, container, prefix=prefix).error(5)
    assert "can't take the lock" in lab.add(NOMAD, lab.container(), prefix=prefix).error(5)

    mend()
    assert lab.state() == before


def test_on_a_read_only_disk_only_the_runtimes_del_goes_on_without_a_lock(lab):
    container = lab.attached(NOMAD)
    container.destroy()
    before = lab.state()
    sh(f"mount --bind -o ro {DATA_DIR} {DATA_DIR}")

    assert ("Read-only" in lab.cli("cleanup").stderr, lab.state()) == (True, before)
    lab.delete(NOMAD, container).ok()
    assert not (LEASES / "10.88.0.2").exists()


@each_way
def test_a_record_that_cannot_be_read_is_neither_absent_nor_damaged(lab, how):
    container = lab.attached(NOMAD, runtime=ports(8080))
    container.destroy()
    before = lab.state()
    prefix, mend = spoiled(lab.records()[0], how)

    assert [lab.cli("cleanup", *args, stdin=b"x", prefix=prefix).status for args in EVERY_CLEANUP] == [1, 1, 1]
    netconf = {**lab.netconf(NOMAD), "cniVersion": "1.1.0", "cni.dev/attachments": []}
    assert "can't use the record" in lab.invoke("GC", netconf, prefix=prefix).error(5)
    assert "can't use the record" in lab.add(NOMAD, lab.container(container.id), prefix=prefix).error(5)

    mend()
    assert lab.state() == before


def test_del_with_an_unreadable_record_removes_what_stdin_proves_and_keeps_the_record(lab):
    container = lab.attached(NOMAD, runtime=ports(8080))
    prefix, _ = spoiled(lab.records()[0], "EIO")

    assert "Input/output error" in lab.delete(NOMAD, container, prefix=prefix).error(5)

    assert (len(lab.records()), container.links(), [rule for rule in lab.rules() if container.id in rule]) == (
        1,
        [],
        [],
    )


def test_a_file_in_place_of_a_containers_folder_is_reported_and_stops_nothing_else(lab):
    lab.attached(NOMAD).destroy()
    (DATA_DIR / "attachments/stray").touch(0o600)

    reply = lab.cli("cleanup")

    assert (reply.status, "stray" in reply.stdout, lab.records()) == (1, True, [])


@each_way
def test_a_lease_that_cannot_be_read_may_be_the_next_holders(lab, how):
    old = lab.attached(NOMAD)
    old.destroy()
    (LEASES / "10.88.0.2").unlink()
    lab.attached(stock(bridge(), FIREWALL), CNI_ARGS="IgnoreUnknown=1;IP=10.88.0.2")
    prefix, mend = spoiled(LEASES / "10.88.0.2", how)

    assert "can't read the lease" in lab.delete(NOMAD, old, prefix=prefix).error(5)
    assert "can't read the lease" in json.loads(lab.records()[0].read_text())["failure"]
    lab.cli("cleanup", prefix=prefix)

    assert sum("CNI-FORWARD" in rule and "10.88.0.2" in rule for rule in lab.rules()) == 2
    mend()
    lab.cli("cleanup").ok()
    assert (lab.records(), sum("CNI-FORWARD" in rule and "10.88.0.2" in rule for rule in lab.rules())) == ([], 2)


ERRORS = {
    'cannot update endpoints in the namespace "prod"': (999, False),
    "the netns controller is down": (999, False),
    'failed to open netns "": no such file or directory': (999, True),
    "who is that": (3, True),
    "failed to open netns, try again": (11, False),
}


@pytest.mark.parametrize("recorded", [True, False])
def test_with_the_netns_gone_only_listed_codes_and_phrases_are_excused(lab, recorded):
    for message, (code, excused) in ERRORS.items():
        conflist = wrapped(scripted(DEL={"exit": 1, "stdout": {"code": code, "msg": message}}))
        container = lab.attached(conflist) if recorded else lab.container()
        container.destroy()

        reply = lab.delete(conflist, container)

        assert (message, reply.status and reply.json["code"]) == (message, 0 if excused else code)
    assert len(lab.records()) == 3 * recorded


def test_a_del_error_is_spelled_so_that_go_cni_does_not_swallow_it(lab):
    said = "open /run/x: no such file or directory; link not found"
    conflist = wrapped(scripted(DEL={"exit": 1, "stdout": {"code": 999, "msg": said, "details": said}}))

    reply = lab.delete(conflist, lab.attached(conflist))

    assert "open /run/x" in reply.error(999)
    assert [phrase for phrase in ("no such file or directory", "not found") if phrase in reply.stdout] == []


def test_a_closed_stdin_is_called_that(lab):
    reply = lab.invoke("ADD", b"", lab.container(), prefix=["sh", "-c", 'exec "$@" <&-', "sh"])

    assert reply.error(5) == "can't read stdin: it is closed"


@pytest.mark.parametrize("broken", ["cni_order.verbs.delete.tear_down", "cni_order.teardown.execute.delete_links"])
def test_an_unexpected_exception_leaves_a_traceback_in_the_log(lab, broken):
    conflist = wrapped(bridge(), logFile="/run/lab/log")
    container, (module, _, name) = lab.attached(conflist), broken.rpartition(".")
    code = f"import {module} as m, cni_order.__main__ as p; m.{name} = lambda *_: 1 / 0; p.main()"

    reply = lab.delete(conflist, container, prefix=[sys.executable, "-c", code])

    assert "Traceback" not in reply.stdout
    for log in (reply.stderr, Path("/run/lab/log").read_text()):
        assert all(text in log for text in ("Traceback", "in <lambda>", "ZeroDivisionError"))


def test_an_add_that_cannot_forget_the_flows_from_before_its_link_is_undone(lab):
    conflist = wrapped(macvlan(), hostLink={})
    lab.attached(conflist)
    before, container = lab.state(), lab.container()
    code = (
        "import time, cni_order.hostlink.creation as m, cni_order.__main__ as p\n"
        "m.forget_stale_flows = lambda *_: time.sleep(0.3) or 1 / 0\n"
        "p.main()"
    )

    reply = lab.add(conflist, container, prefix=[sys.executable, "-c", code])

    assert (reply.status, "ZeroDivisionError" in reply.stderr) == (1, True)
    assert (lab.state(), container.links()) == (before, [])
