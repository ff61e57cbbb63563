"""`firewall` takes a result's first interface for the bridge that its `ingressPolicy` isolates."""

import pytest

from tests.lab.conflists import FIREWALL, bridge, chained, ptp, stock, wrapped
from tests.lab.traffic import is_refused, reaches

ISOLATING = {**FIREWALL, "ingressPolicy": "same-bridge"}


def ours(number, form):
    """The plugins before `firewall`."""
    plugin = bridge(number, default=True)
    return {
        "wrapped": wrapped(plugin, ptp(number + 10, ifname="aux0")),
        "chained": chained(plugin),
        "before": stock(plugin, *wrapped(ptp(number + 10, ifname="aux0"))["plugins"]),
    }[form]["plugins"]


@pytest.mark.parametrize("form", ["wrapped", "chained", "before"])
def test_a_firewall_after_cni_order_isolates_the_primarys_bridge(lab, servers, form):
    first, second = (stock(*ours(number, form), ISOLATING, name=f"net{number}") for number in (1, 2))
    server, neighbour, stranger = lab.attached(first), lab.attached(first), lab.attached(second)
    servers.listen(server.netns, 80)

    assert reaches(neighbour.netns, "10.1.0.2", 80)
    assert is_refused(servers, stranger.netns, "10.1.0.2", 80)
    assert [item["name"] for item in server.result["interfaces"]][:2] == ["br1", "eth0"]
    assert server.result["ips"][0]["interface"] == 1
    lab.check(first, server).ok()


def test_the_bridge_is_first_in_whatever_order_it_was_given(lab):
    container = lab.attached(stock(bridge()))
    given = container.result
    backwards = {**given, "interfaces": given["interfaces"][::-1], "ips": [{**given["ips"][0], "interface": 0}]}

    results = [lab.add(chained(), container, previous=previous).ok() for previous in (given, backwards)]

    assert results[0] == results[1] and results[0]["interfaces"][0]["name"] == "br88"
