"""Searches: their spaces, proposals and rungs, and whole ones whose members run in this process."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest

import rollyard
from rollyard import InputError, RollyardError
from rollyard.agents.config import agent_kinds
from rollyard.core.errors import StallError
from rollyard.flows import foreground
from rollyard.infra.stores import open_store
from rollyard.tasks.config.loading import presets
from rollyard.tasks.config.search import Range
from rollyard.tasks.groups.group import find_group
from rollyard.tasks.groups.proposals import next_batch
from rollyard.tasks.groups.search_plan import plan_next_stage, plan_search
from rollyard.tasks.groups.search_request import requested_search
from rollyard.tasks.groups.search_summary import gain_interval
from rollyard.tasks.groups.trials import Search, Trial, rungs_of
from tests.support import direct
from tests.support.pipelines import PPO, SEARCH, TOY, command, config_of, stored_run


@pytest.fixture(scope="module", autouse=True)
def members_run_here():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(foreground, "run_group_in_foreground", direct.run_group_in_foreground)
        yield


@pytest.fixture(scope="module")
def finished(tmp_path_factory, members_run_here):
    """Do not change it."""
    return rollyard.tune(*SEARCH, name="s", store=tmp_path_factory.mktemp("search"))


@pytest.fixture
def copy(finished, store):
    shutil.copytree(Path(finished.uri).parents[1], store)
    return finished


def request(*sources):
    return requested_search(sources, None, None)


def space_of(*sources):
    return request(*sources).space(10_000)


def search_in(space, **more):
    keys = {"settings": {}, "rungs": [2, 5], "metric": "return", "goal": "max", "seeds": [1]}
    return Search(space=space, **(keys | {"retest": 3} | more))


def proposed(search, totals, score, check=lambda overrides: None):
    """The trials after the search has been extended to each of the totals."""
    for total in totals:
        while batch := next_batch(search, total, 0, check):
            scored = [trial.but(**score(**trial.overrides)) for trial in batch]
            search = search.with_trials(scored)
    return search.trials


def outcome(summary):
    return summary.model_dump(exclude={"uri", "report"})


# The space


@pytest.mark.parametrize(
    "given",
    [
        "search.space={agent.gamma: {logit: [0.9, 0.99]}, agent.n_epochs: [1, 2, 2]}",
        "search.space={agent: {n_epochs: [1, 2], gamma: {logit: ['0.9', 99e-2]}}}",
        {"search.space.agent.gamma.logit": (0.9, 0.99), "search.space.agent.n_epochs": np.r_[1:3]},
    ],
)
def test_a_space_is_the_same_however_it_is_written(given):
    assert space_of("cartpole", given) == {
        "agent.gamma": Range(logit=(0.9, 0.99)),
        "agent.n_epochs": [1, 2],
    }


def test_infinity_is_a_choice_like_any_other(store):
    search = "search={space: {env.kwargs.horizon: [60, .inf]}, retest: 1, seeds: 1}"
    rollyard.tune(*TOY, search, "evaluate.env.kwargs.horizon=60", name="s", store=store)
    trials = command("show", "s", "--store", store, "--json")[0]["trials"]
    tried = [trial["overrides"]["env.kwargs.horizon"] for trial in trials]
    trained = [stored_run(store, trial["run"]).config.env.kwargs["horizon"] for trial in trials]
    assert tried == trained and set(tried) == {60, math.inf}


def test_whole_bounds_give_whole_numbers_unless_the_key_takes_any():
    space = space_of(
        *TOY,
        "agent.kind=ppo",
        "search.space.agent={n_epochs: {log: [1, 9]}, ent_coef: {linear: [0, 1]}}",
    )
    assert space["agent.n_epochs"].value_at(1) == 3
    assert space["agent.ent_coef"].value_at(0.12345) == 0.12


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("search.space={agent.gama: [0.9]}", "agent.gama: unknown key. Did you mean gamma"),
        ("search.space={agent.gamma: {linear: [0.5, 2]}}", "with agent.gamma=2: agent.gamma: must"),
        ("search.space={agent.gamma: {log: [0, 1]}}", r"space.agent.gamma: log: .*both above 0"),
        ("search.space={agent.gamma: {linear: [1, 0]}}", r"must be \[low, high\]"),
        ("search.space={agent.gamma: {log: 3}}", "one scale with two numbers"),
        ("search.space={agent.gamma: []}", "from 1 to 1000 values"),
        ("search.space={seed: [1, 2]}", "seed cannot be tuned"),
        ("search.space={env.kwargs.scale: [1, 2]}", "Set evaluate.env.kwargs.scale too"),
        ("search.space={agent.n_epochs: [1, 2]}", "n_epochs would have no effect"),
        ("search.fixed=agent.gama", "agent.gama is not tuned"),
        ("search.trials=301", "search.trials: must be less than or equal to 300"),
        ("sweep.seeds=0-2", "Add sweep=off"),
    ],
)
def test_a_bad_search_is_refused_with_the_cause(given, message):
    with pytest.raises(InputError, match=message):
        space_of(*PPO, given)


def test_an_environments_key_is_tuned_where_evaluations_have_their_own_value():
    given = ("search.space={env.kwargs.scale: [1, 2]}", "evaluate.env.kwargs.scale=1")
    assert space_of(*TOY, *given) == {"env.kwargs.scale": [1, 2]}


def test_an_override_takes_its_key_out_of_the_agents_space():
    assert space_of("cartpole").keys() - space_of("cartpole", "agent.gamma=0.9") == {"agent.gamma"}


def test_every_built_in_agent_has_a_space_whose_bounds_its_presets_take():
    kinds = set()
    for preset in presets().keys() - {"debug"}:
        own = request(preset)
        for key, values in own.space(own.config.steps // 9).items():
            for value in values.bounds if isinstance(values, Range) else values:
                own.config_with({key: value})
        kinds.add(own.config.agent.kind)
    assert kinds == set(agent_kinds()) - {"toy"}


def test_a_run_leaves_the_search_section_out():
    assert config_of(*SEARCH) == config_of(*(one for one in SEARCH if "search" not in one))


# Proposals


@pytest.mark.parametrize("goal", ["max", "min"])
def test_later_trials_gather_near_the_best_and_away_from_those_that_diverged(goal):
    def score(rate, size):
        merit = -abs(np.log10(rate) + 4)
        return (
            {"failure": "NaN"} if rate > 0.01 else {"scores": [merit if goal == "max" else -merit]}
        )

    search = search_in({"rate": Range(log=(1e-6, 1.0)), "size": [[8], [8, 8]]}, goal=goal)
    rates = np.log10([trial.overrides["rate"] for trial in proposed(search, [27], score)])
    assert sorted(((rates[:9] + 6) * 9 / 6).astype(int)) == [*range(9)]
    assert np.median(abs(rates[9:] + 4)) < 1 < np.median(abs(rates[:9] + 4))
    assert sum(rates[9:] > -2) <= 3  # at random, six would diverge


def test_a_search_that_is_extended_proposes_what_a_longer_one_does():
    search = search_in({"x": Range(linear=(0.0, 1.0))})
    whole, extended = (proposed(search, n, lambda x: {"scores": [x]}) for n in ([20], [4, 11, 20]))
    assert whole == extended and len({trial.overrides["x"] for trial in whole}) == 20


def test_repeats_and_values_that_do_not_go_together_cost_no_trial():
    def check(overrides):
        if overrides["a"] > overrides["b"]:
            raise InputError("a is above b.")

    trials = proposed(
        search_in({"a": [1, 2], "b": [1, 2]}), [9], lambda **_: {"scores": [0]}, check
    )
    assert sorted(tuple(trial.overrides.values()) for trial in trials) == [(1, 1), (1, 2), (2, 2)]
    with pytest.raises(InputError, match=r"none of its settings can be trained.*a is above b"):
        next_batch(search_in({"a": [2], "b": [1]}), 9, 0, check)


# Successive halving


def test_27_trials_cost_under_eight_runs_and_the_best_quarter_goes_on():
    search = search_in({}, trials=[Trial(number=n, overrides={}) for n in range(27)])
    stages = []
    while trials := search.unscored() or search.promoted():
        stages.append(sorted(trial.number for trial in trials))
        search = search.with_trials([t.but(scores=[*t.scores, t.number // 2]) for t in trials])
    assert stages == [[*range(27)], [*range(20, 27)]]
    assert sum(search.rungs[len(trial.scores) - 1] for trial in search.trials) == 7.5 * 10
    assert search.with_finalists().finalists == [24, 25, 26]
    search = search.with_trials([search.trials[26].but(failure="NaN")])
    assert [trial.number for trial in search.promoted()] == [18]


@pytest.mark.parametrize(
    ("keys", "first_update", "rungs"),
    [
        (["evaluate.every="], 1000, [20_000, 50_000]),
        (["evaluate.every=50_000"], 10_000, [28_000, 50_000]),
        (["evaluate.every=50_000", "stop.at_step=10_000"], 1000, [2800, 5500]),
    ],
)
def test_rungs_follow_the_first_update_and_meet_a_round_nearby(keys, first_update, rungs):
    assert rungs_of(config_of(*TOY, "steps=100_000", *keys), first_update) == rungs


def test_a_run_that_stops_at_a_step_goes_on_as_if_it_had_not(run, tmp_path):
    assert (run(*PPO, "stop.at_step=500").steps, run(*PPO, "stop.at_step=500").stopped_by) == (
        500,
        "at_step",
    )
    whole = run(*PPO, store=tmp_path / "whole")
    assert run(*PPO).weights_sha256 == whole.weights_sha256


def test_the_interval_of_the_gain_covers_although_the_best_of_three_is_chosen():
    rng = np.random.default_rng(0)
    gains = rng.normal(size=(4000, 3, 5)) - rng.normal(size=(4000, 1, 5))
    best = [own[own.mean(axis=1).argmax()].tolist() for own in gains]
    covered = {n: np.mean([np.prod(gain_interval(x, n)) < 0 for x in best]) for n in (1, 3)}
    assert covered[1] < 0.95 <= covered[3]
    assert gain_interval([1, 2, 3], 1) == pytest.approx((2 - 2.4841, 2 + 2.4841), abs=1e-4)
    assert gain_interval([1, 2], 1) is gain_interval([1, 1, 1], 1) is None


# Whole searches


def test_only_fresh_seeds_are_reported_and_a_trial_that_diverges_counts_as_bad(finished, store):
    bad = [trial for trial in finished.trials if trial.failure]
    assert finished.status == "completed" and 0 < len(bad) < len(finished.trials) == 5
    assert all(
        trial.overrides["agent.diverges_at"] and "non-finite" in trial.failure for trial in bad
    )
    [tuned] = [retest for retest in finished.retests if retest.trial is not None]
    again = rollyard.run(*TOY, tuned.overrides, "seed=2", store=store)
    assert finished.seeds == [1, 2] and tuned.scores[1] == again.mean_return
    assert finished.best_return == max(retest.score for retest in finished.retests)
    assert finished.gain == pytest.approx(tuned.score - finished.untuned_return)


def test_a_trial_that_went_through_every_rung_has_the_weights_of_an_ordinary_run(finished, store):
    last = next(trial for trial in finished.trials if len(trial.scores) == 2)
    own = stored_run(Path(finished.uri).parents[1], last.run).newest_checkpoint()
    alone = rollyard.run(*TOY, last.overrides, f"stop.at_step={finished.rungs[1]}", store=store)
    assert own.weights_sha256 == alone.weights_sha256


def test_the_report_shows_each_setting_and_compares_only_the_fresh_seeds(finished):
    page = Path(finished.report).read_text()
    assert finished.verdict() in page and page.count('class="cross"') > 0
    assert all(f"<figcaption>{key}<" in page for key in ("agent.n_steps", "agent.diverges_at"))
    assert "4 runs · 2 recipes" in page
    asked = rollyard.report("s", out=None, store=Path(finished.uri).parents[1])
    assert (
        finished.verdict() in asked._repr_html_() and finished.verdict() in finished._repr_html_()
    )


def test_tune_prints_the_winner_s_config_and_list_gives_the_search_one_row(copy, store, tmp_path):
    printed, _ = command("tune", "--name", "s", "--store", store)
    (best := tmp_path / "best.yaml").write_text(printed)
    assert config_of(best) == config_of(*TOY, copy.best) and copy.verdict() in printed
    rows = [row.split()[:2] for row in command("list", "--store", store)[0].splitlines() if row]
    assert [name for name, status in rows if status == "completed"] == ["s"]
    assert [status for _, status in rows].count("failed") == sum(
        bool(t.failure) for t in copy.trials
    )


def test_a_finished_search_trains_nothing_and_more_trials_extend_it(copy, store, meter):
    assert outcome(rollyard.tune(name="s", store=store)) == outcome(copy) and not meter.steps
    longer = rollyard.tune(name="s", store=store, trials=7)
    assert len(longer.trials) == 7 and longer.status == "completed"
    for old, new in zip(copy.trials, longer.trials, strict=False):
        assert (new.overrides, new.scores[: len(old.scores)]) == (old.overrides, old.scores)
    assert all(retest in longer.retests for retest in copy.retests)


def test_a_failure_that_may_pass_is_no_result(finished, store, monkeypatch):
    def fails_in_the_second_rung(plan, run=direct.run_in_foreground):
        if plan.config.stop.at_step == finished.rungs[1]:
            raise StallError("It hung.")
        run(plan)

    with monkeypatch.context() as patch, pytest.raises(StallError):
        patch.setattr(direct, "run_in_foreground", fails_in_the_second_rung)
        rollyard.tune(*SEARCH, name="s", store=store)
    assert outcome(rollyard.tune(name="s", store=store)) == outcome(finished)


def test_a_finalist_that_is_given_up_leaves_its_place_to_the_next(copy, store):
    [finalist] = {retest.trial for retest in copy.retests} - {None}
    again = rollyard.tune(f"search.skip={finalist}", name="s", store=store)
    [successor] = {retest.trial for retest in again.retests} - {None}
    assert again.trials[finalist].failure and len(again.trials[successor].scores) == 2


def test_a_search_stops_once_another_has_taken_its_name(copy, store):
    old = find_group(open_store(store), "s")
    shutil.copytree(copy.uri, f"{old.folder.uri}~2")
    with pytest.raises(RollyardError, match="has started another search s"):
        plan_next_stage(old, local=True)


def test_every_run_starts_from_the_same_snapshot_and_misfits_are_not_drawn(unbroken, store):
    shutil.copytree(unbroken.uri, store / unbroken.run)
    keys = (f"init_from={unbroken.run}", "search.space.prefill.steps=[50, 1200]")
    given = requested_search(
        [*(one for one in SEARCH if one != "prefill.steps=100"), *keys], None, None
    )
    plan = plan_search(given, open_store(store), None, False, False, False)
    assert {own.config.prefill.steps for _, own in plan.members} == {50}
    assert {own.config.init_from for _, own in plan.members} == {
        str(store / unbroken.run / "snapshots" / Path(unbroken.snapshot).name)
    }


def test_a_search_is_not_resumed_with_other_settings_or_by_another_command(copy, store):
    with pytest.raises(InputError, match="steps was 1300 and is now 2000"):
        rollyard.tune("steps=2000", name="s", store=store)
    with pytest.raises(InputError, match=r"s is a search\. Resume it with `tune`"):
        rollyard.run_group(name="s", seeds=[0], store=store)


def test_old_scores_are_not_handed_back_for_changed_data(store, tmp_path):
    (data := tmp_path / "data.json").write_text("1")
    given = (*SEARCH, f"env.kwargs.data={json.dumps(str(data))}", "search={trials: 1, seeds: 1}")
    given += ("search.space.agent.diverges_at=",)
    first = rollyard.tune(*given, store=store)
    data.write_text("2")
    with pytest.raises(InputError, match=r"trial 0: .*has changed.*data.json"):
        rollyard.tune(*given, store=store)
    assert rollyard.tune(*given, store=store, fresh=True).uri == f"{first.uri}~2"
    assert open_store(store).names().count(f"{first.trials[0].run}~2") == 1


def test_a_search_in_which_every_trial_diverges_says_so(store):
    with pytest.raises(RollyardError, match=r"No trial has a score.*non-finite"):
        rollyard.tune(*SEARCH, "search.space.agent.diverges_at=[1]", trials=2, store=store)
