"""The protection of the host's loopback, as `repair` restores it, `doctor` judges it and `cleanup --all` removes it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress

from ..context import Context
from ..findings import ERROR, NOTE, WARNING, Finding, Report
from ..host import loopback, xfrm
from ..host.netns import is_sysctl_on
from ..live import localnet, loopback_ports
from ..records.model import Record
from ..spec.errors import CniError

_POLICIES = "the XFRM policies that shut the host's loopback"
# The first exempts an interface from the policies. With the second, a datagram may claim to be from the loopback.
_WAYS_PAST = ("disable_policy", "accept_local")
_RULE = "the rule that shuts host ports on the loopback"


def _is_ours_to_shut(context: Context, records: Sequence[Record]) -> bool:
    """Whether we look after a network here, or have done so and `route_localnet` has outlived its containers."""
    if records or context.store.adopted():
        return True
    return bool(context.store.last_change() and localnet.opened_interfaces(context.host))


def mend(context: Context, records: Sequence[Record], report: Report, *, dry_run: bool) -> None:
    """`records` are those of the live attachments."""
    verb = "would restore" if dry_run else "restored"
    with suppress(OSError):  # This kernel can't have them, which `doctor` reports.
        is_lacking = not loopback.is_shut(context.host) and _is_ours_to_shut(context, records)
        if is_lacking and (dry_run or loopback.shut(context.host)):
            report.changed.append((verb, _POLICIES))
    try:
        if loopback_ports.is_lacking(context, records):
            if not dry_run:
                loopback_ports.write(context)
            report.changed.append((verb, _RULE))
    except CniError as error:
        remedy = "Remove the cause, and run cni-order repair."
        report.findings.append(Finding("repair-failed", ERROR, f"can't restore {_RULE}: {error.msg}", remedy))


def findings(context: Context, records: Sequence[Record]) -> Iterator[Finding]:
    """Where others can reach the loopback. On a node that we don't look after, only uplinks are reported."""
    opened = localnet.opened_interfaces(context.host)
    try:
        is_shut, can_shut = loopback.is_shut(context.host), True
    except OSError:
        is_shut, can_shut = False, False
    if is_shut:
        for name in ("all", *opened) if opened else ():
            for setting in _WAYS_PAST:
                if is_sysctl_on(name, setting):
                    yield _exposure(f"{setting} is on for {name}", f"Run {_turning_off(name, setting)}.")
    elif _is_ours_to_shut(context, records):
        causes = [f"route_localnet is on for {name}" for name in opened[:1]]
        causes += [
            f"{one.attachment} has a host port there" for one in filter(loopback_ports.publishes_on_loopback, records)
        ]
        remedy = "Run cni-order repair." if can_shut else "Load the module xfrm_user, and run cni-order repair."
        yield from (_exposure(f"nothing shuts it, and {cause}", remedy) for cause in causes[:1])
    else:
        for name in localnet.opened_uplinks(context.host):
            remedy = f"Adopt or wrap the network that has host ports, or run {_turning_off(name, 'route_localnet')}."
            yield _exposure(f"route_localnet is on for {name}", remedy)
    if loopback_ports.is_lacking(context, records):
        yield _exposure(f"{_RULE} is missing", "Run cni-order repair.")


def _exposure(cause: str, remedy: str) -> Finding:
    message = f"containers or other machines can reach this host's 127.0.0.1: {cause}"
    return Finding("loopback-exposed", WARNING, message, remedy)


def _turning_off(interface: str, setting: str) -> str:
    import shlex  # It loads `re`, and CHECK loads this module.

    return f"sysctl -w {shlex.quote(f'net/ipv4/conf/{interface}/{setting}')}=0"


def protections(context: Context) -> list[str]:
    """Those that stand, in words."""
    found = [_POLICIES] if xfrm.standing(context.host, loopback.POLICIES) else []
    return [*found, _RULE] if loopback_ports.exists(context) else found


def reason_to_keep(context: Context) -> Finding | None:
    """Why uninstalling must leave the protections, if it must."""
    if not ((opened := localnet.opened_interfaces(context.host)) and protections(context)):
        return None
    message = f"kept the protection of the host's loopback: route_localnet is on for {', '.join(opened)}"
    remedy = (
        f"It ends with the next reboot. Or run {_turning_off(opened[0], 'route_localnet')} for each, and this again."
    )
    return Finding("cleanup-spared", NOTE, message, remedy)


def remove(context: Context) -> None:
    xfrm.delete(context.host, reversed(loopback.POLICIES))
    if loopback_ports.exists(context):
        loopback_ports.remove(context)
