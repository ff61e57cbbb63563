"""What a syslog line says of an attachment."""

from __future__ import annotations

from ..log import Fields, send_to_syslog, workload_fields
from ..records.model import Record
from ..spec.document import get
from ..spec.parameters import Attachment


def attachment_fields(attachment: Attachment) -> Fields:
    """The fields that name an attachment."""
    return {"network": attachment.network, "container": attachment.container_id, "ifname": attachment.ifname}


def record_fields(record: Record) -> Fields:
    """The fields that name a record's attachment and workload, its primary interface's MAC, and all its addresses."""
    interface = record.result.interface(record.primary or "") if record.result else None
    return {
        **attachment_fields(record.attachment),
        **workload_fields(record.cni_args),
        "address": record.primary_ip,
        "mac": interface.mac if interface else None,
        "addresses": sorted(record.ips, key=lambda ip: (ip != record.primary_ip, ip)),
    }


def send_about(record: Record, verb: str, fields: Fields) -> None:
    """Send the line for a change to a record's attachment, with these further fields, unless its config forbids it."""
    if get(record.config, "syslog") is not False:
        send_to_syslog({"verb": verb, **record_fields(record), **fields})
