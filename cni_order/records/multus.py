"""Which NetworkAttachmentDefinition a pod's interface came from.

Multus doesn't tell a plugin. But before it calls the first, it saves the list of the pod's networks in a file that is
named after the container. That file is Multus's, so it is only ever read.
"""

from __future__ import annotations

import os

from ..host.folders import open_file
from ..known.runtimes import FIRST_IFNAME, MULTUS_FOLDER
from ..spec.document import MAX_BYTES, decode, get, objects
from ..spec.errors import IO_FAILURE, CniError
from ..spec.parameters import Attachment


def definition_of(attachment: Attachment) -> tuple[str, str] | None:
    """The namespace and name of an attachment's definition, or None if Multus has no list with that interface.

    The namespace is empty for a network that came from a conflist. Raises CniError if the list can't be used.
    """
    path = f"{MULTUS_FOLDER}/{attachment.container_id}"
    try:
        with open_file(path) as file:
            status = os.fstat(file.fileno())
            data = file.read(min(status.st_size, MAX_BYTES)) or b""
    except FileNotFoundError:
        return None
    except OSError as error:
        raise CniError(IO_FAILURE, f"{path} can't be read: {error.strerror}") from None
    if status.st_uid or status.st_mode & 0o022:
        raise CniError(IO_FAILURE, f"others than root can write {path}")
    document = decode(b'{"networks":' + data + b"}", path)  # `decode` takes only an object.
    for position, network in enumerate(objects(document, "networks")):
        default_ifname = f"net{position}" if position else FIRST_IFNAME
        if attachment.ifname == (get(network, "ifnameRequest") or default_ifname):
            namespace, _, name = str(get(network, "Name") or "").rpartition("/")
            return namespace, name
    return None
