"""The guard: two classic BPF programs on the host end, which no firewall reload touches. Pure.

A filter has no state, and on the way in it runs before any redirect, so it can't tell a UDP reply from a request, nor
whether a port that isn't listed leads to one that is. So on the way in it sorts packets three ways. It drops what no
policy could pass. It passes what is plainly allowed. It hands the rest to the next filter, which marks it for our
firewall rules to judge: while those are gone, `barrier` blocks it.

On the way out it stops the host's SYN-ACK from a port that isn't allowed, unless our rules have stamped it. That keeps
TCP shut even on a kernel that can't have the barrier.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable

from ..records.link import LinkPlan
from ..spec.addresses import Cidr
from .policy import LOOPBACK, STAMP, allowed_ports, of_family, reachable, versions

# An instruction is a code, the distances to jump if true and if false, and a constant or a label. A text is a label.
Program = list[tuple[int, int, int, int | str] | str]

_WORD, _HALF, _BYTE, _HALF_AT_X, _BYTE_AT_X, _X_IS_HEADER_LENGTH = 0x20, 0x28, 0x30, 0x48, 0x50, 0xB1
_STORE, _FETCH, _AND, _RETURN = 0x02, 0x60, 0x54, 0x06
_JUMP, _IF_EQUAL, _IF_ABOVE, _IF_AT_LEAST, _IF_ANY_BIT = 0x05, 0x15, 0x25, 0x35, 0x45
_SET_X = 0x01
_CONTINUE, _OK, _SHOT = 0xFFFFFFFF, 0, 2
_PASS, _ALLOWED, _DROP = "pass to the next filter", "skip the next filter", "drop"

# Offsets in a frame, by IP version, and that of the packet's mark.
_ETHER_TYPE, _IP, _MARK = 12, 14, 0xFFFFF000 + 20
_PROTOCOL, _SOURCE, _DESTINATION = {4: 23, 6: 20}, {4: 26, 6: 22}, {4: 30, 6: 38}
_FRAGMENT_V4, _AFTER_V6 = 20, 54
_ETHER_TYPES, _ARP = {4: 0x0800, 6: 0x86DD}, 0x0806
_TCP, _FRAGMENT_V6, _OTHER_REPLIES = 6, 44, (1, 17, 58, 132)  # Those are ICMP, UDP, ICMPv6 and SCTP.
_TCP_FLAGS, _SYN, _SYN_ACK = 13, 0x02, 0x12
_UDP, _DESTINATION_PORT, _PLAIN_V4 = 17, 2, 0x45  # The last is the first byte of an IPv4 header with no options.
_ICMP, _ECHO_REPLY = {4: 1, 6: 58}, {4: 0, 6: 129}


def ingress(plan: LinkPlan) -> bytes:
    """From the container: only from its primary addresses, and only to what it may dial."""

    def family(version: int) -> Program:
        own, dialled = f"own {version}", f"dialled {version}"
        return [
            *_load(_SOURCE, version),
            *_if_in(of_family(plan.container, version), own),
            _do(_JUMP, _DROP),
            own,
            *_load(_DESTINATION, version),
            *_if_in(of_family([LOOPBACK], version), _DROP),
            *_if_in(reachable(plan, version), _ALLOWED if plan.allow is None else dialled),
            *(_replies(version) if plan.keeps_client else [_do(_JUMP, _DROP)]),
            dialled,
            *_by_protocol(plan, version),
        ]

    program = [*_by_family(plan, family), "tcp"]
    # Only a bare SYN can open a connection. All else belongs to one that is open, or gets a reset.
    program += [_do(_BYTE_AT_X, _IP + _TCP_FLAGS), _do(_AND, _SYN_ACK), *_unless_equal(_SYN, _ALLOWED)]
    for protocol in ("tcp", "udp"):
        program += [f"{protocol} port", _do(_HALF_AT_X, _IP + _DESTINATION_PORT)]
        program += [*_if_allowed(plan, protocol, _OK), _do(_JUMP, _PASS)]
    return _assemble(program)


def egress(plan: LinkPlan) -> bytes:
    """To the container: unless our rules marked it, only from what it may dial, and no SYN-ACK but from `allow`."""

    def family(version: int) -> Program:
        known = f"known {version}"
        return [
            *_load(_SOURCE, version),
            *_if_in(reachable(plan, version), known),
            _do(_JUMP, _DROP),
            known,
            *([_do(_JUMP, _PASS)] if plan.allow is None else _syn_acks(version)),
        ]

    program = [_do(_WORD, _MARK), *_if(_IF_EQUAL, STAMP, _PASS), *_by_family(plan, family), "port"]
    return _assemble([*program, *_if_allowed(plan, "tcp", _CONTINUE)])


def fits(plan: LinkPlan) -> bool:
    """Whether the kernel takes programs of their length."""
    return max(len(ingress(plan)), len(egress(plan))) <= 8 * 4096


def _by_family(plan: LinkPlan, family: Callable[[int], Program]) -> Program:
    program = [_do(_HALF, _ETHER_TYPE), *_if(_IF_EQUAL, _ARP, _PASS)]
    for version in versions(plan):
        program += _if(_IF_EQUAL, _ETHER_TYPES[version], f"IPv{version}")
    program.append(_do(_JUMP, _DROP))
    for version in versions(plan):
        program += [f"IPv{version}", *family(version)]
    return program


def _by_protocol(plan: LinkPlan, version: int) -> Program:
    """Go on at "tcp" or "udp port", with the IP header's length in X. Whatever is unusual is left to our rules.

    The first fragment of a UDP datagram has its port, and the whole datagram gets that fragment's mark.
    """
    whole, first_fragment = f"whole {version}", f"first fragment {version}"
    if version == 4:
        program = [_do(_BYTE, _IP), *_unless_equal(_PLAIN_V4, _PASS), _do(_SET_X, 20), _do(_HALF, _FRAGMENT_V4)]
        program += [*_if(_IF_ANY_BIT, 0x1FFF, _PASS), *_if(_IF_ANY_BIT, 0x2000, first_fragment), _do(_JUMP, whole)]
        program += [first_fragment, _do(_BYTE, _PROTOCOL[4])]
    else:
        program = [_do(_SET_X, 40), _do(_BYTE, _PROTOCOL[6]), *_unless_equal(_FRAGMENT_V6, whole), _do(_SET_X, 48)]
        program += [_do(_HALF, _AFTER_V6 + 2), *_if(_IF_ANY_BIT, 0xFFF8, _PASS), _do(_BYTE, _AFTER_V6)]
    program += [*_if(_IF_EQUAL, _UDP, "udp port"), _do(_JUMP, _PASS), whole, _do(_BYTE, _PROTOCOL[version])]
    program += [*_if(_IF_EQUAL, _TCP, "tcp"), *_if(_IF_EQUAL, _UDP, "udp port"), *_unless_equal(_ICMP[version], _PASS)]
    if "icmp" in (plan.allow or ()):
        return [*program, _do(_JUMP, _ALLOWED)]
    return [*program, _do(_BYTE_AT_X, _IP), *_if(_IF_EQUAL, _ECHO_REPLY[version], _ALLOWED), _do(_JUMP, _PASS)]


def _if_allowed(plan: LinkPlan, protocol: str, verdict: int) -> Program:
    """End with the verdict if the port that has just been loaded is in `allow`."""
    program: Program = []
    for first, last in allowed_ports(plan, protocol):
        program += [(_IF_AT_LEAST, 0, 2, first), (_IF_ABOVE, 1, 0, last), _do(_RETURN, verdict)]
    return program


def _replies(version: int) -> Program:
    """Real clients can be anywhere, so pass all that can't open a TCP connection. A fragment could hide its flags."""
    program = [_do(_BYTE, _PROTOCOL[version]), *_if(_IF_EQUAL, _TCP, f"tcp {version}")]
    if version == 6:
        program += [(_IF_EQUAL, 0, 1, _FRAGMENT_V6), _do(_BYTE, _AFTER_V6)]
    program += [step for protocol in _OTHER_REPLIES for step in _if(_IF_EQUAL, protocol, _PASS)]
    program += [_do(_JUMP, _DROP), f"tcp {version}"]
    if version == 4:
        program += [_do(_HALF, _FRAGMENT_V4), *_if(_IF_ANY_BIT, 0x3FFF, _DROP)]
    return [*program, *_load_syn_and_ack(version), *_if(_IF_EQUAL, _SYN, _DROP), _do(_JUMP, _PASS)]


def _syn_acks(version: int) -> Program:
    """Pass all else, and go on with the source port."""
    program = [_do(_BYTE, _PROTOCOL[version]), *_unless_equal(_TCP, _PASS)]
    if version == 4:
        program += [_do(_HALF, _FRAGMENT_V4), *_if(_IF_ANY_BIT, 0x1FFF, _PASS)]
    port = _do(_HALF_AT_X, _IP) if version == 4 else _do(_HALF, _AFTER_V6)
    return [*program, *_load_syn_and_ack(version), *_unless_equal(_SYN_ACK, _PASS), port, _do(_JUMP, "port")]


def _load_syn_and_ack(version: int) -> Program:
    if version == 4:
        return [_do(_X_IS_HEADER_LENGTH, _IP), _do(_BYTE_AT_X, _IP + _TCP_FLAGS), _do(_AND, _SYN_ACK)]
    return [_do(_BYTE, _AFTER_V6 + _TCP_FLAGS), _do(_AND, _SYN_ACK)]


def _load(offsets: dict[int, int], version: int) -> Program:
    """An address, into the scratch words."""
    words = range(1 if version == 4 else 4)
    return [step for word in words for step in (_do(_WORD, offsets[version] + 4 * word), _do(_STORE, word))]


def _if_in(cidrs: Iterable[Cidr], label: str) -> Program:
    program: Program = []
    for cidr in cidrs:
        test: Program = [_do(_JUMP, label)]
        for word in reversed(range((cidr.prefix + 31) // 32)):
            spare = max(0, 32 * (word + 1) - cidr.prefix)
            masking = [_do(_AND, 0xFFFFFFFF >> spare << spare)] if spare else []
            wanted = int.from_bytes(cidr.packed[4 * word : 4 * word + 4], "big") >> spare << spare
            test = [_do(_FETCH, word), *masking, (_IF_EQUAL, 0, len(test), wanted), *test]
        program += test
    return program


def _do(code: int, constant: int | str) -> tuple[int, int, int, int | str] | str:
    return code, 0, 0, constant


def _if(condition: int, constant: int, label: str) -> Program:
    """A conditional jump reaches only 255 instructions, so it steps over a plain one."""
    return [(condition, 0, 1, constant), _do(_JUMP, label)]


def _unless_equal(constant: int, label: str) -> Program:
    return [(_IF_EQUAL, 1, 0, constant), _do(_JUMP, label)]


def _assemble(program: Program) -> bytes:
    """What runs off the end is dropped."""
    places: dict[str, int] = {}
    steps: list[tuple[int, int, int, int | str]] = []
    endings = (_DROP, _do(_RETURN, _SHOT), _PASS, _do(_RETURN, _CONTINUE), _ALLOWED, _do(_RETURN, _OK))
    for item in (*program, *endings):
        if isinstance(item, str):
            places[item] = len(steps)
        else:
            steps.append(item)
    return b"".join(
        struct.pack("=HBBI", code, yes, no, places[constant] - place - 1 if isinstance(constant, str) else constant)
        for place, (code, yes, no, constant) in enumerate(steps)
    )
