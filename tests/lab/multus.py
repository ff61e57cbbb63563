"""What Multus sends and keeps, and the definitions that it is given."""

import json
import textwrap


def definition(conflist, name="lan", namespace="default"):
    """A NetworkAttachmentDefinition in YAML, whose config is the conflist without its name."""
    config = json.dumps({key: value for key, value in conflist.items() if key != "name"}, indent=2)
    metadata = f"  name: {name}\n" + (f"  namespace: {namespace}\n" if namespace else "")
    head = f"apiVersion: k8s.cni.cncf.io/v1\nkind: NetworkAttachmentDefinition\nmetadata:\n{metadata}"
    return f"{head}spec:\n  config: |\n{textwrap.indent(config, '    ')}\n"


def pod(name, namespace="default", ifname="net1"):
    """The keys of `Lab.add` with which the thin Multus adds a pod's further network. It sends each name twice."""
    names = f"IgnoreUnknown=true;K8S_POD_NAMESPACE={namespace};K8S_POD_NAME={name}"
    return {"CNI_ARGS": f"{names};{names}", "ifname": ifname}
