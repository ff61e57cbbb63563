"""The plugin: environment and stdin in, status and stdout out. This is its one error boundary."""

from __future__ import annotations

from . import __version__
from .spec import versions

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping

    Read = Callable[[int], bytes]
    Write = Callable[[bytes], object]

# Nomad takes the first version number that it finds here for ours.
ABOUT = f"cni-order v{__version__}\nCNI protocol versions supported: {', '.join(versions.SUPPORTED)}\n"


def serve(env: Mapping[str, str], read: Read, stdout: Write, stderr: Write) -> int:
    """Serve one call. `read` gives stdin, up to a number of bytes."""
    if env["CNI_COMMAND"] == "VERSION":
        stdout(_version_answer(read))
        return 0
    from .log import Log, SyslogLine
    from .spec.document import MAX_BYTES, decode, encode, get
    from .spec.errors import IO_FAILURE, CniError, as_cni_error
    from .spec.parameters import read_environment
    from .verbs.dispatch import perform

    netconf, line = {}, SyslogLine(env)
    try:
        parameters = read_environment(env)
        try:
            data = read(MAX_BYTES + 1)
        except OSError as error:
            raise CniError(IO_FAILURE, f"can't read stdin: {error.strerror}") from None
        netconf = decode(data, "the network config")
        result = perform(parameters, netconf, env, stderr, line)
        answer = b"" if result is None else encode(result) + b"\n"
    except Exception as cause:
        failure, version = as_cni_error(cause), get(netconf, "cniVersion")
        line.send(netconf, failure.code)
        Log(stderr).trace(failure)
        fields = {"cniVersion": version if version in versions.SUPPORTED else versions.LATEST, "code": failure.code}
        texts = {"msg": failure.msg, "details": failure.details}
        stdout(encode(fields | {key: _for_runtime(text, env) for key, text in texts.items() if text}) + b"\n")
        return 1
    line.send(netconf)
    stdout(answer)
    return 0


def _for_runtime(text: str, env: Mapping[str, str]) -> str:
    from .known.runtimes import as_del_error

    if env["CNI_COMMAND"] == "DEL":
        text = as_del_error(text)
    return text.encode(errors="backslashreplace").decode()


def _version_answer(read: Read) -> bytes:
    """podman asks before every command, so this loads no JSON library. Any input gets an answer."""
    try:
        asked = b"".join(read(65536).split())
    except OSError:
        asked = b""
    echoed = next((v for v in versions.SUPPORTED if f'"cniVersion":"{v}"'.encode() in asked), versions.LATEST)
    listed = ",".join(f'"{version}"' for version in versions.SUPPORTED)
    return f'{{"cniVersion":"{echoed}","supportedVersions":[{listed}]}}\n'.encode()
