"""DEL: choose what to tear down, by the record or else by the given config, and hand it to the one teardown."""

from __future__ import annotations

from ..context import Context, Request
from ..records.identity import is_later_life
from ..records.model import ATTACHED, Record
from ..records.store import UnusableRecordError
from ..spec.errors import Failures, ToleratedError
from ..teardown.configured import from_config, usable_previous
from ..teardown.execute import tear_down
from ..teardown.facts import Cause, Source, Target


def delete(context: Context, request: Request) -> None:
    """Tear the attachment down, under its container's lock. In chained mode, a failure is a ToleratedError."""
    failures = Failures()
    chained = request.settings.chained
    with failures, context.locks.container(request.attachment.container_id):
        stored = context.store.load(request.attachment)
        if isinstance(stored, Record):
            chained = stored.chained
        for target in _targets(context, request, stored):
            failures += tear_down(context, [target])[0].failures
        if stored is None:  # An ADD may have been killed while it wrote its first record.
            context.store.tidy(request.attachment.container_id)
        elif isinstance(stored, UnusableRecordError) and not stored.damaged and not stored.newer:
            failures.append(stored)  # The record that couldn't be read may name more than the config does.
    _raise_failures(context, failures, chained=chained)


def delete_nested(context: Context, request: Request) -> None:
    """Serve a DEL that comes from a delegate of another cni-order, which holds the container's lock already.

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
    _raise_failures(context, failures, chained=record.chained)


def _raise_failures(context: Context, failures: Failures, *, chained: bool) -> None:
    """Raise a DEL's failures. In chained mode they are tolerated, as an error would stop the other plugins' DELs."""
    if chained and failures:
        for error in failures:
            context.log.failure(error)
        raise ToleratedError(failures.merged())
    failures.check()


def _targets(context: Context, request: Request, stored: Record | UnusableRecordError | None) -> list[Target]:
    """What a DEL tears down: the record, or what the call's config describes if there is no usable one.

    It is both if the container has been given an interface since the record was written, without a new record.
    """
    previous = usable_previous(context, request)
    if not isinstance(stored, Record):
        context.log.warning(f"{stored.msg if stored else 'there is no record'}; working from the given config")
        request.open_netns()  # This raises if CNI_NETNS is our own netns.
        source = Source.DAMAGED if stored and stored.damaged else Source.STDIN
        return [from_config(context, request, Cause.DEL, source, previous)]
    recorded = Target(
        request.attachment, Cause.DEL, Source.RECORD, stored, netns=request.parameters.netns, previous=previous
    )
    if previous and is_later_life(stored, previous, request.parameters.netns):
        return [from_config(context, request, Cause.DEL, Source.STDIN, previous), recorded]
    return [recorded]
