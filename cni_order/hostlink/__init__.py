"""The built-in host link: a veth pair with no IPAM, and the rules that guard it.

This is what teardown sees of it; `linking` is its part in ADD and CHECK, and `mending` in `repair` and `doctor`.
Nothing here may load pyroute2 before it is needed, since DEL does without.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from ..context import Context
from ..records.link import LinkPlan
from ..spec.errors import IO_FAILURE, CniError, Failures, charged_to
from ..spec.parameters import Attachment
from . import firewall, policy
from .plan import Names

__all__ = ["Names", "marked", "remove_remains", "remove_shared", "rules", "shared"]


def remove_remains(context: Context, links: Mapping[Attachment, LinkPlan | None]) -> dict[Attachment, Failures]:
    """Remove all that links leave once their host ends are deleted. The plan is None where no record has it."""
    failures = {Names(attachment): Failures() for attachment in links}
    with charged_to(failures.values()):
        for names, error in firewall.remove(context.firewalls, list(failures)).items():
            failures[names].append(error)
    return dict(zip(links, failures.values(), strict=True))


def marked(context: Context) -> set[Attachment]:
    """The attachments that have a link's rules, whether or not they have a record."""
    return firewall.marked(context.firewalls)


def shared(context: Context) -> list[str]:
    """What all links share, and outlives them, in words."""
    return [f"our shared chains in {tool.name}" for tool in context.firewalls.all if any(firewall.shared_removal(tool))]


def remove_shared(context: Context) -> None:
    """For uninstalling. A link must never be up without its rules, so one that remains stops this."""
    with context.locks.named([firewall.LOCK]):
        if users := marked(context):
            raise CniError(IO_FAILURE, f"the host link of {min(map(str, users))} still needs them")
        for tool in context.firewalls.all:
            tool.converge(lambda _, tool=tool: firewall.shared_removal(tool))  # type: ignore[misc]


def rules(context: Context, attachment: Attachment) -> Iterator[str]:
    """One link's own rules, for showing."""
    names = Names(attachment)
    for tool in context.firewalls.all:
        for name in policy.GUARDED_TABLES:
            table = tool.read(name, (policy.IN, policy.FROM, *names.chains))
            for rule in (rule for chain in names.chains for rule in table.jumps_to(chain) + table.rules(chain)):
                yield f"{tool.name} -t {name} {rule.line()}"
