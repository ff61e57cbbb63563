"""DEL."""

from __future__ import annotations

from ..context import Context, Request
from ..records.identity import is_later_life
from ..records.model import ATTACHED, Record
from ..records.store import UnusableRecordError
from ..spec.errors import Failures
from ..teardown.execute import tear_down
from ..teardown.facts import Cause, Source, Target
from ..teardown.observe import from_config, usable_previous


def delete(context: Context, request: Request) -> None:
    failures, chained = Failures(), request.settings.chained
    with failures, context.locks.container(request.attachment.container_id):
        found = context.store.load(request.attachment)
        chained = found.chained if isinstance(found, Record) else chained
        for target in _targets(context, request, found):
            failures += tear_down(context, [target])[0].failures
        if found is None:  # An ADD may have been killed while it wrote its first record.
            context.store.tidy(request.attachment.container_id)
        elif isinstance(found, UnusableRecordError) and not found.damaged and not found.newer:
            failures.append(found)  # It may name more than the config does.
    _conclude(context, failures, chained=chained)


def delete_nested(context: Context, request: Request) -> None:
    """The DEL of a network that a delegate of another cni-order calls. That one holds the container's lock.

    A nested ADD is refused, so as a rule there is nothing to undo. There is if the container is older than the nesting.
    """
    record = context.store.load(request.attachment)
    if not isinstance(record, Record) or record.state != ATTACHED:
        return
    if any(chain.has_third_party for chain in record.chains):  # It may be the very record whose delegate called us.
        context.log.warning("this call is nested in another cni-order, so the attachment is left for cleanup")
        return
    failures = Failures()
    for target in _targets(context, request, record):
        failures += tear_down(context, [target])[0].failures
    _conclude(context, failures, chained=record.chained)


def _conclude(context: Context, failures: Failures, *, chained: bool) -> None:
    if chained:  # The other plugins' DELs come after ours, and an error would stop them.
        for error in failures:
            context.log.failure(error)
    else:
        failures.check()


def _targets(context: Context, request: Request, found: Record | UnusableRecordError | None) -> list[Target]:
    previous = usable_previous(context, request)
    if not isinstance(found, Record):
        context.log.warning(f"{found.msg if found else 'there is no record'}; working from the given config")
        request.open_netns()  # It must not be our own.
        return [
            from_config(
                context, request, Cause.DEL, Source.DAMAGED if found and found.damaged else Source.STDIN, previous
            )
        ]
    recorded = Target(
        request.attachment, Cause.DEL, Source.RECORD, found, netns=request.parameters.netns, previous=previous
    )
    if previous and is_later_life(found, previous, request.parameters.netns):
        return [from_config(context, request, Cause.DEL, Source.STDIN, previous), recorded]
    return [recorded]
