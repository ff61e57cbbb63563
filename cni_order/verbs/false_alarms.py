"""Telling when a stock plugin's CHECK has failed a healthy container, since a runtime destroys a network that fails.

If a change to its config gets the plugin past its complaint, it is asked again. Otherwise, where it is known to look in
the wrong place, we look for ourselves. `said` is always the message of the plugin's error.
"""

from __future__ import annotations

from ..config.chains import Chain, Delegate
from ..context import Context
from ..host.netns import Netns
from ..host.rtnetlink import Rtnetlink
from ..known import plugins as known
from ..live.state import HostState
from ..live.wants import Wants
from ..objects.kind import PORTS
from ..objects.kinds import kinds
from ..records.model import Record
from ..repair.plugins import missing_rules
from ..spec.document import get
from ..spec.results import Result
from .expectations import with_cni_args, with_key


def with_corrected_config(delegate: Delegate, chain: Chain, said: str, host: Netns, netns_path: str) -> Delegate | None:
    """The delegate with a config that gets past its complaint, if that is about nothing that harms the container."""
    if delegate.has(known.TUNES) and known.error_says(said, known.PROMISCUOUS):
        return with_cni_args(delegate, {"promisc": True})
    if delegate.has(known.ON_A_MASTER) and known.error_says(said, known.NO_DEFAULT_MASTER):
        netns = Netns.open(netns_path)
        link = Rtnetlink(netns).link(chain.ifname) if netns else None
        if link and link.leads_to and (master := host.name(link.leads_to[1])):
            return with_key(delegate, "master", master)
    return None


def is_false_alarm(
    context: Context, record: Record, chain: Chain, delegate: Delegate, netns_path: str, said: str
) -> bool:
    """Whether a delegate's CHECK failed in a way that is known to mislead, and our own look finds nothing wrong."""
    # Other plugins share the stock ones' code for routes, but may also check routes that we know nothing of.
    if known.error_says(said, known.ROUTE_NOT_IN_MAIN) and (delegate.is_stock or chain.moves_routes):
        netns = Netns.open(netns_path)
        return netns is not None and _has_addresses_and_routes(netns, chain)
    if known.error_says(said, known.PORTS_UNCHECKED) and delegate.has(known.MAPS_PORTS):
        return _has_port_rules(context, record, chain)
    if _failed_on_its_config(delegate, said):
        netns = Netns.open(netns_path)
        if not netns or not netns.index(chain.ifname):
            return False
        return not delegate.bridge or _is_plugged_in(chain, delegate.bridge, context.host)
    return False


def _has_addresses_and_routes(netns: Netns, chain: Chain) -> bool:
    """Whether the chain's interface has its addresses, and each of its routes in a table that some rule leads to."""
    netlink = Rtnetlink(netns)
    index = netns.index(chain.ifname) or 0
    if not {(index, address.alone) for address in chain.addresses} <= set(netlink.addresses()):
        return False
    if chain.has(known.LOSES_ROUTES):
        return True
    routes = (chain.result or Result()).routes
    tables = {(rule.version, rule.table) for rule, _ in netlink.routing_rules() if rule.table}
    tables |= {(route.destination.version, route.table) for route in routes}
    standing = [route for table in tables for route in netlink.routes(*table).get(index, ())]
    # A route that is wanted with no gateway may stand with any.
    present = {(route.destination, gateway) for route in standing for gateway in (route.gateway, None)}
    wanted = [(address, None) for address in chain.addresses] + [(route.destination, route.gateway) for route in routes]
    return all((destination.network, gateway) in present for destination, gateway in wanted)


def _has_port_rules(context: Context, record: Record, chain: Chain) -> bool:
    """Whether all the rules for a chain's host ports stand. It is False if they can't be worked out."""
    state = HostState(context, whole=False)
    mappings = Wants.of_chains(state, record, [chain], kinds().values()).by_kind[PORTS]
    return bool(mappings) and not any(missing_rules(state, mapping) for mapping in mappings)


def _failed_on_its_config(delegate: Delegate, said: str) -> bool:
    """Whether a plugin's CHECK failed on a valid config that it can't handle, before it looked at the container."""
    if delegate.has(known.SHAPES):  # Older releases crash if they have no limits, as for a pod that asks for none.
        places = delegate.config, get(delegate.config, "runtimeConfig", "bandwidth")
        return not said and not any(get(place, key) for place in places for key in ("ingressRate", "egressRate"))
    return delegate.has(known.ON_A_BRIDGE) and not delegate.ipam_type and known.error_says(said, known.NO_IPAM_NAMED)


def _is_plugged_in(chain: Chain, bridge: str, host: Netns) -> bool:
    """Whether the chain's veth is still a port of its bridge."""
    links = [Rtnetlink(host).link(name) for name in chain.veths]
    return bool(links) and all(link and link.master == host.index(bridge) for link in links)
