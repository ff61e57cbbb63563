"""Keeping a stock plugin's CHECK from failing a healthy container, since a runtime destroys a network that fails.

Where we can, the plugin is told of things as the kernel would show them, so that it still makes all its other checks.
"""

from __future__ import annotations

from ..config.chains import Chain, Delegate
from ..host.netns import Netns
from ..host.rtnetlink import Rtnetlink
from ..known import plugins as known
from ..spec.document import Json, get, without
from ..spec.parameters import split_args
from ..spec.results import Interface
from ..spec.value import replace


def as_the_kernel_shows_it(chain: Chain, host: Netns, cni_args: str) -> Chain:
    """The chain with its MACs and sysctls in the kernel's spelling, as the plugins compare them as text.

    The host's interfaces get the MACs that they have now. A bridge takes its lowest port's, and udev changes a veth's.
    """
    delegates = tuple(
        _respelled_tuning(delegate, cni_args) if delegate.has(known.TUNES) else delegate for delegate in chain.delegates
    )
    if not chain.result or not chain.has(known.MAKES_INTERFACE):
        return replace(chain, delegates=delegates)
    interfaces = tuple(_with_present_mac(item, host) if item.mac else item for item in chain.result.interfaces)
    return replace(chain, delegates=delegates, result=replace(chain.result, interfaces=interfaces))


def _with_present_mac(item: Interface, host: Netns) -> Interface:
    mac = _kernels_spelling(item.mac) if item.in_sandbox else host.mac(item.name) or item.mac
    return replace(item, fields={**item.fields, "mac": mac})


def _kernels_spelling(mac: str) -> str:
    """Go also reads a MAC in capitals, and with dashes or dots."""
    digits = "".join(filter(str.isalnum, mac.lower()))
    return ":".join(digits[start : start + 2] for start in range(0, len(digits), 2))


def _respelled_tuning(delegate: Delegate, cni_args: str) -> Delegate:
    """Its `args.cni` overrules all its other settings, so the new spellings go there."""
    config, respelled = delegate.config, dict[str, object]()
    given = get(config, "args", "cni")
    mac = (
        get(given, "mac")
        or get(config, "runtimeConfig", "mac")
        or split_args(cni_args).get("MAC")
        or get(config, "mac")
    )
    if isinstance(mac, str) and mac != _kernels_spelling(mac):
        respelled["mac"] = _kernels_spelling(mac)
    sysctls = {**_object(get(config, "sysctl")), **_object(get(given, "sysctl"))}
    if (spelled := {key: _with_tabs(value) for key, value in sysctls.items()}) != sysctls:
        respelled["sysctl"] = spelled
    return _with_cni_args(delegate, respelled) if respelled else delegate


def _with_tabs(value: object) -> object:
    """The kernel shows a sysctl of several numbers with tabs between them."""
    words = value.split() if isinstance(value, str) else []
    return "\t".join(words) if words and all(word.removeprefix("-").isdigit() for word in words) else value


def _object(value: object) -> Json:
    return value if isinstance(value, dict) else {}


def _with_cni_args(delegate: Delegate, settings: Json) -> Delegate:
    args = _object(get(delegate.config, "args"))
    own = {**without(_object(get(args, "cni")), settings), **settings}
    return replace(
        delegate, config={**without(delegate.config, ["args"]), "args": {**without(args, ["cni"]), "cni": own}}
    )


def corrected(delegate: Delegate, chain: Chain, said: str, host: Netns, path: str) -> Delegate | None:
    """The delegate with a config that gets past its complaint, if that is about nothing that harms the container."""
    if delegate.has(known.TUNES) and known.error_says(said, known.PROMISCUOUS):
        return _with_cni_args(delegate, {"promisc": True})
    if delegate.has(known.ON_A_MASTER) and known.error_says(said, known.NO_DEFAULT_MASTER):
        netns = Netns.open(path)
        link = Rtnetlink(netns).link(chain.ifname) if netns else None
        if link and link.leads_to and (master := host.name(link.leads_to[1])):
            return replace(delegate, config={**without(delegate.config, ["master"]), "master": master})
    return None


def can_never_pass(delegate: Delegate, said: str) -> bool:
    """Whether it has failed on its own config, before it looked at anything."""
    if delegate.has(known.SHAPES):  # Older releases crash if they have no limits, as for a pod that asks for none.
        places = delegate.config, get(delegate.config, "runtimeConfig", "bandwidth")
        return not said and not any(get(place, key) for place in places for key in ("ingressRate", "egressRate"))
    return delegate.has(known.ON_A_BRIDGE) and not delegate.ipam_type and known.error_says(said, known.NO_IPAM_NAMED)


def is_plugged_in(chain: Chain, bridge: str, host: Netns) -> bool:
    """Whether the chain's veth is still a port of its bridge."""
    links = [Rtnetlink(host).link(name) for name in chain.veths]
    return bool(links) and all(link and link.master == host.index(bridge) for link in links)
