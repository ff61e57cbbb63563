"""Whose an object is, and what a live attachment should have. Pure."""

from __future__ import annotations

from collections.abc import Callable

from ..config.chains import Chain, Delegate
from ..known import plugins as known
from ..ruleset import Rule
from ..spec.addresses import Cidr
from ..spec.document import Json, get
from ..spec.parameters import is_name, sha512
from ..spec.value import comparable, value

DEFAULT_LEASE_ROOT = "/var/lib/cni/networks"
_LONGEST_COMMENT = 255
_MASQUERADE, _DNAT = "CNI-", "CNI-DN-"


@value
class Owner:
    """One container on one network. With no `ifname` it is known from marks alone, and its ID may be cut short."""

    network: str
    container_id: str
    ifname: str
    digest: str
    ips: frozenset[str]
    shared: bool = False  # Something alive has the same marks, so only what names one of `ips` is this one's.
    free: frozenset[str] = frozenset()  # Those of `ips` that nobody else holds now.
    elsewhere: frozenset[str] = frozenset()  # Those that the container has leased on another network too.
    veths: frozenset[str] | None = None  # Its host ends. None if it is known to be what has its ifname now.

    @property
    def masquerade_chain(self) -> str:
        return _MASQUERADE + self.digest[:24]

    @property
    def dnat_chain(self) -> str:
        return _DNAT + self.digest[:21]

    @property
    def ifb(self) -> str:
        return "bwp" + self.digest[:12]

    @property
    def goes_by_address(self) -> bool:
        # A comment that is cut inside the network's name says nothing about the container.
        return self.shared or (len(self.network) > 240 and bool(self.ips))

    @property
    def comment(self) -> str:
        """That of its masquerade rules in iptables. Long ones are cut."""
        return f'name: "{self.network}" id: "{self.container_id}"'[:_LONGEST_COMMENT]

    @property
    def dnat_comment(self) -> str:
        full = f"dnat {self.comment}"
        return full if len(full) <= _LONGEST_COMMENT else full[: _LONGEST_COMMENT - 2] + ".."

    def wrote(self, comment: str) -> bool:
        return comment in (self.comment, self.dnat_comment)


def rule_digest(network: str, container_id: str) -> str:
    """There is no separator, so ("net1", "23") and ("net", "123") get the same names."""
    return sha512(network + container_id)


def owner_of(container_id: str, chain: Chain) -> Owner:
    return Owner(chain.network, container_id, chain.ifname, rule_digest(chain.network, container_id), chain.ips)


@comparable
class Mark:
    """Whom a rule or a lease names. If `cut`, `container_id` is only the start of the ID. `network` may be empty."""

    network: str
    container_id: str
    digest: str
    cut: bool = False

    def names(self, container_id: str | None) -> bool:
        return container_id == self.container_id or (self.cut and (container_id or "").startswith(self.container_id))


def whole_mark(network: str, container_id: str) -> Mark:
    return Mark(network, container_id, rule_digest(network, container_id))


def iptables_mark(comment: str, chain: str) -> Mark | None:
    """Neither a comment nor a chain's name is proof alone, so the two must agree."""
    dnat = chain.startswith(_DNAT)
    digest = chain.removeprefix(_DNAT if dnat else _MASQUERADE)
    start, _, rest = comment.removeprefix("dnat ").partition('name: "')
    network, _, container_id = rest.partition('" id: "')
    if start or digest == chain or len(digest) != (21 if dnat else 24) or digest.strip("0123456789abcdef"):
        return None
    if container_id.endswith('"'):
        mark = whole_mark(network, container_id[:-1])
    elif len(comment) == _LONGEST_COMMENT:
        mark = Mark(network, container_id[:-2] if dnat else container_id, digest, cut=True)
    else:
        return None
    return mark if is_name(network) and is_name(mark.container_id) and mark.digest.startswith(digest) else None


def is_marked(comment: str) -> bool:
    """Whether a stock plugin wrote this for some container."""
    return comment.startswith(('name: "', 'dnat name: "'))


@comparable
class Lease:
    """One of host-local's files. `container_id` is empty if it names nobody, and None if it can't be read."""

    folder: str
    ip: str
    container_id: str | None
    ifname: str = ""  # Very old leases have none.
    written: float = 0

    @property
    def path(self) -> str:
        return f"{self.folder}/{self.ip}"

    @property
    def network(self) -> str:
        return self.folder.rpartition("/")[2]


def lease_folder(chain: Chain) -> str:
    roots = (get(d.config, "ipam", "dataDir") for d in chain.delegates if d.has(known.LEASES_IN_FILES))
    usable = (root for root in roots if root and isinstance(root, str) and "\0" not in root)
    return f"{next(usable, DEFAULT_LEASE_ROOT).rstrip('/')}/{chain.network}"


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
