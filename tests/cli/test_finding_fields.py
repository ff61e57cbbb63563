"""Findings that other tests know only by their words, and the fields that say what a finding concerns."""

import json
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

from tests.lab.conflists import bridge, job, macvlan, stock, wrapped
from tests.lab.host import HOME, saved, wait_until
from tests.lab.namespaces import IN_A_CONTAINER
from tests.lab.product import ROOT, STOCK_PLUGINS
from tests.lab.reloads import Watch, flush

# `watch` prints findings only in words. This has it print the same reports as JSON.
WATCH_IN_JSON = """
import json, sys
from cni_order.__main__ import main
from cni_order.commands.cli.console import Console
Console.report = lambda self, report, as_json: print(json.dumps(report.to_json()))
sys.argv = ["cni-order", "watch", "--interval", "0.5"]
main()
"""


def by_id(reply):
    return {finding["id"]: finding for finding in reply.json["findings"]}


def subject(finding):
    return [finding.get(key) for key in ("network", "containerID", "ifname", "workload")]


def test_doctor_says_what_the_installation_has_and_lacks(lab):
    assert "data-folder" in by_id(lab.cli("doctor", "--json"))
    (HOME / "few").mkdir()
    (HOME / "few/loopback").symlink_to(f"{STOCK_PLUGINS}/loopback")
    hide_programs = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs tmpfs /usr/sbin && exec "$@"', "sh"]

    findings = by_id(lab.cli("doctor", "--json", prefix=hide_programs, CNI_PATH=f"{HOME}/few"))

    assert {"not-installed", "iptables-absent"} <= findings.keys()


def test_validate_names_the_network_if_the_file_does(lab):
    conflist = wrapped(bridge(), name="apps")
    assert by_id(lab.cli("validate", "--json", saved(conflist)))["conflist-valid"]["network"] == "apps"

    del conflist["name"]

    assert "network" not in by_id(lab.cli("validate", "--json", saved(conflist)))["config-invalid"]


def test_a_container_that_is_out_of_sight_is_named(lab):
    container = lab.attached(wrapped(macvlan()), **job("web"))
    container.sh("ip link set eth0 down")  # Then its master shows no sign of it.

    for command, finding_id in (("repair", "netns-hidden"), ("cleanup", "cleanup-hidden")):
        finding = by_id(lab.cli(command, "--json", prefix=IN_A_CONTAINER))[finding_id]
        assert subject(finding) == ["net", container.id, "eth0", "web/group"]


def test_cleanup_says_why_it_leaves_a_live_container(lab):
    lab.attached(wrapped(bridge()))
    assert list(by_id(lab.cli("cleanup", "--all", "--json"))) == ["cleanup-refused"]

    findings = by_id(lab.cli("cleanup", "--json", "--network", "net", "--valid", "-", stdin=b"stranger"))

    assert (findings["cleanup-recognised"]["severity"], findings["cleanup-recognised"]["network"]) == ("warning", "net")
    assert "still in a live netns" in findings["cleanup-spared"]["message"]


def test_cleanup_names_the_container_that_it_fails_on(lab):
    container = lab.attached(wrapped(bridge()))
    lab.records()[0].write_text("")

    assert subject(by_id(lab.cli("cleanup", "--json"))["cleanup-failed"]) == ["net", container.id, "eth0", None]


def test_cleanup_names_the_network_on_which_it_is_blind(lab):
    for _ in range(2):
        lab.attached(stock(bridge()))
    for lease in Path("/var/lib/cni/networks/net").iterdir():
        os.utime(lease, (0, 0))

    reply = lab.cli("cleanup", "--json", "--network", "net", "--unrecorded", prefix=IN_A_CONTAINER)

    assert subject(by_id(reply)["cleanup-blind"]) == ["net", None, None, None]


def test_watch_reports_a_killed_job_and_a_fight(lab):
    lab.attached(wrapped(bridge()))
    watch = Watch(lab.start([sys.executable, "-c", WATCH_IN_JSON], lab.environment(PYTHONPATH=str(ROOT))))

    def reported():
        lines = watch.printed.split("\n")[:-1]
        return {finding["id"] for line in lines for finding in json.loads(line)["findings"]}

    def kill_a_job():
        for pid in Path(f"/proc/{watch.pid}/task/{watch.pid}/children").read_text().split():
            with suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGKILL)

    wait_until(lambda: flush() or "repair-undone" in reported(), 120, pause=0.3)
    wait_until(lambda: kill_a_job() or "watch-job-failed" in reported(), 60)
    os.kill(watch.pid, signal.SIGTERM)
