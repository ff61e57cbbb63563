"""The firewall plugin's two rules for an address. They carry no mark, so they are whoever's the address is. Pure."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from ..ruleset import Rule, Table
from .native import NativeChain
from .owner import Mark, Owner
from .sweep import Listings, Sweep, Wanted

NAME = "forwarding"
CHAIN = "CNI-FORWARD"


def wanted(owner: Owner) -> tuple[list[Wanted], list[NativeChain]]:
    return [("filter", CHAIN, "", 6 if ":" in ip else 4) for ip in owner.ips], []


def addresses(owner: Owner, listings: Listings) -> set[str]:
    return set()


def remove(owner: Owner, sweep: Sweep) -> None:
    for edit in sweep.holding(owner, "filter", CHAIN, "") if owner.free else ():
        for ip in owner.free:
            if rules := find(edit.table, [ip]):
                edit.delete(rules)
                sweep.found(owner).removed.add(ip)


def marks(listings: Listings) -> Iterator[tuple[Mark, str, str]]:
    return iter(())


def rules_for(ip: str) -> list[Rule]:
    host, established = _host(ip), ("-m", "conntrack", "--ctstate", "RELATED,ESTABLISHED")
    return [Rule(CHAIN, ("-d", host, *established, "-j", "ACCEPT")), Rule(CHAIN, ("-s", host, "-j", "ACCEPT"))]


def find(table: Table, ips: Collection[str]) -> list[Rule]:
    """Duplicates are listed as often as they stand."""
    return [rule for ip in sorted(ips) for rule in table.naming(_host(ip)) if rule in rules_for(ip)]


def _host(ip: str) -> str:
    return f"{ip}/{128 if ':' in ip else 32}"
