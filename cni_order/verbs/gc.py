"""GC: tear down this network's attachments that the runtime no longer lists, and then pass the GC on to the delegates.

If the call has no list, only dead attachments go. With a list, so do leaks that have no record.
"""

from __future__ import annotations

import os
import time

from ..config.chains import Chain
from ..context import Context, Request
from ..host.census import Census
from ..host.netns import uptime
from ..live import leases
from ..objects.owner import lease_folder
from ..records.model import Record
from ..spec import versions
from ..spec.document import Json, describe, get
from ..spec.errors import INVALID_CONFIG, CniError, Failures
from ..spec.parameters import Attachment
from ..teardown.batches import collect, remove_unfinished_writes
from ..teardown.configured import from_config
from ..teardown.facts import Cause, Source, Target
from ..teardown.unrecorded import LiveIds, Survey

_LIST_KEYS = ("cni.dev/valid-attachments", "cni.dev/attachments")


def gc(context: Context, request: Request) -> None:
    """Tear down what the runtime doesn't list, and send GC to the delegates. Failures are raised at the end."""
    started = time.time()
    started_uptime = uptime()
    network = request.attachment.network
    valid = _valid_attachments(request.netconf, network)
    failures = Failures()
    targets = []
    cause = Cause.ABANDONED if valid is None else Cause.UNLISTED
    for stored in context.store.all(network, but=valid or ()):
        if isinstance(stored, Record):
            targets.append(
                Target(stored.attachment, cause, Source.RECORD, stored, since=started, since_uptime=started_uptime)
            )
        elif valid is not None and not stored.newer:
            with failures:
                if not (stored.damaged and stored.attachment):
                    raise stored
                stand_in = Request.on_behalf_of(stored.attachment, request.netconf, request.version, context.path)
                targets.append(from_config(context, stand_in, Cause.UNLISTED, Source.DAMAGED, None))
    spared_ids = _tear_down_all(context, targets, failures)
    remove_unfinished_writes(context)
    if valid is not None:
        # GC has no CNI_IFNAME, and the chains depend on it only where a delegate names that very interface.
        ifname = min((attachment.ifname for attachment in valid), default="eth0")
        request = Request.on_behalf_of(Attachment(network, "", ifname), request.netconf, request.version, context.path)
        with failures:
            leaks = _unrecorded_targets(context, request, valid, started, failures)
            spared_ids |= _tear_down_all(context, leaks, failures)
        with failures:
            spared = {Attachment(network, container_id, ifname) for container_id in spared_ids}
            failures += _send_to_delegates(context, request, valid | spared)
    failures.check()


def _tear_down_all(context: Context, targets: list[Target], failures: Failures) -> set[str]:
    """Tear down the targets, adding to `failures`. Returns the IDs of the spared containers that have no record."""
    spared_ids = set()
    for outcome in collect(context, targets):
        target = outcome.target
        failures += [_naming_target(target, error) for error in outcome.failures]
        if outcome.spared and target.cause == Cause.UNLISTED:
            context.log.warning(f"sparing {target}, though it isn't listed: {outcome.spared}")
            if not target.record:
                spared_ids.add(target.attachment.container_id)
    return spared_ids


def _naming_target(target: Target, error: CniError) -> CniError:
    """A copy of an error, with the target's name in front of its message."""
    named = CniError(error.code, f"{target}: {error.msg}", error.details).caused_like(error)
    named.trace = error.trace
    return named


def _valid_attachments(netconf: Json, network: str) -> set[Attachment] | None:
    """The attachments that the runtime lists as valid, or None if the call has no such list. A malformed one raises."""
    lists = {key: value for key, value in netconf.items() if key.lower() in _LIST_KEYS}
    if not lists:
        return None
    valid = set()
    for key, items in lists.items():
        if items is not None and not isinstance(items, list):
            raise CniError(INVALID_CONFIG, f"{key}: must be a list, not {describe(items)}")
        for index, item in enumerate(items or ()):
            container_id, ifname = get(item, "containerID"), get(item, "ifname")
            if not (container_id and ifname and isinstance(container_id, str) and isinstance(ifname, str)):
                raise CniError(INVALID_CONFIG, f"{key}[{index}]: needs a containerID and an ifname")
            valid.add(Attachment(network, container_id, ifname))
    return valid


def _unrecorded_targets(
    context: Context, request: Request, valid: set[Attachment], started: float, failures: Failures
) -> list[Target]:
    """The leaks of this network's containers that have no record and aren't listed. What can't be read is a failure.

    The list says nothing of other networks, so a native port mapping that may be theirs stays.
    """
    network = request.attachment.network
    main_chain = next((chain for chain in request.settings.chains if chain.network == network), Chain("", network))
    survey = Survey(context, [os.path.dirname(lease_folder(main_chain))])
    failures += survey.failures
    targets = survey.unrecorded(network, LiveIds(attachment.container_id for attachment in valid), started)
    return [target for target in targets if target.attachment.network or (target.leak and target.leak.passed_on)]


def _send_to_delegates(context: Context, request: Request, kept: set[Attachment]) -> Failures:
    """Send GC, with a list that has all of `kept`, to each delegate whose version has it. Returns their failures."""
    request.settings.delegate_problems.check()
    failures = Failures()
    delegates = context.delegates()
    for chain in request.settings.chains:
        if chain.named:
            continue  # Other networks may share that name, and our list doesn't have their containers.
        lists = None
        for delegate in chain.delegates:
            with failures:
                if versions.has_verb(delegates.negotiate(delegate).version, "GC"):
                    lists = lists or _lists_for(context, chain, request.attachment.network, kept)
                    delegates.call("GC", delegate, chain, extra=lists)
    return failures


def _lists_for(context: Context, chain: Chain, network: str, kept: set[Attachment]) -> Json:
    """The config keys that tell a chain's delegates which attachments are valid, under the names that they know.

    Besides `kept`, they list whatever still has a record or uses a leased address.
    """

    def as_chain_knows(attachment: Attachment) -> tuple[str, str]:
        """The container ID and the interface name that this chain's delegates were given for an attachment."""
        return attachment.container_id, attachment.ifname if chain.network == network else chain.ifname

    pairs = set(map(as_chain_knows, kept))
    for stored in context.store.all():
        if isinstance(stored, Record):
            ifnames = (recorded.ifname for recorded in stored.chains if recorded.network == chain.network)
            pairs |= {(stored.attachment.container_id, ifname) for ifname in ifnames}
        elif stored.attachment and stored.attachment.network == network:
            pairs.add(as_chain_knows(stored.attachment))
    pairs |= _live_lease_holders(context, chain, pairs)
    attachments = [{"containerID": container_id, "ifname": ifname} for container_id, ifname in sorted(pairs)]
    return dict.fromkeys(_LIST_KEYS, attachments)


def _live_lease_holders(context: Context, chain: Chain, listed: set[tuple[str, str]]) -> set[tuple[str, str]]:
    """The container ID and interface name of each of the chain's leases whose address is in use in some netns.

    If all the leases' holders are `listed` anyway, this saves the census and returns none.
    """
    holders = {
        lease.ip: (lease.container_id, lease.ifname or chain.ifname)
        for lease in leases.in_folder(lease_folder(chain))
        if lease.container_id
    }
    if set(holders.values()) <= listed:
        return set()
    uses = Census(context.host).uses()
    return {holder for ip, holder in holders.items() if ip in uses}
