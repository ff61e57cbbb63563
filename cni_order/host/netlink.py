"""The names that have moved to other modules, until their users import them from there."""

from .conntrack import Flow, forget_flows, forget_mapped_udp, forget_udp_to, forget_unanswered, is_unanswered
from .nf_tables import nft_chains, nft_comments, nft_elements, nft_exists, nft_is_dormant, nft_sets, nft_undecoded_rules
from .nlsocket import CREATE_NEW, CREATE_OR_REPLACE, HEADER, NETLINK_ROUTE, NLM_F_DUMP, NetlinkSocket, attribute, text
from .rtmessages import IFF_UP, IFLA_ADDRESS, Link, packed_mac
from .rtnetlink import Rtnetlink, delete_links

__all__ = [
    "CREATE_NEW",
    "CREATE_OR_REPLACE",
    "HEADER",
    "IFF_UP",
    "IFLA_ADDRESS",
    "NETLINK_ROUTE",
    "NLM_F_DUMP",
    "Flow",
    "Link",
    "NetlinkSocket",
    "Rtnetlink",
    "attribute",
    "delete_links",
    "forget_flows",
    "forget_mapped_udp",
    "forget_udp_to",
    "forget_unanswered",
    "is_unanswered",
    "nft_chains",
    "nft_comments",
    "nft_elements",
    "nft_exists",
    "nft_is_dormant",
    "nft_sets",
    "nft_undecoded_rules",
    "packed_mac",
    "text",
]
