"""Which interface's address each runtime will report, by ordering the results that a conflist promises. Pure."""

from __future__ import annotations

from .. import cidr
from ..config.chains import Chain, Delegate
from ..config.routing import declared_pools
from ..config.settings import Settings
from ..ordering import Ordered, order
from ..spec.addresses import Cidr
from ..spec.errors import CniError
from ..spec.results import Address, Interface, Result
from ..spec.value import replace
from .conflist import IFNAME, Conflist
from .lint import ERROR, NOTE, WARNING, Findings, at

_UNKNOWN = Cidr.parse("0.0.0.0/0")  # Stands for whatever dhcp, or an IPAM that we don't know, will give.


def forecast(conflist: Conflist) -> Findings:
    if not conflist.ours:
        yield WARNING, "plugins: none of them is cni-order; move them into its delegates"
        return
    plugin, settings = next(iter(conflist.ours.items()))
    parts = [_imagined(chain) for chain in conflist.chains]
    subnets = [address.cidr for part in parts for address in part.addresses]
    # An imagined address stands for its whole subnet, so a narrower preference matches it too.
    known = [subnet for subnet in subnets if subnet != _UNKNOWN]
    widened = tuple(next((s for s in known if cidr.overlap(s, wanted)), wanted) for wanted in settings.primary.subnets)
    try:
        ordered = order(parts, replace(settings.primary, subnets=widened), IFNAME)
    except CniError as error:
        if settings.chained or (_UNKNOWN in subnets and error.msg.startswith("primary.subnets")):
            yield NOTE, "what runtimes will report depends on results that are known only at run time"
        else:
            yield ERROR, f"{at(plugin, error.msg)}; correct it, or remove it"
        return
    yield from _reports(plugin, settings, ordered)
    yield from _host_link(plugin, settings, ordered) if settings.host_link else ()


def _imagined(chain: Chain) -> Result:
    leasing = [delegate for delegate in chain.delegates if delegate.ipam_type]
    subnets = [subnet for d in leasing for subnet in [pool[0] for pool in declared_pools(d)] or [_UNKNOWN]]
    interface = Interface({"name": chain.ifname, "sandbox": "/"})
    return Result((interface,), tuple(Address(subnet, None, interface.key, {}) for subnet in subnets))


def _reports(plugin: Delegate, settings: Settings, ordered: Ordered) -> Findings:
    reported = (ordered.full if settings.report_secondaries else ordered.primary_only).addresses
    names = [address.interface[0] for address in reported]
    for name in ordered.outranking if settings.report_secondaries else ():
        where = at(plugin, "secondaryAddresses")
        yield WARNING, f'{where}: {name} sorts first, so Nomad and podman report it; rename it, or use "omit"'
    if names and IFNAME not in names:
        yield WARNING, f'{at(plugin, "primary")}: containerd fails without an address on {IFNAME}; use "report" there'
    by_runtime = {
        "Nomad": min(names, default="none"),
        "podman": min((a.interface[0] for a in reported if a.cidr.version == 4), default="none"),
        "containerd": IFNAME if IFNAME in names else "none",
        "CRI-O": names[0] if names else "none",
    }
    yield NOTE, "the address reported is that of: " + ", ".join(map(" ".join, by_runtime.items()))


def _host_link(plugin: Delegate, settings: Settings, ordered: Ordered) -> Findings:
    where = at(plugin, "hostLink")
    if not ordered.primary_only.addresses:
        yield ERROR, f"{where}: there is no address to speak from; give the primary an ipam"
    for chain in settings.chains:
        if (chain.ifname, True) == ordered.primary and chain.obstacle_to_host_link:
            yield ERROR, f"{where}: {chain.obstacle_to_host_link}; remove hostLink"
