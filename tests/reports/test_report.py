"""Which runs are compared with which, and what becomes of those that do not fit."""

import math
import re
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from rollyard.core.errors import InputError
from rollyard.tasks.records.commits import Link
from rollyard.tasks.reports import tables
from rollyard.tasks.reports.html_page import render
from rollyard.tasks.reports.report_data import build_report
from rollyard.tasks.reports.sections import time_spent, videos
from rollyard.tasks.reports.sections.config import settings
from rollyard.tasks.reports.sections.curves import evaluation_curve, training_curve
from rollyard.tasks.reports.sections.scores import overall, pair_comparisons, winner
from rollyard.tasks.runs.lease import Attempt
from rollyard.tasks.runs.state import JobSpec, Round, RunState
from tests.support.pipelines import flip_a_bit
from tests.support.scored_runs import seeds, written

CHEAP = ["env.metrics=[cost]", "evaluate={metric: cost, goal: min}"]


def reported(*runs, **options):
    found = build_report("title", runs, {}, **options)
    assert all(run.name.encode() in render(found) for run in runs[1:])
    return found


def test_a_recipe_is_the_runs_that_differ_only_by_seed_or_housekeeping(store):
    found = reported(
        *seeds(store, "slow", [1, 2]),
        written(store, "placed", "seed=2", "train={pool: gpu, keep: 9}", final=[3]),
        *seeds(store, "fast", [7, 8, 9], "agent.learning_rate=0.01"),
        written(store, "long", "steps=800", final=[0]),
        written(store, "other", "agent.kind=toy", final=[-1]),
    )
    assert [(arm.recipe.label, len(arm.seeds), arm.best.estimate.value) for arm in found.arms] == [
        ("ppo learning_rate=0.01 steps=400", 3, 8),
        ("ppo learning_rate=0.0003 steps=400", 3, 2),
        ("ppo learning_rate=0.0003 steps=800", 1, 0),
        ("toy", 1, -1),
    ]
    differing = settings(found).differing
    assert [(v.value, [r.letter for r in v.recipes]) for v in differing["agent.learning_rate"]] == [
        ("0.01", ["A"]),
        ("0.0003", ["B", "C"]),
    ]
    assert [result.name for result in differing["train.pool"][1].results] == ["placed"]
    assert "seed" not in differing and settings(found).shared["env.id"] == "Maze-v0"


@pytest.mark.parametrize(
    "key", ["train.actors.count=2", "evaluate.every=200", "evaluate.episodes=7"]
)
def test_what_changes_the_weights_or_the_choice_of_snapshot_makes_another_recipe(store, key):
    assert len(reported(written(store, "plain"), written(store, "other", key)).arms) == 2


def test_scores_of_different_environments_are_never_pooled(store):
    found = reported(
        written(store, "plain", code={"maze.py": "a" * 64}),
        written(store, "edited", code={"maze.py": "b" * 64}),
        written(store, "large", "env.kwargs.size=9"),
        written(store, "text", "env.kwargs.size='9'"),
        written(store, "shaped", "env.kwargs.size=3", "evaluate.env.kwargs.size=9"),
    )
    groups = [[result.name for result in env.results] for env in found.environments]
    assert groups == [["plain"], ["edited"], ["large", "shaped"], ["text"]]
    assert len({env.label for env in found.environments}) == 4
    assert [(c.ours.label, c.theirs.label) for c in pair_comparisons(found)] == [
        ("ppo size=unset", "ppo size=3")
    ]


def test_random_play_in_the_training_environment_is_no_baseline_for_another(store):
    [env] = reported(written(store, "moved", "evaluate.env.kwargs.size=9")).environments
    assert (env.baseline("return"), env.baseline("return", training=True)) == (None, 0)


def test_environments_are_strata_on_one_scale(store):
    found = reported(
        *seeds(store, "a", [10, 10, 10]),
        *seeds(store, "a-big", [500, 500, 500], "env.id=Big-v0"),
        *seeds(store, "b", [2, 2, 2], "agent.gamma=0.5"),
        *seeds(store, "b-big", [1000, 1000, 1000], "agent.gamma=0.5", "env.id=Big-v0"),
        written(store, "only-here", "agent.gamma=0.1", final=[1]),
    )
    # Pooling the environments' scores would give these an interval.
    assert [row.estimate for row in overall(found)] == [(0.75, None), (0.6, None)]
    first, *others = pair_comparisons(found)
    assert (first.environments, first.probability.value) == (2, 0.5)
    assert [(other.environments, *other.probability) for other in others] == [(1, 1, None)] * 2


def test_runs_that_did_not_finish_are_named_and_do_not_drag_the_common_step_back(store):
    found = reported(
        *seeds(store, "whole", [5, 6, 7]),
        written(store, "early", "seed=3", curve=[-9], status="failed", error="Traceback\nNaN loss"),
        written(store, "late", "seed=4", curve=[1, 2, 3, 4], status="running"),
        written(store, "unborn", "seed=5", curve=[], status="cancelled"),
    )
    [arm] = found.arms
    assert found.unscored() == {
        "early": "Failed at step 100 of 400. NaN loss",
        "late": "Running at step 400 of 400.",
        "unborn": "Cancelled at step 0 of 400.",
    }
    assert (len(arm.seeds), len(arm.best.values), len(arm.last.values)) == (6, 3, 4)
    assert found.environments[0].common_step == 400
    first, *rest = evaluation_curve(arm, "return")
    assert first.low < 1 and [(k.low, k.high, k.lacks_seeds) for k in rest] == [
        (value, value, True) for value in (2, 3, 4)
    ]


def test_the_common_step_is_the_shortest_run_s_end_however_rounds_overshoot(store):
    found = reported(
        written(store, "short", curve=[1, 2], stopped_by="target_return"),
        written(store, "overshooting", "seed=1", curve=[10, 20, 30, 40], every=101),
        written(store, "sparse", "seed=2", curve=[100, 200], every=150),
        written(store, "too-sparse", "seed=3", curve=[1000], every=400),
    )
    [arm] = found.arms
    assert {r.name: (arm.last_steps[r], value) for r, value in arm.last.values.items()} == {
        "short": (200, 2),
        "overshooting": (202, 20),
        "sparse": (150, 100),
    }


def test_the_best_snapshot_is_scored_by_its_rollout_not_by_what_chose_it(store):
    [arm] = reported(written(store, "lucky", curve=[1, 99, 3], final=[4, 6])).arms
    assert (arm.seeds[0].best.step, arm.best.estimate, arm.last.estimate) == (
        200,
        (5, None),
        (3, None),
    )
    assert [point.value for point in training_curve(arm, "return")] == [0.5, 49.5, 1.5]


def test_a_repeated_seed_counts_once(store):
    first = written(store, "first", final=[1])
    found = reported(first, written(store, "again", final=[2]), first)
    assert found.arms[0].best.estimate == (2, None) and len(found.results) == 2
    assert "repeats seed 0 of again" in found.unscored()["first"]


def test_the_runs_own_metric_and_goal_rank_everything(store):
    runs = [
        *seeds(store, "dear", [1, 2, 3], *CHEAP),
        *seeds(store, "cheap", [4, 5, 6], *CHEAP, "agent.gamma=0.5"),
    ]
    found = reported(*runs)
    assert (found.objective, found.notes) == (("cost", "min"), [])
    assert [arm.best.estimate.value for arm in found.arms] == [-5, -2]
    assert [(c.ours.label, c.probability.value) for c in pair_comparisons(found)] == [
        ("ppo gamma=0.5", 1)
    ]
    assert reported(*runs, goal="max").arms[0].best.estimate.value == -2
    assert reported(*runs, metric="length").objective == ("length", "max")
    mixed = reported(*runs, written(store, "plain"))
    assert mixed.objective == ("return", "max") and "max return or min cost" in mixed.notes[0]
    with pytest.raises(InputError, match=r"no run has measured cots\. Did you mean cost"):
        reported(*runs, metric="cots")


@pytest.mark.parametrize("value", [0, 5, -1e-12, 1e30])
def test_equal_scores_of_any_size_can_be_drawn(store, value):
    found = reported(*seeds(store, "flat", [value] * 3, curve=[value] * 2))
    assert found.arms[0].best.estimate.value == pytest.approx(value)


def test_a_score_that_is_no_number_is_named(store):
    found = reported(*seeds(store, "run", [1, math.nan], curve=[math.inf, 1]))
    assert found.unscored() == {"run-1": "Its rollout has no mean return."}


def test_an_infinite_cost_ranks_last_and_can_be_drawn(store):
    def runs(name, *overrides):
        wild, curve = [(0, 1), (0, 1), (0, math.inf)], [(0, math.inf), (0, 1), (0, math.inf)]
        yield from seeds(store, f"wild-{name}", wild, *CHEAP, *overrides, curve=curve)
        yield from seeds(store, f"dear-{name}", [-5, -6, -7], *CHEAP, "agent.gamma=0.5", *overrides)

    found = reported(*runs("maze"), *runs("big", "env.id=Big-v0"))
    assert [arm.best.estimate.value for arm in found.arms] == [6, math.inf] * 2
    assert not found.unscored() and all(0 <= row.estimate.value <= 1 for row in overall(found))
    assert [point.value for point in evaluation_curve(found.arms[1], "cost")] == [
        math.inf,
        1,
        math.inf,
    ]
    assert not re.search(rb'(style|points)="[^"]*(inf|nan)', render(found))


@pytest.mark.parametrize("options", [{}, {"metric": "cost", "goal": "min"}])
def test_a_metric_that_some_episodes_lack_ranks_nothing_and_shows_its_count(store, options):
    found = reported(
        written(store, "crashes", *CHEAP, final=[(1, 2), (1, 2)]),
        written(store, "safe", *CHEAP, "agent.gamma=0.5", final=[(9, 5), (9, None), (9, None)]),
        **options,
    )
    assert found.objective == ("return", "max") and found.results[0].name == "safe"
    assert "cost in 11 of 13 episodes" in found.notes[0] and "cost.missing=0" in found.notes[0]
    assert b"in 1 of 3 episodes" in render(found)
    [row] = tables.partial_rows(found)
    assert (row["recipe"], row["reported"], row["episodes"]) == ("ppo gamma=0.5", 1, 3)


def test_a_metric_that_the_runs_define_differently_ranks_nothing(store):
    def defined(name, how):
        return written(store, name, *CHEAP, f"env.metrics={{cost: {how}}}")

    total, mean = defined("total", "sum"), defined("mean", "mean")
    assert "differ in env.metrics.cost.reduce" in reported(total, mean).notes[0]
    assert reported(total, mean).objective == ("return", "max")
    assert reported(total, defined("same", "{reduce: sum, missing: 0}")).objective == (
        "cost",
        "min",
    )


@pytest.mark.parametrize(("count", "failed"), [(3, 0), (5, 0), (5, 2)])
def test_a_winner_is_named_only_if_the_seeds_show_it_with_the_failed_ones(store, count, failed):
    found = reported(
        *seeds(store, "slow", range(count), curve=[1]),
        *seeds(store, "fast", range(10, 10 + count), "agent.gamma=0.5", curve=[1]),
        *(
            written(store, f"lost-{n}", f"seed={9 + n}", "agent.gamma=0.5", status="failed")
            for n in range(failed)
        ),
    )
    is_shown, page = count == 5 and not failed, render(found)
    assert (pair_comparisons(found)[0].probability.interval[0] > 0.5) == (count == 5)
    assert winner(found) is (found.recipes[0] if is_shown else None)
    assert (b'class="ahead"' in page) == (b"seeds do not show" not in page) == is_shown


@pytest.mark.parametrize(
    ("pattern", "is_scored"),
    [("run.json", False), ("rollouts/*/*.json", False), ("prefill/*", True), ("metrics/*", True)],
)
def test_one_run_s_damage_is_shown_and_spares_the_others(store, pattern, is_scored):
    runs = seeds(store, "run", [1, 2])
    next(Path(runs[1].folder.uri).glob(pattern)).write_text('{"step": ')
    found = reported(*runs)
    assert len(found.arms[0].best.values) == 1 + is_scored and b"is damaged" in render(found)


def test_a_run_of_an_agent_that_is_not_installed_is_listed(store):
    runs = seeds(store, "run", [1, 2])
    runs[1].update(lambda state: state.but(config=state.config | {"agent": {"kind": "theirs"}}))
    assert "unknown agent theirs" in reported(*runs).unscored()["run-1"]


def test_videos_say_truly_where_their_episodes_rank(store):
    def shown(*runs, **options):
        [chosen] = videos.choose(reported(*runs, **options))
        return [(clip.title, clip.data) for clip in chosen.clips], chosen.lacks_worst

    both = written(store, "both", final=[3, 9, 1], videos={1: b"nine", 2: b"one", 0: b"three"})
    first = written(store, "first", "seed=1", final=[0, -5], videos={0: b"zero"})
    best, worst = "Best of 3 episodes", "Worst of 3 episodes"
    assert shown(both) == ([(best, b"nine"), (worst, b"one")], False)
    assert shown(both, goal="min") == ([(best, b"one"), (worst, b"nine")], False)
    assert shown(both, first) == (
        [("Best of 5 episodes", b"nine"), ("Number 4 of 5 episodes", b"zero")],
        True,
    )
    flip_a_bit(next(store.glob("first/rollouts/*/*.mp4")))
    assert b"video-00000.mp4 is damaged" in render(reported(first))


def test_a_page_stays_small_whatever_the_runs_hold(store):
    film, text = bytes(videos.MOST_BYTES // 3), f"env.kwargs.map={'#' * 10**6!r}"
    runs = [
        written(store, f"run-{n}", f"agent.gamma=0.{n}", text, final=[1, 2], videos=films)
        for n, films in enumerate([{0: film, 1: film}] * 2)
    ]
    long = written(store, "long", text, curve=range(300), status="failed", error="!" * 10**6)
    page = render(reported(*runs, long))
    assert len(page) < videos.MOST_BYTES * 4 / 3 + 200_000
    assert (page.count(b"<video"), page.count(b"The page has no room for")) == (3, 1)


def log_of(*changes):
    """Entries from each one's second, and what changes then."""
    start, empty = datetime(2020, 1, 1, tzinfo=UTC), {"config": {}, "code": {}, "inputs": {}}
    entries = [RunState(status="running", attempt=Attempt.new(), time=start, inexact=[], **empty)]
    for second, change in changes:
        entries.append(entries[-1].but(time=start + timedelta(seconds=second), **change))
    return entries


def awaiting(*steps):
    return {"rounds": [Round(checkpoint=Link(path="", sha256=""), awaits=step) for step in steps]}


def test_time_goes_to_the_step_that_was_due_and_a_pause_to_none():
    entries = log_of(
        (1, {"latest": "prefill"}),
        (11, {}),
        (5000, {"attempt": Attempt.new()}),  # killed, and resumed much later
        (5020, awaiting("evaluate")),
        (5023, awaiting("snapshot")),
        (5025, awaiting() | {"stopped_by": "steps"}),
        (5032, {"status": "completed"}),
        (9000, {"status": "running", "stopped_by": None}),
        (99000, {"status": "cancelled"}),
    )
    expected = {
        time_spent.STARTING: 1,
        "train": 26,
        time_spent.SAVING: 4,
        "evaluate": 3,
        "snapshot": 2,
    }
    assert time_spent.seconds_by_part(entries, trained=26) == expected | {"rollout": 7}


def test_on_pools_steps_overlap_and_waiting_counts():
    order = JobSpec(id="", pool="gpu", steps=["train"])
    entries = log_of(
        (0, {"jobs": [order], "latest": "prefill"}),
        (8, {"jobs": [order.but(attempt=Attempt.new())]}),
        (18, awaiting("evaluate")),
        (24, awaiting()),
    )
    assert time_spent.seconds_by_part(entries, trained=16) == {
        "train": 16,
        "evaluate": 6,
        time_spent.WAITING: 8,
    }


def test_any_time_column_of_the_curves_is_added_up(store):
    [found] = time_spent.timings(reported(written(store, "run")))
    assert found.training == {"collect": 8, "learn": 4}
