"""Slow work holds one container's lock and comes after everyone's rules, so that nobody else waits for it."""

import os
import select
from contextlib import contextmanager

from tests.lab.conflists import FIREWALL, PORTMAP, bridge, macvlan, ports, wrapped
from tests.lab.dhcp import start_daemon, start_server, stop
from tests.lab.host import HOME, wait_until
from tests.lab.reloads import flush, troubles, watching
from tests.lab.traffic import ask

DHCP = wrapped(macvlan(ipam={"type": "dhcp"}), name="lan")
BRIDGED = wrapped(bridge(default=True), FIREWALL, PORTMAP)


class SlowPlugin:
    """A real plugin whose ADD waits until it is told to go on, as for a server that takes its time."""

    def __init__(self, lab, name):
        real, lab.plugins = lab.plugins, HOME / "slow"
        lab.plugins.mkdir()
        for plugin in set(os.listdir(real)) - {name}:
            (lab.plugins / plugin).symlink_to(f"{real}/{plugin}")
        (lab.plugins / name).write_text(
            f'#!/bin/sh\nif [ "$CNI_COMMAND" = ADD ] && [ -p {HOME}/go ]; then\n'
            f'echo "$CNI_CONTAINERID" >{HOME}/asked; read -r _ <{HOME}/go\nfi\nexec {real}/{name} "$@"\n'
        )
        (lab.plugins / name).chmod(0o755)

    def slow_down(self):
        os.mkfifo(HOME / "asked"), os.mkfifo(HOME / "go")
        self._asked, self._go = (os.open(HOME / name, os.O_RDWR) for name in ("asked", "go"))

    @contextmanager
    def next_add(self):
        """Gives the container's ID. Its ADD waits for the block."""
        assert select.select([self._asked], [], [], 60)[0]
        try:
            yield os.read(self._asked, 100).decode().strip()
        finally:
            os.write(self._go, b"\n")


def restarted_daemon(lab, count):
    """Returns the containers by ID, what slows their exchanges, and a function that restarts the daemon."""
    real, dhcp = lab.plugins, SlowPlugin(lab, "dhcp")
    start_server(lab, 60, 70)
    daemon = start_daemon(lab, real)
    containers = {container.id: container for container in (lab.attached(DHCP) for _ in range(count))}
    dhcp.slow_down()
    return containers, dhcp, lambda: (stop(lab, daemon), start_daemon(lab, real))


def test_while_repair_waits_for_dhcp_the_rules_are_back_and_another_containers_del_goes_through(lab, servers):
    containers, dhcp, restart = restarted_daemon(lab, 3)
    servers.listen(lab.attached(BRIDGED, runtime=ports(8080)).netns, 80)
    restart(), flush()

    repairing = lab.start([lab.executable, "repair", "--json"])

    with dhcp.next_add() as first:
        assert ask(lab.lan.netns, "192.168.50.1", 8080)
        going = next(container for container in containers.values() if container.id != first)
        lab.delete(DHCP, going).ok()
    with dhcp.next_add() as second:
        assert {first, second, going.id} == containers.keys()
    reply = lab.finish(repairing)
    assert (troubles(reply), reply.stdout.count("the renewal of")) == (set(), 2)


def test_watch_mends_a_flush_while_it_waits_for_dhcp(lab, servers):
    _, dhcp, restart = restarted_daemon(lab, 2)
    servers.listen(lab.attached(BRIDGED, runtime=ports(8080)).netns, 80)
    with watching(lab) as watch:
        restart()

        with dhcp.next_add():
            flush()
            wait_until(lambda: "host port 8080" in watch.printed, 7)  # The exchange would be given up after 8.
            assert ask(lab.lan.netns, "192.168.50.1", 8080)

        with dhcp.next_add():
            pass
        wait_until(lambda: watch.printed.count("the renewal of") == 2, 60)


def test_an_interface_is_made_again_after_the_others_rules_are_back(lab, servers):
    maker = SlowPlugin(lab, "macvlan")
    container = lab.attached(wrapped(macvlan(), PORTMAP, name="lan"), runtime=ports(8081))
    servers.listen(lab.attached(BRIDGED, runtime=ports(8080)).netns, 80)
    rules = lab.rules()
    maker.slow_down(), container.sh("ip link del eth0"), flush()

    repairing = lab.start([lab.executable, "repair"])

    with maker.next_add():
        assert ask(lab.lan.netns, "192.168.50.1", 8080)
    lab.finish(repairing).ok()
    assert (container.links(), lab.rules()) == (["eth0"], rules)
