"""What bridge and ptp set up on the host around a container's veth, worked out from their config and result. Pure."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress

from ..config.chains import Chain, Delegate, lease_ranges
from ..known import plugins as known
from ..spec.addresses import Cidr
from ..spec.document import get, objects
from ..spec.value import value


@value
class PortSettings:
    """The settings of a bridge's port."""

    hairpin: bool = False
    isolated: bool = False
    native_vlan: int = 0  # The VLAN of its untagged frames. Zero leaves them in the bridge's default one.
    tagged_vlans: tuple[int, ...] = ()
    leaves_default_vlan: bool = False

    @property
    def vlans(self) -> set[int]:
        """The VLANs that the port has to be in."""
        return {self.native_vlan, *self.tagged_vlans} - {0}


@value
class VethPath:
    """The way from a container's veth into the host."""

    veth: str  # The name of its host end.
    bridge: str | None  # None for ptp.
    port: PortSettings
    device: str  # The interface that has the gateways: the bridge, its interface for a VLAN, or ptp's veth.
    # For each of the container's addresses whose gateway is the host: that gateway, with its prefix on `device`.
    gateways: dict[Cidr, Cidr]
    serves_loopback: bool  # Whether portmap has turned on `route_localnet`, for host ports at 127.0.0.1.

    def destination_for(self, address: Cidr) -> Cidr:
        """The destination of the route by which the host reaches one of the container's addresses."""
        return address.network if self.bridge else address.alone


def path_of(chain: Chain, supports: Callable[[Delegate, str], bool]) -> VethPath | None:
    """The path that a chain's bridge or ptp made. None if it has neither among its delegates.

    `supports` says whether the installed plugin has a feature, since an older one ignores newer keys.
    """
    makers = [delegate for delegate in chain.delegates if delegate.has(known.MAKES_VETH)]
    if len(makers) != 1 or len(chain.veths) != 1 or not chain.result:
        return None
    (maker,), (veth,) = makers, chain.veths
    port = _port_settings(maker, supports) if maker.bridge else PortSettings()
    gateways = {}
    for address in chain.result.addresses:
        if chain.host_is_gateway and address.gateway and address.interface == (chain.ifname, True):
            prefix = address.cidr.prefix if maker.bridge else address.gateway.alone.prefix
            gateways[address.cidr] = Cidr(address.gateway.packed, prefix)
    device = f"{maker.bridge}.{port.native_vlan}" if port.native_vlan else maker.bridge or veth
    portmaps = (delegate for delegate in chain.delegates if delegate.rules == known.MAPS_PORTS)
    serves_loopback = any(address.version == 4 for address in gateways) and any(
        get(portmap.config, "snat") is not False for portmap in portmaps
    )
    return VethPath(veth, maker.bridge, port, device, gateways, serves_loopback)


def gateways_needed(chain: Chain, path: VethPath) -> Iterator[Cidr]:
    """The gateways, with their prefixes, that a chain's ADD would give a path's bridge, as host-local's ranges say.

    There are none with `forceAddress`, since no other address can then be in their way.
    """
    for delegate in chain.delegates:
        vlan = get(delegate.config, "vlan") or 0
        is_same_device = (delegate.bridge, vlan) == (path.bridge, path.port.native_vlan)
        if not is_same_device or not delegate.is_bridge_gateway or get(delegate.config, "forceAddress"):
            continue
        for item in lease_ranges(delegate):
            with suppress(ValueError):
                subnet = Cidr.parse(get(item, "subnet")).network
                first = subnet.packed[:-1] + bytes([subnet.packed[-1] | 1])
                gateway = get(item, "gateway")
                yield Cidr(Cidr.host(gateway).packed if gateway else first, subnet.prefix)


def _port_settings(bridge: Delegate, supports: Callable[[Delegate, str], bool]) -> PortSettings:
    """The settings that the bridge plugin gives its port with this config."""
    config = bridge.config
    vlan = get(config, "vlan")
    native = vlan if isinstance(vlan, int) else 0
    tagged = _trunk(bridge) if get(config, "vlanTrunk") and supports(bridge, known.VLAN_TRUNK) else ()
    # Releases differ in that key's default. A port with a VLAN of its own needs no other, and a trunk may.
    preserves = get(config, "preserveDefaultVlan")
    return PortSettings(
        hairpin=get(config, "hairpinMode") is True,
        isolated=get(config, "portIsolation") is True and supports(bridge, known.PORT_ISOLATION),
        native_vlan=native,
        tagged_vlans=tagged,
        leaves_default_vlan=preserves is not True if native else bool(tagged) and preserves is False,
    )


def _trunk(bridge: Delegate) -> tuple[int, ...]:
    """The numbers of the VLANs in a bridge config's `vlanTrunk`, in order."""
    numbers: set[int] = set()
    for item in objects(bridge.config, "vlanTrunk"):
        single, first, last = (get(item, key) for key in ("id", "minID", "maxID"))
        if isinstance(single, int):
            numbers.add(single)
        if isinstance(first, int) and isinstance(last, int):
            numbers.update(range(max(first, 1), min(last, known.LAST_VLAN) + 1))
    return tuple(sorted(numbers))
