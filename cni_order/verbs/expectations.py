"""What CHECK tells the delegates to expect: their chain as the ADD and the later plugins left it.

A stock plugin's CHECK compares its config and its prevResult with the kernel, often as text. Each function here removes
one way in which the two differ for a healthy container, so that the plugin still makes all its other checks.
"""

from __future__ import annotations

from ..config.chains import Chain, Delegate
from ..host.netns import Netns
from ..known import plugins as known
from ..spec.addresses import Cidr
from ..spec.document import Json, get, without
from ..spec.parameters import split_args
from ..spec.results import Interface, InterfaceKey, Result
from ..spec.value import replace


def after_later_plugins(chain: Chain, merged: Result | None, final: Result | None) -> Chain:
    """The chain with its configs and its result changed to what later delegates and plugins have made of them.

    `merged` is the result that our ADD recorded, and `final` is that of the whole conflist.
    """
    delegates = tuple(
        _with_tuned_mtu(_with_recorded_backend(delegate), chain.delegates[index + 1 :])
        for index, delegate in enumerate(chain.delegates)
    )
    result = chain.result
    if result and merged and final:
        result = _with_final_macs(result, final)
        result = _with_final_addresses_and_routes(result, merged, final, (chain.ifname, True))
    return replace(chain, delegates=delegates, result=result)


def in_kernels_spelling(chain: Chain, host: Netns, cni_args: str) -> Chain:
    """The chain with its MACs and sysctls spelled as the kernel shows them, since the plugins compare them as text.

    The host's interfaces get the MACs that they have now. A bridge takes its lowest port's, and udev changes a veth's.
    """
    delegates = tuple(
        _respelled_tuning(delegate, cni_args) if delegate.has(known.TUNES) else delegate for delegate in chain.delegates
    )
    if not chain.result or not chain.has(known.MAKES_INTERFACE):
        return replace(chain, delegates=delegates)
    interfaces = tuple(_with_present_mac(interface, host) for interface in chain.result.interfaces)
    return replace(chain, delegates=delegates, result=replace(chain.result, interfaces=interfaces))


def with_key(delegate: Delegate, key: str, value: object) -> Delegate:
    """The delegate with a key of its config set, in place of that key in any spelling."""
    return replace(delegate, config={**without(delegate.config, [key]), key: value})


def with_cni_args(delegate: Delegate, settings: Json) -> Delegate:
    """The delegate with `settings` added to the `args.cni` of its config."""
    args = _as_object(get(delegate.config, "args"))
    cni_args = {**without(_as_object(get(args, "cni")), settings), **settings}
    return with_key(delegate, "args", {**without(args, ["cni"]), "cni": cni_args})


def _with_recorded_backend(delegate: Delegate) -> Delegate:
    """The delegate with `backend` set, if it is a portmap whose ADD used nftables. Otherwise that would choose anew."""
    if delegate.has(known.MAPS_PORTS) and delegate.backend == known.NFTABLES:
        return with_key(delegate, "backend", delegate.backend)
    return delegate


def _with_tuned_mtu(delegate: Delegate, later: tuple[Delegate, ...]) -> Delegate:
    """The delegate with the MTU that the last of the `later` tuning delegates set, if it checks an MTU of its own."""
    mtus = [get(tuning.config, "mtu") for tuning in later if tuning.has(known.TUNES) and get(tuning.config, "mtu")]
    if mtus and delegate.has(known.CHECKS_MTU) and get(delegate.config, "mtu"):
        return with_key(delegate, "mtu", mtus[-1])
    return delegate


def _with_final_macs(result: Result, final: Result) -> Result:
    """A chain's result with each of its MACs replaced by the one that the final result has for that interface."""
    macs = {interface.key: interface.mac for interface in final.interfaces if interface.mac}
    interfaces = []
    for interface in result.interfaces:
        if interface.mac and interface.key in macs:
            interfaces.append(replace(interface, fields={**interface.fields, "mac": macs[interface.key]}))
        else:
            interfaces.append(interface)
    return replace(result, interfaces=tuple(interfaces))


def _with_final_addresses_and_routes(result: Result, merged: Result, final: Result, key: InterfaceKey) -> Result:
    """A chain's result without the addresses and routes that the final result has lost, and with those it has gained.

    `key` is the chain's interface. What `merged` has from other chains, or from a router, doesn't count as gained.
    """
    not_of_chain = merged.ips - result.ips
    addresses = [
        address for address in final.addresses if address.interface == key and address.cidr.ip not in not_of_chain
    ]
    if not {address.cidr for address in addresses} & {address.cidr for address in result.addresses}:
        return result  # We left this chain's addresses and routes out ourselves.
    merged_keys = {interface.key for interface in merged.interfaces}
    new_interfaces = [interface for interface in final.interfaces if interface.key not in merged_keys]
    other_chains_routes = _route_keys(merged) - _route_keys(result)
    return replace(
        result,
        interfaces=(*result.interfaces, *new_interfaces),
        addresses=(*addresses, *(address for address in result.addresses if address.interface != key)),
        routes=tuple(route for route in final.routes if (route.destination, route.gateway) not in other_chains_routes),
    )


def _route_keys(result: Result) -> set[tuple[Cidr, Cidr | None]]:
    """The destination and gateway of each of a result's routes."""
    return {(route.destination, route.gateway) for route in result.routes}


def _with_present_mac(interface: Interface, host: Netns) -> Interface:
    """The interface with its MAC, if it has one, as the kernel spells it. One of the host's gets the MAC it has now."""
    if not interface.mac:
        return interface
    mac = _mac_as_kernel_shows(interface.mac) if interface.in_sandbox else (host.mac(interface.name) or interface.mac)
    return replace(interface, fields={**interface.fields, "mac": mac})


def _mac_as_kernel_shows(mac: str) -> str:
    """A MAC in lower case with colons. Go also reads one in capitals, and with dashes or dots."""
    digits = "".join(filter(str.isalnum, mac.lower()))
    return ":".join(digits[start : start + 2] for start in range(0, len(digits), 2))


def _respelled_tuning(delegate: Delegate, cni_args: str) -> Delegate:
    """A tuning delegate with its MAC and sysctls in the kernel's spelling.

    Its `args.cni` overrules all its other settings, so the new spellings go there.
    """
    config = delegate.config
    overrides = get(config, "args", "cni")
    respelled: Json = {}
    mac = (
        get(overrides, "mac")
        or get(config, "runtimeConfig", "mac")
        or split_args(cni_args).get("MAC")
        or get(config, "mac")
    )
    if isinstance(mac, str) and mac != _mac_as_kernel_shows(mac):
        respelled["mac"] = _mac_as_kernel_shows(mac)
    sysctls = {**_as_object(get(config, "sysctl")), **_as_object(get(overrides, "sysctl"))}
    tabbed = {name: _with_tabs(value) for name, value in sysctls.items()}
    if tabbed != sysctls:
        respelled["sysctl"] = tabbed
    return with_cni_args(delegate, respelled) if respelled else delegate


def _with_tabs(value: object) -> object:
    """A sysctl's value with tabs between its numbers, as the kernel shows it. Any other value is unchanged."""
    words = value.split() if isinstance(value, str) else []
    if words and all(word.removeprefix("-").isdigit() for word in words):
        return "\t".join(words)
    return value


def _as_object(value: object) -> Json:
    """The value if it is a JSON object, and otherwise an empty one."""
    return value if isinstance(value, dict) else {}
