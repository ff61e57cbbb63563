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
_LOAD, _TC_CLASSIFIER = 5, 3
_SET_REGISTER, _STORE_WORD, _EXIT = 0xB7, 0x63, 0x95
_MARK_OFFSET, _NEXT_FILTER = 8, -1


@cache
def marking_program(mark: int) -> int | None:
    """The descriptor of a tc program that sets this mark. None if the kernel has no eBPF, or we may not use it."""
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
    registers = source << 4 | destination if sys.byteorder == "little" else destination << 4 | source
    return struct.pack("=BBhi", code, registers, offset, constant)


def _load(program: bytes) -> int | None:
    code, licence = ctypes.create_string_buffer(program), ctypes.create_string_buffer(b"Apache-2.0")
    request = struct.pack("=IIQQ", _TC_CLASSIFIER, len(program) // 8, ctypes.addressof(code), ctypes.addressof(licence))
    number = next(number for start, number in _SYSTEM_CALLS if os.uname().machine.startswith(start))
    descriptor: int = ctypes.CDLL(None, use_errno=True).syscall(number, _LOAD, request, len(request))
    if descriptor >= 0:
        return descriptor
    if (cause := ctypes.get_errno()) in (errno.ENOMEM, errno.EMFILE, errno.ENFILE):  # Another try may succeed.
        raise OSError(cause, os.strerror(cause))
    return None
