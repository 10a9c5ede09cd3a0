"""The user's metrics, when only some episodes report them or their values are infinite."""

import json
import math
import shutil
from pathlib import Path

import pytest

import rollyard
from rollyard.core import strict_json
from rollyard.core.errors import InputError
from rollyard.flows import deployed
from rollyard.infra.stores import open_store
from rollyard.tasks.records.commits import digest
from rollyard.tasks.records.metrics import read_rows
from rollyard.tasks.runs.verification import verify
from tests.support.environments import Walk
from tests.support.pipelines import TOY, command, config_of, start, stored_run
from tests.support.scored_runs import score_of, written

SPARSE = [
    *TOY,
    f"env.id={__name__}:SparseWalk",
    "env.metrics=[success, cost, never]",
    "evaluate={episodes: 10, metric: success}",
    "rollout={episodes: 20, csv: true}",
]
CHEAP = ["env.metrics=[cost]", "evaluate={metric: cost, goal: min}"]


class SparseWalk(Walk):
    """Reports a success but never a failure, and a cost that is at times infinite."""

    def __init__(self):
        super().__init__(length=5)

    def step(self, action):
        seen, reward, terminated, truncated, _ = super().step(action)
        luck = self.np_random.random()
        info = {"cost": math.inf if luck > 0.7 else 1} | ({"success": True} if luck < 0.3 else {})
        return seen, reward, terminated, truncated, info if terminated or truncated else {}


def strictly(text):
    return json.loads(text, parse_constant=lambda word: pytest.fail(f"{word} is not JSON"))


@pytest.fixture(scope="module")
def sparse(tmp_path_factory):
    return rollyard.run(*SPARSE, store=tmp_path_factory.mktemp("sparse"))


def test_a_result_counts_the_episodes_behind_each_mean(sparse):
    rows = next(Path(sparse.rollout).rglob("episodes.csv")).read_text().splitlines()[1:]
    successes = sum(row.split(",")[5] == "1.0" for row in rows)
    assert 0 < successes < 20 and any(",inf," in row for row in rows)
    everywhere = dict.fromkeys(["return", "length", "cost"], 20)
    assert sparse.reported == everywhere | {"success": successes, "never": 0}
    assert (sparse.metrics["success"], sparse.metrics["cost"]) == (1, math.inf)
    assert f"in {successes} of 20 episodes" in Path(sparse.uri, "report.html").read_text()
    assert type(sparse).model_validate(strictly(sparse.model_dump_json())) == sparse


@pytest.mark.parametrize("group", ["episode", "evaluation"])
def test_the_curves_count_them_too(sparse, group):
    rows = [row for row in read_rows(open_store(sparse.uri)) if f"{group}/return" in row]
    successes, episodes = (
        sum(row[f"{group}_reported/{name}"] for row in rows) for name in ("success", "return")
    )
    assert 0.1 < successes / episodes < 0.5
    assert math.inf in [row.get(f"{group}/cost") for row in rows]


@pytest.mark.parametrize("verb", ["show", "evaluate"])
def test_commands_show_the_count_and_print_valid_json(sparse, verb):
    arguments = (verb, sparse.run, "--store", Path(sparse.uri).parent)
    text, _ = command(*arguments)
    assert f"1 (in {sparse.reported['success']} of 20 episodes)" in text
    assert "not reported (in 0 of 20 episodes)" in text
    result = strictly(start(*arguments, "--json").communicate()[0])
    assert result["reported"] == sparse.reported
    if verb == "show":
        assert (result["metrics"]["cost"], result["chosen_by"]) == (math.inf, "return")
        assert result["evaluations"][0]["reported"]["success"] < 10
        assert "return chooses the best snapshot" in text
    else:
        assert math.inf in result["metrics"]["cost"]


def test_all_that_is_stored_is_valid_json_and_whole(sparse):
    folder = Path(sparse.uri)
    texts = [path.read_text() for path in folder.rglob("*.json")]
    texts += [line for path in folder.rglob("*.jsonl") for line in path.read_text().splitlines()]
    assert sum("1e999" in text for text in texts if strictly(text)) > 5
    assert verify(stored_run(folder.parent, sparse.run)).problems == []


def test_missing_can_be_given_afterwards_and_then_counts_for_every_episode(sparse, store):
    shutil.copytree(sparse.uri, store / sparse.run)
    metrics = "env.metrics={success: {missing: 0}, never: {missing: .inf}}"
    again = rollyard.run(*SPARSE, metrics, store=store)
    assert again.metrics["success"] == sparse.reported["success"] / 20
    assert (again.reported["success"], again.metrics["never"]) == (20, math.inf)
    run = stored_run(store, again.run)
    assert run.why_chosen_by_return() is None
    assert all(score.mean("success") < 1 for score in run.scores().values())


def best_step(store, curve, *overrides, then=()):
    run = written(store, "run", *CHEAP, *overrides, curve=curve, status="interrupted")
    config = config_of(run.state.config, *then).plain()
    run.update(lambda state: state.but(config=config))
    return int(run.ranking()[0][:12])


CRASHES, SELDOM, NEVER = [(1, 2), (1, 2)], [(5, 1), (5, None)], [(9, None), (9, None)]


@pytest.mark.parametrize(
    ("curve", "step"), [([SELDOM, NEVER, CRASHES], 200), ([NEVER, CRASHES], 100)]
)
def test_a_metric_that_some_episodes_lack_chooses_no_snapshot(store, curve, step):
    assert best_step(store, curve) == step


def test_nor_does_it_once_the_snapshot_that_lacked_it_is_gone(store):
    run = written(store, "run", *CHEAP, curve=[SELDOM, [(3, 4)], CRASHES], status="interrupted")
    shutil.rmtree(min(store.glob("run/snapshots/*")))
    assert int(run.ranking()[0][:12]) == 200
    assert "reported cost in 4 of 5 episodes" in run.why_chosen_by_return()


@pytest.mark.parametrize(("missing", "step"), [(0, 200), (2.5, 100), (50, 300)])
def test_it_chooses_when_missing_says_what_its_absence_means(store, missing, step):
    then = [f"env.metrics={{cost: {{missing: {missing}}}}}"]
    assert best_step(store, [SELDOM, NEVER, CRASHES], then=then) == step


def test_values_of_another_reduction_choose_nothing(store):
    assert best_step(store, [[(1, 1)], [(9, 9)]], then=["env.metrics={cost: sum}"]) == 200


def test_an_infinite_cost_is_the_worst(store):
    assert best_step(store, [[(1, 50), (1, 50)], [(9, 1), (9, math.inf)]]) == 100


def test_a_run_that_an_older_release_completed_keeps_its_best_snapshot(store):
    written(store, "run", *CHEAP, curve=[SELDOM, NEVER])
    entry = max(store.glob("run/log/*.json"))
    content = json.loads(entry.read_text()) | {"format": 4}
    del content["sha256"]
    entry.write_text(json.dumps(content | {"sha256": digest(content)}))
    assert int(stored_run(store, "run").ranking()[0][:12]) == 100


def test_means_at_the_ends_of_the_numbers():
    score = score_of([(1e308, math.inf), (1.5e308, -math.inf)])
    assert score.means() == {"return": 1.25e308, "length": 5}
    assert score.mean_texts()["cost"] == "undefined"
    assert score.ranking("cost", "min") == [1, 0]


def test_missing_has_to_be_a_number():
    with pytest.raises(InputError, match=r"env\.metrics\.cost\.missing.*must be a number"):
        config_of(*TOY, "env.metrics={cost: {missing: nan}}")


def test_a_deployment_s_result_is_valid_json_too():
    serializer, result = deployed.evaluate.result_serializer, {"cost": [1, math.inf]}
    assert (
        strictly(serializer.dumps(result)) == serializer.loads(serializer.dumps(result)) == result
    )


def test_text_that_looks_like_infinity_stays_text():
    given = {'NaN \\" Infinity\\': [math.inf, -math.inf, "-Infinity"]}
    assert strictly(strict_json.dumps(given | {"x": math.nan})) == given | {"x": None}
