"""host-local's leases: files named after an address, holding a container ID and an ifname."""

from __future__ import annotations

import errno
import fcntl
import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress

from ..context import Context
from ..host.folders import list_folder, open_file, open_regular
from ..known import plugins as known
from ..records.locks import wait_for
from ..spec.addresses import Cidr
from ..spec.errors import IO_FAILURE, TRY_AGAIN_LATER, CniError
from ..spec.parameters import is_name
from ..spec.value import replace
from .kind import LEASES, Difference, Kind, Obstacle, Removal
from .owner import Lease, Owner, lease_folder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .state import HostState


class Leases(Kind):
    """The IPAM plugin's DEL releases them, so a teardown removes only those that it can't."""

    name, rank, has_rules = LEASES, 1, False

    def wanted(self, owner: Owner, state: HostState) -> Iterator[Difference]:
        for address in owner.chain.addresses if owner.chain.has(known.LEASES_IN_FILES) else ():
            lease = Lease(lease_folder(owner.chain), address.ip, owner.container_id, owner.chain.ifname)
            yield Difference(f"the lease of {address.ip}", (lease,), address.ip, guards=True)

    def compare(self, wanted: Difference, state: HostState) -> Difference | None:
        (lease,) = wanted.parts
        assert isinstance(lease, Lease)
        if _is_same(found := read(lease.folder, lease.ip), lease):
            return None
        if found and found.container_id:
            return replace(
                wanted, obstacle=Obstacle.ADDRESS_TAKEN, detail=f"{found.container_id} {found.ifname}".strip()
            )
        return wanted

    def write_first(self, state: HostState, differences: list[Difference]) -> list[Difference]:
        def restore(leases: list[Lease]) -> None:
            for lease in leases:
                _restore(lease, state.context.timeout)

        return state.write_parts(differences, Lease, restore)

    def remove(self, context: Context, removals: Collection[Removal]) -> Mapping[Removal, CniError]:
        """Of one folder, and only those that are as they were seen."""
        leases: list[Lease] = [removal.item for removal in removals]
        with _locked(leases[0].folder, context.timeout):
            for lease in leases:
                if read(lease.folder, lease.ip) == lease:
                    os.unlink(lease.path)
        return {}


def read(folder: str, ip: str) -> Lease | None:
    try:
        with open_file(f"{folder}/{ip}") as file:
            container_id, ifname, *_ = (file.read(65536) or b"").decode(errors="replace").split() + [""] * 2
            holder = (container_id, ifname) if is_name(container_id) else ("", "")  # A crash can leave zeros.
            return Lease(folder, ip, *holder, os.fstat(file.fileno()).st_mtime)
    except OSError as error:
        return None if error.errno in (errno.ENOENT, errno.ENAMETOOLONG) else Lease(folder, ip, None)


def in_folder(folder: str) -> list[Lease]:
    """This reads every lease of a network. A folder that can't be listed is an OSError."""
    return list(filter(None, (read(folder, name) for name in list_folder(folder) if _is_address(name))))


def _is_address(name: str) -> bool:
    try:
        return bool(Cidr.host(name))
    except ValueError:
        return False


def folders_in(root: str) -> list[str]:
    """One for each network. Other files may stand beside them, such as the dhcp daemon's socket."""
    paths = (f"{root}/{name}" for name in list_folder(root) if is_name(name))
    return [path for path in paths if os.path.isdir(path) or not os.path.exists(path)]  # Or it can't be asked.


@contextmanager
def _locked(folder: str, timeout: float) -> Iterator[None]:
    """host-local's own lock: no lease is written or released while this is held."""

    def take() -> bool:
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    fd = os.open(f"{folder}/lock", os.O_RDONLY | os.O_CREAT | os.O_NONBLOCK, 0o640)
    try:
        if not wait_for(take, timeout):
            raise CniError(TRY_AGAIN_LATER, f"waited {timeout:g} s for another program's lock on {folder}")
        yield
    finally:
        os.close(fd)


@contextmanager
def keeping_place_in_pool(folder: str, dictated: Collection[str], timeout: float) -> Iterator[None]:
    """Around a call in which we tell host-local to give some addresses: afterwards it goes on from where it was.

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
    """A note that another ADD has moved on meanwhile is left as it is."""
    for path, address in _last_given(folder).items():
        if address not in dictated:
            continue
        if path in before:
            with open(open_regular(path, os.O_WRONLY | os.O_TRUNC | os.O_NOFOLLOW), "wb") as file:
                file.write(before[path].encode())
        else:
            os.unlink(path)


def _last_given(folder: str) -> dict[str, str]:
    """The address in each of host-local's notes, by the note's path."""
    found: dict[str, str] = {}
    with suppress(OSError):
        for name in list_folder(folder):
            if name.startswith("last_reserved_ip"):
                with open_file(path := f"{folder}/{name}") as file:
                    found[path] = (file.read(64) or b"").decode(errors="replace")
    return found


def _restore(lease: Lease, timeout: float) -> None:
    """host-local's own ADD can't: it refuses an empty file, and an ID that still has another of its leases."""
    os.makedirs(lease.folder, 0o755, exist_ok=True)
    with _locked(lease.folder, timeout):
        found = read(lease.folder, lease.ip)
        if found and found.container_id != "" and not _is_same(found, lease):
            raise CniError(IO_FAILURE, f"{lease.path} is another container's, or can't be read")
        with open(open_regular(lease.path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW), "wb") as file:
            file.write(f"{lease.container_id}\r\n{lease.ifname}".encode())


def _is_same(found: Lease | None, wanted: Lease) -> bool:
    return bool(found and found.container_id == wanted.container_id and found.ifname in (wanted.ifname, ""))
