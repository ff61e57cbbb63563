"""Whose an object is, and the marks by which the stock plugins' rules and leases say so. Pure.

An `Owner` is who we act for. A `Mark` is whom a rule names, and a `Lease` whom host-local's file names. The plugins
name chains and devices after a digest of network and container, and spell those two out in their rules' comments.
"""

from __future__ import annotations

from ..config.chains import Chain
from ..known import plugins as known
from ..spec.document import get
from ..spec.parameters import is_name, sha512
from ..spec.value import comparable, value

DEFAULT_LEASE_ROOT = "/var/lib/cni/networks"
NATIVE_MASQUERADE_CHAIN = ("inet", known.NATIVE_MASQUERADE, "masq_checks")
_LONGEST_COMMENT = 255
_LONGEST_NETWORK = 240  # With a longer name, an iptables comment is cut before the container's ID.
_MASQUERADE_PREFIX, _MASQUERADE_DIGITS = "CNI-", 24
_DNAT_PREFIX, _DNAT_DIGITS = "CNI-DN-", 21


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
        """The name of the iptables chain that holds its masquerade rules."""
        return _MASQUERADE_PREFIX + self.digest[:_MASQUERADE_DIGITS]

    @property
    def dnat_chain(self) -> str:
        """The name of the iptables chain that holds its port mappings."""
        return _DNAT_PREFIX + self.digest[:_DNAT_DIGITS]

    @property
    def ifb(self) -> str:
        """The name of the device that the bandwidth plugin makes for it."""
        return "bwp" + self.digest[:12]

    @property
    def goes_by_address(self) -> bool:
        """Whether its comment may be another's too, so that only their addresses tell which rules are its own."""
        return self.shared or (len(self.network) > _LONGEST_NETWORK and bool(self.ips))

    @property
    def comment(self) -> str:
        """The comment on its masquerade rules in iptables. A long one is cut."""
        return f'name: "{self.network}" id: "{self.container_id}"'[:_LONGEST_COMMENT]

    @property
    def dnat_comment(self) -> str:
        """The comment on the jumps to its port mappings in iptables. A long one is cut, and ends in two dots."""
        full = f"dnat {self.comment}"
        return full if len(full) <= _LONGEST_COMMENT else full[: _LONGEST_COMMENT - 2] + ".."

    def wrote(self, comment: str) -> bool:
        """Whether an iptables comment is one that the stock plugins write for this owner."""
        return comment in (self.comment, self.dnat_comment)


def rule_digest(network: str, container_id: str) -> str:
    """The hash that the stock plugins name a container's chains and devices after.

    There is no separator, so ("net1", "23") and ("net", "123") get the same names.
    """
    return sha512(network + container_id)


def native_hashes(network: str, container_id: str, ifname: str) -> str:
    """The pair of hashes that the comment of an interface's native masquerade rules starts with."""
    return f"{sha512(network)[:16]}-{sha512(f'{ifname}:{container_id}')[:16]}"


def owner_of(container_id: str, chain: Chain) -> Owner:
    """The owner of what a chain of plugins has made for a container."""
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
        """Whether this is the ID in the mark, or starts with it where the mark is cut."""
        return container_id == self.container_id or (self.cut and (container_id or "").startswith(self.container_id))


def whole_mark(network: str, container_id: str) -> Mark:
    """The mark of a container on a network, with its ID uncut."""
    return Mark(network, container_id, rule_digest(network, container_id))


def iptables_mark(comment: str, chain: str) -> Mark | None:
    """Whom an iptables comment names, given the owner's chain that its rule is in or jumps to.

    Neither a comment nor a chain's name is proof alone, so it is None unless the two agree.
    """
    is_dnat = chain.startswith(_DNAT_PREFIX)
    prefix, digits = (_DNAT_PREFIX, _DNAT_DIGITS) if is_dnat else (_MASQUERADE_PREFIX, _MASQUERADE_DIGITS)
    digest = chain.removeprefix(prefix)
    if not chain.startswith(prefix) or len(digest) != digits or digest.strip("0123456789abcdef"):
        return None
    before_name, _, rest = comment.removeprefix("dnat ").partition('name: "')
    if before_name:
        return None
    network, _, container_id = rest.partition('" id: "')
    if container_id.endswith('"'):
        mark = whole_mark(network, container_id[:-1])
    elif len(comment) == _LONGEST_COMMENT:
        mark = Mark(network, container_id[:-2] if is_dnat else container_id, digest, cut=True)
    else:
        return None
    return mark if is_name(network) and is_name(mark.container_id) and mark.digest.startswith(digest) else None


def is_marked(comment: str) -> bool:
    """Whether a stock plugin wrote this iptables comment for some container."""
    return comment.startswith(('name: "', 'dnat name: "'))


@comparable
class Lease:
    """One of host-local's files. `container_id` is empty if it names nobody, and None if it can't be read."""

    folder: str
    ip: str
    container_id: str | None
    ifname: str = ""  # Very old leases have none.
    written: float = 0  # The file's time of modification.

    @property
    def path(self) -> str:
        return f"{self.folder}/{self.ip}"

    @property
    def network(self) -> str:
        """The name of the network, which its folder is named after."""
        return self.folder.rpartition("/")[2]


def lease_folder(chain: Chain) -> str:
    """The folder in which host-local keeps the leases of a chain's network, under its `dataDir` or the default."""
    for delegate in chain.delegates:
        root = get(delegate.config, "ipam", "dataDir")
        if delegate.has(known.LEASES_IN_FILES) and root and isinstance(root, str) and "\0" not in root:
            return f"{root.rstrip('/')}/{chain.network}"
    return f"{DEFAULT_LEASE_ROOT}/{chain.network}"
