"""The top level of a netconf."""

from __future__ import annotations

from ..known.runtimes import DEVICE_KEYS
from ..log import LEVELS
from ..spec import document
from ..spec.addresses import Cidr
from ..spec.document import Json
from ..spec.errors import DECODING_FAILURE, UNSUPPORTED_FIELD, ConfigError, Failures
from ..spec.value import comparable, value
from .chains import Chain, read_chains
from .reader import Reader, probably_meant

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .hostlink import HostLink
    from .workloads import Workloads

DEFAULT_DATA_DIR = "/var/lib/cni/cni-order"
DEFAULT_TIMEOUT, MAX_TIMEOUT = 120.0, 86400.0
DEFAULT_PROBE_MS, MAX_PROBE_MS = 5, 1000
# Each of our keys. If it shapes the attachment, which then keeps what its ADD read, this names its field in `Settings`.
# None is for a key that only steers a call, or that `apply` compares in parts.
OWN_KEYS = {
    "delegates": None,
    "primary": "primary",
    "secondaryAddresses": "report_secondaries",
    "hostLink": None,
    "workloads": None,
    "dataDir": None,
    "timeout": None,
    "logFile": None,
    "logLevel": None,
    "syslog": None,
    "directRules": None,
    "slaac": "slaac",
    "openPorts": "open_ports",
    "probe": None,
}
SHAPING_KEYS = {key: field for key, field in OWN_KEYS.items() if field} | {"dns": "dns"}  # That one is the spec's.
_OF_THE_SPEC = ("cniVersion", "name", "type", "capabilities", "runtimeConfig", "args", "prevResult", "dns")
_KEYS = (*OWN_KEYS, *_OF_THE_SPEC, *DEVICE_KEYS)
_STANDARD_KEYS = ("cniversions", "ipam", "ipmasq", "cni.dev/valid-attachments", "cni.dev/attachments")


@comparable
class Primary:
    """How the primary address is chosen."""

    ifname: str | None = None
    subnets: tuple[Cidr, ...] = ()
    family: int = 4


@value
class Settings:
    """A netconf's meaning. What was invalid has its default here, and an entry in `problems`.

    ADD refuses any problem. DEL and CHECK must outlive a broken conflist, and use what is left. They can't
    tell which delegates to call if there are `delegate_problems`, which are among the `problems`.
    """

    chained: bool  # It has no `delegates`, and works on the result of the plugins before it.
    chains: tuple[Chain, ...]
    primary: Primary
    report_secondaries: bool
    host_link: HostLink | None
    workloads: Workloads | None
    direct_rules: bool
    slaac: bool
    open_ports: bool
    probe_seconds: float  # How long to wait for another machine to answer for an address. With 0, nobody is asked.
    dns: Json
    data_dir: str
    timeout: float | None
    log_file: str | None
    log_level: str
    problems: Failures
    delegate_problems: Failures

    def link_of(self, cni_args: str) -> HostLink | None:
        """The host link's settings for the container with these CNI_ARGS: its workload's, or else the network's.

        None if the network has no link, or if `workloads` would refuse the container.
        """
        if not self.workloads:
            return self.host_link
        if self.workloads.refusal(cni_args):
            return None
        entry = self.workloads.entry_for(cni_args)
        return entry.host_link if entry else self.host_link

    @property
    def default_timeout(self) -> float:
        """The seconds that a delegate gets if the config sets no `timeout`. They grow with the port mappings.

        portmap starts iptables several times for each mapping, and each start is slower the more there are.
        """
        mappings = sum(len(chain.port_mappings) for chain in self.chains)
        return min(DEFAULT_TIMEOUT + mappings * max(1, mappings / 1000), MAX_TIMEOUT)


def read_settings(netconf: Json, network: str, version: str, ifname: str, path: str = "") -> Settings:
    """Read a netconf into settings, gathering its problems instead of raising them.

    `path` is where the netconf stands in its file, for the messages.
    """
    top = Reader(netconf, path, _KEYS, Failures())
    misspelled = _refuse_near_misses(top)
    if document.is_too_deep(list(top.fields.values())):
        for key, content in top.fields.items():
            if key != "prevResult" and document.is_too_deep(content):
                top.invalid(key, document.TOO_DEEP, code=DECODING_FAILURE)
    chained = "delegates" not in top.fields
    chains = read_chains(top, network, version, ifname)
    timeout = top.number("timeout", lambda n: 0 < n <= MAX_TIMEOUT, "must be a number of seconds, over 0, to 86400")
    top.flag("syslog")  # Only checked here: the log reads it for itself.
    primary = _read_primary(top)
    report_secondaries = top.choice("secondaryAddresses", ("omit", "report")) == "report"
    host_link = _read_host_link(top, chained, chains, ifname)
    return Settings(
        chained=chained,
        chains=chains,
        primary=primary,
        report_secondaries=report_secondaries,
        host_link=host_link,
        workloads=_read_workloads(top, chains, primary, host_link),
        direct_rules=top.flag("directRules") is not False,
        slaac=top.flag("slaac") is True,
        open_ports=_read_open_ports(top, chained),
        probe_seconds=_read_probe(top, chained),
        dns=_read_dns(top),
        data_dir=top.absolute_path("dataDir") or DEFAULT_DATA_DIR,
        timeout=timeout,
        log_file=top.absolute_path("logFile"),
        log_level=top.choice("logLevel", LEVELS) or "warning",
        problems=top.problems,
        delegate_problems=Failures(
            problem
            for problem in top.problems
            if isinstance(problem, ConfigError) and problem.path.startswith((top.where("delegates"), *misspelled))
        ),
    )


def _refuse_near_misses(top: Reader) -> list[str]:
    """Report each unknown key that looks like a misspelling of ours. Returns the paths of those meant
    as `delegates`.
    """
    misspelled = []
    for key in top.unknown_keys():
        if key.lower() in _STANDARD_KEYS:
            continue
        meant = probably_meant(key, (*_KEYS, "plugins"))
        # One letter's difference in a four-letter key, as in "names", is another word and not a slip.
        if meant and (len(meant) > 4 or key.strip().lower() == meant):
            meant = "delegates" if meant == "plugins" else meant
            top.invalid(key, "unknown key", f'did you mean "{meant}"?', code=UNSUPPORTED_FIELD)
            if meant == "delegates":
                misspelled.append(top.where(key))
    return misspelled


def _read_primary(top: Reader) -> Primary:
    """Read the `primary` section, or return its defaults."""
    if not (reader := top.section("primary", ("ifname", "subnets", "family"))):
        return Primary()
    family = 6 if reader.choice("family", ("ipv4", "ipv6")) == "ipv6" else 4
    return Primary(reader.ifname("ifname"), reader.cidrs("subnets"), family)


def _read_open_ports(top: Reader, chained: bool) -> bool:
    """Whether `openPorts` is on. Reports it in chained mode, where it can't work."""
    wanted = top.flag("openPorts") is True
    if wanted and chained:
        top.invalid("openPorts", 'needs "delegates"', "move the other plugins of the conflist there")
    return wanted


def _read_probe(top: Reader, chained: bool) -> float:
    """Read `probe`, and return it in seconds. Reports a wait in chained mode, where the address is in use already."""
    rule = f"must be a number of milliseconds, from 0 to {MAX_PROBE_MS}"
    milliseconds = top.number("probe", lambda n: 0 <= n <= MAX_PROBE_MS, rule)
    if milliseconds and chained:
        top.invalid("probe", 'needs "delegates"', "move the other plugins of the conflist there")
    return (DEFAULT_PROBE_MS if milliseconds is None else milliseconds) / 1000


def _read_dns(top: Reader) -> Json:
    """Check the wrapper's `dns` section, and return its keys that aren't empty."""
    if not (source := top.object("dns")):
        return {}
    reader = Reader(source, top.where("dns"), ("nameservers", "domain", "search", "options"), top.problems)
    reader.string("domain", str.isprintable, "must be one line")
    for key in ("nameservers", "search", "options"):
        for where, item in reader.items(key) or ():
            if not isinstance(item, str) or not item.isprintable():  # A runtime writes each into resolv.conf.
                reader.invalid(where, f"{document.describe(item)} must be a string of one line")
            elif key == "nameservers" and not _is_address(item):
                reader.invalid(where, f"{document.describe(item)} must be an address, with no port")
    return {key: content for key, content in reader.fields.items() if content}


def _is_address(text: str) -> bool:
    """Whether the text is an IP address, with or without a zone such as `%eth0`."""
    try:
        Cidr.host(text.partition("%")[0])
    except ValueError:
        return False
    return True


def _read_workloads(
    top: Reader, chains: tuple[Chain, ...], primary: Primary, link: HostLink | None
) -> Workloads | None:
    """Read the `workloads` section. None if it is absent or empty, or if the config has a problem already."""
    if top.fields.get("workloads", []) == []:
        return None
    from .reservations import Reservations, primary_chain  # Most networks have none.
    from .workloads import read_workloads

    if "delegates" not in top.fields:
        top.invalid("workloads", 'needs "delegates"', "move the other plugins of the conflist there")
    if not chains or top.problems:  # Its entries would be judged against the wrong delegates, or the wrong link.
        return None
    return read_workloads(top, Reservations(primary_chain(chains, primary.ifname, primary.subnets)), link)


def _read_host_link(top: Reader, chained: bool, chains: tuple[Chain, ...], ifname: str) -> HostLink | None:
    """Read the `hostLink` section, if there is one, and report chained mode or an interface name that is taken."""
    if "hostLink" not in top.fields:
        return None
    from .hostlink import KEY_NAMES, read_host_link  # Most networks have none.

    if not (reader := top.section("hostLink", KEY_NAMES)):
        return None
    link = read_host_link(reader)
    if chained:
        top.invalid("hostLink", 'needs "delegates"', "move the other plugins of the conflist there")
    elif link.ifname in (ifname, "lo", *(chain.ifname for chain in chains)):
        reader.invalid("ifname", f"{link.ifname} is another interface of this container", "choose another name")
    return link
