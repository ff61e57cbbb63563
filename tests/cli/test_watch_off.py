"""`doctor` notes a node that nothing looks after. tests/guest has the timer, under a real systemd."""

from tests.lab.reloads import watching


def watch_notes(lab):
    found = lab.cli("doctor", "--json").json["findings"]
    return [finding["severity"] for finding in found if finding["id"] == "watch-off"]


def test_the_note_stands_unless_watch_runs_on_this_host(lab):
    assert watch_notes(lab) == ["note"]

    with watching(lab):
        assert watch_notes(lab) == []
        elsewhere = ["nsenter", f"--net={lab.container().netns}"]
        assert "watch-off" in lab.cli("doctor", "--json", prefix=elsewhere).stdout

    assert watch_notes(lab) == ["note"]
