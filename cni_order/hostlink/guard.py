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
from ..spec.addresses import IPV4_LOOPBACK, Cidr
from .policy import STAMP, allowed_ports, of_family, reachable, versions

# An instruction is a code, the distances to jump if true and if false, and a constant or the label to jump to.
Instruction = tuple[int, int, int, int | str]
# A text in a program is a label for the instruction that follows it.
Program = list[Instruction | str]

# Instruction codes, from <linux/filter.h>. The machine has an accumulator, a register X, and scratch words.
_LOAD_WORD = 0x20  # BPF_LD | BPF_W | BPF_ABS
_LOAD_HALF = 0x28  # BPF_LD | BPF_H | BPF_ABS
_LOAD_BYTE = 0x30  # BPF_LD | BPF_B | BPF_ABS
_HALF_AT_X = 0x48  # BPF_LD | BPF_H | BPF_IND
_BYTE_AT_X = 0x50  # BPF_LD | BPF_B | BPF_IND
_SET_X = 0x01  # BPF_LDX | BPF_IMM
_X_IS_HEADER_LENGTH = 0xB1  # BPF_LDX | BPF_B | BPF_MSH
_STORE = 0x02  # BPF_ST
_FETCH = 0x60  # BPF_LD | BPF_MEM
_AND = 0x54  # BPF_ALU | BPF_AND
_JUMP = 0x05  # BPF_JMP | BPF_JA
_IF_EQUAL = 0x15  # BPF_JMP | BPF_JEQ
_IF_ABOVE = 0x25  # BPF_JMP | BPF_JGT
_IF_AT_LEAST = 0x35  # BPF_JMP | BPF_JGE
_IF_ANY_BIT = 0x45  # BPF_JMP | BPF_JSET
_RETURN = 0x06  # BPF_RET
_INSTRUCTION = struct.Struct("=HBBI")  # struct sock_filter
_BPF_MAXINSNS = 4096

# Verdicts, from <linux/pkt_cls.h>, and the labels of the instructions that return them.
_TC_ACT_UNSPEC = 0xFFFFFFFF
_TC_ACT_OK = 0
_TC_ACT_SHOT = 2
_PASS = "pass to the next filter"
_ALLOWED = "skip the next filter"
_DROP = "drop"

# Offsets in a frame, some of them by IP version.
_ETHER_TYPE = 12
_IP = 14
_PROTOCOL = {4: 23, 6: 20}
_SOURCE = {4: 26, 6: 22}
_DESTINATION = {4: 30, 6: 38}
_FRAGMENT_V4 = 20
_AFTER_V6 = 54
_MARK = 0xFFFFF000 + 20  # SKF_AD_OFF + SKF_AD_MARK, which stands for the packet's mark.

# Offsets in a TCP or UDP header.
_DESTINATION_PORT = 2
_TCP_FLAGS = 13

# Values of those fields.
_ETHER_TYPES = {4: 0x0800, 6: 0x86DD}
_ARP = 0x0806
_PLAIN_V4 = 0x45  # The first byte of an IPv4 header with no options.
_OFFSET_V4 = 0x1FFF  # A fragment's offset, which is zero for the first.
_MORE_FRAGMENTS_V4 = 0x2000
_OFFSET_V6 = 0xFFF8
_TCP = 6
_UDP = 17
_FRAGMENT_V6 = 44
_SCTP = 132
_ICMP = {4: 1, 6: 58}
_OTHER_REPLIES = (_ICMP[4], _UDP, _ICMP[6], _SCTP)
_ECHO_REPLY = {4: 0, 6: 129}
_SYN = 0x02
_SYN_ACK = 0x12


def ingress(plan: LinkPlan) -> bytes:
    """The assembled filter for packets from the container: only from its primary addresses, to what it may dial."""

    def family(version: int) -> Program:
        """The instructions that pass or drop a packet of one IP version that the container has sent."""
        from_primary = f"from primary {version}"
        dialled = f"dialled {version}"
        to_elsewhere: Program = _pass_only_replies(version) if plan.keeps_client else [_do(_JUMP, _DROP)]
        return [
            *_store_address(_SOURCE, version),
            *_if_in(of_family(plan.container, version), from_primary),
            _do(_JUMP, _DROP),
            from_primary,
            *_store_address(_DESTINATION, version),
            *_if_in(of_family([IPV4_LOOPBACK], version), _DROP),
            *_if_in(reachable(plan, version), _ALLOWED if plan.allow is None else dialled),
            *to_elsewhere,
            dialled,
            *_by_protocol(plan, version),
        ]

    program = [*_by_family(plan, family), "tcp"]
    # Only a bare SYN can open a connection. All else belongs to one that is open, or gets a reset.
    program += [_do(_BYTE_AT_X, _IP + _TCP_FLAGS), _do(_AND, _SYN_ACK), *_unless_equal(_SYN, _ALLOWED)]
    for protocol in ("tcp", "udp"):
        program += [f"{protocol} port", _do(_HALF_AT_X, _IP + _DESTINATION_PORT)]
        program += [*_return_if_allowed(plan, protocol, _TC_ACT_OK), _do(_JUMP, _PASS)]
    return _assemble(program)


def egress(plan: LinkPlan) -> bytes:
    """The assembled filter for packets to the container.

    Unless our rules have stamped a packet, it must be from an address that the container may dial, and a SYN-ACK must
    be from a port in `allow`.
    """

    def family(version: int) -> Program:
        """The instructions that pass or drop a packet of one IP version that is on its way to the container."""
        known = f"known {version}"
        from_known: Program = [_do(_JUMP, _PASS)] if plan.allow is None else _pass_all_but_syn_acks(version)
        return [
            *_store_address(_SOURCE, version),
            *_if_in(reachable(plan, version), known),
            _do(_JUMP, _DROP),
            known,
            *from_known,
        ]

    program = [_do(_LOAD_WORD, _MARK), *_if(_IF_EQUAL, STAMP, _PASS), *_by_family(plan, family), "port"]
    return _assemble([*program, *_return_if_allowed(plan, "tcp", _TC_ACT_UNSPEC)])


def fits(plan: LinkPlan) -> bool:
    """Whether both of a plan's filters are short enough for the kernel to take."""
    return max(len(ingress(plan)), len(egress(plan))) <= _BPF_MAXINSNS * _INSTRUCTION.size


def _by_family(plan: LinkPlan, family: Callable[[int], Program]) -> Program:
    """Code that passes ARP, runs `family(version)` for each IP version that the link carries, and drops the rest."""
    program = [_do(_LOAD_HALF, _ETHER_TYPE), *_if(_IF_EQUAL, _ARP, _PASS)]
    for version in versions(plan):
        program += _if(_IF_EQUAL, _ETHER_TYPES[version], f"IPv{version}")
    program.append(_do(_JUMP, _DROP))
    for version in versions(plan):
        program += [f"IPv{version}", *family(version)]
    return program


def _by_protocol(plan: LinkPlan, version: int) -> Program:
    """Code that jumps to "tcp" or "udp port" with the IP header's length in X, and judges ICMP itself.

    Whatever is unusual is left to our rules.
    """
    whole = f"whole {version}"
    program = [
        *_load_first_fragments_protocol(version, whole),
        # The first fragment of a UDP datagram has its port, and the whole datagram gets that fragment's mark.
        *_if(_IF_EQUAL, _UDP, "udp port"),
        _do(_JUMP, _PASS),
        whole,
        _do(_LOAD_BYTE, _PROTOCOL[version]),
        *_if(_IF_EQUAL, _TCP, "tcp"),
        *_if(_IF_EQUAL, _UDP, "udp port"),
        *_unless_equal(_ICMP[version], _PASS),
    ]
    if plan.allow and "icmp" in plan.allow:
        return [*program, _do(_JUMP, _ALLOWED)]
    return [*program, _do(_BYTE_AT_X, _IP), *_if(_IF_EQUAL, _ECHO_REPLY[version], _ALLOWED), _do(_JUMP, _PASS)]


def _load_first_fragments_protocol(version: int, whole: str) -> Program:
    """Code that puts the IP header's length in X, and goes on with the protocol loaded only for a first fragment.

    A packet that is no fragment jumps to the label `whole`. A later fragment, or one with IPv4 options, is passed.
    """
    if version == 4:
        return [
            _do(_LOAD_BYTE, _IP),
            *_unless_equal(_PLAIN_V4, _PASS),
            _do(_SET_X, 20),
            _do(_LOAD_HALF, _FRAGMENT_V4),
            *_if(_IF_ANY_BIT, _OFFSET_V4, _PASS),
            *_if(_IF_ANY_BIT, _MORE_FRAGMENTS_V4, "first fragment"),
            _do(_JUMP, whole),
            "first fragment",
            _do(_LOAD_BYTE, _PROTOCOL[4]),
        ]
    return [
        _do(_SET_X, 40),
        _do(_LOAD_BYTE, _PROTOCOL[6]),
        *_unless_equal(_FRAGMENT_V6, whole),
        _do(_SET_X, 48),
        _do(_LOAD_HALF, _AFTER_V6 + 2),
        *_if(_IF_ANY_BIT, _OFFSET_V6, _PASS),
        _do(_LOAD_BYTE, _AFTER_V6),
    ]


def _return_if_allowed(plan: LinkPlan, protocol: str, verdict: int) -> Program:
    """Code that ends with the verdict if the port that has just been loaded is in `allow`."""
    program: Program = []
    for first, last in allowed_ports(plan, protocol):
        program += [(_IF_AT_LEAST, 0, 2, first), (_IF_ABOVE, 1, 0, last), _do(_RETURN, verdict)]
    return program


def _pass_only_replies(version: int) -> Program:
    """Code that passes TCP other than a bare SYN, and UDP, ICMP and SCTP, and drops all else.

    It is for replies to real clients, who can be anywhere. A TCP fragment is dropped, as it could hide its flags.
    """
    program = [_do(_LOAD_BYTE, _PROTOCOL[version]), *_if(_IF_EQUAL, _TCP, f"tcp {version}")]
    if version == 6:
        program += [(_IF_EQUAL, 0, 1, _FRAGMENT_V6), _do(_LOAD_BYTE, _AFTER_V6)]
    program += [step for protocol in _OTHER_REPLIES for step in _if(_IF_EQUAL, protocol, _PASS)]
    program += [_do(_JUMP, _DROP), f"tcp {version}"]
    if version == 4:
        program += [_do(_LOAD_HALF, _FRAGMENT_V4), *_if(_IF_ANY_BIT, _MORE_FRAGMENTS_V4 | _OFFSET_V4, _DROP)]
    return [*program, *_load_syn_and_ack(version), *_if(_IF_EQUAL, _SYN, _DROP), _do(_JUMP, _PASS)]


def _pass_all_but_syn_acks(version: int) -> Program:
    """Code that passes every packet but a SYN-ACK, for which it loads the source port and jumps to "port"."""
    program = [_do(_LOAD_BYTE, _PROTOCOL[version]), *_unless_equal(_TCP, _PASS)]
    if version == 4:
        program += [_do(_LOAD_HALF, _FRAGMENT_V4), *_if(_IF_ANY_BIT, _OFFSET_V4, _PASS)]
    port = _do(_HALF_AT_X, _IP) if version == 4 else _do(_LOAD_HALF, _AFTER_V6)
    return [*program, *_load_syn_and_ack(version), *_unless_equal(_SYN_ACK, _PASS), port, _do(_JUMP, "port")]


def _load_syn_and_ack(version: int) -> Program:
    """Code that loads a TCP packet's flags, with all but SYN and ACK cleared."""
    if version == 4:
        return [_do(_X_IS_HEADER_LENGTH, _IP), _do(_BYTE_AT_X, _IP + _TCP_FLAGS), _do(_AND, _SYN_ACK)]
    return [_do(_LOAD_BYTE, _AFTER_V6 + _TCP_FLAGS), _do(_AND, _SYN_ACK)]


def _store_address(offsets: dict[int, int], version: int) -> Program:
    """Code that copies an address, from its offset for this IP version, into the scratch words."""
    words = range(1 if version == 4 else 4)
    return [step for word in words for step in (_do(_LOAD_WORD, offsets[version] + 4 * word), _do(_STORE, word))]


def _if_in(cidrs: Iterable[Cidr], label: str) -> Program:
    """Code that jumps to the label if the address in the scratch words is in one of the networks."""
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


def _do(code: int, constant: int | str) -> Instruction | str:
    """One instruction that isn't a conditional jump."""
    return code, 0, 0, constant


def _if(condition: int, constant: int, label: str) -> Program:
    """Code that jumps to the label if the condition holds between the accumulator and the constant.

    A conditional jump reaches only 255 instructions, so it is one that steps over a plain jump.
    """
    return [(condition, 0, 1, constant), _do(_JUMP, label)]


def _unless_equal(constant: int, label: str) -> Program:
    """Code that jumps to the label if the accumulator differs from the constant."""
    return [(_IF_EQUAL, 1, 0, constant), _do(_JUMP, label)]


def _assemble(program: Program) -> bytes:
    """A program as the bytes that the kernel takes, with its labels resolved. What runs off its end is dropped."""
    places: dict[str, int] = {}
    steps: list[Instruction] = []
    endings = (
        _DROP,
        _do(_RETURN, _TC_ACT_SHOT),
        _PASS,
        _do(_RETURN, _TC_ACT_UNSPEC),
        _ALLOWED,
        _do(_RETURN, _TC_ACT_OK),
    )
    for item in (*program, *endings):
        if isinstance(item, str):
            places[item] = len(steps)
        else:
            steps.append(item)
    packed = []
    for place, (code, if_true, if_false, constant) in enumerate(steps):
        operand = places[constant] - place - 1 if isinstance(constant, str) else constant
        packed.append(_INSTRUCTION.pack(code, if_true, if_false, operand))
    return b"".join(packed)
