"""What ADD does differently when podman calls it."""

from __future__ import annotations

from ..config.chains import Chain
from ..context import Request
from ..known.runtimes import PODMANS_CAPABILITIES
from ..records.model import Record
from ..spec.document import get
from ..spec.errors import ConfigError
from ..spec.results import Result
from ..spec.value import replace


def refuse_dropped_capabilities(chains: tuple[Chain, ...], request: Request) -> None:
    """Raise if podman has withheld what a delegate declares a capability for, such as the container's ports.

    When podman asks for an address and the first plugin lacks `ips`, it replaces all of its capabilities with that.
    The ports that the container publishes then never reach us, and nothing tells whether it has any.
    """
    if get(request.netconf, "capabilities") != {"ips": True}:
        return
    declared = _declared_capabilities(chains)
    if lost := [name for name in PODMANS_CAPABILITIES if name in declared]:
        wanted = ", ".join(f'"{name}": true' for name in sorted({*declared, "ips"}))
        raise ConfigError(
            "capabilities",
            f'podman sends no {" or ".join(lost)}: on --ip and network reload it drops capabilities that lack "ips"',
            f'give cni-order "capabilities": {{{wanted}}}',
        )


def with_ips_passed_on(chains: tuple[Chain, ...], request: Request) -> tuple[Chain, ...]:
    """The chains, with `runtimeConfig.ips` given to the first delegate if no delegate declares that capability.

    For `--ip` with `--ip6`, podman gives the first plugin the capability unasked. With wrapping, that is cni-order.
    """
    ips = get(request.netconf, "runtimeConfig", "ips")
    if not ips or "ips" in _declared_capabilities(chains):
        return chains
    if not chains[0].delegates or chains[0].ifname != request.attachment.ifname:
        return chains
    first, *rest = chains[0].delegates
    config = {**first.config, "runtimeConfig": {**first.config.get("runtimeConfig", {}), "ips": ips}}
    return (replace(chains[0], delegates=(replace(first, config=config), *rest)), *chains[1:])


def without_secondary_interfaces(result: Result, record: Record) -> Result:
    """The result without the container's interfaces that this ADD made, other than CNI_IFNAME and the primary.

    `podman network reload` picks one of the result's sandbox interfaces at random, and ADDs again with its name.
    """
    made = set(record.ifnames) - {chain.ifname for chain in record.chains if chain.inherited}
    hidden = {(ifname, True) for ifname in made - {record.attachment.ifname, record.primary}}
    return replace(result, interfaces=tuple(item for item in result.interfaces if item.key not in hidden))


def _declared_capabilities(chains: tuple[Chain, ...]) -> set[str]:
    """The names of the capabilities that any delegate declares."""
    return {name for chain in chains for delegate in chain.delegates for name in delegate.capabilities}
