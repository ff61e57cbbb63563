"""A conflist file, read as a runtime would read it."""

from __future__ import annotations

import json
from collections import Counter

from ..config.chains import OUR_TYPE, Chain, Delegate, read_type
from ..config.reader import Reader
from ..config.settings import OWN_KEYS, Settings, read_settings
from ..spec import versions
from ..spec.document import BOM, MAX_BYTES, Json, decode, describe, get, without
from ..spec.errors import IO_FAILURE, CniError, Failures
from ..spec.parameters import read_network_name, read_version
from ..spec.value import value

IFNAME = "eth0"  # What every runtime calls a container's first interface.
MAX_PLUGINS = 64


@value
class Conflist:
    """`plugins` has an entry for each usable one, and `ours` the settings of those that are cni-order."""

    file: str
    network: str
    version: str
    plugins: list[Delegate]
    ours: dict[Delegate, Settings]
    problems: Failures
    has_bom: bool

    @property
    def chains(self) -> list[Chain]:
        """The delegates' chains, with the conflist's other plugins as part of the first interface's."""
        others = tuple(plugin for plugin in self.plugins if plugin not in self.ours)
        wrapped = [chain for settings in self.ours.values() for chain in settings.chains if chain.delegates]
        return [*([Chain(IFNAME, self.network, others)] if others else []), *wrapped]


def read_conflist(file: str) -> Conflist:
    """Raises CniError if it isn't even JSON. All else is gathered in `problems`."""
    try:
        with open(file, "rb") as stream:
            data = stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise CniError(IO_FAILURE, error.strerror or "can't be read") from None
    document, problems = decode(data, "the file"), Failures()
    network, version = "unnamed", versions.LATEST
    with problems:
        network = read_network_name(document)
    with problems:
        version = read_version(_with_best_version(document), "ADD")
    top = Reader(document, "", ("name", "cniVersion", "plugins"), problems)
    for key in _repeated_keys(data):
        top.invalid(key, "stands twice in one object, and only the last counts; keep one")
    plugins = _plugins(top, network, version)
    ours = {p: read_settings(p.config, network, version, IFNAME, p.path) for p in plugins if p.type == OUR_TYPE}
    for settings in ours.values():
        problems += settings.problems
    return Conflist(file, network, version, plugins, ours, problems, data.startswith(BOM))


def _with_best_version(document: Json) -> Json:
    offered = get(document, "cniVersions")
    best = versions.highest_common([*offered, get(document, "cniVersion")]) if isinstance(offered, list) else None
    return {"cniVersion": best} if best else document


def _repeated_keys(data: bytes) -> list[str]:
    """orjson has no way to show these."""
    repeated: list[str] = []
    try:
        json.loads(
            data,
            object_pairs_hook=lambda pairs: repeated.extend(
                k for k, n in Counter(k for k, _ in pairs).items() if n > 1
            ),
        )
    except (RecursionError, ValueError):
        return []
    return repeated


def _plugins(top: Reader, network: str, version: str) -> list[Delegate]:
    if "plugins" not in top.fields and get(top.fields, "type"):  # A .conf file: one plugin, with no list.
        items: list[tuple[str, Json | str]] = [("", top.fields)]
    else:
        items = top.items("plugins", MAX_PLUGINS) or []
        if top.fields.get("plugins", []) == []:
            top.invalid("plugins", "is missing or empty; list at least one plugin")
        for key in (key for key in OWN_KEYS if get(top.fields, key) is not None):
            top.invalid(key, "is ignored here; move it into the cni-order entry of plugins")
    plugins = []
    for where, item in items:
        if not isinstance(item, dict):
            top.invalid(where, f"must be a plugin's config object, not {describe(item)}")
            continue
        reader = Reader(item, where, ("type",), top.problems)
        if read_type(reader):
            plugins.append(
                Delegate(where, {**without(reader.fields, ("name", "cniVersion")), "name": network}, version, True)
            )
    return plugins
