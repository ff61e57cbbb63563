"""Which of a network's containers `apply` may change. Pure.

Multus names a network after its definition, without the namespace. So pods that share a network's name may come from
different definitions, and the settings of one must not reach the pods of another.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import combinations

from ...findings import ERROR, Finding, first_of
from ...known.runtimes import FIRST_IFNAME, identify, pod_namespace
from ...records.model import Record
from ..conflist.loading import Conflist


class Audience:
    """The containers that one conflist or definition is meant for."""

    def __init__(self, conflist: Conflist, namespaces: Sequence[str], *, is_named_by_flag: bool) -> None:
        """`namespaces` are those of --namespace. Without any, a definition is meant for the pods of its own."""
        self.conflist = conflist
        self.namespaces = list(dict.fromkeys(namespaces))
        if not namespaces and conflist.definition and conflist.definition.namespace:
            self.namespaces = [conflist.definition.namespace]
        self._is_named_by_flag = is_named_by_flag

    def __str__(self) -> str:
        """The network's name, and the namespaces if it is limited to some: "lan in prod"."""
        network = self.conflist.network
        return f"{network} in {', '.join(self.namespaces)}" if self.namespaces else network

    def includes(self, record: Record) -> bool:
        """Whether the settings are meant for a container of this network."""
        if self.conflist.definition:
            return pod_namespace(record.cni_args) in self.namespaces
        if self.namespaces:
            workload = identify(record.cni_args)
            return workload is not None and workload.namespace in self.namespaces
        return not self._may_come_from_a_definition(record)

    def _may_come_from_a_definition(self, record: Record) -> bool:
        """Whether a container is a pod that Multus may have given this network."""
        if not pod_namespace(record.cni_args):
            return False
        return self._is_named_by_flag or record.attachment.ifname != FIRST_IFNAME

    def findings_for_left_out(self, records: Sequence[Record]) -> Iterator[Finding]:
        """An error if some of these containers are left out only because no namespace was given."""
        if self.namespaces:
            return
        if pods := [record.attachment for record in records if not self.includes(record)]:
            network = self.conflist.network
            message = f"{first_of(pods)}: not changed, since each namespace may have its own definition of {network}"
            remedy = "Apply the definition itself, or give --namespace for each namespace that the file is meant for."
            yield Finding("apply-failed", ERROR, message, remedy, network=network)


def audience_faults(audiences: Sequence[Audience]) -> Iterator[Finding]:
    """An error for each definition that has no namespace, and for any two that are meant for the same pods."""
    for audience in audiences:
        if audience.conflist.definition and not audience.namespaces:
            message = f"{audience.conflist.file}: has no metadata.namespace, which says whose pods to change"
            yield Finding("apply-failed", ERROR, message, "Add it, or give --namespace.")
    for first, second in combinations(audiences, 2):
        if first.conflist.network == second.conflist.network and set(first.namespaces) & set(second.namespaces):
            message = f"{second.conflist.file}: is meant for the same pods as {first.conflist.definition}"
            yield Finding("apply-failed", ERROR, message, "Apply a file that has only one of the two.")
