from itertools import pairwise

from cni_order.commands.maintenance.schedule import Schedule

INTERVAL = 300


def repairs(losses, until, unsettled=False):
    """When repairs begin, and whether each restores something, if rules are lost at these times."""
    schedule, pending, lost, runs = Schedule(0, INTERVAL), sorted(losses), False, []
    while min([schedule.due, *pending[:1]]) < until:
        if pending and pending[0] < schedule.due:
            schedule.disturbed(pending.pop(0))
            lost = True
            continue
        runs.append((now := schedule.due, lost))
        schedule.started(now)
        schedule.finished(now, restored=lost, unsettled=unsettled)
        lost = False
    return runs


def test_without_events_it_runs_at_the_start_and_then_once_an_interval():
    assert [when for when, _ in repairs([], 1000)] == [0, 300, 600, 900]


def test_each_loss_is_met_within_a_second_however_often_it_comes_at_leisure():
    losses = [0.01, 2, 2.4, 3, *range(20, 2000, 15)]

    begun = [when for when, restored in repairs(losses, 2100) if restored]

    assert all(any(loss <= when <= loss + 1 for when in begun) for loss in losses)


def test_a_burst_is_met_by_one_repair():
    assert sum(restored for _, restored in repairs([10 + n / 1000 for n in range(200)], 100)) == 1


def test_a_fight_is_slowed_to_a_repair_a_minute_and_then_forgotten():
    begun = [when for when, restored in repairs([*range(1, 600), 900], 1000) if restored]

    pauses = [round(later - earlier) for earlier, later in pairwise(begun)]
    assert pauses[:13] == [1, 1, 1, 1, 1, 2, 4, 8, 16, 32, 60, 60, 60]
    assert 900 < begun[-1] < 901


def test_a_lasting_failure_is_retried_ever_more_slowly_but_delays_no_new_loss():
    runs = repairs([200], 260, unsettled=True)

    assert [when for when, _ in runs[:8]] == [0, 1, 3, 7, 15, 31, 63, 123]
    assert [when for when, restored in runs if restored] == [200.3]
