"""The MAC that last had each address on this node. A switch or a router may go on answering with it for minutes.

The notes are the slots of one file under /run, so they never pile up. An address takes the slot of any other that ends
in the same twelve bits. A note that is lost, or can't be written, fails no call.
"""

from __future__ import annotations

import os
import struct
from contextlib import suppress

from ..config.chains import Chain
from ..host.folders import make_private_folder, open_file, open_regular
from ..known import plugins as known
from ..spec.addresses import Cidr
from ..spec.value import value
from .model import Record
from .store import RUN_FOLDER

_PATH = f"{RUN_FOLDER}/last-holders"
_SLOT = struct.Struct("17p18p?")  # The packed address, the MAC as text, and whether it was drawn.
_SLOTS_FOR_EACH_VERSION = 4096


@value
class LastHolder:
    """The MAC of a container's interface that is gone."""

    mac: str
    drawn: bool  # The kernel drew it at random. One that somebody chose may have moved to another node since.


def as_last_holder(record: Record, chain: Chain) -> LastHolder | None:
    """The interface of one of the record's chains, as its addresses' last holder. None if its result names none."""
    interface = chain.result.interface(chain.ifname) if chain.result else None
    if not interface:
        return None
    _, mac = record.inside.get(chain.ifname, (0, interface.mac))
    return LastHolder(mac, drawn=not chain.asks_for_a_mac(record.cni_args))


def note_last_holder(record: Record) -> None:
    """Note the MAC of each of the record's addresses that may be on a LAN."""
    for chain in record.chains:
        holder = as_last_holder(record, chain)
        if not holder or not (chain.has(known.ON_MASTERS_LAN) or chain.has(known.ON_A_BRIDGE)):
            continue
        with suppress(OSError):
            make_private_folder(RUN_FOLDER)
            with open(open_regular(_PATH, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW), "wb", buffering=0) as file:
                for address in chain.addresses:
                    note = _SLOT.pack(address.packed, holder.mac.encode(errors="replace"), holder.drawn)
                    os.pwrite(file.fileno(), note, _offset_of(address))


def last_holder(address: Cidr) -> LastHolder | None:
    """The container that last had this address on this node, if that is known."""
    with suppress(OSError, struct.error), open_file(_PATH) as file:
        packed, mac, drawn = _SLOT.unpack(os.pread(file.fileno(), _SLOT.size, _offset_of(address)))
        if packed == address.packed:
            return LastHolder(mac.decode(errors="replace"), drawn)
    return None


def _offset_of(address: Cidr) -> int:
    """Where the address's slot begins in the file."""
    slot = int.from_bytes(address.packed, "big") % _SLOTS_FOR_EACH_VERSION
    if address.version == 6:
        slot += _SLOTS_FOR_EACH_VERSION
    return slot * _SLOT.size
