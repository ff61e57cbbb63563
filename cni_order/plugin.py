"""The plugin: environment and stdin in, status and stdout out. This is its one error boundary."""

from __future__ import annotations

from . import __version__
from .spec import versions

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping

    from .spec.document import Json
    from .spec.errors import CniError

    Read = Callable[[int], bytes]
    Write = Callable[[bytes], object]

# Nomad takes the first version number that it finds here for ours.
ABOUT = f"cni-order v{__version__}\nCNI protocol versions supported: {', '.join(versions.SUPPORTED)}\n"


def serve(env: Mapping[str, str], read: Read, stdout: Write, stderr: Write) -> int:
    """Serve one call, print its result or error, and return the exit status. `read` reads stdin, up to a limit."""
    if env["CNI_COMMAND"] == "VERSION":
        stdout(_version_answer(read))
        return 0
    # VERSION needs none of these, and they take most of a call's time to load.
    from .log import Log, SyslogLine
    from .spec.document import MAX_BYTES, decode, encode
    from .spec.errors import IO_FAILURE, CniError, ToleratedError, as_cni_error
    from .spec.parameters import read_environment
    from .verbs.dispatch import perform

    netconf: Json = {}
    syslog_line = SyslogLine(env)
    try:
        parameters = read_environment(env)
        try:
            data = read(MAX_BYTES + 1)
        except OSError as error:
            raise CniError(IO_FAILURE, f"can't read stdin: {error.strerror}") from None
        netconf = decode(data, "the network config")
        result = perform(parameters, netconf, env, stderr, syslog_line)
        answer = b"" if result is None else encode(result) + b"\n"
    except Exception as cause:
        failure = as_cni_error(cause)
        syslog_line.send(netconf, failure)
        _count_failure(failure, netconf, env["CNI_COMMAND"])
        if isinstance(failure, ToleratedError):
            return 0
        Log(stderr).trace(failure)
        stdout(encode(_error_answer(failure, netconf, env["CNI_COMMAND"])) + b"\n")
        return 1
    syslog_line.send(netconf)
    stdout(answer)
    return 0


def _count_failure(failure: CniError, netconf: Json, verb: str) -> None:
    """Add a failed call to the counter of failures. A network or a verb that isn't valid is counted as an empty one."""
    from .history import counters  # Few calls fail.
    from .log import valid_network_name

    known_verb = verb if verb in ("ADD", "CHECK", "DEL", "GC", "STATUS") else ""
    counters.increment(counters.FAILURES, valid_network_name(netconf), known_verb, failure.cause)


def _error_answer(failure: CniError, netconf: Json, verb: str) -> Json:
    """The specification's error object for a failure, in valid UTF-8, and in words that the runtime won't misread."""
    from .known.runtimes import as_del_error  # VERSION needs neither.
    from .spec.document import get

    version = get(netconf, "cniVersion")
    answer: Json = {"cniVersion": version if version in versions.SUPPORTED else versions.LATEST, "code": failure.code}
    for key, text in (("msg", failure.msg), ("details", failure.details)):
        if text:
            worded = as_del_error(text) if verb == "DEL" else text
            answer[key] = worded.encode(errors="backslashreplace").decode()
    return answer


def _version_answer(read: Read) -> bytes:
    """The answer to VERSION, whatever is on stdin. podman asks before every command, so this loads no JSON library."""
    try:
        question = b"".join(read(65536).split())
    except OSError:
        question = b""
    asked_for = (version for version in versions.SUPPORTED if f'"cniVersion":"{version}"'.encode() in question)
    echoed = next(asked_for, versions.LATEST)
    listed = ",".join(f'"{version}"' for version in versions.SUPPORTED)
    return f'{{"cniVersion":"{echoed}","supportedVersions":[{listed}]}}\n'.encode()
