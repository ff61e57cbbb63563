"""Asking a LAN who has an address, through an interface of the host that needs no address of its own."""

from __future__ import annotations

import _socket
import select
import struct
import time
from array import array
from contextlib import suppress

from ..spec.addresses import Cidr, packed_mac
from ..spec.value import value
from .background import Task
from .lan_messages import ADVERTISEMENT, ETHER_TYPES, ICMPV6, IPV6_HEADER, probe, stated_holder

_SO_ATTACH_FILTER = 26
_SO_RCVBUFFORCE = 33
_LONGEST_ANSWER = 128
# The socket also gets the answers to every other ADD's questions. If they filled it, ours would be lost.
_BUFFER_BYTES = 8 << 20
_MOST_FRAMES_AT_ONCE = 20_000  # About a full buffer. A flood must not keep the caller for ever.
_ETH_P_ALL = 3
# <linux/filter.h>: the codes of classic BPF, and the offsets at which it finds what the kernel knows of a frame.
_LOAD_WORD, _LOAD_BYTE, _IF_EQUAL, _IF_AT_LEAST, _IF_ANY_BIT, _RETURN = 0x20, 0x30, 0x15, 0x35, 0x45, 0x06
_PROTOCOL, _PACKET_TYPE, _VLAN_TAG, _HAS_VLAN_TAG = 0xFFFFF000, 0xFFFFF004, 0xFFFFF02C, 0xFFFFF030
# Each instruction is its code, how many to skip if it is true and if it is false, and its operand.
_ONLY_ANSWERS = (
    (_LOAD_WORD, 0, 0, _PACKET_TYPE),
    (_IF_AT_LEAST, 12, 0, _socket.PACKET_OTHERHOST),  # It is for another machine, or on its way out.
    (_LOAD_WORD, 0, 0, _HAS_VLAN_TAG),
    (_IF_EQUAL, 2, 0, 0),
    (_LOAD_WORD, 0, 0, _VLAN_TAG),
    (_IF_ANY_BIT, 8, 0, 0xFFF),  # It is another VLAN's.
    (_LOAD_WORD, 0, 0, _PROTOCOL),
    (_IF_EQUAL, 5, 0, ETHER_TYPES[4]),
    (_IF_EQUAL, 0, 5, ETHER_TYPES[6]),
    (_LOAD_BYTE, 0, 0, 6),  # The type of the next header.
    (_IF_EQUAL, 0, 3, ICMPV6),
    (_LOAD_BYTE, 0, 0, IPV6_HEADER.size),  # The type of the message.
    (_IF_EQUAL, 0, 1, ADVERTISEMENT),
    (_RETURN, 0, 0, _LONGEST_ANSWER),  # Accept.
    (_RETURN, 0, 0, 0),  # Drop.
)


@value
class Answer:
    """A frame that says that `mac` has `address`. Its `sender` is another MAC if a proxy has spoken for that one."""

    address: Cidr
    mac: str
    sender: str


class Prober:
    """A packet socket on one interface of this thread's netns, which is opened for the first question.

    One serves both IP versions, since closing each takes a grace period of the kernel's.
    """

    def __init__(self, interface: str, mac: str) -> None:
        """Prepare to ask through the interface of this name, which has this MAC."""
        self._interface = interface
        self._mac = packed_mac(mac)
        self._socket: _socket.socket | None = None

    def ask(self, address: Cidr, to: str | None = None) -> None:
        """Ask the whole LAN who has an address, or only the MAC `to`. Raises OSError if that can't be sent."""
        endpoint = self._socket or self._open()
        destination, payload = probe(self._mac, address, packed_mac(to) if to else None)
        endpoint.sendto(payload, (self._interface, ETHER_TYPES[address.version], 0, 0, destination))

    def _open(self) -> _socket.socket:
        """Open the socket, and return it. It gets ARP and neighbour advertisements, and no other traffic."""
        # It has no protocol until it is bound, so nothing arrives before the filter stands.
        self._socket = endpoint = _socket.socket(_socket.AF_PACKET, _socket.SOCK_DGRAM | _socket.SOCK_NONBLOCK)
        with suppress(PermissionError):  # In a user namespace it keeps the usual size.
            endpoint.setsockopt(_socket.SOL_SOCKET, _SO_RCVBUFFORCE, _BUFFER_BYTES)
        program = array("B", b"".join(struct.pack("HBBI", *instruction) for instruction in _ONLY_ANSWERS))
        description = struct.pack("HP", len(_ONLY_ANSWERS), program.buffer_info()[0])
        endpoint.setsockopt(_socket.SOL_SOCKET, _SO_ATTACH_FILTER, description)
        endpoint.bind((self._interface, _ETH_P_ALL))
        return endpoint

    def receive(self, seconds: float) -> list[Answer]:
        """The answers that have come since the last call. If no frame has, this waits up to `seconds` for one."""
        poller = select.poll()
        if self._socket:
            poller.register(self._socket, select.POLLIN)
        if seconds >= 0.001:
            poller.poll(int(seconds * 1000))
        elif seconds > 0:  # `poll` would round that up to a millisecond.
            time.sleep(seconds)
        answers: list[Answer] = []
        if not self._socket:
            return answers
        with suppress(OSError):  # There are no more, or the interface has gone down.
            for _ in range(_MOST_FRAMES_AT_ONCE):
                payload, (_, ether_type, _, _, sender) = self._socket.recvfrom(_LONGEST_ANSWER)
                if ether_type == ETHER_TYPES[4]:
                    stated = stated_holder(4, payload)
                else:
                    stated = stated_holder(6, payload[IPV6_HEADER.size :])
                if stated:
                    address, mac = stated
                    answers.append(Answer(address, mac or sender.hex(":"), sender.hex(":")))
        return answers

    def close(self) -> None:
        """Close the socket. The next question opens it again.

        The kernel keeps whoever closes a packet socket for up to 20 ms, so a thread does it while the caller goes on.
        """
        endpoint, self._socket = self._socket, None
        if not endpoint:
            return
        with suppress(RuntimeError):  # With no thread to be had, the socket is closed here as it is dropped.
            Task(endpoint.close)  # It begins at once, or our next child might inherit the socket, and have to close it.
