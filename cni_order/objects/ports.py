"""portmap's rules: jumps and a chain in iptables, or native rules that name the container but no network.

`ports_wanted` spells them, and `ports_listed` reads them back.
"""

from __future__ import annotations

from collections.abc import Iterator

from ..config.chains import Chain, Delegate
from ..config.portmappings import is_plain_mapping
from ..firewall import native
from ..firewall.listing import ChainPlace, Listing
from ..firewall.ruleset import Rule
from ..firewall.transaction import TableEdit
from ..known import plugins as known
from ..spec.addresses import Cidr
from ..spec.document import get, objects, without
from ..spec.value import replace
from .kind import PORTS, Kind, Places
from .owner import Mark, Owner, iptables_mark, is_marked
from .ports_listed import ENTRY, NATIVE, native_comment, native_mark, native_target, port_of, ports_of_jump
from .ports_wanted import PortMapping, wanted_mappings
from .sweep import Sweep
from .wanted import Wanted

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .questions import HostQuestions


class Ports(Kind):
    name = PORTS
    names_address = True
    leads_to_address = True
    translates_flows = True
    mark_may_lack_network = True

    def wanted(self, owner: Owner, state: HostQuestions) -> Iterator[Wanted]:
        """The interface's port mappings. Of a portmap whose config is unknown, only those that are seen to be lost."""
        yield from wanted_mappings(owner, state)
        if owner.unseen_plugins and not owner.chain.port_mappings:
            yield from _lost_by_unseen_portmap(owner, state)

    def reason_to_run_plugin(self, delegate: Delegate, *, may_have_firewalld: bool) -> str:
        """Why ADD can't write the mappings itself: one has something that we don't know. Otherwise empty."""
        for number, entry in enumerate(get(delegate.config, "runtimeConfig", "portMappings")):
            if not is_plain_mapping(entry):
                return f"portMappings[{number}] has a key or a value that cni-order doesn't know"
        return ""

    def variant(self, delegate: Delegate) -> object:
        """The sorts of `hostIP` that the mappings have, since releases of portmap differ in what they make of one.

        Each sort is a family, or 0 for no `hostIP`, and whether it is one particular address.
        """
        sorts = set()
        for entry in delegate.port_mappings:
            if text := get(entry, "hostIP"):
                host_ip = Cidr.host(text)
                sorts.add((host_ip.version, any(host_ip.packed)))
            else:
                sorts.add((0, False))
        return sorted(sorts)

    def may_have(self, chain: Chain) -> bool:
        """Whether the chain has portmap, or a plugin that we don't know."""
        return chain.has(known.MAPS_PORTS) or chain.has_third_party

    def places(self, owner: Owner | None) -> Places:
        """The chains that hold an owner's port mappings. With no owner, those that lead to everyone's."""
        chain = owner.dnat_chain if owner else ENTRY
        return Places([ChainPlace("nat", chain, ENTRY)], NATIVE)

    def marks(self, listing: Listing) -> Iterator[tuple[Mark, str, str]]:
        """For every listed port mapping: whom it names, its chain or native table, and the address that it leads to."""
        for table in listing.tables_named("nat"):
            for comment, chain in dict.fromkeys((jump.comment, jump.target) for jump in table.rules(ENTRY)):
                if mark := iptables_mark(comment, chain):
                    for ip in {"", *(rule.dnat_ip for rule in table.rules(chain))}:  # The chain may be empty.
                        yield mark, chain, ip
        for native_chain in NATIVE:
            for rule in listing.native.get(native_chain, ()):
                mark, ip = native_mark(rule), native_target(rule)
                if mark and ip:
                    yield mark, rule["table"], ip

    def addresses(self, owner: Owner, listing: Listing) -> set[str]:
        """The addresses that an owner's iptables chain maps ports to.

        Native rules don't count: they may be those of the container's other network.
        """
        return {rule.dnat_ip for table in listing.tables_named("nat") for rule in table.rules(owner.dnat_chain)}

    def without_request(self, delegate: Delegate) -> Delegate:
        """The delegate without `portMappings` in its config."""
        if not delegate.port_mappings:
            return delegate
        runtime_config = without(get(delegate.config, "runtimeConfig"), ["portMappings"])
        return replace(delegate, config={**delegate.config, "runtimeConfig": runtime_config})

    def sweep(self, owner: Owner, sweep: Sweep) -> None:
        """Have an owner's port mappings deleted from every back end."""
        for edit in sweep.edits_with_chain(owner, "nat", owner.dnat_chain, ENTRY):
            _sweep_table(owner, sweep, edit)
        _sweep_native(owner, sweep)


def _sweep_table(owner: Owner, sweep: Sweep, edit: TableEdit) -> None:
    """Have an owner's jumps and mappings deleted from one nat table, and its chain unless another shares that."""
    chain, swept = owner.dnat_chain, sweep.about(owner)
    doomed_rules = edit.rules(chain)
    marked_jumps = [jump for jump in edit.jumps_to(chain) if jump.chain == ENTRY and is_marked(jump.comment)]
    doomed_jumps = [jump for jump in marked_jumps if owner.wrote(jump.comment)]
    foreign_jumps = [jump for jump in marked_jumps if not owner.wrote(jump.comment)]
    if owner.shared or foreign_jumps or (marked_jumps and owner.goes_by_address):
        foreign = _foreign_translations(owner, doomed_rules, foreign_jumps)
        foreign_ports = set(map(port_of, foreign))
        doomed_rules = [
            rule
            for rule in doomed_rules
            if rule.words and rule not in foreign and (rule.target == "DNAT" or port_of(rule) not in foreign_ports)
        ]
        if owner.goes_by_address:
            doomed_jumps = [jump for jump in doomed_jumps if foreign_ports.isdisjoint(ports_of_jump(jump))]
        if foreign or foreign_jumps:
            swept.shared.add(PORTS)
    swept.udp_targets |= {rule.dnat_ip for rule in doomed_rules if rule.target == "DNAT" and rule.value("-p") == "udp"}
    if doomed_rules:
        swept.removed.add(PORTS)
    edit.delete(doomed_jumps + doomed_rules)
    if PORTS not in swept.shared:
        sweep.drop_if_unused(owner, edit, chain, edit.jumps_to(chain))


def _foreign_translations(owner: Owner, rules: list[Rule], foreign_jumps: list[Rule]) -> set[Rule]:
    """Those DNAT rules of a shared chain that aren't the owner's. They carry no mark, so their addresses must tell.

    Where another container with this chain has the owner's address now, its jumps say which ports are its own.
    """
    translations = [rule for rule in rules if rule.target == "DNAT"]
    by_address = {rule for rule in translations if rule.dnat_ip not in owner.ips}
    unexplained_ports = {port for jump in foreign_jumps for port in ports_of_jump(jump)} - set(map(port_of, by_address))
    return by_address | {rule for rule in translations if port_of(rule) in unexplained_ports}


def _sweep_native(owner: Owner, sweep: Sweep) -> None:
    """Have the container's nftables rules deleted, for each address that it has on this network alone."""
    swept, comment = sweep.about(owner), native_comment(owner.container_id)
    rules = [rule for chain in NATIVE for rule in sweep.listing.with_comment(chain, comment)]
    doomed = [rule for rule in rules if native_target(rule) in owner.ips - owner.elsewhere]
    sweep.delete_native(owner, PORTS, doomed)
    swept.udp_targets |= {native_target(rule) for rule in doomed if "udp" in native.operands(rule.get("expr"))}
    if len(doomed) < len(rules):  # portmap's DEL takes the container's mappings on every network.
        swept.shared.add(PORTS)


def _lost_by_unseen_portmap(owner: Owner, state: HostQuestions) -> Iterator[Wanted]:
    """The mappings that a portmap before us has evidently lost. Its config is unknown, so they have no parts."""
    offered = objects(state.record_of(owner).config, "runtimeConfig", "portMappings")
    for target in owner.chain.first_addresses:
        for mapping in map(PortMapping.read, offered):
            if not mapping.serves(target):
                continue
            wanted = mapping.wanted(target, ())
            if all(translation.target != target.ip for translation in state.translations_of(wanted)):
                yield wanted
        nat = state.default_nat(target.version)
        if not offered and owner.dnat_chain in nat and not nat.jumps_to(owner.dnat_chain):
            yield Wanted(f"the port mappings to {target.ip}")
