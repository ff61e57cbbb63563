"""What a command found and changed, as data."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Sequence

from .spec.value import comparable

ERROR, WARNING, NOTE, OK = "error", "warning", "note", "ok"
# Told how many of how many steps are done, and of what.
Progress = Callable[[int, int, str], object]


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def first_of(items: Sequence[object]) -> str:
    return f"{items[0]}" + f" and {len(items) - 1} more" * (len(items) > 1)


@comparable
class Finding:
    """`id` names the kind of finding. It is public: scripts and alerts match on it."""

    id: str
    severity: str
    message: str
    remedy: str = ""


class Report:
    """`changed` holds a verb and its object, such as `restored` and a rule. A dry run's verbs start with `would`."""

    def __init__(self, findings: Iterable[Finding] = ()) -> None:
        self.findings = list(findings)
        self.changed: list[tuple[str, str]] = []

    def status(self, *, check: bool = False, failing: Container[str] = (ERROR, WARNING)) -> int:
        """The exit status. With `check`, having something to change is a failure too."""
        return int(any(one.severity in failing for one in self.findings) or (check and bool(self.changed)))

    def to_json(self) -> dict[str, object]:
        return {
            "findings": [
                {"id": one.id, "severity": one.severity, "message": one.message, "remedy": one.remedy}
                for one in self.findings
            ],
            "changed": [f"{verb}: {what}" for verb, what in self.changed],
        }
