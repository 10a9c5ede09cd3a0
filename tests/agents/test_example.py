"""The agent in `examples/`, beyond the contract; and the contract, as its author would run it."""

import ast
import os
import subprocess
import sys

import pytest

import rollyard
from rollyard import extending
from tests.support.example_agent import SOURCE
from tests.support.pipelines import ENVS, ROOT, command

CODE = SOURCE / "linear_agent.py"


def test_it_is_short_and_imports_only_what_is_public():
    assert len(CODE.read_text().splitlines()) < 150
    nodes = list(ast.walk(ast.parse(CODE.read_text())))
    imported = {alias.name for n in nodes if isinstance(n, ast.Import) for alias in n.names}
    for node in (node for node in nodes if isinstance(node, ast.ImportFrom)):
        imported |= {f"{node.module}.{alias.name}" for alias in node.names}
    assert extending.__all__ == ["AgentConfig", "Features", "allowed_options", "head_shape"]
    assert {name for name in imported if name.startswith("rollyard")} == {
        "rollyard.InputError",
        *(f"rollyard.extending.{name}" for name in extending.__all__),
    }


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
