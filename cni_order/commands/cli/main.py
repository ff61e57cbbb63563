"""The command line: its grammar, and its one error boundary. Exit 0: done. 1: problems remain. 2: wrong call."""

from __future__ import annotations

import argparse
import io
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from typing import NoReturn

from ... import __version__
from ...config.services import ALLOW_FORMS, ANY_PORT, normal_allow_entry, port_range
from ...config.settings import DEFAULT_DATA_DIR
from ...context import Context
from ...known.runtimes import Workload
from ...log import Log, printable
from ...spec.addresses import Cidr
from ...spec.errors import as_cni_error
from ...spec.parameters import DEFAULT_PATH, NAME_RULE, is_name, split_path
from .console import Console, UsageError
from .naming import with_short_ids

_Command = Callable[[argparse.Namespace, Context, Console], int]
# Each command's summary and examples.
_COMMANDS = {
    "list": ("list the containers on each network", ["list", "list prod/db1", "list --json"]),
    "show": (
        "show one container's addresses, ports and interfaces",
        ["show prod/db1", "show 3f2a", "show 192.0.2.7 --json", "show veth1a2b3c4d"],
    ),
    "why": (
        "say whether a container can reach a port of the host, and what stops it",
        ["why prod/db1 8200/tcp", "why 3f2a 192.0.2.1:53/udp --json"],
    ),
    "wrap": (
        "put cni-order into a conflist",
        ["wrap 10-lan.conflist", "wrap --in-place --host-link --allow 8500/tcp lan.conf"],
    ),
    "adopt": (
        "look after a network that isn't wrapped, from the runtime's cache",
        ["adopt nomad", "adopt --check nomad", "adopt", "adopt --forget nomad"],
    ),
    "validate": ("check conflists, changing nothing", ["validate /etc/cni/net.d/*.conflist"]),
    "try": ("run a conflist in throwaway namespaces", ["try vlan20.conflist", "try --json vlan20.conflist"]),
    "cleanup": (
        "remove what dead containers have left",
        ["cleanup --dry-run", "cleanup --network nomad --valid live-ids.txt", "cleanup --all"],
    ),
    "repair": ("put back what live containers have lost", ["repair --dry-run", "repair"]),
    "apply": (
        "give a network's live host links the settings in its conflist",
        ["apply --dry-run vlan60.conflist", "apply vlan60.conflist", "apply --namespace prod lan.yaml"],
    ),
    "watch": ("repair and clean up until stopped", ["watch", "watch --unrecorded nomad"]),
    "doctor": ("check this node", ["doctor", "doctor --conf-dir /etc/nomad/cni --json"]),
    "metrics": ("print figures for Prometheus", ["metrics >cni-order.prom"]),
}
# The module of this package that has each command's `run_` function. Only that one is loaded.
_MODULES = {
    **dict.fromkeys(("list", "show", "why"), "queries"),
    **dict.fromkeys(("wrap", "validate", "try"), "conflists"),
    **dict.fromkeys(("repair", "apply", "watch", "doctor", "metrics"), "node"),
    "adopt": "adopt",
    "cleanup": "cleanup",
}
_OR_DEFINITIONS = "or NetworkAttachmentDefinitions (- is stdin)"
_TIMEOUT = 20
_NEED_ROOT = ("apply", "try", "cleanup", "repair", "watch", "metrics", "why")


class _Parser(argparse.ArgumentParser):
    """A parser whose errors are safe to print, whatever was typed."""

    def error(self, message: str) -> NoReturn:
        super().error(printable(message))


def _parse_seconds(text: str) -> float:
    if not text.isascii() or not text.replace(".", "", 1).isdigit() or not 0 < float(text) <= 86400:
        raise argparse.ArgumentTypeError("must be a number of seconds, over 0, to 86400")
    return float(text)


def _parse_network(text: str) -> str:
    """The text, if it is a valid network name."""
    if not is_name(text):
        raise argparse.ArgumentTypeError(NAME_RULE)
    return text


def _parse_workload(text: str) -> Workload:
    """A workload from NAME, NAMESPACE/NAME or NAMESPACE/NAME/GROUP."""
    parts = text.split("/")
    if len(parts) > 3 or not all(parts) or ";" in text:
        raise argparse.ArgumentTypeError("must be NAME, NAMESPACE/NAME or NAMESPACE/NAME/GROUP")
    return Workload(name=text) if len(parts) == 1 else Workload(*parts)


def _parse_port(text: str) -> tuple[Cidr | None, int, str]:
    """The address, port and protocol of `[ADDRESS:]PORT[/PROTOCOL]`. The defaults are None and TCP."""
    address, colon, entry = text.rpartition(":")
    if "/" not in entry:
        entry += "/tcp"
    if (ports := port_range(entry)) and "-" not in entry:
        protocol, port, _ = ports
        if not colon:
            return None, port, protocol
        with suppress(ValueError):
            return Cidr.host(address.removeprefix("[").removesuffix("]")), port, protocol
    raise argparse.ArgumentTypeError("must be like 8200, 192.0.2.1:53/udp or [fd00::1]:8200/tcp")


def _parse_allow_entry(text: str) -> str:
    """An entry of a host link's `allow` in its normal spelling, or "any"."""
    if text == ANY_PORT:
        return text
    if entry := normal_allow_entry(text):
        return entry
    raise argparse.ArgumentTypeError(f'"{text}" must be "{ANY_PORT}", or like {ALLOW_FORMS}')


def _add_common_options(parser: argparse.ArgumentParser, *, defaults: bool) -> None:
    """Add the options that every command takes.

    They may stand before the command or after it, so only the top level has `defaults`.
    """
    path = os.environ.get("CNI_PATH", "")
    for flag, kind, metavar, default, text in (
        ("--data-dir", str, "DIR", DEFAULT_DATA_DIR, f"where the records are (default: {DEFAULT_DATA_DIR})"),
        ("--cni-path", str, "DIRS", path, f"plugin folders (default: $CNI_PATH, or {':'.join(DEFAULT_PATH)})"),
        (
            "--timeout",
            _parse_seconds,
            "SECONDS",
            None,
            f"the longest wait for a lock or a program (default: {_TIMEOUT})",
        ),
    ):
        parser.add_argument(
            flag, type=kind, metavar=metavar, default=default if defaults else argparse.SUPPRESS, help=text
        )


def _examples(lines: list[str]) -> str:
    """The examples at the end of a help text."""
    return "examples:\n" + "\n".join(f"  cni-order {line}" for line in lines)


def build_parser() -> argparse.ArgumentParser:
    """The parser of the whole command line. The manual page and the completion are made from it too."""
    style = argparse.RawDescriptionHelpFormatter
    parser = _Parser(
        "cni-order",
        description="Set up, inspect and mend container networks. With CNI_COMMAND set, this is the plugin.",
        epilog=_examples([examples[0] for _, examples in _COMMANDS.values()])
        + "\n\nexit status: 0 done, 1 problems remain, 2 wrong call",
        formatter_class=style,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"cni-order v{__version__}")
    _add_common_options(parser, defaults=True)
    group = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    parsers = {
        name: group.add_parser(
            name,
            help=summary,
            description=summary,
            epilog=_examples(examples),
            formatter_class=style,
            allow_abbrev=False,
        )
        for name, (summary, examples) in _COMMANDS.items()
    }
    _add_query_arguments(parsers)
    _add_conflist_arguments(parsers)
    _add_cleanup_arguments(parsers)
    _add_mending_arguments(parsers)
    for subparser in parsers.values():
        _add_common_options(subparser, defaults=False)
    return parser


def _add_query_arguments(parsers: dict[str, _Parser]) -> None:
    """Add the arguments of `list`, `show` and `why`."""
    text = "a workload's NAME or NAMESPACE/NAME, an ID prefix, address, host interface, chain name or network"
    for name in ("list", "show", "why"):
        parsers[name].add_argument("query", metavar="QUERY", nargs="?" if name == "list" else None, help=text)
        parsers[name].add_argument("--json", action="store_true", help="print JSON")
    parsers["show"].add_argument("--verbose", action="store_true", help="also print its whole ID, record and rules")
    text = "a TCP port, or PORT/udp; put ADDRESS: in front for one of the host's addresses"
    parsers["why"].add_argument("port", type=_parse_port, metavar="PORT", help=text)


def _add_conflist_arguments(parsers: dict[str, _Parser]) -> None:
    """Add the arguments of the commands that take a conflist: `validate`, `try`, `apply` and `wrap`."""
    parsers["validate"].add_argument(
        "files", metavar="FILE", nargs="+", help=f"a conflist, {_OR_DEFINITIONS}; give all of a node's at once"
    )
    parsers["validate"].add_argument("--json", action="store_true", help="print JSON")
    parsers["try"].add_argument("file", metavar="FILE", help=f"a conflist, wrapped or not, {_OR_DEFINITIONS}")
    text = "the container's name, for workloads: NAME, NAMESPACE/NAME or NAMESPACE/NAME/GROUP"
    parsers["try"].add_argument("--workload", type=_parse_workload, metavar="NAME", help=text)
    parsers["try"].add_argument("--json", action="store_true", help="print JSON")
    text = "print each step as it happens, with ADD's whole result and every rule that is left"
    parsers["try"].add_argument("--verbose", action="store_true", help=text)
    parsers["apply"].add_argument("file", metavar="FILE", help=f"the network's conflist, {_OR_DEFINITIONS}")
    text = "the namespace that the file is meant for; may be repeated (default: a definition's own)"
    parsers["apply"].add_argument("--namespace", type=_parse_network, action="append", default=[], help=text)
    parsers["apply"].add_argument("--dry-run", action="store_true", help="say what would be done")
    parsers["apply"].add_argument("--json", action="store_true", help="print JSON")
    text = "the network's name, if a conflist has none; or which of a file's definitions to take"
    for name in ("validate", "try", "apply"):
        parsers[name].add_argument("--name", type=_parse_network, help=text)
    parsers["wrap"].add_argument("file", metavar="FILE", help=f"a conflist, one plugin's .conf, {_OR_DEFINITIONS}")
    text = "change the file instead of printing it; its owner and mode stay, and FILE.bare keeps the original"
    parsers["wrap"].add_argument("--in-place", action="store_true", help=text)
    form = parsers["wrap"].add_mutually_exclusive_group().add_argument
    form("--host-link", action="store_true", help="add a link between the container and the host")
    form("--chained", action="store_true", help="put cni-order last, and leave the other plugins where they are")
    text = "a port of the host that the link may reach, as 8500/tcp, 53/udp, 20000-32000/tcp, icmp or any"
    parsers["wrap"].add_argument(
        "--allow",
        type=_parse_allow_entry,
        metavar="ENTRY",
        action="append",
        default=[],
        help=f"{text}; may be repeated",
    )


def _add_cleanup_arguments(parsers: dict[str, _Parser]) -> None:
    """Add the arguments of `cleanup`, and the --dry-run that `repair` shares with it."""
    for name in ("cleanup", "repair"):
        parsers[name].add_argument("--dry-run", action="store_true", help="say what would be done")
    cleanup = parsers["cleanup"].add_argument
    cleanup("--network", metavar="NAME", help="only this network")
    cleanup("--valid", metavar="FILE", help="that network's live container IDs, one a line, or - for stdin")
    cleanup(
        "--unrecorded", action="store_true", help="also remove that network's dead rules and leases that have no record"
    )
    cleanup("--lease-dir", metavar="DIR", action="append", help="host-local's dataDir, if it isn't a usual one")
    cleanup("--check", action="store_true", help="change nothing, and exit 1 if there is something to remove")
    cleanup("--verbose", action="store_true", help="in a dry run, print every step")
    cleanup("--json", action="store_true", help="print JSON")
    cleanup("--all", action="store_true", help="also remove cni-order's shared rules, for uninstalling")
    cleanup(
        "--force",
        action="store_true",
        help="go on with an empty list, or when some containers can't be seen; with --all, cut live host links",
    )


def _add_mending_arguments(parsers: dict[str, _Parser]) -> None:
    """Add the arguments of `adopt`, `doctor`, `metrics` and `watch`, and the rest of `repair`'s and `apply`'s."""
    adopt = parsers["adopt"].add_argument
    adopt("networks", type=_parse_network, metavar="NETWORK", nargs="*", help="with none, list the adopted networks")
    adopt("--forget", action="store_true", help="stop looking after these networks")
    adopt("--json", action="store_true", help="print the adopted networks as JSON")
    adopt("--dry-run", action="store_true", help="say what would be done")
    for name in ("adopt", "repair", "apply"):
        parsers[name].add_argument("--check", action="store_true", help="like --dry-run, but exit 1 if there is work")
    for name in ("repair", "doctor"):
        parsers[name].add_argument("--json", action="store_true", help="print JSON")
    for name in ("adopt", "doctor", "metrics", "watch"):
        text = "a folder of conflists; may be repeated (default: the runtimes' usual ones)"
        parsers[name].add_argument("--conf-dir", metavar="DIR", action="append", help=text)
    text = "how often to clean up, and to repair without an event (default: 300)"
    parsers["watch"].add_argument("--interval", type=_parse_seconds, metavar="SECONDS", default=300, help=text)
    text = "keep what the metrics command prints in this file, for node_exporter"
    parsers["watch"].add_argument("--metrics", metavar="FILE", help=text)
    text = "also run cleanup --unrecorded for this network; may be repeated"
    parsers["watch"].add_argument("--unrecorded", metavar="NETWORK", action="append", default=[], help=text)


def run(argv: list[str]) -> int:
    """Run the command line and return its exit status, even if the output can't be written."""
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
        elif stream is None:  # The descriptor is closed.
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
    try:
        try:
            return _dispatch(build_parser().parse_args(argv), Console())
        finally:
            sys.stdout.flush()
    except OSError:  # The reader has left, or the disk is full. Keep the interpreter's last flush quiet too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 1
    except KeyboardInterrupt:
        return 130


def _load_command(name: str) -> _Command:
    """Import the function that runs a command and returns its exit status."""
    module = import_module(f".{_MODULES[name]}", __package__)
    command: _Command = getattr(module, f"run_{name}")
    return command


def _dispatch(args: argparse.Namespace, console: Console) -> int:
    """Run the parsed command and return its exit status. Any error becomes one line on stderr."""
    if args.command in _NEED_ROOT and os.geteuid() != 0:
        console.complain(f"{args.command} needs root; run it with sudo")
        return 1
    try:
        for folder in getattr(args, "conf_dir", None) or ():
            if not os.path.isdir(folder):
                raise UsageError(f"--conf-dir: {folder} is not a folder")
        data_dir = os.path.abspath(args.data_dir)
        path = split_path(args.cni_path)
        context = Context(os.environ, Log(console.log), data_dir, path, args.timeout, _TIMEOUT)
        return _load_command(args.command)(args, context, console)
    except UsageError as error:
        console.complain(str(error))
        return 2
    except BrokenPipeError:
        raise
    except Exception as error:
        needs_root = isinstance(error, PermissionError) and os.geteuid() != 0
        Log(console.log).trace(as_cni_error(error))
        console.complain(with_short_ids(as_cni_error(error).msg) + ("; run it as root" if needs_root else ""))
        return 1
    finally:
        console.end_progress()
