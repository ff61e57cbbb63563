"""What a plan can ask for. An action is plain data, and its text is what a dry run prints and the log shows. Pure."""

from __future__ import annotations

from collections.abc import Mapping

from ..config.chains import Chain, Delegate, LentDevice
from ..firewall.ruleset import Change
from ..objects.owner import Lease
from ..objects.sweep import Removal
from ..records.model import Record
from ..spec.document import Json, encode
from ..spec.value import value
from .facts import IndexAndMac, Target


@value
class Save:
    """Write the record to disk."""

    record: Record

    def __str__(self) -> str:
        return f"write the record as {self.record.state}"


@value
class DeleteLinks:
    """Delete network interfaces by their indexes, as one group."""

    inside: bool  # In the target's netns, or else on the host.
    indexes: tuple[int, ...]

    def __str__(self) -> str:
        return f"delete link {', '.join(map(str, self.indexes))} {'in the netns' if self.inside else 'on the host'}"


@value
class PutNamesBack:
    """Give a lent device in the target's netns the name and alias by which its plugin's DEL goes."""

    index: int
    ifname: str
    own_name: str

    def __str__(self) -> str:
        return f"see that link {self.index} in the netns is named {self.ifname}"


@value
class MoveToHost:
    """Return a lent device that its plugin can't find, as another interface has its name."""

    index: int
    own_name: str

    def __str__(self) -> str:
        return f"move link {self.index} from the netns to the host"


@value
class RenameReturned:
    """Give a lent device its own name, if the kernel has returned it from a netns that has ended."""

    device: LentDevice
    identity: IndexAndMac

    def __str__(self) -> str:
        return f"give {self.device.name} its name again, if it is back under another"


@value
class Restore:
    """Apply changes to the tables of one iptables program, in one transaction."""

    tool: str
    changes: tuple[Change, ...]

    def __str__(self) -> str:
        """The changes as iptables commands, one to a line."""
        lines = ((change.table, line) for change in self.changes for line in change.lines() if line[0] != ":")
        return "\n".join(f"{self.tool} -t {table} {line}" for table, line in lines)


@value
class DropChains:
    """Delete empty chains one at a time, since a rule that can't be listed may jump to one of them."""

    tool: str
    chains: Mapping[tuple[str, str], Target]  # By table and name: the target that fails if the chain stays.

    def __str__(self) -> str:
        """The iptables command that deletes each chain, one to a line."""
        return "\n".join(f"{self.tool} -t {table} -X {chain}" for table, chain in self.chains)


@value
class Commit:
    """Run nft commands in one transaction."""

    commands: list[Json]

    def __str__(self) -> str:
        """The JSON commands for `nft`, one to a line."""
        return "\n".join(f"nft {encode(command).decode()}" for command in self.commands)


@value
class ForgetFlows:
    """Delete the kernel's tracked UDP flows that were translated to these addresses."""

    ips: frozenset[str]

    def __str__(self) -> str:
        return f"forget the UDP flows that were mapped to {', '.join(sorted(self.ips))}"


@value
class Withdraw:
    """Remove the target's claims to addresses and host ports from the store."""

    claims: frozenset[str]

    def __str__(self) -> str:
        return f"withdraw the claim to {', '.join(sorted(self.claims))}"


@value
class Call:
    """Call a delegate's DEL or, with `ipam`, that of its IPAM plugin."""

    delegate: Delegate
    chain: Chain
    netns: bool = False  # It is given the netns.
    interface: bool = False  # It will find its interface there.
    ipam: bool = False

    def __str__(self) -> str:
        """The plugin that gets the DEL and its interface, such as `DEL bridge on eth0`."""
        return f"DEL {self.delegate.ipam_type if self.ipam else self.delegate.type} on {self.chain.ifname}"


@value
class Remove:
    """Have a kind remove one object that isn't a rule, such as a device or a file."""

    removal: Removal

    def __str__(self) -> str:
        """The removal in the words that its kind gave it."""
        return self.removal.step


@value
class RemoveLeases:
    """Remove leases that no IPAM plugin will release. They are all in one folder."""

    leases: tuple[Lease, ...]

    def __str__(self) -> str:
        return "\n".join(f"remove {lease.path}" for lease in self.leases)


@value
class RemoveHostLinks:
    """Remove the rules and routing that the targets' host links leave once their veths are gone."""

    targets: tuple[Target, ...]

    def __str__(self) -> str:
        return "\n".join(f"remove the host link's rules and routing for {target.attachment}" for target in self.targets)


@value
class Forget:
    """Remove the target's record, and its claims to reservations."""

    def __str__(self) -> str:
        return "remove the record"


@value
class LookAgain:
    """Do nothing. In the history it shows that the delegates have run, so the next round removes what they left."""

    def __str__(self) -> str:
        return "look again, and remove what the delegates have left"


Action = (
    Save
    | DeleteLinks
    | PutNamesBack
    | MoveToHost
    | RenameReturned
    | Restore
    | DropChains
    | Commit
    | ForgetFlows
    | Withdraw
    | Call
    | Remove
    | RemoveLeases
    | RemoveHostLinks
    | Forget
    | LookAgain
)


def needs_netns(action: Action) -> bool:
    """Whether an action is performed in its target's netns."""
    match action:
        case Call():
            return action.netns
        case DeleteLinks():
            return action.inside
    return isinstance(action, PutNamesBack | MoveToHost)
