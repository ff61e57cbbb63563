"""/run/cni-order has several users, and none of them can depend on it."""

import os
from pathlib import Path

import pytest

from tests.cli.test_adopt import BARE, begin_del, end_del, start
from tests.lab.conflists import FIREWALL, PORTMAP, bridge, ports, wrapped
from tests.lab.host import sh
from tests.lab.namespaces import tmpfs
from tests.lab.reloads import flush
from tests.lab.traffic import ask

RUN = Path("/run/cni-order")
WRAPPED = wrapped(bridge(70), FIREWALL, PORTMAP, name="own")


def test_the_uninstall_works_after_a_repair_of_an_adopted_network_and_over_the_last_releases_files(lab):
    lab.delete(WRAPPED, lab.attached(WRAPPED, runtime=ports(8081))).ok()
    container = start(lab)
    lab.cli("adopt", "net").ok(), flush(), lab.cli("repair").ok()
    lab.delete(BARE, container).ok(), container.entry.unlink()
    for name in (f"portmap-{'0' * 32}.json", f"former-{'0' * 32}", "restored.4242"):  # Where 0.3.0 had them.
        (RUN / name).touch()

    lab.cli("cleanup", "--all").ok()

    assert not RUN.exists()


def test_the_uninstall_first_removes_what_was_restored_under_a_del(lab):
    container = start(lab)
    lab.cli("adopt", "net").ok()
    begin_del(lab, container, 8080), lab.cli("repair").ok(), end_del(lab, container, 8080)

    lab.cli("cleanup", "--all").ok()

    assert [rule for rule in lab.rules() if "10.88.0.2" in rule or "fd00:88::2" in rule] == []


def test_too_many_verdicts_take_no_other_file_with_them(lab):
    start(lab), lab.cli("adopt", "net").ok(), flush(), lab.cli("repair").ok()
    (RUN / "verdicts").mkdir()
    for number in range(1000):
        (RUN / f"verdicts/{number}.json").touch()

    lab.attached(WRAPPED, runtime=ports(8081))

    assert (len(os.listdir(RUN / "verdicts")), len(os.listdir(RUN / "restored"))) == (3, 1)
    assert {path.stat().st_mode & 0o777 for path in (RUN, RUN / "restored")} == {0o700}


@pytest.mark.parametrize("trouble", ["full", "read-only"])
def test_a_run_folder_that_cant_be_written_stops_no_repair(lab, servers, trouble):
    RUN.mkdir(), tmpfs(RUN, "size=4k")
    (RUN / "filler").write_bytes(bytes(4096))
    if trouble == "read-only":
        sh(f"mount -o remount,ro {RUN}")
    routed = wrapped(bridge(70, default=True), FIREWALL, PORTMAP, name="own")
    servers.listen(lab.attached(routed, runtime=ports(8081)).netns, 80)
    start(lab), lab.cli("adopt", "net").ok()
    rules = lab.rules()
    flush()

    lab.cli("repair").ok(), lab.cli("cleanup").ok()

    assert lab.rules() == rules and ask(lab.lan.netns, "192.168.50.1", 8081)
