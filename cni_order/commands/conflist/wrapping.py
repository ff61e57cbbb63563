"""`wrap`: the same network, with cni-order in it."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator

from ...config.chains import OUR_TYPE
from ...findings import ERROR
from ...known import runtimes
from ...spec.document import BOM, Json, get, respell, without
from ...spec.errors import INVALID_CONFIG, CniError, ConfigError
from ...spec.value import value
from .forecast import forecast
from .loading import LIST_KEYS, Conflist, at, interpret

_NAMELESS = "unnamed"  # Multus names such a network itself.
_OVERWRITTEN = ("name", "cniVersion")  # libcni replaces a plugin's own with the list's. A delegate's would count.


@value
class Wrapped:
    """The new file, and what its reader should know."""

    text: str
    advice: list[str]


def wrap(file: str, data: bytes, *, host_link: bool, chained: bool) -> Wrapped:
    """Put cni-order into a conflist: around its plugins, or after them if `chained`.

    A file that podman or nerdctl manages is chained unless it gets a host link. Raises CniError if the outcome wouldn't
    work.
    """
    conflist = interpret(file, data, _NAMELESS)
    if conflist.ours:
        text = data.removeprefix(BOM).decode().replace("\r\n", "\n").replace("\r", "\n").rstrip()
        return Wrapped(text, ["it has cni-order already, so this is the file as it is"])
    conflist.problems.check()
    document = _as_list(conflist)
    manager = runtimes.manager_of(file, data, conflist.document)
    if manager and not host_link:
        chained = True
    if chained:
        last: Json = {"type": OUR_TYPE}
        if any("portMappings" in plugin.capabilities for plugin in conflist.plugins):
            last["capabilities"] = {"portMappings": True}  # So that we know the host ports too.
        document["plugins"] = [*document["plugins"], last]
    else:
        document["plugins"] = [_wrapper_entry(conflist, document["plugins"], host_link)]
    text = json.dumps(document, indent=2, ensure_ascii=False)
    _refuse_unless_it_works(text)
    return Wrapped(text, list(_advice(conflist, manager, host_link, chained)))


def _as_list(conflist: Conflist) -> Json:
    """A copy of the file's document in the form of a list, even if it was one plugin's config."""
    document = respell(conflist.document, LIST_KEYS)
    if not conflist.is_list:
        shared = {key: value for key, value in document.items() if key in _OVERWRITTEN}
        return {**shared, "plugins": [without(document, _OVERWRITTEN)]}
    if "plugins" not in document:
        raise ConfigError("plugins", "is missing", f"move the plugins of {conflist.network}/ into it first")
    return document


def _wrapper_entry(conflist: Conflist, entries: list[Json], host_link: bool) -> Json:
    """The cni-order entry that has the list's entries as its delegates. Raises ConfigError if one can't
    be a delegate.
    """
    plugins = conflist.plugins[: len(entries)]
    for plugin in plugins:
        if plugin.type in runtimes.MULTUS_TYPES:
            fault = "Multus calls other networks, and cni-order can't run inside itself"
            raise ConfigError(at(plugin, "type"), fault, "wrap those networks instead")
    for plugin in plugins:
        if get(plugin.config, "ifname") is not None:
            raise ConfigError(at(plugin, "ifname"), "cni-order would take this key for its own", "use --chained")
    wrapper: Json = {"type": OUR_TYPE}
    if capabilities := [name for plugin in plugins for name in plugin.capabilities]:
        # Without `ips`, podman replaces the first plugin's capabilities on --ip, and the ADD is refused.
        wrapper["capabilities"] = dict.fromkeys((*capabilities, "ips"), True)
    if host_link:
        wrapper["hostLink"] = {"allow": []}
    return {**wrapper, "delegates": [without(entry, _OVERWRITTEN) for entry in entries]}


def _refuse_unless_it_works(text: str) -> None:
    """Raise CniError if the wrapped conflist has invalid settings, or its forecast has an error."""
    wrapped = interpret(os.devnull, text.encode(), _NAMELESS)
    faults = [error.msg for settings in wrapped.ours.values() for error in settings.problems]
    faults += [finding.message for finding in forecast(wrapped) if finding.severity == ERROR]
    if faults:
        raise CniError(INVALID_CONFIG, f"wrapped like that, it would not work: {faults[0]}")


def _advice(conflist: Conflist, manager: str | None, host_link: bool, chained: bool) -> Iterator[str]:
    """What to tell the operator beside the wrapped file. `manager` is the runtime that made the file, if one did."""
    if manager and chained:
        yield f"cni-order stands last, in chained mode, so that {manager} still sees this network's subnet and bridge"
    elif manager:
        yield (
            f"{manager} can't see a wrapped network's subnet, so name another with --subnet for each network that you "
            f"create with {manager}"
        )
    if conflist.drop_ins:
        names = ", ".join(plugin.path for plugin in conflist.drop_ins)
        yield f"newer runtimes also run {names}, after cni-order; move them into the list to wrap them too"
    if conflist.file.endswith(runtimes.PLUGIN_SUFFIXES):
        yield f"this is a list: save it under a name that ends in {runtimes.LIST_SUFFIX}, and remove the old file"
    if host_link:
        yield 'the link reaches no port of the host; list those that containers need, as in "allow": ["8500/tcp"]'
