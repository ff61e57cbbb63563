"""Who else has an address on a LAN. Such a machine is a rival; one that only answers in another's place is not.

Routers, clouds and switches answer for addresses that aren't theirs. So these answers don't count: the host's own, a
router's, and one with the MAC of the container that last had the address on this node.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cached_property

from ..config.ranges import to_address, usable_bounds
from ..context import Context
from ..host.prober import Answer, Prober
from ..spec.addresses import Cidr
from ..spec.results import Result

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..records.last_holders import LastHolder

THE_HOST = "this host"
# Calling a rival gone must not hang on one lost or late frame, so it is asked several times, and given longer.
_REPEATS = 3
_SECONDS_FOR_EACH_REPEAT = 0.03
_MOST_ROUTER_SIGNS = 16


def router_signs(gateways: Iterable[Cidr], subnets: Iterable[Cidr]) -> list[Cidr]:
    """The addresses for which only a router answers: the gateways, and in each subnet one that no machine has."""
    signs = list(gateways)
    for subnet in dict.fromkeys(subnets):
        if subnet.version == 4 and subnet.prefix <= 30:
            signs.append(subnet.alone)
        elif subnet.version == 6 and subnet.prefix <= 64:  # Every node that forwards answers for its first address.
            signs.append(to_address(usable_bounds(subnet)[1], subnet))
    return list(dict.fromkeys(signs))[:_MOST_ROUTER_SIGNS]


def router_signs_in(result: Result) -> list[Cidr]:
    """The `router_signs` of the gateways and the subnets that a chain's result names."""
    gateways = [address.gateway for address in result.addresses] + [route.gateway for route in result.routes]
    addresses = [address.cidr for address in result.addresses]
    signs = router_signs(filter(None, gateways), (address.network for address in addresses))
    return [sign for sign in signs if sign.ip not in result.ips]


class Lan:
    """One LAN, and what it has answered during one ADD or repair. If it can't be asked, nobody answers."""

    def __init__(
        self, context: Context, interface: str, seconds: float, signs: Sequence[Cidr], holder: LastHolder | None = None
    ) -> None:
        """Prepare to ask through the host's `interface`, and to wait `seconds` for each answer.

        Whoever answers for one of the addresses in `signs` is a router. `holder` is the interface that last had the
        addresses, if the caller knows it. Otherwise the teardown's notes say.
        """
        self.interface = interface
        self._context = context
        self._seconds = seconds
        self._router_signs = signs
        self._holder = holder
        self._mac = context.host.mac(interface) or ""
        self._prober = Prober(interface, self._mac)
        self._can_ask = True
        self._deadlines: dict[Cidr, float] = {}  # For the answer about each address that has been asked for.
        self._answers: dict[Cidr, list[Answer]] = {}
        self._verdicts: dict[tuple[Cidr, str], bool] = {}  # Whether a MAC that has answered for an address is a rival.

    def ask(self, addresses: Sequence[Cidr]) -> None:
        """Ask who has each of these addresses, unless that has been asked. This doesn't wait."""
        for address in addresses:
            if address not in self._deadlines:
                was_sent = self._send(address)
                self._deadlines[address] = time.monotonic() + self._seconds if was_sent else 0

    def rivals(self, addresses: Sequence[Cidr]) -> dict[Cidr, str]:
        """The rival's MAC, or THE_HOST, for each of these addresses that has one.

        It waits until each has been answered for, or its time is up.
        """
        self.ask(addresses)
        rivals = {address: THE_HOST for address in addresses if address in self._hosts_addresses}
        remaining = [address for address in addresses if address not in rivals]
        self._wait_for_answers(remaining)
        for address in remaining:
            if mac := self._rival(address):
                rivals[address] = mac
        return rivals

    def lasting_rival(self, address: Cidr, deadline: float) -> str | None:
        """The MAC of a rival that still has the address at `deadline`. It returns None as soon as there is none.

        A MAC that doesn't answer when it is asked directly is no rival: it has gone, and a cache has spoken for it.
        The host is one only if it has the address on this very interface.
        """
        if (self._context.host.index(self.interface), address) in self._hosts_interfaces:
            return self._mac
        self.ask([address])
        self._wait_for_answers([address])
        while mac := self._rival(address):
            if not self._count_answers(address, mac, to=mac):
                self._verdicts[address, mac] = False
            elif time.monotonic() >= deadline and mac not in self._routers():  # A router may be slow to show itself.
                return mac
        return None

    def close(self) -> None:
        """Close the socket, without waiting for the kernel. What has been answered is kept."""
        self._prober.close()

    @cached_property
    def _hosts_interfaces(self) -> list[tuple[int, Cidr]]:
        """Each address of the host, after its interface's index."""
        from ..host.rtnetlink import Rtnetlink  # It loads while the first question is under way.

        with suppress(OSError):
            return Rtnetlink(self._context.host).addresses()
        return []

    @cached_property
    def _hosts_addresses(self) -> set[Cidr]:
        return {address for _, address in self._hosts_interfaces}

    def _send(self, address: Cidr, to: str | None = None) -> bool:
        """Send one question, and return whether that worked. After a failure, which is only logged, none is sent."""
        if self._can_ask:
            try:
                self._prober.ask(address, to)
            except OSError as error:
                self._can_ask = False
                self._context.log.info(f"can't ask the LAN of {self.interface} who has {address.ip}: {error}")
        return self._can_ask

    def _wait_for_answers(self, addresses: Sequence[Cidr]) -> None:
        """Listen until a rival has answered for each of these addresses, or their time is up.

        The routers are sought only once somebody has answered, so that most ADDs send one frame for each address.
        """
        deadline = max((self._deadlines[address] for address in addresses), default=0)
        self._listen(deadline, until=lambda: all(map(self._suspects, addresses)))
        if any(map(self._suspects, addresses)):
            self.ask(self._router_signs)
            self._listen(max((self._deadlines[sign] for sign in self._router_signs), default=0))
            self._listen(deadline, until=lambda: all(map(self._suspects, addresses)))

    def _listen(self, deadline: float, until: Callable[[], bool] = lambda: False) -> None:
        """Gather answers until the deadline, on the monotonic clock, or until a condition holds."""
        while not until():
            seconds_left = deadline - time.monotonic()
            for answer in self._prober.receive(seconds_left):
                if answer.address in self._deadlines:
                    self._answers.setdefault(answer.address, []).append(answer)
            if seconds_left <= 0:
                return

    def _routers(self) -> set[str]:
        """The MACs that have shown themselves to be a router's."""
        answers = (answer for sign in self._router_signs for answer in self._answers.get(sign, ()))
        return {mac for answer in answers for mac in (answer.mac, answer.sender)}

    def _suspects(self, address: Cidr) -> list[str]:
        """The MACs that have been given for an address, but for what the host or a router has said."""
        ignored = {self._mac, *self._routers()}
        answers = self._answers.get(address, ())
        return [answer.mac for answer in answers if ignored.isdisjoint((answer.mac, answer.sender))]

    def _rival(self, address: Cidr) -> str | None:
        """The MAC of a rival that has answered for an address so far, or None."""
        for mac in self._suspects(address):
            if (address, mac) not in self._verdicts:
                self._verdicts[address, mac] = not self._is_last_holder(address, mac)
            if self._verdicts[address, mac]:
                return mac
        return None

    def _is_last_holder(self, address: Cidr, mac: str) -> bool:
        """Whether an answer with this MAC is only a cache's memory of an interface that has gone from this node.

        A reserved MAC moves with its workload, so it may be alive on another node. Then it answers questions that are
        sent to it, and not those that are sent to nobody's MAC. A cache treats both alike.
        """
        from ..records.last_holders import last_holder  # As a rule nobody answers.

        holder = self._holder or last_holder(address)
        if not holder or holder.mac != mac:
            return False
        if holder.drawn:
            return True
        nobody = f"02:{os.urandom(5).hex(':')}"
        return self._count_answers(address, mac, to=mac) <= self._count_answers(address, mac, to=nobody)

    def _count_answers(self, address: Cidr, mac: str, to: str) -> int:
        """Ask the MAC `to` several times who has an address, and return how many of the answers name `mac`."""
        before = self._suspects(address).count(mac)
        for _ in range(_REPEATS):
            self._send(address, to)
            self._listen(time.monotonic() + max(_SECONDS_FOR_EACH_REPEAT, self._seconds / _REPEATS))
        return self._suspects(address).count(mac) - before
