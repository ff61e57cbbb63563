"""A CNI plugin that delegates, reports one stable primary address and leaves nothing behind.

docs/architecture.md is the map of this package. The code gives these words a meaning of their own:

census     A walk of all network namespaces, and the addresses in them.
chain      The delegates that act on one interface. Beside a table, a firewall chain.
claim      A link from an address or a host port to the record that has it.
detour     The routes that keep a container's other interfaces off its link. In `hostlink/bans.py`, a way round a rule
           that refuses everybody.
draft      A record while ADD fills it in, or a target's steps while the plan is worked out.
holder     Whoever has an address, by a record, a lease or the census.
inherited  An interface that a plugin before cni-order made.
mark       The network and container in a stock rule's comment. In `hostlink/`, a packet's mark or the host end's alias.
native     Written by a plugin's own nftables back end.
outcome    In a comparison, how the host differs from one wanted thing, and what keeps that from being put right. In a
           teardown, what became of a target.
owner      One container on one network, as the stock plugins' rules know it.
part       What a wanted thing is made of: rules of one chain, a lease, a place in a zone, a run of portmap or a
           renewal.
path       What bridge and ptp set up on the host around a veth: its port, the gateways and the routes.
policy     The settings that a group of links share, and their rules. In `host/xfrm.py`, one of the kernel's IPsec
           policies.
rival      Another machine on the LAN that has an address.
sibling    Another attachment of the same container.
sweep      The removal of rules, worked out from a listing.
target     Something to tear down: a record, a config that stands in for one, or a mark.
verdict    In a teardown, what may be done to a target. For direct rules, whether a plugin has to run.
"""

__version__ = "0.4.0"
