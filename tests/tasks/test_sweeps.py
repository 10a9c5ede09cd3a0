"""From a sweep as people write it to a plan for each member."""

import json
import math
import re

import numpy as np
import pytest

from rollyard.core.errors import InputError
from rollyard.infra.stores import open_store
from rollyard.tasks.config.loading import combine, validate
from rollyard.tasks.config.run_config import RunConfig
from rollyard.tasks.groups import lifecycle
from rollyard.tasks.groups.group_plan import plan_group
from rollyard.tasks.groups.group_summary import summarize_group
from rollyard.tasks.groups.request import label, requested
from tests.support.pipelines import ENVS, TOY, config_of


def ask(*sources, seeds=None):
    return requested(["cartpole", *sources], None, None, seeds)


def recipes(*sources):
    return [recipe.overrides for recipe in ask(*sources).recipes]


def plan(store, *sources, name=None, seeds=None):
    opened = open_store(store)
    request = requested([*TOY, *sources], name, opened, seeds)
    return plan_group(request, opened, name, False, False, False)


@pytest.mark.parametrize(
    "seeds",
    ["0,1,2", "0, 1, 2,", "0 1 2", "0-2", "0 - 2", "0..2", "[0,1,2]", ["0", "1-2"], range(3)],
)
def test_seeds_are_read_as_people_type_them(seeds):
    assert ask(seeds=seeds).sweep.seeds == (0, 1, 2)


@pytest.mark.parametrize(
    "text",
    [
        "sweep: {grid: {agent.gamma: [0.5, 9e-1]}}",
        "sweep: {grid: {agent: {gamma: [0.5, 0.9]}}, sets: , seeds: }",
        "sweep.grid.agent.gamma: ['0.5', '0.9']",
        "sweep: {agent.gamma: [0.5, 0.9]}",
        "sweep: {sets: [{agent.gamma: 0.5}, {agent: {gamma: 0.9}}]}",
        "\ufeffsweep:\r\n- agent.gamma: 0.5\r\n- agent.gamma: 0.9\r\n",
    ],
)
def test_every_spelling_gives_the_same_recipes_and_takes_overrides(tmp_path, text):
    (file := tmp_path / "sweep.yaml").write_bytes(text.encode())
    assert recipes(file, "sweep.concurrency=1") == [{"agent.gamma": 0.5}, {"agent.gamma": 0.9}]
    assert ask(file, "sweep=off", "agent.gamma=0.7").agent.gamma == 0.7


def test_sets_cross_the_grid_and_an_override_replaces_or_removes_an_axis():
    sweep = {
        "sweep": {
            "sets": [None, {"env.count": 2}],
            "grid": {"agent.net_arch": [[4], [4, 4]], "agent.gamma": [0.1, 0.2], "steps": [1, 2]},
        }
    }
    request = ask(sweep, "sweep.grid.agent.gamma=0.3", "sweep.grid.steps=")
    assert [(r.config.env.count, r.config.agent.net_arch) for r in request.recipes] == [
        (count, arch) for count in (8, 2) for arch in ((4,), (4, 4))
    ]
    assert {recipe.config.agent.gamma for recipe in request.recipes} == {0.3}


def test_seeds_in_a_grid_are_the_seeds_and_the_flag_replaces_them():
    assert ask("sweep.grid.seed=[3, 4]").sweep.seeds == (3, 4)
    assert ask("sweep.grid.seed=[3, 4]", seeds="7").sweep.seeds == (7,)


def test_a_cap_alone_makes_no_group_and_other_readers_refuse_a_sweep():
    assert isinstance(ask("sweep.concurrency=2"), RunConfig)
    with pytest.raises(InputError, match="takes a single run"):
        validate(combine(["cartpole", "sweep.seeds=0-1"]))


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        (["sweep.seeds=0,x"], "sweep.seeds: 'x' is not a seed"),
        (["sweep.seeds=-1"], "'-1' is not a seed"),
        (["sweep.seeds=4-2"], "or a rising range"),
        (["sweep.seeds=[1.5]"], "'1.5' is not a seed"),
        (["sweep.seeds=[]"], "names no seed"),
        (["sweep.seeds=0-2,1"], "1 is given twice"),
        ([f"sweep.seeds={2**64}"], "must be less than"),
        (["sweep.seeds=0-99999999999999"], "at most 500 members"),
        (["sweep.seeds=0-250", "sweep.grid.steps=[2000, 3000]"], "over the limit of 500"),
        ([{"sweep": {f"env.kwargs.k{n}": [0, 1] for n in range(99)}}], "over the limit of 500"),
        (["sweep.seeds=1", "sweep.concurrency=0"], "sweep.concurrency: must be greater"),
        (["sweep.seedz=1"], "sweep.seedz: unknown key. Did you mean seeds?"),
        (["sweep=3"], "sweep: must be a section"),
        (["sweep.grid=[1]"], "sweep.grid: must be a section"),
        (["sweep=[1]"], "sweep.sets.0: must be a section"),
        (["sweep.grid.agent.gamma=[]"], "agent.gamma has no values"),
        (["sweep.agent.gama=[1]"], "with agent.gama=1: agent.gama: unknown key"),
        (["sweep.agent.gamma=[0.9, 7]"], "with agent.gamma=7: agent.gamma: must be"),
        (["sweep.steps=[1e5, 100_000]"], "steps=100000 and steps=100000 are the same config"),
        (["sweep=[{seed: 1}]"], "Use sweep.seeds"),
        (["sweep={seed: [1], seeds: [2]}"], "has seeds twice"),
        (["sweep={sets: [{steps: 2000}], grid: {steps: [3000]}}"], "steps is given twice"),
        (["sweep={sets: [{env: {count: 2}}], env.count: [4]}"], "env.count is given twice"),
        (["sweep.agent.gamma=[0.8, 0.9]", "agent.gamma=0.5"], "agent.gamma would have no effect"),
        (["sweep.seeds=0-1", "seed=5"], "seed would have no effect"),
    ],
)
def test_a_bad_sweep_is_refused_by_name(sources, message):
    with pytest.raises(InputError, match=re.escape(message)):
        ask(*sources)


def test_a_group_s_name_holds_for_any_seeds_steps_and_order(store):
    def name(*sources, seeds="0"):
        return plan(store, *sources, seeds=seeds).group.name

    assert name() == name("steps=5000", seeds="3-4") != name("agent.n_steps=8")
    swept = name("sweep.agent.n_steps=[4, 8]")
    assert swept == name("sweep.agent.n_steps=[8, 4]") != name("sweep.agent.n_steps=[4, 9]")


def test_recipes_that_learn_alike_still_get_runs_of_their_own(store):
    planned = plan(store, {"sweep": {"evaluate.deterministic": [True, False]}}, seeds="0-1")
    folders = {member.folder for member, _ in planned.members}
    assert len(folders) == 4 and all(name.startswith(planned.group.name) for name in folders)


def test_python_s_own_values_are_taken_and_stored_as_json(store):
    grid = {
        "agent.n_steps": np.arange(4, 6),
        "env.metrics": [("left",)],
        "stop.episodes": range(1, 2),
    }
    planned = plan(store, {"sweep": grid}, seeds=np.arange(2))
    stored = {"agent.n_steps": [4, 5], "env.metrics": [["left"]], "stop.episodes": [1]}
    assert json.loads(json.dumps(planned.config))["sweep"] == {"grid": stored, "seeds": [0, 1]}


def test_the_last_member_s_environment_is_tried_before_anything_is_written(store):
    sets = [{}, {"env.id": f"{ENVS}:not_an_environment"}]
    with pytest.raises(InputError, match=r"with env\.id=.*not_an_environment: .*gave str"):
        plan(store, {"sweep": sets}, seeds="0-1")
    assert list(store.iterdir()) == []


def test_an_infinite_value_stays_infinite_in_a_groups_json(store):
    shop = f"env.id={ENVS}:Shop", "env.kwargs.prices={zebra: 2, ant: 1}"
    planned = plan(store, *shop, "sweep.grid.env.kwargs.prices.most=[60, .inf]")
    lifecycle.claim(planned, "owner")
    recipes = summarize_group(planned.group).model_dump(mode="json")["recipes"]
    assert [recipe["overrides"]["env.kwargs.prices.most"] for recipe in recipes] == [60, math.inf]


@pytest.mark.parametrize("value", [math.inf, [-math.inf, 1], None, {"é": 1e-7}])
def test_a_label_can_be_typed_as_an_override(value):
    typed = label({"env.kwargs.most": value})
    assert config_of(*TOY, typed).env.kwargs == {"most": value}
