"""Giving live links new settings, for `apply`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ..config.hostlink import IPTABLES, HostLink
from ..context import Context
from ..host.netns import Netns
from ..records.identity import Opener
from ..records.link import LinkPlan, link_to_json
from ..records.model import Record
from ..spec.addresses import Cidr
from ..spec.errors import CniError
from ..spec.results import MAIN_TABLE
from ..spec.value import replace
from . import flows, mending
from .plan import numbered, primary_addresses, refusal, with_settings
from .wire import View, Wire


def replan(context: Context, record: Record, netns: Netns | None, wanted: HostLink) -> tuple[LinkPlan, CniError | None]:
    """Changes nothing. Raises CniError for settings that an ADD would refuse.

    But no route in the container may keep a port open. If something is revoked, the plan goes without the routes
    that can't be made, and comes with that error.
    """
    assert record.link and record.result
    current = mending.planner(context)(record)
    plan = with_settings(current, wanted, primary_addresses(record.result, record.primary))
    wire = Wire(context.host, replace(record, link=plan), lambda: netns)
    if (link := View(context.host).netlink.link(wire.outer.name)) and link.alias == wire.names.unguarded_mark:
        wire.check_needs_no_guard()
    taken = [cidr for cidr in plan.routes if cidr not in current.routes and netns and _is_routed(netns, plan, cidr)]
    error = refusal(f"the container already has a route to {taken[0]}") if taken else None
    if error and not _revokes(current, plan):
        raise error
    return numbered(replace(plan, routes=tuple(cidr for cidr in plan.routes if cidr not in taken)), current), error


def _is_routed(netns: Netns, plan: LinkPlan, cidr: Cidr) -> bool:
    others = (
        routes
        for index, routes in View(netns).routes(cidr.version, MAIN_TABLE).items()
        if index != netns.index(plan.ifname)
    )
    return any(route.destination == cidr for routes in others for route in routes)


def _revokes(old: LinkPlan, new: LinkPlan) -> bool:
    """Or may: entries are compared as they are written."""
    fewer_ports = new.allow is not None and (old.allow is None or not set(old.allow) <= set(new.allow))
    granted = ({*plan.services, *(("to", one) for one in plan.routes), *plan.clients} for plan in (old, new))
    return fewer_ports or not next(granted) <= next(granted)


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
    flows.forget_astray(context.host, [(old, record) for record, _, old in links])
    return left
