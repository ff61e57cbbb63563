"""Netlink attributes as bytes, for reading many messages quickly and for calls that can't afford pyroute2."""

from __future__ import annotations

import struct

_HEAD = struct.Struct("=HH")
_KIND = 0x3FFF  # The two bits above say how the value is laid out.


def attribute(kind: int, value: bytes | str | int) -> bytes:
    """Text ends with NUL, and a number has 32 bits in this machine's order."""
    if isinstance(value, str):
        value = value.encode(errors="surrogateescape") + b"\0"
    elif isinstance(value, int):
        value = struct.pack("=I", value)
    return _HEAD.pack(_HEAD.size + len(value), kind) + value + bytes(-len(value) % 4)


def attributes(data: bytes, offset: int = 0) -> dict[int, bytes]:
    found = {}
    while offset + _HEAD.size <= len(data):
        length, kind = _HEAD.unpack_from(data, offset)
        found[kind & _KIND] = data[offset + _HEAD.size : offset + length]
        offset += max(_HEAD.size, (length + 3) & ~3)
    return found


def values(data: bytes) -> list[bytes]:
    """Those of a list, whose attributes are all of one kind."""
    found, offset = [], 0
    while offset + _HEAD.size <= len(data):
        length, _ = _HEAD.unpack_from(data, offset)
        found.append(data[offset + _HEAD.size : offset + length])
        offset += max(_HEAD.size, (length + 3) & ~3)
    return found


def text(value: bytes | None) -> str:
    return (value or b"").partition(b"\0")[0].decode(errors="surrogateescape")


def number(value: bytes | None) -> int:
    return int(struct.unpack("=I", value)[0]) if value else 0
