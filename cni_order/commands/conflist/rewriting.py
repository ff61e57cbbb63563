"""`wrap --in-place`: putting a new text in a config file's place, for no more readers than the old one had."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from ...spec.errors import INVALID_CONFIG, IO_FAILURE, CniError

BARE_SUFFIX = ".bare"  # No runtime loads a file that ends in this.


def rewrite(file: str, text: str, new_file: str, *, keep_bare: bool) -> None:
    """Replace `file` by `new_file`, which has this text and may have the same name. Raises CniError if it can't.

    A runtime never sees half a file. A symbolic link is followed, unless the name changes. With `keep_bare`, the old
    text stays beside `file`, for rolling back.
    """
    if not os.path.isfile(file):
        raise CniError(INVALID_CONFIG, "is not a regular file, so it can't be changed in place")
    data = f"{text}\n".encode()
    try:
        if new_file != file and _is_taken(new_file, data):
            raise CniError(INVALID_CONFIG, f"it would become {new_file}, which exists; move one of the two away")
        with _keeping_original(file) if keep_bare else nullcontext():
            _write_like(file, os.path.realpath(new_file), data)
        if new_file != file:
            os.unlink(file)
    except OSError as error:
        remedy = "; run it with sudo" if isinstance(error, PermissionError) and os.geteuid() != 0 else ""
        raise CniError(IO_FAILURE, f"can't be changed in place: {error.strerror}{remedy}") from None


def _is_taken(path: str, data: bytes) -> bool:
    """Whether something is at `path` other than a file with this data, which a killed run may have left there."""
    if os.path.isfile(path) and not os.path.islink(path):
        return Path(path).read_bytes() != data
    return os.path.lexists(path)


@contextmanager
def _keeping_original(file: str) -> Iterator[None]:
    """Copy the file to FILE.bare before the block changes it. If that fails, FILE.bare is put back as it was."""
    bare = Path(file + BARE_SUFFIX)
    earlier = Path(f"{bare}.cni-order.tmp")
    has_earlier = bare.is_file()
    if has_earlier:
        bare.replace(earlier)
    try:
        _write_like(file, str(bare), Path(file).read_bytes())
        yield
    except OSError:
        if has_earlier:
            earlier.replace(bare)
        else:
            bare.unlink(missing_ok=True)
        raise
    earlier.unlink(missing_ok=True)


def _write_like(model: str, path: str, data: bytes) -> None:
    """Put the data at `path` in one step, in a file with the owner, mode and extended attributes of `model`."""
    descriptor, draft = tempfile.mkstemp(dir=os.path.dirname(path) or ".", prefix=".cni-order-", suffix=".tmp")
    try:
        with open(descriptor, "wb") as stream:
            with suppress(OSError):  # It has an ACL only if the folder gives one by default, which may add readers.
                os.removexattr(descriptor, "system.posix_acl_access")
            status = os.stat(model)
            os.fchown(descriptor, status.st_uid, status.st_gid)
            shutil.copystat(model, draft)
            stream.write(data)
            stream.flush()
            os.fsync(descriptor)
        os.replace(draft, path)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(draft)
