"""GC: collect this network's attachments that the runtime no longer knows, and pass the word on."""

from __future__ import annotations

import time

from ..config.chains import Chain
from ..context import Context, Request
from ..host.leases import Leases
from ..records.model import Record
from ..records.store import UnusableRecordError
from ..spec import versions
from ..spec.document import Json, describe, get
from ..spec.errors import INVALID_CONFIG, CniError, Failures
from ..spec.parameters import Attachment
from ..teardown.collect import collect, collect_damaged, ended_since, is_abandoned, remove_unfinished_writes
from ..teardown.leaks import Survey
from ..teardown.liveids import LiveIds
from ..teardown.recovery import require_chains

_LIST_KEYS = ("cni.dev/valid-attachments", "cni.dev/attachments")


def gc(context: Context, request: Request) -> None:
    started, network = time.time(), request.attachment.network
    valid = _valid_attachments(request.netconf, network)
    failures = Failures()
    found = list(context.store.all(network, but=valid or ()))
    candidates = [record.attachment for record in found if isinstance(record, Record)]
    # Without a list only what is provably dead goes. No list can know of an ADD that ended after we began.
    doomed = is_abandoned if valid is None else lambda _, record: not ended_since(record, started)
    for attachment, outcome in collect(context, candidates, doomed):
        failures += [CniError(e.code, f"{attachment}: {e.msg}", e.details) for e in outcome or ()]
    remove_unfinished_writes(context)
    if valid is not None:
        for damaged in (record for record in found if isinstance(record, UnusableRecordError) and not record.newer):
            with failures:
                collect_damaged(context, damaged, request.netconf, request.version)
        # GC has no CNI_IFNAME, and the chains depend on it only where a delegate names that very interface.
        typical = Attachment(network, "", min((one.ifname for one in valid), default="eth0"))
        request = Request.on_behalf_of(typical, request.netconf, request.version, context.path)
        with failures:
            failures += _sweep_unrecorded(context, request, valid, started)
        with failures:
            failures += _forward(context, request, valid)
    failures.check()


def _valid_attachments(netconf: Json, network: str) -> set[Attachment] | None:
    lists = {key: value for key, value in netconf.items() if key.lower() in _LIST_KEYS}
    valid = set()
    for key, items in lists.items():
        if items is not None and not isinstance(items, list):
            raise CniError(INVALID_CONFIG, f"{key}: must be a list, not {describe(items)}")
        for i, item in enumerate(items or ()):
            container_id, ifname = get(item, "containerID"), get(item, "ifname")
            if not (container_id and ifname and isinstance(container_id, str) and isinstance(ifname, str)):
                raise CniError(INVALID_CONFIG, f"{key}[{i}]: needs a containerID and an ifname")
            valid.add(Attachment(network, container_id, ifname))
    return valid if lists else None


def _sweep_unrecorded(context: Context, request: Request, valid: set[Attachment], started: float) -> Failures:
    network = request.attachment.network
    own = next((chain for chain in request.settings.chains if chain.network == network), Chain("", network))
    survey, leases = Survey(context), Leases.of(own)
    leaks = survey.dead_leaks(network, LiveIds(one.container_id for one in valid), leases, started)
    return Failures(
        [*survey.failures, *(error for _, outcome in survey.sweep(leaks, leases) for error in outcome or ())]
    )


def _forward(context: Context, request: Request, valid: set[Attachment]) -> Failures:
    require_chains(request)
    failures, delegates = Failures(), context.delegates()
    for chain in request.settings.chains:
        if chain.named:
            continue  # Other networks may share that name, and our list doesn't have their containers.
        listed = None
        for delegate in chain.delegates:
            with failures:
                if versions.has_verb(delegates.negotiate(delegate).version, "GC"):
                    listed = listed or _list_for(context, chain, request.attachment.network, valid)
                    delegates.call("GC", delegate, chain, extra=listed)
    return failures


def _list_for(context: Context, chain: Chain, network: str, valid: set[Attachment]) -> Json:
    """The runtime's list as a chain knows it, and whatever still has a record: ADDs under way among them."""
    own = chain.network == network
    pairs = {(one.container_id, one.ifname if own else chain.ifname) for one in valid}
    for found in context.store.all():
        if isinstance(found, Record):
            pairs |= {(found.attachment.container_id, c.ifname) for c in found.chains if c.network == chain.network}
        elif found.attachment and found.attachment.network == network:
            pairs.add((found.attachment.container_id, found.attachment.ifname if own else chain.ifname))
    listed = [{"containerID": one, "ifname": ifname} for one, ifname in sorted(pairs)]
    return {_LIST_KEYS[0]: listed, _LIST_KEYS[1]: listed}
