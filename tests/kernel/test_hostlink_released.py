"""Links that release 0.1 made, beside new ones."""

import json
import re

import pytest

from tests.lab import product
from tests.lab.conflists import PORTMAP, macvlan, wrapped
from tests.lab.host import HOME, sh
from tests.lab.site import BACKENDS, BEHIND, BRIDGE, Flow, Site, both

OLD = {"allow": both(8500), "routes": BEHIND[::-1]}


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    source = product.released_source(folder / "source")
    done = product.run_installer("--bin-dir", folder / "bin", "--lib-dir", folder / "lib", source=source)
    assert done.returncode == 0, done.stderr
    return folder / "bin/cni-order"


@pytest.mark.parametrize("backend", BACKENDS)
def test_they_work_pass_check_are_repaired_converted_and_torn_down_whole(released, lab, servers, backend):
    site = Site(lab, servers, backend)
    site.listen(None, 22, 8500)
    site.listen(site.behind, 80)
    proxy, current, lab.executable = site.on_bridge(), lab.executable, released
    conflist = wrapped(macvlan(dual=True), PORTMAP, hostLink=OLD)
    first, second = site.start(conflist, 8080), site.start(conflist)
    lab.executable = current
    lab.check(conflist, second).ok()
    new = site.attach({"from": BRIDGE, "clientAddress": "keep"}, 8081, routed=True)

    def flows(net):
        return {
            Flow(first, net.fixed, 8500): first.ip[net.index],
            Flow(first, net.fixed, 22): None,
            Flow(first, net.behind, 80): first.ip[net.index],
            Flow(None, first.ip[net.index], 80): net.fixed,
            Flow(site.router, net.host, 8080): net.fixed,
            Flow(site.router, net.host, 8081): net.lan,
            Flow(proxy, new.ip[net.index], 81): proxy.ip[net.index],
        }

    site.expect(flows)
    for command in ("iptables -t mangle -F", "ip6tables -t mangle -F", f"ip link set {first.host_end} down"):
        sh(command)
    assert "rules differ" in lab.cli("repair").ok()
    lab.check(conflist, second).ok()
    site.expect(flows)
    assert "release 0.1 made its link" in lab.cli("doctor").stdout

    lab.delete(conflist, second).ok()
    (HOME / "net.conflist").write_text(json.dumps(conflist))
    assert "to a guarded one" in lab.cli("apply", HOME / "net.conflist").ok()

    site.expect(flows)
    assert [rule for rule in lab.rules() if re.search("CNI-ORDER-[IF]-", rule)] == []
    assert "cnio-" not in sh("ip route") + sh("ip -6 route") and "clsact" in sh(f"tc qdisc show dev {first.host_end}")
    for container in (first, new):
        lab.delete(container.conflist, container).ok()
    lab.cli("cleanup", "--all").ok()
    assert [item for item in lab.state() if re.search("cni.order|CNI-ORDER|cnio-|^rule", item)] == []
