"""`wrap`: the same network, with cni-order in it."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Sequence

from ...config.chains import OUR_TYPE
from ...config.hostlink import HostLink
from ...config.services import ANY_PORT
from ...findings import ERROR
from ...known import runtimes
from ...spec.document import BOM, Json, get, respell, without
from ...spec.errors import INVALID_CONFIG, CniError, ConfigError
from ...spec.value import value
from .forecast import forecast
from .loading import LIST_KEYS, Conflist, Definition, at, interpret
from .sources import conflist_of, manifest_in

_NAMELESS = "unnamed"  # Multus names such a network itself.
_OVERWRITTEN = ("name", "cniVersion")  # libcni replaces a plugin's own with the list's. A delegate's would count.


@value
class Wrapped:
    """The new file, and what its reader should know."""

    text: str
    advice: list[str]
    is_changed: bool = True
    was_bare: bool = False  # The old file had no cni-order at all.
    needs_list_suffix: bool = False  # The old file's name says that it has one plugin's config, and this is a list.
    is_manifest: bool = False  # The file has NetworkAttachmentDefinitions, so its text may be YAML.


def wrap(file: str, data: bytes, *, host_link: bool, chained: bool, allow: Sequence[str] = ()) -> Wrapped:
    """Put cni-order into a conflist, or each definition of a file: around its plugins, or after them if `chained`.

    A file that podman or nerdctl manages is chained unless it gets a host link. `allow` has the host's ports for that
    link, in their normal spelling. Raises CniError if the outcome wouldn't work.
    """
    manifest = manifest_in(file, data)
    if not manifest:
        return _wrap_conflist(interpret(file, data, _NAMELESS), host_link, chained, allow)
    configs = {}
    advice = []
    was_bare = True
    for definition in manifest.definitions:
        conflist = conflist_of(definition, file)
        try:
            wrapped = _wrap_conflist(conflist, host_link, chained, allow)
        except CniError as error:
            raise definition.blamed_for(error) from None
        was_bare &= wrapped.was_bare
        if wrapped.is_changed:
            configs[definition] = wrapped.text
        advice += [f"{definition}: {text}" for text in wrapped.advice]
    return Wrapped(manifest.with_configs(configs), advice, bool(configs), was_bare, is_manifest=True)


def _wrap_conflist(conflist: Conflist, host_link: bool, chained: bool, allow: Sequence[str]) -> Wrapped:
    """Put cni-order into one conflist, as `wrap` says."""
    data = conflist.data
    if conflist.ours and (not host_link or _has_link_already(conflist, allow)):
        text = data.removeprefix(BOM).decode().replace("\r\n", "\n").replace("\r", "\n").rstrip()
        what = "the definition" if conflist.definition else "the file"
        return Wrapped(text, [f"it has cni-order already, so this is {what} as it is"], is_changed=False)
    conflist.problems.check()
    document = _as_list(conflist)
    manager = None if conflist.definition else runtimes.manager_of(conflist.file, data, conflist.document)
    if manager and not host_link:
        chained = True
    if conflist.ours:
        document["plugins"] = _with_link(conflist, document["plugins"], allow)
    elif chained:
        last: Json = {"type": OUR_TYPE}
        if any("portMappings" in plugin.capabilities for plugin in conflist.plugins):
            last["capabilities"] = {"portMappings": True}  # So that we know the host ports too.
        document["plugins"] = [*document["plugins"], last]
    else:
        link = {"hostLink": _link_allowing({}, allow)} if host_link else {}
        document["plugins"] = [_wrapper_entry(conflist, document["plugins"], link)]
    text = json.dumps(document, indent=2, ensure_ascii=False)
    _refuse_unless_it_works(text, conflist.definition)
    advice = list(_advice(conflist, manager, chained))
    if host_link:
        advice += _link_advice(conflist, allow)
    needs_list_suffix = conflist.file.endswith(runtimes.PLUGIN_SUFFIXES) and not conflist.definition
    return Wrapped(text, advice, was_bare=not conflist.ours, needs_list_suffix=needs_list_suffix)


def _has_link_already(conflist: Conflist, allow: Sequence[str]) -> bool:
    """Whether a wrapped conflist has a host link, which allows just these ports if any are given."""
    links = (settings.host_link for settings in conflist.ours.values() if settings.host_link)
    return any(not allow or set(allow) == set(_allowed_by(link)) for link in links)


def _allowed_by(link: HostLink) -> tuple[str, ...]:
    """What a link's `allow` holds, as it would be given to --allow."""
    return (ANY_PORT,) if link.allow is None else link.allow


def _link_allowing(link: Json, allow: Sequence[str]) -> Json:
    """A copy of a `hostLink` section, whose `allow` is just these entries."""
    return {**respell(link, ["allow"]), "allow": ANY_PORT if ANY_PORT in allow else list(dict.fromkeys(allow))}


def _with_link(conflist: Conflist, entries: list[Json], allow: Sequence[str]) -> list[Json]:
    """The entries of a wrapped conflist, with a host link that allows these ports.

    A link needs delegates, so in chained mode the plugins before cni-order become those.
    """
    (plugin, settings), *more = conflist.ours.items()
    if more or plugin in conflist.drop_ins:
        raise ConfigError("plugins", "needs exactly one cni-order entry to get a link", "add hostLink by hand")
    index = conflist.plugins.index(plugin)
    ours = respell(entries[index], ["hostLink", "capabilities", "delegates"])
    ours["hostLink"] = _link_allowing(ours.get("hostLink", {}), allow)
    before, after = entries[:index], entries[index + 1 :]
    if settings.chained:
        return [_wrapper_entry(conflist, before, ours), *after]
    return [*before, ours, *after]


def _as_list(conflist: Conflist) -> Json:
    """A copy of the file's document in the form of a list, even if it was one plugin's config."""
    document = respell(conflist.document, LIST_KEYS)
    if not conflist.is_list:
        shared = {key: value for key, value in document.items() if key in _OVERWRITTEN}
        return {**shared, "plugins": [without(document, _OVERWRITTEN)]}
    if "plugins" not in document:
        raise ConfigError("plugins", "is missing", f"move the plugins of {conflist.network}/ into it first")
    return document


def _wrapper_entry(conflist: Conflist, entries: list[Json], settings: Json) -> Json:
    """The cni-order entry that has these settings, and the list's first entries as its delegates.

    Raises ConfigError if one of those can't be a delegate.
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
        wrapper["capabilities"] = {**settings.get("capabilities", {}), **dict.fromkeys((*capabilities, "ips"), True)}
    return {**wrapper, **without(settings, wrapper), "delegates": [without(entry, _OVERWRITTEN) for entry in entries]}


def _refuse_unless_it_works(text: str, definition: Definition | None) -> None:
    """Raise CniError if the wrapped conflist has invalid settings, or its forecast has an error."""
    wrapped = interpret(os.devnull, text.encode(), _NAMELESS, definition)
    faults = [error.msg for settings in wrapped.ours.values() for error in settings.problems]
    faults += [finding.message for finding in forecast(wrapped) if finding.severity == ERROR]
    if faults:
        raise CniError(INVALID_CONFIG, f"wrapped like that, it would not work: {faults[0]}")


def _advice(conflist: Conflist, manager: str | None, chained: bool) -> Iterator[str]:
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
        yield f"some runtimes, but not Nomad, run {names} after cni-order; move them into the list to wrap them too"


def _link_advice(conflist: Conflist, allow: Sequence[str]) -> Iterator[str]:
    """What to tell the operator of the ports that the new file's link doesn't reach, and of its address in a pod."""
    if conflist.definition and not any(settings.host_link for settings in conflist.ours.values()):
        yield 'under Calico, or for a pod\'s second link, give hostLink other "addresses", such as ["169.254.1.2"]'
    if not allow:
        yield "the link reaches no port of the host; name those that containers need, as in --allow 8500/tcp"
    for settings in conflist.ours.values():
        earlier = _allowed_by(settings.host_link) if settings.host_link else ()
        if ANY_PORT not in allow and (dropped := [entry for entry in earlier if entry not in allow]):
            yield f"--allow replaces the link's list, which no longer has {', '.join(dropped)}"
