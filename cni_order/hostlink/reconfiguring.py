"""Planning new settings for the link of a running container, for `cni-order apply`. Nothing here changes the host."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from ..config.hostlink import IPTABLES, KEYS, HostLink
from ..config.services import ANY_PORT
from ..context import Context
from ..host.netns import Netns
from ..host.rtnetlink import Rtnetlink
from ..records.link import LinkPlan
from ..records.model import Record
from ..spec.errors import CniError
from ..spec.value import replace
from .plan import numbered, primary_addresses, refusal, with_settings
from .wire import VethPair, View


def replan(
    context: Context, record: Record, netns: Netns | None, wanted: HostLink, present_plan: Callable[[Record], LinkPlan]
) -> tuple[LinkPlan, CniError | None]:
    """The plan of a record's link with the `wanted` settings. Raises CniError for settings that an ADD would refuse.

    There is one exception, since a route in the container must not keep a port open. If the settings revoke something
    and also ask for routes that can't be made, the plan goes without those routes, and the error is returned with it.
    `present_plan` is what `mending.planner` gives.
    """
    assert record.link and record.result
    primary = primary_addresses(record.result, record.primary)
    if record.link.is_outdated:  # It must stay so until it has been made anew, with these settings.
        outdated_plan = replace(record.link, backend=record.link.backend or IPTABLES)
        return with_settings(outdated_plan, wanted, primary), None
    current = present_plan(record)
    plan = with_settings(current, wanted, primary)
    wire = VethPair(context.host, replace(record, link=plan), lambda: netns)
    host_end = Rtnetlink(context.host).link(wire.outer.name)
    if host_end and host_end.alias == wire.names.unguarded_mark:
        wire.refuse_loopback_services()
    new_routes = [cidr for cidr in plan.routes if cidr not in current.routes]
    taken = [cidr for cidr in new_routes if netns and View(netns).has_foreign_route(cidr)]
    error = refusal(f"the container already has a route to {taken[0]}") if taken else None
    if error and not _may_revoke(current, plan):
        raise error
    possible_routes = tuple(cidr for cidr in plan.routes if cidr not in taken)
    return numbered(replace(plan, routes=possible_routes), current), error


def _may_revoke(old: LinkPlan, new: LinkPlan) -> bool:
    """Whether the new plan drops an entry of the old one's `allow`, `services`, `routes` or `from`.

    Entries are compared as they are written, so one that was only widened counts as dropped.
    """
    if new.allow is not None and (old.allow is None or set(old.allow) - set(new.allow)):
        return True
    return bool(
        set(old.services) - set(new.services)
        or set(old.routes) - set(new.routes)
        or set(old.clients) - set(new.clients)
    )


def changed_keys(old: LinkPlan, new: LinkPlan) -> Iterator[str]:
    """A phrase such as "allow to 53/udp" for each live key that differs. The order within a list doesn't count."""
    for field, key in KEYS.items():
        if key.live:
            before = _in_words(key.name, key.save(getattr(old, field)))
            after = _in_words(key.name, key.save(getattr(new, field)))
            if after != before:
                yield f"{key.name} to {after}"


def _in_words(key: str, setting: object) -> str:
    """The JSON value of a `hostLink` key as a message shows it, with a list sorted."""
    if isinstance(setting, dict):
        setting = [f"{offered}={target}" for offered, target in setting.items()]
    if isinstance(setting, list):
        return ", ".join(sorted(setting)) or "none"
    if setting:
        return str(setting)
    return ANY_PORT if key == "allow" else "none"
