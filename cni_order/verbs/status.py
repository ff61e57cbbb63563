"""STATUS. It fails when a delegate's does, or ADD is impossible, and no oftener: Nomad skips DEL if it fails."""

from __future__ import annotations

from ..context import Context, Request
from ..spec.errors import LIMITED_CONNECTIVITY, NOT_AVAILABLE, CniError


def status(context: Context, request: Request) -> None:
    request.settings.problems.check()
    delegates = context.delegates()
    for chain in request.settings.chains:
        for delegate in chain.delegates:
            try:
                delegates.find(delegate.type, f"{delegate.path}.type")
                delegates.call("STATUS", delegate, chain)
            except CniError as error:
                code = LIMITED_CONNECTIVITY if error.code == LIMITED_CONNECTIVITY else NOT_AVAILABLE
                raise CniError(code, error.msg, error.details) from None
