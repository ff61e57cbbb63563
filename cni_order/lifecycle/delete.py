"""DEL."""

from __future__ import annotations

from ..host.netns import Netns
from ..records.model import Record
from ..spec.errors import Failures
from .context import Context, Request
from .identity import find_netns
from .jobs import recorded_job
from .teardown import forget, tear_down


def delete(context: Context, request: Request) -> None:
    failures = Failures()
    chained = request.settings.chained
    with failures, context.locks.container(request.attachment.container_id):
        found = context.store.load(request.attachment)
        if isinstance(found, Record):
            chained = found.chained
            netns = find_netns(found, request.parameters.netns)
            job = recorded_job(context, found, netns, followed=bool(netns and netns.path == request.parameters.netns))
            tear_down(context, [job])
            job.failures.check()
            if job.superseded:  # The record was an earlier life's, and this DEL is for the present one.
                delete_unrecorded(context, request, request.open_netns(), damaged=False)
        else:
            context.log.warning(f"{found.msg if found else 'there is no record'}; working from the given config")
            delete_unrecorded(
                context, request, request.open_netns(), damaged=bool(found), keep=bool(found and found.newer)
            )
    if chained:  # The other plugins' DELs come after ours, and an error would stop them.
        for error in failures:
            context.log.error(error.msg)
    else:
        failures.check()


def delete_unrecorded(
    context: Context, request: Request, netns: Netns | None, *, damaged: bool, keep: bool = False
) -> None:
    from .recovery import recovered_job

    job = recovered_job(context, request, netns, damaged=damaged)
    tear_down(context, [job])
    job.failures.check()
    if not keep:
        forget(context, job.record, context.store.claims_of(request.attachment) if damaged else ())
