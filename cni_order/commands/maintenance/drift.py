"""How running containers differ from their network's conflist as it is now, for `apply` and `doctor`."""

from __future__ import annotations

import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from ...config.chains import Delegate
from ...config.hostlink import ALLOW_REMEDY, KEYS
from ...config.settings import Settings, read_settings
from ...findings import NOTE, WARNING, Finding, first_of
from ...hostlink import reconfiguring
from ...hostlink.plan import primary_addresses, with_settings
from ...records.model import Record
from ...spec.document import get
from ...spec.errors import CniError
from ...spec.parameters import Attachment
from ...spec.value import replace
from ..conflist.loading import Conflist

# The keys that take effect only in an ADD.
_FIXED_KEYS = ("delegates", "primary", "secondaryAddresses")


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
            yield Finding("apply-needs-restart", WARNING, message, "Restart the container.")
    for file, attachments in left_open.items():
        message = f'{first_of(attachments)}: reaches every port of the host until it restarts: {file} has no "allow"'
        remedy = f"In hostLink, {ALLOW_REMEDY}. Then run cni-order apply {shlex.quote(file)}."
        yield Finding("link-allow-missing", WARNING, message, remedy)
    for (file, settings, words), attachments in behind.items():
        # Without workloads, a file may be meant for new containers only, and that has never failed `doctor`.
        severity = WARNING if settings.workloads else NOTE
        message = f"{first_of(attachments)}: {file} would change {words}"
        yield Finding("apply-needed", severity, message, f"Run cni-order apply {shlex.quote(file)}.")


def workload_refusal(record: Record, settings: Settings) -> Finding | None:
    """The warning for a running container whose names leave its entry in doubt, as an ADD of it would be refused."""
    if not settings.workloads or not (error := settings.workloads.refusal(record.cni_args)):
        return None
    message = f"{record.attachment} keeps its settings, and would be refused if it restarted: {error.fault}"
    return Finding("workload-refused", WARNING, message, error.remedy)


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
    yield from (key for key in _FIXED_KEYS if get(record.config, key) != get(plugin.config, key))
    added = read_settings(record.config, record.attachment.network, plugin.version, record.attachment.ifname).host_link
    if bool(wanted) != bool(record.link):
        yield "hostLink"
    elif wanted and added and record.link:
        added = replace(added, backend=wanted.backend)  # Whatever it says, the link is on nftables.
        for field, key in KEYS.items():
            if not key.live and getattr(added, field) != getattr(wanted, field):
                yield f"hostLink.{key.name}"
