"""`validate`: every problem of some conflists at once."""

from __future__ import annotations

import os
from collections.abc import Iterable

from ..context import Context
from ..delegates import Delegates
from ..findings import ERROR, NOTE, OK, WARNING, Finding
from ..host.netns import Netns
from ..spec.errors import CniError
from ..spec.value import replace
from . import installed, lint
from .forecast import forecast
from .loading import Conflist, load
from .overlaps import overlaps
from .placement import placement
from .stock import refusals


def validate(context: Context, files: Iterable[str], name: str | None = None) -> list[Finding]:
    """File by file, the gravest first. Each message starts with its file. `name` serves a file that has none."""
    found: dict[str, list[Finding]] = {}
    conflists, delegates = [], context.delegates()
    for file in {os.path.realpath(file): file for file in files}.values():
        try:
            conflist = load(file, name)
        except CniError as error:
            found[file] = [Finding("conflist-unreadable", ERROR, error.msg, "correct the file, or move it away")]
            continue
        conflists.append(conflist)
        found[file] = _judged(conflist, delegates, context.host)
        if conflist.drop_ins and (inline := conflist.without_drop_ins).plugins:
            anywhere = _judged(inline, delegates, context.host)
            found[file] = [one if one in anywhere else _of_a_drop_in(one) for one in found[file]]
    for conflist, finding in overlaps(conflists):
        found[conflist.file].append(finding)
    return [finding for file, findings in found.items() for finding in _verdict(file, findings)]


def _judged(conflist: Conflist, delegates: Delegates, host: Netns) -> list[Finding]:
    return [
        *lint.form(conflist),
        *lint.our_entry(conflist),
        # With an entry unusable, what is left would be judged in the wrong places.
        *((*placement(conflist), *refusals(conflist), *forecast(conflist)) if conflist.is_whole else ()),
        *installed.plugins(conflist, delegates),
        *installed.masters(conflist, host),
    ]


def _of_a_drop_in(finding: Finding) -> Finding:
    """Older runtimes can run what only a drop-in breaks. But one that can't do its job after us does it nowhere."""
    harmless = finding.severity == ERROR and finding.id != "outside-wrapper"
    return replace(finding, severity=WARNING) if harmless else finding


def _verdict(file: str, findings: list[Finding]) -> list[Finding]:
    ranked = sorted(dict.fromkeys(findings), key=lambda finding: (ERROR, WARNING, NOTE).index(finding.severity))
    named = [replace(finding, message=f"{file}: {finding.message}") for finding in ranked]
    return named if ranked and ranked[0].severity == ERROR else [*named, Finding("conflist-valid", OK, file)]
