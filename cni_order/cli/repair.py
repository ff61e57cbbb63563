"""`repair`: put back the host links' rules, as after a firewall reload, and report others' that are gone."""

from __future__ import annotations

from argparse import Namespace

from ..context import Context
from ..hostlink import mending
from ..objects.inventory import Inventory
from ..records.identity import find_netns
from ..records.model import ATTACHED, Record
from ..teardown.liveness import DEAD
from ..teardown.sight import Sight
from .console import Console


def run(args: Namespace, context: Context, console: Console) -> int:
    if exposed := context.store.exposure():
        console.complain(f"refusing to write rules from records: others can write {exposed}; make it root's alone")
        return 1
    sight, found = Sight(context.host), list(context.store.all())
    live = [record for record in found if isinstance(record, Record) and _is_live(sight, record)]
    unusable = [error for error in found if not isinstance(error, Record)]
    for error in unusable:
        console.line(f"{error.msg}; if it has a host link, that may be unguarded: restart the container", "failed")
    differences = mending.differences(context, _links(live))
    if differences and not args.dry_run:
        differences = _restore(context, [record for record in live if record.link])
    for difference in differences:
        console.line(difference.text, "would restore" if args.dry_run else "restored")
    if not differences and not unusable:
        console.line("the host links' rules are as recorded", "ok")
    inventory, missing = Inventory(context, live), False
    for record in live:
        lacking = list(inventory.missing(record))
        if lacking and _is_at_rest(context, record):  # Else a DEL removed them while we looked.
            missing = True
            console.line(f"{record.attachment}: {', '.join(lacking)}", "missing")
    if missing:
        console.line("Only the stock plugins can write those again: restart these containers.")
    return 1 if missing or unusable else 0


def _is_live(sight: Sight, record: Record) -> bool:
    return record.state == ATTACHED and sight.shares_host(record) and sight.look(record).state != DEAD


def _links(records: list[Record]) -> mending.Live:
    return [(record, netns) for record in records if record.link and (netns := find_netns(record))]


def _unchanged(context: Context, record: Record) -> bool:
    current = context.store.load(record.attachment)
    return isinstance(current, Record) and (current.created, current.state) == (record.created, record.state)


def _is_at_rest(context: Context, record: Record) -> bool:
    with context.locks.idle_containers([record.attachment.container_id]) as locked:
        return bool(locked) and _unchanged(context, record)


def _restore(context: Context, records: list[Record]) -> list[mending.Difference]:
    """Under the containers' locks, or a DEL could finish just before we put its rules back."""

    def ensure(some: list[Record]) -> list[mending.Difference]:
        return mending.restore(context, _links([record for record in some if _unchanged(context, record)]))

    with context.locks.idle_containers({record.attachment.container_id for record in records}) as locked:
        changes = ensure([record for record in records if record.attachment.container_id in locked])
    for record in (record for record in records if record.attachment.container_id not in locked):
        with context.locks.container(record.attachment.container_id):
            changes += ensure([record])
    return changes
