"""`wrap --in-place`: putting a new text in a config file's place, for no more readers than the old one had."""

from __future__ import annotations

import os
import shutil
import tempfile
from contextlib import suppress

from ...spec.errors import INVALID_CONFIG, IO_FAILURE, CniError

BARE_SUFFIX = ".bare"  # No runtime loads a file that ends in this.


def rewrite(file: str, text: str, new_file: str, *, keep_bare: bool) -> None:
    """Replace `file` by `new_file`, which has this text and may have the same name. Raises CniError if it can't.

    A runtime never sees half a file. A symbolic link is followed, unless the name changes. With `keep_bare`, the old
    text stays beside `file`, for rolling back.
    """
    if not os.path.isfile(file):
        raise CniError(INVALID_CONFIG, "is not a regular file, so it can't be changed in place")
    if new_file != file and os.path.lexists(new_file):
        raise CniError(INVALID_CONFIG, f"it would become {new_file}, which exists; move one of the two away")
    try:
        if keep_bare:
            with open(file, "rb") as old:
                _write_like(file, file + BARE_SUFFIX, old.read())
        _write_like(file, os.path.realpath(new_file), f"{text}\n".encode())
        if new_file != file:
            os.unlink(file)
    except OSError as error:
        remedy = "; run it with sudo" if isinstance(error, PermissionError) and os.geteuid() != 0 else ""
        raise CniError(IO_FAILURE, f"can't be changed in place: {error.strerror}{remedy}") from None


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
