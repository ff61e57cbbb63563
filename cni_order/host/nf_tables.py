"""Questions to the kernel's nf_tables, over netlink. Changes are made by the programs in `firewall`.

Asking about one table or chain takes the same few microseconds whatever the ruleset's size, and starts no program.
What doesn't exist, or what this kernel can't have, is answered as empty.
"""

from __future__ import annotations

import errno

from ..spec.errors import IO_FAILURE, CniError
from .netlink import (
    HEADER,
    NETLINK_NETFILTER,
    NFGENMSG,
    NLM_F_DUMP,
    NetlinkSocket,
    attribute,
    attributes,
    list_items,
    text,
)
from .netns import Netns

# <linux/netfilter/nf_tables.h>. A message's type has NFNL_SUBSYS_NFTABLES in its upper byte.
NFT_MSG_GETTABLE = 0xA01
NFT_MSG_GETCHAIN = 0xA04
NFT_MSG_GETRULE = 0xA07
NFT_MSG_GETSET = 0xA0A
NFT_MSG_GETSETELEM = 0xA0D
NFTA_TABLE_NAME = 1  # Messages about chains, rules, sets and elements name their table by this type too.
NFTA_TABLE_FLAGS = 2
NFTA_CHAIN_NAME = 3
NFTA_CHAIN_HOOK = 4
NFTA_CHAIN_TYPE = 7
NFTA_HOOK_HOOKNUM = 1
NFTA_RULE_CHAIN = 2
NFTA_RULE_USERDATA = 7
NFTA_SET_NAME = 2
NFTA_SET_ELEM_LIST_SET = 2
NFTA_SET_ELEM_LIST_ELEMENTS = 3
NFTA_SET_ELEM_KEY = 1
NFTA_SET_ELEM_DATA = 2
NFTA_SET_ELEM_FLAGS = 3
NFTA_DATA_VALUE = 1
NFTA_DATA_VERDICT = 2
NFTA_VERDICT_CHAIN = 2
NFT_TABLE_F_DORMANT = 0x1
NFT_SET_ELEM_INTERVAL_END = 0x1
NFT_NAME_MAXLEN = 256

_NFPROTO = {"inet": 1, "ip": 2, "bridge": 7, "ip6": 10}  # <linux/netfilter.h>
_HOOKS = ("prerouting", "input", "forward", "output", "postrouting", "ingress")  # By number.
_COMMENT_OFFSET = 2  # In a rule's user data, the comment follows one byte of type and one of length.
_ABSENT = (errno.ENOENT, errno.ERANGE, errno.EPROTONOSUPPORT, errno.EINVAL, errno.EOPNOTSUPP, errno.EAFNOSUPPORT)


def nft_exists(host: Netns, family: str, table: str, chain: str | None = None) -> bool:
    """Whether nftables has this table, or this chain in it.

    iptables-nft 1.8.9 can't be asked: it calls a missing chain "incompatible", just like one that it can't read.
    """
    if chain:
        name = attribute(NFTA_CHAIN_NAME, chain[:NFT_NAME_MAXLEN])
        return bool(_ask(host, NFT_MSG_GETCHAIN, 0, family, table, name))
    return bool(_ask(host, NFT_MSG_GETTABLE, 0, family, table))


def nft_is_dormant(host: Netns, family: str, table: str) -> bool:
    """Whether the table exists and has the flag `dormant`, with which its rules see no packets."""
    tables = _ask(host, NFT_MSG_GETTABLE, 0, family, table)
    return any(fields[NFTA_TABLE_FLAGS][-1] & NFT_TABLE_F_DORMANT for fields in tables)


def nft_chains(host: Netns, family: str, table: str) -> list[str]:
    """The names of a table's chains."""
    if not nft_exists(host, family, table):
        return []
    chains = _ask(host, NFT_MSG_GETCHAIN, NLM_F_DUMP, family, table)
    return [text(fields[NFTA_CHAIN_NAME]) for fields in chains if text(fields[NFTA_TABLE_NAME]) == table]


def nft_filter_chains(host: Netns) -> list[tuple[str, str, str, str]]:
    """The family, table, name and hook of every base chain of the type `filter` that sees IP packets."""
    chains = []
    for family in ("inet", "ip", "ip6"):
        for fields in _ask(host, NFT_MSG_GETCHAIN, NLM_F_DUMP, family, ""):
            if text(fields.get(NFTA_CHAIN_TYPE)) == "filter":
                hook = _HOOKS[attributes(fields[NFTA_CHAIN_HOOK])[NFTA_HOOK_HOOKNUM][-1]]
                chains.append((family, text(fields[NFTA_TABLE_NAME]), text(fields[NFTA_CHAIN_NAME]), hook))
    return chains


def nft_comments(host: Netns, family: str, table: str, chain: str) -> list[str] | None:
    """The comment of each of a chain's rules, in order. None if there is no such chain."""
    comments = [
        text(rule.get(NFTA_RULE_USERDATA, b"")[_COMMENT_OFFSET:])
        for rule in _ask(host, NFT_MSG_GETRULE, NLM_F_DUMP, family, table, attribute(NFTA_RULE_CHAIN, chain))
        if text(rule[NFTA_RULE_CHAIN]) == chain
    ]
    return comments if comments or nft_exists(host, family, table, chain) else None


def nft_undecoded_rules(host: Netns, family: str, table: str, chain: str = "", holding: bytes = b"") -> list[bytes]:
    """The kernel's messages for those rules of a table, or of one chain, that have the bytes `holding` in them.

    A rule's comment and packed addresses are in its message, in whichever way iptables-nft stored them.
    """
    selector = attribute(NFTA_RULE_CHAIN, chain) if chain else b""
    return _request(host, NFT_MSG_GETRULE, NLM_F_DUMP, family, table, selector, holding)


def nft_elements(host: Netns, family: str, table: str, name: str) -> list[tuple[bytes, bool, str]]:
    """The elements of a set or map: each one's key, whether that is the first past a range, and its verdict's chain."""
    elements = []
    for reply in _ask(host, NFT_MSG_GETSETELEM, NLM_F_DUMP, family, table, attribute(NFTA_SET_ELEM_LIST_SET, name)):
        for fields in map(attributes, list_items(reply.get(NFTA_SET_ELEM_LIST_ELEMENTS, b""))):
            key = attributes(fields.get(NFTA_SET_ELEM_KEY, b"")).get(NFTA_DATA_VALUE, b"")
            past_range = bool(fields.get(NFTA_SET_ELEM_FLAGS, b"\0")[-1] & NFT_SET_ELEM_INTERVAL_END)
            verdict = attributes(fields.get(NFTA_SET_ELEM_DATA, b"")).get(NFTA_DATA_VERDICT, b"")
            elements.append((key, past_range, text(attributes(verdict).get(NFTA_VERDICT_CHAIN))))
    return elements


def nft_sets(host: Netns, family: str, table: str) -> set[str]:
    """The names of a table's sets and maps."""
    return {text(fields[NFTA_SET_NAME]) for fields in _ask(host, NFT_MSG_GETSET, NLM_F_DUMP, family, table)}


def _ask(host: Netns, kind: int, flags: int, family: str, table: str, selector: bytes = b"") -> list[dict[int, bytes]]:
    """Send nf_tables a question about a table, as `_request` does, and return the attributes of each reply."""
    replies = _request(host, kind, flags, family, table, selector)
    return [attributes(reply, HEADER.size + NFGENMSG.size) for reply in replies]


def _request(
    host: Netns, kind: int, flags: int, family: str, table: str, selector: bytes, holding: bytes = b""
) -> list[bytes]:
    """Send nf_tables a question about a table, and return the undecoded replies: none if the subject is absent.

    `selector` holds the attributes that name a chain or a set in the table. A dump with no `table` is of all tables.
    """
    payload = NFGENMSG.pack(_NFPROTO[family]) + (attribute(NFTA_TABLE_NAME, table) if table else b"") + selector
    try:
        return NetlinkSocket(NETLINK_NETFILTER, host).request(kind, flags, payload, holding)
    except OSError as error:
        if error.errno in _ABSENT:
            return []
        raise CniError(IO_FAILURE, f"can't read the nftables ruleset: {error.strerror}") from None
