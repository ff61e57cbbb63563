"""Where the rule that accepts connections to linked containers belongs."""

import pytest

from cni_order.hostlink.accepts import INBOUND
from cni_order.hostlink.bans import better_place
from cni_order.ruleset import parse_rule

BAN = "-s 192.0.2.9/32 -j DROP"
# Each has the rules of FORWARD, and of other chains. HERE is where ours should be put, and OURS where it stands now.
CASES = {
    "nothing": (["HERE"], {}),
    "a ban": ([BAN, "HERE"], {}),
    "a later ban": (["OURS", BAN, "HERE"], {}),
    "it stands well": ([BAN, "OURS", "-s 192.0.2.8/32 -j ACCEPT", "-j LOG", "-j DROP"], {}),
    "a ban that nothing reaches": (["OURS", "-j REJECT --reject-with icmp-host-prohibited", BAN], {}),
    "behind a catch-all": ([BAN, "HERE", "-m comment --comment -s -j DROP", "OURS"], {}),
    "a catch-all for new connections": (["HERE", "-m conntrack --ctstate INVALID,NEW -j DROP"], {}),
    "a catch-all for SYNs": (["HERE", "-p tcp -m tcp --tcp-flags FIN,SYN,RST,ACK SYN -j REJECT"], {}),
    "a catch-all for other interfaces": (["HERE", "! -o docker0 -j DROP"], {}),
    "no bans": (["OURS", "-m conntrack --ctstate INVALID -j DROP", "-o virbr0 -j REJECT", "! -o lo -j LOG"], {}),
    "bans by port, interface and set": (
        ["OURS", "-p tcp -m tcp --dport 80 -j DROP", "-i wan0 -j DROP", "-m set --match-set x src -j DROP", "HERE"],
        {},
    ),
    "a ban on links": (["-o cnio-+ -j DROP", "HERE"], {}),
    "a return to the policy": (["HERE", "-j RETURN", BAN], {}),
    "a chain of bans": (["OURS", "-p tcp -j f2b", "HERE"], {"f2b": [BAN, "-j RETURN", "-j DROP"]}),
    "an empty chain": (["OURS", "-j empty"], {"empty": []}),
    "a catch-all two chains down": (["HERE", "-j a"], {"a": ["-j LOG", "-j b"], "b": ["-j REJECT"]}),
    "a catch-all for one client": (["OURS", "-s 192.0.2.9/32 -j a", "HERE"], {"a": ["-j DROP"]}),
    "a list of the only clients": (["OURS", "-j a", "HERE"], {"a": ["-s 192.0.2.0/24 -j RETURN", "-j DROP"]}),
    "a catch-all but for replies": (["HERE", "-j a"], {"a": ["-m state --state ESTABLISHED -j RETURN", "-j DROP"]}),
    "a ban before a chain's catch-all": (["OURS", "-j a"], {"a": [BAN, "HERE", "-j DROP"]}),
    "it stands well in there": (["-j a"], {"a": ["OURS", "-j DROP"]}),
    "a circle": (["-j a", "HERE"], {"a": ["-j b"], "b": ["-j a"]}),
}


@pytest.mark.parametrize("case", CASES)
def test_it_goes_after_the_bans_and_before_the_first_catch_all(case):
    texts = {"FORWARD": CASES[case][0], **CASES[case][1]}
    wanted = next(((chain, rules.index("HERE")) for chain, rules in texts.items() if "HERE" in rules), None)
    ours = " ".join(INBOUND.words)
    chains = {
        chain: [parse_rule(f"-A {chain} {rule.replace('OURS', ours)}") for rule in rules if rule != "HERE"]
        for chain, rules in texts.items()
    }

    place = better_place(chains, INBOUND)

    assert (place and (place.chain, place.index)) == wanted
