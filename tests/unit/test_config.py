import pytest
from hypothesis import given
from hypothesis import strategies as st

from cni_order.config.settings import OWN_KEYS, read_settings
from cni_order.spec.document import decode
from cni_order.spec.errors import CniError

BRIDGE = {"type": "bridge"}


def read(**netconf):
    return read_settings(netconf, "net", "1.0.0", "eth0")


def test_our_keys_match_in_any_case_and_a_delegates_pass_untouched():
    settings = read(
        DELEGATES=[{"Type": "ptp", "IfName": "aux0", "IPMasq": True, "cniversion": "0.4.0"}, BRIDGE],
        Primary={"IFNAME": "aux0"},
        secondaryaddresses="report",
    )

    assert (settings.problems, settings.primary.ifname, settings.report_secondaries) == ([], "aux0", True)
    assert [(chain.ifname, chain.network) for chain in settings.chains] == [("eth0", "net"), ("aux0", "net.aux0")]
    (ptp,) = settings.chains[1].delegates
    assert (ptp.config, ptp.version) == ({"type": "ptp", "IPMasq": True, "name": "net.aux0"}, "0.4.0")


@pytest.mark.parametrize(
    ("netconf", "meant"),
    [
        ({"delegate": {}}, "delegates"),
        ({"plugins": []}, "delegates"),
        ({"host_link": {}}, "hostLink"),
        ({"data-dir": "/x"}, "dataDir"),
        ({"secondaryAddress": "omit"}, "secondaryAddresses"),
        ({"primary": {"subnet": []}}, "subnets"),
        ({"delegates": [BRIDGE], "hostLink": {"alow": []}}, "allow"),
    ],
)
def test_a_near_miss_is_error_2_with_the_key_that_was_meant(netconf, meant):
    (problem,) = read(**netconf).problems

    assert problem.code == 2
    assert f'did you mean "{meant}"' in problem.msg


def test_keys_that_runtimes_and_people_add_are_tolerated():
    keys = (
        "cniVersions",
        "ipam",
        "dns",
        "cni.dev/attachments",
        "_comment",
        "description",
        "kubeconfig",
        "podman_labels",
    )

    assert read(**dict.fromkeys(keys, 1) | {"dns": {}}).problems == []


@pytest.mark.parametrize(
    ("netconf", "path"),
    [
        ({"delegates": []}, "delegates"),
        ({"delegates": BRIDGE}, "delegates"),
        ({"delegates": [BRIDGE] * 65}, "delegates"),
        ({"delegates": [BRIDGE], "Delegates": [BRIDGE]}, "delegates"),
        ({"delegates": ["bridge"]}, "delegates[0]"),
        ({"delegates": [{}]}, "delegates[0].type"),
        ({"delegates": [{"type": "../bin/sh"}]}, "delegates[0].type"),
        ({"delegates": [{"type": "cni-order"}]}, "delegates[0].type"),
        ({"delegates": [BRIDGE, {**BRIDGE, "ifname": "é" * 8}]}, "delegates[1].ifname"),
        ({"delegates": [{**BRIDGE, "ifname": "a@b"}]}, "delegates[0].name"),
        ({"delegates": [{**BRIDGE, "name": "a"}, {**BRIDGE, "name": "b"}]}, "delegates[1].name"),
        ({"delegates": [{**BRIDGE, "cniVersion": "2.0.0"}]}, "delegates[0].cniVersion"),
        ({"delegates": [{**BRIDGE, "capabilities": {"ips": "true"}}]}, "delegates[0].capabilities.ips"),
        ({"primary": {"subnets": "10.0.0.0/8"}}, "primary.subnets"),
        ({"primary": {"subnets": ["10.0.0.0/8", "10/8"]}}, "primary.subnets[1]"),
        ({"primary": {"family": 4}}, "primary.family"),
        ({"secondaryAddresses": False}, "secondaryAddresses"),
        ({"dataDir": "relative"}, "dataDir"),
        ({"timeout": True}, "timeout"),
        ({"timeout": "5"}, "timeout"),
        ({"timeout": 0}, "timeout"),
        ({"probe": False}, "probe"),
        ({"probe": "5ms"}, "probe"),
        ({"probe": -1}, "probe"),
        ({"probe": 1001}, "probe"),
        ({"probe": 5}, "probe"),  # In chained mode.
        ({"logLevel": "loud"}, "logLevel"),
        ({"syslog": "no"}, "syslog"),
        ({"hostLink": {}}, "hostLink"),
        *(
            ({"delegates": [BRIDGE], "hostLink": link}, f"hostLink{path}")
            for link, path in [
                (True, ""),
                ({"ifname": "eth0"}, ".ifname"),
                ({"mtu": 1400.5}, ".mtu"),
                ({"addresses": []}, ".addresses"),
                ({"addresses": ["169.254.1.1/32"]}, ".addresses[0]"),
                ({"addresses": ["127.0.0.1"]}, ".addresses[0]"),
                ({"addresses": ["fe80::1"]}, ".addresses[0]"),
                ({"addresses": ["10.0.0.1", "10.0.0.2"]}, ".addresses[1]"),
                ({"routes": ["0.0.0.0/0"]}, ".routes"),
                ({"routes": ["2000::/3"]}, ".routes"),
                *(
                    ({"allow": [entry]}, ".allow[0]")
                    for entry in (53, "53", "0/tcp", "65536/udp", "9-1/tcp", "53/udp\n", "1/sctp")
                ),
            ]
        ),
    ],
)
def test_an_invalid_value_is_error_7_with_its_path(netconf, path):
    assert [(problem.code, problem.msg.partition(": ")[0]) for problem in read(**netconf).problems] == [(7, path)]


KEYS = st.sampled_from(
    [
        *OWN_KEYS,
        "type",
        "ifname",
        "name",
        "subnets",
        "allow",
        "routes",
        "addresses",
        "mtu",
        "args",
        "cni",
        "capabilities",
    ]
)
VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-5, 2000)
    | st.text(max_size=5)
    | st.sampled_from(["::/1", "bridge", "10.0.0.1"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=4),
)


@given(st.dictionaries(KEYS, VALUES))
def test_any_json_gives_settings_or_coded_problems(netconf):
    assert {problem.code for problem in read(**netconf).problems} <= {2, 7}


def test_a_bom_and_crlf_are_accepted():
    assert decode(b'\xef\xbb\xbf{\r\n"a": 1\r\n}\r\n', "it") == {"a": 1}


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b'{\n  // why\n  "a": 1}', "line 2, column 3: a comment"),
        (b'{"a": 1 /* why */}', "a comment"),
        (b'{"a": 1}\n# why', "a comment"),
        (b'{"a": [1,\n]}', "a trailing comma"),
        (b'{"a": 1, }', "a trailing comma"),
        (b"{'a': 1}", "double quotes"),
        ('{"a": 1}'.encode("utf-16"), "UTF-16"),
        (b'{\n"a": "\xe9"}', "line 2: a byte that is not UTF-8"),
        (b"[]", "must be a JSON object"),
        (b" " * (4 * 2**20 + 1), "4 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_json_is_refused_with_its_cause(data, cause):
    with pytest.raises(CniError, match=cause):
        decode(data, "it")


@pytest.mark.parametrize(
    ("netconf", "concerns_delegates"),
    [
        ({"delegates": [{}]}, True),
        ({"delegate": [BRIDGE]}, True),
        ({"plugins": [BRIDGE]}, True),
        ({"delegates": [BRIDGE], "logLevel": "delegates"}, False),
        ({"hostLink": {}}, False),
    ],
)
def test_problems_with_the_delegates_are_told_from_others_by_their_path(netconf, concerns_delegates):
    settings = read_settings(netconf, "net", "1.0.0", "eth0", "plugins[0]")

    (problem,) = settings.problems
    assert settings.delegate_problems == [problem] * concerns_delegates


def test_the_device_that_multus_adds_goes_to_each_delegate_of_the_first_chain_that_has_none():
    delegates = [{"type": "sriov", "DeviceID": ""}, {"type": "tuning", "pcibusid": "own"}, {**BRIDGE, "ifname": "aux0"}]

    settings = read(delegates=delegates, deviceID="0000:03:02.0", pciBusID="0000:03:02.0")

    assert [delegate.config for chain in settings.chains for delegate in chain.delegates] == [
        {"type": "sriov", "name": "net", "deviceID": "0000:03:02.0", "pciBusID": "0000:03:02.0"},
        {"type": "tuning", "name": "net", "deviceID": "0000:03:02.0", "pcibusid": "own"},
        {"type": "bridge", "name": "net.aux0"},
    ]
