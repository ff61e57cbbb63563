"""Records from and to their JSON. docs/records.md describes the format.

Every later release must open what this one writes. Add optional keys freely; anything else needs a new
format number and a migration.
"""

from __future__ import annotations

from ..config.chains import Chain, Delegate, LentDevice, is_plugin_name
from ..spec import versions
from ..spec.document import Json, encode, get
from ..spec.errors import CniError
from ..spec.parameters import Attachment, is_ifname, is_name
from ..spec.results import Result, read_result, write_result
from .model import ADDING, ATTACHED, DELETING, Origin, Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .link import LinkPlan


FORMAT = 1
_NONE = type(None)
_SHARED_KEYS = ("args", "runtimeConfig")
_LARGE = 1024  # Bytes.


class NewerFormatError(ValueError):
    pass


def to_json(record: Record) -> Json:
    origin, shared = record.origin, _large_shared_objects(record.config)
    uptimes = {"created": record.created_uptime, "finished": record.finished_uptime}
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
        "chains": [_chain_to_json(chain, shared) for chain in record.chains],
        "containerLinks": {name: {"index": i, "mac": mac} for name, (i, mac) in record.inside.items()},
        "hostLinks": {name: {"index": i, "mac": mac} for name, (i, mac) in record.outside.items()},
        "result": record.result and write_result(record.result),
        "primary": {"ifname": record.primary, "reason": record.reason},
        "hostLink": record.link and record.link.to_json(),
        **({"uptime": uptimes} if record.created_uptime is not None else {}),
        **({"failure": record.failure} if record.failure else {}),
        **({"reserved": list(record.reserved)} if record.reserved else {}),
        **({"lostLeases": list(record.lost_leases)} if record.lost_leases else {}),
        **({"seenPorts": list(record.seen_ports)} if record.seen_ports else {}),
    }


def _large_shared_objects(config: Json) -> Json:
    """Those objects of the call's config that delegates are given too, and that are too large to repeat for each."""
    objects = {key: get(config, key) for key in _SHARED_KEYS}
    return {key: item for key, item in objects.items() if isinstance(item, dict) and len(encode(item)) > _LARGE}


def _chain_to_json(chain: Chain, shared: Json) -> Json:
    return {
        "ifname": chain.ifname,
        "network": chain.network,
        "named": chain.named,
        "inherited": chain.inherited,
        "delegates": [_delegate_to_json(delegate, shared) for delegate in chain.delegates],
        "added": chain.added,
        "result": chain.result and write_result(chain.result),
        **({"device": {"name": chain.device.name, "physical": chain.device.physical}} if chain.device else {}),
    }


def _delegate_to_json(delegate: Delegate, shared: Json) -> Json:
    config = delegate.config
    derived = {key: _changes(base, config[key]) for key, base in shared.items() if isinstance(config.get(key), dict)}
    return {
        "path": delegate.path,
        "config": {key: item for key, item in config.items() if key not in derived},
        **({"derived": derived} if derived else {}),
        "cniVersion": delegate.version,
        "pinned": delegate.pinned,
        **({"direct": delegate.direct, "reason": delegate.reason} if delegate.reason else {}),
        **({"backend": delegate.backend} if delegate.backend else {}),
    }


def _changes(base: Json, changed: Json) -> Json:
    """How to make one object from another. A value that was passed on is the very same object, so `is` finds it."""
    differing = {key: item for key, item in changed.items() if key not in base or item is not base[key]}
    nested = {key for key, item in differing.items() if isinstance(item, dict) and isinstance(base.get(key), dict)}
    return {
        "without": [key for key in base if key not in changed],
        "with": {key: item for key, item in differing.items() if key not in nested},
        "within": {key: _changes(base[key], item) for key, item in differing.items() if key in nested},
    }


def _with_changes(base: object, changes: Json) -> Json:
    """The object that `_changes` describes."""
    if not isinstance(base, dict):
        raise ValueError('its "derived" changes what its "config" lacks')
    dropped = set(_strings(changes, "without"))
    nested = {key: _with_changes(base.get(key), inner) for key, inner in take(changes, "within", dict).items()}
    return {**{key: item for key, item in base.items() if key not in dropped}, **take(changes, "with", dict), **nested}


def from_json(data: Json) -> Record:
    """Raises ValueError for anything but a whole record."""
    number = take(data, "format", int)
    if number > FORMAT:
        raise NewerFormatError(f"it has format {number}, from a newer release")
    origin, primary = take(data, "origin", dict), take(data, "primary", dict)
    link, netns_path = take(data, "hostLink", dict, _NONE), take(origin, "netnsPath", str)
    config, uptimes = take(data, "config", dict), take(data, "uptime", dict, _NONE) or {}
    return Record(
        attachment=Attachment(_name(data, "network"), _name(data, "containerID"), _ifname(data)),
        state=_one_of(data, "state", (ADDING, ATTACHED, DELETING)),
        created=take(data, "created", float, int),
        finished=take(data, "finished", float, int, _NONE),
        created_uptime=take(uptimes, "created", float, int, _NONE),
        finished_uptime=take(uptimes, "finished", float, int, _NONE),
        origin=Origin(
            path=netns_path,
            boot_id=take(origin, "bootID", str),
            netns=_identity(origin["netns"]) if take(origin, "netns", dict, _NONE) else None,
            host_netns=_identity(take(origin, "hostNetns", dict)),
            mount_ns=_identity(take(origin, "mountNamespace", dict)),
            pid_ns=take(origin, "pidNamespace", int, _NONE),
        ),
        cni_path=_strings(data, "cniPath"),
        cni_args=take(data, "cniArgs", str),
        config=config,
        timeout=take(data, "timeout", float, int),
        chains=tuple(_chain(item, netns_path, config) for item in take(data, "chains", list)),
        inside=_links(take(data, "containerLinks", dict)),
        outside=_links(take(data, "hostLinks", dict)),
        result=_result(data, netns_path),
        primary=take(primary, "ifname", str, _NONE),
        reason=take(primary, "reason", str),
        link=None if link is None else _link(link),
        failure=take(data, "failure", str, _NONE) or "",
        reserved=_reserved(data) if "reserved" in data else (),
        lost_leases=_strings(data, "lostLeases") if "lostLeases" in data else (),
        seen_ports=_seen_ports(data) if "seenPorts" in data else (),
    )


def _link(data: Json) -> LinkPlan:
    from .link import link_from_json  # Most attachments have none.

    return link_from_json(data)


def _reserved(data: Json) -> tuple[str, ...]:
    """Each becomes part of a path."""
    names = _strings(data, "reserved")
    require(all(name and not name.strip("0123456789abcdef.:") for name in names), "reserved")
    return names


def _seen_ports(data: Json) -> tuple[str, ...]:
    """Each becomes part of a path."""
    names = _strings(data, "seenPorts")
    require(all(map(is_name, names)), "seenPorts")
    return names


def _chain(data: Json, netns_path: str, call_config: Json) -> Chain:
    return Chain(
        ifname=_ifname(data),
        network=_name(data, "network"),
        delegates=tuple(_delegate(item, call_config) for item in take(data, "delegates", list)),
        named=take(data, "named", bool),
        inherited=take(data, "inherited", bool),
        added=take(data, "added", int),
        device=_device(take(data, "device", dict)) if "device" in data else None,
        result=_result(data, netns_path),
    )


def _device(data: Json) -> LentDevice:
    require(is_ifname(take(data, "name", str)), "device")
    return LentDevice(data["name"], take(data, "physical", bool))


def _delegate(data: Json, call_config: Json) -> Delegate:
    config = take(data, "config", dict)
    if derived := take(data, "derived", dict, _NONE):
        config = config | {key: _with_changes(get(call_config, key), changes) for key, changes in derived.items()}
    require(is_plugin_name(take(config, "type", str)), "type")
    version = _one_of(data, "cniVersion", versions.SUPPORTED)
    way = data.get("direct") is True, take(data, "reason", str, _NONE) or ""
    backend = take(data, "backend", str, _NONE) or ""
    return Delegate(take(data, "path", str), config, version, take(data, "pinned", bool), *way, backend)


def _result(data: Json, netns_path: str) -> Result | None:
    value = take(data, "result", dict, _NONE)
    try:
        return None if value is None else read_result(value, versions.LATEST, "", netns_path, "its result")
    except CniError as error:
        raise ValueError(error.msg) from None


def _identity(data: Json) -> tuple[int, int | None]:
    return take(data, "inode", int), take(data, "cookie", int, _NONE)


def _links(data: Json) -> dict[str, tuple[int, str]]:
    return {name: (take(link, "index", int), take(link, "mac", str)) for name, link in data.items()}


def require(valid: bool, key: str) -> None:
    if not valid:
        raise ValueError(f'its "{key}" is missing or invalid')


def take(data: object, key: str, *kinds: type) -> Any:
    value = data.get(key) if isinstance(data, dict) else ...
    if type(value) not in kinds:
        require(False, key)
    return value


def _strings(data: Json, key: str) -> tuple[str, ...]:
    items = tuple(take(data, key, list))
    require(all(isinstance(item, str) for item in items), key)
    return items


def _one_of(data: Json, key: str, choices: tuple[str, ...]) -> str:
    require(take(data, key, str) in choices, key)
    return str(data[key])


def _name(data: Json, key: str) -> str:
    require(is_name(take(data, key, str)), key)
    return str(data[key])


def _ifname(data: Json) -> str:
    require(is_ifname(take(data, "ifname", str)), "ifname")
    return str(data["ifname"])
