"""`watch` on the real kernel. Its timing is pinned in tests/unit/test_schedule.py."""

import os
import re
import signal
import time
from pathlib import Path

from tests.lab.conflists import FIREWALL, PORTMAP, bridge, macvlan, ports, stock, wrapped
from tests.lab.firewalls import Firewalld
from tests.lab.host import sh, wait_until
from tests.lab.reloads import flush, watching
from tests.lab.site import batch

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
        for _ in range(6):
            assert "keeps undoing" not in watch.printed
            restored = watch.printed.count("restored")
            flush()
            wait_until(lambda restored=restored: watch.printed.count("restored") > restored, 60)

        wait_until(lambda: "keeps undoing" in watch.printed)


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


def work_done(watch):
    """Once it is at rest: a number that every job raises, since it counts the page faults of those that have ended."""

    def faults():
        return int(Path(f"/proc/{watch.pid}/stat").read_text().rpartition(")")[2].split()[8])

    def rests():
        before = faults()
        time.sleep(1.5)
        return watch.is_waiting() and faults() == before and before

    return wait_until(rests, 60)


def test_what_others_lose_starts_no_repair(lab):
    lab.attached(wrapped(macvlan(dual=True), PORTMAP, hostLink={}), runtime=ports(8080))
    rules = "".join(f"-A KUBE-SERVICES -p tcp --dport {port} -j RETURN\n" for port in range(1, 15001))
    with watching(lab) as watch:
        before = work_done(watch)

        batch(
            None,
            "link add other up type veth peer name other-peer",
            *(f"addr {verb} {ip} dev other" for ip in ("10.7.0.1/24", "fd00:7::1/64") for verb in ("add", "del")),
            *(f"route {verb} 192.168.50.9 dev lan0" for verb in ("add", "del")),
            *(f"rule {verb} priority 63 from 10.7.0.0/24 lookup 7" for verb in ("add", "del")),
            "addr change fd00:50::1/64 dev lan0 valid_lft 900 preferred_lft 900",
            "addr change 192.168.50.1/24 dev lan0 valid_lft 900 preferred_lft 900",
        )
        sh("tc -batch -", stdin="qdisc add dev other clsact\nqdisc del dev other clsact\n")
        batch(None, "link set other down", "link del other")
        os.kill(watch.pid, signal.SIGSTOP)  # So that all of it has to wait in the socket.
        for _ in range(2):
            sh("iptables-restore --noflush", stdin=f"*nat\n:KUBE-SERVICES - [0:0]\n{rules}COMMIT\n")
        os.kill(watch.pid, signal.SIGCONT)
        sh("nft add table inet other; add set inet other banned { type ipv4_addr; elements = { 10.7.0.2 } }")
        sh("nft delete element inet other banned { 10.7.0.2 }; delete table inet other")

        assert work_done(watch) == before


def test_each_loss_of_ours_is_mended(lab):
    lab.attached(wrapped(macvlan(dual=True), PORTMAP, hostLink={}), runtime=ports(8080))
    (host_end,) = re.findall(r"cnio-\w+", sh("ip -br link"))
    table, table6 = (re.findall(r"lookup (\d{10})", sh(f"ip -{version} rule"))[0] for version in (4, 6))
    losses = (
        f"ip -6 route flush table {table6}",
        f"ip rule del lookup {table}",
        f"tc filter del dev {host_end} ingress",
        "iptables -F INPUT",
        "iptables -t nat -F OUTPUT",
        "nft flush table inet cni_order",
    )

    def seen():
        return lab.state(), sh(f"tc filter show dev {host_end} ingress").count("bytecode")

    before = seen()
    for some in (losses[:3], losses[3:]):  # More in a row would be taken for a fight.
        with watching(lab) as watch:
            for loss in some:
                work_done(watch)
                sh(loss)
                wait_until(lambda: seen() == before, 60, pause=0.2)
            wait_until(lambda: "restored" in watch.printed)


def test_an_address_that_comes_to_or_leaves_a_links_subnet_starts_a_repair(lab):
    with watching(lab) as watch:
        sh("ip addr add 192.168.50.2/32 dev lan0")
        work_done(watch)  # It has looked for subnets by now, and found none.
        lab.attached(wrapped(macvlan(dual=True), hostLink={}))
        counts = [work_done(watch)]

        for change in ("add fd00:50::2/128", "del 192.168.50.2/32", "add 192.168.50.2/32"):
            sh(f"ip addr {change} dev lan0")
            counts.append(work_done(watch))

        assert len(set(counts)) == 4


def test_firewallds_reload_is_noticed_where_a_zones_source_is_all_that_we_have(lab):
    firewalld = Firewalld(lab)
    lab.attached(wrapped(macvlan(), {"type": "firewall", "backend": "firewalld"}))
    with watching(lab) as watch:
        work_done(watch)

        firewalld.reload()

        wait_until(lambda: "restored" in watch.printed, 60)
        assert sh("firewall-cmd --zone=trusted --list-sources").split() == ["192.168.50.100/32"]


def test_a_links_grants_pass_a_policy_of_drop_that_comes_after_a_flush(lab):
    lab.attached(wrapped(macvlan(), hostLink={}))
    sh("nft delete table ip filter")
    with watching(lab) as watch:
        work_done(watch)

        sh("iptables -P FORWARD DROP")

        wait_until(lambda: "cnio-" in sh("iptables -S FORWARD"), 60, pause=0.2)
