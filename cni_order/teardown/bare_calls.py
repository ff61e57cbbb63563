"""Noticing the calls of unwrapped plugins, which take no lock of ours, for targets that are known by their marks.

bridge's DEL deletes the interface and releases the lease before it removes its masquerade rules. In between, those
look like a leak, and the DEL fails if they go. portmap's DEL for a dead container is open to the same.

So `cleanup`, like `repair`, first starts iptables-restore or nft, then looks in /proc for a plugin that is running for
the container, and only then hands over the input. A call that begins later has several programs to run before it
changes anything.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ..context import Context
from ..host.census import containers_in_calls
from ..known import plugins as known
from ..live import leases
from .facts import Holders, Target


def with_calls(context: Context, targets: Sequence[Target]) -> set[Target]:
    """The targets for whose container a stock plugin is running at this moment."""
    running = containers_in_calls(context.host, known.stock_names())
    return {target for target in targets if target.leak and any(map(target.leak.mark.names, running))}


def with_new_leases(targets: Sequence[Target], holders: Mapping[str, Holders]) -> set[Target]:
    """The targets that have an address which has been leased since `holders` were observed.

    The firewall plugin adds no rule that stands already, so the dead container's are the new one's from then on.
    """
    newly_leased = set()
    for target in targets:
        if leak := target.leak:
            current = filter(None, (leases.read(folder, ip) for folder in leak.folders for ip in leak.ips))
            if any(lease not in holders[lease.ip].leases for lease in current):
                newly_leased.add(target)
    return newly_leased
