"""GC: collect this network's attachments that the runtime no longer knows, and pass the word on."""

from __future__ import annotations

import os
import time

from ..config.chains import Chain
from ..context import Context, Request
from ..host.census import Census
from ..host.netns import uptime
from ..objects import leases
from ..objects.owner import lease_folder
from ..records.model import Record
from ..spec import versions
from ..spec.document import Json, describe, get
from ..spec.errors import INVALID_CONFIG, CniError, Failures
from ..spec.parameters import Attachment
from ..teardown.execute import collect, remove_unfinished_writes
from ..teardown.facts import Cause, Source, Target
from ..teardown.observe import from_config
from ..teardown.unrecorded import LiveIds, Survey

_LIST_KEYS = ("cni.dev/valid-attachments", "cni.dev/attachments")


def gc(context: Context, request: Request) -> None:
    started, started_uptime, network = time.time(), uptime(), request.attachment.network
    valid = _valid_attachments(request.netconf, network)
    failures, targets = Failures(), []
    for found in context.store.all(network, but=valid or ()):
        if isinstance(found, Record):
            targets.append(
                Target(
                    found.attachment,
                    Cause.ABANDONED if valid is None else Cause.UNLISTED,
                    Source.RECORD,
                    found,
                    since=started,
                    since_uptime=started_uptime,
                )
            )
        elif valid is not None and not found.newer:
            with failures:
                if not (found.damaged and found.attachment):
                    raise found
                stand_in = Request.on_behalf_of(found.attachment, request.netconf, request.version, context.path)
                targets.append(from_config(context, stand_in, Cause.UNLISTED, Source.DAMAGED, None))
    spared = _collect(context, targets, failures)
    remove_unfinished_writes(context)
    if valid is not None:
        # GC has no CNI_IFNAME, and the chains depend on it only where a delegate names that very interface.
        typical = Attachment(network, "", min((one.ifname for one in valid), default="eth0"))
        request = Request.on_behalf_of(typical, request.netconf, request.version, context.path)
        with failures:
            spared |= _collect(context, _unrecorded(context, request, valid, started, failures), failures)
        with failures:
            failures += _forward(context, request, valid, {Attachment(network, one, typical.ifname) for one in spared})
    failures.check()


def _collect(context: Context, targets: list[Target], failures: Failures) -> set[str]:
    """Returns the IDs of the containers that have no record and were spared."""
    spared = set()
    for outcome in collect(context, targets):
        target = outcome.target
        failures += [_of(target, error) for error in outcome.failures]
        if outcome.spared and target.cause == Cause.UNLISTED:
            context.log.warning(f"sparing {target}, though it isn't listed: {outcome.spared}")
            spared |= set() if target.record else {target.attachment.container_id}
    return spared


def _of(target: Target, error: CniError) -> CniError:
    named = CniError(error.code, f"{target}: {error.msg}", error.details)
    named.trace = error.trace
    return named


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


def _unrecorded(
    context: Context, request: Request, valid: set[Attachment], started: float, failures: Failures
) -> list[Target]:
    """The list says nothing of other networks, so a native port mapping that may be theirs stays."""
    network = request.attachment.network
    own = next((chain for chain in request.settings.chains if chain.network == network), Chain("", network))
    survey = Survey(context, [os.path.dirname(lease_folder(own))])
    failures += survey.failures
    targets = survey.unrecorded(network, LiveIds(one.container_id for one in valid), started)
    return [target for target in targets if target.attachment.network or (target.leak and target.leak.passed_on)]


def _forward(context: Context, request: Request, valid: set[Attachment], spared: set[Attachment]) -> Failures:
    request.settings.delegate_problems.check()
    failures, delegates = Failures(), context.delegates()
    for chain in request.settings.chains:
        if chain.named:
            continue  # Other networks may share that name, and our list doesn't have their containers.
        listed = None
        for delegate in chain.delegates:
            with failures:
                if versions.has_verb(delegates.negotiate(delegate).version, "GC"):
                    listed = listed or _list_for(context, chain, request.attachment.network, valid | spared)
                    delegates.call("GC", delegate, chain, extra=listed)
    return failures


def _list_for(context: Context, chain: Chain, network: str, valid: set[Attachment]) -> Json:
    """The runtime's list as a chain knows it, with whatever still has a record or uses a leased address."""
    own = chain.network == network
    pairs = {(one.container_id, one.ifname if own else chain.ifname) for one in valid}
    for found in context.store.all():
        if isinstance(found, Record):
            pairs |= {(found.attachment.container_id, c.ifname) for c in found.chains if c.network == chain.network}
        elif found.attachment and found.attachment.network == network:
            pairs.add((found.attachment.container_id, found.attachment.ifname if own else chain.ifname))
    pairs |= _in_use(context, chain, pairs)
    listed = [{"containerID": one, "ifname": ifname} for one, ifname in sorted(pairs)]
    return {_LIST_KEYS[0]: listed, _LIST_KEYS[1]: listed}


def _in_use(context: Context, chain: Chain, listed: set[tuple[str, str]]) -> set[tuple[str, str]]:
    held = {
        one.ip: (one.container_id, one.ifname or chain.ifname)
        for one in leases.in_folder(lease_folder(chain))
        if one.container_id
    }
    if set(held.values()) <= listed:
        return set()
    uses = Census(context.host).uses()
    return {holder for ip, holder in held.items() if ip in uses}
