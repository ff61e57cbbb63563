"""Asking a LAN who has an address, through an interface of the host that needs no address of its own."""

from __future__ import annotations

import _socket
import _thread
import select
import struct
import time
from array import array
from contextlib import suppress

from ..spec.addresses import Cidr
from ..spec.value import value
from .lan_messages import ADVERTISEMENT, ETHER_TYPES, ICMPV6, IPV6_HEADER, probe, stated_holder
from .rtmessages import packed_mac

_SO_ATTACH_FILTER = 26
_SO_RCVBUFFORCE = 33
_LONGEST_ANSWER = 128
# The socket also gets the answers to every other ADD's questions. If they filled it, ours would be lost.
_BUFFER_BYTES = 8 << 20
_MOST_FRAMES_AT_ONCE = 20_000  # About a full buffer. A flood must not keep the caller for ever.
# A classic BPF program, each instruction as its code, its jumps if true and if false, and its operand.
_ONLY_ADVERTISEMENTS = (
    (0x30, 0, 0, 6),  # Load the byte that names the next header.
    (0x15, 0, 3, ICMPV6),
    (0x30, 0, 0, IPV6_HEADER.size),  # Load the message's type.
    (0x15, 0, 1, ADVERTISEMENT),
    (0x06, 0, 0, _LONGEST_ANSWER),  # Accept.
    (0x06, 0, 0, 0),  # Drop.
)


@value
class Answer:
    """A frame that says that `mac` has `address`. Its `sender` is another MAC if a proxy has spoken for that one."""

    address: Cidr
    mac: str
    sender: str


class Prober:
    """Packet sockets on one interface of this thread's netns, each opened when its IP version is first asked about."""

    def __init__(self, interface: str, mac: str) -> None:
        """Prepare to ask through the interface of this name, which has this MAC."""
        self._interface = interface
        self._mac = packed_mac(mac)
        self._sockets: dict[int, _socket.socket] = {}
        self._poller = select.poll()

    def ask(self, address: Cidr, to: str | None = None) -> None:
        """Ask the whole LAN who has an address, or only the MAC `to`. Raises OSError if that can't be sent."""
        version = address.version
        if version not in self._sockets:
            self._open(version)
        destination, payload = probe(self._mac, address, packed_mac(to) if to else None)
        self._sockets[version].sendto(payload, (self._interface, ETHER_TYPES[version], 0, 0, destination))

    def _open(self, version: int) -> None:
        """Open the socket for one IP version. It gets none of the host's other traffic."""
        # It has no protocol until it is bound, since changing that would take a grace period of the kernel's.
        endpoint = _socket.socket(_socket.AF_PACKET, _socket.SOCK_DGRAM | _socket.SOCK_NONBLOCK)
        self._sockets[version] = endpoint
        with suppress(PermissionError):  # In a user namespace it keeps the usual size.
            endpoint.setsockopt(_socket.SOL_SOCKET, _SO_RCVBUFFORCE, _BUFFER_BYTES)
        if version == 6:
            program = array("B", b"".join(struct.pack("HBBI", *step) for step in _ONLY_ADVERTISEMENTS))
            description = struct.pack("HP", len(_ONLY_ADVERTISEMENTS), program.buffer_info()[0])
            endpoint.setsockopt(_socket.SOL_SOCKET, _SO_ATTACH_FILTER, description)
        endpoint.bind((self._interface, ETHER_TYPES[version]))
        self._poller.register(endpoint, select.POLLIN)

    def receive(self, seconds: float) -> list[Answer]:
        """The answers that have come since the last call. If no frame has, this waits up to `seconds` for one."""
        if seconds >= 0.001:
            self._poller.poll(int(seconds * 1000))
        elif seconds > 0:  # `poll` would round that up to a millisecond.
            time.sleep(seconds)
        answers = []
        for version, endpoint in self._sockets.items():
            with suppress(OSError):  # There are no more, or the interface has gone down.
                for _ in range(_MOST_FRAMES_AT_ONCE):
                    payload, (_, _, packet_type, _, sender) = endpoint.recvfrom(_LONGEST_ANSWER)
                    stated = stated_holder(version, payload if version == 4 else payload[IPV6_HEADER.size :])
                    if stated and packet_type != _socket.PACKET_OTHERHOST:  # Such a frame may be another VLAN's.
                        address, mac = stated
                        answers.append(Answer(address, mac or sender.hex(":"), sender.hex(":")))
        return answers

    def close(self) -> None:
        """Close the sockets. The next question opens them again.

        The kernel keeps whoever closes a packet socket for up to 20 ms, so threads do it while the caller goes on.
        """
        while self._sockets:
            _, endpoint = self._sockets.popitem()
            started = _thread.allocate_lock()
            started.acquire()
            with suppress(RuntimeError):  # With no thread to be had, the socket is closed here as it is dropped.
                _thread.start_new_thread(_close, (endpoint, started))
                started.acquire()  # Otherwise our next child might inherit the socket, and be the one to close it.
        self._poller = select.poll()


def _close(endpoint: _socket.socket, started: _thread.LockType) -> None:
    """Release the lock `started`, and close the socket."""
    started.release()
    endpoint.close()
