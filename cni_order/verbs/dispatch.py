"""From a call's environment and netconf to the verb that serves it."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from contextlib import nullcontext

from ..config.settings import DEFAULT_DATA_DIR, read_settings
from ..context import Context, Request
from ..known.runtimes import MULTUS_TYPES
from ..log import Log, SyslogLine
from ..records.model import Record
from ..records.store import Store
from ..spec.document import Json, without
from ..spec.errors import INVALID_CONFIG, LIMITED_CONNECTIVITY, NOT_AVAILABLE, CniError, as_cni_error
from ..spec.parameters import NESTED, Attachment, Parameters, read_network_name, read_version
from ..spec.results import Result, write_result

_MODULES = {"ADD": "add", "DEL": "delete", "CHECK": "check", "GC": "gc"}  # Each has a function of its own name.


def perform(
    parameters: Parameters, netconf: Json, env: Mapping[str, str], stderr: Callable[[bytes], object], line: SyslogLine
) -> Json | None:
    """Returns the result, for the one verb that has one."""
    verb, network = parameters.verb, read_network_name(netconf)
    version = read_version(netconf, verb)
    single = verb not in ("GC", "STATUS")
    attachment = Attachment(network, parameters.container_id if single else "", parameters.ifname if single else "")
    if verb != "ADD":  # The record has what came of them. A failed STATUS would have Nomad skip every DEL.
        netconf = without(netconf, ["workloads"])
    settings = read_settings(netconf, network, version, attachment.ifname)
    subject = f"{verb} {attachment if single else network}"
    log = Log(stderr, subject, settings.log_level, settings.log_file)
    data_dir = settings.data_dir
    if verb in ("DEL", "CHECK") and not _has_record(data_dir, attachment) and _has_record(DEFAULT_DATA_DIR, attachment):
        data_dir = DEFAULT_DATA_DIR  # The conflist has been given a dataDir since the ADD.
    try:
        context = Context(env, log, data_dir, parameters.path, settings.timeout, settings.default_timeout)
        # A runtime's DEL may name neither the workload nor the address.
        if verb == "DEL" and isinstance(record := context.store.load(attachment), Record):
            line.cni_args, line.address = record.cni_args, record.primary_ip
        result = _serve(context, Request(parameters, attachment, version, netconf, settings))
    except Exception as error:
        # The runtime gets the error on stdout, so only the file needs it.
        Log(lambda _: None, subject, settings.log_level, settings.log_file).failure(as_cni_error(error))
        raise
    log.info("done")
    if result and result.addresses:
        line.address = result.addresses[0].cidr.ip
    return write_result(result, version) if result else None


def _serve(context: Context, request: Request) -> Result | None:
    """Run the verb, unless another cni-order is waiting for this call and so holds the container's lock.

    A delegate's environment shows that. The thick Multus calls its networks from a daemon, which has another
    environment, so a call that runs Multus also holds a lock that says so.
    """
    verb, container_id = request.parameters.verb, request.attachment.container_id
    multus_lock = f"Multus's call for {container_id}"
    types = {delegate.type for chain in request.settings.chains for delegate in chain.delegates}
    runs_multus = bool(container_id) and not types.isdisjoint(MULTUS_TYPES)
    if context.env.get(NESTED) or (container_id and not runs_multus and _is_held(context, multus_lock)):
        if verb != "DEL":
            remedy = "move its delegates up, or if Multus calls this network, unwrap Multus"
            raise CniError(INVALID_CONFIG, f"cni-order can't be nested in itself; {remedy}")
        from .delete import delete_nested

        delete_nested(context, request)
        return None
    name = _MODULES.get(verb)
    serve = getattr(__import__(f"{__package__}.{name}", fromlist=[name]), name) if name else _status
    with context.locks.named([multus_lock]) if runs_multus else nullcontext():
        return serve(context, request)


def _is_held(context: Context, lock: str) -> bool:
    """If the lock file can't be opened, the verb fails in its own way: a chained DEL must not fail at all."""
    try:
        return context.locks.is_name_held(lock)
    except CniError:
        return False


def _has_record(data_dir: str, attachment: Attachment) -> bool:
    return os.path.exists(Store(data_dir).path(attachment))


def _status(context: Context, request: Request) -> None:
    """It fails when a delegate's does, or ADD is impossible, and no oftener: Nomad skips DEL if it fails."""
    request.settings.problems.check()
    delegates = context.delegates()
    for chain in request.settings.chains:
        for delegate in chain.delegates:
            try:
                delegates.find(delegate.type, f"{delegate.path}.type")
                delegates.call("STATUS", delegate, chain)
            except CniError as error:
                code = LIMITED_CONNECTIVITY if error.code == LIMITED_CONNECTIVITY else NOT_AVAILABLE
                raise CniError(code, error.msg, error.details) from None
