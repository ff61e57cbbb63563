"""Which changes to a conflist `apply` says need a restart, and which need none."""

from tests.lab.conflists import PORTMAP, macvlan, wrapped
from tests.lab.host import saved

RANGE = {"subnet": "192.168.50.0/24", "rangeStart": "192.168.50.100", "rangeEnd": "192.168.50.109"}


def network(ranges=((RANGE,),), link=None, **keys):
    plugin = macvlan(ipam={"type": "host-local", "ranges": ranges})
    return wrapped(plugin, PORTMAP, hostLink={"allow": [], **(link or {})}, **keys)


# Each file, and the keys for which a container of `network()` must be restarted.
CHANGES = {
    "slaac": (network(slaac=True), ["slaac"]),
    "dns": (network(dns={"nameservers": ["192.168.50.53"]}), ["dns"]),
    "openPorts": (network(openPorts=True), ["openPorts"]),
    "primary": (network(primary={"family": "ipv6"}), ["primary"]),
    "defaults spelled out": (network(slaac=False, dns={}, primary={}, secondaryAddresses="omit"), []),
    "keys that steer a call": (network(timeout=5, logLevel="debug", directRules=False, probe=0), []),
    "a wider range": (network([[{**RANGE, "rangeStart": "192.168.50.2", "rangeEnd": "192.168.50.200"}]]), []),
    "a further range": (network([[RANGE, {"subnet": "192.168.51.0/24"}]]), []),
    "a range without its address": (network([[{**RANGE, "rangeStart": "192.168.50.101"}]]), ["delegates"]),
    "another prefix": (network([[{**RANGE, "subnet": "192.168.50.0/23"}]]), ["delegates"]),
    "another gateway": (network([[{**RANGE, "gateway": "192.168.50.254"}]]), ["delegates"]),
    "a second address": (network([[RANGE], [{"subnet": "fd00:50::/64"}]]), ["delegates"]),
    "the link's name server": (network(link={"dns": "127.0.0.1:8600"}), ["hostLink.dns"]),
}


def restart_keys(lab, conflist):
    findings = lab.cli("apply", "--json", "--dry-run", saved(conflist)).ok()["findings"]
    return [finding["message"].split()[-1] for finding in findings if finding["id"] == "apply-needs-restart"]


def test_a_restart_is_asked_for_just_where_an_add_would_give_something_else(lab):
    lab.attached(network())

    said = {name: restart_keys(lab, conflist) for name, (conflist, _) in CHANGES.items()}

    assert said == {name: keys for name, (_, keys) in CHANGES.items()}


def test_a_container_that_was_told_its_links_name_server_needs_no_restart_for_another_target(lab):
    lab.attached(network(link={"dns": "127.0.0.1:8600"}))

    assert restart_keys(lab, network(link={"dns": "127.0.0.1:8601"})) == []
