"""`doctor`: whether the node is well. A check that can't be made is a finding too, and stops no other."""

from __future__ import annotations

import os
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from copy import copy
from functools import partial

from pyroute2 import IPRoute
from pyroute2.netlink.rtnl.ifinfmsg import IFF_RUNNING, IFF_UP

from ...config.chains import OUR_TYPE, Chain
from ...context import Context
from ...delegates import Delegates
from ...findings import ERROR, NOTE, OK, WARNING, Finding, Progress, Report, count, first_of
from ...host.folders import list_folder
from ...host.installed import absent_daemon
from ...host.lan import forwarding_remedy
from ...host.netns import Netns, forwarding_off
from ...host.process import find_program
from ...hostlink import surroundings
from ...known import plugins as known
from ...known.runtimes import CONFLIST_FOLDERS, LEASE_FOLDERS, is_podman
from ...objects.kind import kinds
from ...objects.owner import lease_folder
from ...records.identity import Live
from ...records.model import Record
from ...records.store import UnusableRecordError
from ...repair import loopback
from ...repair.adoption import Cached
from ...repair.loop import add_to_report, is_at_rest, living, mend, mend_links
from ...repair.misdirected import close_misdirected_ports
from ...spec.document import MAX_BYTES, Json, get, on_fallback
from ...spec.errors import CniError, Failures
from ...spec.value import replace
from ...teardown.liveness import NetnsSearch
from ..conflist.loading import Conflist, files_in, load
from ..conflist.pools import Pool, pools
from ..conflist.validation import validate
from . import cleanup, reachability
from .apply import pending
from .inventory import summaries
from .services import check_watch
from .why import unserved_ports

# `validate` only warns of these, since it may run on another machine. Here they fail every ADD.
_OF_THIS_HOST = ("master-missing", "plugin-missing")


class Health:
    """The findings, and the counts behind them."""

    def __init__(self, context: Context, conf_dirs: Sequence[str] | None, progress: Progress) -> None:
        self._context = context
        self._folders = list({os.path.realpath(folder): folder for folder in conf_dirs or CONFLIST_FOLDERS}.values())
        self._progress = progress
        self._records: list[Record] = []
        self._conflists: list[Conflist] = []
        self._adopted: list[str] = []
        self._lease_roots: list[str] = []
        self._plugins: list[str] = []
        self.attachments: list[Json] = []
        self.leaks: Counter[str] = Counter()
        self.pools: list[Pool] = []
        with context.locks.without_writing():
            found = dict.fromkeys(self._examine())
        self.report = Report(sorted(found, key=lambda one: (OK, NOTE, WARNING, ERROR).index(one.severity)))

    @property
    def in_words(self) -> Report:
        """For people: the gravest come first, and the plugins that are well share one line."""
        found = sorted(self.report.findings, key=lambda one: (ERROR, WARNING, NOTE, OK).index(one.severity))
        plugins = Finding("plugin", OK, f"plugins: {', '.join(self._plugins)}")
        return Report(dict.fromkeys(plugins if one.id == plugins.id else one for one in found))

    @property
    def networks(self) -> set[str]:
        return {*(one.network for one in self._conflists), *self._adopted}

    def _examine(self) -> Iterator[Finding]:
        context = self._context
        checks: dict[str, Callable[[], Iterable[Finding]]] = {
            "plugins": lambda: _check_plugins(context, self._plugins),
            "installation": _check_python,
            "services": lambda: check_watch(context),
            "iptables": lambda: _check_iptables(context),
            "data folder": lambda: _check_data_folder(context),
            "records": self._read_records,
            "conflists": self._read_conflists,
            "attachments": lambda: _check_alive(context, self._records, self._conflists),
            "unwrapped containers": lambda: _check_unadopted(context, self._conflists),
            "delegates": lambda: _check_delegates(context, self._records),
            "networks": self._networks,
            "leaks": self._leaks,
        }
        for done, (topic, check) in enumerate(checks.items()):
            self._progress(done, len(checks), f"checking the {topic}")
            failures = Failures()
            with failures:
                yield from check()
            remedy = "Run doctor as root." if os.geteuid() else "Remove the cause, and run doctor again."
            yield from (Finding("check-failed", ERROR, f"can't check the {topic}: {e.msg}", remedy) for e in failures)

    def _read_conflists(self) -> Iterator[Finding]:
        context = copy(self._context)  # The records show where the runtime keeps its plugins.
        context.path = tuple(dict.fromkeys(folder for one in self._records for folder in one.cni_path)) + context.path
        for folder in self._folders:
            yield from _check_conflists(context, folder, any(is_podman(one.cni_args) for one in self._records))
            for file in files_in(folder):
                with suppress(CniError):  # That has just been reported.
                    self._conflists.append(load(file))
        yield from _check_other_data_folders(context, self._conflists)

    def _read_records(self) -> Iterator[Finding]:
        found, search = list(self._context.store.all()), NetnsSearch(self._context)
        self._adopted = self._context.store.adopted()
        cached = Cached(self._context, self._adopted)
        self._records = [one for one in found if isinstance(one, Record)] + cached.live
        self._lease_roots = cached.lease_roots
        self.attachments = summaries(found + cached.live, search)
        yield from cached.unusable
        yield from _check_unfinished(self._context, found, search)

    def _networks(self) -> Iterator[Finding]:
        configured: list[Chain] = [chain for one in self._conflists for chain in one.chains]
        named = {chain.network for chain in configured}  # A record may be older than its network's present ranges.
        recorded = [chain for record in self._records for chain in record.chains]
        # A reservation's chain has a range of that address alone.
        unreserved = (chain for record in self._records if not record.reserved for chain in record.chains)
        every = (settings.workloads for one in self._conflists for settings in one.ours.values() if settings.workloads)
        reserved = {chain.network: one.reservations.paths for one in every if (chain := one.reservations.chain)}
        self.pools = pools([*configured, *(chain for chain in unreserved if chain.network not in named)], reserved)
        yield from _check_full_pools(self.pools)
        yield from _check_dhcp([*configured, *recorded])
        configs = [plugin.config for one in self._conflists for plugin in one.ours]
        configs += [record.config for record in self._records if record.attachment.network not in self.networks]
        yield from _check_log_files(get(config, "logFile") for config in configs)

    def _leaks(self) -> Iterator[Finding]:
        roots = {os.path.dirname(lease_folder(chain)) for one in self._conflists for chain in one.chains}
        roots |= set(self._lease_roots)
        leaked = cleanup.leaks(self._context, [*LEASE_FOLDERS, *sorted(roots - set(LEASE_FOLDERS))])
        self.leaks = Counter(target.attachment.network for target in leaked)
        return _check_leaks(self.leaks)


def _check_plugins(context: Context, well: list[str]) -> Iterator[Finding]:
    """Those that answer are added to `well`."""
    names = sorted({name for folder in context.path for name in list_folder(folder)})
    programs = {name: program for name in names if (program := find_program(name, context.path))}
    with ThreadPoolExecutor(4) as pool:  # Each is started twice.
        answers = list(pool.map(partial(_ask_plugin, context), programs, programs.values()))
    well += (name for name, answer in zip(programs, answers, strict=True) if answer.severity == OK)
    yield from answers
    path = ":".join(context.path)
    if not programs.keys() - {OUR_TYPE}:
        remedy = "Install containernetworking-plugins, or give --cni-path."
        yield Finding("no-plugins", ERROR, f"no plugin to delegate to in {path}", remedy)
    if OUR_TYPE not in programs:
        remedy = "Install it there, or link it into the runtime's plugin folder."
        yield Finding("not-installed", NOTE, f"cni-order itself is not in {path}", remedy)


def _ask_plugin(context: Context, name: str, program: str) -> Finding:
    runner = context.runner.with_timeout(3)  # What Nomad allows.
    try:
        speaks = Delegates(runner, context.log, context.path).supported(name, "VERSION")
        about = runner.run([program], env={"CNI_COMMAND": ""}, limit=MAX_BYTES)
    except CniError as error:
        remedy = "Move it out: Nomad runs every executable in a plugin folder."
        return Finding("not-a-plugin", WARNING, f"{program}: {error.msg}", remedy)
    release = re.search(rb"v?\d+\.\d+\.\d+\S*", (about.stderr + about.stdout).partition(b"\n")[0])
    version = release[0].decode(errors="replace") if release else "(release not stated)"
    return Finding("plugin", OK, f"{program} {version}, spec {' to '.join(dict.fromkeys(speaks[:1] + speaks[-1:]))}")


def _check_python() -> Iterator[Finding]:
    if on_fallback():
        message = "this installation has no orjson for Python {}.{}, so the standard library does its work"
        yield Finding(
            "json-fallback", WARNING, message.format(*sys.version_info), "Reinstall cni-order's latest release."
        )


def _check_iptables(context: Context) -> Iterator[Finding]:
    default, used = context.firewalls.default(4), set()
    for tool in context.firewalls.all:
        for name in ("filter", "nat", "mangle"):
            table = tool.save(name)
            if table is None:
                remedy = "Move native nft rules into a table of their own."
                yield Finding("iptables-unreadable", WARNING, f"{tool.name} can't read its {name} table", remedy)
            if table is None or "\n-A " in table.text:
                used.add(tool.backend)
    if not default:
        yield Finding("iptables-absent", NOTE, "iptables is not installed", "Plugins older than 1.6 need it.")
    elif used - {default.backend}:
        mix = f"the default back end is {default.backend}, but there are rules in {' and '.join(sorted(used))}"
        remedy = "Packets must pass both. Choose one with update-alternatives, and reboot."
        yield Finding("iptables-mixed", WARNING, f"iptables: a mix: {mix}", remedy)
    else:
        yield Finding("iptables", OK, f"iptables: back end {default.backend}")


def _check_data_folder(context: Context) -> Iterator[Finding]:
    folder = existing = context.store.data_dir
    while not os.path.exists(existing):
        existing = os.path.dirname(existing)
    disk = os.statvfs(existing)
    if not os.path.isdir(existing):
        remedy = "Move it away, or choose another dataDir."
        yield Finding("data-folder-unusable", ERROR, f"{existing} is not a folder", remedy)
    elif exposed := context.store.exposure():
        remedy = "Check the records, then chown it to root and chmod go-w."
        yield Finding("data-folder-exposed", ERROR, f"others can write {exposed}", remedy)
    elif disk.f_flag & os.ST_RDONLY or disk.f_bfree * disk.f_frsize < 1 << 20:
        message = f"{folder} is on a disk that is read-only or full"
        yield Finding("data-folder-unusable", ERROR, message, "Make room: every ADD fails until then.")
    else:
        unmade = "" if existing == folder else ", to be made by the first ADD"
        yield Finding("data-folder", OK, f"data folder {folder}{unmade}")


def _check_unfinished(
    context: Context, found: Sequence[Record | UnusableRecordError], search: NetnsSearch
) -> Iterator[Finding]:
    for one in found:
        if not isinstance(one, Record):
            remedy = (
                "A DEL, or cleanup --network NAME --valid FILE, removes it." if one.damaged else "Make it readable."
            )
            remedy = "Upgrade cni-order." if one.newer else remedy
            yield Finding("record-unusable", ERROR, one.msg, remedy)
        elif (state := search.look(one).word(one)) != "live" and is_at_rest(context, one):
            why = f": {one.failure}" if one.failure else "" if state == "dead" else ": its ADD or DEL was cut short"
            message, remedy = f"{one.attachment} is {state}{why}", "Run cni-order cleanup."
            if state == "dead":
                yield Finding("attachment-dead", WARNING, message, remedy)
            else:
                yield Finding("attachment-partial", WARNING, message, remedy)


def _check_alive(context: Context, records: Sequence[Record], conflists: Sequence[Conflist]) -> Iterator[Finding]:
    live = living(context, records, report := Report(), dry_run=True)
    yield Finding("attachments", OK, count(len(live), "live attachment"))
    yield from _check_wiring(context, live)
    add_to_report(report, "the host links", mend_links(context, live, dry_run=True, wait=False))
    add_to_report(report, "the rules", mend(context, kinds().values(), live, dry_run=True, wait=False))
    close_misdirected_ports(context, [record for record, _ in live], report, dry_run=True)
    yield from report.findings
    for _, what in report.changed:
        yield Finding("repair-needed", ERROR, f"not as recorded: {what}", "Run cni-order repair.")
    yield from loopback.findings(context, [record for record, _ in live])
    yield from surroundings.findings(context, live)
    yield from reachability.findings(context, live)
    yield from pending(conflists, (record for record, _ in live if not record.cache))
    yield from unserved_ports(context, [record for record, _ in live])


def _check_unadopted(context: Context, conflists: Sequence[Conflist]) -> Iterator[Finding]:
    adopted, search, by_network = context.store.adopted(), NetnsSearch(context), dict[str, list[Record]]()
    for record in Cached(context, None).live:
        if any(one.rules or one.has(known.LEASES_IN_FILES) for one in record.chains[0].delegates):
            by_network.setdefault(record.attachment.network, []).append(record)
    unadopted = [one for name, own in by_network.items() if name not in adopted for one in own if one.origin.netns]
    found = mend(context, kinds().values(), [(one, search.opener(one)) for one in unadopted], dry_run=True, wait=False)
    lost = {one.record: one.what for one in reversed(found) if one.record and not one.obstacle}
    for network, records in sorted(by_network.items()):
        names, adopt = first_of([one.attachment for one in records]), f"cni-order adopt {network}"
        if needy := [one for one in records if one in lost]:
            message = f"{first_of([one.attachment for one in needy])}: rules are lost, such as {lost[needy[0]]}"
            yield Finding("rules-lost", WARNING, message, f"Run {adopt}, and then cni-order repair.")
        if any(one.network == network and one.ours for one in conflists):
            remedy = "Restart them." if network in adopted else f"Restart them. Until then, {adopt} covers repair."
            yield Finding("started-unwrapped", NOTE, f"{names}: started before {network} was wrapped", remedy)
        elif not needy and network not in adopted:
            message = f"{names}: not wrapped, so nothing restores the rules after a firewall reload"
            yield Finding("not-adopted", NOTE, message, f"Run {adopt}.")


def _check_delegates(context: Context, records: Sequence[Record]) -> Iterator[Finding]:
    used = Counter(
        (plugin, tuple(dict.fromkeys(record.cni_path + context.path)))
        for record in records
        if not record.cache  # The cache doesn't say where they are.
        for plugin in {name for c in record.chains for d in c.delegates for name in (d.type, d.ipam_type) if name}
    )
    for (plugin, path), users in sorted(used.items()):
        if not find_program(plugin, path):
            message = f"{plugin} is no longer in {':'.join(path)}, and the DEL of {users} of the attachments needs it"
            yield Finding("delegate-missing", ERROR, message, "Install it again.")


def _check_wiring(context: Context, live: Live) -> Iterator[Finding]:
    with IPRoute() as ip:
        own = {one.get("local") or one.get("address") for one in ip.get_addr()}
    for record, opener in live:
        found, netns = [], opener()
        for chain in (chain for chain in record.chains if chain.ips):
            found += list(_on_host(context.host, record, chain)) or list(_inside(netns, record, chain))
            found += _gateways(context.host, own, record, chain)
        yield from found if found and is_at_rest(context, record) else ()


def _on_host(host: Netns, record: Record, chain: Chain) -> Iterator[Finding]:
    for master in (one.master for one in chain.delegates if one.master):
        if (flags := host.flags(master)) is not None and not flags & IFF_UP:
            yield _down(record, master)
        elif flags is not None and not flags & IFF_RUNNING:
            message = f"{record.attachment}: its master {master} has no carrier"
            yield Finding("interface-down", ERROR, message, "Check its cable and its switch port.")
    listed = chain.result.interfaces if chain.result else ()
    for name in (item.name for item in listed if not item.in_sandbox and item.name in record.outside):
        if (flags := host.flags(name)) is None:
            message = f"{record.attachment}: {name} on the host is gone"
            yield Finding("restart-needed", ERROR, message, "Restart the container.")
        elif not flags & IFF_UP:
            yield _down(record, name)


def _inside(netns: Netns | None, record: Record, chain: Chain) -> Iterator[Finding]:
    if not netns or chain.ifname not in record.inside:
        return
    # A tap has no carrier until its program opens it. A master that no config names shows only in the carrier.
    needed = IFF_UP | (IFF_RUNNING if chain.may_have(known.ON_A_MASTER) else 0)
    if (name := netns.name(record.inside[chain.ifname][0])) and (netns.flags(name) or 0) & needed != needed:
        message = f"{record.attachment}: {name} is down or has no carrier"
        yield Finding("interface-down", ERROR, message, "Set it, or its master, up.")


def _gateways(host: Netns, own: set[str], record: Record, chain: Chain) -> Iterator[Finding]:
    listed = chain.result.addresses if chain.result and chain.host_is_gateway else ()
    for gateway in (address.gateway for address in listed if address.gateway):
        if gateway.ip not in own:
            message = f"{record.attachment}: the host no longer has its gateway address, {gateway.ip}"
            yield Finding("gateway-missing", ERROR, message, "Add it again, or restart the container.")
        if setting := forwarding_off(gateway.version):
            remedy = forwarding_remedy(host, gateway.version, setting)
            yield Finding("forwarding-off", WARNING, f"{chain.network} needs the host to forward", remedy)


def _down(record: Record, name: str) -> Finding:
    return Finding("interface-down", ERROR, f"{record.attachment}: {name} is down", f"Run ip link set {name} up.")


def _check_conflists(context: Context, folder: str, podman_runs: bool) -> Iterator[Finding]:
    """One folder is one runtime's, so names may repeat in another. Advice doesn't make a node unwell."""
    for finding in validate(context, files_in(folder)):
        if finding.severity == WARNING and finding.id not in _OF_THIS_HOST:
            yield replace(finding, severity=NOTE)
        elif finding.severity != NOTE or (podman_runs and finding.id == "podman-needs-ips"):
            yield finding


def _check_other_data_folders(context: Context, loaded: Iterable[Conflist]) -> Iterator[Finding]:
    for conflist in loaded:
        for folder in (settings.data_dir for settings in conflist.ours.values()):
            if os.path.realpath(folder) != os.path.realpath(context.store.data_dir):
                message = f"{conflist.network}: its records are in {folder}, so its attachments weren't checked"
                yield Finding(
                    "not-checked", NOTE, message, f"Run doctor, repair and watch with --data-dir {folder} too."
                )


def _check_full_pools(pools: Iterable[Pool]) -> Iterator[Finding]:
    for pool in (pool for pool in pools if not pool.free):
        remedy = f"Run cni-order cleanup --network {pool.network} --unrecorded. If all are in use, widen the range."
        yield Finding("pool-full", ERROR, f"{pool.network}: every address of {pool.name} is leased", remedy)


def _check_leaks(numbers: Mapping[str, int]) -> Iterator[Finding]:
    for network, number in sorted(numbers.items()):
        message = f"{network or 'unknown network'}: dead containers whose rules or leases remain: {number}"
        remedy = f"Run cni-order cleanup --network {network or 'NAME'} --unrecorded. It spares leases for 10 minutes."
        yield Finding("leaks", WARNING, message, remedy)


def _check_dhcp(chains: Sequence[Chain]) -> Iterator[Finding]:
    for chain in chains:
        if absent := absent_daemon([chain]):
            remedy = "Start it (dhcp daemon), and then run cni-order repair and cni-order cleanup."
            yield Finding("dhcp-daemon-down", ERROR, f"{chain.network}: {absent}", remedy)


def _check_log_files(paths: Iterable[object]) -> Iterator[Finding]:
    for path in sorted({path for path in paths if isinstance(path, str)}):
        if not os.path.isdir(folder := os.path.dirname(path)):
            yield Finding("log-unwritable", WARNING, f"logFile {path}: its folder doesn't exist", f"Make {folder}.")
        elif os.path.isdir(path) or not os.access(path if os.path.exists(path) else folder, os.W_OK):
            yield Finding("log-unwritable", WARNING, f"logFile {path} can't be written", "Choose another file.")
