"""What a call works with: the `Request` that the runtime made, and the `Context` in which it is served.

The parts that only some calls need are imported when they are first used, since start-up is most of a call's time.
"""

from __future__ import annotations

import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cached_property, partial

from .config.chains import Chain
from .config.settings import Settings, read_settings
from .host.netns import Netns, boot_id, mount_namespace, namespace_of, uptime
from .log import Log
from .records.locks import Locks
from .records.model import ADDING, Origin, Record
from .records.store import Store
from .spec.addresses import Cidr
from .spec.document import Json, get, without
from .spec.errors import INVALID_NETNS, CniError
from .spec.parameters import Attachment, Parameters, split_args
from .spec.results import Result, read_previous
from .spec.value import value

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .config.reservations import Reservation
    from .delegates import Delegates
    from .firewall.programs import Firewalls, Nftables
    from .host.process import Runner


@value
class Request:
    """One call from a runtime."""

    parameters: Parameters
    attachment: Attachment
    version: str
    netconf: Json
    settings: Settings
    reservation: Reservation | None = None  # For an ADD on a network with `workloads`.

    @property
    def reserved(self) -> tuple[str, ...]:
        """The addresses and the MAC that are reserved for this container, if any."""
        return self.reservation.names if self.reservation else ()

    @classmethod
    def on_behalf_of(cls, attachment: Attachment, netconf: Json, version: str, path: tuple[str, ...]) -> Request:
        """The DEL that a runtime would send if the netns were gone."""
        parameters = Parameters("DEL", attachment.container_id, "", attachment.ifname, "", path, False)
        settings = read_settings(netconf, attachment.network, version, attachment.ifname)
        return cls(parameters, attachment, version, netconf, settings)

    def previous(self) -> Result | None:
        """Parse the call's prevResult, if it has one. A malformed one raises."""
        return read_previous(self.netconf, self.version, self.attachment.ifname, self.parameters.netns or "gone")

    @property
    def requested_ips(self) -> frozenset[str]:
        """The addresses that the runtime asks for, in CNI_ARGS, `runtimeConfig` or `args`."""
        in_cni_args, *in_config = self.requested("IP", "ips")
        items: list[object] = [*str(in_cni_args).split(",")]
        for listed in in_config:
            if isinstance(listed, list):
                items += listed
        ips = set()
        for item in items:
            with suppress(ValueError):  # Its IPAM plugin will say what is wrong with it.
                ip = Cidr.host(str(item).partition("/")[0].strip()).ip
                ips.add(ip.removeprefix("::ffff:") if "." in ip else ip)  # To Go, that is the IPv4 address.
        return frozenset(ips)

    def requested(self, argument: str, key: str) -> tuple[object, object, object]:
        """The values of `argument` in CNI_ARGS, and of `key` in `runtimeConfig` and `args.cni`. Each may be None."""
        in_config = get(self.netconf, "runtimeConfig", key), get(self.netconf, "args", "cni", key)
        return split_args(self.parameters.args).get(argument), *in_config

    def open_netns(self) -> Netns | None:
        """Open CNI_NETNS, or return None if it is gone. It raises if that is our own, unless the call allows it."""
        netns = Netns.open(self.parameters.netns)
        if netns and netns.is_own and not self.parameters.netns_override:
            raise CniError(INVALID_NETNS, f"CNI_NETNS {netns.path} is the plugin's own netns, not a container's")
        return netns


class Context:
    """The log, the records, the locks and the host, for one call or one command."""

    def __init__(
        self,
        env: Mapping[str, str],
        log: Log,
        data_dir: str,
        path: tuple[str, ...],
        timeout: float | None,
        default: float,
    ) -> None:
        """Open the host's netns, and the records and locks in `data_dir`. `path` has the folders of the plugins.

        `timeout` is None if the caller states none. Then `default` applies, except to a record's delegates.
        """
        self.env = env
        self.log = log
        self.path = path
        self.timeout = timeout or default
        self._stated_timeout = timeout
        self.deadline: float | None = None  # Of an ADD that is tearing down others, on the monotonic clock.
        self.store = Store(data_dir)
        self.locks = Locks(data_dir, self.timeout)
        self.host = Netns.own()

    @cached_property
    def runner(self) -> Runner:
        """What runs programs, each within the timeout."""
        from .host.process import Runner

        return Runner(self.env, self.timeout)

    @cached_property
    def firewalls(self) -> Firewalls:
        """The host's iptables programs, of each family and back end."""
        from .firewall.programs import Firewalls

        return Firewalls(self.runner, self.host)

    @cached_property
    def nft(self) -> Nftables:
        """The host's nft program."""
        from .firewall.programs import Nftables

        return Nftables(self.runner, self.host)

    def load_meanwhile(self, modules: Iterable[str]) -> None:
        """Have these modules of ours, such as "host.lan", imported while the next program runs."""
        self.runner.meanwhile.extend(partial(__import__, f"{__package__}.{module}") for module in modules)

    def delegates(self, record: Record | None = None, *, by_deadline: bool = False, timeout: float = 0) -> Delegates:
        """What calls plugins, for a record's attachment or for none.

        A record's plugins are looked for where its ADD found them, then on this call's path. While this context has a
        deadline they get no longer than our own timeout, and with `by_deadline` only what is left of it.
        """
        from .delegates import Delegates

        if not record:
            return Delegates(self.runner, self.log, self.path)
        # An entry of the runtime's cache has no timeout of its own.
        timeout = timeout or max(record.timeout, self._stated_timeout or 0) or self.timeout
        if self.deadline and by_deadline:
            time_left = max(0.1, round(self.deadline - time.monotonic(), 1))
            timeout = min(timeout, time_left)
        elif self.deadline:
            timeout = min(timeout, self.timeout)
        runner = self.runner.with_timeout(timeout)
        return Delegates(runner, self.log, record.cni_path + self.path, record.attachment, record.cni_args)


def origin_of(host: Netns, path: str, netns: Netns | None) -> Origin:
    """Identify the container's netns at `path`, and the boot and the namespaces from which this process sees it."""
    return Origin(
        path=path,
        boot_id=boot_id(),
        netns=(netns.inode, netns.cookie) if netns else None,
        host_netns=(host.inode, host.cookie),
        mount_ns=mount_namespace(),
        pid_ns=namespace_of("pid"),
    )


def new_record(context: Context, request: Request, chains: tuple[Chain, ...], netns: Netns | None) -> Record:
    """A record in the state `adding`, for this request and these chains. It is not saved."""
    return Record(
        attachment=request.attachment,
        state=ADDING,
        created=time.time(),
        created_uptime=uptime(),
        origin=origin_of(context.host, request.parameters.netns, netns),
        cni_path=request.parameters.path,
        cni_args=request.parameters.args,
        config=without(request.netconf, ["workloads"]),
        timeout=context.timeout,
        chains=chains,
        inside={},
        outside={},
        reserved=request.reserved,
    )
