"""What plugins later in a list may rightly have changed, so that CHECK doesn't take it for damage."""

from __future__ import annotations

from ..config.chains import Chain
from ..host.netns import Netns
from ..known import plugins as known
from ..spec.addresses import Cidr
from ..spec.document import get, without
from ..spec.results import InterfaceKey, Result
from ..spec.value import replace


def as_left(chain: Chain, ours: Result | None, final: Result | None) -> Chain:
    """A chain as its delegates should find it now. `ours` is our whole result, and `final` that of the whole list."""
    delegates = list(chain.delegates)
    for number, delegate in enumerate(delegates):
        tuned = [mtu for one in delegates[number + 1 :] if one.has(known.TUNES) and (mtu := get(one.config, "mtu"))]
        if tuned and delegate.has(known.CHECKS_MTU) and get(delegate.config, "mtu"):
            delegates[number] = replace(delegate, config={**without(delegate.config, ["mtu"]), "mtu": tuned[-1]})
    result = chain.result
    if result and ours and final:
        result = _with_changes(_with_macs(result, final), ours, final, (chain.ifname, True))
    return replace(chain, delegates=tuple(delegates), result=result)


def _with_macs(own: Result, final: Result) -> Result:
    macs = {item.key: item.mac for item in final.interfaces if item.mac}
    interfaces = (
        replace(item, fields={**item.fields, "mac": macs[item.key]}) if item.mac and item.key in macs else item
        for item in own.interfaces
    )
    return replace(own, interfaces=tuple(interfaces))


def _with_changes(own: Result, ours: Result, final: Result, key: InterfaceKey) -> Result:
    """Less the addresses and routes that the final result has lost, and with what it has gained."""
    addresses = [address for address in final.addresses if address.interface == key]
    if not {address.cidr for address in addresses} & {address.cidr for address in own.addresses}:
        return own  # We left this chain's addresses and routes out ourselves.
    listed = {item.key for item in ours.interfaces}
    theirs = _targets(ours) - _targets(own)
    return replace(
        own,
        interfaces=(*own.interfaces, *(item for item in final.interfaces if item.key not in listed)),
        addresses=(*addresses, *(address for address in own.addresses if address.interface != key)),
        routes=tuple(route for route in final.routes if (route.destination, route.gateway) not in theirs),
    )


def _targets(result: Result) -> set[tuple[Cidr, Cidr | None]]:
    return {(route.destination, route.gateway) for route in result.routes}


def has_only_moved_routes(netns: Netns, chain: Chain) -> bool:
    """Whether the interface has its addresses, and each of its routes in a table that some rule leads to."""
    from ..cidr import network  # These are for the few chains whose routes have moved.
    from ..host.rtnetlink import Rtnetlink

    netlink, index, result = Rtnetlink(netns), netns.index(chain.ifname) or 0, chain.result or Result()
    addresses = [address.cidr for address in result.addresses if address.interface == (chain.ifname, True)]
    if not {(index, address.alone) for address in addresses} <= set(netlink.addresses()):
        return False
    if chain.has(known.LOSES_ROUTES):
        return True
    tables = {(rule.version, rule.table) for rule, _ in netlink.routing_rules() if rule.table}
    tables |= {(route.destination.version, route.table) for route in result.routes}
    found = [route for table in tables for route in netlink.routes(*table).get(index, ())]
    present = {(route.destination, gateway) for route in found for gateway in (route.gateway, None)}
    wanted = [(address, None) for address in addresses] + [(r.destination, r.gateway) for r in result.routes]
    return all((network(destination), gateway) in present for destination, gateway in wanted)
