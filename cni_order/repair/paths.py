"""Comparing the host's side of each bridge's and ptp's veth with what the plugin made, and putting that back.

That is the veth's place on its bridge, the gateway addresses, and the routes to the container. What somebody has set
down, deleted or moved to another bridge is left as it is, and is for `doctor` and `repair` to report.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache, cached_property, partial

from ..config.chains import Chain, Delegate
from ..context import Context
from ..host import bridges, installed, loopback
from ..host.netns import is_sysctl_on
from ..host.process import find_program
from ..host.rtmessages import IFLA_ADDRESS, IFLA_MASTER, Link
from ..host.rtnetlink import Rtnetlink
from ..live.localnet import open_for_host_ports
from ..live.outcome import Obstacle, Outcome, noting_failure
from ..objects.wanted import Wanted
from ..records.cache import chains_with_earlier_plugins
from ..records.identity import Live
from ..records.model import Record
from ..spec.addresses import MAIN_TABLE, Cidr, KernelRoute, packed_mac
from ..spec.value import value
from .comparison import Comparison
from .veths import PortSettings, VethPath, gateways_needed, path_of

GATEWAYS = "gateways"  # The `kind` of a wanted gateway address.


@value
class _Gap:
    """Something that a path lacks, with the means to put it back, or else with an obstacle."""

    what: str
    remedy: Callable[[], object] | None = None
    obstacle: Obstacle | None = None
    detail: str = ""
    kind: str = ""


def recorded_path(context: Context, record: Record, chain: Chain, *, as_at_add: bool = False) -> VethPath | None:
    """The path that a chain's bridge or ptp made, going by the plugins that are installed. None if it has neither.

    With `as_at_add`, it leaves out the newer settings of a plugin that was installed since, as the old one may have.
    """

    def supports(delegate: Delegate, feature: str) -> bool:
        """Whether the delegate's installed plugin has a feature."""
        program = find_program(delegate.type, record.cni_path + context.path)
        if as_at_add and program and os.stat(program).st_ctime > record.created:
            return False
        return installed.supports(program, feature)

    return path_of(chain, supports)


class PathComparison(Comparison):
    """What containers share, such as a bridge's address, is compared once, and counts as the newest container's."""

    def __init__(self, context: Context, live: Live, configured: Callable[[], Sequence[Chain]]) -> None:
        """Open a netlink socket on the host, and read nothing yet. `configured` gives the chains of the next ADDs."""
        super().__init__(context, live)
        self._configured = cache(configured)
        self._netlink = Rtnetlink(context.host)
        self._link = cache(self._netlink.link)
        self._addresses_of = cache(self._netlink.addresses_of)
        self._lacks_local_route = cache(self._netlink.lacks_local_route)
        self._is_running = cache(self._look_for_plugin)
        self._main_routes = cache(partial(self._netlink.routes, table=MAIN_TABLE))
        self._coming: dict[int, list[Cidr]] = {}  # The gateways that each interface is to get back, by its index.
        self._remedies: dict[Outcome, Callable[[], object]] = {}

    def differences(self) -> Iterator[Outcome]:
        """An outcome for each thing that a path lacks, in the order in which they have to be put back."""
        named: set[str] = set()
        for record in sorted((record for record, _ in self.live), key=lambda record: record.created, reverse=True):
            outcomes: list[Outcome] = []
            with noting_failure(outcomes, Wanted("its path on the host", record=record)):
                for gap in (gap for chain in chains_with_earlier_plugins(record) for gap in self._gaps(record, chain)):
                    wanted = Wanted(gap.what, record=record, kind=gap.kind)
                    outcome = Outcome(wanted, obstacle=gap.obstacle, detail=gap.detail)
                    if not gap.remedy:
                        outcomes.append(outcome)
                    elif gap.what not in named:
                        named.add(gap.what)
                        self._remedies[outcome] = gap.remedy
                        outcomes.append(outcome)
            yield from outcomes

    def write(self, outcomes: list[Outcome]) -> list[Outcome]:
        """Put back what the paths lack, and return the outcomes again, each with an obstacle if the kernel refused."""
        refusals, chosen = {}, set(outcomes)
        for outcome, remedy in self._remedies.items():
            try:
                if outcome in chosen:
                    remedy()
            except OSError as error:
                refusals[outcome] = outcome.stopped_by(Obstacle.FAILED, f"the kernel refuses: {error.strerror}")
        return [refusals.get(outcome, outcome) for outcome in outcomes]

    def _gaps(self, record: Record, chain: Chain) -> Iterator[_Gap]:
        """All that the path of one chain lacks. Nothing, if it has no veth on this host."""
        links = (self._netlink.link(name) for name in chain.veths if name in record.outside)
        veth = next((link for link in links if link and link.index == record.outside[link.name][0]), None)
        if not veth:
            return
        path = recorded_path(self.context, record, chain, as_at_add=bool(veth.master))
        if not path:
            yield from self._gaps_without_config(chain, veth)
            return
        bridge = self._link(path.bridge) if path.bridge else None
        if path.bridge and not (bridge and bridge.kind == "bridge"):
            return
        if veth.master and veth.master != (bridge and bridge.index):
            return
        device = self._link(path.device) if path.gateways else None
        is_off_bridge = bool(bridge) and not veth.master
        if device and is_off_bridge and self._may_be_getting_gateways(chain, path, device):
            what = f"the place of {veth.name} on the bridge {path.bridge}"
            yield _Gap(what, obstacle=Obstacle.FAILED, detail="another container's ADD may be setting that bridge up")
            return
        if device and (reason := self._renumbering(path, device, is_off_bridge=is_off_bridge)):
            yield _Gap(reason, obstacle=Obstacle.RESTART)
            return
        if device and (reason := self._renumbering_in_config(chain, path, device)):
            yield _Gap(reason, obstacle=Obstacle.RESTART)
            return
        if bridge:
            yield from self._port_gaps(veth, bridge, path.port)
        if bridge and device and device.kind == "veth" and (peer := self._peer_of(device)):
            # The plugin makes the gateway of a VLAN from a veth pair too, whose other end is on the bridge.
            settings = PortSettings(
                native_vlan=path.port.native_vlan, leaves_default_vlan=path.port.leaves_default_vlan
            )
            yield from self._port_gaps(peer, bridge, settings)
        if device and device.up:
            yield from self._gateway_gaps(path, device)
            yield from self._loopback_gaps(path, device)

    def _gaps_without_config(self, chain: Chain, veth: Link) -> Iterator[_Gap]:
        """A gap if the veth is off a bridge that its result lists, though no config says how it was plugged in."""
        assert chain.result
        listed = map(self._link, chain.result.names_on_host)
        bridge = next((link for link in listed if link and link.kind == "bridge"), None)
        if bridge and not veth.master:
            what = f"{veth.name} is off the bridge {bridge.name}, and nothing records the settings of its port"
            yield _Gap(what, obstacle=Obstacle.RESTART)

    def _peer_of(self, veth: Link) -> Link | None:
        """The other end of a veth pair, if that is on the host too."""
        name = None if veth.leads_to else self.context.host.name(veth.peer)
        return self._link(name) if name else None

    def _missing_gateways(self, path: VethPath, device: Link) -> list[Cidr]:
        """Those of a path's gateways that its interface on the host doesn't have."""
        present = {address.alone for address in self._addresses_of(device.index)}
        return [gateway for gateway in path.gateways.values() if gateway.alone not in present]

    def _may_be_getting_gateways(self, chain: Chain, path: VethPath, device: Link) -> bool:
        """Whether a bridge lacks a gateway while the bridge plugin is running, for any container.

        That plugin makes a bridge first, and gives it its addresses last. If those are of a new subnet, an old gateway
        that is put back in between makes this ADD fail, and every later one.
        """
        if not self._missing_gateways(path, device):
            return False
        return self._is_running(*(delegate.type for delegate in chain.delegates if delegate.bridge))

    def _look_for_plugin(self, name: str) -> bool:
        """Whether a plugin is running on this host. Addresses are read anew afterwards, as one may just have ended."""
        from ..host.census import containers_in_calls  # A CHECK that finds nothing amiss does without.

        is_running = bool(containers_in_calls(self.context.host, [name]))
        self._addresses_of.cache_clear()
        return is_running

    def _renumbering(self, path: VethPath, device: Link, *, is_off_bridge: bool) -> str | None:
        """Why the gateways that a bridge lacks seem to have been taken from it on purpose. None if they don't.

        A bridge can serve several IPv6 subnets. So another of those counts only if nothing shows that this is still
        the container's bridge: the veth is off it, and it has none of the container's gateways.
        """
        if not path.bridge:
            return None
        present = self._addresses_of(device.index)
        coming = self._coming.get(device.index, [])
        gateways = {gateway.alone for gateway in path.gateways.values()}
        missing = self._missing_gateways(path, device)
        may_be_anothers = is_off_bridge and len(missing) == len(path.gateways)
        for gateway in missing:
            if gateway.alone in (address.alone for address in coming):
                continue
            for address in (*present, *coming):
                if address.version != gateway.version or address.alone in gateways or address.is_link_local:
                    continue
                if not _can_share_bridge(address, gateway) or (may_be_anothers and address in present):
                    return f"{device.name} now has the address {address} in place of its gateway, {gateway.ip}"
            for index, address in self._host_addresses:
                if address == gateway.alone:
                    return f"its gateway, {gateway.ip}, has moved from {device.name} to {self.context.host.name(index)}"
        return None

    def _renumbering_in_config(self, chain: Chain, path: VethPath, device: Link) -> str | None:
        """Why a gateway that a bridge lacks would fail the network's next ADD if it came back. None if it wouldn't."""
        missing = self._missing_gateways(path, device)
        if not path.bridge or not missing:
            return None
        successors = (successor for successor in self._configured() if successor.network == chain.network)
        needed = [address for successor in successors for address in gateways_needed(successor, path)]
        for gateway in (gateway for gateway in missing if gateway not in needed):
            for address in needed:
                if address.version == gateway.version and not _can_share_bridge(address, gateway):
                    return f"{device.name} has lost its gateway, {gateway.ip}, and its conflist now gives it {address}"
        return None

    @cached_property
    def _host_addresses(self) -> list[tuple[int, Cidr]]:
        """Every address of the host, after its interface's index."""
        return self._netlink.addresses()

    @cached_property
    def _vlans_by_port(self) -> dict[int, set[int]]:
        """The VLANs of every bridge's ports, by the port's index."""
        return bridges.vlans_by_port(self._netlink)

    def _port_gaps(self, veth: Link, bridge: Link, settings: PortSettings) -> Iterator[_Gap]:
        """A gap if a veth is on no bridge, or is on its bridge and lacks one of its settings."""
        plug_in = partial(self._plug_in, veth, bridge, settings)
        if not veth.master:
            what = f"the place of {veth.name} on the bridge {bridge.name}"
            if settings.vlans and not bridges.filters_vlans(bridge):  # It would join every VLAN's ports.
                yield _Gap(what, obstacle=Obstacle.FAILED, detail=f"{bridge.name} has vlan_filtering off")
            else:
                yield _Gap(what, plug_in)
        elif veth.master == bridge.index:
            has_switches = all(bridges.is_switched_on(veth, switch) for switch in _switches(settings))
            has_vlans = not settings.vlans or settings.vlans <= self._vlans_by_port.get(veth.index, set())
            if not has_switches or not has_vlans:
                yield _Gap(f"the settings of {veth.name} as a port of {bridge.name}", plug_in)

    def _plug_in(self, veth: Link, bridge: Link, settings: PortSettings) -> None:
        """Make a veth a port of a bridge, with these settings."""
        self._netlink.set_link(veth.index, IFLA_MASTER, bridge.index)
        if settings.leaves_default_vlan:
            bridges.leave_all_vlans(self._netlink, veth)
        for switch in _switches(settings):
            bridges.switch_on(self._netlink, veth, switch)
        if settings.vlans:
            bridges.join_vlans(self._netlink, veth, settings.native_vlan, settings.tagged_vlans)

    def _gateway_gaps(self, path: VethPath, device: Link) -> Iterator[_Gap]:
        """A gap for each gateway address that the host lacks, and for each of its routes to the container.

        The routes of a VRF's interface are in that one's table, and are left alone.
        """
        missing = self._missing_gateways(path, device)
        for address, gateway in path.gateways.items():
            if gateway in missing:
                what = f"its gateway address {gateway.ip} on {device.name}"
                if gateway.version == 6 and is_sysctl_on(device.name, "disable_ipv6", "ipv6"):
                    cause = f"net.ipv6.conf.{device.name}.disable_ipv6 is on"
                    yield _Gap(what, obstacle=Obstacle.FAILED, detail=cause)
                    continue
                self._coming.setdefault(device.index, []).append(gateway)
                yield _Gap(what, partial(self._add_gateway, device, gateway), kind=GATEWAYS)
                if path.bridge:  # The address brings its route.
                    continue
            elif not device.master and self._lacks_local_route(device.index, gateway):
                add_local = partial(self._netlink.add_local_route, device.index, gateway)
                yield _Gap(f"the local route of its gateway {gateway.ip} on {device.name}", add_local)
            destination = path.destination_for(address)
            if not device.master and self._lacks_route(device, address, destination):
                source = gateway.alone if path.bridge and gateway.version == 4 else None
                add = partial(self._netlink.add_route, device.index, KernelRoute(destination, source))
                yield _Gap(f"the host's route to {destination} by {device.name}", add)

    def _lacks_route(self, device: Link, address: Cidr, destination: Cidr) -> bool:
        """Whether the host's route to a container's address is gone, and no route to that destination has its place."""
        index, _ = self._netlink.route_to(address) or (0, False)
        if index == device.index:
            return False
        by_link = self._main_routes(address.version)
        if address.is_within(route.destination for route in by_link.get(device.index, ())):
            return False
        return not any(route.destination == destination for routes in by_link.values() for route in routes)

    def _add_gateway(self, device: Link, gateway: Cidr) -> None:
        """Give an interface a gateway address, and tell the containers, which may know it by an old MAC."""
        from ..host import lan  # A CHECK that finds nothing amiss does without.

        host = self.context.host
        with suppress(FileExistsError):  # Another container's ADD has just put it back.
            self._netlink.add_address(device.index, gateway, with_route=True)
        if device.kind == "bridge" and (mac := host.mac(device.name)):
            # As the plugin does. Unless a bridge's MAC has been set, it changes as ports come and go.
            self._netlink.set_link(device.index, IFLA_ADDRESS, packed_mac(mac))
        with suppress(OSError):
            lan.announce(host, device.name, [gateway])

    def _loopback_gaps(self, path: VethPath, device: Link) -> Iterator[_Gap]:
        """A gap if host ports no longer work at 127.0.0.1, unless `route_localnet` would expose the host's loopback."""
        if not path.serves_loopback or device.master:  # The host's 127.0.0.1 doesn't lead into a VRF.
            return
        if any(is_sysctl_on(name, "route_localnet") for name in (device.name, "all")):
            return
        with suppress(OSError):  # This kernel has no XFRM.
            if loopback.is_shut(self.context.host):
                what = f"route_localnet on {device.name}, for host ports at 127.0.0.1"
                yield _Gap(what, partial(open_for_host_ports, self.context, device))


def _can_share_bridge(first: Cidr, second: Cidr) -> bool:
    """Whether the bridge plugin would let one bridge have both addresses: only IPv6 ones of separate subnets."""
    return first.version == 6 and not first.is_within([second]) and not second.is_within([first])


def _switches(settings: PortSettings) -> list[int]:
    """The switches that a port with these settings has turned on."""
    wanted = {bridges.ISOLATED: settings.isolated, bridges.HAIRPIN: settings.hairpin}
    return [switch for switch, is_on in wanted.items() if is_on]
