"""The operator's bans in iptables hold for connections to a linked container, and everybody else still gets in."""

import pytest

from tests.lab.firewalls import Ufw
from tests.lab.host import sh, wait_until
from tests.lab.reloads import troubles, watching
from tests.lab.site import BEHIND, BRIDGE, FAMILIES, V4, Flow, Site, both
from tests.lab.traffic import ask, reaches

# X stands for the banned client.
FIREWALLS = {
    "a ban": ["-A FORWARD -s X -j DROP"],
    "a policy": ["-A FORWARD -s X -j DROP", "-P FORWARD DROP"],
    "a catch-all": ["-A FORWARD -s X -j DROP", "-A FORWARD -p tcp -j REJECT", "-A FORWARD -j REJECT"],
    "Docker's chain": ["-N DOCKER-USER", "-A DOCKER-USER -s X -j DROP", "-A FORWARD -j DOCKER-USER", "-P FORWARD DROP"],
    "behind a chain's catch-all": ["-N OWN", "-A OWN -j REJECT", "-A FORWARD -j OWN", "-A FORWARD -s X -j DROP"],
    "both in one chain": ["-N OWN", "-A OWN -s X -j DROP", "-A OWN -j REJECT", "-A FORWARD -j OWN"],
}


def load(commands):
    for net in FAMILIES:
        for command in commands:
            sh(f"{net.iptables} {command.replace(' X ', f' {net.remote} ')}")


def only_the_ban_holds(site):
    return lambda net: {
        Flow(site.router, net.mgmt, 8080, net.remote): None,
        Flow(site.router, net.mgmt, 8080): net.fixed,
    }


@pytest.mark.parametrize("comes", ["before", "after"])
@pytest.mark.parametrize("firewall", FIREWALLS)
def test_a_ban_holds_and_others_get_in(lab, servers, backend, firewall, comes):
    site = Site(lab, servers, backend)
    load(FIREWALLS[firewall] if comes == "before" else ())
    site.attach({}, 8080)
    if comes == "after":
        load(FIREWALLS[firewall])
        assert "repair-needed" in troubles(lab.cli("doctor", "--json"))
        lab.cli("repair").ok()

    site.expect(only_the_ban_holds(site))
    lab.cli("repair", "--check").ok()
    lab.cli("cleanup", "--all", "--force").ok()
    assert "cnio-" not in " ".join(lab.rules())


def test_a_ban_holds_for_from_too_but_not_for_what_a_container_dials(lab, servers):
    site = Site(lab, servers)
    site.listen(site.behind, 80)
    proxy = site.on_bridge()
    load(["-A FORWARD -j REJECT"])
    for net in FAMILIES:
        for banned in (net.behind, proxy.ip[net.index]):
            sh(f"{net.iptables} -I FORWARD -s {banned} -j DROP")
    container = site.attach({"routes": BEHIND, "from": BRIDGE, "allow": both(8080)}, 8080, routed=True)

    site.expect(
        lambda net: {
            Flow(proxy, container.ip[net.index], 80): None,
            Flow(site.behind, net.host, 8080): None,
            Flow(container, net.behind, 80): container.ip[net.index],
            Flow(container, net.fixed, 8080): net.fixed,
        }
    )


@pytest.mark.parametrize(("comes", "ban"), [("before", "ufw's"), ("after", "ufw's"), ("after", "appended")])
def test_under_ufws_default_reject(lab, servers, comes, ban):
    site = Site(lab, servers)
    if comes == "after":
        site.attach({}, 8080)
    Ufw(lab)
    for command in ("default reject", "default reject routed"):
        sh(f"ufw {command}")
    for net in FAMILIES if ban == "ufw's" else ():
        sh(f"ufw route deny from {net.remote}")
    load(FIREWALLS["a ban"] if ban == "appended" else ())
    if comes == "before":
        site.attach({}, 8080)
    else:
        lab.cli("repair").ok()

    site.expect(only_the_ban_holds(site))


def test_watch_makes_a_later_ban_hold(lab, servers, backend):
    site = Site(lab, servers, backend)
    site.attach({}, 8080)
    with watching(lab):
        assert reaches(site.router.netns, V4.mgmt, 8080, source=V4.remote)

        sh(f"iptables -A FORWARD -s {V4.remote} -j DROP")

        wait_until(lambda: not ask(site.router.netns, V4.mgmt, 8080, source=V4.remote, timeout=0.5))
        assert reaches(site.router.netns, V4.mgmt, 8080)
