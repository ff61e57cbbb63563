"""Whether cni-order stands in the right place in a conflist, and the other plugins on the right side of it. Pure."""

from __future__ import annotations

from collections.abc import Iterator

from ...config.chains import Delegate
from ...config.settings import Settings
from ...findings import ERROR, NOTE, WARNING, Finding
from ...known import plugins as known
from ...spec.document import get
from .forecast import primary_may_be_on_bridge, reported_ifnames
from .loading import Conflist, at

_MOVE = "move it inside, into the delegates of cni-order"


def placement(conflist: Conflist) -> Iterator[Finding]:
    """Findings for cni-order's place in the list, and for the plugins around it that should be its delegates."""
    if not conflist.ours:
        if conflist.plugins:
            yield Finding("not-wrapped", NOTE, "plugins: none of them is cni-order", "cni-order wrap prints it wrapped")
        return
    (wrapper, settings), *repeats = conflist.ours.items()
    for repeat, _ in repeats:
        text = f"{at(repeat, 'type')}: cni-order stands twice, and both would use one record"
        yield Finding("misplaced", ERROR, text, "keep one")
    index = conflist.plugins.index(wrapper)
    before = conflist.plugins[:index]
    after = conflist.plugins[index + 1 :]
    if settings.chained and not before:
        text = f"{at(wrapper, 'type')}: cni-order is first and has no delegates, so it has nothing to order"
        yield Finding("misplaced", ERROR, text, 'add "delegates", or put other plugins before it')
    elif settings.chained and set(after) - set(conflist.drop_ins):
        text = f'{at(wrapper, "type")}: without "delegates", cni-order must be the last plugin'
        yield Finding("misplaced", ERROR, text, "move it there")
    reported = reported_ifnames(conflist)
    for plugin in after:
        yield from _check_plugin_after_us(conflist, plugin, settings, reported)
    for plugin in before:
        if plugin.has(known.MAKES_INTERFACE) and conflist.is_checked and reported - {conflist.ifname}:
            text = f"{plugin.path}: {plugin.type} will fail CHECK, as the result has other interfaces' addresses"
            yield Finding("outside-wrapper", WARNING, text, _MOVE)


def _check_plugin_after_us(
    conflist: Conflist, plugin: Delegate, settings: Settings, reported: set[str]
) -> Iterator[Finding]:
    """At most one finding, the gravest, for a plugin that stands after cni-order in the list.

    `reported` are the interfaces whose addresses it will be told of.
    """
    what = f"{plugin.path}: {plugin.type} after cni-order"
    uses_addresses = any(map(plugin.has, (known.MAPS_PORTS, known.FORWARDS, known.MOVES_ROUTES)))
    move = "move it before cni-order" if settings.chained else _MOVE
    isolates = plugin.has(known.FORWARDS) and get(plugin.config, "ingressPolicy") not in (None, "", "open")
    if isolates and not primary_may_be_on_bridge(conflist, settings):
        text = f"{at(plugin, 'ingressPolicy')}: isolates nothing there, as the primary interface is on no bridge"
        yield Finding("outside-wrapper", ERROR, text, move)
    elif plugin.has(known.MOVES_ROUTES) and settings.host_link:
        text = f"{what} would route replies past the host link"
        yield Finding("outside-wrapper", ERROR, text, "remove it, or hostLink")
    elif uses_addresses and reported and conflist.ifname not in reported:
        severity = WARNING if plugin.has(known.FORWARDS) else ERROR  # It serves any address that it is told.
        yield Finding("outside-wrapper", severity, f"{what} isn't told the address of {conflist.ifname}", move)
    elif plugin.has(known.MAPS_PORTS) and settings.host_link:
        yield Finding("outside-wrapper", WARNING, f"{what} maps ports that the host link doesn't know of", move)
    elif plugin.has(known.MAKES_INTERFACE):
        yield Finding("outside-wrapper", WARNING, f"{what} replaces the ordered result with its own", move)
    elif plugin.has(known.MAPS_PORTS) or plugin.has(known.FORWARDS):
        yield Finding("outside-wrapper", NOTE, f"{what} writes rules that are in no record", move)
