"""Live links against their records, for CHECK and the commands. Each function takes many links at once."""

from __future__ import annotations

from collections.abc import Sequence

from ..context import Context
from ..records.identity import Live
from ..spec.errors import CniError, as_cni_error
from ..spec.parameters import Attachment
from ..spec.value import comparable
from . import LOCK, backends, policy
from .wire import View, Wire, routing_rule_flaws


@comparable
class Difference:
    """Something that is not as recorded. `attachment` is None for what links share."""

    attachment: Attachment | None
    text: str
    restorable: bool = True  # If not, it takes a restart of the container.


def _wires(live: Live) -> list[Wire]:
    return [Wire(record, opener) for record, opener in live if record.link]


def sync_rules(context: Context, host: View, wires: Sequence[Wire], *, write: bool) -> list[str]:
    """The host's routing and firewall rules for these links. Write them only under LOCK."""
    policies = {wire.outer.group: wire.plan for wire in wires if wire.plan.backend}
    wanted = [rule for number, plan in policies.items() for rule in policy.routing_rules(number, plan)]
    flaws = list(routing_rule_flaws(host.netlink, wanted, "host"))
    for flaw in flaws if write else ():
        flaw.mend()
    found = [flaw.text for flaw in flaws]
    for name in backends.NAMES:
        if some := {number: plan for number, plan in policies.items() if plan.backend == name}:
            found += backends.named(name).sync(context, some, write)
    older = [(wire.names, wire.plan) for wire in wires if not wire.plan.backend]
    hindered = any(plan.clients or plan.keeps_client for plan in policies.values())
    if older or hindered:
        from .backends import released

        found += released.sync(context, older, write)
        found += released.exempt_newer_links(context, write) if hindered else []
    return found


def sync_container(context: Context, wire: Wire, *, write: bool) -> list[str]:
    if not wire.plan.backend or not (netns := wire.open_netns()):
        return []
    found = backends.named(wire.plan.backend).sync_container(context, netns, wire.plan, write)
    return [f"in the container, {text}" for text in found]


def _trouble(wire: Wire, error: Exception) -> list[Difference]:
    """One link's must not stop the work on the others."""
    return [Difference(wire.record.attachment, as_cni_error(error).msg.removeprefix("hostLink: "), restorable=False)]


def _of_link(context: Context, host: View, wire: Wire) -> list[Difference]:
    try:
        container = wire.look_inside()
        flaws = list(wire.pair(host, container)) or [*wire.devices(host, container), *wire.paths(host, container)]
        texts = sync_container(context, wire, write=False) if wire.plan.keeps_client else []
    except (CniError, OSError) as error:
        return _trouble(wire, error)
    restorable = all(flaw.remedy for flaw in flaws)
    return [Difference(wire.record.attachment, text, restorable) for text in (*(flaw.text for flaw in flaws), *texts)]


def differences(context: Context, live: Live) -> list[Difference]:
    """Changes nothing, and needs no lock."""
    wires, host = _wires(live), View(context.host)
    found = [Difference(None, text) for text in sync_rules(context, host, wires, write=False)]
    return found + [difference for wire in wires for difference in _of_link(context, host, wire)]


def restore(context: Context, live: Live) -> list[Difference]:
    """Returns what differed: all that is `restorable` has been restored. Hold the containers' locks."""
    wires, host = _wires(live), View(context.host)
    with context.locks.node_wide(LOCK):
        shared = [Difference(None, text) for text in sync_rules(context, host, wires, write=True)]
        found = {wire: own for wire in wires if (own := _of_link(context, host, wire))}
        for stage in (Wire.pair, Wire.devices, Wire.paths):
            host = View(context.host)
            for wire in [wire for wire, own in found.items() if own[0].restorable]:
                try:
                    for flaw in stage(wire, host, wire.look_inside()):
                        flaw.mend()
                    if stage is Wire.paths:
                        sync_container(context, wire, write=True)
                except (CniError, OSError) as error:
                    found[wire] = _trouble(wire, error)
    if shared:
        from .flows import forget_stale

        forget_stale(context.host, [(wire.plan, wire.plan) for wire in wires if wire.plan.services])
    return shared + [one for own in found.values() for one in own]
