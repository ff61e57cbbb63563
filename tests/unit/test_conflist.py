"""Whatever a file holds, validate's decisions give findings and wrap a file or a refusal."""

import json

from hypothesis import given
from hypothesis import strategies as st

from cni_order.commands.conflist import lint
from cni_order.commands.conflist.forecast import forecast
from cni_order.commands.conflist.loading import interpret
from cni_order.commands.conflist.overlaps import overlaps
from cni_order.commands.conflist.placement import placement
from cni_order.commands.conflist.stock import refusals
from cni_order.commands.conflist.wrapping import wrap
from cni_order.spec.errors import CniError
from tests.lab.conflists import FIREWALL, PORTMAP, bridge, macvlan, stock, wrapped

RANGE = {"subnet": "10.1.0.0/24", "rangeStart": "10.1.0.5", "gateway": "10.1.0.1"}
STATIC = {"type": "static", "addresses": [{"address": "10.1.0.7/24", "gateway": "10.1.0.1"}]}
GOOD = [
    stock(bridge(ipam={"type": "host-local", **RANGE}, mtu=1400, isDefaultGateway=True), FIREWALL, PORTMAP),
    wrapped(macvlan(), bridge(dual=True, ifname="aux0"), hostLink={}, primary={"subnets": ["10.88.0.0/16"]}),
    stock(bridge(ipam=STATIC), wrapped(PORTMAP)["plugins"][0], {**FIREWALL, "ingressPolicy": "open"}),
]
ODD = st.sampled_from([None, True, 0, 1.5, "", "x", "::1", "fd00::/64", "0.0.0.0/0", "a\0/", [], [[]], [{}], {}])


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


@st.composite
def damaged(draw):
    document = json.loads(json.dumps(draw(st.sampled_from(GOOD))))
    for _ in range(draw(st.integers(1, 3))):
        owner, key = draw(st.sampled_from(list(places(document))))
        owner[key] = json.loads(json.dumps(draw(ODD)))
    return json.dumps(document).encode()


@given(damaged(), damaged())
def test_a_damaged_file_gives_findings_that_say_where(first, second):
    one, other = (interpret("/none/net.conflist", data) for data in (first, second))

    found = [*lint.form(one), *lint.our_entry(one), *(finding for _, finding in overlaps([one, other]))]
    found += [*placement(one), *refusals(one), *forecast(one)] if one.is_whole else []

    assert found and not any(finding.message.startswith((":", ".")) for finding in found)


@given(damaged(), st.sampled_from([(False, False), (True, False), (False, True)]))
def test_a_damaged_file_is_wrapped_or_refused(data, flags):
    try:
        text = wrap("/none/net.conflist", data, host_link=flags[0], chained=flags[1]).text
    except CniError as error:
        assert error.code in (1, 6, 7)
    else:
        assert interpret("/none/net.conflist", text.encode()).ours
