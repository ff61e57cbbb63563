"""What can be wrong with conflists that parse, and what each runtime will report. Pure."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations

from .. import cidr
from ..config.chains import Chain, Delegate
from ..config.reader import probably_meant
from ..config.routing import declared_pools
from ..config.settings import Settings
from ..lifecycle.admission import config_conflicts
from ..ordering import order
from ..spec.addresses import Cidr
from ..spec.document import get
from ..spec.errors import CniError
from ..spec.results import Address, Interface, Result
from .conflist import IFNAME, Conflist

ERROR, WARNING, NOTE = "error", "warning", "note"
Findings = Iterator[tuple[str, str]]
_UNKNOWN_ADDRESS = Cidr.parse("0.0.0.0/0")  # Stands for whatever dhcp, or an IPAM that we don't know, will give.


def at(plugin: Delegate, key: str) -> str:
    return f"{plugin.path}.{key}".lstrip(".")


def structure(conflist: Conflist) -> Findings:
    for number, (plugin, settings) in enumerate(conflist.ours.items()):
        where = at(plugin, "type")
        if number:
            yield ERROR, f"{where}: cni-order stands twice, and both would use one record; keep one"
        if settings.chained and plugin is conflist.plugins[0]:
            yield (
                ERROR,
                f'{where}: there is nothing to order; add "delegates", or put other plugins before it',
            )
        elif settings.chained and plugin is not conflist.plugins[-1]:
            yield ERROR, f'{where}: without "delegates", cni-order must be the last plugin; move it there'
        yield from ((ERROR, error.msg) for error in config_conflicts(settings))
        yield from _capabilities(plugin, settings)
        yield from _slips(settings)


def _declared(plugin: Delegate) -> set[str]:
    capabilities = get(plugin.config, "capabilities")
    return {key for key, on in capabilities.items() if on is True} if isinstance(capabilities, dict) else set()


def _capabilities(wrapper: Delegate, settings: Settings) -> Findings:
    delegates = [delegate for chain in settings.chains for delegate in chain.delegates]
    ours, where = _declared(wrapper), at(wrapper, "capabilities")
    for delegate in delegates:
        for name in sorted(_declared(delegate) - ours):
            remedy = f'add "{name}": true to {where}'
            yield ERROR, f"{at(delegate, 'capabilities')}.{name}: runtimes won't send it; {remedy}"
    for name in sorted(ours.difference(["ips"], *map(_declared, delegates))) if delegates else ():
        yield WARNING, f"{where}.{name}: no delegate gets it; declare it on the one that needs it"
    if delegates and ours and "ips" not in ours:
        yield NOTE, f'{where}: podman drops these on --ip and network reload; for podman, add "ips": true'


def _slips(settings: Settings) -> Findings:
    for chain in settings.chains:
        for delegate in chain.delegates:
            for key in delegate.config:
                if key != "name" and (key.lower() == "interface" or probably_meant(key, ["ifname"])):
                    yield WARNING, f'{at(delegate, key)}: is passed on as it is; did you mean "ifname"?'
        if chain.named and chain.ifname == IFNAME and chain.delegates:
            yield (
                WARNING,
                f"{at(chain.delegates[0], 'name')}: renames its leases; remove it if the network is in use",
            )


def _pools(conflist: Conflist) -> list[tuple[Conflist, Chain, Delegate]]:
    return [(conflist, chain, d) for chain in conflist.chains for d in chain.delegates if declared_pools(d)]


def overlaps(conflists: Sequence[Conflist]) -> Iterator[tuple[Conflist, str, str]]:
    """Each finding comes with the later of the two files."""
    for first, second in combinations(conflists, 2):
        if first.network == second.network:
            yield (
                second,
                ERROR,
                f'name: "{second.network}" is also the name in {first.file}; a runtime will use only one',
            )
    for one, other in combinations([pool for conflist in conflists for pool in _pools(conflist)], 2):
        if finding := _overlap(one, other):
            yield other[0], *finding


def _overlap(one: tuple[Conflist, Chain, Delegate], other: tuple[Conflist, Chain, Delegate]) -> tuple[str, str] | None:
    (file, chain, delegate), (other_file, other_chain, other_delegate) = one, other
    pairs = [
        (a, b) for a in declared_pools(delegate) for b in declared_pools(other_delegate) if cidr.overlap(a[0], b[0])
    ]
    if not pairs or (file is other_file and chain.ifname == other_chain.ifname):
        return None
    what = f"{at(other_delegate, 'ipam')}: {pairs[0][1][0]} overlaps {pairs[0][0][0]} of {at(delegate, 'ipam')}"
    if file is other_file:
        return ERROR, f"{what}; give each interface a subnet of its own"
    what += f" in {file.file}"
    wires = [
        (d.type == "bridge" and (get(d.config, "bridge") or "cni0"), get(d.config, "master"))
        for d in (delegate, other_delegate)
    ]
    stores = [
        (c.network, get(d.config, "ipam", "dataDir")) for c, d in ((chain, delegate), (other_chain, other_delegate))
    ]
    if (stores[0] == stores[1] and wires[0] == wires[1]) or not any(cidr.pools_overlap(a, b) for a, b in pairs):
        return None
    if wires[0] == wires[1]:
        names = f'as "{other_chain.network}" and "{chain.network}" both will lease the same addresses'
        return ERROR, f'{what}: {names}; give both delegates one "name", or use separate subnets'
    routed = (
        d.type in ("bridge", "ptp") or any(settings.host_link for settings in f.ours.values())
        for f, d in ((file, delegate), (other_file, other_delegate))
    )
    if all(routed):
        return ERROR, f"{what}, and the host routes both; use separate subnets"
    return WARNING, f"{what}; that works only if they are separate networks"


def _imagined(chain: Chain) -> Result:
    key = (chain.ifname, True)
    leasing = [delegate for delegate in chain.delegates if delegate.ipam_type]
    subnets = [s for d in leasing for s in [pool[0] for pool in declared_pools(d)] or [_UNKNOWN_ADDRESS]]
    return Result(
        (Interface({"name": chain.ifname, "sandbox": "/"}),),
        tuple(Address(s, None, key, {}) for s in subnets),
    )


def forecast(conflist: Conflist) -> Iterator[tuple[str, str]]:
    """Findings about the primary, and a `note` saying which interface's address each runtime will report."""
    if not conflist.ours:
        yield WARNING, "plugins: none of them is cni-order; move them into its delegates"
        return
    plugin, settings = next(iter(conflist.ours.items()))
    parts = [_imagined(chain) for chain in conflist.chains]
    addresses = [address for part in parts for address in part.addresses]
    wanted = settings.primary
    unknown = settings.chained or any(address.cidr == _UNKNOWN_ADDRESS for address in addresses)
    # An imagined address stands for its whole subnet, so a narrower preference matches it too.
    widened = tuple(
        next((a.cidr for a in addresses if cidr.overlap(a.cidr, s) and a.cidr.prefix), s) for s in wanted.subnets
    )
    try:
        ordered = order(parts, replace(wanted, subnets=widened), IFNAME)
    except CniError as error:
        if unknown and (settings.chained or "subnets" in error.msg):
            yield NOTE, "what runtimes will report depends on results that are known only at run time"
        else:
            yield ERROR, f"{at(plugin, error.msg)}; correct it, or remove it"
        return
    reported = (ordered.full if settings.report_secondaries else ordered.primary_only).addresses
    names = [address.interface[0] for address in reported]
    by_runtime = {
        "Nomad": min(names, default=None),
        "podman": min((a.interface[0] for a in reported if a.cidr.version == 4), default=None),
        "containerd": IFNAME if IFNAME in names else None,
        "CRI-O": names[0] if names else None,
    }
    for name in ordered.outranking if settings.report_secondaries else ():
        remedy = 'rename it, or use "omit"'
        yield (
            WARNING,
            f"{at(plugin, 'secondaryAddresses')}: {name} sorts first, so Nomad and podman report it; {remedy}",
        )
    if names and not by_runtime["containerd"]:
        yield (
            WARNING,
            f'{at(plugin, "primary")}: containerd fails without an address on {IFNAME}; use "report" there',
        )
    for chain in settings.chains if settings.host_link and names else ():
        if chain.ifname == names[0] and chain.obstacle_to_host_link:
            yield ERROR, f"{at(plugin, 'hostLink')}: {chain.obstacle_to_host_link}; remove hostLink"
    if settings.host_link and not names:
        yield ERROR, f"{at(plugin, 'hostLink')}: there is no address to speak from; give the primary an ipam"
    yield (
        NOTE,
        "the address reported is that of: " + ", ".join(f"{k} {v or 'none'}" for k, v in by_runtime.items()),
    )
