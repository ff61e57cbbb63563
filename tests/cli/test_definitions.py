"""`wrap`, `validate`, `try` and `apply` on NetworkAttachmentDefinitions."""

import json

import pytest

from tests.lab.conflists import job, macvlan, stock, wrapped
from tests.lab.host import HOME, saved
from tests.lab.multus import definition, note_definitions, pod
from tests.lab.traffic import is_refused, reaches

FIXED = "169.254.1.1"


def lan(*allow):
    return wrapped(macvlan(), name="lan", hostLink={"allow": list(allow)})


OPENED = lan("8200/tcp", "8200/udp")
NAMELESS = {key: value for key, value in OPENED.items() if key != "name"}


def test_definitions_of_one_name_are_wrapped_validated_and_tried_as_a_pods_net1(lab):
    bare = "---\n".join(definition(stock(macvlan()), namespace=namespace) for namespace in ("default", "prod"))

    text = lab.cli("wrap", "--host-link", "-", stdin=bare.encode()).ok().encode()
    validated = lab.cli("validate", "-", stdin=text).ok()
    tried = lab.cli("try", "-", stdin=text).ok()

    assert "ok: -: default/lan\n" in validated and "ok: -: prod/lan\n" in validated and "warning" not in validated
    assert "its net1" in validated and not any(word in validated for word in ("eth0", "Nomad", "podman"))
    assert tried.count(" on net1") == tried.count("ok: nothing is left") == 2 and "eth0" not in tried


@pytest.mark.parametrize("locale", ["C.UTF-8", "C"])
def test_wrap_changes_no_other_value_of_a_definition_that_it_prints(lab, locale):
    annotations = "  annotations:\n    floor: étage\u00a02\n    room: café  #\tWith a tab.\n"
    bare = definition(stock(macvlan())).replace("spec:", f"{annotations}spec:")

    text = lab.cli("wrap", "-", stdin=bare.encode(), LC_ALL=locale).ok()

    assert annotations in text and '"type": "cni-order"' in text


def test_validate_finds_what_only_a_definition_can_have_wrong(lab):
    text = "---\n".join([definition(wrapped(macvlan(ifname="eth0")))] * 2)

    findings = lab.cli("validate", "--json", "-", stdin=text.encode()).json["findings"]

    assert {"name-taken", "chains-conflict"} <= {finding["id"] for finding in findings}


def test_definitions_of_one_name_and_no_namespace_clash_only_within_a_file(lab):
    text = definition(lan(), namespace=None)
    other_file = HOME / "other.yaml"
    other_file.write_text(text)

    together = lab.cli("validate", "-", stdin=f"{text}---\n{text}".encode())
    apart = lab.cli("validate", "-", other_file, stdin=text.encode())

    assert (together.status, "is also the name in" in together.stdout, apart.status) == (1, True, 0)


@pytest.fixture
def apply(lab, servers):
    """Starts two pods and a Nomad job on `lan`. Its function runs `apply`, and says who then reaches port 8200."""
    servers.listen(None, 8200)
    containers = {
        "default": lab.attached(lan(), **pod("web")),
        "prod": lab.attached(lan(), **pod("web", "prod")),
        "job": lab.attached(lan(), **job("web", "prod")),
    }

    def run(text, *flags):
        reply = lab.cli("apply", *flags, "-", stdin=text.encode())
        opened = {name for name, box in containers.items() if not is_refused(servers, box.netns, FIXED, 8200)}
        assert all(reaches(containers[name].netns, FIXED, 8200) for name in opened)
        return reply, opened

    return run


def test_apply_of_a_definition_changes_only_the_pods_of_its_namespace_or_of_those_given(apply):
    prod = definition(OPENED, namespace="prod")
    unwrapped = definition(stock(macvlan()), "other")

    assert apply(prod, "--name", "lan")[1] == {"prod"}
    reply, opened = apply("---\n".join([definition(OPENED), definition(lan(), namespace="prod"), unwrapped]))
    assert (reply.status, opened) == (0, {"default"})
    assert apply(prod, "--namespace", "prod", "--namespace", "default")[1] == {"default", "prod"}


def test_apply_changes_no_pod_whose_definition_is_in_doubt(lab, apply):
    twice = "---\n".join([definition(OPENED), definition(OPENED, namespace="prod")])
    for text, flags, cause, expected in (
        (definition(OPENED, namespace=None), (), "no metadata.namespace", set()),
        (twice, ("--namespace", "prod"), "the same pods as default/lan", set()),
        (f"{definition(OPENED)}---\n{definition(lan('x'), 'b')}", (), "must be like", set()),
        (json.dumps(NAMELESS), ("--name", "lan"), "give --namespace", {"job"}),
        (json.dumps(OPENED), (), "give --namespace", {"job"}),
    ):
        reply, opened = apply(text, *flags)
        assert (reply.status, opened) == (1, expected) and cause in reply.stdout

    lab.cli("apply", "--name", "lan", "--namespace", "prod", saved(NAMELESS)).ok()

    assert apply(definition(lan()))[1] == {"job", "prod"}


def pods_with_the_port_open(servers, pods):
    opened = {name for name, box in pods.items() if not is_refused(servers, box.netns, FIXED, 8200)}
    assert all(reaches(pods[name].netns, FIXED, 8200) for name in opened)
    return opened


def test_apply_goes_by_the_definition_that_multus_gave_a_pod_wherever_the_pod_is(lab, servers):
    servers.listen(None, 8200)
    pods = {name: lab.attached(lan(), **pod(name, ifname="data")) for name in ("local", "guest", "namesake")}
    note_definitions(pods["local"], "prod/lan", "default/lan", ifname="data")
    note_definitions(pods["guest"], "prod/lan", ifname="data")
    note_definitions(pods["namesake"], "default/copy", ifname="data")  # Its config has "name": "lan".

    for conflist, namespace, expected in (
        (OPENED, "default", {"local"}),
        (OPENED, "prod", {"local", "guest"}),
        (lan(), "prod", {"local"}),
    ):
        lab.cli("apply", "-", stdin=definition(conflist, namespace=namespace).encode()).ok()

        assert pods_with_the_port_open(servers, pods) == expected


def test_apply_changes_no_pod_for_which_multuss_list_is_damaged(lab, servers):
    servers.listen(None, 8200)
    pods = {name: lab.attached(lan(), **pod(name)) for name in ("sound", "damaged")}
    note_definitions(pods["sound"], "default/lan")
    path = note_definitions(pods["damaged"], "prod/lan")
    path.write_text(path.read_text()[:-5])

    reply = lab.cli("apply", "-", stdin=definition(OPENED).encode())

    assert reply.status == 1 and str(path) in reply.stdout
    assert pods_with_the_port_open(servers, pods) == {"sound"}
