"""What dead containers without a record have left, and when the host can't prove that they are dead."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence

from ...config.chains import Chain
from ...context import Context
from ...host.census import sees_all_processes, settled_census
from ...known import plugins as known
from ...known.runtimes import BUILT_IN_BRIDGES, LEASE_FOLDERS
from ...records import cache
from ...records.model import Record
from ...spec.document import get
from ...spec.value import replace
from ...teardown.batches import collect
from ...teardown.facts import Target
from ...teardown.unrecorded import LiveIds, Survey
from ...teardown.verdict import LEASE_GRACE
from ..conflist.loading import installed_chains


def leaks(context: Context, lease_roots: Sequence[str] = LEASE_FOLDERS) -> list[Target]:
    """The targets that `--unrecorded` would remove on any network, now or once their leases are old enough.

    It changes nothing.
    """
    survey = Survey(context, lease_roots)
    survey.failures.check()
    targets = survey.unrecorded(None, LiveIds(()), time.time() - LEASE_GRACE, take_leases=True)
    # An ADD configures its address before it writes rules, so what has rules can be judged at once.
    targets = [
        replace(target, since=time.time()) if target.leak and target.leak.chains else target for target in targets
    ]
    outcomes = collect(context, targets, dry_run=True)
    dead = [outcome.target for outcome in outcomes if not outcome.spared and not outcome.failures]
    networks = {target.attachment.network for target in dead}
    blind = {name for name in networks if blind_spot(context, name, survey)}
    return [target for target in dead if target.attachment.network not in blind]


def blind_spot(context: Context, network: str, survey: Survey) -> str:
    """Why a live container of the network may be out of our sight. Empty if none can be."""
    seen = settled_census(context.host).interfaces
    if seen.gaps:
        return seen.gaps[0]
    delegates = (delegate for chain in _chains_of_network(context, network) for delegate in chain.delegates)
    makers = [delegate for delegate in delegates if delegate.has(known.MAKES_INTERFACE)]
    kinds = {maker.type for maker in makers if get(maker.config, "mode") != "passthru"}
    ips = (ip for mark, under in survey.found.items() if mark.network == network for ip in under.ips)
    kinds |= {seen.kinds[ip] for ip in ips if seen.kinds.get(ip) not in (None, "veth")}
    signless = [
        kind
        for kind in sorted(kinds)
        if not known.has(kind, known.MAKES_VETH) and not known.has(kind, known.SHOWS_ON_MASTER)
    ]
    if signless:
        return f"{signless[0] or 'its kind of interface'} leaves no sign of a container on the host"
    if any(get(maker.config, "mode") == "passthru" for maker in makers):
        return "passthru leaves no sign of a container on the host"
    if not kinds and network not in BUILT_IN_BRIDGES and not sees_all_processes():
        return "this is a container, and nothing says what kind of interface the network makes"
    return ""


def _chains_of_network(context: Context, network: str) -> Iterator[Chain]:
    """Every chain with this network name in the records, the adopted cache entries and the runtimes' conflists."""
    for record in (*context.store.all(), *cache.entries({network}.intersection(context.store.adopted()))):
        if isinstance(record, Record):
            yield from (chain for chain in record.chains if chain.network == network)
    yield from (chain for chain in installed_chains() if chain.network == network)
