"""libcni's cache, read as records. A runtime writes an entry after its last ADD, and removes it after its last DEL.

It is the runtime's, so it is only ever read. An entry outlasts its container, and a reboot. Multus acts as a
runtime too, and has a folder of its own.
"""

from __future__ import annotations

import binascii
import os
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import lru_cache

from ..config.chains import OUR_TYPE, Chain, Delegate, is_plugin_name
from ..config.portmappings import is_valid_mapping
from ..host.folders import list_folder, open_file
from ..host.netns import Netns
from ..known.runtimes import CACHE_FOLDERS, CACHE_KIND, MULTUS_TYPES
from ..spec.document import MAX_BYTES, TOO_DEEP, Json, decode, get, is_too_deep, objects, without
from ..spec.errors import CniError
from ..spec.parameters import Attachment, is_ifname, is_name
from ..spec.results import read_bounded
from ..spec.value import replace
from .model import ATTACHED, Origin, Record
from .store import Store, UnusableRecordError


def name_of(attachment: Attachment) -> str:
    """The file name of an attachment's cache entry. Each part may have dashes, so a name can't be taken apart."""
    return f"{attachment.network}-{attachment.container_id}-{attachment.ifname}"


def entries(networks: Collection[str] | None = None) -> Iterator[Record | UnusableRecordError]:
    """The cache's entries for these networks, or for all. An unusable one is matched by its file name alone."""
    prefixes = ("",) if networks is None else tuple(f"{network}-" for network in networks)
    if not prefixes:
        return
    for folder in CACHE_FOLDERS:
        try:
            names = list_folder(folder)
        except OSError as error:
            yield UnusableRecordError(folder, error.strerror or "it can't be listed", noun="the cache")
            continue
        for name in names:
            entry = read(f"{folder}/{name}", name) if name.startswith(prefixes) else None
            if entry and (networks is None or not isinstance(entry, Record) or entry.attachment.network in networks):
                yield entry


def having(ips: Collection[str], network: str, store: Store) -> Iterator[Record]:
    """The cache entries that name one of these addresses, except those of this network's recorded containers.

    Every ADD asks, so no other entry is parsed, and none with a record is read.
    """
    texts = [f'"{ip}/'.encode() for ip in ips]
    files = []
    for folder in CACHE_FOLDERS:
        with suppress(OSError):  # The bare plugins do without the cache.
            files += [(f"{folder}/{name}", name) for name in list_folder(folder)]
    recorded = store.containers() if files else ()
    for path, name in files:
        container_id = name.removeprefix(f"{network}-").rpartition("-")[0]
        if name.endswith("-lo") or container_id in recorded:
            continue
        with suppress(OSError), open_file(path) as file:
            data = file.read(min(os.fstat(file.fileno()).st_size, MAX_BYTES)) or b""
            if any(text in data for text in texts) and isinstance(entry := read(path, name), Record):
                yield entry


def plugins_around_us(attachment: Attachment, ips: frozenset[str]) -> tuple[list[Delegate], list[Delegate]] | None:
    """The plugins before cni-order and those after it, in the conflist that the cache has for an attachment.

    Returns None unless it has an entry that names one of the addresses.
    """
    entry = load(name_of(attachment))
    if not isinstance(entry, Record) or entry.attachment != attachment or not entry.ips & ips or not is_wrapped(entry):
        return None
    plugins = list(entry.chains[0].delegates)
    ours = [plugin.type for plugin in plugins].index(OUR_TYPE)
    return plugins[:ours], plugins[ours + 1 :]


def chains_with_earlier_plugins(record: Record) -> tuple[Chain, ...]:
    """A record's chains. One that plugins before cni-order made starts with those, if the cache knows them."""
    if not record.chains or not record.chains[0].inherited:
        return record.chains
    first, *others = record.chains
    before, _ = plugins_around_us(record.attachment, record.ips) or ((), ())
    return (replace(first, delegates=(*before, *first.delegates)), *others)


def is_unchanged(entry: Record) -> bool:
    """Whether a cache entry's file still exists, and hasn't been written since it was read."""
    with suppress(OSError):
        return os.stat(entry.cache).st_mtime == entry.created
    return False


def in_calls(host: Netns, entries: Collection[Record]) -> set[str]:
    """The IDs of the containers, among these cache entries, for which /proc shows a plugin running on this host."""
    from ..host.census import containers_in_calls  # Every ADD loads this module, and none asks this.

    plugins = {plugin.type for entry in entries for plugin in entry.chains[0].delegates}
    plugins.update(MULTUS_TYPES)  # It runs from before the first of its networks' plugins until after the last.
    return containers_in_calls(host, plugins) & {entry.attachment.container_id for entry in entries}


def is_wrapped(entry: Record) -> bool:
    """Whether cni-order is among the plugins of a cache entry's conflist."""
    return any(plugin.type == OUR_TYPE for plugin in entry.chains[0].delegates)


def calls_multus(entry: Record) -> bool:
    """Whether Multus is among the plugins of a cache entry's conflist. Its networks then have entries of their own."""
    return any(plugin.type in MULTUS_TYPES for plugin in entry.chains[0].delegates)


def load(name: str) -> Record | UnusableRecordError | None:
    """The cache entry with this file name, the reason why it can't be used, or None if there is none."""
    return next(filter(None, (read(f"{folder}/{name}", name) for folder in CACHE_FOLDERS)), None)


def read(path: str, name: str = "") -> Record | UnusableRecordError | None:
    """The cache entry in a file, the reason why it can't be used, or None if there is no such file.

    If `name` is given, the entry must be the one of that name. Nothing is known of its netns but the path: see
    `NetnsSearch.place`.
    """
    try:
        with open_file(path) as file:
            status = os.fstat(file.fileno())
            if status.st_uid or status.st_mode & 0o022:  # Its text would become rules.
                raise ValueError("others than root can write it")
            data = file.read(min(status.st_size, MAX_BYTES + 1)) or b""
            record = _as_record(decode(data, "it"), path, status.st_mtime)
        if name and name_of(record.attachment) != name:
            raise ValueError(f"it describes {record.attachment}")
    except FileNotFoundError:
        return None
    except CniError as error:
        return UnusableRecordError(path, error.msg, noun="the cache entry")
    except (OSError, ValueError) as error:
        why = getattr(error, "strerror", None) or str(error)
        return UnusableRecordError(path, why, noun="the cache entry")
    return record


def _as_record(entry: Json, path: str, written: float) -> Record:
    """Check a cache entry's JSON, and return it as a record with one chain. `written` is its file's time."""
    if entry.get("kind") != CACHE_KIND:
        raise ValueError(f"its kind isn't {CACHE_KIND}")
    network = _text(entry, "networkName")
    container_id = _text(entry, "containerId")
    ifname = _text(entry, "ifName")
    config = _text(entry, "config")
    if not (is_name(network) and is_name(container_id) and is_ifname(ifname)):
        raise ValueError("its network, container ID or ifname is invalid")
    offered = entry.get("capabilityArgs") or {}
    arguments = entry.get("cniArgs") or []
    if not isinstance(offered, dict) or is_too_deep(offered) or not _are_ports(get(offered, "portMappings") or []):
        raise ValueError("its capabilityArgs are invalid")
    if not isinstance(arguments, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in arguments):
        raise ValueError("its cniArgs are invalid")
    delegates = tuple(_with_capabilities(plugin, offered) for plugin in _plugins(config, network))
    netns = _text(entry, "netns") if entry.get("netns") else ""  # Older libcni has only the result's.
    result = read_bounded(entry.get("result"), delegates[0].version, ifname, netns, "its result")
    interface = result.interface(ifname)
    if not netns and interface:
        netns = str(interface.fields.get("sandbox") or "")
    if "\0" in netns:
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
    """The value of a cache entry's field, which must be a string."""
    if not isinstance(text := entry.get(key), str):
        raise ValueError(f"it has no {key}")
    return text


def _are_ports(mappings: object) -> bool:
    """Whether this is a list of valid port mappings."""
    return isinstance(mappings, list) and all(map(is_valid_mapping, mappings))


@lru_cache(16)  # Most entries have the same.
def _plugins(config: str, network: str) -> list[Delegate]:
    """The plugins of a cache entry's conflist, which is in base64, each with the config that libcni gives it."""
    conflist = decode(binascii.a2b_base64(config), "its config")
    if is_too_deep(conflist):
        raise ValueError(f"its config {TOO_DEEP}")
    plugins = objects(conflist, "plugins") or [conflist]
    version = str(get(conflist, "cniVersion") or "0.1.0")
    types = [get(plugin, "type") for plugin in plugins]
    if not all(isinstance(name, str) and is_plugin_name(name) for name in types):
        raise ValueError("a plugin of its config has no valid type")
    return [
        Delegate(
            f"plugins[{number}]",
            {**without(plugin, ("type", "name", "cniVersion")), "type": name, "name": network},
            version,
        )
        for number, (plugin, name) in enumerate(zip(plugins, types, strict=True))
    ]


def _with_capabilities(plugin: Delegate, offered: Json) -> Delegate:
    """The plugin, with a `runtimeConfig` of those of the offered capabilities that it declares."""
    granted = {key: offered[key] for key in plugin.capabilities if key in offered}
    if not granted:
        return plugin
    config = {**without(plugin.config, ["runtimeConfig"]), "runtimeConfig": granted}
    return Delegate(plugin.path, config, plugin.version)
