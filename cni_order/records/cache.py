"""libcni's cache, read as records. A runtime writes an entry after its last ADD, and removes it after its last DEL.

It is the runtime's, so it is only ever read. An entry outlasts its container, and a reboot.
"""

from __future__ import annotations

import binascii
import os
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import lru_cache

from ..config.chains import OUR_TYPE, Chain, Delegate, is_plugin_name
from ..host.folders import list_folder, open_file
from ..host.netns import Netns
from ..known.runtimes import CACHE_FOLDER, CACHE_KIND
from ..spec.addresses import Cidr
from ..spec.document import MAX_BYTES, TOO_DEEP, Json, decode, get, is_too_deep, objects, without
from ..spec.errors import CniError
from ..spec.parameters import Attachment, is_ifname, is_name
from ..spec.results import read_bounded
from .model import ATTACHED, Origin, Record
from .store import Store, UnusableRecordError


def name_of(attachment: Attachment) -> str:
    """Each part may have dashes, so a name can't be taken apart."""
    return f"{attachment.network}-{attachment.container_id}-{attachment.ifname}"


def entries(networks: Collection[str] | None = None) -> Iterator[Record | UnusableRecordError]:
    """Those of these networks, or of all. One that is unusable is told by its name alone."""
    starts = ("",) if networks is None else tuple(f"{network}-" for network in networks)
    try:
        names = list_folder(CACHE_FOLDER) if starts else []
    except OSError as error:
        names = []
        yield UnusableRecordError(CACHE_FOLDER, error.strerror or "it can't be listed", noun="the cache")
    for name in names:
        found = name.startswith(starts) and load(name)
        if found and (networks is None or not isinstance(found, Record) or found.attachment.network in networks):
            yield found


def having(ips: Collection[str], network: str, store: Store) -> Iterator[Record]:
    """Those with one of these addresses. Every ADD asks, so no other is parsed, and none with a record is read."""
    names, texts = [], [f'"{ip}/'.encode() for ip in ips]
    with suppress(OSError):  # The bare plugins do without the cache.
        names = list_folder(CACHE_FOLDER)
    recorded = store.containers() if names else ()
    for name in names:
        if name.endswith("-lo") or name.removeprefix(f"{network}-").rpartition("-")[0] in recorded:
            continue
        with suppress(OSError), open_file(f"{CACHE_FOLDER}/{name}") as file:
            data = file.read(min(os.fstat(file.fileno()).st_size, MAX_BYTES)) or b""
            if any(text in data for text in texts) and isinstance(found := load(name), Record):
                yield found


def plugins_around_us(attachment: Attachment, ips: frozenset[str]) -> tuple[list[Delegate], list[Delegate]] | None:
    """Those before and those after. None without an entry that names one of the addresses."""
    found = load(name_of(attachment))
    if not isinstance(found, Record) or found.attachment != attachment or not found.ips & ips or not is_wrapped(found):
        return None
    plugins = list(found.chains[0].delegates)
    ours = [one.type for one in plugins].index(OUR_TYPE)
    return plugins[:ours], plugins[ours + 1 :]


def is_unchanged(entry: Record) -> bool:
    with suppress(OSError):
        return os.stat(entry.cache).st_mtime == entry.created
    return False


def in_calls(host: Netns, entries: Collection[Record]) -> set[str]:
    """The IDs of those entries' containers for which one of their plugins is running at this moment."""
    from ..host.census import containers_in_calls  # Every ADD loads this module, and none asks this.

    plugins = {plugin.type for entry in entries for plugin in entry.chains[0].delegates}
    return containers_in_calls(host, plugins) & {entry.attachment.container_id for entry in entries}


def is_wrapped(entry: Record) -> bool:
    return any(one.type == OUR_TYPE for one in entry.chains[0].delegates)


def load(name: str) -> Record | UnusableRecordError | None:
    return read(f"{CACHE_FOLDER}/{name}", name)


def read(path: str, name: str = "") -> Record | UnusableRecordError | None:
    """Nothing is known of its netns but the path: see `NetnsSearch.place`."""
    try:
        with open_file(path) as file:
            status = os.fstat(file.fileno())
            if status.st_uid or status.st_mode & 0o022:  # Its text would become rules.
                raise ValueError("others than root can write it")
            record = _read(decode(file.read(min(status.st_size, MAX_BYTES + 1)) or b"", "it"), path, status.st_mtime)
        if name and name_of(record.attachment) != name:
            raise ValueError(f"it describes {record.attachment}")
    except FileNotFoundError:
        return None
    except (OSError, ValueError, CniError) as error:
        why = error.msg if isinstance(error, CniError) else getattr(error, "strerror", None) or str(error)
        return UnusableRecordError(path, why, noun="the cache entry")
    return record


def _read(entry: Json, path: str, written: float) -> Record:
    if entry.get("kind") != CACHE_KIND:
        raise ValueError(f"its kind isn't {CACHE_KIND}")
    network, container_id, ifname, config = (
        _text(entry, key) for key in ("networkName", "containerId", "ifName", "config")
    )
    if not (is_name(network) and is_name(container_id) and is_ifname(ifname)):
        raise ValueError("its network, container ID or ifname is invalid")
    offered, arguments = entry.get("capabilityArgs") or {}, entry.get("cniArgs") or []
    if not isinstance(offered, dict) or is_too_deep(offered) or not _are_ports(get(offered, "portMappings") or []):
        raise ValueError("its capabilityArgs are invalid")
    if not isinstance(arguments, list) or not all(isinstance(one, list) and len(one) == 2 for one in arguments):
        raise ValueError("its cniArgs are invalid")
    delegates = tuple(_given(plugin, offered) for plugin in _plugins(config, network))
    netns = _text(entry, "netns") if entry.get("netns") else ""  # Older libcni has only the result's.
    result = read_bounded(entry.get("result"), delegates[0].version, ifname, netns, "its result")
    if "\0" in (netns := netns or str(((own := result.interface(ifname)) and own.fields.get("sandbox")) or "")):
        raise ValueError("its netns is no path")
    return Record(
        attachment=Attachment(network, container_id, ifname),
        state=ATTACHED,
        created=written,
        origin=Origin(netns, "", None, (0, None), (0, None), None),
        cni_path=(),
        cni_args=";".join(f"{key}={given}" for key, given in arguments),
        config={},
        timeout=0,
        chains=(Chain(ifname, network, delegates, added=len(delegates), result=result),),
        inside={},
        outside={},
        finished=written,
        result=result,
        primary=ifname,
        reason="it is the first in the runtime's cache",
        cache=path,
    )


def _text(entry: Json, key: str) -> str:
    if not isinstance(text := entry.get(key), str):
        raise ValueError(f"it has no {key}")
    return text


def _are_ports(mappings: object) -> bool:
    """A host address that is none is a ValueError."""
    return isinstance(mappings, list) and all(
        str(get(one, "protocol")).lower() in ("tcp", "udp", "sctp")
        and all(type(port := get(one, key)) is int and 0 < port < 65536 for key in ("hostPort", "containerPort"))
        and (not (address := get(one, "hostIP")) or Cidr.host(str(address)))
        for one in mappings
    )


@lru_cache(16)  # Most entries have the same.
def _plugins(config: str, network: str) -> list[Delegate]:
    conflist = decode(binascii.a2b_base64(config), "its config")
    if is_too_deep(conflist):
        raise ValueError(f"its config {TOO_DEEP}")
    plugins, version = objects(conflist, "plugins") or [conflist], str(get(conflist, "cniVersion") or "0.1.0")
    types = [get(plugin, "type") for plugin in plugins]
    if not all(isinstance(one, str) and is_plugin_name(one) for one in types):
        raise ValueError("a plugin of its config has no valid type")
    return [
        Delegate(
            f"plugins[{number}]",
            {**without(plugin, ("type", "name", "cniVersion")), "type": name, "name": network},
            version,
        )
        for number, (plugin, name) in enumerate(zip(plugins, types, strict=True))
    ]


def _given(plugin: Delegate, offered: Json) -> Delegate:
    """With the capabilities that it was given."""
    if not (granted := {key: offered[key] for key in plugin.capabilities if key in offered}):
        return plugin
    config = {**without(plugin.config, ["runtimeConfig"]), "runtimeConfig": granted}
    return Delegate(plugin.path, config, plugin.version)
