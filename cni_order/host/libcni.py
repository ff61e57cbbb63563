"""libcni's cache, which holds the conflist and the capability arguments of each ADD as the runtime made it."""

from __future__ import annotations

import binascii
import os

from ..config.chains import OUR_TYPE, Delegate
from ..spec.document import MAX_BYTES, decode, get, objects, without
from ..spec.errors import CniError
from ..spec.parameters import Attachment

_FOLDER = "/var/lib/cni/results"


def plugins_around_us(attachment: Attachment, ips: frozenset[str]) -> tuple[list[Delegate], list[Delegate]] | None:
    """Those before and those after, each with the config that it was given.

    None without an entry of root's that names one of the addresses.
    """
    try:
        with open(f"{_FOLDER}/{attachment.network}-{attachment.container_id}-{attachment.ifname}", "rb") as file:
            status, entry = os.fstat(file.fileno()), decode(file.read(MAX_BYTES + 1), "the cache")
        conflist = decode(binascii.a2b_base64(str(get(entry, "config"))), "the cached conflist")
    except (OSError, ValueError, CniError):
        return None
    named = Attachment(*(get(entry, key) for key in ("networkName", "containerId", "ifName")))
    addresses = {str(get(item, "address")).partition("/")[0] for item in objects(entry, "result", "ips")}
    plugins = objects(conflist, "plugins")
    types = [str(get(plugin, "type")) for plugin in plugins]
    if status.st_uid or status.st_mode & 0o022 or named != attachment or not addresses & ips or OUR_TYPE not in types:
        return None
    offered, version, found = get(entry, "capabilityArgs") or {}, str(get(conflist, "cniVersion")), []
    for number, (plugin, name) in enumerate(zip(plugins, types, strict=True)):
        config = {**without(plugin, ("type", "name", "cniVersion")), "type": name, "name": attachment.network}
        if granted := {key: value for key, value in offered.items() if get(plugin, "capabilities", key) is True}:
            config = {**without(config, ["runtimeConfig"]), "runtimeConfig": granted}
        found.append(Delegate(f"plugins[{number}]", config, version))
    return found[: types.index(OUR_TYPE)], found[types.index(OUR_TYPE) + 1 :]
