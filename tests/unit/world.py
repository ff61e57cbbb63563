"""A model of a node, for the plan alone: it gives facts, and does what actions and the stock plugins' DELs would."""

import json
from dataclasses import dataclass
from functools import partial

from cni_order.config.chains import Chain, Delegate
from cni_order.firewall.ruleset import Rule, Table
from cni_order.objects import masquerade, ports
from cni_order.objects.kinds import kinds
from cni_order.objects.owner import DEFAULT_LEASE_ROOT, Lease, owner_of
from cni_order.objects.sweep import HostListing
from cni_order.records.codec import from_json
from cni_order.spec.parameters import Attachment
from cni_order.spec.results import read_result
from cni_order.spec.value import replace
from cni_order.teardown import actions as do
from cni_order.teardown.facts import RUNTIMES_OWN, Cause, Evidence, Facts, Holders, Node, Source, State, Target, judge
from cni_order.teardown.plan import plan
from cni_order.teardown.steps import Attempt
from cni_order.teardown.unrecorded import as_leaks, marked_rules, with_leases
from tests.lab.product import ROOT

FROZEN = from_json(json.loads((ROOT / "tests/data/record-v1.json").read_text()))
TOOL = "iptables-nft"
ALIVE, DEAD, HIDDEN = "alive", "dead", "hidden"


@dataclass(eq=False)
class Life:
    """One ADD of bridge, firewall and portmap. A hidden one is alive, and out of the census's sight."""

    id: str = "web"
    ip: str = "10.0.0.2"
    state: str = DEAD
    recorded: bool = True
    network: str = "net"
    ifname: str = "eth0"
    leased: bool = True
    native: bool = False

    @property
    def attachment(self):
        return Attachment(self.network, self.id, self.ifname)

    @property
    def folder(self):
        """The folder in which host-local keeps the leases of its network."""
        return f"{DEFAULT_LEASE_ROOT}/{self.network}"


def _is_deleted_by(change, thing):
    """Whether the thing is a rule that this change to a table deletes, alone or with its chain."""
    kind, rule, *_ = thing
    return kind == change.table and (rule in change.delete or rule.chain in change.drop + change.reset)


class World:
    """A node on which these lives have been added.

    `things` is all that exists, as hashable values. `has[life]` is what a life's ADD made or found in place.
    """

    def __init__(self, *lives):
        self.lives = lives
        self.things = {}
        self.has = {}
        self.records = {}
        self.done = []  # The actions that were tried, in order.
        for number, life in enumerate(lives, 1):
            life.index, life.port = number + 1, 8000 + number
            life.netns = (sum(life.id.encode()), 0 if life.state != DEAD else number)
            life.chain = self._chain(life)
            self.has[life] = set(self._make(life))
            self.things |= dict.fromkeys(self._make(life))
            if life.recorded:
                self.records[life.attachment] = self._record(life)

    def _chain(self, life):
        """The life's chain of delegates, with the result of its ADD."""
        mappings = {"portMappings": [{"hostPort": life.port, "containerPort": 80, "protocol": "udp"}]}
        configs = (
            {"type": "bridge", "ipMasq": True, "ipam": {"type": "host-local" if life.leased else "static"}},
            {"type": "firewall"},
            {"type": "portmap", "runtimeConfig": mappings},
        )
        listed = {"name": life.ifname, "sandbox": "/ns", "mac": f"mac{life.index}"}
        result = {"interfaces": [listed], "ips": [{"address": f"{life.ip}/24", "interface": 0}]}
        delegates = tuple(Delegate(f"delegates[{i}]", config, "1.0.0") for i, config in enumerate(configs))
        return Chain(life.ifname, life.network, delegates, added=3, result=read_result(result, "1.0.0", "", "", ""))

    def _record(self, life):
        """The record that the life's finished ADD would have written."""
        inside = {life.ifname: (life.index, f"mac{life.index}")}
        origin = replace(FROZEN.origin, netns=life.netns, boot_id="now")
        keys = {"chains": (life.chain,), "inside": inside, "outside": {}, "link": None, "config": {}, "finished": 1}
        return replace(FROZEN, attachment=life.attachment, origin=origin, **keys)

    def _make(self, life):
        """Yield each thing that the life's ADD puts on the node, as a tuple that begins with its kind."""
        owner, host = owner_of(life.id, life.chain), f"{life.ip}/32"
        comment, port = f'name: "{life.network}" id: "{life.id}"', str(life.port)
        yield "filter", Rule("CNI-FORWARD", ("-s", host, "-j", "ACCEPT"))
        if life.leased:
            yield "lease", Lease(life.folder, life.ip, life.id, life.ifname)
        if life.state != DEAD:
            yield "interface", life
        if life.native:
            hashes = masquerade.native_hashes(life.network, life.id, life.ifname)
            yield "nft", masquerade.NATIVE, f"{hashes}, net: {life.network}, if: {life.ifname}, id: {life.id}", life.ip
            yield "nft", ports.NATIVE[0], life.id, life.ip
            return
        yield "nat", Rule("POSTROUTING", ("-s", host, "--comment", comment, "-j", owner.masquerade_chain))
        yield "nat", Rule(owner.masquerade_chain, ("--comment", comment, "-j", "MASQUERADE"))
        yield (
            "nat",
            Rule(ports.ENTRY, ("-p", "udp", "--comment", f"dnat {comment}", "--dports", port, "-j", owner.dnat_chain)),
        )
        yield (
            "nat",
            Rule(owner.dnat_chain, ("-p", "udp", "--dport", port, "-j", "DNAT", "--to-destination", f"{life.ip}:80")),
        )

    def of_kind(self, kind):
        """The things of one kind that exist now: "filter", "nat", "nft", "lease" or "interface"."""
        return [thing[1] if len(thing) == 2 else thing for thing in self.things if thing[0] == kind]

    def lost(self, life):
        """The things that the life had after its ADD, and that no longer exist."""
        return self.has[life] - self.things.keys()

    def remove(self, doomed):
        """Delete every thing for which `doomed` returns true."""
        self.things = {thing: None for thing in self.things if not doomed(thing)}

    def listing(self):
        """The rules that exist now, as a listing of the firewall would give them."""
        listing = HostListing()
        for name in ("filter", "nat"):
            listing.tables[TOOL, name] = Table(
                name, "".join(f"{rule.line()}\n" for rule in self.of_kind(name)).encode()
            )
        for thing in self.of_kind("nft"):
            _, (family, table, chain), comment, ip = thing
            match = {"match": {"op": "==", "left": {"payload": {"field": "saddr"}}, "right": ip}}
            expression = match if chain == masquerade.NATIVE[2] else {"dnat": {"addr": ip}}
            rule = {"family": family, "table": table, "chain": chain, "handle": thing, "comment": comment}
            listing.native.setdefault(thing[1], []).append({**rule, "expr": [expression]})
        return listing

    def recorded(self, cause, *lives):
        """The targets that tear down these lives by their records, or all that have one if none is named."""
        records = (self.records[life.attachment] for life in lives) if lives else self.records.values()
        return [Target(record.attachment, cause, Source.RECORD, record) for record in records]

    def from_stdin(self, life):
        """The target, in a list, of a DEL that has only its config and no record of the life."""
        return [
            Target(life.attachment, Cause.DEL, Source.STDIN, replace(self._record(life), inside={}, state="adding"))
        ]

    def unrecorded(self, take_leases=True):
        """The targets that `cleanup --unrecorded` would make of the rules and leases that have no record."""
        by_mark = with_leases(marked_rules(self.listing()), self.of_kind("lease"))
        ids = {(attachment.network, attachment.container_id) for attachment in self.records}
        chosen = [
            mark
            for mark in by_mark
            if (mark.network, mark.container_id) not in ids and (take_leases or by_mark[mark].chains)
        ]
        folders = {mark: (f"{DEFAULT_LEASE_ROOT}/{mark.network}",) if mark.network else () for mark in chosen}
        return [
            Target(Attachment(leak.mark.network, leak.mark.container_id, ""), Cause.UNLISTED, Source.MARKS, leak=leak)
            for leak in as_leaks(by_mark, folders, take_leases=take_leases)
        ]

    def facts(self, target):
        """What observing the node would tell the plan about one target."""
        attachment = target.attachment
        record = target.record
        lives = [life for life in self.lives if life.id == attachment.container_id and life.state != DEAD]
        if target.source == Source.RECORD:
            lives = [life for life in lives if life.netns == record.origin.netns]
        there = [life for life in lives if ("interface", life) in self.things]
        seen = record and lives and (lives[0].state == ALIVE or target.cause == Cause.DEL)
        indexes = frozenset(life.index for life in there) if seen else None
        others = (
            sibling
            for key, sibling in self.records.items()
            if key.container_id == attachment.container_id and key != attachment
        )
        return Facts(
            target,
            judge(record, Evidence(indexes=indexes, thorough=not lives)) if record else State.UNKNOWN,
            inside={life.ifname: (life.index, f"mac{life.index}") for life in there} if seen else None,
            addresses_inside=tuple((life.ip, life.index) for life in there) if seen else (),
            siblings=tuple(chain for sibling in others for chain in sibling.chains),
            leases=tuple(
                lease for lease in self.of_kind("lease") if lease.container_id == attachment.container_id and record
            ),
        )

    def node(self, census):
        """What observing the node would tell the plan about all targets. With `census`, who has each address too."""
        holders = {
            ip: Holders(
                ip,
                tuple(record for record in self.records.values() if ip in record.ips),
                tuple(lease for lease in self.of_kind("lease") if lease.ip == ip),
                frozenset(
                    (holder.netns, holder.index)
                    for holder in self.of_kind("interface")
                    if census and (holder.ip, holder.state) == (ip, ALIVE)
                ),
            )
            for ip in {life.ip for life in self.lives}
        }
        return Node(
            self.listing(), holders, tuple(kinds().values()), "now", frozenset(life.folder for life in self.lives)
        )

    def plan(self, targets, histories=None):
        """Run the real plan on these targets, given the attempts so far, and return it without executing it."""
        census = any(target.cause not in RUNTIMES_OWN for target in targets)
        return plan([self.facts(target) for target in targets], self.node(census), histories or {})

    def tear_down(self, targets, fail=lambda action: None):
        """Plan and perform until every target is done, as `execute` does, and return each one's last plan.

        `fail` is given each action, and returns the error that it is to fail with, or None.
        """
        histories, target_plans = {target: {} for target in targets}, {}
        for _ in range(20):
            pending = [target for target in targets if target not in target_plans]
            planned = self.plan(pending, histories)
            disturbed = set()
            for step in planned.steps:
                error = None
                if disturbed.isdisjoint(step.targets):
                    self.done.append(step.action)
                    if not (error := fail(step.action)):
                        self.perform(step.targets[0], step.action)
                    for target in step.targets:
                        histories[target].setdefault(step.name, []).append(Attempt(step.action, error))
                if error or not disturbed.isdisjoint(step.targets):
                    disturbed.update(step.targets)
            for target_plan in planned.target_plans:
                if target_plan.target not in disturbed and not target_plan.unfinished:
                    target_plans[target_plan.target] = target_plan
            if len(target_plans) == len(targets):
                return [target_plans[target] for target in targets]
        raise AssertionError("planning again never came to an end")

    def perform(self, target, action):
        """Change the model as the action would change a real node."""
        if isinstance(action, do.Restore):
            for change in action.changes:
                self.remove(partial(_is_deleted_by, change))
        elif isinstance(action, do.Commit):
            self.remove(lambda thing: thing in [command["delete"]["rule"]["handle"] for command in action.commands])
        elif isinstance(action, do.DeleteLinks):
            self.remove(lambda thing: thing[0] == "interface" and thing[1].index in action.indexes)
        elif isinstance(action, do.RemoveLeases):
            self.remove(lambda thing: thing[1] in action.leases)
        elif isinstance(action, do.Forget):
            del self.records[target.attachment]
        elif isinstance(action, do.Call):
            self._call(target.attachment.container_id, action)

    def _call(self, container_id, call):
        """Change the model as a stock plugin's DEL would: it takes whatever has its names."""
        chain, delegate = call.chain, call.delegate
        owner, key = owner_of(container_id, chain), (chain.network, container_id, chain.ifname)
        if delegate.ipam_type == "host-local":
            self.remove(
                lambda thing: thing[0] == "lease" and (thing[1].network, thing[1].container_id, thing[1].ifname) == key
            )
        if delegate.type == "bridge" and call.netns and not call.ipam:
            self.remove(lambda thing: thing[0] == "interface" and (thing[1].id, thing[1].ifname) == key[1:])
            if delegate.masquerades and call.interface:
                self.remove(
                    lambda thing: thing[0] == "nat" and owner.masquerade_chain in (thing[1].chain, thing[1].target)
                )
        elif delegate.type == "firewall":
            self.remove(lambda thing: thing[0] == "filter" and thing[1].source_ip in chain.ips)
        elif delegate.port_mappings:
            self.remove(lambda thing: thing[0] == "nat" and owner.dnat_chain in (thing[1].chain, thing[1].target))
            self.remove(lambda thing: thing[0] == "nft" and thing[2] == container_id)
