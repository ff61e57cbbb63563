import json
import random
from fnmatch import fnmatchcase
from itertools import product

import pytest
from jsonschema import Draft202012Validator
from netaddr import IPAddress, IPSet

from cni_order.commands.conflist.pools import _leasable
from cni_order.config.chains import lease_ranges
from cni_order.config.reservations import NO_RESERVATION
from cni_order.config.settings import read_settings
from cni_order.spec.errors import CniError
from tests.lab.conflists import TUNING, bridge, job, macvlan, ptp
from tests.lab.product import ROOT

MAC = "02:00:5e:10:00:53"
STATIC = {"type": "static", "addresses": [{"address": "192.168.50.9/24", "gateway": "192.168.50.254"}]}


def netconf(*entries, delegates=None, **keys):
    listed = [{"match": {}, **entry} if isinstance(entry, dict) else entry for entry in entries]
    return {"type": "cni-order", "delegates": delegates or [macvlan(dual=True)], "workloads": listed, **keys}


def read(*entries, **keys):
    return read_settings(netconf(*entries, **keys), "net", "1.0.0", "eth0")


def chosen(matches, args):
    entry = read(*({"match": one} for one in matches)).workloads.entry_for(args)
    return entry and int(entry.path[-2])


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        (job("db1", "prod", "main")["CNI_ARGS"], 0),
        (job("db1", "prod")["CNI_ARGS"], 1),
        (job("db1")["CNI_ARGS"], 3),
        (job("DB1", "prod")["CNI_ARGS"], 3),
        ("K8S_POD_NAMESPACE=prod;K8S_POD_NAME=db-0", 1),
        ("K8S_POD_NAME=pihole", 2),
        ("K8S_POD_NAME=db1", 4),
        ("", 4),
        (job("web", more="K8S_POD_NAMESPACE=prod;K8S_POD_NAME=db1;")["CNI_ARGS"], 3),
        ("NOMAD_NAMESPACE=prod;K8S_POD_NAME=db1;K8S_POD_NAME=db2", 3),
        (job("db1", "prod", more="NOMAD_NAMESPACE=default;")["CNI_ARGS"], None),
        (job("db1", "prod", more="NOMAD_JOB_ID=db1;")["CNI_ARGS"], 1),
        ("K8S_POD_NAMESPACE=prod;K8S_POD_NAME=db-0;K8S_POD_NAMESPACE=prod;K8S_POD_NAME=db-0", 1),
        ("K8S_POD_NAME=pihole;K8S_POD_NAME", None),
    ],
)
def test_the_first_entry_that_matches_what_the_runtime_says_applies(args, expected):
    database = {"namespace": "prod", "name": "db*"}
    matches = [database | {"group": "m?in"}, database, {"name": "pi[gh]ole"}, {"namespace": "*"}, {}]

    assert chosen(matches, args) == expected


@pytest.mark.parametrize(
    ("match", "args", "refusal"),
    [
        ({"name": "dns"}, job("dns")["CNI_ARGS"], None),
        ({"name": "dns"}, "K8S_POD_NAME=dns", None),
        ({"name": "dns"}, job("web", "dev")["CNI_ARGS"], None),
        ({"name": "dns", "namespace": "*"}, job("dns", "dev")["CNI_ARGS"], None),
        ({}, job("dns", "dev")["CNI_ARGS"], None),
        ({}, job("dns", more="K8S_POD_NAME=a;K8S_POD_NAME=b;X=1;X=2;")["CNI_ARGS"], None),
        ({"name": "dns"}, job("dns", "dev")["CNI_ARGS"], "workloads[0].match: has no namespace"),
        ({"name": "d*"}, "K8S_POD_NAMESPACE=dev;K8S_POD_NAME=dns", "workloads[0].match: has no namespace"),
        ({"group": "group"}, job("dns", "dev")["CNI_ARGS"], "workloads[0].match: has no namespace"),
        ({}, job("dns", more="NOMAD_GROUP_NAME=other;")["CNI_ARGS"], "gives NOMAD_GROUP_NAME different values"),
        ({}, "K8S_POD_NAME=a;K8S_POD_NAME=b;K8S_POD_NAME=a", "gives K8S_POD_NAME different values"),
    ],
)
def test_a_container_is_refused_only_if_its_names_leave_the_entry_in_doubt(match, args, refusal):
    error = read({"match": match}).workloads.refusal(args)

    assert refusal in error.msg if refusal else error is None


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("backup/dispatch-1700000000-3f2a9c1d", 1),
        ("backup/periodic-1700000000", 1),
        ("backup/dispatch-1700000000-3f2a9c1d/periodic-1700000060", 1),
        ("backup/dispatch-urgent-1700000000-3f2a9c1d", 0),
        ("team/backup/periodic-1700000000", 2),
        ("backup/other", 3),
        ("backups/dispatch-1700000000-3f2a9c1d", 3),
    ],
)
def test_a_dispatched_or_periodic_job_gets_the_first_entry_for_its_own_name_or_its_parents(name, expected):
    names = ("backup/dispatch-urgent-*", "backup", "team/backup", "*")

    assert chosen([{"namespace": "default", "name": glob} for glob in names], job(name)["CNI_ARGS"]) == expected


def test_globs_match_as_fnmatchs_do_and_an_entry_is_called_hidden_only_if_it_is():
    rng, hidden = random.Random(1), 0
    names = ["".join(letters) for size in range(1, 6) for letters in product("ab", repeat=size)]
    for _ in range(400):
        globs = ["".join(rng.choices(["a", "b", "*", "?", "[ab]", "[!a]"], k=rng.randint(1, 3))) for _ in range(2)]
        workloads = read(*({"match": {"name": glob}} for glob in globs)).workloads
        found = {name: workloads.entry_for(f"K8S_POD_NAME={name}") for name in names}

        for name, entry in found.items():
            first = next((one for one in workloads.entries if fnmatchcase(name, one.match["name"])), None)
            assert entry is first, (globs, name)
        if list(workloads.hidden()):
            hidden += 1
            assert workloads.entries[1] not in found.values(), globs
    assert hidden > 30


@pytest.mark.parametrize(
    ("earlier", "later", "hides"),
    [
        ({}, {"name": "a"}, True),
        ({"name": "db*"}, {"namespace": "prod", "name": "db1?"}, True),
        ({"name": "db1"}, {"name": "db*"}, False),
        ({"namespace": "*"}, {"name": "pihole"}, False),
        ({"name": "backup"}, {"name": "backup/dispatch-*"}, True),
        ({"name": "backup/dispatch-*"}, {"name": "backup"}, False),
        ({"name": "backup"}, {"name": "backup/*"}, False),
    ],
)
def test_an_entry_is_hidden_by_a_wider_one_before_it(earlier, later, hides):
    assert bool(list(read({"match": earlier}, {"match": later}).workloads.hidden())) == hides


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (netconf({"ips": ["192.168.51.5"]}), "workloads[0].ips[0]: 192.168.51.5 is outside"),
        (netconf({"ips": ["192.168.50.5/25"]}), "workloads[0].ips[0]: 192.168.50.5/25 is outside"),
        (netconf({"ips": ["192.168.50.254"]}), "workloads[0].ips[0]: 192.168.50.254 is the gateway's"),
        (netconf({"ips": ["10.88.0.1"]}, delegates=[bridge()]), "workloads[0].ips[0]: 10.88.0.1 is the gateway's"),
        (netconf({"ips": ["192.168.50.255"]}), "workloads[0].ips[0]: 192.168.50.255 is the network or broadcast"),
        (netconf({"ips": ["fd00:50::"]}), "workloads[0].ips[0]: fd00:50:: is the network or broadcast"),
        (
            netconf({"ips": ["fd00:50::5"]}, {"ips": ["FD00:50:0::5"]}),
            "workloads[1].ips[0]: fd00:50::5 is reserved twice",
        ),
        (
            netconf({"ips": ["192.168.50.5", "192.168.50.6"]}),
            "workloads[0].ips[1]: the IPAM plugin can give a container only one of",
        ),
        (netconf({"ips": ["dns"]}), 'workloads[0].ips[0]: "dns" must be an address'),
        (netconf({"ips": "192.168.50.5"}), "workloads[0].ips: must be a list"),
        (netconf({"mac": "01:00:5e:10:00:53"}), "workloads[0].mac: 01:00:5e:10:00:53 is multicast"),
        (netconf({"mac": "00:00:00:00:00:00"}), "workloads[0].mac: 00:00:00:00:00:00 is multicast or zero"),
        (netconf({"mac": "02:00"}), 'workloads[0].mac: "02:00" must be a MAC'),
        (netconf({"mac": MAC}, {"mac": "02-00-5E-10-00-53"}), f"workloads[1].mac: {MAC} is reserved twice"),
        (netconf({"mac": MAC}, delegates=[ptp()]), "workloads[0].mac: no delegate of the primary interface can"),
        (netconf({"ips": ["192.168.50.5"]}, delegates=[macvlan(ipam={"type": "dhcp"})]), "reserve the mac alone"),
        (netconf({"ips": ["192.168.50.5"]}, delegates=[macvlan(ipam={"type": "static"})]), "with its prefix length"),
        (netconf({"hostLink": {}}), "workloads[0].hostLink: the network has no hostLink"),
        (netconf({"hostLink": {"allow": ["80"]}}, hostLink={}), "workloads[0].hostLink.allow[0]: "),
        (netconf({"hostLink": {"services": {"53/udp": "[::1]:53"}}}, hostLink={}), "workloads[0].hostLink.services: "),
        (netconf({"match": None}), "workloads[0].match: is missing"),
        (netconf({"match": {"name": ""}}), "workloads[0].match.name: "),
        (netconf("dns"), "workloads[0]: must be an object"),
        (netconf(*[{}] * 1025), "workloads: has 1025 entries; the limit is 1024"),
        ({"workloads": [{"match": {}}]}, 'workloads: needs "delegates"'),
    ],
)
def test_a_bad_entry_is_error_7_and_names_its_path(config, message):
    (problem,) = read_settings(config, "net", "1.0.0", "eth0").problems

    assert (problem.code, message in problem.msg) == (7, True), problem.msg


@pytest.mark.parametrize(
    ("entry", "valid"),
    [
        ({"match": {"namespace": "a", "name": "b*", "group": None}, "ips": ["192.168.50.5/24", "fd00:50::5"]}, True),
        ({"mac": "02-00-5E-10-00-53", "hostLink": {"allow": ["53/udp"], "clientAddress": "keep"}}, True),
        ({"ips": None, "mac": None, "hostLink": None}, True),
        *((bad, False) for bad in ({"match": {"job": "a"}}, {"match": None}, {"ip": []}, {"mac": "03:00:5e:10:00:53"})),
        *(({"hostLink": bad}, False) for bad in ({"mtu": 1400}, {"allow": ["80"]}, [])),
    ],
)
def test_the_schema_and_the_reader_agree(entry, valid):
    schema = Draft202012Validator(json.loads((ROOT / "schema/cni-order.schema.json").read_text()))
    conflist = {"cniVersion": "1.0.0", "name": "net", "plugins": [netconf(entry, hostLink={})]}

    assert (schema.is_valid(conflist), not read(entry, hostLink={}).problems) == (valid, valid)


def test_each_key_of_an_entrys_link_replaces_the_networks_and_the_rest_stay():
    network = {"allow": ["22/tcp"], "services": {"53/udp": "127.0.0.1:8600"}, "mtu": 1400}
    settings = read({"match": {"name": "db"}, "hostLink": {"allow": ["8200/tcp"]}}, hostLink=network)

    own, other = (settings.link_of(job(name)["CNI_ARGS"]) for name in ("db", "web"))

    assert (own.allow, other.allow) == (("8200/tcp",), ("22/tcp",))
    assert (own.services, own.mtu) == (other.services, 1400)


def test_others_get_the_pool_less_what_is_reserved_and_the_workload_its_address_alone():
    rng = random.Random(2)
    for _ in range(300):
        subnet, spell = rng.choice([("10.1.0.0/28", "10.1.0.{}".format), ("fd00::/124", "fd00::{:x}".format)])
        first, last = sorted(rng.sample(range(1, 15), 2))
        pool = {"subnet": subnet} | dict(
            rng.sample([("rangeStart", spell(first)), ("rangeEnd", spell(last))], rng.randint(0, 2))
        )
        ipam = {"type": "host-local"} | rng.choice([pool, {"ranges": [[pool]]}])
        reserved = [spell(number) for number in rng.sample(range(2, 15), rng.randint(1, 13))]
        settings = read(*({"ips": [ip]} for ip in reserved), delegates=[macvlan(ipam=ipam)])

        def given(own, settings=settings):
            (chain,) = settings.workloads.reservations.applied(settings.chains, own)
            return IPSet(cidr for item in lease_ranges(chain.delegates[0]) for cidr in _leasable(item).iter_cidrs())

        assert list(given(settings.workloads.entries[0].reservation)) == [IPAddress(reserved[0])]
        try:
            assert given(NO_RESERVATION) == _leasable(pool) - IPSet(reserved), (pool, reserved)
        except CniError as error:
            assert "is reserved" in error.msg and not _leasable(pool) - IPSet(reserved)


@pytest.mark.parametrize(
    ("primary", "delegates", "ifname"),
    [
        ({}, [macvlan(), bridge(ifname="aux0")], "eth0"),
        ({"ifname": "aux0"}, [macvlan(), bridge(ifname="aux0")], "aux0"),
        ({"subnets": ["10.0.0.0/8"]}, [macvlan(), bridge(ifname="aux0")], "aux0"),
        ({}, [macvlan(ipam={}), bridge(ifname="b"), ptp(ifname="a"), {**TUNING, "ifname": "a"}], "a"),
    ],
)
def test_a_reservation_is_for_the_primary_interface(primary, delegates, ifname):
    settings = read({"mac": MAC}, delegates=delegates, primary=primary)
    reservations, (entry,) = settings.workloads.reservations, settings.workloads.entries

    chains = reservations.applied(settings.chains, entry.reservation)

    assert {c.ifname for c in chains for one in c.delegates if one.config.get("runtimeConfig") == {"mac": MAC}} == {
        ifname
    }


def test_statics_own_address_goes_to_nobody_else_once_it_is_reserved():
    settings = read({"ips": ["192.168.50.9"]}, delegates=[macvlan(ipam=STATIC)])

    with pytest.raises(CniError, match=r"workloads\[0\]: 192.168.50.9 is reserved for another"):
        settings.workloads.reservations.applied(settings.chains, NO_RESERVATION)
