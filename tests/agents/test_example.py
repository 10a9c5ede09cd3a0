"""The agents in `examples/`, beyond the contract; and the contract, as an author would run it."""

import ast
import os
import subprocess
import sys

import pytest

import rollyard
from rollyard import extending
from rollyard.infra.stores import open_store
from rollyard.tasks.evaluation.standalone import open_evaluator
from rollyard.tasks.exports.onnx import export_onnx
from tests.support.example_agent import KERAS_SOURCE, SOURCE
from tests.support.pipelines import ENVS, ROOT, command

CODE = SOURCE / "linear_agent.py"


@pytest.mark.parametrize(("code", "most"), [(CODE, 150), (KERAS_SOURCE / "q_agent.py", 200)])
def test_an_example_is_short_and_imports_only_what_is_public(code, most):
    assert len(code.read_text().splitlines()) < most
    nodes = list(ast.walk(ast.parse(code.read_text())))
    imported = {alias.name for n in nodes if isinstance(n, ast.Import) for alias in n.names}
    for node in (node for node in nodes if isinstance(node, ast.ImportFrom)):
        imported |= {f"{node.module}.{alias.name}" for alias in node.names}
    public = {f"rollyard.extending.{name}" for name in extending.__all__}
    assert {name for name in imported if name.startswith("rollyard")} <= public


def test_the_keras_example_learns_within_a_mask_and_exports(example, run, store):
    spaces = "env.kwargs={action: multi, mask: [1, 1, 0, 1, 1, 0]}"  # pays the sum of the action
    env = [f"env.id={ENVS}:Spaced", spaces, "env.action_mask=legal.now"]
    summary = run(*env, "agent={kind: q, n_steps: 16, gradient_steps: 32, gamma: 0.5}")
    assert summary.mean_return == 6 * (0 + 5) > summary.baseline_return
    with open_evaluator(summary.run, open_store(store), (), None, False) as evaluator:
        assert export_onnx(evaluator).steps > 0  # on which it has acted as the snapshot does


def test_it_learns_to_balance_a_pole(example, store):
    config = ["env.id=CartPole-v1", "agent.kind=linear", "steps=50_000"]
    brief = ["stop.target_return=475", "evaluate.episodes=3", "rollout={episodes: 5, videos: 0}"]
    summary = rollyard.run(*config, *brief, store=store)
    assert summary.mean_return > 400 > 10 * summary.baseline_return


def test_it_learns_continuous_actions(example, run):
    box = (f"env.id={ENVS}:Spaced", "env.kwargs.action=scalar")  # pays the action, at most 2
    assert run(*box, "agent={kind: linear, n_steps: 16}").mean_return > 0.9 * 6 * 2


def test_where_it_is_not_installed_its_runs_are_refused_by_name(example, run, store):
    summary = run("agent={kind: linear, n_steps: 16}", "steps=400")
    warm = ["check", "cartpole", f"init_from={summary.snapshot}", f"env.id={ENVS}:Walk"]
    for arguments in (["evaluate", summary.run], warm):
        _, errors = command(*arguments, "--store", store, status=2)
        assert "unknown agent linear" in errors and "install that here" in errors


def contract(path, *arguments):
    variables = {
        "TEST_AGENT": "agent={kind: linear, n_steps: 16}",
        "PYTHONPATH": os.pathsep.join(map(str, [*path, ROOT])),
    }
    return subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "tests/agents/test_contract.py", *arguments],
        cwd=ROOT,
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=400,
    ).stdout


@pytest.mark.slow
def test_its_author_can_hold_it_to_the_contract(installed_example):
    output = contract([installed_example])
    assert "13 passed" in output and output.count("linear cannot see images") == 2, output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("right", "wrong", "test"),
    [
        ('self.velocity = state["velocity"]', "pass", "two_parts"),
        ('weights["actor"], weights["critic"]', 'weights["actor"], self.critic', "warm_start"),
        ("rng.gumbel(head)", "np.random.gumbel(head)", "acts and vector"),
        ("allowed_options(self.spaces, observation), head", "True, head", "acts and multi"),
    ],
    ids=["state", "weights", "generator", "mask"],
)
def test_the_contract_catches_a_fault(installed_example, tmp_path, right, wrong, test):
    assert right in CODE.read_text()
    (tmp_path / CODE.name).write_text(CODE.read_text().replace(right, wrong))
    assert "1 failed" in contract([tmp_path, installed_example], "-k", test)
