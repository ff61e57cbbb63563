"""The connections that must cross the host's firewalls for an attachment to be well, as packets to `walk`."""

from __future__ import annotations

from collections.abc import Iterator
from enum import Enum, auto

from ...config.chains import Chain
from ...config.portmappings import is_plain_mapping
from ...firewall.filtering.walk import ANY_PORT, FORWARD, OUTPUT, Packet, Span, addresses_of
from ...host.netns import Netns
from ...host.rtmessages import RT_TABLE_LOCAL, RT_TABLE_UNSPEC, Link
from ...host.rtnetlink import Rtnetlink
from ...hostlink.policy import Names, of_family
from ...live.localnet import leads_off_the_node
from ...objects.ports_wanted import PortMapping
from ...records.cache import chains_with_earlier_plugins
from ...records.model import Record
from ...spec.addresses import LOOPBACKS, MAIN_TABLE, Cidr
from ...spec.value import replace, value

# No other machine has an address in these.
_NOT_ROUTED = (*LOOPBACKS, *map(Cidr.parse, ("169.254.0.0/16", "224.0.0.0/4", "fe80::/10", "ff00::/8")))
_CLIENT_PORTS = Span(1024, 65535)


class Purpose(Enum):
    """What a connection is for."""

    HOST_PORT = auto()  # From another machine to a host port.
    WAY_OUT = auto()  # From the container through the host.
    FROM_HOST = auto()  # From the host to the container, as a health check is.


@value
class Journey:
    """A connection that should work. It does if one of `packets`, which differ in their uplink, and its reply pass."""

    record: Record
    chain: Chain
    address: Cidr  # The container's.
    purpose: Purpose
    packets: list[Packet]
    by_link: bool


def plain_mappings(record: Record, chain: Chain) -> list[PortMapping]:
    """The chain's port mappings that we can read with certainty.

    If plugins before us made its interface, they are those that the runtime offered us, as it offered them the same.
    """
    entries = chain.port_mappings
    if not entries and chain.inherited:
        entries = record.port_mappings
    return [PortMapping.read(entry) for entry in entries if is_plain_mapping(entry)]


def gateways_on_host(chain: Chain, host_addresses: set[Cidr]) -> list[Cidr]:
    """The gateways in a chain's result that are the host's own addresses.

    The config can't tell that of a plugin like flannel, which runs the bridge plugin itself.
    """
    addresses = chain.result.addresses if chain.result else ()
    gateways = (address.gateway for address in addresses if address.gateway)
    return [gateway for gateway in gateways if chain.host_is_gateway or gateway in host_addresses]


def _default_uplinks(netlink: Rtnetlink, links: dict[int, Link], version: int) -> Iterator[str]:
    """The names of the uplinks that have a default route. `links` are the host's interfaces, by index.

    A VPN has its default route in a table of its own, or as two halves that outrank the host's.
    """
    for index, routes in netlink.routes(version, RT_TABLE_UNSPEC).items():
        has_default = any(route.destination.prefix <= 1 for route in routes)
        if has_default and index in links and leads_off_the_node(netlink, links[index]):
            yield links[index].name


def _routed_uplinks(netlink: Rtnetlink, links: dict[int, Link], version: int) -> Iterator[str]:
    """The names of the uplinks by which any table leads to other machines. `links` are the host's, by index."""
    local_routes = netlink.routes(version, RT_TABLE_LOCAL)
    for index, routes in netlink.routes(version, RT_TABLE_UNSPEC).items():
        local = {route.destination for route in local_routes.get(index, ())}
        leads_away = any(route.destination not in local and not route.destination.is_link_local for route in routes)
        if leads_away and index in links and leads_off_the_node(netlink, links[index]):
            yield links[index].name


class Journeys:
    """Works out attachments' journeys from one look at the host's interfaces, addresses and routes."""

    def __init__(self, host: Netns) -> None:
        """Read the host's interfaces, addresses and routes."""
        self._host = host
        self._netlink = netlink = Rtnetlink(host)
        self._host_addresses = {address for _, address in netlink.addresses()}
        self._uplinks: dict[int, list[str]] = {4: [], 6: []}
        self._default_uplinks: dict[int, list[str]] = {4: [], 6: []}
        self._vpns: dict[int, list[str]] = {}  # The uplinks that the main table doesn't know, as Tailscale's.
        self._strangers: dict[int, Span] = {}  # The addresses that another machine may have.
        links = {link.index: link for link in netlink.links("")}
        for version in (4, 6):
            inner_networks = of_family(_NOT_ROUTED, version)
            for index, routes in netlink.routes(version, MAIN_TABLE).items():
                networks = [route.destination for route in routes if not route.destination.is_link_local]
                if index not in links or not networks:
                    continue
                if not leads_off_the_node(netlink, links[index]):
                    inner_networks += [network for network in networks if network.prefix]
                    continue
                self._uplinks[version].append(links[index].name)
            self._default_uplinks[version] = list(_default_uplinks(netlink, links, version))
            routed = _routed_uplinks(netlink, links, version)
            self._vpns[version] = [name for name in routed if name not in self._uplinks[version]]
            gaps = [addresses_of(network) for network in inner_networks]
            self._strangers[version] = addresses_of(Cidr.everything(version), gaps)

    def of(self, record: Record) -> Iterator[Journey]:
        """The journeys of a live attachment."""
        for chain in chains_with_earlier_plugins(record):
            by_link = bool(record.link) and chain.ifname == record.primary
            for address in chain.first_addresses:
                device = Names(record.attachment).host_end if by_link else self._device_towards(address)
                if not device:
                    continue
                for purpose, packets in self._packets(record, chain, address, device, by_link=by_link):
                    if packets:
                        yield Journey(record, chain, address, purpose, packets, by_link)

    def other_ways_in(self, journey: Journey) -> Iterator[Packet]:
        """The packets for which a journey's host port may be meant instead: a VPN's, and those of another protocol.

        Nomad maps every port for both TCP and UDP, though most jobs need only one of them.
        """
        packet = journey.packets[0]
        ports = packet.dialled_port.first, packet.destination_port.first
        mappings = plain_mappings(journey.record, journey.chain)
        twins = (mapping for mapping in mappings if (mapping.host_port, mapping.container_port) == ports)
        for protocol in sorted({mapping.protocol for mapping in twins}):
            for uplink in (*self._uplinks[packet.version], *self._vpns[packet.version]):
                yield replace(packet, protocol=protocol, way_in=uplink)

    def _packets(
        self, record: Record, chain: Chain, address: Cidr, device: str, *, by_link: bool
    ) -> Iterator[tuple[Purpose, list[Packet]]]:
        """The first packets of the connections of one address, which the host reaches by `device`."""
        version, container = address.version, addresses_of(address.alone)
        stranger = self._strangers[version]
        for mapping in plain_mappings(record, chain):
            if mapping.serves(address) and not (mapping.bound and mapping.bound.is_within(LOOPBACKS)):
                target_port, host_port = (Span(port, port) for port in (mapping.container_port, mapping.host_port))
                ends = stranger, container, _CLIENT_PORTS, target_port, host_port
                uplinks = self._uplinks[version]
                packets = [Packet(FORWARD, version, mapping.protocol, uplink, device, *ends) for uplink in uplinks]
                yield Purpose.HOST_PORT, packets
        gateways = of_family(gateways_on_host(chain, self._host_addresses), version)
        if gateways:
            source = addresses_of(gateways[0])
            packet = Packet(OUTPUT, version, "tcp", "", device, source, container, _CLIENT_PORTS, ANY_PORT)
            yield Purpose.FROM_HOST, [packet]
        destinations = []
        if by_link and record.link:
            destinations = of_family(record.link.routes, version)
        elif gateways and chain.result:
            by_host = (route for route in chain.result.routes if not route.gateway or route.gateway in gateways)
            destinations = of_family((route.destination for route in by_host), version)
        for destination in destinations:
            target = addresses_of(destination, stranger.gaps)
            packets = [
                Packet(FORWARD, version, "tcp", device, uplink, container, target, _CLIENT_PORTS, ANY_PORT)
                for uplink in self._uplinks_towards(destination)
            ]
            yield Purpose.WAY_OUT, packets

    def _device_towards(self, address: Cidr) -> str | None:
        """The name of the interface by which the host reaches an address, if it has a route there."""
        route = self._netlink.route_to(address)
        return self._host.name(route[0]) if route else None

    def _uplinks_towards(self, destination: Cidr) -> list[str]:
        """The uplinks by which the host may forward to a network. There are none if that is on the host itself."""
        uplinks = self._uplinks[destination.version]
        if not destination.prefix:
            return self._default_uplinks[destination.version] or uplinks
        device = self._device_towards(destination)
        return [uplink for uplink in uplinks if uplink == device]
