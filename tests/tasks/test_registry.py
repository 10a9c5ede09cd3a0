"""Promotions, rollbacks and comparisons, with real episodes and real stores."""

import re
import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from gymnasium import spaces

import rollyard
from rollyard import InputError
from rollyard.core.errors import DamagedError, StoreError
from rollyard.core.seeds import Purpose, purpose_of
from rollyard.envs.spaces import Spaces
from rollyard.infra.stores import open_store
from rollyard.tasks.evaluation.standalone import open_evaluator
from rollyard.tasks.players.callable_policy import CallablePolicy
from rollyard.tasks.records.model_registry import Comparison, Model, all_models
from rollyard.tasks.registry.gate.comparison import compare
from rollyard.tasks.registry.promotion import roll_back
from rollyard.tasks.runs.garbage_collection import collect
from rollyard.tasks.runs.lookup import RunIndex, find_snapshot
from tests.support import gate_policies, pipelines
from tests.support.gate_policies import FAIR, GOOD, GOOD_TWIN, HERE, LADDER, POOR, ask, gate_of
from tests.support.pipelines import ENVS, MLSH, command, flip_a_bit, stored_run

WATCHED = f"env.id={HERE}:WatchedWalk"


@pytest.fixture
def shelf(store, unbroken):
    return lambda *what: gate_policies.shelve(store, unbroken.snapshot, *what)


@pytest.fixture
def copied(store, unbroken):
    """The toy run, in this test's own store."""
    shutil.copytree(unbroken.uri, store / unbroken.run)
    return unbroken.run


@pytest.fixture
def watch(monkeypatch):
    return lambda watcher: monkeypatch.setattr(gate_policies.WatchedWalk, "watcher", watcher)


def walker(store):
    return Model(open_store(store), "walker")


def actions(store):
    return [event.action for event in rollyard.models("walker", store=store).history]


def compared(store, candidate, incumbent, *settings):
    return compare((candidate, incumbent), open_store(store), gate_of(*settings), False).manifest


def test_the_commands_promote_reject_and_roll_back(store, shelf, tmp_path):
    def rollyard(*arguments, **options):
        return command(*arguments, "--store", store, **options)[0]

    assert ask(store, shelf(FAIR)).version.number == 1
    (tmp_path / "gate.yaml").write_text("gate: {margin: 5, limits: {left: {max: 0.9}}}")
    better = rollyard("promote", shelf(GOOD), "--model", "walker", tmp_path / "gate.yaml", "--json")
    assert (better["verdict"], better["version"], better["production"]) == ("promote", 2, 2)
    assert better["interval"][0] > 5 and len(set(better["seeds"])) == 100
    worse = rollyard("promote", shelf(POOR), "--model", "walker", "--episodes", 20, status=3)
    assert re.search(r"verdict +reject", worse) and "incumbent model:walker@2" in worse
    tie = rollyard("compare", shelf(GOOD_TWIN), "model:walker", "gate.max_episodes=120", "--json")
    assert (tie["verdict"], tie["difference"], tie["episodes"]) == ("inconclusive", 0, 120)

    assert rollyard("rollback", "walker", "--json")["withdrawn"] == [2]
    story = rollyard("models", "walker")
    assert re.search(r"\n1 +skill-16@\d+ .*production, latest\n2 .*withdrawn\n", story)
    assert re.findall(r":\d\d +(\w+)", story) == ["promote", "promote", "reject", "rollback"]
    assert re.search(r"beat +model:walker@1 by", rollyard("models", "walker@2"))
    assert re.search(r"walker +1 +2", rollyard("models"))


def test_a_version_outlives_its_run_and_gc_and_has_a_card(any_store, unbroken, monkeypatch):
    store, source = open_store(any_store), open_store(unbroken.uri)
    for file in source.files():
        store.write(f"{unbroken.run}/{file.key}", source.read(file.key))
    comparison = ask(any_store, unbroken.run).comparison.manifest
    run = stored_run(Path(unbroken.uri).parent, unbroken.run)
    picked = {seed for evaluation in run.evaluations().values() for seed in evaluation.score.seeds}
    assert {purpose_of(seed) for seed in picked} == {Purpose.EVALUATE}
    assert {purpose_of(seed) for seed in comparison.candidate.score.seeds} == {Purpose.GATE}

    registered = (store / "_models").files()
    store.write(leftover := f"_models/walker/history/.{'0' * 32}.part", b"12345")
    later = time.time() + 3700  # gc leaves what a starting command may be using for an hour
    monkeypatch.setattr(
        "rollyard.tasks.runs.garbage_collection.time", SimpleNamespace(time=lambda: later)
    )
    removed = collect(store, RunIndex(store).all(), 0, False).removed
    assert removed == [f"{store.uri}/{leftover}"]
    store.delete(unbroken.run)
    assert collect(store, RunIndex(store).all(), 0, False).removed == []
    assert (store / "_models").files() == registered

    with open_evaluator("model:walker@production", store, [], None, False) as playback:
        assert playback.evaluate(None).mean_return == unbroken.mean_return
    policy = rollyard.load_policy("model:walker@1", store=any_store)
    assert policy.act([0, 0])[0] in range(3) and policy.version == 1
    card = rollyard.models("walker", "production", store=any_store).model_dump()
    assert card["config"]["steps"] == 1300 and "numpy" in card["packages"]
    assert card["git"] == run.manifest.git
    assert card["scores"]["rollout"]["mean_return"] == unbroken.mean_return
    assert card["scores"].keys() == {"gate", "rollout", "evaluation", "random"}
    ask(any_store, "model:walker", model="copy")
    assert rollyard.models("copy", 1, store=any_store).packages == card["packages"]


def test_a_warm_start_names_its_parent_and_a_schedule_cannot_bring_a_withdrawn_one_back(
    store, shelf, run
):
    ask(store, shelf(POOR))
    ask(store, shelf(FAIR))
    run("init_from=model:walker@production", "steps=200", name="child")
    ask(store, "child", model="other")
    parent = find_snapshot("model:walker", open_store(store)).folder.uri
    assert rollyard.models("other", 1, store=store).parent == parent

    roll_back(walker(store), None)
    decision = ask(store, "child", unattended=True).decision
    assert decision.verdict == "reject" and "version 2, which has been withdrawn" in decision.reason


def test_asking_again_plays_nothing_whatever_the_spelling_or_the_settings(
    store, shelf, copied, watch, caplog
):
    ask(store, shelf(POOR, WATCHED))
    first = ask(store, copied, "margin=1000")
    assert first.decision.verdict == "inconclusive" and not first.repeated

    watch(pytest.fail)
    snapshot = find_snapshot(copied, open_store(store))
    elsewhere = shutil.copytree(snapshot.folder.uri, store / "_shelf/renamed")
    for ref in (f"{copied}~1@{snapshot.manifest.step}", snapshot.folder.uri, elsewhere):
        again = ask(store, ref, "episodes=500")
        assert again.repeated and again.comparison.ref == first.comparison.ref
    assert "another gate.episodes, gate.margin, and that verdict stands" in caplog.text
    assert actions(store) == ["promote", "inconclusive"]


def test_a_first_version_that_fails_cannot_ask_for_a_lower_floor_or_no_incumbent(store, shelf):
    assert ask(store, shelf(FAIR), "floor=20").decision.verdict == "reject"
    assert ask(store, shelf(POOR), f"incumbent={HERE}:rightwards").decision.verdict == "reject"
    assert {ask(store, shelf(skill)).decision.verdict for skill in (FAIR, POOR)} == {"reject"}
    with pytest.raises(InputError, match="No candidate has passed its gate yet"):
        find_snapshot("model:walker@production", open_store(store))

    ruling = ask(store, shelf(LADDER[5]), "floor=5", f"incumbent={HERE}:leftwards")
    assert ruling.version.number == 1 and ruling.comparison.manifest.incumbent.score.mean_return < 0
    later = ask(store, shelf(GOOD), "floor=1000", f"incumbent={HERE}:rightwards")
    assert later.version and later.comparison.manifest.incumbent.name == "model:walker@1"


def test_an_ask_that_is_killed_draws_no_other_seeds(store, shelf, watch):
    def interrupt(seed):
        seen.append(seed)
        if len(seen) == 15:
            raise KeyboardInterrupt

    seen = []
    first = ask(store, shelf(POOR, WATCHED)).comparison.manifest
    watch(interrupt)
    with pytest.raises(KeyboardInterrupt):
        ask(store, shelf(GOOD))
    played = ask(store, shelf(GOOD), "episodes=20").comparison.manifest
    assert played.candidate.score.seeds == played.incumbent.score.seeds
    assert played.candidate.score.seeds[:15] == seen[:15]
    assert not set(seen) & set(first.candidate.score.seeds)


def test_of_two_asks_at_once_the_first_verdict_stands(store, shelf, watch):
    def ask_meanwhile(_):
        watch(None)
        ask(store, shelf(GOOD), "margin=1000")

    ask(store, shelf(POOR, WATCHED))
    watch(ask_meanwhile)
    assert ask(store, shelf(GOOD)).decision.verdict == "inconclusive"
    assert actions(store) == ["promote", "inconclusive"]


def test_a_promotion_whose_incumbent_changed_is_judged_again(store, shelf, watch):
    def overtake(_):
        watch(None)
        ask(store, shelf(GOOD))
        shutil.rmtree(candidate)  # as retention may

    ask(store, shelf(POOR, WATCHED))
    candidate = shelf(FAIR)
    watch(overtake)
    ruling = ask(store, candidate)
    assert ruling.decision.verdict == "reject"
    assert ruling.comparison.manifest.incumbent.name == "model:walker@2"
    assert actions(store) == ["promote", "promote", "reject"]


def test_eight_racing_promotions_leave_one_consistent_history(bucket, unbroken, tmp_path):
    refs = [
        gate_policies.shelve(bucket, unbroken.snapshot, skill, f"env.id={HERE}:StartingLine")
        for skill in LADDER
    ]
    options = ("--model", "walker", "--store", bucket, "--json")
    racers = [pipelines.start("promote", ref, *options, STARTING_LINE=tmp_path) for ref in refs]
    try:
        outputs = [racer.communicate(timeout=400) for racer in racers]
    finally:
        for racer in racers:
            racer.kill()
    assert {racer.returncode for racer in racers} <= {0, 3}, outputs

    model, production, subjects = walker(bucket), None, {}
    for event in reversed(list(model.history())):
        played = model.follow(event.comparison, Comparison).manifest
        assert (played.incumbent and played.incumbent.weights_sha256) == production
        if event.action == "promote":
            production = played.candidate.weights_sha256
        assert event.versions[-1].weights_sha256 == production
        assert event.line == [v.number for v in event.versions] == [*range(1, len(event.line) + 1)]
        assert subjects.setdefault(event.subject.partition("@")[0], event) is event
    told = [racer.returncode == 0 for racer in racers]
    assert told == [subjects[f"skill-{skill}"].action == "promote" for skill in LADDER]
    assert model.snapshot(model.production).verify().manifest.run == f"skill-{GOOD}"
    # All eight set out to be the first version, so seven were judged again.
    assert sum(name.endswith("-first") for name in (model.folder / "verdicts").names()) == 8


def test_a_withdrawn_version_comes_back_only_when_it_is_named(store, shelf):
    for skill in (POOR, FAIR, GOOD):
        ask(store, shelf(skill))
    assert ask(store, shelf(GOOD)).repeated
    assert walker(store).aliases() == {"production": 3, "previous": 2, "latest": 3}
    roll_back(walker(store), None)
    assert walker(store).aliases() == {"production": 2, "previous": 1, "latest": 2}
    for ref, fate in [
        (shelf(GOOD), "withdrawn"),
        ("model:walker@3", "withdrawn"),
        (shelf(POOR), "replaced"),
    ]:
        decision = ask(store, ref).decision
        assert decision.verdict == "reject" and f"which was {fate}" in decision.reason

    assert ask(store, shelf(LADDER[6])).version.number == 4
    roll_back(walker(store), None)
    assert walker(store).line == [1, 2]
    roll_back(walker(store), "3")
    assert [version.number for version in roll_back(walker(store), "v1")] == [2, 3]
    with pytest.raises(InputError, match="nothing before version 1"):
        roll_back(walker(store), None)


def test_racing_rollbacks_go_back_one_step_and_never_undo_an_unseen_promotion(store, shelf):
    for skill in (POOR, LADDER[2], FAIR):
        ask(store, shelf(skill))
    first, second = walker(store), walker(store)
    assert roll_back(first, None) == roll_back(second, None)
    assert walker(store).line == [1, 2] and actions(store).count("rollback") == 1
    ask(store, shelf(GOOD))
    with pytest.raises(StoreError, match="has just moved"):
        roll_back(first, None)
    assert walker(store).line == [1, 2, 4]


def test_a_schedules_candidate_is_not_judged_again_when_production_has_moved(store, shelf):
    ask(store, shelf(POOR))
    ask(store, shelf(GOOD))
    first = ask(store, shelf(FAIR), unattended=True)
    roll_back(walker(store), None)
    assert ask(store, shelf(FAIR), unattended=True).comparison.ref == first.comparison.ref
    assert walker(store).line == [1] and ask(store, shelf(FAIR)).version.number == 3


def test_damage_is_reported_and_never_revives_a_withdrawn_version(store, shelf):
    ask(store, shelf(POOR))
    ask(store, shelf(GOOD))
    model = walker(store)
    weights = Path(model.snapshot(model.versions[0]).folder.uri, "weights.safetensors")
    flip_a_bit(weights)
    with pytest.raises(DamagedError, match="does not match its checksum"):
        roll_back(model, None)
    flip_a_bit(weights)
    roll_back(model, None)
    flip_a_bit(store / "_models/walker/history/00000002.json")
    with pytest.raises(DamagedError, match=r"00000002\.json is damaged"):
        rollyard.load_policy("model:walker@production", store=store)
    assert list(all_models(open_store(store))) == []


def test_a_candidate_that_would_be_served_in_another_way_is_refused(store, shelf):
    ask(store, shelf(GOOD))
    with pytest.raises(
        InputError, match=r"env\.action_repeat is 2, but the model walker .* with 1"
    ):
        ask(store, shelf(LADDER[5], "env.action_repeat=2"))


def test_a_run_from_an_alias_says_when_that_has_moved(store, shelf, run, caplog):
    ask(store, shelf(LADDER[0]))
    run("init_from=model:walker", "steps=200")
    run("init_from=model:walker", "steps=200")
    assert "meant then" not in caplog.text
    assert ask(store, shelf(GOOD)).decision.verdict == "promote"
    run("init_from=model:walker", "steps=200")
    assert "started from what model:walker meant then" in caplog.text


def test_both_play_in_the_models_environment_and_compare_draws_anew(store, shelf, caplog):
    ask(store, shelf(GOOD))
    inflated = shelf(LADDER[5], "env.kwargs.scale=100", "env.metrics=[success]")
    first, second = (
        compared(store, inflated, "model:walker", "limits.success.min=0") for _ in range(2)
    )
    assert "made with another env.kwargs" in caplog.text and first.env["kwargs"] == {}
    assert first.decision.verdict == ask(store, inflated).decision.verdict == "reject"
    assert first.candidate.score.seeds == first.incumbent.score.seeds
    assert first.candidate.score.seeds != second.candidate.score.seeds
    assert compared(store, "model:walker", inflated).env["kwargs"] == {}
    assert compared(store, shelf(GOOD), inflated).env["kwargs"] == {"scale": 100}
    assert len((open_store(store) / "_comparisons").names()) == 4


def test_an_environment_that_remembers_favours_neither_side(store, shelf):
    ours = shelf(GOOD, f"env.id={ENVS}:CurriculumWalk")
    played = compared(store, ours, ours, "episodes=20", "max_episodes=40")
    assert played.candidate.score.returns == played.incumbent.score.returns


def test_a_controller_class_starts_anew_in_each_episode(store, shelf):
    played = compared(store, shelf(POOR), f"{HERE}:TiresAfterTen", "episodes=10")
    assert played.decision.verdict == "reject" and played.incumbent.weights_sha256 is None


def test_a_controller_sees_and_gives_the_environments_own_values(monkeypatch):
    inner = spaces.Tuple([spaces.Discrete(3, start=5), spaces.Box(0, 1, (2, 2))])
    own = Spaces(spaces.Dict({"a.b": inner, "c": spaces.MultiBinary(2)}), spaces.Box(-1, 1e6, (2,)))
    observation, action, seen = own.observation.sample(), np.float32([0.001, 12345.678]), []
    monkeypatch.setattr(
        gate_policies, "leftwards", lambda given: seen.append(given) or list(action)
    )
    controller = CallablePolicy(f"{HERE}:leftwards", own)
    chosen, _ = controller.act(own.read([observation]), controller.initial_state(1), None, True)
    np.testing.assert_equal(seen, [observation])
    np.testing.assert_array_equal(own.actions.to_env(chosen), [action])


def test_a_meta_learner_is_judged_with_its_own_masters_on_every_task(store):
    for name, tasks in [("both", 2), ("one", 1)]:
        brief = ("steps=200", f"evaluate.adaptation={{tasks: {tasks}, masters: 1, iterations: 1}}")
        rollyard.run(*MLSH, *brief, store=store, name=name)
    ask(store, "both", "episodes=10")
    played = compared(store, "both", "model:walker", "max_episodes=10")
    assert played.candidate.score.returns == played.incumbent.score.returns
    with pytest.raises(InputError, match="none for 1"):
        ask(store, "one")


def test_bad_input_is_refused_by_its_cause_and_records_nothing(store, shelf, unbroken):
    ask(store, shelf(FAIR, "env.metrics=[absent]"))
    other = shelf(POOR, "env.id=CartPole-v1")
    manifest = find_snapshot(other, open_store(store)).manifest
    changed = manifest.but(spaces=Spaces(spaces.Discrete(2), spaces.Discrete(3)).describe())
    open_store(other).write("manifest.json", changed.encode())
    good, opened = shelf(GOOD), open_store(store)
    before = opened.files()
    for attempt, message in [
        (
            lambda: ask(store, other),
            "the model walker: its observation is Discrete(2), but was Box",
        ),
        (lambda: ask(store, good, "limits.lefts.max=1"), "not in env.metrics. Did you mean left?"),
        (lambda: ask(store, good, "limits.absent.max=1"), "no episode's info held it"),
        (lambda: ask(store, good, model="../up"), "cannot be a model's name"),
        (lambda: ask(store, unbroken.snapshot), "add --trust"),
        (lambda: ask(store, "a:b"), "promote a snapshot with gate.incumbent=a:b"),
        (lambda: ask(store, "model:walkr"), "Did you mean walker?"),
        (lambda: ask(store, "model:walker@0"), "Choose from: production, latest, 1."),
        (lambda: compared(store, good, "nowhere:pid"), "No module named 'nowhere'"),
        (lambda: compared(store, good, f"{HERE}:HERE"), "is not a class or a function"),
        (lambda: compared(store, good, f"{HERE}:off_the_scale"), "returned 3, which is not an"),
        (lambda: compared(store, good, f"{HERE}:shelve"), "shelve raised TypeError"),
        (lambda: compared(store, "a:b", "c:d"), "Add gate.env.id=ID"),
    ]:
        with pytest.raises(InputError, match=re.escape(message)):
            attempt()
    assert opened.files() == before
