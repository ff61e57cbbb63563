"""Calling other plugins: finding them, agreeing on a version, and reading their answers."""

from __future__ import annotations

from collections.abc import Sequence

from .config.chains import Chain, Delegate, range_sets, secondary_args, with_range_sets
from .host.process import Finished, Runner, find_program
from .known.causes import cause_of_error
from .known.plugins import MAKES_INTERFACE
from .log import Log
from .spec import versions
from .spec.document import MAX_BYTES, Json, decode, encode, get, is_too_deep
from .spec.errors import (
    DECODING_FAILURE,
    INCOMPATIBLE_VERSION,
    INTERNAL,
    CniError,
    ConfigError,
    DelegateError,
    MissingPluginError,
)
from .spec.parameters import NESTED, Attachment
from .spec.results import Result, read_bounded, write_result
from .spec.value import replace


class Delegates:
    """Calls the plugins in some folders, for one attachment. For STATUS and GC there is no attachment."""

    def __init__(
        self, runner: Runner, log: Log, path: Sequence[str], attachment: Attachment | None = None, args: str = ""
    ) -> None:
        """Prepare to call the plugins in the folders `path`, with `args` as their CNI_ARGS."""
        self._runner = runner
        self._log = log
        self._path = tuple(dict.fromkeys(path))
        self._attachment = attachment
        self._args = args
        self._supported: dict[str, list[str]] = {}

    def find(self, plugin: str, where: str) -> str:
        """The path of a plugin's executable. If there is none, it raises an error about the config key `where`."""
        if program := find_program(plugin, self._path):
            return program
        remedy = "install it, or add its folder to CNI_PATH"
        raise MissingPluginError(where, f'no plugin "{plugin}" in {":".join(self._path)}', remedy)

    def require(self, delegate: Delegate) -> None:
        """Raise if a delegate's plugin isn't installed, or is known to run an IPAM plugin that isn't."""
        self.find(delegate.type, f"{delegate.path}.type".lstrip("."))
        if delegate.ipam_type and delegate.has(MAKES_INTERFACE):
            self.find(delegate.ipam_type, f"{delegate.path}.ipam.type".lstrip("."))

    def supported(self, plugin: str, where: str) -> list[str]:
        """The CNI versions that a plugin speaks, by its answer to VERSION. Each plugin is asked only once."""
        if plugin not in self._supported:
            label = f"{where} ({plugin})"
            env = self._environment("VERSION", None, "")
            finished = self._run(self.find(plugin, where), {"cniVersion": versions.LATEST}, env, label)
            listed = get(_parse_stdout(finished, label), "supportedVersions")
            if not isinstance(listed, list):
                listed = []
            self._supported[plugin] = [version for version in listed if isinstance(version, str)]
        return self._supported[plugin]

    def negotiate(self, delegate: Delegate) -> Delegate:
        """The delegate at its own version if its plugin speaks that, or else at the highest that we both speak.

        It raises if there is none, or if the config pins a version that the plugin lacks.
        """
        spoken = self.supported(delegate.type, delegate.path)
        if delegate.version in spoken:
            return delegate
        if not delegate.pinned and (common := versions.highest_common(spoken)):
            return replace(delegate, version=common)
        wanted = f"its cniVersion {delegate.version}" if delegate.pinned else "any version that we speak"
        speaks = ", ".join(spoken) or "none"
        raise ConfigError(
            delegate.path, f"{delegate.type} lacks {wanted}; it speaks {speaks}", code=INCOMPATIBLE_VERSION
        )

    def add(self, delegate: Delegate, chain: Chain, netns: str) -> tuple[Delegate, Result]:
        """Run a delegate's ADD. Returns the delegate at the version that it accepted, and its result."""
        delegate, finished = self._send_negotiating("ADD", delegate, chain, netns)
        assert finished
        label = _label(delegate, chain)
        try:
            answer = _parse_stdout(finished, label)
            return delegate, read_bounded(answer, delegate.version, chain.ifname, netns, f"{label}: its result")
        except CniError as error:
            raise CniError(error.code, error.msg, error.details or finished.complaint).caused_like(error) from None

    def call(self, verb: str, delegate: Delegate, chain: Chain, netns: str = "", extra: Json | None = None) -> None:
        """Send a delegate a verb that has no result, with `extra` added to its config, unless its version lacks it."""
        if verb in ("STATUS", "GC"):  # Old plugins reject these with an unrelated error, so ask first.
            delegate = self.negotiate(delegate)
        self._send_negotiating(verb, replace(delegate, config={**delegate.config, **(extra or {})}), chain, netns)

    def release_lease(self, delegate: Delegate, chain: Chain) -> None:
        """Send a delegate's IPAM plugin the DEL that the delegate would have."""
        self._send_negotiating("DEL", _ipam_of(delegate), chain, "")

    def take_lease(self, delegate: Delegate, chain: Chain, netns: str) -> Result:
        """Send a delegate's IPAM plugin the ADD that the delegate would have, and return its result."""
        return self.add(_ipam_of(delegate), replace(chain, result=None), netns)[1]

    def _send_negotiating(
        self, verb: str, delegate: Delegate, chain: Chain, netns: str
    ) -> tuple[Delegate, Finished | None]:
        """Send a verb, and once more at another version if the plugin refuses this one.

        Returns the delegate at the version that was used, and the finished process, or None if that lacks the verb.
        """
        if (spoken := self._supported.get(delegate.type)) and delegate.version not in spoken:
            delegate = self.negotiate(delegate)
        try:
            return delegate, self._send(verb, delegate, chain, netns)
        except CniError as error:
            if error.code != INCOMPATIBLE_VERSION or delegate.pinned:
                raise
            agreed = self.negotiate(delegate)
            if agreed.version == delegate.version:
                raise
            return agreed, self._send(verb, agreed, chain, netns)

    def _send(self, verb: str, delegate: Delegate, chain: Chain, netns: str) -> Finished | None:
        """Run a delegate's plugin with its config and the chain's result, unless its version lacks the verb."""
        if not versions.has_verb(delegate.version, verb):
            return None
        if verb != "ADD" and delegate.has_many_ranges:  # host-local then goes by the container's ID alone.
            delegate = with_range_sets(delegate, [ranges[:1] for ranges in range_sets(delegate)])
        request = {**delegate.config, "cniVersion": delegate.version}
        if chain.result:
            request["prevResult"] = write_result(chain.result.stated, delegate.version)
        label = _label(delegate, chain)
        self._log.debug(f"{verb} {label} at {delegate.version}")
        program = self.find(delegate.type, delegate.path)
        return self._run(program, request, self._environment(verb, chain, netns), label)

    def _environment(self, verb: str, chain: Chain | None, netns: str) -> dict[str, str]:
        """The CNI_* variables for a plugin's call, and the one that tells a nested cni-order of us."""
        env = dict.fromkeys(("CNI_CONTAINERID", "CNI_IFNAME", "CNI_ARGS"), "")
        if self._attachment and chain:
            args = self._args if chain.ifname == self._attachment.ifname else secondary_args(self._args)
            env.update(CNI_CONTAINERID=self._attachment.container_id, CNI_IFNAME=chain.ifname, CNI_ARGS=args)
        return {**env, "CNI_COMMAND": verb, "CNI_NETNS": netns, "CNI_PATH": ":".join(self._path), NESTED: "1"}

    def _run(self, program: str, request: Json, env: dict[str, str], label: str) -> Finished:
        """Run a plugin with `request` on its stdin, and log its stderr. It raises DelegateError if the plugin fails."""
        finished = self._runner.run([program], encode(request), env=env, label=label, limit=MAX_BYTES)
        if finished.status != 0:
            error = _error_from(finished, label)
            plugin = program.rpartition("/")[2]
            raise error.because(cause_of_error(plugin, error.said) or error.cause, plugin=plugin)
        # The specification has a delegate's stderr passed on. VERSION is our own question, which a runtime didn't ask.
        pass_on = self._log.info if env["CNI_COMMAND"] == "VERSION" else self._log.warning
        if finished.complaint:
            pass_on(f"{label}: {finished.complaint}")
        return finished


def _ipam_of(delegate: Delegate) -> Delegate:
    """A delegate that runs this one's IPAM plugin directly, with the same config."""
    return replace(delegate, path=f"{delegate.path}.ipam", config={**delegate.config, "type": delegate.ipam_type})


def _label(delegate: Delegate, chain: Chain) -> str:
    """How messages name a delegate, such as `delegates[0] (bridge on eth0)`."""
    if chain.ifname:
        return f"{delegate.path} ({delegate.type} on {chain.ifname})"
    return f"{delegate.path} ({delegate.type})"


def _parse_stdout(finished: Finished, label: str) -> Json:
    """The JSON object on a plugin's stdout. If there is none, it raises an error that shows the output."""
    try:
        return decode(bytes(finished.stdout), f"{label}: its output")
    except CniError as error:
        shown = finished.stdout[:500].decode(errors="replace")
        raise CniError(DECODING_FAILURE, error.msg, f"{finished.complaint}\nstdout: {shown}".strip()) from None


def _error_from(finished: Finished, label: str) -> DelegateError:
    """The error for a plugin that has failed: the one that it printed, with its code, or else how it ended."""
    ended = f"exit {finished.status}" if finished.status > 0 else f"signal {-finished.status}"
    try:
        answer = _parse_stdout(finished, label)
    except CniError as error:
        return DelegateError(INTERNAL, f"{label}: ended by {ended} without a CNI error", error.details, "")
    code, msg, details = (_error_field(answer, key) for key in ("code", "msg", "details"))
    return DelegateError(
        code if type(code) is int and code > 0 else INTERNAL,
        f"{label}: {msg or 'ended by ' + ended}",
        "\n".join(str(text) for text in (details, finished.complaint) if text),
        str(msg or ""),
    )


def _error_field(answer: Json, key: str) -> object:
    """A field of a plugin's error, or None if it is missing or nested too deeply to be printed."""
    field = get(answer, key)
    return None if is_too_deep(field) else field
