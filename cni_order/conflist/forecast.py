"""Which interface's address each runtime will report, by ordering the results that a conflist promises. Pure."""

from __future__ import annotations

from .. import cidr
from ..config.chains import Chain, Delegate
from ..config.routing import declared_pools
from ..config.settings import Settings
from ..findings import ERROR, NOTE, WARNING, Finding
from ..known import plugins as known
from ..known.runtimes import FIRST_IFNAME, reported_interfaces
from ..ordering import Ordered, order
from ..spec.addresses import Cidr
from ..spec.errors import ConfigError
from ..spec.results import Address, Interface, Result
from ..spec.value import replace
from .lint import Findings
from .loading import Conflist, at

_UNKNOWN = Cidr.parse("0.0.0.0/0")  # Stands for whatever dhcp, or a plugin that we don't know, will give.


def forecast(conflist: Conflist) -> Findings:
    if not conflist.ours or not conflist.chains:
        return
    plugin, settings = next(iter(conflist.ours.items()))
    try:
        ordered = _ordered(conflist, settings, hopeful=True)
    except ConfigError as error:
        yield _unmatched(conflist, plugin, error)
        return
    yield from _hazards(plugin, settings, ordered)
    yield from _host_link(conflist, plugin, ordered) if settings.host_link else ()
    if not conflist.problems:
        most, least = (reported_interfaces(_reported(conflist, hopeful=one)) for one in (True, False))
        names = {runtime: (name or "none") if name == least[runtime] else "unknown" for runtime, name in most.items()}
        choices = map(" ".join, names.items())
        yield Finding("reported-address", NOTE, "the address reported is that of: " + ", ".join(choices))


def reported_ifnames(conflist: Conflist) -> set[str]:
    """The interfaces whose addresses cni-order's result is expected to have."""
    return {name for name, _ in _reported(conflist, hopeful=True)}


def _reported(conflist: Conflist, *, hopeful: bool) -> list[tuple[str, int]]:
    settings = next(iter(conflist.ours.values()))
    try:
        ordered = _ordered(conflist, settings, hopeful=hopeful)
    except ConfigError:
        return []
    result = ordered.full if settings.report_secondaries else ordered.primary_only
    return [(address.interface[0], address.cidr.version) for address in result.addresses]


def _ordered(conflist: Conflist, settings: Settings, *, hopeful: bool) -> Ordered:
    parts = [_imagined(chain, hopeful) for chain in conflist.chains]
    # An imagined address stands for its whole subnet, so a narrower preference matches it too.
    subnets = [address.cidr for part in parts for address in part.addresses if address.cidr != _UNKNOWN]
    widened = (next((s for s in subnets if cidr.overlap(s, wanted)), wanted) for wanted in settings.primary.subnets)
    return order(parts, replace(settings.primary, subnets=tuple(widened)), FIRST_IFNAME)


def _imagined(chain: Chain, hopeful: bool) -> Result:
    """A plugin that we don't know may bring its own IPAM, as flannel does. `hopeful` takes it that it does."""
    leasing = [delegate for delegate in chain.delegates if delegate.ipam_type]
    subnets = [subnet for d in leasing for subnet in [pool[0] for pool in declared_pools(d)] or [_UNKNOWN]]
    if hopeful and not all(delegate.is_stock or delegate.ipam_type for delegate in chain.delegates):
        subnets.append(_UNKNOWN)
    own = Interface({"name": chain.ifname, "sandbox": "/"})
    others = [Interface({"name": delegate.bridge}) for delegate in chain.delegates if delegate.bridge]
    others += [Interface({"name": "lo", "sandbox": "/"})] if chain.has(known.SETS_LO) else []
    return Result((own, *others), tuple(Address(subnet, None, own.key, {}) for subnet in subnets))


def _unmatched(conflist: Conflist, plugin: Delegate, error: ConfigError) -> Finding:
    text = at(plugin, error.fault)
    strangers = [member.type for member in conflist.members if not member.is_stock]
    addresses = (address for chain in conflist.chains for address in _imagined(chain, True).addresses)
    if error.path == "primary.subnets" and (strangers or any(address.cidr == _UNKNOWN for address in addresses)):
        return Finding("reported-address", NOTE, "the address reported is unknown: it depends on what ADD leases")
    if strangers:
        return Finding("primary-unmatched", WARNING, text, f"correct it, unless {strangers[0]} makes that one")
    return Finding("primary-unmatched", ERROR, text, "correct it, or remove it")


def _hazards(plugin: Delegate, settings: Settings, ordered: Ordered) -> Findings:
    for name in ordered.outranking if settings.report_secondaries else ():
        text = f"{at(plugin, 'secondaryAddresses')}: {name} sorts first, so Nomad and podman report it"
        yield Finding("primary-unreported", WARNING, text, 'rename it, or use "omit"')
    addresses = (ordered.full if settings.report_secondaries else ordered.primary_only).addresses
    if addresses and all(address.interface[0] != FIRST_IFNAME for address in addresses):
        text = f"{at(plugin, 'primary')}: containerd fails without an address on {FIRST_IFNAME}"
        yield Finding("primary-unreported", WARNING, text, 'use "secondaryAddresses": "report" there')


def _host_link(conflist: Conflist, plugin: Delegate, ordered: Ordered) -> Findings:
    where = at(plugin, "hostLink")
    if not ordered.primary_only.addresses:
        text = f"{where}: the primary interface gets no IPv4 or IPv6 address"
        yield Finding("link-impossible", ERROR, text, "give it an ipam")
    refused = {chain.ifname for chain in conflist.ours[plugin].chains if chain.obstacle_to_host_link}
    for chain in conflist.chains_up_to(plugin):
        if (chain.ifname, True) == ordered.primary and chain.obstacle_to_host_link:
            # A gateway before the wrapper leaves a link that works, though it isn't the only way to the host.
            severity = ERROR if chain.ifname in refused or chain.moves_routes else WARNING
            yield Finding("link-impossible", severity, f"{where}: {chain.obstacle_to_host_link}", "remove hostLink")
