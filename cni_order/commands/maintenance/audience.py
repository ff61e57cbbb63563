"""Which of a network's containers `apply` may change.

Multus names a network after its definition, without the namespace. So pods that share a network's name may come from
different definitions, and the settings of one must not reach the pods of another. Multus's own list says which
definition a pod has. Without that list, it is taken to be one of the pod's namespace.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import combinations

from ...findings import ERROR, Finding, first_of
from ...known.runtimes import FIRST_IFNAME, identify, pod_namespace
from ...records.model import Record
from ...records.multus import definition_of
from ...spec.errors import CniError
from ...spec.parameters import Attachment
from ..conflist.loading import Conflist


class Audience:
    """The containers that one conflist or definition is meant for."""

    def __init__(self, conflist: Conflist, namespaces: Sequence[str], *, is_named_by_flag: bool) -> None:
        """`namespaces` are those of --namespace. Without any, a definition is taken to be in its own."""
        self.conflist = conflist
        self.namespaces = list(dict.fromkeys(namespaces))
        if not namespaces and conflist.definition and conflist.definition.namespace:
            self.namespaces = [conflist.definition.namespace]
        self._is_named_by_flag = is_named_by_flag

    def __str__(self) -> str:
        """The network's name, and the namespaces if it is limited to some: "lan in prod"."""
        network = self.conflist.network
        return f"{network} in {', '.join(self.namespaces)}" if self.namespaces else network

    def choose(self, records: Sequence[Record]) -> tuple[list[Record], list[Finding]]:
        """Those of the network's records that the settings are meant for, and errors for those that are in doubt."""
        network = self.conflist.network
        chosen = []
        left_out = []
        findings = []
        for record in records:
            try:
                is_included = self._includes(record)
            except CniError as error:
                message = f"{record.attachment}: not changed, since its definition isn't known: {error.msg}"
                finding = Finding("apply-failed", ERROR, message, "Restart the pod.", network=network)
                findings.append(finding.about(record.attachment))
                continue
            if is_included:
                chosen.append(record)
            else:
                left_out.append(record.attachment)
        if left_out and not self.namespaces:
            pods = first_of(left_out)
            message = f"{pods}: not changed, since each namespace may have its own definition of {network}"
            remedy = "Apply the definition itself, or give --namespace for each namespace that the file is meant for."
            findings.append(Finding("apply-failed", ERROR, message, remedy, network=network))
        return chosen, findings

    def _includes(self, record: Record) -> bool:
        """Whether the settings are meant for a container. Raises CniError if Multus's list for it can't be used."""
        if namespace := pod_namespace(record.cni_args):
            return self._includes_pod(record.attachment, namespace)
        if self.conflist.definition:
            return False
        workload = identify(record.cni_args)
        return not self.namespaces or (workload is not None and workload.namespace in self.namespaces)

    def _includes_pod(self, attachment: Attachment, namespace: str) -> bool:
        """Whether the settings are meant for an attachment of a pod that runs in this namespace."""
        definition = self.conflist.definition
        if not self.namespaces and (self._is_named_by_flag or attachment.ifname != FIRST_IFNAME):
            return False
        source_namespace, source_name = definition_of(attachment) or ("", "")
        if not source_namespace:  # It came from a conflist, or nothing says where from.
            if definition and source_name:
                return False
            return not self.namespaces or namespace in self.namespaces
        if definition and source_name != definition.name:  # Two definitions' configs may give one network name.
            return False
        if definition and source_namespace == definition.namespace and namespace in self.namespaces:
            return True
        return source_namespace in self.namespaces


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
