"""The runtimes' quirks. No other code names a runtime's folder, argument or habit."""

from __future__ import annotations

from collections.abc import Collection

from ..spec.document import Json, get, objects
from ..spec.parameters import split_args
from ..spec.value import value

FIRST_IFNAME = "eth0"  # What every runtime calls a container's first interface.

# Where runtimes look for conflists unless told otherwise.
CONFLIST_FOLDERS = (
    "/etc/cni/net.d",  # containerd, CRI-O, nerdctl, podman, cnitool
    "/opt/cni/config",  # Nomad
    "/var/lib/rancher/k3s/agent/etc/cni/net.d",
)
# libcni goes by a file's suffix, whatever is in it.
LIST_SUFFIX = ".conflist"
PLUGIN_SUFFIXES = (".conf", ".json")
DROP_IN_SUFFIX = ".conf"

# host-local's `dataDir`. Each holds one folder for each network.
LEASE_FOLDERS = (
    "/var/lib/cni/networks",  # The default.
    "/run/cni",  # Nomad's own `mode = "bridge"`, whose network is named nomad.
    "/run/cni-ipam-state",  # kind
)
# Bridge networks that are built into a runtime, so that no file says what they are.
BUILT_IN_BRIDGES = ("nomad",)
# The firewall plugin's admin chain on Nomad's. Nomad itself appends a rule to it that accepts all for the bridge.
NOMAD_ADMIN_CHAIN = "NOMAD-ADMIN"
# Where Multus keeps the list of each pod's networks.
MULTUS_FOLDER = "/var/lib/cni/multus"
# Where libcni caches each ADD's config and result, and the `kind` of those files.
CACHE_FOLDERS = (
    "/var/lib/cni/results",  # The runtime's.
    f"{MULTUS_FOLDER}/results",  # Multus's, for the networks that it calls.
)
CACHE_KIND = "cniCacheV1"

# These programs listen on a container's host port only so that nothing else takes it. nerdctl leaves that to a `sleep`.
PORT_HOLDERS = ("conmon", "podman", "crio", "kubelet", "sleep")

# A plugin that acts as a runtime: the thin one, and the thick one's shim, which hands each call to a daemon.
MULTUS_TYPES = ("multus", "multus-shim")
# The Kubernetes resource that holds a network's config for Multus, and what Multus calls a pod's second interface.
DEFINITION_KIND = "NetworkAttachmentDefinition"
SECOND_IFNAME = "net1"
# Multus writes these keys into each plugin of a list.
DEVICE_KEYS = ("deviceID", "pciBusID")

# The CNI_ARGS that give a workload's namespace, name and group. podman sends Kubernetes' name alone.
_NOMAD_ARGS = ("NOMAD_NAMESPACE", "NOMAD_JOB_ID", "NOMAD_GROUP_NAME")
_KUBERNETES_ARGS = ("K8S_POD_NAMESPACE", "K8S_POD_NAME")
# What follows the parent's ID in that of a job that Nomad has dispatched, or launched on a schedule.
_CHILD_JOB_MARKS = ("/dispatch-", "/periodic-")
DEFAULT_NAMESPACE = "default"  # Where Nomad and Kubernetes put a workload that names no namespace.
# go-cni, in containerd, nerdctl and Nomad, takes a DEL whose error has one of these for a success.
_SWALLOWED_IN_DEL = ("not found", "no such file or directory")
# The runtimes that make networks themselves, and words that they put into their files' names, keys and bridges.
_MANAGERS = {"podman": ("podman", "dnsname"), "nerdctl": ("nerdctl",)}
# podman writes its files at this version, and indents them by three spaces. A macvlan's has no other sign of it.
_START_OF_PODMANS_FILE = b'{\n   "cniVersion": "0.4.0",\n   "name": '
# The capabilities that podman has values for, other than `ips`.
PODMANS_CAPABILITIES = ("portMappings", "aliases")


def is_podman(cni_args: str) -> bool:
    """Whether these CNI_ARGS come from podman, which sends a pod's name without the namespace that Kubernetes adds."""
    args = split_args(cni_args)
    return "K8S_POD_NAME" in args and "K8S_POD_NAMESPACE" not in args


def pod_namespace(cni_args: str) -> str | None:
    """The namespace of the Kubernetes pod that these CNI_ARGS name, or None if they name no pod."""
    return split_args(cni_args)["K8S_POD_NAMESPACE"] if is_pod(cni_args) else None


def is_pod(cni_args: str) -> bool:
    """Whether these CNI_ARGS are those of a Kubernetes pod."""
    args = split_args(cni_args)
    return all(key in args for key in _KUBERNETES_ARGS) and _naming_args(args) == _KUBERNETES_ARGS


def is_pause(argv: list[str]) -> bool:
    """Whether a process is there only to hold a sandbox's namespaces: Nomad's and Kubernetes', or podman's."""
    program = argv[0].rpartition("/")[2]
    return program == "pause" or (program == "catatonit" and argv[1:] == ["-P"])


@value
class Workload:
    """What a runtime calls a container. A part is empty if it doesn't say."""

    namespace: str = ""
    name: str = ""
    group: str = ""

    def __str__(self) -> str:
        """As messages name it: `namespace/name`, or the name alone."""
        return "/".join(filter(None, (self.namespace, self.name)))

    @property
    def aliases(self) -> list[Workload]:
        """The workload itself, and for a dispatched or periodic Nomad job the same by its parent's name."""
        names = dict.fromkeys((self.name, parent_name(self.name)))
        return [Workload(self.namespace, name, self.group) for name in names]

    @property
    def cni_args(self) -> str:
        """The CNI_ARGS that name this workload: Nomad's if it has a group, and otherwise Kubernetes'."""
        keys = _NOMAD_ARGS if self.group else _KUBERNETES_ARGS
        names = (self.namespace, self.name, self.group)
        pairs = [f"{key}={name}" for key, name in zip(keys, names, strict=False) if name]
        return ";".join(["IgnoreUnknown=1", *pairs])


def parent_name(name: str) -> str:
    """The name of the job that a dispatched or periodic Nomad job comes from. Any other name is returned as it is.

    A job that is both has children with both marks, and the parent is the one that the operator registered.
    """
    for mark in _CHILD_JOB_MARKS:
        name = name.partition(mark)[0]
    return name


def _naming_args(args: Collection[str]) -> tuple[str, ...]:
    """The keys of CNI_ARGS that name the workload: Nomad's if any of those is there, and otherwise Kubernetes'.

    A Nomad job can add any argument, so beside Nomad's own, Kubernetes' count for nothing.
    """
    return _NOMAD_ARGS if any(key in args for key in _NOMAD_ARGS) else _KUBERNETES_ARGS


def contradicted_arg(cni_args: str) -> str | None:
    """The first naming argument that is given with different values, as a job might do to pass for another.

    A repeat with the same value is no contradiction: the thin Multus sends every name twice.
    """
    args = split_args(cni_args)
    naming = _naming_args(args)
    for pair in cni_args.split(";"):
        key, _, given = pair.partition("=")
        if key in naming and given != args[key]:
            return key
    return None


def identify(cni_args: str) -> Workload | None:
    """The workload that the arguments name, or None if they contradict each other."""
    if contradicted_arg(cni_args):
        return None
    args = split_args(cni_args)
    return Workload(*(args.get(key, "") for key in _naming_args(args)))


def workload_label(cni_args: str) -> str | None:
    """The workload's name as `list` and syslog give it: Nomad's `job/group`, or a pod's `namespace/name`."""
    args = split_args(cni_args)
    return "/".join(args[key] for key in _naming_args(args)[-2:] if args.get(key)) or None


def reported_interfaces(addresses: list[tuple[str, int]]) -> dict[str, str | None]:
    """For each runtime, the interface whose address it reports as the container's.

    `addresses` has the interface and IP version of each address, in the result's order.
    """
    names = [name for name, _ in addresses]
    return {
        "Nomad": min(names, default=None),
        "podman": min((name for name, version in addresses if version == 4), default=None),
        "containerd": FIRST_IFNAME if FIRST_IFNAME in names else None,
        "CRI-O": next(iter(names), None),
    }


def manager_of(file: str, data: bytes, document: Json) -> str | None:
    """The runtime, podman or nerdctl, that seems to have written a conflist. None if neither does.

    Such a runtime reads the subnet and the bridge back from the file's first plugin.
    """
    if data.startswith(_START_OF_PODMANS_FILE):
        return "podman"
    args = get(document, "args")
    signs = [file.rpartition("/")[2], get(document, "name"), *document]
    if isinstance(args, dict):
        signs += args
    signs += [get(plugin, key) for plugin in objects(document, "plugins") for key in ("type", "bridge")]
    for runtime, words in _MANAGERS.items():
        if any(word in str(sign) for word in words for sign in signs):
            return runtime
    return None


def as_del_error(text: str) -> str:
    """The text of a failed DEL, spelled so that no runtime takes it for a success."""
    for phrase in _SWALLOWED_IN_DEL:
        text = text.replace(phrase, phrase.replace(" ", "-"))
    return text
