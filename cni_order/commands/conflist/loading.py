"""A conflist file, read as libcni would read it."""

from __future__ import annotations

import codecs
import json
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress

from ...config.chains import OUR_TYPE, Chain, Delegate, read_capabilities, read_type
from ...config.reader import Reader
from ...config.settings import OWN_KEYS, Settings, read_settings
from ...known.plugins import SETS_LO
from ...known.runtimes import (
    CONFLIST_FOLDERS,
    DROP_IN_SUFFIX,
    FIRST_IFNAME,
    LIST_SUFFIX,
    PLUGIN_SUFFIXES,
    SECOND_IFNAME,
)
from ...spec import versions
from ...spec.document import MAX_BYTES, TOO_DEEP, Json, decode, describe, get, is_too_deep, without
from ...spec.errors import DECODING_FAILURE, IO_FAILURE, CniError, ConfigError, Failures
from ...spec.parameters import read_network_name, read_version
from ...spec.value import replace, value

MAX_PLUGINS = 64
LIST_KEYS = ("name", "cniVersion", "plugins")
_UNNAMED = "unnamed"
_SWITCHES = ("disableCheck", "disableGC", "loadOnlyInlinedPlugins")
_Entries = list[tuple[str, Json | str]]  # Each with its path.


@value
class Definition:
    """A NetworkAttachmentDefinition, which holds the config of a network that Multus gives to pods."""

    namespace: str  # Empty if the file leaves it to kubectl.
    name: str
    config: str
    line: int  # Where the config starts in its file.

    def __str__(self) -> str:
        """As a pod asks for it: `namespace/name`, or the name alone."""
        return "/".join(filter(None, (self.namespace, self.name)))

    def blamed_for(self, error: CniError) -> CniError:
        """An error in the config, with this definition's line and name in front."""
        return CniError(error.code, f"line {self.line}: {self}: {error.msg}")


@value
class Conflist:
    """A conflist file, with the plugins that a runtime would run from it, and all that is wrong with it."""

    file: str
    data: bytes
    document: Json
    is_list: bool  # Or else the file is one plugin's config.
    network: str
    version: str
    plugins: list[Delegate]  # Each usable entry, with the drop-ins last.
    drop_ins: list[Delegate]
    ours: dict[Delegate, Settings]  # The settings of each entry that is cni-order.
    problems: Failures
    drop_in_problems: Failures
    is_whole: bool  # Every plugin and delegate could be read.
    ifname: str  # What the runtime will ask it to call the interface.
    definition: Definition | None  # If that is where it stands. Then `file` only names it in messages.

    @property
    def chains(self) -> list[Chain]:
        """The plugins and delegates of the whole list, as one chain for each interface."""
        return self.chains_of(self.plugins)

    @property
    def members(self) -> list[Delegate]:
        """Every plugin and delegate but cni-order."""
        return [delegate for chain in self.chains for delegate in chain.delegates]

    @property
    def has_name(self) -> bool:
        """Whether `network` is the name that the file or the caller gave, and no stand-in for a missing or bad one."""
        return self.network != _UNNAMED

    @property
    def is_checked(self) -> bool:
        """Whether a runtime may call CHECK."""
        return versions.has_verb(self.version, "CHECK") and not _is_switched_on(self.document, "disableCheck")

    @property
    def without_drop_ins(self) -> Conflist:
        """The conflist as Nomad and older runtimes read it, without the plugins in its drop-in folder."""
        plugins = [plugin for plugin in self.plugins if plugin not in self.drop_ins]
        ours = {plugin: self.ours[plugin] for plugin in plugins if plugin in self.ours}
        return replace(self, plugins=plugins, drop_ins=[], ours=ours)

    def chains_up_to(self, plugin: Delegate) -> list[Chain]:
        """The chains that have run when this plugin is done, its own included."""
        return self.chains_of(self.plugins[: self.plugins.index(plugin) + 1])

    def chains_on_add(self, wrapper: Delegate) -> list[Chain]:
        """A wrapper's chains as its ADD sees them, which knows of the plugins before it only that they made eth0."""
        made = not all(plugin.has(SETS_LO) for plugin in self.plugins[: self.plugins.index(wrapper)])
        return [replace(chain, inherited=made and chain.ifname == self.ifname) for chain in self.ours[wrapper].chains]

    def chains_of(self, plugins: Iterable[Delegate]) -> list[Chain]:
        """These plugins as one chain for each interface, with each cni-order replaced by its delegates."""
        by_ifname = {self.ifname: Chain(self.ifname, self.network)}
        for plugin in plugins:
            settings = self.ours.get(plugin)
            chains = settings.chains if settings else (Chain(self.ifname, self.network, (plugin,)),)
            for chain in chains:
                earlier = by_ifname[chain.ifname].delegates if chain.ifname in by_ifname else ()
                by_ifname[chain.ifname] = replace(chain, delegates=earlier + chain.delegates)
        return [chain for chain in by_ifname.values() if chain.delegates]


def at(plugin: Delegate, key: str) -> str:
    """The path of one of a plugin's keys in its file, as `plugins[0].ipam`."""
    return f"{plugin.path}.{key}".lstrip(".")


def message_and_remedy(error: CniError) -> tuple[str, str]:
    """An error as a finding's message and remedy. Only a ConfigError has a remedy of its own."""
    return (error.fault, error.remedy) if isinstance(error, ConfigError) else (error.msg, "")


def files_in(folder: str, suffixes: tuple[str, ...] = (LIST_SUFFIX, *PLUGIN_SUFFIXES)) -> list[str]:
    """The files that a runtime loads from a folder, in its order."""
    try:
        paths = [os.path.join(folder, name) for name in sorted(os.listdir(folder)) if name.endswith(suffixes)]
    except (FileNotFoundError, NotADirectoryError):
        return []
    return [path for path in paths if not os.path.isdir(path)]


def installed_chains() -> list[Chain]:
    """The chains of all the conflists in the runtimes' usual folders."""
    chains = []
    for folder in CONFLIST_FOLDERS:
        for file in files_in(folder):
            with suppress(CniError):  # A runtime can't use it either.
                chains += load(file).chains
    return chains


def load(file: str, name: str | None = None) -> Conflist:
    """Read a conflist file. `name` is the network's name if the file gives none.

    Raises CniError if the file can't be read or isn't JSON. All other faults are gathered in `problems`.
    """
    return interpret(file, read_file(file), name)


def interpret(file: str, data: bytes, name: str | None = None, definition: Definition | None = None) -> Conflist:
    """Parse the content of a conflist file, as `load` does, and read the drop-ins beside `file`.

    If it is the config of a `definition`, it is read as Multus would: for a pod's second interface, with no drop-ins.
    """
    what = "spec.config" if definition else "the file"
    ifname = SECOND_IFNAME if definition else FIRST_IFNAME
    document = decode(data, what)
    if is_too_deep(document):
        raise CniError(DECODING_FAILURE, f"{what} {TOO_DEEP}")
    problems = Failures()
    top = Reader(document, "", LIST_KEYS, problems)
    network = name or _UNNAMED
    version = versions.LATEST
    with problems:
        if get(document, "name") not in (None, ""):
            network = read_network_name(document)
        elif not name:
            top.invalid("name", "missing network name", "add one; for Multus, which fills it in, give --name")
    with problems:
        version = read_version(_with_best_version(document), "ADD")
    for key in _repeated_keys(data):
        top.invalid(key, "stands twice in one object, and only the last counts", "keep one")
    is_list = not get(document, "type")
    if not definition and "plugins" in top.fields and not file.endswith(PLUGIN_SUFFIXES):
        is_list = True
    drop_in_problems = Failures()
    drop_in_entries: _Entries = []
    if is_list and not definition and not _is_switched_on(document, "loadOnlyInlinedPlugins"):
        drop_in_entries = _drop_in_entries(file, network, drop_in_problems)
    drop_ins = _read_plugins(drop_in_entries, network, version, drop_in_problems)
    inline: _Entries = _inline_entries(top, may_be_missing=bool(drop_in_entries)) if is_list else [("", top.fields)]
    plugins = _read_plugins(inline, network, version, problems) + drop_ins
    ours = {
        plugin: read_settings(plugin.config, network, version, ifname, plugin.path)
        for plugin in plugins
        if plugin.type == OUR_TYPE
    }
    for settings in ours.values():
        problems += settings.problems
    if ours and is_list:
        for key in OWN_KEYS:
            if get(document, key) is not None:
                top.invalid(key, "is ignored here", "move it into the cni-order entry of plugins")
    read_every_plugin = len(plugins) == len(inline) + len(drop_ins)
    whole = read_every_plugin and not any(settings.delegate_problems for settings in ours.values())
    return Conflist(
        file=file,
        data=data,
        document=document,
        is_list=is_list,
        network=network,
        version=version,
        plugins=plugins,
        drop_ins=drop_ins,
        ours=ours,
        problems=problems,
        drop_in_problems=drop_in_problems,
        is_whole=whole,
        ifname=ifname,
        definition=definition,
    )


def read_file(file: str) -> bytes:
    """The file's bytes, up to one more than a config may have. Raises CniError if it can't be read."""
    try:
        with open(file, "rb") as stream:
            return stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise CniError(IO_FAILURE, error.strerror or "can't be read") from None


def encoding_of(data: bytes) -> str:
    """The codec for a file that is meant for kubectl, which takes UTF-16 too if it has a byte order mark."""
    return "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"


def _is_switched_on(document: Json, switch: str) -> bool:
    """Whether a top-level switch is true. libcni takes the string "true" too."""
    return str(document.get(switch)).lower() == "true"


def _with_best_version(document: Json) -> Json:
    """A document whose `cniVersion` is the one to speak: the highest of ours in `cniVersions`, if that is given."""
    offered = get(document, "cniVersions")
    if not isinstance(offered, list):
        return document
    best = versions.highest_common([*offered, get(document, "cniVersion")])
    return {"cniVersion": best} if best else document


def _repeated_keys(data: bytes) -> list[str]:
    """The paths of the keys that stand twice in one JSON object. Only the standard library can show them."""

    def repeats_in(node: object, path: str) -> Iterator[str]:
        """The paths of the repeated keys in a node, in which each object is a tuple of its pairs."""
        if isinstance(node, tuple):
            counts = Counter(key for key, _ in node)
            yield from (f"{path}.{key}" for key, times in counts.items() if times > 1)
            for key, content in node:
                yield from repeats_in(content, f"{path}.{key}")
        elif isinstance(node, list):
            for number, item in enumerate(node):
                yield from repeats_in(item, f"{path}[{number}]")

    return [path.removeprefix(".") for path in repeats_in(json.loads(data, object_pairs_hook=tuple), "")]


def _inline_entries(top: Reader, *, may_be_missing: bool) -> _Entries:
    """The entries of `plugins`, each with its path. Reports an empty list, and switches that aren't booleans."""
    is_missing = "plugins" not in top.fields
    if top.fields.get("plugins") == [] or (is_missing and not may_be_missing):
        top.invalid("plugins", "is missing or empty", "list at least one plugin")
    for key in _SWITCHES:
        if str(top.fields.get(key, False)).lower() not in ("true", "false"):
            top.invalid(key, f"must be true or false, not {describe(top.fields[key])}")
    return top.items("plugins", MAX_PLUGINS) or []


def _drop_in_entries(file: str, network: str, problems: Failures) -> _Entries:
    """The configs that libcni 1.3 appends to the list, from a folder beside it that is named after the network."""
    entries: _Entries = []
    with problems:
        for path in files_in(os.path.join(os.path.dirname(file), network), (DROP_IN_SUFFIX,)):
            where = os.path.join(network, os.path.basename(path))
            try:
                entries.append((where, decode(read_file(path), "it")))
            except CniError as error:
                problems.append(CniError(error.code, f"{where}: {error.msg}"))
    return entries


def _read_plugins(items: _Entries, network: str, version: str, problems: Failures) -> list[Delegate]:
    """Each entry that is an object with a valid type, as libcni would run it. The faults are added to `problems`."""
    plugins = []
    for where, item in items:
        if not isinstance(item, dict):
            problems.append(ConfigError(where, f"must be a plugin's config object, not {describe(item)}"))
            continue
        reader = Reader(item, where, ("type", "capabilities", "ipam", "dns"), problems)
        read_capabilities(reader)
        for key in ("ipam", "dns"):  # libcni decodes these itself.
            reader.object(key)
        if read_type(reader):
            config = {**without(reader.fields, ("name", "cniVersion")), "name": network}
            plugins.append(Delegate(where, config, version, pinned=True))
    return plugins
