"""Host links as a kind of object that an attachment has on the host."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping

from ..context import Context
from ..objects.kind import HOST_LINK, Difference, Kind, Removal
from ..spec.errors import CniError
from .removal import remove_remains

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..objects.state import HostState


class HostLinks(Kind):
    """What a link should have follows from its plan, and links share rules, so they are compared all at once."""

    name = HOST_LINK

    def find(self, state: HostState) -> Iterator[Difference]:
        if any(record.link for record, _ in state.live):
            from . import mending  # A DEL does without.

            yield from mending.differences(state.context, state.live)

    def write(self, state: HostState, differences: list[Difference]) -> list[Difference]:
        from . import mending

        return mending.restore(state.context, state.live, differences)

    def remove(self, context: Context, removals: Collection[Removal]) -> Mapping[Removal, CniError]:
        """Each item is an attachment and its plan."""
        failures = remove_remains(context, dict(removal.item for removal in removals))
        return {removal: errors.merged() for removal in removals if (errors := failures[removal.item[0]])}


KIND = HostLinks()
