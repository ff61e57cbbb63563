"""What a plan can ask for, what came of earlier attempts, and one target's part of a plan. Pure."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from enum import Enum, auto

from ..config.chains import Chain, Delegate, LentDevice
from ..firewall.ruleset import Change
from ..objects.kind import Removal
from ..records.model import Record
from ..spec.document import Json, encode
from ..spec.errors import CniError, Failures
from ..spec.value import value
from .facts import IndexAndMac, Target
from .ownership import Verdict


@value
class Save:
    record: Record

    def __str__(self) -> str:
        return f"write the record as {self.record.state}"


@value
class DeleteLinks:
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
    tool: str
    changes: tuple[Change, ...]

    def __str__(self) -> str:
        lines = ((change.table, line) for change in self.changes for line in change.lines() if line[0] != ":")
        return "\n".join(f"{self.tool} -t {table} {line}" for table, line in lines)


@value
class DropChains:
    """Each empty chain on its own, as a rule that can't be listed may jump to one of them."""

    tool: str
    chains: Mapping[tuple[str, str], Target]  # By table and name, the one that is to know if it stays.

    def __str__(self) -> str:
        return "\n".join(f"{self.tool} -t {table} -X {chain}" for table, chain in self.chains)


@value
class Commit:
    commands: list[Json]

    def __str__(self) -> str:
        return "\n".join(f"nft {encode(command).decode()}" for command in self.commands)


@value
class ForgetFlows:
    ips: frozenset[str]

    def __str__(self) -> str:
        return f"forget the UDP flows that were mapped to {', '.join(sorted(self.ips))}"


@value
class Withdraw:
    claims: frozenset[str]

    def __str__(self) -> str:
        return f"withdraw the claim to {', '.join(sorted(self.claims))}"


@value
class Call:
    """A delegate's DEL, or with `ipam` that of its IPAM plugin."""

    delegate: Delegate
    chain: Chain
    netns: bool = False  # Whether it is given the netns,
    interface: bool = False  # and will find its interface there.
    ipam: bool = False

    def __str__(self) -> str:
        return f"DEL {self.delegate.ipam_type if self.ipam else self.delegate.type} on {self.chain.ifname}"


@value
class Remove:
    """Things of one kind that aren't rules, each with its target."""

    kind: str
    removals: Mapping[Removal, Target]

    def __str__(self) -> str:
        return "\n".join(removal.step for removal in self.removals)


@value
class Forget:
    def __str__(self) -> str:
        return "remove the record"


@value
class LookAgain:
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
    | Forget
    | LookAgain
)


def needs_netns(action: Action) -> bool:
    """Whether it acts in its target's netns."""
    match action:
        case Call():
            return action.netns
        case DeleteLinks():
            return action.inside
    return isinstance(action, PutNamesBack | MoveToHost)


class Purpose(Enum):
    """What a step is for. Where a target has several alike, their names are this and what tells them apart."""

    SAVE_DELETING = auto()
    DELETE_INSIDE = auto()
    DELETE_HOST_END = auto()
    DELETE_VETH = auto()
    DELETE_STUCK = auto()  # An interface that its plugin has failed to.
    RETURN_DEVICE = auto()
    RESTORE = auto()
    DROP_CHAINS = auto()
    COMMIT = auto()
    FORGET_FLOWS = auto()
    WITHDRAW = auto()
    CALL = auto()
    CALL_IPAM = auto()
    REMOVE = auto()
    LOOK_AGAIN = auto()
    NOTE_CUT = auto()
    NOTE_FAILURE = auto()
    FORGET = auto()


StepName = Purpose | tuple[Purpose, object]


@value
class Attempt:
    action: Action
    error: CniError | None


# One target's attempts, by the name of the step. Each failure adds one, so planning again comes to an end.
History = dict[StepName, list[Attempt]]


@value
class Step:
    """If it fails, its targets' later steps are skipped and they are planned again."""

    name: StepName
    action: Action
    targets: tuple[Target, ...]
    by_address: bool = False  # It rests on who holds an address, so it needs the addresses' locks.


class TargetPlan:
    def __init__(self, verdict: Verdict, history: History) -> None:
        self.verdict = verdict
        self.target = verdict.facts.target
        self.history = history
        self.steps: list[Step] = []
        self.failures = Failures([verdict.failure] if verdict.failure else [])
        self.notes = list(verdict.notes)  # What is left, or excused, and why.
        self.blocked = False  # Rules that name its addresses may stay, so no lease of its may be released.
        self.unfinished = False  # The rest depends on what these steps bring about.

    def error(self, name: StepName) -> CniError | None:
        """That of the last attempt."""
        attempts = self.history.get(name)
        return attempts[-1].error if attempts else None

    def try_once(self, name: StepName) -> bool:
        """Says whether it is still to be tried. If it has failed, that is noted as the target's failure."""
        if error := self.error(name):
            self.failures.append(error)
        return name not in self.history

    def add(self, name: StepName, action: Action, *, by_address: bool = False) -> None:
        self.steps.append(Step(name, action, (self.target,), by_address))

    def once(self, name: StepName, action: Action) -> None:
        if self.try_once(name):
            self.add(name, action)

    def remove(self, removals: Sequence[Removal]) -> None:
        """Of one kind. They are tried once."""
        self.once((Purpose.REMOVE, removals[0].step), Remove(removals[0].kind, dict.fromkeys(removals, self.target)))

    def take(self) -> list[Step]:
        steps, self.steps = self.steps, []
        return steps
