"""The records on disk.

    DATA_DIR/lock                                  see `locks`
    DATA_DIR/attachments/ID/NETWORK@IFNAME.json    a record; a container's are found by listing one folder
    DATA_DIR/addresses/IP/DIGEST                   a claim: a link to a record that holds the address
    DATA_DIR/addresses/PROTOCOL-PORT/DIGEST        the same, for a host port
    DATA_DIR/addresses/reserved-NAME/DIGEST        the same, for an address or a MAC that a workload has reserved
    DATA_DIR/adopted/NETWORK                       empty; the network is adopted

A container's folder changes only under that container's lock, an address's only under that address's.
A claim is made after its record names the address, and withdrawn before its record is removed.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress

from ..host.folders import last_change, list_folder, make_private_folder, open_file, open_regular, sync_folder
from ..spec.document import encode, parse
from ..spec.errors import IO_FAILURE, CniError
from ..spec.parameters import Attachment, is_ifname, is_name, sha512
from .codec import NewerFormatError, from_json, to_json
from .model import Record

# For what may be lost at any time, and is at a reboot. Each user makes a folder of its own in it, and touches no other.
RUN_FOLDER = "/run/cni-order"
_FORMER_ADDRESSES = f"{RUN_FOLDER}/former"
_LONGEST_NAME = 200


class UnusableRecordError(CniError):
    """A record that is there but can't be read. `attachment` is what its path says, if it does."""

    def __init__(
        self, path: str, why: str, *, newer: bool = False, damaged: bool = False, noun: str = "the record"
    ) -> None:
        """Make the error for the file at `path`, which is in a `newer` format, `damaged`, or else just unreadable."""
        super().__init__(IO_FAILURE, f"can't use {noun} {path}: {why}")
        self.path = path
        self.newer = newer
        self.damaged = damaged  # It was read, and is no record. Only then may it be removed.
        folder, name = path.removesuffix(".json").split("/")[-2:]
        network, _, ifname = name.partition("@")
        valid = is_name(folder) and is_name(network) and is_ifname(ifname)
        self.attachment = Attachment(network, folder, ifname) if valid else None


def _file_name(name: str) -> str:
    """A network's name or a container's ID, shortened with a hash if it is too long for a file name.

    No valid name has a `~`, so a shortened one can't be taken for another.
    """
    return name if len(name) <= _LONGEST_NAME else f"{name[:64]}~{sha512(name)[:32]}"


def make_run_folder(path: str) -> None:
    """Make one user's folder in RUN_FOLDER. Both are root's alone, whatever umask the runtime has."""
    make_private_folder(RUN_FOLDER)
    make_private_folder(path)


def _former_path(attachment: Attachment) -> str:
    """The file in which `note_former` keeps an attachment's addresses."""
    return f"{_FORMER_ADDRESSES}/{attachment.digest[:32]}"


class Store:
    """The records, claims and adopted networks under one dataDir. It takes no locks itself."""

    def __init__(self, data_dir: str) -> None:
        self.data_dir = data_dir
        self._attachments = os.path.join(data_dir, "attachments")
        self._addresses = os.path.join(data_dir, "addresses")
        self._adopted = os.path.join(data_dir, "adopted")

    def path(self, attachment: Attachment) -> str:
        """The file that holds an attachment's record, whether or not it exists."""
        name = f"{_file_name(attachment.network)}@{attachment.ifname}.json"
        return f"{self._attachments}/{_file_name(attachment.container_id)}/{name}"

    def load(self, attachment: Attachment) -> Record | UnusableRecordError | None:
        """An attachment's record, the reason why it can't be used, or None if it has none."""
        return self._read(self.path(attachment))

    def of_container(self, container_id: str, but: Attachment | None = None) -> list[Record | UnusableRecordError]:
        """A container's records on all networks, except that of the attachment `but`."""
        unwanted = self.path(but) if but else None
        paths = [path for path in self._paths(_file_name(container_id)) if path != unwanted]
        return list(filter(None, map(self._read, paths)))

    def all(self, network: str | None = None, but: Iterable[Attachment] = ()) -> Iterator[Record | UnusableRecordError]:
        """The records of one network, or of all, except those of the attachments `but`. No other is read."""
        start = f"{_file_name(network)}@" if network else ""
        unwanted = set(map(self.path, but))
        paths = (path for folder in list_folder(self._attachments) for path in self._paths(folder, start))
        return filter(None, (self._read(path) for path in paths if path not in unwanted))

    def containers(self) -> set[str]:
        """The names of the containers' folders, which are their IDs unless those are very long."""
        return set(list_folder(self._attachments))

    def _paths(self, folder: str, start: str = "") -> list[str]:
        """The paths of the records in one container's folder whose file names begin with `start`."""
        folder = f"{self._attachments}/{folder}"
        try:
            names = [name for name in list_folder(folder) if name.startswith(start) and name.endswith(".json")]
        except OSError:  # Reading it as a record fails too, and says why.
            return [folder + "/."]
        return [f"{folder}/{name}" for name in names]

    def _read(self, path: str) -> Record | UnusableRecordError | None:
        """The record in a file, the reason why it can't be used, or None if there is no such file."""
        try:
            with open_file(path) as file:
                record = from_json(parse(file.readall()))
        except FileNotFoundError:
            return None
        except PermissionError:
            raise
        except OSError as error:
            return UnusableRecordError(path, error.strerror or "it can't be read")
        except ValueError as error:
            newer = isinstance(error, NewerFormatError)
            return UnusableRecordError(path, str(error), newer=newer, damaged=not newer)
        if self.path(record.attachment) != path:
            return UnusableRecordError(path, f"it describes {record.attachment}", damaged=True)
        return record

    def save(self, record: Record, *, lasting: bool = True) -> None:
        """Write a record atomically, in place of any that its attachment had.

        After a crash or power loss there is a whole record: this one if `lasting`, else perhaps the one before.
        """
        path = self.path(record.attachment)
        folder = os.path.dirname(path)
        data = encode(to_json(record))
        try:
            made = [name for name in (self.data_dir, self._attachments, folder) if make_private_folder(name)]
            fd = os.open(path + ".tmp", os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, 0o600)
            with open(fd, "wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            os.replace(path + ".tmp", path)
            if lasting:
                for name in (folder, *map(os.path.dirname, made)):
                    sync_folder(name)
        except OSError as error:
            self._tidy(folder)
            raise CniError(IO_FAILURE, f"can't write the record {path}: {error.strerror}") from None

    def remove(self, attachment: Attachment) -> None:
        """Delete an attachment's record, and its container's folder if that is then empty."""
        path = self.path(attachment)
        if os.path.lexists(path):
            os.unlink(path)
        self._tidy(os.path.dirname(path))

    def adopted(self) -> list[str]:
        """The names of the networks that are adopted."""
        return [name for name in list_folder(self._adopted) if is_name(name)]

    def adopt(self, network: str) -> None:
        """Note on disk that a network is adopted."""
        for folder in (self.data_dir, self._adopted):
            make_private_folder(folder)
        os.close(open_regular(f"{self._adopted}/{network}", os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW))
        for folder in (self._adopted, self.data_dir):
            sync_folder(folder)

    def forget_adopted(self, network: str) -> None:
        """Remove the note that a network is adopted, if there is one."""
        with suppress(FileNotFoundError):
            os.unlink(f"{self._adopted}/{network}")
            sync_folder(self._adopted)

    def note_former(self, record: Record) -> None:
        """Remember a record's addresses under /run, for the attachment's next ADD. Failures are ignored.

        After a reboot, `cleanup` or an ADD that fails may remove the record before the ADD that works.
        """
        with suppress(OSError):
            make_run_folder(_FORMER_ADDRESSES)
            with open(_former_path(record.attachment), "wb") as file:
                file.write(" ".join(sorted(record.ips)).encode())

    def former(self, attachment: Attachment) -> frozenset[str]:
        """The addresses that `note_former` remembered for an attachment."""
        with suppress(OSError), open_file(_former_path(attachment)) as file:
            return frozenset(file.readall().decode(errors="replace").split())
        return frozenset()

    def forget_former(self, attachment: Attachment) -> None:
        """Drop the addresses that `note_former` remembered for an attachment."""
        with suppress(OSError):
            os.unlink(_former_path(attachment))

    def last_change(self) -> int:
        """When a container last came or went."""
        return last_change(self._attachments)

    def unfinished(self) -> list[str]:
        """The IDs of containers whose folder has no record, or a write that never ended."""
        return [
            container_id
            for container_id, files in self._contents().items()
            if is_name(container_id) and (not files or any(name.endswith(".tmp") for name in files))
        ]

    def _contents(self) -> dict[str, list[str]]:
        """The file names in each container's folder, by the folder's name."""
        contents = {}
        for name in list_folder(self._attachments):
            with suppress(OSError):  # `all` reports it.
                contents[name] = os.listdir(os.path.join(self._attachments, name))
        return contents

    def exposure(self, of: Attachment | None = None) -> str | None:
        """A path of the store that another user may write, if there is one. With `of`, no other record is looked at.

        Through such a path that user could plant a record, and so have root run a program.
        """
        if of:
            inside = [os.path.dirname(self.path(of)), self.path(of)]
        else:
            inside = []
            for folder, files in self._contents().items():
                inside += [os.path.join(self._attachments, folder, name) for name in ("", *files)]
        for path in (self.data_dir, self._attachments, self._addresses, self._adopted, *inside):
            with suppress(FileNotFoundError):
                status = os.stat(path)
                if status.st_uid not in (0, os.geteuid()) or status.st_mode & 0o022:
                    return path
        return None

    def tidy(self, container_id: str) -> None:
        """Delete a container's unfinished writes, and its folder if that is then empty."""
        self._tidy(os.path.join(self._attachments, _file_name(container_id)))

    def _tidy(self, folder: str) -> None:
        """Delete the unfinished writes in a folder, and the folder if that is then empty. Failures are ignored."""
        with suppress(OSError):
            for name in os.listdir(folder):
                if name.endswith(".tmp"):
                    os.unlink(os.path.join(folder, name))
            os.rmdir(folder)

    def claim(self, attachment: Attachment, names: Iterable[str]) -> None:
        """Link each of these addresses, ports or reservations to the attachment's record."""
        target = os.path.join("../..", os.path.relpath(self.path(attachment), self.data_dir))
        for name in names:
            make_private_folder(self._addresses)
            make_private_folder(os.path.join(self._addresses, name))
            with suppress(FileExistsError):
                os.symlink(target, self._claim_path(attachment, name))

    def withdraw(self, attachment: Attachment, names: Iterable[str]) -> None:
        """Remove an attachment's claims to these names. Failures are ignored: a claim with no record is void."""
        for name in names:
            with suppress(OSError):
                os.unlink(self._claim_path(attachment, name))
            with suppress(OSError):
                os.rmdir(os.path.join(self._addresses, name))

    def claimants(self, *names: str, but: Attachment | None = None) -> list[Record | UnusableRecordError]:
        """The records that have claimed any of these addresses or ports."""
        unwanted = but.digest[:32] if but else None
        claims: dict[str, str] = {}  # One path for each claimant, by its digest.
        for name in names:
            folder = os.path.join(self._addresses, name)
            claims |= {digest: f"{folder}/{digest}" for digest in list_folder(folder) if digest != unwanted}
        paths = (os.path.join(self._attachments, *os.path.realpath(path).split("/")[-2:]) for path in claims.values())
        return list(filter(None, map(self._read, paths)))

    def has_claim(self, attachment: Attachment, name: str) -> bool:
        """Whether an attachment has claimed this address, port or reservation."""
        return os.path.lexists(self._claim_path(attachment, name))

    def claims_of(self, attachment: Attachment) -> list[str]:
        """All the names that an attachment has claimed, for when its record can't say. This looks at every one."""
        return [name for name in list_folder(self._addresses) if self.has_claim(attachment, name)]

    def _claim_path(self, attachment: Attachment, name: str) -> str:
        """The symbolic link by which an attachment claims a name."""
        return f"{self._addresses}/{name}/{attachment.digest[:32]}"
