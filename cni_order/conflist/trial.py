"""`try`: ADD, CHECK, destroy the netns, DEL, as a runtime would, on a throwaway host."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator, Mapping

from ..config.chains import OUR_TYPE, Chain, Delegate
from ..config.settings import DEFAULT_TIMEOUT
from ..context import Context
from ..delegates import Delegates
from ..host import sandbox
from ..known import plugins as known
from ..known.runtimes import FIRST_IFNAME
from ..spec.conversion import read_result, write_result
from ..spec.document import Json, decode, encode, get, without
from ..spec.errors import CniError, DelegateError, as_cni_error
from ..spec.parameters import Attachment
from ..spec.results import Result
from ..spec.value import replace, value
from . import standins
from .leftovers import leftovers
from .loading import Conflist

Write = Callable[[bytes], object]
# The plugin's entry point, which is in a layer above this one: environment, stdin, stdout and stderr to exit status.
Serve = Callable[[Mapping[str, str], Callable[[int], bytes], Write, Write], int]

FAILED, LEFT = "failed", "left"
_NETNS = "/run/netns/cni-order-try"
_CONTAINER_ID = "cni-order-try-4e1d0c7a"


@value
class Step:
    """One thing that happened. A successful ADD's has its result."""

    status: str
    text: str
    result: Json | None = None


def trial(context: Context, conflist: Conflist, timeout: float | None, serve: Serve, log: Write) -> Iterator[Step]:
    """This moves the process into the throwaway host, for good."""
    package = os.path.dirname(os.path.dirname(__file__))
    sandbox.enter([*context.path, *sys.path, sys.base_prefix, *os.get_exec_path(), package])
    context = Context(context.env, context.log, "/run/unused", context.path, timeout, DEFAULT_TIMEOUT)
    notes = list(standins.furnish(context.host, conflist))
    plugins = [replace(plugin, config=standins.as_tried(plugin, notes)) for plugin in conflist.plugins]
    yield from (Step("", note) for note in notes)
    sandbox.create_netns(_NETNS)
    links = set(context.host.names())
    runtime = _Runtime(context, conflist.network, plugins, serve, log)
    yield from (added := list(runtime.perform("ADD")))
    names = (name for plugin in conflist.members for name in (plugin.type, plugin.ipam_type) if name)
    if added[-1].status != FAILED:
        yield from runtime.perform("CHECK") if conflist.is_checked else ()
    elif strangers := ", ".join(dict.fromkeys(name for name in names if not known.is_stock(name))):
        reason = f"{strangers} may need files, daemons or a network that the throwaway host lacks"
        yield Step("unknown", f"whether it fails on a real host too: {reason}")
    sandbox.destroy_netns(_NETNS)
    yield Step("", "destroyed the netns")
    yield from runtime.perform("DEL")
    left = [Step(LEFT, item) for item in leftovers(context, _CONTAINER_ID, links)]
    yield from left or [Step("ok", "nothing is left")]


class _Runtime:
    """What libcni does with a conflist. The cni-order entry is served by this very code, installed or not."""

    def __init__(self, context: Context, network: str, plugins: list[Delegate], serve: Serve, log: Write) -> None:
        self._context = context
        self._plugins = plugins
        self._entry = serve
        self._log = log
        self._chain = Chain(FIRST_IFNAME, network)
        attachment = Attachment(network, _CONTAINER_ID, FIRST_IFNAME)
        self._delegates = Delegates(context.runner, context.log, context.path, attachment)
        self._result: Json | None = None

    def perform(self, verb: str) -> Iterator[Step]:
        """The last step is the verdict."""
        for plugin in reversed(self._plugins) if verb == "DEL" else self._plugins:
            try:
                self._call(verb, plugin)
            except Exception as error:
                said = error.said if isinstance(error, DelegateError) and plugin.has(known.MAPS_PORTS) else ""
                if not known.means(said, known.PORTS_UNCHECKED):
                    yield Step(FAILED, f"{verb}: {as_cni_error(error).msg}")
                    return
                yield Step("note", f"this old {plugin.type} fails every CHECK, unless it is one of the delegates")
        yield Step("ok", verb, self._result if verb == "ADD" else None)

    def _call(self, verb: str, plugin: Delegate) -> None:
        if plugin.type != OUR_TYPE and verb != "ADD":
            self._delegates.call(verb, plugin, self._chain, _NETNS)
        elif plugin.type != OUR_TYPE:
            self._keep(self._delegates.add(plugin, self._chain, _NETNS)[1], plugin.version)
        elif answer := self._serve(verb, plugin):
            self._keep(read_result(answer, plugin.version, FIRST_IFNAME, _NETNS, "the result"), plugin.version)

    def _keep(self, result: Result, version: str) -> None:
        self._chain = replace(self._chain, result=result)
        self._result = write_result(result.stated, version)

    def _serve(self, verb: str, plugin: Delegate) -> Json:
        own = {"cniVersion": plugin.version, "prevResult": self._result, "syslog": False}
        if verb == "DEL" and not get(plugin.config, "logLevel"):  # Its warnings would be about the netns that we took.
            own["logLevel"] = "error"
        netconf = {**without(plugin.config, own), **own}
        env = {
            "PATH": self._context.env.get("PATH", ""),
            "CNI_COMMAND": verb,
            "CNI_CONTAINERID": _CONTAINER_ID,
            "CNI_NETNS": _NETNS,
            "CNI_IFNAME": FIRST_IFNAME,
            "CNI_PATH": ":".join(self._context.path),
        }
        output = bytearray()
        status = self._entry(env, lambda _: encode(netconf), output.extend, self._log)
        answer = decode(bytes(output) or b"{}", "the answer")
        if status:
            raise CniError(answer["code"], answer["msg"])
        return answer
