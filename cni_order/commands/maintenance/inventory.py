"""The attachments, as `list` and `show` give them. These objects are the commands' JSON, so their keys are public."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress

from ...config.chains import Chain, Delegate
from ...context import Context
from ...findings import Finding
from ...hostlink import showing
from ...hostlink.policy import Names
from ...known.runtimes import Workload, identify, workload_label
from ...live.places import list_places
from ...objects.kinds import kinds
from ...objects.owner import Owner, owner_of
from ...objects.sweep import Sweep
from ...records.cache import load, name_of
from ...records.model import Record
from ...records.store import Store, UnusableRecordError
from ...spec.addresses import Cidr
from ...spec.document import Json, encode, get
from ...spec.errors import Failures
from ...spec.parameters import Attachment
from ...spec.value import replace
from ...teardown.liveness import NetnsSearch

# An attachment in a message: NETWORK/ID/IFNAME, where that isn't part of a path.
_ATTACHMENT = r"(?<![\w./-])\w[\w.-]*/\w[\w.-]*/[^\s/:,;()]+(?![\w/])"


def attachments(context: Context) -> Iterator[Record | UnusableRecordError]:
    """Every record, an error for each that is unusable, and the live containers of the adopted networks."""
    yield from context.store.all()
    if context.store.adopted():
        from .adoption import adopted  # It loads the teardown.

        yield from adopted(context).live


def summaries(
    entries: Iterable[Record | UnusableRecordError],
    search: NetnsSearch,
    complain: Callable[[str], object] = lambda _: None,
    *,
    for_people: bool = False,
) -> list[Json]:
    """A summary of each entry, sorted. An unusable record is passed to `complain`, and listed as partial.

    It takes one record at a time, as thousands wouldn't fit in a small node's memory. `for_people` adds the keys of
    `names_for_people`.
    """
    rows = []
    for entry in entries:
        if isinstance(entry, Record):
            rows.append(summary(entry, search) | (names_for_people(entry) if for_people else {}))
            continue
        complain(entry.msg)
        if entry.attachment:
            rows.append(
                {
                    **_identity(entry.attachment),
                    **dict.fromkeys(("primary", "workload", "namespace", "created")),
                    "state": "partial",
                }
            )
    return sorted(rows, key=lambda row: (row["network"], row["containerID"], row["ifname"]))


def _identity(attachment: Attachment) -> Json:
    """The three JSON keys that name an attachment."""
    return {"network": attachment.network, "containerID": attachment.container_id, "ifname": attachment.ifname}


def summary(record: Record, search: NetnsSearch) -> Json:
    """One attachment as `list --json` gives it, with its state as its netns now shows it."""
    look = search.look(record)
    workload = identify(record.cni_args) or Workload()
    row: Json = {
        **_identity(record.attachment),
        "primary": record.primary_ip,
        "state": look.word(record),
        "verified": look.visible,
        "workload": workload_label(record.cni_args),
        "namespace": workload.namespace or None,
        "created": int(record.created),
    }
    if record.cache:
        row["adopted"] = True
    return row


def names_for_people(record: Record) -> Json:
    """The workload's `name` as messages give it, and its Nomad `group`. They are for text, and no part of the JSON."""
    workload = identify(record.cni_args) or Workload()
    return {"name": str(workload), "group": workload.group}


def matching(records: list[Record], query: str) -> list[Record]:
    """The records that the query matches best.

    What names one attachment wins over a workload's name, that over a network, and that over the start of an ID.
    """
    exact = query
    with suppress(ValueError):
        exact = Cidr.host(query.partition("/")[0]).ip
    return (
        [record for record in records if exact in _exact_names(record)]
        or [record for record in records if query in _workload_names(record)]
        or [record for record in records if record.attachment.network == query]
        or [record for record in records if record.attachment.container_id.lower().startswith(exact.lower())]
        or [record for record in records if _is_short_for(query, record.attachment)]
    )


def _is_short_for(query: str, attachment: Attachment) -> bool:
    """Whether the query is the attachment's `NETWORK/ID/IFNAME` with only the start of its ID, as text gives it."""
    network, _, rest = query.partition("/")
    start, _, ifname = rest.partition("/")
    return (network, ifname) == (attachment.network, attachment.ifname) and attachment.container_id.startswith(start)


def _workload_names(record: Record) -> set[str | None]:
    """Each way of writing the name of the record's workload that a query may use."""
    names = {workload_label(record.cni_args)}
    for alias in (identify(record.cni_args) or Workload()).aliases:
        names |= {alias.name, str(alias)}
        if alias.group:
            names |= {f"{alias.name}/{alias.group}", f"{alias}/{alias.group}"}
    return names - {""}


class WorkloadNames:
    """Puts workloads' names before the attachments that a report mentions."""

    def __init__(self, store: Store, former_args: Mapping[Attachment, str]) -> None:
        """Go by the records in `store`, and by `former_args` for the CNI_ARGS of those that are gone."""
        self._store = store
        self._args = dict(former_args)

    def in_text(self, text: str) -> str:
        """The text with `WORKLOAD (ATTACHMENT)` for each attachment whose workload is known."""
        return re.sub(_ATTACHMENT, lambda mention: with_workload(mention[0], self._cni_args_of(mention[0])), text)

    def in_finding(self, finding: Finding) -> Finding:
        """The finding with the names in its message, and its `workload` filled in."""
        subject = f"{finding.network}/{finding.container_id}/{finding.ifname}"
        label = workload_label(self._cni_args_of(subject)) if re.fullmatch(_ATTACHMENT, subject) else None
        return replace(finding, message=self.in_text(finding.message), workload=label or "")

    def _cni_args_of(self, text: str) -> str:
        """The CNI_ARGS of the attachment that is written `network/ID/ifname`. Empty if it has no usable record."""
        attachment = Attachment(*text.split("/"))
        if attachment not in self._args:
            self._args[attachment] = ""
            with suppress(OSError):
                record = self._store.load(attachment) or load(name_of(attachment))
                if isinstance(record, Record):
                    self._args[attachment] = record.cni_args
        return self._args[attachment]


def with_workload(attachment: str, cni_args: str) -> str:
    """`WORKLOAD (ATTACHMENT)`, or the attachment alone if the arguments name no workload."""
    name = str(identify(cni_args) or "")
    return f"{name} ({attachment})" if name else attachment


def _exact_names(record: Record) -> set[str]:
    """All that names this attachment exactly: itself, its ID, its addresses, host interfaces and firewall chains."""
    names = {str(record.attachment), record.attachment.container_id, *record.ips, *record.outside}
    if record.result:
        names.update(record.result.ips)
    names.update(name for owner in _owners(record) for name in (owner.masquerade_chain, owner.dnat_chain))
    if record.link:
        names |= {Names(record.attachment).host_end, *showing.chains(record)}
    return names


def details(context: Context, record: Record, search: NetnsSearch) -> Json:
    """One attachment as `show --json` gives it. `rules` is left empty for the caller, since listing them may fail."""
    results = [record.result] if record.result else [chain.result for chain in record.chains if chain.result]
    all_reported = get(record.config, "secondaryAddresses") == "report"
    return {
        **summary(record, search),
        "netns": record.origin.path,
        "record": record.cache or context.store.path(record.attachment),
        "reason": record.reason,
        "addresses": [
            {
                "address": str(address.cidr),
                "ifname": address.interface[0],
                "reported": all_reported or address.interface[0] == record.primary,
            }
            for result in results
            for address in result.addresses
        ],
        "links": [
            {"name": item.name, "mac": item.mac, "side": "container" if item.in_sandbox else "host"}
            for result in results
            for item in result.interfaces
        ],
        "delegates": [_delegate_details(chain, delegate) for chain in record.chains for delegate in chain.delegates],
        "reserved": list(record.reserved),
        "ports": [
            {"hostIP": get(mapping, "hostIP") or None, "protocol": str(get(mapping, "protocol") or "tcp").lower()}
            | {key: get(mapping, key) for key in ("hostPort", "containerPort")}
            for mapping in record.port_mappings
        ],
        "hostLink": record.link.to_json() if record.link else None,
        "rules": [],
    }


def _delegate_details(chain: Chain, delegate: Delegate) -> Json:
    """One delegate as `show --json` gives it, with who wrote its rules if it has any."""
    row: Json = {
        "type": delegate.type,
        "ifname": chain.ifname,
        "network": chain.network,
        "cniVersion": delegate.version,
    }
    if delegate.reason:
        row |= {"direct": delegate.direct, "reason": delegate.reason}
    return row


def _owners(record: Record) -> list[Owner]:
    """The record's chains as owners of firewall rules, each as though all its addresses were being given up."""
    return [replace(owner_of(record.attachment.container_id, chain), free=chain.ips) for chain in record.chains]


def rules(context: Context, record: Record) -> Iterator[str]:
    """The attachment's firewall rules as lines, which are those that its teardown would remove.

    Raises CniError at the end if a table couldn't be listed.
    """
    owned = [(owner, kind) for owner in _owners(record) for kind in kinds().values()]
    sweep = Sweep(list_places(context, [kind.places(owner) for owner, kind in owned]))
    for owner, kind in owned:
        kind.sweep(owner, sweep)
    for edit in sweep.transaction.edits:
        yield from (f"{edit.tool} -t {edit.table.name} {rule.line()}" for rule in edit.deleted)
    for rule in sweep.transaction.native_deleted.values():
        yield f"nft {rule['family']} {rule['table']} {rule['chain']} {encode(rule.get('expr')).decode()}"
    if record.link:
        yield from showing.rules(context, record.attachment)
    Failures(sweep.listing.errors.values()).check()
