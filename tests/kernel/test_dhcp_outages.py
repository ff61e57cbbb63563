"""A DHCP server that is away for longer than a lease lasts, or answers only after `repair` has given up."""

import pytest

from tests.lab.conflists import macvlan, wrapped
from tests.lab.dhcp import start_daemon, start_server, stop
from tests.lab.host import wait_until
from tests.lab.reloads import troubles
from tests.lab.tools import newest_plugins
from tests.lab.traffic import pings

DHCP = wrapped(macvlan(ipam={"type": "dhcp"}))
BEYOND_THE_ROUTER = "172.20.0.9"


@pytest.fixture(params=["1.1", "newest"])
def impatience(request, lab):
    """Choose a release of the plugins, and give the options with which its daemon soon gives up on a server."""
    if request.param == "1.1":
        return ["-timeout=1s", "-resendmax=1s"]
    lab.plugins = newest_plugins()
    return ["-timeout=1s", "-resendmax=1s", "-resendtimeout=2s"]


def is_up(container):
    return "state UP" in container.sh("ip link show eth0")


def exchanges(container):
    """The number of packet sockets in the container's netns, of which the daemon has one for each exchange."""
    return len(container.sh("cat /proc/self/net/packet").splitlines()) - 1


def expired(lab, impatience):
    """A container whose lease of 192.168.50.60 has expired, and its routes from before that."""
    lab.lan.sh(f"ip addr add {BEYOND_THE_ROUTER} dev lo")
    server = start_server(lab, 60, 60, seconds=4)
    start_daemon(lab, lab.plugins, *impatience)
    container = lab.attached(DHCP)
    routes = container.sh("ip route")
    stop(lab, server)
    wait_until(lambda: not is_up(container), 120)
    return container, routes


def test_an_expired_lease_comes_back_with_its_routes(lab, impatience):
    container, routes = expired(lab, impatience)
    assert troubles(lab.cli("repair", "--json")) == {"repair-failed"}
    start_server(lab, 60, 60)

    wait_until(lambda: lab.cli("repair").status == 0, 60)

    assert container.sh("ip route") == routes and pings(container.netns, BEYOND_THE_ROUTER)
    assert troubles(lab.cli("doctor", "--json")) == set()
    lab.check(DHCP, container).ok()


def test_an_expired_address_that_the_server_no_longer_gives_stays_off_the_lan(lab, impatience):
    container, _ = expired(lab, impatience)
    start_server(lab, 70, 70)

    assert "restart-needed" in troubles(lab.cli("repair", "--json"))

    assert not is_up(container) and not pings(lab.lan.netns, "192.168.50.60")


@pytest.mark.parametrize(("offered", "expected"), [(70, {"restart-needed"}), (60, set())])
def test_an_answer_that_comes_after_repair_gave_up_is_looked_at(lab, impatience, offered, expected):
    server, daemon = start_server(lab, 60, 60), start_daemon(lab, lab.plugins)
    container = lab.attached(DHCP)
    stop(lab, server), stop(lab, daemon), start_daemon(lab, lab.plugins, "-timeout=1s")
    for _ in range(2):
        assert (troubles(lab.cli("repair", "--json")), exchanges(container)) == ({"repair-failed"}, 1)
    start_server(lab, offered, offered)
    wait_until(lambda: not exchanges(container), 120)

    assert troubles(lab.cli("doctor", "--json")) == {"repair-needed"}
    assert [troubles(lab.cli(command, "--json")) for command in ("repair", "doctor")] == [expected, expected]


def test_check_notices_that_a_restarted_daemon_is_given_another_address(lab):
    server, daemon = start_server(lab, 60, 60), start_daemon(lab, lab.plugins)
    container = lab.attached(DHCP)
    stop(lab, server), stop(lab, daemon)
    start_server(lab, 70, 70), start_daemon(lab, lab.plugins)

    assert "no longer gives eth0 its address" in lab.check(DHCP, container).error()

    assert troubles(lab.cli("doctor", "--json")) == {"restart-needed"}
