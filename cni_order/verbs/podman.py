"""Two allowances for podman, which takes a conflist's first plugin to be the one that makes its only interface."""

from __future__ import annotations

from ..config.chains import Chain
from ..context import Request
from ..records.model import Record
from ..spec.document import get
from ..spec.results import Result
from ..spec.value import replace


def with_requested_ips(chains: tuple[Chain, ...], request: Request) -> tuple[Chain, ...]:
    """For `--ip` with `--ip6`, podman gives the first plugin the capability `ips` unasked. That is us now."""
    ips = get(request.netconf, "runtimeConfig", "ips")
    declared = any("ips" in d.capabilities for chain in chains for d in chain.delegates)
    if not ips or declared or not chains[0].delegates or chains[0].ifname != request.attachment.ifname:
        return chains
    first, *rest = chains[0].delegates
    config = {**first.config, "runtimeConfig": {**first.config.get("runtimeConfig", {}), "ips": ips}}
    return (replace(chains[0], delegates=(replace(first, config=config), *rest)), *chains[1:])


def without_secondaries(result: Result, record: Record) -> Result:
    """`podman network reload` picks a sandbox interface of the result at random, and ADDs again with its name."""
    made = set(record.ifnames) - {chain.ifname for chain in record.chains if chain.inherited}
    hidden = {(name, True) for name in made - {record.attachment.ifname, record.primary}}
    return replace(result, interfaces=tuple(item for item in result.interfaces if item.key not in hidden))
