"""The one eBPF program that we need, which gives a packet a mark. Classic BPF can read a mark, but not set one."""

from __future__ import annotations

import ctypes
import errno
import os
import resource
import struct
import sys
from functools import cache

# The number of the system call `bpf`, by the start of the machine's name. Newer architectures all have the last.
_SYSTEM_CALLS = (("x86_64", 321), ("ppc", 361), ("s390", 351), ("arm", 386), ("", 280))

# <linux/bpf.h> and <linux/pkt_cls.h>
_LOAD = 5  # BPF_PROG_LOAD
_TC_CLASSIFIER = 3  # BPF_PROG_TYPE_SCHED_CLS
_SET_REGISTER = 0xB7  # BPF_ALU64 | BPF_MOV | BPF_K
_STORE_WORD = 0x63  # BPF_STX | BPF_MEM | BPF_W
_EXIT = 0x95  # BPF_JMP | BPF_EXIT
_MARK_OFFSET = 8  # In struct __sk_buff, which register 1 points to.
_NEXT_FILTER = -1  # TC_ACT_UNSPEC


@cache
def marking_program(mark: int) -> int | None:
    """Load a tc program that gives each packet this mark, once, and return its descriptor.

    None if the kernel has no eBPF, or we may not use it.
    """
    program = b"".join(
        (
            _instruction(_SET_REGISTER, 2, constant=mark),
            _instruction(_STORE_WORD, 1, source=2, offset=_MARK_OFFSET),
            _instruction(_SET_REGISTER, 0, constant=_NEXT_FILTER),
            _instruction(_EXIT, 0),
        )
    )
    # Before Linux 5.11 all of root's programs together must fit into the caller's limit on locked memory.
    limits = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    try:
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
    except ValueError:  # We may not raise it, and the program may still fit.
        return _load(program)
    try:
        return _load(program)
    finally:
        resource.setrlimit(resource.RLIMIT_MEMLOCK, limits)


def _instruction(code: int, destination: int, *, source: int = 0, offset: int = 0, constant: int = 0) -> bytes:
    """Pack one eBPF instruction. `destination` and `source` are the numbers of registers."""
    registers = source << 4 | destination if sys.byteorder == "little" else destination << 4 | source
    return struct.pack("=BBhi", code, registers, offset, constant)


def _load(program: bytes) -> int | None:
    """Load a tc program into the kernel, and return its descriptor, or None if it is refused.

    Raises OSError if memory or descriptors have run out.
    """
    code = ctypes.create_string_buffer(program)
    licence = ctypes.create_string_buffer(b"Apache-2.0")
    request = struct.pack("=IIQQ", _TC_CLASSIFIER, len(program) // 8, ctypes.addressof(code), ctypes.addressof(licence))
    number = next(number for start, number in _SYSTEM_CALLS if os.uname().machine.startswith(start))
    descriptor: int = ctypes.CDLL(None, use_errno=True).syscall(number, _LOAD, request, len(request))
    if descriptor >= 0:
        return descriptor
    if (cause := ctypes.get_errno()) in (errno.ENOMEM, errno.EMFILE, errno.ENFILE):  # Another try may succeed.
        raise OSError(cause, os.strerror(cause))
    return None
