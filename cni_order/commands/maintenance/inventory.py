"""The attachments, as `list` and `show` give them. These objects are the commands' JSON, so their keys are public."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache

from ...context import Context
from ...findings import Report
from ...hostlink import showing
from ...hostlink.policy import Names
from ...known.runtimes import Workload, identify, workload_label
from ...objects.kind import kinds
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
from ...teardown.observe import list_places

_ATTACHMENT = r"(?<![\w./-])\w[\w.-]*/\w[\w.-]*/[^\s/:,;()]+(?![\w/])"


def attachments(context: Context) -> Iterator[Record | UnusableRecordError]:
    """The records, and what is live on the adopted networks."""
    yield from context.store.all()
    if context.store.adopted():
        from ...repair.adoption import adopted  # It loads the teardown.

        yield from adopted(context).live


def summaries(
    found: Iterable[Record | UnusableRecordError],
    search: NetnsSearch,
    complain: Callable[[str], object] = lambda _: None,
) -> list[Json]:
    """One record at a time, as thousands wouldn't fit in a small node's memory."""
    rows = []
    for one in found:
        if isinstance(one, Record):
            rows.append(summary(one, search))
            continue
        complain(one.msg)
        if one.attachment:
            rows.append(
                {
                    **_identity(one.attachment),
                    **dict.fromkeys(("primary", "workload", "namespace", "created")),
                    "state": "partial",
                }
            )
    return sorted(rows, key=lambda row: (row["network"], row["containerID"], row["ifname"]))


def _identity(attachment: Attachment) -> Json:
    return {"network": attachment.network, "containerID": attachment.container_id, "ifname": attachment.ifname}


def summary(record: Record, search: NetnsSearch) -> Json:
    look = search.look(record)
    return {
        **_identity(record.attachment),
        "primary": record.primary_ip,
        "state": look.word(record),
        "verified": look.visible,
        "workload": workload_label(record.cni_args),
        "namespace": ((named := identify(record.cni_args)) and named.namespace) or None,
        "created": int(record.created),
        **({"adopted": True} if record.cache else {}),
    }


def matching(records: list[Record], query: str) -> list[Record]:
    """What names one attachment wins over a workload's name, that over the start of an ID, and that over a network."""
    exact = query
    with suppress(ValueError):
        exact = Cidr.host(query.partition("/")[0]).ip
    return (
        [record for record in records if exact in _names(record)]
        or [record for record in records if query in _workload_names(record)]
        or [record for record in records if record.attachment.container_id.lower().startswith(exact.lower())]
        or [record for record in records if record.attachment.network == query]
    )


def _workload_names(record: Record) -> set[str | None]:
    named = identify(record.cni_args) or Workload()
    return {workload_label(record.cni_args), named.name, str(named), f"{named}/{named.group}"} - {"", f"{named}/"}


def name_workloads(store: Store, report: Report) -> None:
    """In each finding, put a workload's name before the attachments that it mentions."""

    @cache
    def named(text: str) -> str:
        with suppress(OSError):
            record = store.load(attachment := Attachment(*text.split("/"))) or load(name_of(attachment))
            if isinstance(record, Record) and (name := str(identify(record.cni_args) or "")):
                return f"{name} ({text})"
        return text

    report.findings = [
        replace(one, message=re.sub(_ATTACHMENT, lambda found: named(found[0]), one.message)) for one in report.findings
    ]


def _names(record: Record) -> set[str]:
    names = {str(record.attachment), record.attachment.container_id, *record.ips, *record.outside}
    names.update(record.result.ips if record.result else ())
    names.update(name for owner in _owners(record) for name in (owner.masquerade_chain, owner.dnat_chain))
    if record.link:
        names |= {Names(record.attachment).host_end, *showing.chains(record)}
    return names


def details(context: Context, record: Record, search: NetnsSearch) -> Json:
    """`rules` is left empty, since listing them may fail."""
    results = [record.result] if record.result else [chain.result for chain in record.chains if chain.result]
    all_reported = get(record.config, "secondaryAddresses") == "report"
    return {
        **summary(record, search),
        "netns": record.origin.path,
        "record": record.cache or context.store.path(record.attachment),
        "reason": record.reason,
        "addresses": [
            {
                "address": str(a.cidr),
                "ifname": a.interface[0],
                "reported": all_reported or a.interface[0] == record.primary,
            }
            for result in results
            for a in result.addresses
        ],
        "links": [
            {"name": item.name, "mac": item.mac, "side": "container" if item.in_sandbox else "host"}
            for result in results
            for item in result.interfaces
        ],
        "delegates": [
            {"type": delegate.type, "ifname": chain.ifname, "network": chain.network, "cniVersion": delegate.version}
            | ({"direct": delegate.direct, "reason": delegate.reason} if delegate.reason else {})
            for chain in record.chains
            for delegate in chain.delegates
        ],
        "reserved": list(record.reserved),
        "ports": [
            {"hostIP": get(one, "hostIP") or None, "protocol": str(get(one, "protocol") or "tcp").lower()}
            | {key: get(one, key) for key in ("hostPort", "containerPort")}
            for one in record.port_mappings
        ],
        "hostLink": record.link and record.link.to_json(),
        "rules": [],
    }


def _owners(record: Record) -> list[Owner]:
    return [replace(owner_of(record.attachment.container_id, chain), free=chain.ips) for chain in record.chains]


def rules(context: Context, record: Record) -> Iterator[str]:
    """An attachment's rules are those that its teardown would remove."""
    owned = [(owner, kind) for owner in _owners(record) for kind in kinds().values()]
    sweep = Sweep(list_places(context, [kind.places(owner) for owner, kind in owned]))
    for owner, kind in owned:
        kind.sweep(owner, sweep)
    for edit in sweep.edits:
        yield from (f"{edit.tool} -t {edit.table.name} {rule.line()}" for rule in edit.deleted)
    for rule in sweep.native_rules.values():
        yield f"nft {rule['family']} {rule['table']} {rule['chain']} {encode(rule.get('expr')).decode()}"
    yield from showing.rules(context, record.attachment) if record.link else ()
    Failures(sweep.listings.errors.values()).check()
