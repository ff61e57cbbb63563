"""STATUS. It fails only when ADD is known to be impossible, because Nomad skips DEL if it fails."""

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
            except CniError as error:
                raise CniError(NOT_AVAILABLE, error.msg) from None
            try:
                delegates.call("STATUS", delegate, chain)
            except CniError as error:
                if error.code in (NOT_AVAILABLE, LIMITED_CONNECTIVITY):
                    raise
                context.log.warning(error.msg)
