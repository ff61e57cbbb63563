"""`show`: one attachment in full."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Sequence
from contextlib import suppress

from .. import hostlink
from ..context import Context
from ..hostlink import Names
from ..objects.inventory import Inventory, owner_of
from ..records.link import link_to_json
from ..records.model import Record
from ..spec.addresses import Cidr
from ..spec.document import Json, get
from ..spec.errors import Failures
from ..teardown.sight import Sight
from .console import Console, UsageError
from .listing import age, print_table, summary


def run(args: Namespace, context: Context, console: Console) -> int:
    if not args.query:
        raise UsageError("the query is empty")
    records = []
    for found in context.store.all():
        if isinstance(found, Record):
            records.append(found)
        elif found.attachment and found.attachment.container_id.startswith(args.query):
            console.complain(found.msg)
    matches, sight = _matching(records, args.query), Sight(context.host)
    if not matches:
        console.complain(f"no attachment matches {args.query}; see cni-order list")
        return 1
    if len(matches) > 1:
        console.complain(f"{args.query} matches {len(matches)} attachments; name one, as in {matches[0].attachment}")
        rows = [summary(record, sight) for record in matches]
        console.json(rows) if args.json else print_table(console, rows)
        return 1
    details, failures = _details(context, matches[0], sight), Failures()
    with failures:
        details["rules"] = list(Inventory(context, matches).rules(matches[0]))
        details["rules"] += hostlink.rules(context, matches[0].attachment) if matches[0].link else ()
    console.json(details) if args.json else _print(console, details)
    for error in failures:
        console.complain(f"can't list its rules: {error.msg}")
    return 1 if failures else 0


def _matching(records: list[Record], query: str) -> list[Record]:
    """An exact match wins over the IDs that merely start with the query."""
    with suppress(ValueError):
        query = Cidr.host(query.partition("/")[0]).ip
    exact = [record for record in records if query in _names(record)]
    return exact or [r for r in records if r.attachment.container_id.lower().startswith(query.lower())]


def _names(record: Record) -> set[str]:
    names = {str(record.attachment), record.attachment.container_id, *record.ips, *record.outside}
    names.update(
        name
        for chain in record.chains
        for o in [owner_of(record, chain)]
        for name in (o.masquerade_chain, o.dnat_chain)
    )
    if record.link:
        link = Names(record.attachment)
        names |= {link.host_end, *link.chains}
    return names


def _details(context: Context, record: Record, sight: Sight) -> Json:
    results = [record.result] if record.result else [chain.result for chain in record.chains if chain.result]
    all_reported = get(record.config, "secondaryAddresses") == "report"
    return {
        **summary(record, sight),
        "netns": record.origin.path,
        "record": context.store.path(record.attachment),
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
            for chain in record.chains
            for delegate in chain.delegates
        ],
        "hostLink": record.link and link_to_json(record.link),
        "rules": [],
    }


def _print(console: Console, details: Json) -> None:
    console.table(
        [
            ("Attachment", "{network}/{containerID}/{ifname}".format(**details)),
            ("Workload", details["workload"] or "-"),
            ("State", details["state"]),
            ("Age", age(details["created"])),
            ("Netns", details["netns"] + ("" if details["verified"] else " (can't be seen from here)")),
            ("Primary", f"{details['primary']}, because {details['reason']}" if details["primary"] else "-"),
            ("Record", details["record"]),
        ]
    )
    sections: dict[str, Sequence[Sequence[str]]] = {
        "Addresses": [
            (a["ifname"], a["address"], "reported" if a["reported"] else "omitted") for a in details["addresses"]
        ],
        "Delegates": [
            (d["ifname"], d["type"], f"network {d['network']}, spec {d['cniVersion']}") for d in details["delegates"]
        ],
        "Links": [(link["name"], link["side"], link["mac"]) for link in details["links"]],
        "Host link": _host_link_rows(details["hostLink"]) if details["hostLink"] else [],
        "Rules": [(rule,) for rule in details["rules"]],
    }
    for title, rows in sections.items():
        if rows:
            console.line()
            console.line(title)
            console.table(rows, indent="  ")


def _host_link_rows(link: Json) -> list[tuple[str, str]]:
    allow = "as the host's firewall decides" if link["allow"] is None else " ".join(link["allow"]) or "nothing"
    hosts = " ".join(address.partition("/")[0] for address in link["fixed"] + link["host"])
    return [("host at", hosts), ("routes", " ".join(link["routes"]) or "-"), ("allow", allow)]
