"""Sending DEL to one chain's delegates, and judging their failures."""

from __future__ import annotations

import re
from collections.abc import Callable

from ..config.chains import ON_A_MASTER, Delegate
from ..context import Context
from ..delegates import MissingPluginError
from ..host.leases import Leases
from ..host.nlsocket import delete_link
from ..objects.owner import IFB, MASQUERADE, PORTS, ifb_name
from ..objects.sweeper import Sweeper
from ..spec.document import get, without
from ..spec.errors import INVALID_NETNS, TRY_AGAIN_LATER, UNKNOWN_CONTAINER, CniError, Failures
from ..spec.value import replace
from .holders import safe_to_hand_over
from .jobs import Job, Step

_RELEASE_WITHOUT_NETNS = ("bridge", "ptp", *ON_A_MASTER)
# These can fail once their interface is gone, when all that they still have on the host is a lease.
_NEED_THEIR_INTERFACE = ("sbr", "vrf", "host-device", *ON_A_MASTER)
_ABOUT_THE_NETNS = r"netns|namespace|statfs"


def remove_strays(context: Context, job: Job, step: Step) -> None:
    """Links that the delegates can't find, and that would keep an address whose lease is released."""
    # A veth outlives its netns path for as long as anything holds the namespace open.
    for name, recorded_index, mac in step.veths:
        index = context.host.index(name)
        if index and (index == recorded_index if recorded_index else context.host.mac(name) == mac):
            delete_link(context.host, index)
    if job.netns and not step.present and any(map(step.chain.uses, ON_A_MASTER)):
        index, mac = job.record.inside.get(step.chain.ifname, (0, ""))
        renamed = job.netns.name(index) if index else None
        if renamed and renamed != step.chain.ifname and job.netns.mac(renamed) == mac:
            delete_link(job.netns, index)


class Undoing:
    def __init__(self, context: Context, job: Job, step: Step) -> None:
        self._context = context
        self._job = job
        self._step = step
        self._errors: dict[int, CniError] = {}
        self._chain = step.chain
        self._contested = {MASQUERADE, PORTS}  # Until we have looked.
        self._delegates = context.delegates(job.record)

    def run(self, may_release: Callable[[], bool]) -> bool:
        """Says whether no delegate failed. If `may_release` refuses, the rest is left for a later teardown."""
        delegates = self._step.chain.delegates
        with self._job.failures:
            self._contested = Sweeper(
                self._context.firewalls, self._context.nft, self._context.host, self._context.log
            ).contested(self._step.owner)
        if result := self._chain.result:
            safe = (a for a in result.addresses if safe_to_hand_over(self._context, self._job, self._step, a.cidr.ip))
            self._chain = replace(self._chain, result=replace(result, addresses=tuple(safe)))
        last_leasing = max((i for i, delegate in enumerate(delegates) if delegate.ipam_type), default=0)
        called = []
        for number, delegate in reversed(list(enumerate(delegates))):
            if number == last_leasing and not may_release():
                break
            self._call(number, delegate)
            called.append(number)
        else:
            with self._job.failures:
                remove_strays(self._context, self._job, self._step)
        own = len(called) == len(delegates) and not self._chain.inherited and self._chain.ifname != "lo"
        stuck = own and bool(self._errors) and self._has_interface()
        for number in called:
            self._settle(number, delegates[number], stuck)
        return not self._errors

    def _netns_path(self) -> str:
        netns = self._step.netns
        return netns.path if netns and netns.still_at_path else ""

    def _has_interface(self) -> bool:
        return bool(self._step.netns and self._step.netns.index(self._chain.ifname))

    def _call(self, number: int, delegate: Delegate) -> None:
        if self._would_only_harm(delegate):
            return
        had_interface, failures = self._has_interface(), Failures()
        for _ in range(2):
            failures.clear()
            with failures:
                self._delegates.call("DEL", self._disarmed(delegate), self._chain, self._netns_path())
            # bridge 1.1.1 deletes its interface and then fails if its chain is gone. A second DEL succeeds.
            if not (failures and had_interface and not self._has_interface()) or failures[0].code == TRY_AGAIN_LATER:
                break
        if failures:
            self._errors[number] = failures[0]

    def _would_only_harm(self, delegate: Delegate) -> bool:
        owner, netns = self._step.owner, self._step.netns
        if delegate.type == "bandwidth":  # Its DEL deletes a device by a name that can be another's.
            return IFB not in owner.kinds and bool(self._context.host.index(ifb_name(owner.digest)))
        if delegate.type == "loopback":  # Its DEL takes lo down, under the container's other networks too.
            return bool(netns and set(netns.names()) - {"lo", *self._job.record.ifnames})
        return False

    def _disarmed(self, delegate: Delegate) -> Delegate:
        """Without the request to remove rules that it would not tell from another's. The sweep can."""
        config = delegate.config
        if MASQUERADE in self._contested and delegate.masquerades:
            config = without(config, ["ipMasq"])
        if PORTS in self._contested and delegate.port_mappings:
            config = {**config, "runtimeConfig": without(get(config, "runtimeConfig"), ["portMappings"])}
        return replace(delegate, config=config)

    def _settle(self, number: int, delegate: Delegate, stuck: bool) -> None:
        """Release a lease that the delegate didn't, and report its failure or excuse it."""
        error = self._errors.get(number)
        skipped = not self._netns_path() and delegate.type not in _RELEASE_WITHOUT_NETNS
        if delegate.ipam_type and (error or skipped) and not stuck:  # An interface that is stuck keeps its address.
            try:
                self._delegates.release_lease(delegate, self._chain)
            except CniError as failure:
                held = Leases.of(self._chain).held_by(self._step.owner.container_id).values()
                self._report(failure, excused=number >= self._chain.added and self._chain.ifname not in held)
        if error:
            self._report(error, excused=not stuck and self._is_expected(number, delegate, error))

    def _is_expected(self, number: int, delegate: Delegate, error: CniError) -> bool:
        if number >= self._chain.added:
            return True  # Its ADD isn't known to have worked, and what broke that breaks its DEL for ever.
        if isinstance(error, MissingPluginError) or error.code == TRY_AGAIN_LATER:
            return False
        if delegate.type in _NEED_THEIR_INTERFACE and not self._step.present:
            return True
        said = error.msg.partition("): ")[2]
        about_netns = error.code in (INVALID_NETNS, UNKNOWN_CONTAINER) or re.search(_ABOUT_THE_NETNS, said, re.I)
        return not self._netns_path() and bool(about_netns)

    def _report(self, error: CniError, *, excused: bool) -> None:
        if excused:
            self._context.log.warning(error.msg)
        else:
            self._job.failures.append(error)
