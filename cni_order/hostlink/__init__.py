"""The built-in host link: a veth pair with no IPAM, and the routes, guard and rules that go with it.

All that a link has follows from its `LinkPlan`, which its record keeps. Links with the same settings share a policy,
whose number is the device group of their host ends and leads their packets to one set of rules.

What a link should have is worked out by the pure modules `plan`, `policy`, `guard`, `nftrules` and `bans`. One part
of the machine each is compared with that, and put right, by `wire`, `nftables`, `accepts`, `barrier` and `flows`.
Other packages call `creation`, `mending`, `reconfiguring`, `removal`, `showing` and `surroundings`.
"""
