"""The manual page and the shell completion, made from the command line's own parser."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator

import shtab
from argparse_manpage.manpage import Manpage
from source import SOURCE, VERSION

sys.path.insert(0, str(SOURCE))

from cni_order.commands.cli.main import build_parser

_PATHS = {"FILE": shtab.FILE, "DIR": shtab.DIRECTORY, "DIRS": shtab.DIRECTORY}
_FILES = """.TP
.I /opt/cni/bin/cni\\-order
The plugin, which is this same program.
.TP
.I /var/lib/cni/cni\\-order
The records of attachments.
.TP
.I /usr/share/cni\\-order/cni\\-order.schema.json
A JSON Schema of the keys in a conflist.
.TP
.I /usr/share/doc/cni\\-order
The rest of the manual, and example conflists."""


def page() -> str:
    """The manual page, cni-order(8), in roff."""
    parser = build_parser()
    lines = [line.strip() for command in _commands(parser) for line in (command.epilog or "").splitlines()[1:]]
    examples = "\n".join((".nf", *lines, ".fi")).replace("-", "\\-")
    common = {action.dest for action in parser._actions}
    for command in _commands(parser):  # The options that all commands share are listed once, and examples too.
        command.epilog = None
        for action in command._actions:
            if action.dest in common:
                action.help = argparse.SUPPRESS
    manual = Manpage(parser)
    manual.source = f"cni-order {VERSION}"
    manual.manual = "System Manager's Manual"
    manual.section = 8
    manual.description = "a CNI plugin that keeps container networks working and cleans up after them"
    manual.add_section("comments", "=", "Options may stand before the command or after it.")
    manual.add_section("examples", "=", examples)
    manual.add_section("exit status", "=", "0: done. 1: problems remain. 2: a wrong call.")
    manual.add_section("files", "=", _FILES)
    return str(manual)


def completion(shell: str) -> str:
    """The completion script for "bash" or "zsh"."""
    parser = build_parser()
    for command in (parser, *_commands(parser)):
        for action in command._actions:
            if action.metavar in _PATHS:
                vars(action)["complete"] = _PATHS[str(action.metavar)]
    return str(shtab.complete(parser, shell))


def _commands(parser: argparse.ArgumentParser) -> Iterator[argparse.ArgumentParser]:
    """The parser of each subcommand."""
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            yield from action.choices.values()
