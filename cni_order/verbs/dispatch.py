"""From a call's environment and netconf to the verb that serves it."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping

from ..config.settings import DEFAULT_DATA_DIR, read_settings
from ..context import Context, Request
from ..history.lines import record_fields
from ..known.runtimes import MULTUS_TYPES
from ..log import Fields, Log, SyslogLine, workload_fields
from ..records.model import Record
from ..records.store import Store
from ..spec.document import Json, without
from ..spec.errors import INVALID_CONFIG, CniError, ToleratedError, as_cni_error
from ..spec.parameters import NESTED, Attachment, Parameters, read_network_name, read_version
from ..spec.results import Result, write_result


def perform(
    parameters: Parameters,
    netconf: Json,
    env: Mapping[str, str],
    stderr: Callable[[bytes], object],
    syslog_line: SyslogLine,
) -> Json | None:
    """Read a call's settings and run its verb. Returns ADD's result as JSON, and None for the other verbs.

    What it learns of the workload and its addresses goes into `syslog_line`.
    """
    verb = parameters.verb
    network = read_network_name(netconf)
    version = read_version(netconf, verb)
    if verb in ("GC", "STATUS"):
        attachment = Attachment(network, "", "")
        subject = f"{verb} {network}"
    else:
        attachment = Attachment(network, parameters.container_id, parameters.ifname)
        subject = f"{verb} {attachment}"
    if verb != "ADD":
        # The record has what came of them, and a fault in them must not fail STATUS: Nomad would then skip every DEL.
        netconf = without(netconf, ["workloads"])
    settings = read_settings(netconf, network, version, attachment.ifname)
    log = Log(stderr, subject, settings.log_level, settings.log_file)
    data_dir = settings.data_dir
    if verb in ("DEL", "CHECK") and not _has_record(data_dir, attachment) and _has_record(DEFAULT_DATA_DIR, attachment):
        data_dir = DEFAULT_DATA_DIR  # The conflist has been given a dataDir since the ADD.
    try:
        context = Context(env, log, data_dir, parameters.path, settings.timeout, settings.default_timeout)
        if verb == "DEL":
            syslog_line.fields |= _fields_for_del(context.store, attachment)
        result = _run_unless_nested(context, Request(parameters, attachment, version, netconf, settings))
    except ToleratedError:  # It is in the log already.
        raise
    except Exception as error:
        # The runtime gets the error on stdout, so only the file needs it.
        file_only = Log(lambda _: None, subject, settings.log_level, settings.log_file)
        file_only.failure(as_cni_error(error))
        raise
    log.info("done")
    if not result:
        return None
    # The runtime's result may lack the addresses of the secondary interfaces.
    if isinstance(record := context.store.load(attachment), Record):
        syslog_line.fields |= record_fields(record)
    if result.addresses:
        syslog_line.fields["address"] = result.addresses[0].cidr.ip
    return write_result(result, version)


def _fields_for_del(store: Store, attachment: Attachment) -> Fields:
    """What a DEL's syslog line says of the workload and its addresses, neither of which the runtime need send.

    If the record is gone, the addresses may be a successor's by now, so only the workload is named.
    """
    if isinstance(record := store.load(attachment), Record):
        return record_fields(record)
    from ..history import departed  # Few DELs lack a record.

    cni_args = departed.take_cni_args(attachment)
    return workload_fields(cni_args) if cni_args else {}


def _run_unless_nested(context: Context, request: Request) -> Result | None:
    """Run the verb, unless another cni-order is waiting for this call and so holds the container's lock.

    A delegate's environment shows that. The thick Multus calls its networks from a daemon, which has another
    environment, so a call that runs Multus also holds a lock that says so.
    """
    container_id = request.attachment.container_id
    multus_lock = f"Multus's call for {container_id}"
    types = {delegate.type for chain in request.settings.chains for delegate in chain.delegates}
    runs_multus = bool(container_id) and not types.isdisjoint(MULTUS_TYPES)
    if context.env.get(NESTED) or (container_id and not runs_multus and _is_lock_held(context, multus_lock)):
        _serve_nested(context, request)
        return None
    run_verb = _load_verb(request.parameters.verb)
    if runs_multus:
        with context.locks.named([multus_lock]):
            return run_verb(context, request)
    return run_verb(context, request)


def _load_verb(verb: str) -> Callable[[Context, Request], Result | None]:
    """Import the module of this verb and no other, and return the function that serves it."""
    if verb == "ADD":
        from .add import add

        return add
    if verb == "DEL":
        from .delete import delete

        return delete
    if verb == "CHECK":
        from .check import check

        return check
    if verb == "GC":
        from .gc import gc

        return gc
    from .status import status

    return status


def _serve_nested(context: Context, request: Request) -> None:
    """Serve a DEL that comes from a delegate of another cni-order, and refuse any other verb."""
    if request.parameters.verb != "DEL":
        remedy = "move its delegates up, or if Multus calls this network, unwrap Multus"
        raise CniError(INVALID_CONFIG, f"cni-order can't be nested in itself; {remedy}")
    from .delete import delete_nested

    delete_nested(context, request)


def _is_lock_held(context: Context, name: str) -> bool:
    """Whether another process holds the lock of that name. It is False if the lock file can't be opened.

    The verb then fails in its own way, and a chained DEL must not fail at all.
    """
    try:
        return context.locks.is_name_held(name)
    except CniError:
        return False


def _has_record(data_dir: str, attachment: Attachment) -> bool:
    """Whether the attachment's record file exists in that data folder."""
    return os.path.exists(Store(data_dir).path(attachment))
