"""DEL."""

from __future__ import annotations

from ..context import Context, Request
from ..records.identity import find_netns
from ..records.model import Record
from ..spec.errors import Failures
from ..teardown.jobs import recorded_job
from ..teardown.recovery import delete_unrecorded
from ..teardown.teardown import tear_down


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
