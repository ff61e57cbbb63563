"""How running containers differ from their network's conflist as it is now, for `apply` and `doctor`."""

from __future__ import annotations

import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from ...config.chains import RANGE_KEYS, Delegate, lease_ranges, range_sets
from ...config.hostlink import ALLOW_REMEDY, KEYS
from ...config.ranges import read_range
from ...config.settings import SHAPING_KEYS, Settings, read_settings
from ...findings import NOTE, WARNING, Finding, first_of
from ...hostlink import reconfiguring
from ...hostlink.plan import primary_addresses, with_settings
from ...known import plugins as known
from ...records.model import Record
from ...spec.addresses import Cidr
from ...spec.document import Json, get, objects, without
from ...spec.errors import CniError
from ...spec.parameters import Attachment
from ...spec.value import replace
from ..conflist.loading import Conflist


def pending(conflists: Sequence[Conflist], records: Iterable[Record]) -> Iterator[Finding]:
    """`doctor`'s findings for running containers whose settings differ from those in their network's conflist.

    Two runtimes may each have a network of one name, and a container need only agree with one of the files.
    """
    files_by_network: dict[str, list[tuple[str, Settings]]] = defaultdict(list)
    for conflist in conflists:
        if not conflist.problems:
            files_by_network[conflist.network] += [(conflist.file, settings) for settings in conflist.ours.values()]
    behind: dict[tuple[str, Settings, str], list[Attachment]] = defaultdict(list)
    left_open: dict[str, list[Attachment]] = defaultdict(list)
    for record in records:
        if not (files := files_by_network[record.attachment.network]):
            continue
        file, first_settings = files[0]
        candidates = [settings for _, settings in files]
        refusals = [workload_refusal(record, settings) for settings in candidates]
        if refusals[0] and all(refusals):
            yield refusals[0]
            continue
        changes = [_describe_link_changes(record, settings) for settings in candidates]
        if all(would_close_unasked(record, settings) for settings in candidates):
            left_open[file].append(record.attachment)
        elif all(changes):
            behind[file, first_settings, changes[0]].append(record.attachment)
        if all(breaks_reservations(record, settings) for settings in candidates):
            message = f"{record.attachment}: its address or MAC doesn't agree with the reservations in {file}"
            yield Finding("apply-needs-restart", WARNING, message, "Restart the container.").about(record.attachment)
    for file, attachments in left_open.items():
        message = f'{first_of(attachments)}: reaches every port of the host until it restarts: {file} has no "allow"'
        remedy = f"In hostLink, {ALLOW_REMEDY}. Then run cni-order apply {shlex.quote(file)}."
        yield Finding("link-allow-missing", WARNING, message, remedy).about(*attachments)
    for (file, settings, words), attachments in behind.items():
        # Without workloads, a file may be meant for new containers only, and that has never failed `doctor`.
        severity = WARNING if settings.workloads else NOTE
        message = f"{first_of(attachments)}: {file} would change {words}"
        remedy = f"Run cni-order apply {shlex.quote(file)}."
        yield Finding("apply-needed", severity, message, remedy).about(*attachments)


def workload_refusal(record: Record, settings: Settings) -> Finding | None:
    """The warning for a running container whose names leave its entry in doubt, as an ADD of it would be refused."""
    if not settings.workloads or not (error := settings.workloads.refusal(record.cni_args)):
        return None
    message = f"{record.attachment} keeps its settings, and would be refused if it restarted: {error.fault}"
    return Finding("workload-refused", WARNING, message, error.remedy).about(record.attachment)


def would_close_unasked(record: Record, settings: Settings) -> bool:
    """Whether its link is open to every port, and the file would close it only because it doesn't state `allow`."""
    wanted = settings.link_of(record.cni_args)
    return bool(record.link and record.link.allow is None and wanted and not wanted.allow_is_stated)


def _describe_link_changes(record: Record, settings: Settings) -> str:
    """What `apply` would change in the record's host link, in words. Empty if nothing."""
    wanted = settings.link_of(record.cni_args)
    link = record.link
    if not (wanted and link and record.result):
        return ""
    try:
        plan = with_settings(link, wanted, primary_addresses(record.result, record.primary))
    except CniError as error:
        return f"its link, but can't: {error.msg}"
    return ", and ".join(reconfiguring.changed_keys(link, plan))


def breaks_reservations(record: Record, settings: Settings) -> bool:
    """Whether the container lacks an address or MAC that is reserved for it, or has one reserved for another."""
    if not settings.workloads:
        return False
    entry = settings.workloads.entry_for(record.cni_args)
    reserved_for_it = set(entry.reservation.names) if entry else set()
    in_use = {*record.ips, *(mac for _, mac in record.inside.values())}
    if not reserved_for_it <= in_use:
        return True
    return any(name in settings.workloads.reservations.paths for name in in_use - reserved_for_it)


def keys_needing_restart(record: Record, plugin: Delegate, settings: Settings) -> Iterator[str]:
    """The settings that differ from those that the container was started with, and that only a new ADD can change."""
    wanted = settings.host_link
    if breaks_reservations(record, settings):
        yield "the reservations in workloads"
    if _delegates_differ(record, plugin):
        yield "delegates"
    at_add = read_settings(record.config, record.attachment.network, plugin.version, record.attachment.ifname)
    yield from (key for key, field in SHAPING_KEYS.items() if getattr(at_add, field) != getattr(settings, field))
    if _lacks_links_name_server(record, settings):
        yield "hostLink.dns"
    added = at_add.host_link
    if bool(wanted) != bool(record.link):
        yield "hostLink"
    elif wanted and added and record.link:
        added = replace(added, backend=wanted.backend)  # Whatever it says, the link is on nftables.
        for field, key in KEYS.items():
            if not key.live and getattr(added, field) != getattr(wanted, field):
                yield f"hostLink.{key.name}"


def _lacks_links_name_server(record: Record, settings: Settings) -> bool:
    """Whether an ADD would now tell the container to ask its link for names, and its own ADD didn't."""
    wanted = settings.link_of(record.cni_args)
    if not (wanted and wanted.dns and record.link and record.result) or get(settings.dns, "nameservers"):
        return False
    told = get(record.result.fields, "dns", "nameservers") or ()
    return not any(address.ip in told for address in record.link.fixed)


def _delegates_differ(record: Record, plugin: Delegate) -> bool:
    """Whether the file's delegates would give the container something else than those of its ADD have.

    A change to host-local's ranges counts only if it touches one of the container's addresses.
    """
    old, new = (
        [Delegate("", config, plugin.version) for config in objects(netconf, "delegates")]
        for netconf in (record.config, plugin.config)
    )
    if list(map(_without_ranges, old)) != list(map(_without_ranges, new)):
        return True
    addresses = [address.alone for chain in record.chains for address in chain.addresses]
    pairs = zip(old, new, strict=True)
    return not all(_leases_the_same(*pair, addresses) for pair in pairs if pair[0].has(known.LEASES_IN_FILES))


def _without_ranges(delegate: Delegate) -> Json:
    """The delegate's config, less the keys that give host-local's ranges."""
    if not delegate.has(known.LEASES_IN_FILES):
        return delegate.config
    ipam = without(get(delegate.config, "ipam"), ("ranges", *RANGE_KEYS))
    return {**without(delegate.config, ["ipam"]), "ipam": ipam}


def _leases_the_same(old: Delegate, new: Delegate, addresses: Sequence[Cidr]) -> bool:
    """Whether the new ranges could give the addresses that the old ones gave, with their prefixes and gateways."""
    if range_sets(old) == range_sets(new):
        return True
    if len(range_sets(old)) != len(range_sets(new)):  # Each set gives one address.
        return False
    try:
        old_ranges, new_ranges = ([read_range(item) for item in lease_ranges(delegate)] for delegate in (old, new))
    except ValueError:
        return False
    for address in addresses:
        in_subnet = [part for part in old_ranges if address.is_within([part.subnet])]
        in_bounds = [part for part in in_subnet if part.contains(address)]  # A reserved address need be in none.
        if not in_subnet:  # It is another delegate's.
            continue
        source = (in_bounds or in_subnet)[0]
        alike = [part for part in new_ranges if (part.subnet, part.gateway) == (source.subnet, source.gateway)]
        if not alike or (in_bounds and not any(part.contains(address) for part in alike)):
            return False
    return True
