"""The protection of the host's loopback, as `doctor` judges it and `cleanup --all` removes it."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Sequence

from ...context import Context
from ...findings import NOTE, WARNING, Finding
from ...host import loopback, xfrm
from ...host.netns import is_sysctl_on
from ...live import localnet, loopback_ports
from ...records.model import Record
from ...repair.loopback import POLICIES_IN_WORDS, RULE_IN_WORDS, is_ours_to_shut

# The first exempts an interface from the policies. With the second, a datagram may claim to be from the loopback.
_WAYS_PAST = ("disable_policy", "accept_local")


def findings(context: Context, records: Sequence[Record]) -> Iterator[Finding]:
    """A warning for each way in which others can reach the host's loopback.

    On a node that we don't look after, only uplinks are reported.
    """
    opened = localnet.opened_interfaces(context.host)
    try:
        is_shut, can_shut = loopback.is_shut(context.host), True
    except OSError:
        is_shut, can_shut = False, False
    if is_shut:
        if opened:
            yield from _ways_past_the_policies(["all", *opened])
    elif is_ours_to_shut(context, records):
        publishing = list(filter(loopback_ports.publishes_on_loopback, records))
        remedy = "Run cni-order repair." if can_shut else "Load the module xfrm_user, and run cni-order repair."
        if opened:
            yield _exposure(f"nothing shuts it, and route_localnet is on for {opened[0]}", remedy)
        elif publishing:
            yield _exposure(f"nothing shuts it, and {publishing[0].attachment} has a host port there", remedy)
    else:
        for name in localnet.opened_uplinks(context.host):
            remedy = (
                f"Adopt or wrap the network that has host ports, or run {_command_to_turn_off(name, 'route_localnet')}."
            )
            yield _exposure(f"route_localnet is on for {name}", remedy)
    if loopback_ports.is_lacking(context, records):
        yield _exposure(f"{RULE_IN_WORDS} is missing", "Run cni-order repair.")


def _ways_past_the_policies(interfaces: Sequence[str]) -> Iterator[Finding]:
    """A warning for each setting of these interfaces that lets packets past the XFRM policies."""
    for name in interfaces:
        for setting in _WAYS_PAST:
            if is_sysctl_on(name, setting):
                yield _exposure(f"{setting} is on for {name}", f"Run {_command_to_turn_off(name, setting)}.")


def _exposure(cause: str, remedy: str) -> Finding:
    """The warning that the host's loopback can be reached, for this cause."""
    message = f"containers or other machines can reach this host's 127.0.0.1: {cause}"
    return Finding("loopback-exposed", WARNING, message, remedy)


def _command_to_turn_off(interface: str, setting: str) -> str:
    """The shell command that turns off an IPv4 setting of an interface."""
    return f"sysctl -w {shlex.quote(f'net/ipv4/conf/{interface}/{setting}')}=0"


def protections(context: Context) -> list[str]:
    """Those of our protections of the host's loopback that stand, in words."""
    standing = []
    if xfrm.standing(context.host, loopback.POLICIES):
        standing.append(POLICIES_IN_WORDS)
    if loopback_ports.exists(context):
        standing.append(RULE_IN_WORDS)
    return standing


def reason_to_keep(context: Context) -> Finding | None:
    """Why uninstalling must leave the loopback's protections in place. None if they may go."""
    opened = localnet.opened_interfaces(context.host)
    if not opened or not protections(context):
        return None
    message = f"kept the protection of the host's loopback: route_localnet is on for {', '.join(opened)}"
    command = _command_to_turn_off(opened[0], "route_localnet")
    remedy = f"It ends with the next reboot. Or run {command} for each, and this again."
    return Finding("cleanup-spared", NOTE, message, remedy)


def remove(context: Context) -> None:
    """Delete our XFRM policies and our nftables rule for the host's loopback."""
    xfrm.delete(context.host, reversed(loopback.POLICIES))
    if loopback_ports.exists(context):
        loopback_ports.remove(context)
