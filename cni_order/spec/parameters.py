"""The parameters of a call: its environment variables, network name and version."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping

from . import versions
from .document import Json, describe, get
from .errors import DECODING_FAILURE, INCOMPATIBLE_VERSION, INVALID_CONFIG, INVALID_ENVIRONMENT, CniError
from .value import comparable, value

REQUIRED = {
    "ADD": ("CNI_CONTAINERID", "CNI_NETNS", "CNI_IFNAME"),
    "CHECK": ("CNI_CONTAINERID", "CNI_NETNS", "CNI_IFNAME"),
    "DEL": ("CNI_CONTAINERID", "CNI_IFNAME"),
}
NESTED = "CNI_ORDER_DELEGATE"  # Set for delegates, so that a copy of us under another name knows.
DEFAULT_PATH = ("/opt/cni/bin", "/usr/lib/cni", "/usr/libexec/cni")
NAME_RULE = "must be an ASCII letter or digit, followed by those or _.-"
IFNAME_RULE = 'must be 1 to 15 bytes, not "." or "..", without "/", ":" or white space'


@comparable
class Attachment:
    """What identifies one ADD, and the DEL that undoes it."""

    network: str
    container_id: str
    ifname: str

    @property
    def digest(self) -> str:
        """The SHA-512 of "network/container ID/interface", in hex."""
        return sha512(str(self))

    def __str__(self) -> str:
        """As messages name it: `network/container ID/ifname`."""
        return f"{self.network}/{self.container_id}/{self.ifname}"


@value
class Parameters:
    """The CNI_* variables. An empty one is a missing one."""

    verb: str
    container_id: str
    netns: str
    ifname: str
    args: str
    path: tuple[str, ...]
    netns_override: bool


def is_name(text: str) -> bool:
    """Whether this is a valid network name or container ID."""
    plain = text.replace("_", "a").replace(".", "a").replace("-", "a")
    return text.isascii() and text[:1].isalnum() and plain.isalnum()


def is_ifname(text: str) -> bool:
    """Whether this is a valid name for a network interface."""
    return (
        _is_utf8(text)
        and 0 < len(text.encode()) <= 15
        and text not in (".", "..")
        and text.split() == [text]
        and {"/", ":", "\0"}.isdisjoint(text)
    )


def _is_utf8(text: str) -> bool:
    """Whether a text can be written as UTF-8. One that came from other bytes in the environment can't."""
    return text.encode(errors="replace").decode() == text


def split_path(text: str) -> tuple[str, ...]:
    """The folders in a CNI_PATH, made absolute, or the usual plugin folders if it has none."""
    return tuple(os.path.abspath(folder) for folder in text.split(":") if folder) or DEFAULT_PATH


def split_args(text: str) -> dict[str, str]:
    """The keys and values in a CNI_ARGS, such as "K1=V1;K2=V2"."""
    pairs = (pair.partition("=") for pair in text.split(";"))
    return {key: setting for key, _, setting in pairs if key}


def read_environment(env: Mapping[str, str]) -> Parameters:
    """A call's CNI_* variables. Raises CniError if one that its verb needs is missing or invalid."""
    verb = env.get("CNI_COMMAND", "")
    required = REQUIRED.get(verb, ())
    if missing := [name for name in required if not env.get(name)]:
        raise CniError(INVALID_ENVIRONMENT, f"required env variables [{','.join(missing)}] missing")
    if required and not is_name(env["CNI_CONTAINERID"]):
        raise CniError(INVALID_ENVIRONMENT, f"CNI_CONTAINERID {env['CNI_CONTAINERID']!r} {NAME_RULE}")
    if required and not is_ifname(env["CNI_IFNAME"]):
        raise CniError(INVALID_ENVIRONMENT, f"CNI_IFNAME {env['CNI_IFNAME']!r} {IFNAME_RULE}")
    if verb == "ADD":
        for name in ("CNI_NETNS", "CNI_ARGS", "CNI_PATH"):  # These are recorded.
            if not _is_utf8(env.get(name, "")):
                raise CniError(INVALID_ENVIRONMENT, f"{name} is not valid UTF-8")
    netns = env.get("CNI_NETNS", "")
    return Parameters(
        verb=verb,
        container_id=env.get("CNI_CONTAINERID", ""),
        netns=os.path.abspath(netns) if netns and not os.path.isabs(netns) else netns,
        ifname=env.get("CNI_IFNAME", ""),
        args=env.get("CNI_ARGS", ""),
        path=split_path(env.get("CNI_PATH", "")),
        netns_override=env.get("CNI_NETNS_OVERRIDE", "").lower() in ("1", "true"),
    )


def read_network_name(netconf: Json) -> str:
    """The `name` in a network's config. Raises CniError if it is missing or invalid."""
    name = get(netconf, "name")
    if name in (None, ""):
        raise CniError(INVALID_CONFIG, "name: missing network name")
    if not isinstance(name, str) or not is_name(name):
        raise CniError(INVALID_CONFIG, f"name: {describe(name)} {NAME_RULE}")
    return name


def read_version(netconf: Json, verb: str) -> str:
    """The `cniVersion` in a network's config, or the default. Raises CniError if it is unknown or lacks the verb."""
    if verb not in versions.INTRODUCED:
        raise CniError(INVALID_ENVIRONMENT, f"unknown CNI_COMMAND {verb!r}")
    version = get(netconf, "cniVersion")
    if version in (None, ""):
        version = versions.DEFAULT
    if not isinstance(version, str):
        raise CniError(DECODING_FAILURE, f'cniVersion: must be a string like "1.0.0", not {describe(version)}')
    if version not in versions.SUPPORTED:
        known = ", ".join(versions.SUPPORTED)
        raise CniError(INCOMPATIBLE_VERSION, f"cniVersion: {describe(version)} is not one of {known}")
    if not versions.has_verb(version, verb):
        needed = versions.INTRODUCED[verb]
        raise CniError(INCOMPATIBLE_VERSION, f"cniVersion: {verb} needs {needed} or later, not {version}")
    return version


# hashlib loads OpenSSL, which costs 8 ms and 4 MB. The built-in module gives the same digests.
try:
    _sha512 = __import__("_sha2" if sys.version_info >= (3, 12) else "_sha512").sha512
except ImportError:
    from hashlib import sha512 as _sha512


def sha512(text: str) -> str:
    """The SHA-512 of a text, in hex."""
    return str(_sha512(text.encode(errors="surrogateescape")).hexdigest())
