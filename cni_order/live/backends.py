"""Which firewall back end a plugin's masquerade or port rules belong in.

From release 1.6, a plugin whose config names none takes nftables whenever iptables fails at that moment. So ADD notes
what it took. Of the plugins that we don't call ourselves there is no such note.
"""

from __future__ import annotations

from collections.abc import Callable

from ..config.chains import Delegate
from ..context import Context
from ..firewall import native
from ..host.netns import Netns
from ..host.nf_tables import nft_exists, nft_undecoded_rules
from ..known import plugins as known
from ..known.plugins import IPTABLES, NFTABLES
from ..objects.owner import NATIVE_MASQUERADE_CHAIN, Owner, native_hashes
from ..spec.addresses import Cidr
from ..spec.document import get

_CAN_LIST = (0, 1)  # iptables' exit statuses, if it finds the rule that it is asked for and if it doesn't.


def backend_in_use(owner: Owner, delegate: Delegate, host: Netns) -> str:
    """The back end in which the kernel shows a delegate's rules. Empty if there are none, or only legacy ones."""
    if delegate.rules is known.MASQUERADES:
        hashes = native_hashes(owner.network, owner.container_id, owner.ifname)
        has_native = bool(nft_undecoded_rules(host, *NATIVE_MASQUERADE_CHAIN, holding=hashes.encode()))
        chain = owner.masquerade_chain
    else:
        has_native = any(_has_native_ports(owner, address, host) for address in owner.chain.first_addresses)
        chain = owner.dnat_chain
    if has_native:
        return NFTABLES
    return IPTABLES if any(nft_exists(host, family, "nat", chain) for family in ("ip", "ip6")) else ""


def _has_native_ports(owner: Owner, address: Cidr, host: Netns) -> bool:
    """Whether portmap's nftables table has a rule for this container and address.

    Such a rule names no network, so only the address tells it from those of the container's other networks.
    """
    comment = owner.container_id[: native.COMMENT_LIMIT].encode()
    rules = nft_undecoded_rules(host, native.family(address.version), known.NATIVE_PORTS, holding=comment)
    return any(address.packed in rule for rule in rules)


def iptables_works(context: Context) -> bool:
    """Whether iptables runs and can list, by the plugins' own test. They wait for the xtables lock, so that passes."""
    runner = context.runner
    program = runner.which("iptables") or "iptables"
    if runner.run([program, "--version"]).status != 0:
        return False
    listed = runner.run([program, "-w", "1", "-t", "filter", "-S", "INPUT", "1"])
    return listed.status in _CAN_LIST or "xtables lock" in listed.complaint


def is_native(
    context: Context,
    owner: Owner,
    delegate: Delegate,
    supports: Callable[[str], bool],
    test_iptables: Callable[[], bool],
) -> bool:
    """Whether a delegate's rules belong in its own nftables tables.

    `supports` says whether the installed plugin has a feature. Older releases have no such tables.
    `test_iptables` gives the answer of `iptables_works`, and is called only if nothing else decides.
    """
    assert delegate.rules
    feature = known.NATIVE_MASQUERADE if delegate.rules is known.MASQUERADES else known.NATIVE_PORTS
    if named := get(delegate.config, known.BACKEND_KEYS[delegate.rules]):
        return named == NFTABLES and supports(feature)
    # Once iptables has been uninstalled, nftables is the only place where lost rules can come back.
    if (delegate.direct or delegate.backend == IPTABLES) and context.firewalls.default(4):
        return False
    if not supports(feature):
        return False
    if delegate.backend == NFTABLES or not context.firewalls.default(4):
        return True
    if standing := backend_in_use(owner, delegate, context.host):
        return standing == NFTABLES
    return not test_iptables()
