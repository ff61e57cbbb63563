"""The three ways in which `try` prints its steps: in brief, in full, and as JSON."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ...findings import count
from ...spec.document import Json, objects
from ..conflist.trial import FAILED, LEFT, TrialStep
from .console import Console


def has_passed(steps: Iterable[TrialStep]) -> bool:
    """Whether no step failed, and nothing was left."""
    return not any(step.status in (FAILED, LEFT) for step in steps)


def print_step(console: Console, step: TrialStep) -> None:
    """Print one step in full, which for an ADD includes its result."""
    if step.is_refusal:
        console.complain(step.text)
    else:
        console.line(step.text, step.status)
    if step.result:
        console.json(step.result)


def print_briefly(console: Console, steps: Sequence[TrialStep]) -> None:
    """Print the verdict and then the steps, with the addresses in place of a result, and a count in place of rules."""
    if not all(step.is_refusal for step in steps):
        console.line(_verdict(steps))
    rules = 0
    for step in steps:
        if step.is_rule:
            rules += 1
            continue
        _print_rule_count(console, rules)
        rules = 0
        if step.result:
            console.line(f"{step.text} reports {_addresses_in(step.result)}", step.status)
        else:
            print_step(console, step)
    _print_rule_count(console, rules)


def _verdict(steps: Sequence[TrialStep]) -> str:
    """The outcome of the whole trial, in a sentence."""
    if any(step.is_refusal for step in steps):
        return "Not every network in the file could be tried."
    if any(step.status == FAILED for step in steps):
        return "A call failed."
    if any(step.status == LEFT for step in steps):
        return "A container starts and stops, but leaves things behind."
    return "A container starts and stops, and leaves nothing behind."


def _print_rule_count(console: Console, number: int) -> None:
    """Say how many lines of the firewall were left, if any were."""
    if number:
        console.line(f"{count(number, 'firewall line')}, which --verbose lists", LEFT)


def _addresses_in(result: Json) -> str:
    """The addresses of a result of any version, each with its interface if the result says which that is."""
    names = {index: interface.get("name") for index, interface in enumerate(objects(result, "interfaces"))}
    addresses = [result[family]["ip"] for family in ("ip4", "ip6") if family in result]
    for entry in objects(result, "ips"):
        name = names.get(entry.get("interface", -1))
        addresses.append(f"{entry['address']} on {name}" if name else entry["address"])
    return ", ".join(addresses) or "no address"


def as_json(steps: Sequence[TrialStep]) -> Json:
    """The trial as the object that `--json` prints."""
    return {
        "ok": has_passed(steps),
        "steps": [{"status": step.status or "note", "message": step.text} for step in steps],
        "result": next((step.result for step in steps if step.result), None),
        "left": [step.text for step in steps if step.status == LEFT],
    }
