"""`watch` on the real kernel. Its timing is pinned in tests/unit/test_schedule.py."""

import os
import re
import signal
import time
from pathlib import Path

from tests.lab.conflists import FIREWALL, PORTMAP, bridge, macvlan, ports, stock, wrapped
from tests.lab.host import sh, wait_until
from tests.lab.reloads import flush, watching

NOMAD = (bridge(), FIREWALL, PORTMAP)


def comes_back(lab, before):
    wait_until(lambda: lab.state() == before, 60, pause=0.2)


def test_rules_come_back_after_each_flush_also_of_containers_that_started_later(lab, backend):
    with watching(lab) as watch:
        lab.attached(wrapped(*NOMAD), runtime=ports(8080))
        lab.attached(wrapped(macvlan(), name="lan", hostLink={}))
        before = lab.state()
        for take_away in (flush, lambda: sh("iptables -t nat -D CNI-HOSTPORT-DNAT 1")):
            take_away()
            comes_back(lab, before)
        wait_until(lambda: watch.printed.count("the mapping of host port 8080/tcp") == 2)


def test_a_link_is_rewired_and_idle_watch_never_wakes_and_does_not_grow(lab):
    lab.attached(wrapped(macvlan(), hostLink={}))
    (host_end,) = re.findall(r"cnio-\w+", sh("ip -br link"))
    with watching(lab) as watch:
        sizes = []
        for command in ("addr flush dev {}", "link set {} down", "addr flush dev {}"):
            sh("ip " + command.format(host_end))
            wait_until(lambda: "192.168.50.100" in sh(f"ip route show table all dev {host_end}"), 60, pause=0.1)
            wait_until(watch.is_waiting)
            sizes.append((watch.status("VmRSS"), len(os.listdir(f"/proc/{watch.pid}/fd"))))

        def sleeps_through():
            woken = watch.status("voluntary_ctxt_switches")
            time.sleep(2.5)
            return watch.is_waiting() and watch.status("voluntary_ctxt_switches") == woken

        wait_until(sleeps_through, 60)
        assert watch.status("VmRSS") < sizes[0][0] + 256
        assert len(os.listdir(f"/proc/{watch.pid}/fd")) <= sizes[0][1]


def test_it_backs_off_from_a_fight(lab):
    lab.attached(wrapped(bridge()))
    with watching(lab) as watch:
        wait_until(lambda: flush() or "keeps undoing" in watch.printed, 120, pause=0.3)

        assert watch.printed.partition("keeps undoing")[0].count("restored") >= 6


def test_it_cleans_up_now_and_then_and_outlives_a_killed_job(lab):
    wrapper, bare = wrapped(*NOMAD), stock(bridge(70), FIREWALL, PORTMAP, name="bare")
    lab.attached(wrapper, runtime=ports(8080))
    lab.attached(bare)
    before = lab.state()
    for conflist in (wrapper, bare):
        lab.attached(conflist, runtime=ports(8081)).destroy()
    for lease in Path("/var/lib/cni/networks/bare").iterdir():
        os.utime(lease, (0, 0))
    Path("/var/lib/cni/networks/net/10.88.0.2").unlink()

    with watching(lab, "--interval", "0.5", "--unrecorded", "bare") as watch:
        comes_back(lab, before)

        def kill_a_job():
            for pid in Path(f"/proc/{watch.pid}/task/{watch.pid}/children").read_text().split():
                os.kill(int(pid), signal.SIGKILL)
            return "its process was killed" in watch.printed

        wait_until(kill_a_job, pause=0.05)
        flush()
        wait_until(lambda: "8080" in " ".join(lab.rules()), 60, pause=0.2)


def test_wrong_calls_are_refused(lab):
    assert [lab.cli("watch", *args).status for args in (["--interval", "0"], ["--unrecorded", "../x"])] == [2, 2]
