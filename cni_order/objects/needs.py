"""What a live attachment should have on the host, as each kind of object describes it for `restore`. Pure."""

from __future__ import annotations

from collections.abc import Callable

from ..config.chains import Chain, Delegate
from ..ruleset import Rule
from ..spec.addresses import Cidr
from ..spec.document import Json
from ..spec.value import value
from .owner import Lease, Mark, Owner


@value
class Made:
    """One interface of an attachment, and the facts about the host that decide what its plugins write."""

    owner: Owner
    chain: Chain
    has_iptables: bool
    # Whether the installed plugin has one of the features in `known.plugins`. Older ones ignore newer keys.
    supports: Callable[[Delegate, str], bool]
    firewalld_runs: Callable[[], bool]

    @property
    def addresses(self) -> list[Cidr]:
        """Those of the interface itself."""
        listed = self.chain.result.addresses if self.chain.result else ()
        return [address.cidr for address in listed if address.interface == (self.chain.ifname, True)]

    def is_native(self, delegate: Delegate, backend: object, feature: str) -> bool:
        return (backend == "nftables" or (backend is None and not self.has_iptables)) and self.supports(
            delegate, feature
        )


@value
class Rules:
    """iptables rules of one chain, spelled as iptables-save prints them. If one is missing, all are written anew."""

    version: int
    table: str
    rules: tuple[Rule, ...]
    at_top: bool = False
    # What tells a rule from others, where its words may be printed in another way or differ between releases.
    identity: Callable[[Rule], object] | None = None
    # A jump that has to stand before these, if its chain exists.
    behind: Rules | None = None
    # A chain that they jump to and that only its owner may make.
    foreign_chain: str = ""


@value
class NativeRules:
    """nftables rules of one chain, as `nft -j` prints their expressions. If one is missing, all are written anew."""

    table: Json
    chain: Json
    rules: tuple[list[Json], ...]
    comment: str = ""
    # Another release of the plugin keeps them in this chain.
    other_chain: str = ""


@value
class PluginRun:
    """Native rules that only the plugin can spell. They stand if a rule of each chain has the comment and address."""

    table: Json
    chains: tuple[str, ...]
    delegate: Delegate
    chain: Chain
    comment: str = ""
    ip: str = ""


@value
class ZoneSource:
    """An address in a firewalld zone."""

    zone: str
    source: str


@value
class Mapped:
    """One of portmap's translations, as it stands on the host. As a part of a need, it is in the way."""

    host_ip: str
    target: str
    mark: Mark | None
    tool: str = ""  # The iptables program that has `rules`, the translation last. Otherwise it is `native`.
    rules: tuple[Rule, ...] = ()
    native: Json | None = None


Part = Rules | NativeRules | PluginRun | ZoneSource | Lease | Mapped


@value
class Port:
    """A host port. An empty `host_ip` is every address."""

    protocol: str
    number: int
    host_ip: str


@value
class Need:
    """One thing that an operator would name. With no parts, nobody but the plugins' own ADD can make it."""

    what: str
    parts: tuple[Part, ...]
    ip: str = ""
    # It refuses traffic or reserves the address, so nothing that grants is restored without it.
    guards: bool = False
    port: Port | None = None


def rule_in(chain: str, *words: str) -> Rule:
    return Rule(chain, words)


def commented(text: str) -> tuple[str, ...]:
    return "-m", "comment", "--comment", text


def subnet(cidr: Cidr) -> Cidr:
    spare = len(cidr.packed) * 8 - cidr.prefix
    return Cidr((int.from_bytes(cidr.packed, "big") >> spare << spare).to_bytes(len(cidr.packed), "big"), cidr.prefix)


def matching(protocol: str, field: str, right: object, op: str = "==") -> Json:
    return {"match": {"op": op, "left": {"payload": {"protocol": protocol, "field": field}}, "right": right}}


def matching_address(field: str, cidr: Cidr, op: str = "==") -> Json:
    right = cidr.ip if cidr == cidr.alone else {"prefix": {"addr": cidr.ip, "len": cidr.prefix}}
    return matching(family(cidr), field, right, op)


def family(cidr: Cidr) -> str:
    return "ip" if cidr.version == 4 else "ip6"


def base_chain(name: str, kind: str, hook: str, priority: int) -> Json:
    return {"name": name, "type": kind, "hook": hook, "prio": priority, "policy": "accept"}
