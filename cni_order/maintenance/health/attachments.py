"""Checks of the recorded attachments: that they are alive, and what they stand on is there."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from ...context import Context
from ...findings import ERROR, OK, WARNING, Finding
from ...host.process import find_program
from ...hostlink import surroundings
from ...records.model import Record
from ...records.store import UnusableRecordError
from ...spec.value import replace
from ...teardown.sight import Sight
from ..repair import Mender, is_at_rest
from . import wiring


def unfinished(context: Context, found: Sequence[Record | UnusableRecordError], sight: Sight) -> Iterator[Finding]:
    for one in found:
        if not isinstance(one, Record):
            remedy = (
                "A DEL, or cleanup --network NAME --valid FILE, removes it." if one.damaged else "Make it readable."
            )
            remedy = "Upgrade cni-order." if one.newer else remedy
            yield Finding("record-unusable", ERROR, one.msg, remedy)
        elif (state := sight.look(one).word(one)) != "live" and is_at_rest(context, one):
            why = f": {one.failure}" if one.failure else "" if state == "dead" else ": its ADD or DEL was cut short"
            message, remedy = f"{one.attachment} is {state}{why}", "Run cni-order cleanup."
            if state == "dead":
                yield Finding("attachment-dead", WARNING, message, remedy)
            else:
                yield Finding("attachment-partial", WARNING, message, remedy)


def alive(context: Context, records: Sequence[Record]) -> Iterator[Finding]:
    mender = Mender(context, dry_run=True, wait=False)
    live = mender.live(records)
    yield Finding("attachments", OK, f"{len(live)} live attachment{'' if len(live) == 1 else 's'}")
    yield from wiring.examine(context, live)
    waiting = set(surroundings.unconverted(context, live))
    mender.mend([(replace(record, link=None) if record in waiting else record, opener) for record, opener in live])
    yield from mender.report.findings
    for _, what in mender.report.changed:
        yield Finding("repair-needed", ERROR, f"not as recorded: {what}", "Run cni-order repair.")
    yield from surroundings.findings(context, live)


def delegates(context: Context, records: Sequence[Record]) -> Iterator[Finding]:
    used = Counter(
        (plugin, tuple(dict.fromkeys(record.cni_path + context.path)))
        for record in records
        for plugin in {name for c in record.chains for d in c.delegates for name in (d.type, d.ipam_type) if name}
    )
    for (plugin, path), users in sorted(used.items()):
        if not find_program(plugin, path):
            message = f"{plugin} is no longer in {':'.join(path)}, and the DEL of {users} of the attachments needs it"
            yield Finding("delegate-missing", ERROR, message, "Install it again.")
