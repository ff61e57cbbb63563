"""What a command found and changed, as data."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Sequence

from .spec.parameters import Attachment
from .spec.value import comparable, replace

ERROR, WARNING, NOTE, OK = "error", "warning", "note", "ok"
STEP = "would do"  # The verb of a change that is one raw step of a dry run.
# A function that is told the number of steps that are done, the number of all steps, and what they are.
Progress = Callable[[int, int, str], object]


def count(number: int, noun: str) -> str:
    """A number with its noun, which gets an "s" unless the number is 1: "3 rules"."""
    return f"{number} {noun}{'' if number == 1 else 's'}"


def first_of(items: Sequence[object]) -> str:
    """The first item in words, followed by how many more there are, if any: "web and 2 more"."""
    if len(items) == 1:
        return str(items[0])
    return f"{items[0]} and {len(items) - 1} more"


@comparable
class Finding:
    """Something that a command has to tell.

    `id` names its kind. It is public, since scripts and alerts match on it, and is declared in `finding_ids`. The last
    four fields say what the finding concerns, and are empty unless that is one network or one attachment.
    """

    id: str
    severity: str
    message: str
    remedy: str = ""
    network: str = ""
    container_id: str = ""
    ifname: str = ""
    workload: str = ""  # Looked up from the attachment when a report is printed.

    def about(self, first: Attachment, *further: Attachment) -> Finding:
        """A copy of the finding that names the attachment which it concerns, or if several, the network they share."""
        if not further:
            return replace(self, network=first.network, container_id=first.container_id, ifname=first.ifname)
        if all(attachment.network == first.network for attachment in further):
            return replace(self, network=first.network)
        return self

    def to_json(self) -> dict[str, str]:
        """The finding as `--json` prints it. Of the fields that say what it concerns, empty ones are left out."""
        subject = {
            "network": self.network,
            "containerID": self.container_id,
            "ifname": self.ifname,
            "workload": self.workload,
        }
        return {
            "id": self.id,
            "severity": self.severity,
            "message": self.message,
            "remedy": self.remedy,
            **{key: name for key, name in subject.items() if name},
        }


class Report:
    """A command's findings and changes.

    `changed` holds a verb and its object, such as `restored` and a rule. A dry run's verbs start with `would`.
    """

    def __init__(self, findings: Iterable[Finding] = ()) -> None:
        self.findings = list(findings)
        self.changed: list[tuple[str, str]] = []
        # For syslog, whose each restored thing is, and a fixed word for its sort. None is for what attachments share.
        self.restored: list[tuple[Attachment | None, str]] = []
        # The CNI_ARGS of attachments whose records have been removed, so that their workloads can still be named.
        self.former_args: dict[Attachment, str] = {}

    def status(self, *, check: bool = False, failing: Container[str] = (ERROR, WARNING)) -> int:
        """The exit status: 1 if a finding has a `failing` severity, or with `check` if there are changes, else 0."""
        if check and self.changed:
            return 1
        return 1 if any(finding.severity in failing for finding in self.findings) else 0

    def to_json(self) -> dict[str, object]:
        """The report as the object that `--json` prints."""
        return {
            "findings": [finding.to_json() for finding in self.findings],
            "changed": [f"{verb}: {what}" for verb, what in self.changed],
        }
