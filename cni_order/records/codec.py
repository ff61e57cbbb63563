"""Records from and to their JSON. docs/records.md describes the format.

Every later release must open what this one writes. Add optional keys freely; anything else needs a new
format number, and a place in `migrate`.
"""

from __future__ import annotations

from functools import lru_cache

from ..config.chains import Chain, Delegate, LentDevice, is_plugin_name
from ..spec import versions
from ..spec.document import Json, encode, get, parse
from ..spec.errors import CniError
from ..spec.parameters import Attachment, is_ifname, is_name
from ..spec.results import Result, read_result, write_result
from .fields import NULL, require, take, take_strings
from .model import ADDING, ATTACHED, DELETING, Origin, Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .link import LinkPlan


FORMAT = 1
# The optional keys that list names of interfaces, by the record's field.
_LISTS_OF_INTERFACES = {
    "lost_leases": "lostLeases",
    "remaking": "remaking",
    "pending_leases": "pendingLeases",
    "expired_leases": "expiredLeases",
}
_SHARED_KEYS = ("args", "runtimeConfig")
_LARGE = 1024  # Bytes.
_parse_once = lru_cache(32)(parse)


class NewerFormatError(ValueError):
    """The record was written by a newer release, in a format that this one can't read."""


def to_json(record: Record) -> Json:
    """A record as the JSON object that is stored on disk."""
    origin = record.origin
    shared = _large_shared_objects(record.config)
    data: Json = {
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
        "containerLinks": _links_to_json(record.inside),
        "hostLinks": _links_to_json(record.outside),
        "result": record.result and write_result(record.result),
        "primary": {"ifname": record.primary, "reason": record.reason},
        "hostLink": record.link and record.link.to_json(),
    }
    if record.created_uptime is not None:
        data["uptime"] = {"created": record.created_uptime, "finished": record.finished_uptime}
    if record.failure:
        data["failure"] = record.failure
    if record.reserved:
        data["reserved"] = list(record.reserved)
    for field, key in _LISTS_OF_INTERFACES.items():
        if names := getattr(record, field):
            data[key] = list(names)
    if record.seen_ports:
        data["seenPorts"] = list(record.seen_ports)
    return data


def _large_shared_objects(config: Json) -> Json:
    """Those objects of the call's config that delegates are given too, and that are too large to repeat for each."""
    objects = {key: get(config, key) for key in _SHARED_KEYS}
    return {key: item for key, item in objects.items() if isinstance(item, dict) and len(encode(item)) > _LARGE}


def _links_to_json(links: dict[str, tuple[int, str]]) -> Json:
    """The index and MAC of each interface, by name, as a record holds them."""
    return {name: {"index": index, "mac": mac} for name, (index, mac) in links.items()}


def _chain_to_json(chain: Chain, shared: Json) -> Json:
    """A chain as a record holds it. `shared` has the call's large objects, which aren't repeated."""
    data: Json = {
        "ifname": chain.ifname,
        "network": chain.network,
        "named": chain.named,
        "inherited": chain.inherited,
        "delegates": [_delegate_to_json(delegate, shared) for delegate in chain.delegates],
        "added": chain.added,
        "result": chain.result and write_result(chain.result),
    }
    if chain.device:
        data["device"] = {"name": chain.device.name, "physical": chain.device.physical}
    return data


def _delegate_to_json(delegate: Delegate, shared: Json) -> Json:
    """A delegate as a record holds it. Its copies of the `shared` objects are stored as changes to those."""
    config = delegate.config
    derived = {key: _changes(base, config[key]) for key, base in shared.items() if isinstance(config.get(key), dict)}
    data: Json = {"path": delegate.path, "config": {key: item for key, item in config.items() if key not in derived}}
    if derived:
        data["derived"] = derived
    data["cniVersion"] = delegate.version
    data["pinned"] = delegate.pinned
    if delegate.reason:
        data["direct"] = delegate.direct
        data["reason"] = delegate.reason
    if delegate.backend:
        data["backend"] = delegate.backend
    return data


def _changes(base: Json, changed: Json) -> Json:
    """The changes that turn the object `base` into `changed`, for `_with_changes` to apply.

    A value that was passed on is the very same object, so `is` finds it.
    """
    differing = {key: item for key, item in changed.items() if key not in base or item is not base[key]}
    nested = {key for key, item in differing.items() if isinstance(item, dict) and isinstance(base.get(key), dict)}
    return {
        "without": [key for key in base if key not in changed],
        "with": {key: item for key, item in differing.items() if key not in nested},
        "within": {key: _changes(base[key], item) for key, item in differing.items() if key in nested},
    }


def _with_changes(base: object, changes: Json) -> Json:
    """A copy of the object `base`, with the changes that `_changes` worked out applied to it."""
    if not isinstance(base, dict):
        raise ValueError('its "derived" changes what its "config" lacks')
    dropped = set(take_strings(changes, "without"))
    nested = {key: _with_changes(base.get(key), inner) for key, inner in take(changes, "within", dict).items()}
    return {**{key: item for key, item in base.items() if key not in dropped}, **take(changes, "with", dict), **nested}


def from_json(data: Json) -> Record:
    """Read a record from its stored JSON. Raises ValueError for anything but a whole record."""
    number = take(data, "format", int)
    if number > FORMAT:
        raise NewerFormatError(f"it has format {number}, from a newer release")
    origin = take(data, "origin", dict)
    primary = take(data, "primary", dict)
    link = take(data, "hostLink", dict, NULL)
    netns_path = take(origin, "netnsPath", str)
    config = take(data, "config", dict)
    if "delegates" in config:
        config = config | {"delegates": _shared(config["delegates"])}
    uptimes = take(data, "uptime", dict, NULL) or {}
    return Record(
        attachment=Attachment(_take_name(data, "network"), _take_name(data, "containerID"), _take_ifname(data)),
        state=_take_one_of(data, "state", (ADDING, ATTACHED, DELETING)),
        created=take(data, "created", float, int),
        finished=take(data, "finished", float, int, NULL),
        created_uptime=take(uptimes, "created", float, int, NULL),
        finished_uptime=take(uptimes, "finished", float, int, NULL),
        origin=Origin(
            path=netns_path,
            boot_id=take(origin, "bootID", str),
            netns=_read_identity(origin["netns"]) if take(origin, "netns", dict, NULL) else None,
            host_netns=_read_identity(take(origin, "hostNetns", dict)),
            mount_ns=_read_identity(take(origin, "mountNamespace", dict)),
            pid_ns=take(origin, "pidNamespace", int, NULL),
        ),
        cni_path=take_strings(data, "cniPath"),
        cni_args=take(data, "cniArgs", str),
        config=config,
        timeout=take(data, "timeout", float, int),
        chains=tuple(_read_chain(item, netns_path, config) for item in take(data, "chains", list)),
        inside=_read_links(take(data, "containerLinks", dict)),
        outside=_read_links(take(data, "hostLinks", dict)),
        result=_read_result(data, netns_path),
        primary=take(primary, "ifname", str, NULL),
        reason=take(primary, "reason", str),
        link=None if link is None else _read_link(link),
        failure=take(data, "failure", str, NULL) or "",
        reserved=_read_reserved(data) if "reserved" in data else (),
        lost_leases=_read_interfaces(data, "lost_leases"),
        remaking=_read_interfaces(data, "remaking"),
        pending_leases=_read_interfaces(data, "pending_leases"),
        expired_leases=_read_interfaces(data, "expired_leases"),
        seen_ports=_read_seen_ports(data) if "seenPorts" in data else (),
    )


def _shared(config: object) -> Any:
    """A JSON value that equals `config`, and is the very same object for the records that have an equal one.

    A command keeps thousands of records, and those of one network repeat their plugins' configs.
    """
    try:
        return _parse_once(encode(config))
    except CniError as error:
        raise ValueError(error.msg) from None


def _read_interfaces(data: Json, field: str) -> tuple[str, ...]:
    """Read the optional list of interface names that goes into this field of a record."""
    key = _LISTS_OF_INTERFACES[field]
    return take_strings(data, key) if key in data else ()


def _read_link(data: Json) -> LinkPlan:
    """Read a record's `hostLink`."""
    from .link import link_from_json  # Most attachments have none.

    return link_from_json(data)


def _read_reserved(data: Json) -> tuple[str, ...]:
    """Read a record's reserved addresses and MAC. They are checked, since each becomes part of a path."""
    names = take_strings(data, "reserved")
    require(all(name and not name.strip("0123456789abcdef.:") for name in names), "reserved")
    return names


def _read_seen_ports(data: Json) -> tuple[str, ...]:
    """Read the names in a record's `seenPorts`. They are checked, since each becomes part of a path."""
    names = take_strings(data, "seenPorts")
    require(all(map(is_name, names)), "seenPorts")
    return names


def _read_chain(data: Json, netns_path: str, call_config: Json) -> Chain:
    """Read one of a record's `chains`. `call_config` is the record's `config`."""
    return Chain(
        ifname=_take_ifname(data),
        network=_take_name(data, "network"),
        delegates=tuple(_read_delegate(item, call_config) for item in take(data, "delegates", list)),
        named=take(data, "named", bool),
        inherited=take(data, "inherited", bool),
        added=take(data, "added", int),
        device=_read_device(take(data, "device", dict)) if "device" in data else None,
        result=_read_result(data, netns_path),
    )


def _read_device(data: Json) -> LentDevice:
    """Read a chain's `device`: the one that host-device took from the host."""
    require(is_ifname(take(data, "name", str)), "device")
    return LentDevice(data["name"], take(data, "physical", bool))


def _read_delegate(data: Json, call_config: Json) -> Delegate:
    """Read one of a chain's `delegates`, and rebuild what its config derives from the call's."""
    config = _shared(take(data, "config", dict))
    if derived := take(data, "derived", dict, NULL):
        config = config | {key: _with_changes(get(call_config, key), changes) for key, changes in derived.items()}
    require(is_plugin_name(take(config, "type", str)), "type")
    version = _take_one_of(data, "cniVersion", versions.SUPPORTED)
    return Delegate(
        path=take(data, "path", str),
        config=config,
        version=version,
        pinned=take(data, "pinned", bool),
        direct=data.get("direct") is True,
        reason=take(data, "reason", str, NULL) or "",
        backend=take(data, "backend", str, NULL) or "",
    )


def _read_result(data: Json, netns_path: str) -> Result | None:
    """Read the `result` of a record or a chain, which may be null."""
    value = take(data, "result", dict, NULL)
    try:
        return None if value is None else read_result(value, versions.LATEST, "", netns_path, "its result")
    except CniError as error:
        raise ValueError(error.msg) from None


def _read_identity(data: Json) -> tuple[int, int | None]:
    """Read a namespace's inode number and cookie."""
    return take(data, "inode", int), take(data, "cookie", int, NULL)


def _read_links(data: Json) -> dict[str, tuple[int, str]]:
    """Read the index and MAC of each interface, by name."""
    return {name: (take(link, "index", int), take(link, "mac", str)) for name, link in data.items()}


def _take_one_of(data: Json, key: str, choices: tuple[str, ...]) -> str:
    """The value of a field that must be one of these strings."""
    require(take(data, key, str) in choices, key)
    return str(data[key])


def _take_name(data: Json, key: str) -> str:
    """The value of a field that must be a valid network name or container ID."""
    require(is_name(take(data, key, str)), key)
    return str(data[key])


def _take_ifname(data: Json) -> str:
    """The value of the field `ifname`, which must be a valid interface name."""
    require(is_ifname(take(data, "ifname", str)), "ifname")
    return str(data["ifname"])
