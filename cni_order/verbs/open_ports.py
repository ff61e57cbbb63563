"""ADD's part in `openPorts`: it writes the rules as a repair would."""

from __future__ import annotations

from ..context import Context
from ..host.netns import Netns
from ..objects.openports import OpenPorts
from ..records.model import Record
from ..repair.comparison import known_differences
from ..repair.plugins import PluginComparison
from ..spec.errors import IO_FAILURE, CniError


def open_ports(context: Context, record: Record, netns: Netns | None) -> None:
    """Write the rules that let connections to an attachment's host ports pass. Raises CniError if one can't be."""
    comparison = PluginComparison(context, [(record, lambda: netns)], only=[OpenPorts.name], whole=False)
    for outcome in comparison.write(known_differences(comparison)):
        if outcome.obstacle:
            raise outcome.error or CniError(IO_FAILURE, f"openPorts: can't write {outcome.what}: {outcome.detail}")
