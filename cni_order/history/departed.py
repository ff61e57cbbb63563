"""The CNI_ARGS of attachments that were torn down before their DEL came, by which that DEL's line names the workload.

Each is a file in /run. A DEL may never come, so only the latest are kept. If /run can't be written, none is.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress

from ..host.folders import list_folder, open_file
from ..records.model import Record
from ..records.store import RUN_FOLDER, make_run_folder
from ..spec.parameters import Attachment

_FOLDER = f"{RUN_FOLDER}/departed"
_MOST_KEPT = 500


def remember(records: Sequence[Record]) -> None:
    """Keep the CNI_ARGS of these records, which have just been removed, and drop the oldest beyond the limit."""
    named = [record for record in records if record.cni_args]
    if not named:
        return
    with suppress(OSError):
        make_run_folder(_FOLDER)
        for record in named:
            with open(_path(record.attachment), "wb") as file:
                file.write(record.cni_args.encode())
        paths = [f"{_FOLDER}/{name}" for name in list_folder(_FOLDER)]
        if len(paths) > _MOST_KEPT:
            for path in sorted(paths, key=os.path.getmtime)[:-_MOST_KEPT]:
                os.unlink(path)


def take_cni_args(attachment: Attachment) -> str:
    """Return the CNI_ARGS that were kept for an attachment, and forget them. They are empty if none were kept."""
    cni_args = ""
    with suppress(OSError), open_file(_path(attachment)) as file:
        cni_args = file.readall().decode(errors="replace")
        os.unlink(_path(attachment))
    return cni_args


def _path(attachment: Attachment) -> str:
    """The file that keeps an attachment's CNI_ARGS."""
    return f"{_FOLDER}/{attachment.digest[:32]}"
