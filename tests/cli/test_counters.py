"""The counters of failures and repairs, and the file in which `watch` keeps the metrics."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.lab.conflists import FIREWALL, PORTMAP, bridge, macvlan, ports, wrapped
from tests.lab.host import DATA_DIR, HOME, sh, wait_until
from tests.lab.namespaces import tmpfs
from tests.lab.reloads import flush, watching
from tests.lab.tools import promtool

RUN = Path("/run/cni-order")
PLUGINS = (bridge(ipam={"type": "host-local", "subnet": "10.88.0.0/30"}), FIREWALL, PORTMAP)
SMALL = wrapped(*PLUGINS)  # Its pool has one address.
FILE = HOME / "textfiles/cni-order.prom"


def figures(text, name):
    """The values of one metric, by the values of their labels."""
    samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
    return {tuple(sample.labels.values()): sample.value for sample in samples if sample.name == f"cni_order_{name}"}


def in_file(name):
    return figures(FILE.read_text(), name) if FILE.exists() else {}


def test_failures_are_counted_by_cause_even_at_once_and_a_success_writes_no_counter(lab):
    first = lab.attached(SMALL)
    lab.check(SMALL, first).ok()
    assert not (RUN / "counters").exists()
    containers = [lab.container() for _ in range(4)]

    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda container: lab.add(wrapped(*PLUGINS, syslog=False), container).error(), containers))
    lab.invoke("../x", {"name": "../x"}, first).error()

    text = lab.cli("metrics", "--conf-dir", HOME).ok()
    assert figures(text, "failures_total") == {("pool-full", "net", "ADD"): 4, ("config-invalid", "", ""): 1}
    assert figures(text, "finding")["pool-full", "error"] == 1


@pytest.mark.parametrize("trouble", ["full", "read-only"])
def test_counters_that_cant_be_written_change_no_answer(lab, trouble):
    RUN.mkdir(), tmpfs(RUN, "size=4k")
    (RUN / "filler").write_bytes(bytes(4096))
    if trouble == "read-only":
        sh(f"mount -o remount,ro {RUN}")
    dead = lab.attached(SMALL, CNI_ARGS="IgnoreUnknown=1;K8S_POD_NAME=web")
    assert "no IP addresses available" in lab.add(SMALL, lab.container()).error(999)
    dead.destroy()

    lab.attached(SMALL)
    lab.delete(SMALL, dead).ok()
    lab.cli("metrics", "--conf-dir", HOME).ok()


def test_a_call_that_fails_for_a_read_only_disk_is_counted(lab):
    DATA_DIR.mkdir(), tmpfs(DATA_DIR), sh(f"mount -o remount,ro {DATA_DIR}")

    lab.add(wrapped(macvlan()), lab.container()).error(5)

    assert figures(lab.cli("metrics", "--conf-dir", HOME).ok(), "failures_total") == {("io-failed", "net", "ADD"): 1}


def test_watch_keeps_the_file_fresh_and_its_counters_outlast_a_restart(lab):
    FILE.parent.mkdir()
    bystander = HOME / "bystander"
    bystander.write_text("untouched")
    Path(f"{FILE}.tmp").symlink_to(bystander)
    lab.attached(SMALL, runtime=ports(8080))
    flags = ("--metrics", FILE, "--interval", "1", "--conf-dir", HOME)
    with watching(lab, *flags):
        lab.add(SMALL, lab.container()).error()
        flush()
        wait_until(lambda: in_file("repairs_total").get(("net",)) and in_file("failures_total"), 60)
    before = in_file("repairs_total"), in_file("failures_total")
    FILE.unlink()

    with watching(lab, *flags):
        written = wait_until(lambda: in_file("watch_timestamp_seconds"), 60)[()]
        wait_until(lambda: in_file("watch_timestamp_seconds")[()] > written, 60)

    assert (in_file("repairs_total"), in_file("failures_total")) == before
    assert ("pool-full", "error") in in_file("finding") and ("watch-off", "note") not in in_file("finding")
    assert (FILE.stat().st_mode & 0o777, bystander.read_text()) == (0o644, "untouched")
    promtool("check", "metrics", stdin=FILE.read_text())


def test_watch_repairs_while_the_file_cant_be_written_and_says_so_once(lab):
    lab.attached(SMALL, runtime=ports(8080))
    with watching(lab, "--metrics", FILE, "--interval", "1", "--conf-dir", HOME) as watch:
        wait_until(lambda: "writing the metrics failed" in watch.printed)
        flush()
        wait_until(lambda: "restored" in watch.printed, 60)
        FILE.parent.mkdir()
        wait_until(FILE.exists, 60)
        assert watch.printed.count("writing the metrics failed") == 1


def test_watch_refuses_to_replace_what_is_no_regular_file(lab):
    os.mkfifo(HOME / "fifo")

    for path in (HOME, HOME / "fifo", ""):
        reply = lab.cli("watch", "--metrics", path)
        assert reply.status == 2 and "--metrics" in reply.stderr
