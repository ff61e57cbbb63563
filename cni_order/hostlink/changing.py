"""Giving live links new settings, for `apply`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ..config.hostlink import IPTABLES, HostLink
from ..context import Context
from ..host.netns import Netns
from ..records.identity import Opener
from ..records.link import LinkPlan, link_to_json
from ..records.model import Record
from ..spec.results import MAIN_TABLE
from ..spec.value import replace
from . import flows, mending, remove_remains
from .linking import primary_addresses
from .plan import refusal, with_settings
from .wire import View, Wire


def replan(context: Context, record: Record, netns: Netns, wanted: HostLink) -> LinkPlan:
    """Changes nothing. Raises CniError for settings that an ADD would refuse."""
    assert record.link and record.result
    plan = with_settings(record.link, wanted, primary_addresses(record.result, record.primary))
    plan = plan if plan.backend else replace(plan, backend=IPTABLES, converted=True)
    wire, inside = Wire(replace(record, link=plan), lambda: netns), View(netns)
    if (link := View(context.host).netlink.link(wire.outer.name)) and link.alias == wire.names.unguarded_mark:
        wire.check_needs_no_guard()
    for cidr in (cidr for cidr in plan.routes if cidr not in record.link.routes):
        for index, routes in inside.routes(cidr.version, MAIN_TABLE).items():
            if index != netns.index(plan.ifname) and any(route.destination == cidr for route in routes):
                raise refusal(f"the container already has a route to {cidr}")
    return plan


def changed_keys(old: LinkPlan, new: LinkPlan) -> Iterator[str]:
    """In words. The order within a list makes no difference."""
    before, after = (link_to_json(replace(plan, backend=IPTABLES)) for plan in (old, new))
    for key in ("allow", "services", "from", "routes", "clientAddress"):
        if (shown := _show(after[key])) != _show(before[key]):
            yield f"{key} to {shown}"
    if not old.backend:
        yield "its link from that of release 0.1 to a guarded one"


def _show(setting: object) -> str:
    if isinstance(setting, dict):
        setting = [f"{key}={target}" for key, target in setting.items()]
    if isinstance(setting, list):
        return ", ".join(sorted(setting)) or "none"
    return str(setting or "whatever the host's firewall allows")


def change(context: Context, links: Sequence[tuple[Record, Opener, LinkPlan]]) -> list[mending.Difference]:
    """Each link with its old plan. Its record has the new one, and is saved: so `repair` can finish this.

    Returns what could not be done. Hold the containers' locks.
    """
    left = [one for one in mending.restore(context, [link[:2] for link in links]) if not one.restorable]
    done = [(record, old) for record, _, old in links if all(one.attachment != record.attachment for one in left)]
    flows.forget_stale(context.host, [(old, record.link) for record, old in done if record.link])
    # What the links no longer use. Their containers' own rules have been seen to.
    before = {record.attachment: replace(old, keeps_client=False) for record, old in done}
    for attachment, failures in remove_remains(context, before).items():
        left += [mending.Difference(attachment, error.msg, restorable=False) for error in failures]
    return left
