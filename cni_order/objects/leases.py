"""host-local's leases, one for each address. `live.leases` reads and writes the files."""

from __future__ import annotations

from collections.abc import Iterator

from ..known import plugins as known
from .kind import LEASES, Kind
from .owner import Lease, Owner, lease_folder
from .wanted import Wanted

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .questions import HostQuestions


class Leases(Kind):
    """The IPAM plugin's DEL releases them, so they aren't swept. A teardown removes only those that it can't."""

    name = LEASES
    has_rules = False

    def wanted(self, owner: Owner, state: HostQuestions) -> Iterator[Wanted]:
        """A lease for each of the interface's addresses, if host-local gave them."""
        if not owner.chain.has(known.LEASES_IN_FILES):
            return
        for address in owner.chain.addresses:
            lease = Lease(lease_folder(owner.chain), address.ip, owner.container_id, owner.chain.ifname)
            yield Wanted(f"the lease of {address.ip}", (lease,), address.ip, guards=True)
