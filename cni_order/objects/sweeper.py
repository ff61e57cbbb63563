"""Removing what the pure modules beside this one attribute to an owner."""

from __future__ import annotations

import os
from collections.abc import Collection, Sequence
from contextlib import suppress

from ..host.iptables import Firewalls, Iptables, RestoreError
from ..host.netns import Netns
from ..host.nftables import Nftables
from ..host.nlsocket import delete_link
from ..log import Log
from ..ruleset import Change
from ..spec.errors import IO_FAILURE, CniError, Failures, charged_to
from ..spec.value import replace
from . import nft
from .owner import FORWARD, IFB, MASQUERADE, PORTS, TUNING, Owner, ifb_name
from .tables import DNAT_ENTRY, FORWARD_CHAIN, MASQUERADE_ENTRY, NatSweep, contested, find_forward_rules


class ChainLeftError(CniError):
    """A chain had to stay, but no rule of its owner's is in force any more."""


class Outcome:
    """What a sweep could not remove, by owner, and the addresses whose UDP mappings it did remove."""

    def __init__(self, owners: Sequence[Owner]) -> None:
        self.failures = {owner: Failures() for owner in owners}
        self.udp_targets: set[str] = set()


class Sweeper:
    def __init__(self, firewalls: Firewalls, nftables: Nftables, host: Netns, log: Log) -> None:
        self._host = host
        self._log = log
        self.firewalls = firewalls
        self.nft = nftables

    def contested(self, owner: Owner) -> set[str]:
        """The kinds that a stock plugin's DEL must not be asked to remove, as it would take too much."""
        found = {MASQUERADE, PORTS} if owner.shared else set()
        for tool in self.firewalls.all:
            found |= contested(owner, tool.read("nat", owner.nat_chains))
        if PORTS in owner.kinds and nft.shares_port_marks(self.nft, owner):
            found.add(PORTS)
        return found

    def sweep(self, owners: Sequence[Owner], free: Collection[str], *, spare_default: bool = False) -> Outcome:
        """Rules that name only an address go if it is in `free`: if nobody else holds it now.

        With `spare_default`, masquerade chains are left in the default back end, for their plugin's DEL.
        """
        outcome = Outcome(owners)
        forwarded = {ip for owner in owners if FORWARD in owner.kinds for ip in owner.ips if ip in free}
        for tool in self.firewalls.all:
            spared = spare_default and tool is self.firewalls.default(tool.version)
            ips = {ip for ip in forwarded if (":" in ip) == (tool.version == 6)}
            with charged_to(outcome.failures.values()):
                self._iptables(tool, owners, ips, spared, outcome)
        with charged_to(outcome.failures.values()):
            acting = [replace(o, kinds=o.kinds - {MASQUERADE}) for o in owners] if spare_default else owners
            outcome.udp_targets |= nft.sweep(self.nft, acting)
        for owner in owners:
            with outcome.failures[owner]:
                self._devices(owner)
        return outcome

    def _iptables(self, tool: Iptables, owners: Sequence[Owner], ips: set[str], spared: bool, outcome: Outcome) -> None:
        acting = {replace(o, kinds=o.kinds - {MASQUERADE}) if spared else o: o for o in owners}
        wanted = {chain: owner for actor, owner in acting.items() for chain in actor.nat_chains}
        latest: list[Change] = []
        left: list[tuple[Owner, str]] = []
        unreadable: list[tuple[Owner, str]] = []

        def difference(whole: bool) -> list[Change]:
            chains = tool.existing("nat", wanted)
            entries = {DNAT_ENTRY if chain == wanted[chain].dnat_chain else MASQUERADE_ENTRY for chain in chains}
            nat = NatSweep(tool.survey("nat", sorted(chains | entries), whole and bool(chains)), acting)
            forward = tool.read("filter", [FORWARD_CHAIN] if ips else [])
            outcome.udp_targets |= nat.udp_targets
            left[:] = [(acting[actor], message) for actor, message in nat.left]
            unreadable[:] = [(acting[actor], message) for actor, message in nat.unreadable]
            for owner in (owner for owner in owners if forward.unreadable and owner.ips & ips):
                unreadable.append((owner, f"a native nft rule makes {FORWARD_CHAIN} unreadable"))
            latest[:] = [Change("filter", delete=find_forward_rules(forward, ips)), nat.change]
            return latest

        try:
            tool.converge(difference)
        except RestoreError:
            # A rule that we can't list may jump to one of the chains. Empty them all, and drop what can go.
            tool.apply([Change(change.table, delete=change.delete, reset=change.drop) for change in difference(True)])
            stuck = _drop_singly(tool, latest[1].drop)
            left += [(wanted[chain], f"left {chain}, empty: a rule that isn't ours jumps to it") for chain in stuck]
        for line in (line for change in latest for line in change.lines() if line[0] != ":"):
            self._log.info(f"{tool.name}: {line}")
        for kind, found in ((CniError, unreadable), (ChainLeftError, left)):
            for owner, message in found:
                outcome.failures[owner].append(kind(IO_FAILURE, f"{tool.name}: {message}"))

    def _devices(self, owner: Owner) -> None:
        if IFB in owner.kinds and (index := self._host.index(ifb_name(owner.digest))):
            delete_link(self._host, index)
        backup = os.path.join(owner.tuning_dir, f"{owner.container_id}_{owner.ifname}.json")
        if TUNING in owner.kinds and os.path.lexists(backup):
            with suppress(FileNotFoundError):
                os.unlink(backup)


def _drop_singly(tool: Iptables, chains: list[str]) -> list[str]:
    """Drop chains, halving the list around any that can't go. Returns those."""
    try:
        tool.apply([Change("nat", drop=chains)])
    except RestoreError:
        half = len(chains) // 2
        return _drop_singly(tool, chains[:half]) + _drop_singly(tool, chains[half:]) if half else chains
    return []
