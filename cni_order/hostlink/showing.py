"""One host link's rules, as `cni-order show` lists them."""

from __future__ import annotations

from collections.abc import Iterator

from ..context import Context
from ..host.rtnetlink import Rtnetlink
from ..records.model import Record
from ..spec.parameters import Attachment
from . import nftables, nftrules, policy


def chains(record: Record) -> list[str]:
    """The names of the nftables chains that belong to the policy of a record's link. Empty if it has no link."""
    return nftrules.chain_names(record.link.group) if record.link else []


def rules(context: Context, attachment: Attachment) -> Iterator[str]:
    """The nftables and routing rules that the host has for an attachment's link, as lines of text."""
    netlink = Rtnetlink(context.host)
    link = netlink.link(policy.Names(attachment).host_end)
    if not (link and link.group):
        return
    yield from nftables.describe(context, link.group)
    for rule, _ in netlink.routing_rules():
        if policy.is_ours(rule) and link.index in netlink.routes(rule.version, rule.table):
            yield f"ip -{rule.version} rule {rule.priority}: {rule}"
