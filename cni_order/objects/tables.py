"""Which iptables rules are an owner's, and the change that removes them. Pure."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from ..ruleset import Change, Rule, Table
from .owner import MASQUERADE, PORTS, Owner

MASQUERADE_ENTRY, DNAT_ENTRY, FORWARD_CHAIN = "POSTROUTING", "CNI-HOSTPORT-DNAT", "CNI-FORWARD"


def forward_rules(ip: str) -> list[Rule]:
    """The firewall plugin's two rules for an address. They carry no mark."""
    host = _host(ip)
    established = ("-m", "conntrack", "--ctstate", "RELATED,ESTABLISHED")
    return [
        Rule(FORWARD_CHAIN, ("-d", host, *established, "-j", "ACCEPT")),
        Rule(FORWARD_CHAIN, ("-s", host, "-j", "ACCEPT")),
    ]


def find_forward_rules(table: Table, ips: Collection[str]) -> list[Rule]:
    """Duplicates are listed as often as they stand."""
    if len(ips) < 10 and not any(_host(ip) in table.text for ip in ips):
        return []  # The usual case on DEL, and it spares indexing every other container's rules.
    return [rule for ip in sorted(ips) for rule in table.naming(_host(ip)) if rule in forward_rules(ip)]


def _host(ip: str) -> str:
    return f"{ip}/{128 if ':' in ip else 32}"


def contested(owner: Owner, table: Table) -> set[str]:
    """The kinds whose chain holds somebody else's rules. Their plugin's DEL would flush those too."""
    found = set()
    if not all(owner.wrote(rule.comment) for rule in table.rules(owner.masquerade_chain)):
        found.add(MASQUERADE)
    if any(rule.target == "DNAT" and rule.dnat_ip not in owner.ips for rule in table.rules(owner.dnat_chain)):
        found.add(PORTS)
    return found


def _is_marked(rule: Rule) -> bool:
    """Whether a stock plugin wrote this for some container."""
    return rule.comment.startswith(('name: "', 'dnat name: "'))


def _port(rule: Rule) -> tuple[str, str]:
    return rule.value("-p"), rule.value("--dport")


class NatSweep:
    """The change to one nat table for some owners, and what must be left."""

    def __init__(self, table: Table, owners: Iterable[Owner]) -> None:
        self._table = table
        self._deleted: set[Rule] = set()  # Owners can share a chain: the last one out drops it.
        self.change = Change(table.name)
        self.left: list[tuple[Owner, str]] = []  # Chains that stay, without the owner's rules.
        self.unreadable: list[tuple[Owner, str]] = []
        self.udp_targets: set[str] = set()
        for owner in owners:
            if MASQUERADE in owner.kinds and self._can_sweep(owner, owner.masquerade_chain, MASQUERADE_ENTRY):
                self._masquerade(owner, owner.masquerade_chain)
            if PORTS in owner.kinds and self._can_sweep(owner, owner.dnat_chain, DNAT_ENTRY):
                self._ports(owner, owner.dnat_chain)
        dropped = dict.fromkeys(self.change.drop)
        self.change.drop = list(dropped)
        self.owned = self.change.delete
        self.change.delete = [rule for rule in self.change.delete if rule.chain not in dropped]

    def _can_sweep(self, owner: Owner, chain: str, entry: str) -> bool:
        if chain not in self._table:
            return False
        unreadable = sorted(self._table.unreadable & {chain, entry})
        if unreadable:
            self.unreadable.append((owner, f"left {chain}: a native nft rule makes {unreadable[0]} unreadable"))
        return not unreadable

    def _remaining(self, rules: list[Rule]) -> list[Rule]:
        return [rule for rule in rules if rule not in self._deleted]

    def _delete(self, rules: Iterable[Rule]) -> None:
        doomed = list(rules)
        self.change.delete += doomed
        self._deleted.update(doomed)

    def _masquerade(self, owner: Owner, chain: str) -> None:
        self._delete(
            jump
            for jump in self._remaining(self._table.jumps_to(chain))
            if jump.chain == MASQUERADE_ENTRY
            and owner.wrote(jump.comment)
            and (jump.source_ip in owner.ips or not owner.goes_by_address)
        )
        jumps = self._remaining(self._table.jumps_to(chain))
        if any(jump.chain == MASQUERADE_ENTRY and owner.wrote(jump.comment) for jump in jumps):
            return  # Another interface of this container still needs the chain as it is.
        self._delete(rule for rule in self._remaining(self._table.rules(chain)) if owner.wrote(rule.comment))
        self._close(owner, chain, jumps + self._remaining(self._table.rules(chain)))

    def _ports(self, owner: Owner, chain: str) -> None:
        jumps, body = self._remaining(self._table.jumps_to(chain)), self._remaining(self._table.rules(chain))
        marked = [jump for jump in jumps if jump.chain == DNAT_ENTRY and _is_marked(jump)]
        ours = [jump for jump in marked if owner.wrote(jump.comment)]
        if marked and (owner.goes_by_address or ours != marked):
            # The rules inside carry no mark, so tell them apart by address, and the rest by port.
            theirs = [rule for rule in body if rule.target == "DNAT" and rule.dnat_ip not in owner.ips]
            served = {_port(rule) for rule in theirs}
            body = [r for r in body if r.words and r not in theirs and (r.target == "DNAT" or _port(r) not in served)]
            if owner.goes_by_address:
                ours = [
                    j for j in ours if not any((j.value("-p"), p) in served for p in j.value("--dports").split(","))
                ]
        self.udp_targets |= {rule.dnat_ip for rule in body if rule.target == "DNAT" and _port(rule)[0] == "udp"}
        self._delete(ours + body)
        self._close(owner, chain, self._remaining(jumps))

    def _close(self, owner: Owner, chain: str, users: list[Rule]) -> None:
        """Drop a chain that nobody uses. One that another container uses is that container's now."""
        if not users:
            self.change.drop.append(chain)
        elif not any(_is_marked(rule) for rule in users):
            self.left.append((owner, f"left {chain}, for a rule that isn't ours: {users[0].line()}"))
