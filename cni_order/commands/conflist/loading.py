"""A conflist file, read as libcni would read it."""

from __future__ import annotations

import json
import os
from collections import Counter
from collections.abc import Iterable

from ...config.chains import OUR_TYPE, Chain, Delegate, read_capabilities, read_type
from ...config.reader import Reader
from ...config.settings import OWN_KEYS, Settings, read_settings
from ...known.plugins import SETS_LO
from ...known.runtimes import DROP_IN_SUFFIX, FIRST_IFNAME, LIST_SUFFIX, PLUGIN_SUFFIXES
from ...spec import versions
from ...spec.document import MAX_BYTES, TOO_DEEP, Json, decode, describe, get, is_too_deep, without
from ...spec.errors import DECODING_FAILURE, IO_FAILURE, CniError, ConfigError, Failures
from ...spec.parameters import read_network_name, read_version
from ...spec.value import replace, value

MAX_PLUGINS = 64
LIST_KEYS = ("name", "cniVersion", "plugins")
_SWITCHES = ("disableCheck", "disableGC", "loadOnlyInlinedPlugins")
_Entries = list[tuple[str, Json | str]]  # Each with its path.


@value
class Conflist:
    """`plugins` has an entry for each usable one, `drop_ins` last, and `ours` the settings of each cni-order."""

    file: str
    data: bytes
    document: Json
    is_list: bool  # Or else the file is one plugin's config.
    network: str
    version: str
    plugins: list[Delegate]
    drop_ins: list[Delegate]
    ours: dict[Delegate, Settings]
    problems: Failures
    drop_in_problems: Failures
    is_whole: bool  # Every plugin and delegate could be read.

    @property
    def chains(self) -> list[Chain]:
        return self.chains_of(self.plugins)

    @property
    def members(self) -> list[Delegate]:
        """Every plugin and delegate but cni-order."""
        return [delegate for chain in self.chains for delegate in chain.delegates]

    @property
    def is_checked(self) -> bool:
        """Whether a runtime may call CHECK."""
        return versions.has_verb(self.version, "CHECK") and not _is_on(self.document, "disableCheck")

    @property
    def without_drop_ins(self) -> Conflist:
        """As older runtimes read it."""
        plugins = [plugin for plugin in self.plugins if plugin not in self.drop_ins]
        return replace(self, plugins=plugins, drop_ins=[], ours={p: self.ours[p] for p in plugins if p in self.ours})

    def chains_up_to(self, plugin: Delegate) -> list[Chain]:
        return self.chains_of(self.plugins[: self.plugins.index(plugin) + 1])

    def chains_on_add(self, wrapper: Delegate) -> list[Chain]:
        """A wrapper's own chains. Of the plugins before it, its ADD knows only that they made the interface."""
        made = not all(plugin.has(SETS_LO) for plugin in self.plugins[: self.plugins.index(wrapper)])
        return [replace(chain, inherited=made and chain.ifname == FIRST_IFNAME) for chain in self.ours[wrapper].chains]

    def chains_of(self, plugins: Iterable[Delegate]) -> list[Chain]:
        """What acts on each interface, in order, inside cni-order or beside it."""
        found = {FIRST_IFNAME: Chain(FIRST_IFNAME, self.network)}
        for plugin in plugins:
            own = self.ours.get(plugin)
            for chain in own.chains if own else [Chain(FIRST_IFNAME, self.network, (plugin,))]:
                earlier = found[chain.ifname].delegates if chain.ifname in found else ()
                found[chain.ifname] = replace(chain, delegates=earlier + chain.delegates)
        return [chain for chain in found.values() if chain.delegates]


def at(plugin: Delegate, key: str) -> str:
    """The path of one of a plugin's keys."""
    return f"{plugin.path}.{key}".lstrip(".")


def files_in(folder: str, suffixes: tuple[str, ...] = (LIST_SUFFIX, *PLUGIN_SUFFIXES)) -> list[str]:
    """The files that a runtime loads from a folder, in its order."""
    try:
        paths = [os.path.join(folder, name) for name in sorted(os.listdir(folder)) if name.endswith(suffixes)]
    except (FileNotFoundError, NotADirectoryError):
        return []
    return [path for path in paths if not os.path.isdir(path)]


def load(file: str, name: str | None = None) -> Conflist:
    """Raises CniError if it isn't even JSON. All else is gathered in `problems`. `name` serves if it has none."""
    return interpret(file, read_file(file), name)


def interpret(file: str, data: bytes, name: str | None = None) -> Conflist:
    """`load`, with the file's content given."""
    document, problems = decode(data, "the file"), Failures()
    if is_too_deep(document):
        raise CniError(DECODING_FAILURE, f"the file {TOO_DEEP}")
    top = Reader(document, "", LIST_KEYS, problems)
    network, version = name or "unnamed", versions.LATEST
    with problems:
        if get(document, "name") not in (None, ""):
            network = read_network_name(document)
        elif not name:
            top.invalid("name", "missing network name", "add one; for Multus, which fills it in, give --name")
    with problems:
        version = read_version(_with_best_version(document), "ADD")
    for key in _repeated_keys(data):
        top.invalid(key, "stands twice in one object, and only the last counts", "keep one")
    is_list = not get(document, "type") or ("plugins" in top.fields and not file.endswith(PLUGIN_SUFFIXES))
    drop_in_problems = Failures()
    found = _drop_ins(file, network, drop_in_problems) if is_list and not _is_on(document, _SWITCHES[2]) else []
    drop_ins = _plugins(found, network, version, drop_in_problems)
    inline: _Entries = _listed(top, may_be_empty=bool(found)) if is_list else [("", top.fields)]
    plugins = _plugins(inline, network, version, problems) + drop_ins
    ours = {p: read_settings(p.config, network, version, FIRST_IFNAME, p.path) for p in plugins if p.type == OUR_TYPE}
    for settings in ours.values():
        problems += settings.problems
    for key in (key for key in OWN_KEYS if ours and is_list and get(document, key) is not None):
        top.invalid(key, "is ignored here", "move it into the cni-order entry of plugins")
    whole = len(plugins) == len(inline) + len(drop_ins) and not any(s.delegate_problems for s in ours.values())
    return Conflist(
        file, data, document, is_list, network, version, plugins, drop_ins, ours, problems, drop_in_problems, whole
    )


def read_file(file: str) -> bytes:
    try:
        with open(file, "rb") as stream:
            return stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise CniError(IO_FAILURE, error.strerror or "can't be read") from None


def _is_on(document: Json, switch: str) -> bool:
    return str(document.get(switch)).lower() == "true"


def _with_best_version(document: Json) -> Json:
    offered = get(document, "cniVersions")
    best = versions.highest_common([*offered, get(document, "cniVersion")]) if isinstance(offered, list) else None
    return {"cniVersion": best} if best else document


def _repeated_keys(data: bytes) -> list[str]:
    """orjson has no way to show these."""
    repeated: list[str] = []
    json.loads(
        data,
        object_pairs_hook=lambda pairs: repeated.extend(k for k, n in Counter(k for k, _ in pairs).items() if n > 1),
    )
    return repeated


def _listed(top: Reader, *, may_be_empty: bool) -> _Entries:
    if top.fields.get("plugins", None if may_be_empty else []) == []:
        top.invalid("plugins", "is missing or empty", "list at least one plugin")
    for key in _SWITCHES:
        if str(top.fields.get(key, False)).lower() not in ("true", "false"):
            top.invalid(key, f"must be true or false, not {describe(top.fields[key])}")
    return top.items("plugins", MAX_PLUGINS) or []


def _drop_ins(file: str, network: str, problems: Failures) -> _Entries:
    """libcni 1.3 appends the plugins in a folder that is beside the list and named after the network."""
    found: _Entries = []
    with problems:
        for path in files_in(os.path.join(os.path.dirname(file), network), (DROP_IN_SUFFIX,)):
            where = os.path.join(network, os.path.basename(path))
            try:
                found.append((where, decode(read_file(path), "it")))
            except CniError as error:
                problems.append(CniError(error.code, f"{where}: {error.msg}"))
    return found


def _plugins(items: _Entries, network: str, version: str, problems: Failures) -> list[Delegate]:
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
