"""Where the rule that accepts connections to linked containers belongs."""

import pytest

from cni_order.firewall.ruleset import parse_rule
from cni_order.hostlink.accepts import INBOUND
from cni_order.hostlink.bans import Place, better_places

BAN = "-s 192.0.2.9/32 -j DROP"
# Each has the rules of FORWARD, and of other chains. HERE is where ours should be put, and OURS where it stands now.
# DETOUR is where such connections should return from a chain.
CASES = {
    "nothing": (["HERE"], {}),
    "a ban": ([BAN, "HERE"], {}),
    "a later ban": (["OURS", BAN, "HERE"], {}),
    "it stands well": ([BAN, "OURS", "-s 192.0.2.8/32 -j ACCEPT", "-j LOG", "-j DROP"], {}),
    "a ban that nothing reaches": (["OURS", "-j REJECT --reject-with icmp-host-prohibited", BAN], {}),
    "behind a catch-all": ([BAN, "HERE", "-m comment --comment -s -j DROP", "OURS"], {}),
    "a catch-all for new connections": (["HERE", "-m conntrack --ctstate INVALID,NEW -j DROP"], {}),
    "a catch-all for SYNs": (["HERE", "-p tcp -m tcp --tcp-flags FIN,SYN,RST,ACK SYN -j REJECT", "-j DROP"], {}),
    "a catch-all for each protocol": (["HERE", "-p udp -j REJECT", "-p tcp -j REJECT"], {}),
    "a ban on one protocol": (["OURS", "-p udp -j DROP", BAN, "HERE", "-j REJECT"], {}),
    "a limit on SYNs": (["-p tcp -j a", BAN, "HERE"], {"a": ["-m limit --limit 9/sec -j RETURN", "-j DROP"]}),
    "a list of the only ports": (["-j a", "HERE"], {"a": ["-p tcp -m tcp --dport 80 -j RETURN", "-j DROP"]}),
    "a ban behind a chain's catch-all": (["OURS", "-j a", BAN, "HERE"], {"a": ["-j LOG", "DETOUR", "-j REJECT"]}),
    "a detour that stands": (["-j a", BAN, "OURS"], {"a": ["RETURNS", "-j REJECT"]}),
    "a detour that was lost": (["-j a", BAN, "OURS"], {"a": ["DETOUR", "-j REJECT"]}),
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
    spelled = {"OURS": " ".join(INBOUND.words), "RETURNS": " ".join((*INBOUND.words[:-1], "RETURN"))}
    chains = {
        chain: [parse_rule(f"-A {chain} {spelled.get(rule, rule)}") for rule in rules if rule not in ("HERE", "DETOUR")]
        for chain, rules in texts.items()
    }

    def places(word):
        return [Place(chain, rules.index(word)) for chain, rules in texts.items() if word in rules]

    assert better_places(chains, INBOUND) == (next(iter(places("HERE")), None), places("DETOUR"))
