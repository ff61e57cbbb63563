"""Whether the census can be believed when it finds a network's address nowhere."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

from ..config.chains import Chain
from ..conflist.loading import files_in, load
from ..context import Context
from ..host.census import sees_all_processes, settled_census
from ..known import plugins as known
from ..known.runtimes import BUILT_IN_BRIDGES, CONFLIST_FOLDERS
from ..records.model import Record
from ..spec.document import get
from ..spec.errors import CniError
from ..teardown.survey import Survey


def blind_spot(context: Context, network: str, survey: Survey) -> str:
    """Why a live container of the network may be out of sight. Empty if none can be."""
    seen = settled_census(context.host).interfaces
    if seen.gaps:
        return seen.gaps[0]
    makers = [one for chain in _chains(context, network) for one in chain.delegates if one.has(known.MAKES_INTERFACE)]
    kinds = {one.type for one in makers if get(one.config, "mode") != "passthru"}
    ips = (ip for mark, under in survey.found.items() if mark.network == network for ip in under.ips)
    kinds |= {seen.kinds[ip] for ip in ips if seen.kinds.get(ip) not in (None, "veth")}
    signless = [
        kind
        for kind in sorted(kinds)
        if not known.has(kind, known.MAKES_VETH) and not known.has(kind, known.SHOWS_ON_MASTER)
    ]
    if signless or any(get(one.config, "mode") == "passthru" for one in makers):
        return f"{(signless or ['passthru'])[0] or 'its kind of interface'} leaves no sign of a container on the host"
    if not kinds and network not in BUILT_IN_BRIDGES and not sees_all_processes():
        return "this is a container, and nothing says what kind of interface the network makes"
    return ""


def _chains(context: Context, network: str) -> Iterator[Chain]:
    for found in context.store.all():
        yield from (chain for chain in found.chains if chain.network == network) if isinstance(found, Record) else ()
    for file in (file for folder in CONFLIST_FOLDERS for file in files_in(folder)):
        with suppress(CniError):  # A runtime can't use it either.
            yield from (chain for chain in load(file).chains if chain.network == network)
