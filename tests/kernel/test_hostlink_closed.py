"""A link opens nothing that wasn't asked for, and what it can't do safely is refused."""

import pytest

from tests.lab.conflists import macvlan, wrapped
from tests.lab.host import saved
from tests.lab.kernels import without_nft
from tests.lab.site import FAMILIES, OPEN, Flow, Site
from tests.lab.traffic import pings


def validated(lab, conflist):
    """The status of `validate`, and the severity of each finding that concerns the link."""
    reply = lab.cli("validate", "--json", saved(conflist))
    found = {one["id"]: one["severity"] for one in reply.json["findings"] if "hostLink" in one["message"]}
    return reply.status, found


def test_without_allow_a_link_reaches_no_port_and_with_any_it_reaches_all(lab, servers):
    site = Site(lab, servers)
    site.listen(None, 22)
    closed, opened = site.attach({}, 8080), site.attach(OPEN)

    site.expect(
        lambda net: {
            **{Flow(closed, address, 22): None for address in (net.fixed, net.host)},
            Flow(opened, net.fixed, 22): opened.ip[net.index],
            Flow(None, closed.ip[net.index], 80): net.fixed,
            Flow(site.router, net.host, 8080): net.fixed,
        }
    )
    assert [pings(one.netns, net.fixed) for one in (closed, opened) for net in FAMILIES] == [False] * 2 + [True] * 2
    assert validated(lab, closed.conflist) == (0, {"link-allow-missing": "warning"})
    assert validated(lab, opened.conflist) == (0, {})


REFUSED = {
    "routes beside it": ({"hostLink": OPEN, "routes": ["10.9.0.0/24"]}, 2, "move it into", "link-key-misplaced"),
    "allow beside it": ({"hostLink": OPEN, "Allow": []}, 2, "allow: stands beside hostLink", "link-key-misplaced"),
    "iptables": ({"hostLink": {**OPEN, "backend": "iptables"}}, 7, 'remove "backend"', "config-invalid"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_file_that_add_refuses_fails_no_other_verb(lab, case):
    keys, code, said, finding = REFUSED[case]
    lab.attached(wrapped(macvlan(), hostLink={}))
    before, running = lab.state(), lab.attached(wrapped(macvlan(), hostLink=OPEN))
    conflist, with_running = wrapped(macvlan(), version="1.1.0", **keys), lab.state()

    assert said in lab.add(conflist, lab.container()).error(code)

    assert (lab.state(), validated(lab, conflist)) == (with_running, (1, {finding: "error"}))
    lab.invoke("STATUS", lab.netconf(conflist)).ok()
    lab.gc(conflist, [running]).ok()
    lab.check(conflist, running).ok()
    lab.delete(conflist, running).ok()
    assert lab.state() == before


def test_the_wrappers_own_dns_may_stand_beside_a_link(lab):
    conflist = wrapped(macvlan(), hostLink={}, dns={"nameservers": ["192.168.50.254"]})

    assert lab.attached(conflist).result["dns"] == {"nameservers": ["192.168.50.254"]}


def test_without_nft_add_names_it_and_changes_nothing(lab):
    conflist, container, before = wrapped(macvlan(), hostLink=OPEN, version="1.1.0"), lab.container(), lab.state()

    with without_nft():
        assert "install the package nftables" in lab.add(conflist, container).error(7)

        assert validated(lab, conflist) == (0, {"link-impossible": "warning"})
        lab.invoke("STATUS", lab.netconf(conflist)).ok()
        lab.delete(conflist, container).ok()
    assert (lab.state(), container.links()) == (before, [])
