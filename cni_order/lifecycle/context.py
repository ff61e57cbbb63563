"""What a call works with. The parts that only some calls need are loaded when they are first used."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from ..config.settings import Settings, read_settings
from ..host.netns import Netns
from ..log import Log
from ..records.locks import Locks
from ..records.model import Record
from ..records.store import Store
from ..spec.conversion import read_previous
from ..spec.document import Json
from ..spec.errors import INVALID_NETNS, CniError
from ..spec.parameters import Attachment, Parameters
from ..spec.results import Result

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..delegates import Delegates
    from ..host.process import Runner
    from ..sweep.sweeper import Sweeper


@dataclass(frozen=True, eq=False, repr=False)
class Request:
    """One call from a runtime."""

    parameters: Parameters
    attachment: Attachment
    version: str
    netconf: Json
    settings: Settings

    @classmethod
    def on_behalf_of(cls, attachment: Attachment, netconf: Json, version: str, path: tuple[str, ...]) -> Request:
        """The DEL that a runtime would send if the netns were gone."""
        parameters = Parameters("DEL", attachment.container_id, "", attachment.ifname, "", path, False)
        settings = read_settings(netconf, attachment.network, version, attachment.ifname)
        return cls(parameters, attachment, version, netconf, settings)

    def previous(self) -> Result | None:
        return read_previous(self.netconf, self.version, self.attachment.ifname, self.parameters.netns or "gone")

    def open_netns(self) -> Netns | None:
        netns = Netns.open(self.parameters.netns)
        if netns and netns.is_own and not self.parameters.netns_override:
            raise CniError(INVALID_NETNS, f"CNI_NETNS {netns.path} is the plugin's own netns, not a container's")
        return netns


class Context:
    def __init__(
        self,
        env: Mapping[str, str],
        log: Log,
        data_dir: str,
        path: tuple[str, ...],
        timeout: float | None,
        default: float,
    ) -> None:
        """`timeout` is None if the caller states none. Then `default` applies, except to a record's delegates."""
        self.env = env
        self.log = log
        self.path = path
        self.timeout = timeout or default
        self._stated_timeout = timeout
        self.store = Store(data_dir)
        self.locks = Locks(data_dir, self.timeout)
        self.host = Netns.own()

    @cached_property
    def runner(self) -> Runner:
        from ..host.process import Runner

        return Runner(self.env, self.timeout)

    @cached_property
    def sweeper(self) -> Sweeper:
        from ..sweep.sweeper import Sweeper

        return Sweeper(self.runner, self.host, self.log)

    def delegates(self, record: Record | None = None) -> Delegates:
        """Those of a record are looked for where its ADD found them, then on this call's path."""
        from ..delegates import Delegates

        if not record:
            return Delegates(self.runner, self.log, self.path)
        runner = self.runner.with_timeout(max(record.timeout, self._stated_timeout or 0))
        return Delegates(runner, self.log, record.cni_path + self.path, record.attachment, record.cni_args)
