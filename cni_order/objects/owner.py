"""Whose an object is, and the marks by which the stock plugins' rules and leases say so. Pure."""

from __future__ import annotations

from ..config.chains import Chain
from ..known import plugins as known
from ..spec.document import get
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
    chain: Chain = Chain("", "")  # The plugins that made its interface. A mark names none.
    unseen_plugins: bool = False  # Others ran before those, and nothing says which.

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
    digest = rule_digest(chain.network, container_id)
    return Owner(chain.network, container_id, chain.ifname, digest, chain.ips, chain=chain)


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
