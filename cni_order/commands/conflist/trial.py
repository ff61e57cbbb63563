"""`try`: ADD, CHECK, destroy the netns and DEL, as a runtime would, on a throwaway host with no way out."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping

from pyroute2 import IPRoute, netns
from pyroute2 import config as pyroute2_config

from ...config.chains import OUR_TYPE, Chain, Delegate
from ...config.settings import DEFAULT_TIMEOUT
from ...context import Context
from ...delegates import Delegates
from ...host.netns import Netns
from ...known import plugins as known
from ...known.runtimes import Workload
from ...log import Log
from ...spec.document import Json, decode, encode, get, objects, without
from ...spec.errors import CniError, DelegateError, as_cni_error
from ...spec.parameters import Attachment
from ...spec.results import Result, read_result, write_result
from ...spec.value import replace, value
from .loading import Conflist
from .sandbox import config_for_trial, enter_sandbox, make_masters, skip_duplicate_detection
from .snapshot import lasting_network_additions, list_firewall, list_network, list_state_files

Write = Callable[[bytes], object]
# The plugin's entry point, which is in a layer above this one: environment, stdin, stdout and stderr to exit status.
Serve = Callable[[Mapping[str, str], Callable[[int], bytes], Write, Write], int]

FAILED, LEFT = "failed", "left"
_NETNS = "/run/netns/cni-order-try"
_CONTAINER_ID = "cni-order-try-4e1d0c7a"


@value
class TrialStep:
    """One thing that happened. A successful ADD's has its result."""

    status: str
    text: str
    result: Json | None = None
    is_refusal: bool = False  # It says why there is no trial at all.
    is_rule: bool = False  # Its text is a line of the firewall that was left.


def trial(
    context: Context, conflist: Conflist, timeout: float | None, serve: Serve, log: Write, workload: Workload | None
) -> Iterator[TrialStep]:
    """Run a container's whole life with this conflist, and yield each step, and lastly what is left behind.

    This moves the process into the throwaway host, for good. `serve` answers the calls to cni-order itself, and the
    container poses as `workload`, if there is one.
    """
    if workload and conflist.definition and not workload.namespace:
        workload = replace(workload, namespace=conflist.definition.namespace)
    args = workload.cni_args if workload else ""
    context, notes = _enter_new_host(context, conflist, timeout)
    plugins = [replace(plugin, config=config_for_trial(plugin, notes)) for plugin in conflist.plugins]
    for note in (*notes, *_workload_notes(conflist, workload, args)):
        yield TrialStep("", note)
    network_before = list_network()
    firewall_before = list_firewall(context)

    runtime = _Runtime(context, Attachment(conflist.network, _CONTAINER_ID, conflist.ifname), args, plugins, serve, log)
    add_steps = list(runtime.perform("ADD"))
    yield from add_steps
    add_failed = add_steps[-1].status == FAILED
    if add_failed and (strangers := _third_party_plugins(conflist)):
        reason = f"{', '.join(strangers)} may need files, daemons or a network that the throwaway host lacks"
        yield TrialStep("unknown", f"whether it fails on a real host too: {reason}")
    if not add_failed and conflist.is_checked:
        yield from runtime.perform("CHECK")
    netns.remove(_NETNS)
    yield TrialStep("", "destroyed the netns")
    yield from runtime.perform("DEL")

    new_rules = [line for line in list_firewall(context) if line not in firewall_before]
    left = [*lasting_network_additions(network_before), *list_state_files()]
    if new_rules:
        shared = _learn_shared_rules(context, conflist, args, plugins, serve, add_failed)
        if shared is None:
            yield TrialStep("unknown", "which of the firewall's new rules are shared: a second container didn't start")
            shared = {line for line in new_rules if _CONTAINER_ID not in line}
        new_rules = [line for line in new_rules if line not in shared]
    for line in new_rules:
        yield TrialStep(LEFT, line, is_rule=True)
    for item in left:
        yield TrialStep(LEFT, item)
    if not (new_rules or left):
        yield TrialStep("ok", "nothing is left")


def _workload_notes(conflist: Conflist, workload: Workload | None, args: str) -> Iterator[str]:
    """Which entry of `workloads` the trial's container gets, if the config has entries or the container a name."""
    for settings in conflist.ours.values():
        if settings.workloads or workload:
            entry = settings.workloads.entry_for(args) if settings.workloads else None
            which = entry.path if entry else "no entry of workloads"
            yield f"{which} applies to {workload or 'a nameless container'}"


def _third_party_plugins(conflist: Conflist) -> list[str]:
    """The names of the conflist's plugins and IPAM plugins that aren't stock ones, each once."""
    names = (name for plugin in conflist.members for name in (plugin.type, plugin.ipam_type) if name)
    return list(dict.fromkeys(name for name in names if not known.is_stock(name)))


def _enter_new_host(context: Context, conflist: Conflist, timeout: float | None) -> tuple[Context, list[str]]:
    """Move into a new throwaway host, and make the container's netns there.

    Returns the context for that host, and notes on what stands in for the conflist's masters.
    """
    enter_sandbox(context.path)
    notes = list(make_masters(conflist))
    # It forks for each step in another netns, and by default gives a loaded node two seconds for that.
    pyroute2_config.default_communicate_timeout = pyroute2_config.default_create_socket_timeout = DEFAULT_TIMEOUT
    netns.create(_NETNS)
    container = Netns.open(_NETNS)
    assert container
    skip_duplicate_detection(container)
    return Context(context.env, context.log, "/run/unused", context.path, timeout, DEFAULT_TIMEOUT), notes


def _learn_shared_rules(
    context: Context, conflist: Conflist, args: str, plugins: list[Delegate], serve: Serve, first_add_failed: bool
) -> set[str] | None:
    """Run a second container on another throwaway host, and return the rules that it leaves too, which are nobody's.

    No list of names says which rules are shared, so that we can catch our own teardown out. The second container has
    another ID and link policy, and rules that name its address don't count. Returns None if its ADD fails though the
    first one's didn't.
    """
    context, _ = _enter_new_host(context, conflist, context.timeout)
    context.log = Log(lambda _: None)
    attachment = Attachment(conflist.network, f"{_CONTAINER_ID}-other", conflist.ifname)
    runtime = _Runtime(context, attachment, args, list(map(_with_another_policy, plugins)), serve, lambda _: None)
    if list(runtime.perform("ADD"))[-1].status == FAILED and not first_add_failed:
        return None
    added = runtime.addresses()
    list(runtime.perform("DEL"))
    return {line for line in list_firewall(context) if added.isdisjoint(re.findall(r"[0-9a-f.:]+", line))}


def _with_another_policy(plugin: Delegate) -> Delegate:
    """The plugin with a different `allow` in each of its host links, so that they share no rules with the original."""

    def with_other_allow(owner: Json) -> Json:
        """The netconf or workload entry, with a different `allow` in its `hostLink` if it has one."""
        if (link := get(owner, "hostLink")) is None:
            return owner
        new_link = {**without(link, ["allow"]), "allow": [] if get(link, "allow") else ["9/tcp"]}
        return {**without(owner, ["hostLink"]), "hostLink": new_link}

    if plugin.type != OUR_TYPE:
        return plugin
    entries = list(map(with_other_allow, objects(plugin.config, "workloads")))
    return replace(plugin, config={**without(with_other_allow(plugin.config), ["workloads"]), "workloads": entries})


class _Runtime:
    """What libcni does with a conflist. The cni-order entry is served by this very code, installed or not."""

    def __init__(
        self, context: Context, attachment: Attachment, args: str, plugins: list[Delegate], serve: Serve, log: Write
    ) -> None:
        """Prepare to call `plugins` for one attachment, with `args` as CNI_ARGS. `serve` answers for cni-order."""
        self._context = context
        self._args = args
        self._plugins = plugins
        self._entry = serve
        self._log = log
        self._chain = Chain(attachment.ifname, attachment.network)
        self._container_id = attachment.container_id
        self._delegates = Delegates(context.runner, context.log, context.path, attachment, args)
        self._result: Json | None = None

    def perform(self, verb: str) -> Iterator[TrialStep]:
        """Call each plugin with the verb, in reverse for DEL, until one fails. The last step yielded is the verdict."""
        for plugin in reversed(self._plugins) if verb == "DEL" else self._plugins:
            try:
                self._call(verb, plugin)
            except Exception as error:
                said = error.said if isinstance(error, DelegateError) and plugin.has(known.MAPS_PORTS) else ""
                if not known.error_says(said, known.PORTS_UNCHECKED):
                    yield TrialStep(FAILED, f"{verb}: {as_cni_error(error).msg}")
                    return
                yield TrialStep("note", f"this old {plugin.type} fails every CHECK, unless it is one of the delegates")
        yield TrialStep("ok", verb, self._result if verb == "ADD" else None)

    def addresses(self) -> set[str]:
        """The global addresses in the container's netns, and those in the result."""
        with IPRoute(netns=_NETNS) as ip:
            global_addresses = (message.get("address") for message in ip.get_addr() if message["scope"] == 0)
            return {*global_addresses, *self._chain.ips}

    def _call(self, verb: str, plugin: Delegate) -> None:
        """Call one plugin, and keep its result for the next. Raises CniError if it fails."""
        if plugin.type != OUR_TYPE and verb != "ADD":
            self._delegates.call(verb, plugin, self._chain, _NETNS)
        elif plugin.type != OUR_TYPE:
            self._keep_result(self._delegates.add(plugin, self._chain, _NETNS)[1], plugin.version)
        elif answer := self._serve(verb, plugin):
            result = read_result(answer, plugin.version, self._chain.ifname, _NETNS, "the result")
            self._keep_result(result, plugin.version)

    def _keep_result(self, result: Result, version: str) -> None:
        """Remember a plugin's result, to be the next call's `prevResult`."""
        self._chain = replace(self._chain, result=result)
        self._result = write_result(result.stated, version)

    def _serve(self, verb: str, plugin: Delegate) -> Json:
        """Call cni-order's entry point in this process, and return its answer. Raises CniError if it fails."""
        overrides = {"cniVersion": plugin.version, "prevResult": self._result, "syslog": False}
        if verb == "DEL" and not get(plugin.config, "logLevel"):
            # Its warnings would be about the netns that we destroyed.
            overrides["logLevel"] = "error"
        netconf = {**without(plugin.config, overrides), **overrides}
        env = {
            "PATH": self._context.env.get("PATH", ""),
            "CNI_COMMAND": verb,
            "CNI_CONTAINERID": self._container_id,
            "CNI_NETNS": _NETNS,
            "CNI_IFNAME": self._chain.ifname,
            "CNI_ARGS": self._args,
            "CNI_PATH": ":".join(self._context.path),
        }
        output = bytearray()
        status = self._entry(env, lambda _: encode(netconf), output.extend, self._log)
        answer = decode(bytes(output) or b"{}", "the answer")
        if status:
            raise CniError(answer["code"], answer["msg"])
        return answer
