"""STATUS: whether an ADD could work now."""

from __future__ import annotations

from ..context import Context, Request
from ..spec.errors import LIMITED_CONNECTIVITY, NOT_AVAILABLE, CniError


def status(context: Context, request: Request) -> None:
    """Raise if the config is invalid, a delegate's plugin is missing, or a delegate's own STATUS fails.

    It must fail for nothing less, since Nomad skips DEL while STATUS fails.
    """
    request.settings.problems.check()
    delegates = context.delegates()
    for chain in request.settings.chains:
        for delegate in chain.delegates:
            try:
                delegates.find(delegate.type, f"{delegate.path}.type")
                delegates.call("STATUS", delegate, chain)
            except CniError as error:
                code = LIMITED_CONNECTIVITY if error.code == LIMITED_CONNECTIVITY else NOT_AVAILABLE
                raise CniError(code, error.msg, error.details).caused_like(error) from None
