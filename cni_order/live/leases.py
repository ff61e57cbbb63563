"""host-local's leases: files named after an address, holding a container ID and an ifname."""

from __future__ import annotations

import errno
import fcntl
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

from ..host.folders import list_folder, open_file, open_regular
from ..objects.owner import Lease
from ..records.locks import wait_for
from ..spec.addresses import Cidr
from ..spec.errors import IO_FAILURE, TRY_AGAIN_LATER, CniError
from ..spec.parameters import is_name

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..config.ranges import LeaseRange


def read(folder: str, ip: str) -> Lease | None:
    """The lease of an address. None if there is no such file. One that can't be read has no `container_id`."""
    try:
        with open_file(f"{folder}/{ip}") as file:
            words = (file.read(65536) or b"").decode(errors="replace").split()
            written = os.fstat(file.fileno()).st_mtime
    except OSError as error:
        return None if error.errno in (errno.ENOENT, errno.ENAMETOOLONG) else Lease(folder, ip, None)
    if not words or not is_name(words[0]):  # A crash can leave zeros.
        return Lease(folder, ip, "", "", written)
    ifname = words[1] if len(words) > 1 else ""
    return Lease(folder, ip, words[0], ifname, written)


def in_folder(folder: str) -> list[Lease]:
    """Every lease of a network. Raises OSError if its folder can't be listed."""
    return list(filter(None, (read(folder, name) for name in list_folder(folder) if _is_address(name))))


def _is_address(name: str) -> bool:
    """Whether a file's name is an IP address."""
    try:
        return bool(Cidr.host(name))
    except ValueError:
        return False


def folders_in(root: str) -> list[str]:
    """The folder of each network under host-local's data folder, and any entry that can't be examined.

    Other files may stand beside them, such as the dhcp daemon's socket.
    """
    paths = (f"{root}/{name}" for name in list_folder(root) if is_name(name))
    return [path for path in paths if os.path.isdir(path) or not os.path.exists(path)]


def has_same_holder(lease: Lease | None, wanted: Lease) -> bool:
    """Whether a lease exists and names the wanted container, with the wanted ifname or none."""
    return bool(lease and lease.container_id == wanted.container_id and lease.ifname in (wanted.ifname, ""))


def restore(lease: Lease, timeout: float) -> None:
    """Write a lease's file under host-local's lock. Raises CniError if it is another container's, or unreadable.

    host-local's own ADD can't do this: it refuses an empty file, and an ID that still has another of its leases.
    """
    os.makedirs(lease.folder, 0o755, exist_ok=True)
    with _locked(lease.folder, timeout):
        current = read(lease.folder, lease.ip)
        if current and current.container_id != "" and not has_same_holder(current, lease):
            raise CniError(IO_FAILURE, f"{lease.path} is another container's, or can't be read")
        with open(open_regular(lease.path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW), "wb") as file:
            file.write(f"{lease.container_id}\r\n{lease.ifname}".encode())


def remove_unchanged(leases: Sequence[Lease], timeout: float) -> None:
    """Delete those of one folder's leases that are still as they were seen, under host-local's lock."""
    with _locked(leases[0].folder, timeout):
        for lease in leases:
            if read(lease.folder, lease.ip) == lease:
                os.unlink(lease.path)


@contextmanager
def _locked(folder: str, timeout: float) -> Iterator[None]:
    """Hold host-local's own lock on a folder, so that no lease is written or released in the block."""

    def try_to_lock() -> bool:
        """Take the lock if it is free, and return whether that worked."""
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    fd = os.open(f"{folder}/lock", os.O_RDONLY | os.O_CREAT | os.O_NONBLOCK, 0o640)
    try:
        if not wait_for(try_to_lock, timeout):
            raise CniError(TRY_AGAIN_LATER, f"waited {timeout:g} s for another program's lock on {folder}")
        yield
    finally:
        os.close(fd)


@contextmanager
def keeping_place_in_pool(folder: str, dictated: Collection[str], timeout: float) -> Iterator[None]:
    """Have host-local go on from where it was, after a block in which we tell it to give the `dictated` addresses.

    It notes the last address that it gave from each range set, and gives the next after that, so that an address which
    has just been freed rests for as long as possible. After a reserved one, which is in no other container's ranges, it
    would start again from its lowest. Losing the place harms nothing else, so no failure here fails the ADD.
    """
    before = _last_given(folder)
    try:
        yield
    finally:
        if any(address in dictated for address in _last_given(folder).values()):
            with suppress(OSError, CniError), _locked(folder, timeout):
                _put_back_notes(folder, dictated, before)


def _put_back_notes(folder: str, dictated: Collection[str], before: Mapping[str, str]) -> None:
    """Make each of host-local's notes that names a dictated address as it was `before`.

    A note that another ADD has moved on meanwhile is left as it is.
    """
    for path, address in _last_given(folder).items():
        if address not in dictated:
            continue
        if path in before:
            with open(open_regular(path, os.O_WRONLY | os.O_TRUNC | os.O_NOFOLLOW), "wb") as file:
                file.write(before[path].encode())
        else:
            os.unlink(path)


def is_leased(folder: str, address: Cidr) -> bool:
    return os.path.lexists(f"{folder}/{address.ip}")


def next_free(folder: str, range_set: int, ranges: Sequence[LeaseRange]) -> Iterator[Cidr]:
    """The addresses that host-local would give from these ranges, the set of this number, from its next choice on."""
    from ..config.ranges import in_leasing_order  # Every DEL loads this module, and none asks this.

    order = in_leasing_order(ranges, _last_given_from(folder, range_set))
    return (address for address in order if not is_leased(folder, address))


def _last_given_from(folder: str, range_set: int) -> Cidr | None:
    """The address that host-local gave last from the range set of this number. None if it has no valid note of that."""
    with suppress(OSError, ValueError), open_file(f"{folder}/last_reserved_ip.{range_set}") as file:
        return Cidr.host((file.read(64) or b"").decode())
    return None


def _last_given(folder: str) -> dict[str, str]:
    """The address in each of host-local's `last_reserved_ip` notes, by the note's path."""
    addresses: dict[str, str] = {}
    with suppress(OSError):
        for name in list_folder(folder):
            if name.startswith("last_reserved_ip"):
                path = f"{folder}/{name}"
                with open_file(path) as file:
                    addresses[path] = (file.read(64) or b"").decode(errors="replace")
    return addresses
