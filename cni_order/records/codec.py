"""Records from and to their JSON. docs/records.md describes the format.

Every later release must open what this one writes. Add optional keys freely; anything else needs a new
format number and a migration.
"""

from __future__ import annotations

from ..config.chains import Chain, Delegate, is_plugin_name
from ..spec import versions
from ..spec.addresses import Cidr
from ..spec.conversion import read_result, write_result
from ..spec.document import Json
from ..spec.errors import CniError
from ..spec.parameters import Attachment, is_ifname, is_name
from ..spec.results import Result
from .model import ADDING, ATTACHED, DELETING, LinkPlan, Origin, Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

FORMAT = 1
_NONE = type(None)


class NewerFormatError(ValueError):
    pass


def to_json(record: Record) -> Json:
    origin = record.origin
    return {
        "format": FORMAT,
        "network": record.attachment.network,
        "containerID": record.attachment.container_id,
        "ifname": record.attachment.ifname,
        "state": record.state,
        "created": record.created,
        "finished": record.finished,
        "origin": {
            "netnsPath": origin.path,
            "bootID": origin.boot_id,
            "netns": origin.netns and {"inode": origin.netns[0], "cookie": origin.netns[1]},
            "hostNetns": {"inode": origin.host_netns[0], "cookie": origin.host_netns[1]},
            "mountNamespace": {"inode": origin.mount_ns[0], "cookie": origin.mount_ns[1]},
            "pidNamespace": origin.pid_ns,
        },
        "cniPath": list(record.cni_path),
        "cniArgs": record.cni_args,
        "config": record.config,
        "timeout": record.timeout,
        "chains": [_chain_to_json(chain) for chain in record.chains],
        "containerLinks": {name: {"index": i, "mac": mac} for name, (i, mac) in record.inside.items()},
        "hostLinks": {name: {"index": i, "mac": mac} for name, (i, mac) in record.outside.items()},
        "result": record.result and write_result(record.result),
        "primary": {"ifname": record.primary, "reason": record.reason},
        "hostLink": record.link and link_to_json(record.link),
    }


def _chain_to_json(chain: Chain) -> Json:
    return {
        "ifname": chain.ifname,
        "network": chain.network,
        "named": chain.named,
        "inherited": chain.inherited,
        "delegates": [
            {"path": d.path, "config": d.config, "cniVersion": d.version, "pinned": d.pinned} for d in chain.delegates
        ],
        "added": chain.added,
        "result": chain.result and write_result(chain.result),
    }


def link_to_json(link: LinkPlan) -> Json:
    return {
        "ifname": link.ifname,
        "mtu": link.mtu,
        "container": [str(cidr) for cidr in link.container],
        "fixed": [str(cidr) for cidr in link.fixed],
        "host": [str(cidr) for cidr in link.host],
        "routes": [str(cidr) for cidr in link.routes],
        "allow": None if link.allow is None else list(link.allow),
        "mapsPorts": link.maps_ports,
    }


def from_json(data: Json) -> Record:
    """Raises ValueError for anything but a whole record."""
    number = _take(data, "format", int)
    if number > FORMAT:
        raise NewerFormatError(f"it has format {number}, from a newer release")
    origin, primary = _take(data, "origin", dict), _take(data, "primary", dict)
    link = _take(data, "hostLink", dict, _NONE)
    return Record(
        attachment=Attachment(_name(data, "network"), _name(data, "containerID"), _ifname(data)),
        state=_one_of(data, "state", (ADDING, ATTACHED, DELETING)),
        created=_take(data, "created", float, int),
        finished=_take(data, "finished", float, int, _NONE),
        origin=Origin(
            path=_take(origin, "netnsPath", str),
            boot_id=_take(origin, "bootID", str),
            netns=_identity(origin["netns"]) if _take(origin, "netns", dict, _NONE) else None,
            host_netns=_identity(_take(origin, "hostNetns", dict)),
            mount_ns=_identity(_take(origin, "mountNamespace", dict)),
            pid_ns=_take(origin, "pidNamespace", int, _NONE),
        ),
        cni_path=_strings(data, "cniPath"),
        cni_args=_take(data, "cniArgs", str),
        config=_take(data, "config", dict),
        timeout=_take(data, "timeout", float, int),
        chains=tuple(_chain(item) for item in _take(data, "chains", list)),
        inside=_links(_take(data, "containerLinks", dict)),
        outside=_links(_take(data, "hostLinks", dict)),
        result=_result(data),
        primary=_take(primary, "ifname", str, _NONE),
        reason=_take(primary, "reason", str),
        link=None if link is None else _link(link),
    )


def _chain(data: Json) -> Chain:
    return Chain(
        ifname=_ifname(data),
        network=_name(data, "network"),
        delegates=tuple(_delegate(item) for item in _take(data, "delegates", list)),
        named=_take(data, "named", bool),
        inherited=_take(data, "inherited", bool),
        added=_take(data, "added", int),
        result=_result(data),
    )


def _delegate(data: Json) -> Delegate:
    config = _take(data, "config", dict)
    _require(is_plugin_name(_take(config, "type", str)), "type")
    version = _one_of(data, "cniVersion", versions.SUPPORTED)
    return Delegate(_take(data, "path", str), config, version, _take(data, "pinned", bool))


def _link(data: Json) -> LinkPlan:
    from ..config.hostlink import normal_allow_entry

    allow = None if data.get("allow") is None else _strings(data, "allow")
    _require(all(normal_allow_entry(entry) == entry for entry in allow or ()), "allow")
    container, fixed, host, routes = (
        tuple(map(Cidr.parse, _strings(data, key))) for key in ("container", "fixed", "host", "routes")
    )
    mtu, maps_ports = _take(data, "mtu", int), _take(data, "mapsPorts", bool)
    return LinkPlan(_ifname(data), mtu, container, fixed, host, routes, allow, maps_ports)


def _result(data: Json) -> Result | None:
    value = _take(data, "result", dict, _NONE)
    try:
        return None if value is None else read_result(value, versions.LATEST, "", "", "its result")
    except CniError as error:
        raise ValueError(error.msg) from None


def _identity(data: Json) -> tuple[int, int | None]:
    return _take(data, "inode", int), _take(data, "cookie", int, _NONE)


def _links(data: Json) -> dict[str, tuple[int, str]]:
    return {name: (_take(link, "index", int), _take(link, "mac", str)) for name, link in data.items()}


def _require(valid: bool, key: str) -> None:
    if not valid:
        raise ValueError(f'its "{key}" is missing or invalid')


def _take(data: object, key: str, *kinds: type) -> Any:
    value = data.get(key) if isinstance(data, dict) else ...
    _require(type(value) in kinds, key)
    return value


def _strings(data: Json, key: str) -> tuple[str, ...]:
    items = tuple(_take(data, key, list))
    _require(all(isinstance(item, str) for item in items), key)
    return items


def _one_of(data: Json, key: str, choices: tuple[str, ...]) -> str:
    _require(_take(data, key, str) in choices, key)
    return str(data[key])


def _name(data: Json, key: str) -> str:
    _require(is_name(_take(data, key, str)), key)
    return str(data[key])


def _ifname(data: Json) -> str:
    _require(is_ifname(_take(data, "ifname", str)), "ifname")
    return str(data["ifname"])
