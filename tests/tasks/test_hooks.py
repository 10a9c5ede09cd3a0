"""`train.hooks`: what they see and do, and that a resumed run repeats it exactly."""

import os
import signal
import sys

import pytest

import rollyard
from rollyard.core.errors import HookError, Interrupted
from rollyard.infra.stores import open_store
from rollyard.tasks.config.run_config import HookConfig
from rollyard.tasks.records.metrics import read_rows
from rollyard.tasks.training.hooks import Hooks
from tests.support.jobs import claimed
from tests.support.pipelines import ROOT, TOY, curve, stored_run
from tests.tasks.test_jobs import APART, assert_same, complete, plain  # noqa: F401

HOOKS = "tests.support.hooks"
GUSTS = (f"env.id={HOOKS}:WindyWalk", f"train.hooks={HOOKS}:Gusts")


def recorded(summary, name):
    rows = read_rows(open_store(summary.uri))
    return {row["step"]: row[name] for row in rows if name in row}


def interrupted_at(meter, run, steps, *config):
    for step in steps:
        meter.steps, meter.hooks = 0, {step: lambda: os.kill(os.getpid(), signal.SIGTERM)}
        with pytest.raises(Interrupted):
            run(*config)
    return run(*config)


@pytest.fixture(scope="module")
def gusty(tmp_path_factory):
    return rollyard.run(*TOY, *GUSTS, store=tmp_path_factory.mktemp("gusty"))


def test_a_hook_changes_the_training_environments_and_sees_every_evaluation(gusty, run):
    calm = run(GUSTS[0])
    assert gusty.exact and gusty.run != calm.run and gusty.weights_sha256 != calm.weights_sha256
    assert list(recorded(gusty, "hooks/wind").values())[:3] == pytest.approx([1e-3, 3e-3, 6e-3])
    assert recorded(gusty, "hooks/score") == recorded(gusty, "evaluation/return")
    assert list(recorded(gusty, "hooks/score")) == [400, 800, 1200, 1300]


def test_a_hook_never_changes_the_environments_that_score(run):
    """A gust of 1 ends an episode within five steps."""
    summary = run(GUSTS[0], f"train.hooks={HOOKS}:Caller")
    assert max(list(recorded(summary, "episode/length").values())[2:]) <= 5
    assert min(summary.metrics["length"], *recorded(summary, "evaluation/length").values()) > 5


@pytest.mark.parametrize(
    "more",
    [
        (),
        (f"env.id={HOOKS}:SavingWindyWalk",),
        pytest.param(("env.single_instance=true", "env.count=1"), marks=pytest.mark.slow),
    ],
    ids=["replayed", "restored", "single"],
)
def test_an_interrupted_run_ends_as_an_unbroken_one(run, meter, tmp_path, more):
    whole = run(*GUSTS, *more, store=tmp_path / "whole")
    resumed = interrupted_at(meter, run, [300, 330, 250], *GUSTS, *more)
    assert_same(resumed, whole)
    assert recorded(resumed, "hooks/score") == recorded(whole, "hooks/score")


def test_evaluating_on_another_pool_changes_nothing(store, gusty):
    assert_same(complete(claimed(store, *GUSTS, *APART)), gusty)


@pytest.mark.parametrize(
    "placement",
    [
        "env.parallel=none",
        f"env.id={HOOKS}:windy_batch",
        pytest.param("env.parallel=process", marks=pytest.mark.slow),
        pytest.param("train.resources.ranks=2", marks=pytest.mark.slow),
    ],
)
def test_an_extended_run_is_not_shown_the_evaluation_at_its_old_end(run, tmp_path, placement):
    run(*GUSTS, placement, "steps=520")
    extended, whole = run(*GUSTS, placement), run(*GUSTS, placement, store=tmp_path / "whole")
    assert extended.exact and extended.weights_sha256 == whole.weights_sha256


@pytest.mark.integration
def test_actors_make_the_calls_and_repeat_them_in_a_resume(run, tmp_path):
    actors = "train.actors={count: 2, max_lag: 0}"
    run(*GUSTS, actors, "steps=520")
    extended, whole = run(*GUSTS, actors), run(*GUSTS, actors, store=tmp_path / "whole")
    assert extended.exact and extended.weights_sha256 == whole.weights_sha256
    blown = run(GUSTS[0], f"train.hooks={HOOKS}:Caller", actors, "steps=520")
    assert max(list(recorded(blown, "episode/length").values())[2:]) <= 5


def test_a_hook_that_raises_shows_its_line_and_loses_nothing(run, store, gusty, monkeypatch):
    step = list(recorded(gusty, "hooks/wind"))[6]
    monkeypatch.setenv("HOOK_FAILS_AT", str(step))
    with pytest.raises(HookError, match=r'(?s)Gusts raised.*run.metrics\["no such.*KeyError'):
        run(*GUSTS, name="mine")
    assert stored_run(store, "mine").newest_checkpoint().step == step
    monkeypatch.delenv("HOOK_FAILS_AT")
    assert_same(run(*GUSTS, name="mine"), gusty)


def test_a_hook_that_raises_after_a_call_leaves_the_run_exact(run, gusty, monkeypatch):
    monkeypatch.setenv("HOOK_FAILS_AFTER_CALL_AT", str(list(recorded(gusty, "hooks/wind"))[6]))
    with pytest.raises(HookError):
        run(*GUSTS)
    monkeypatch.delenv("HOOK_FAILS_AFTER_CALL_AT")
    assert_same(run(*GUSTS), gusty)


@pytest.mark.parametrize(
    ("what", "lost"),
    [("set", "passed"), ("number", "time_limit"), ("iterator", "levels"), ("generator", "levels")],
)
def test_any_attribute_that_a_resume_loses_is_named(what, lost):
    configs = [HookConfig(id=f"{HOOKS}:Remembering", kwargs={"what": what})]
    first, resumed = Hooks(configs, None), Hooks(configs, None)
    first.call("after_update", {"step": 1})
    resumed.load(first.state())
    assert resumed.inexact == [f"no get_state saved Remembering.{lost} of a hook"]


@pytest.mark.parametrize(
    ("when", "ending"),
    [("update: 3", ("hook: enough", 292)), ("evaluation: 800", ("hook: good", 800))],
)
def test_a_hook_stops_training_where_it_says_and_for_good(run, when, ending):
    hook = f"train.hooks={{id: '{HOOKS}:Stop', kwargs: {{{when}}}}}"
    for summary in (run(hook), run(hook, "steps=2000")):
        assert (summary.status, summary.stopped_by, summary.steps) == ("completed", *ending)
        assert summary.exact and summary.mean_return is not None


def test_a_stop_at_the_step_of_the_last_checkpoint_keeps_that_checkpoints_curve(run, monkeypatch):
    hooks = f"train.hooks=['{HOOKS}:Gusts', {{id: '{HOOKS}:Stop', kwargs: {{update: 3}}}}]"
    monkeypatch.setenv("HOOK_FAILS_AT", "292")
    with pytest.raises(HookError):
        run(GUSTS[0], hooks)
    monkeypatch.delenv("HOOK_FAILS_AT")
    summary = run(GUSTS[0], hooks)
    assert (summary.stopped_by, summary.steps) == ("hook: enough", 292)
    assert [row["step"] for row in curve(summary.uri)] == [164, 228, 292]


@pytest.mark.parametrize(
    ("hook", "then", "reason"),
    [
        (f"{HOOKS}:Forgetful", "steps=600", "no get_state saved Forgetful.updates of a hook"),
        (f"{{id: '{HOOKS}:Dice', kwargs: {{library: numpy}}}}", "", "draws random numbers"),
        (f"{{id: '{HOOKS}:Dice', kwargs: {{library: python}}}}", "", "draws random numbers"),
        (f"{HOOKS}:Stop", "evaluate.every=200", "whose settings have changed"),
    ],
    ids=["forgetful", "numpy", "python", "rounds"],
)
def test_what_would_not_repeat_is_reported(run, hook, then, reason):
    summary = run(f"train.hooks={hook}", "steps=400")
    if then:
        assert summary.exact
        summary = run(f"train.hooks={hook}", "steps=600", then)
    assert not summary.exact and reason in summary.inexact_reasons[-1]


@pytest.mark.parametrize(
    ("hook", "message"),
    [
        (f"{HOOKS}:Windy", "must be a class with after_update"),
        (
            f"{HOOKS}:Misspelt",
            "after_evaluate would never be called. Did you mean after_evaluation",
        ),
        (f"{HOOKS}:Dice", "does not take these kwargs: missing a required argument: 'library'"),
        ("nowhere:Hook", "train.hooks: cannot import nowhere"),
    ],
)
def test_a_class_that_is_no_hook_is_refused_before_a_run_is_made(run, store, hook, message):
    with pytest.raises(rollyard.InputError, match=message):
        run(f"train.hooks={hook}")
    assert not list(store.glob("*/run.json"))


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ("env.count=4", "Walk has no method gust"),
        ("env={id: CartPole-v1, batched: true}", "CartPole-v1 has no method gust"),
    ],
)
def test_a_call_that_cannot_be_made_names_the_hooks_line(run, env, message):
    with pytest.raises(HookError, match=rf'(?s)run.call_envs\("gust", 1\).*{message}'):
        run(env, f"train.hooks={HOOKS}:Caller")


def test_an_edit_to_a_hook_is_a_change(run, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    source = "class Hook:\n    def after_update(self, run):\n        run.record('x', {})\n"
    for value in (1, 22):  # each as a new process finds it
        monkeypatch.delitem(sys.modules, "edited_hook", raising=False)
        monkeypatch.setattr("rollyard.tasks.dependencies.provenance._first_seen", {})
        (tmp_path / "edited_hook.py").write_text(source.format(value))
        if value == 1:
            run("train.hooks=edited_hook:Hook", "steps=200")
    with pytest.raises(rollyard.InputError, match=r"The hook of .* has changed.*edited_hook.py"):
        run("train.hooks=edited_hook:Hook", "steps=200")


@pytest.mark.parametrize(
    ("hooks", "score"), [((), 1), pytest.param(("train.hooks=[]",), 0, marks=pytest.mark.slow)]
)
def test_the_example_is_learned_through_its_curriculum_alone(store, monkeypatch, hooks, score):
    monkeypatch.chdir(ROOT / "examples")
    monkeypatch.syspath_prepend(ROOT / "examples")
    brief = ("evaluate.episodes=1", "rollout={episodes: 1, videos: 0}")
    assert rollyard.run("curriculum.yaml", *hooks, *brief, store=store).mean_return == score
