"""What can be wrong with a conflist that parses. Pure."""

from __future__ import annotations

from collections.abc import Iterator

from ..config.chains import Delegate
from ..config.reader import probably_meant
from ..config.settings import Settings
from ..spec.document import get
from ..verbs.admission import config_conflicts
from .conflist import IFNAME, Conflist

ERROR, WARNING, NOTE = "error", "warning", "note"
Findings = Iterator[tuple[str, str]]


def at(plugin: Delegate, key: str) -> str:
    return f"{plugin.path}.{key}".lstrip(".")


def structure(conflist: Conflist) -> Findings:
    for number, (plugin, settings) in enumerate(conflist.ours.items()):
        where = at(plugin, "type")
        if number:
            yield ERROR, f"{where}: cni-order stands twice, and both would use one record; keep one"
        if settings.chained and plugin is conflist.plugins[0]:
            yield ERROR, f'{where}: there is nothing to order; add "delegates", or put other plugins before it'
        elif settings.chained and plugin is not conflist.plugins[-1]:
            yield ERROR, f'{where}: without "delegates", cni-order must be the last plugin; move it there'
        yield from ((ERROR, error.msg) for error in config_conflicts(settings))
        yield from _capabilities(plugin, settings)
        yield from _slips(settings)


def _declared(plugin: Delegate) -> set[str]:
    capabilities = get(plugin.config, "capabilities")
    return {key for key, on in capabilities.items() if on is True} if isinstance(capabilities, dict) else set()


def _capabilities(wrapper: Delegate, settings: Settings) -> Findings:
    delegates = [delegate for chain in settings.chains for delegate in chain.delegates]
    ours, where = _declared(wrapper), at(wrapper, "capabilities")
    for delegate in delegates:
        for name in sorted(_declared(delegate) - ours):
            remedy = f'add "{name}": true to {where}'
            yield ERROR, f"{at(delegate, 'capabilities')}.{name}: runtimes won't send it; {remedy}"
    for name in sorted(ours.difference(["ips"], *map(_declared, delegates))) if delegates else ():
        yield WARNING, f"{where}.{name}: no delegate gets it; declare it on the one that needs it"
    if delegates and ours and "ips" not in ours:
        yield NOTE, f'{where}: podman drops these on --ip and network reload; for podman, add "ips": true'


def _slips(settings: Settings) -> Findings:
    for chain in settings.chains:
        for delegate in chain.delegates:
            for key in delegate.config:
                if key != "name" and (key.lower() == "interface" or probably_meant(key, ["ifname"])):
                    yield WARNING, f'{at(delegate, key)}: is passed on as it is; did you mean "ifname"?'
        if chain.named and chain.ifname == IFNAME and chain.delegates:
            yield WARNING, f"{at(chain.delegates[0], 'name')}: renames its leases; remove it if the network is in use"
