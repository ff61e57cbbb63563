"""Real firewalld and ufw beside a host link: what they block, the documented remedies, and their reloads."""

import re

from tests.lab.firewalls import Firewalld, Ufw
from tests.lab.host import sh
from tests.lab.product import ROOT
from tests.lab.site import BEHIND, V4, Flow, Site, both

LINK = {"allow": both(8500), "services": dict.fromkeys(both(53), "127.0.0.1:8600"), "routes": BEHIND}


def remedies(program):
    """The commands that the manual gives."""
    commands = re.findall(rf"^{program} .*cnio-.*", (ROOT / "docs/host-link.md").read_text(), re.M)
    assert commands
    return commands


def blocked(lab):
    return [one["message"] for one in lab.cli("doctor", "--json").json["findings"] if one["id"] == "link-blocked"]


def start(site):
    site.listen(None, 22, 8500)
    site.listen(site.behind, 80)
    site.servers.listen(None, 8600, ["127.0.0.1"])
    container = site.attach(LINK, 8080, routed=True)

    def always(net):
        return {
            Flow(container, net.fixed, 8500): container.ip[net.index],
            Flow(container, net.fixed, 22): None,
            Flow(None, container.ip[net.index], 80, protocols=("tcp",)): net.fixed,
        }

    def with_rules(net):
        return {
            Flow(None, container.ip[net.index], 80): net.fixed,
            Flow(container, V4.fixed, 53): container.ip[0],
            Flow(container, net.behind, 80): container.ip[net.index],
            Flow(site.router, net.mgmt, 8080): net.fixed,
        }

    return container, always, with_rules


def test_firewalld_needs_the_documented_remedy_and_its_reload_opens_nothing(lab, servers):
    site, firewalld = Site(lab, servers), Firewalld(lab)
    container, always, with_rules = start(site)
    site.expect(lambda net: {Flow(container, net.fixed, 8500): None})
    assert "8500/tcp at 169.254.1.1" in blocked(lab)[0]

    for command in remedies("firewall-cmd"):
        sh(command)
    site.expect(always, with_rules)
    assert blocked(lab) == []

    firewalld.reload()
    site.expect(always)
    assert blocked(lab) == []
    assert "restored" in lab.cli("repair").ok()
    site.expect(always, with_rules)


def test_ufw_needs_no_remedy_and_its_reload_opens_nothing(lab, servers):
    site, ufw = Site(lab, servers), Ufw(lab)
    _, always, with_rules = start(site)
    site.expect(always, with_rules)
    assert blocked(lab) == []

    ufw.reload()
    site.expect(always, with_rules)
    sh("/usr/lib/ufw/ufw-init flush-all")
    site.expect(always)
