"""Heavy libraries load only where they are needed."""

import ast
import os
import re
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions

import pytest

import rollyard
from tests.support.pipelines import ROOT

KERAS, PREFECT = {"keras", "tensorflow"}, {"prefect"}
READ_A_CONFIG = "from rollyard.api.training import requested; requested(['cartpole'], None, None)"


def run_python(code, variables=None):
    return subprocess.check_output(
        [sys.executable, "-P", "-c", code], text=True, env=variables
    ).split()


@pytest.mark.parametrize(
    ("code", "unwanted"),
    [
        ("import rollyard.cli.app", KERAS | PREFECT | {"numpy", "pydantic"}),
        (READ_A_CONFIG, KERAS | PREFECT | {"gymnasium", "boto3", "numpy"}),
        ("import rollyard.flows.foreground, rollyard.flows.pipeline", KERAS),
        ("import rollyard.cli.group_output", {"rollyard.tasks.planning"}),
        ("import rollyard.envs.portable.server", KERAS | PREFECT),
        (
            "import rollyard.tasks.evaluation.standalone, rollyard.agents.ppo.policy",
            KERAS | PREFECT,
        ),
        ("import rollyard.tasks.steps.train, rollyard.agents.mlsh.policy", KERAS | PREFECT),
        (
            "from rollyard.agents.rllib.startup import import_rllib; import_rllib()",
            KERAS | PREFECT | {"dm_control"},
        ),
        ("import rollyard.tasks.distributed.actors.local_actors", KERAS | PREFECT),
        (
            "import rollyard.tasks.steps.train, rollyard.tasks.distributed.actors.pool_job",
            {"redis"},
        ),
        ("import rollyard.tasks.steps.evaluate, rollyard.tasks.steps.rollout", {"ray"}),
        ("import rollyard.tasks.distributed.mpi.launcher", KERAS | PREFECT | {"mpi4py"}),
    ],
)
def test_light_paths_stay_light(code, unwanted):
    assert not unwanted & set(run_python(f"{code}; import sys; print(*sys.modules)"))


def test_telemetry_is_off_unless_the_user_has_chosen():
    code = "import rollyard, os; print(os.environ['DO_NOT_TRACK'])"
    plain = {name: value for name, value in os.environ.items() if name != "DO_NOT_TRACK"}
    assert run_python(code, plain) == ["1"]
    assert run_python(code, plain | {"DO_NOT_TRACK": "0"}) == ["0"]


def test_every_public_name_loads():
    assert [getattr(rollyard, name).__name__ for name in rollyard.__all__] == rollyard.__all__


def test_every_package_that_the_source_imports_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [lines for name, lines in project["optional-dependencies"].items() if name != "dev"]
    lines = [line for group in (project["dependencies"], *extras) for line in group]
    declared = {re.match(r"[\w-]+", line)[0] for line in lines}
    declared |= {"botocore", "mujoco", "pydantic-core"}  # which boto3, an extra and pydantic pin

    imported = set()
    for folder in ("rollyard", "agents", "envs", "flows", "infra", "tasks"):
        for path in (ROOT / folder).rglob("*.py"):
            for node in ast.walk(ast.parse(path.read_bytes())):
                if isinstance(node, ast.Import):
                    imported |= {alias.name.partition(".")[0] for alias in node.names}
                elif isinstance(node, ast.ImportFrom) and not node.level:
                    imported.add(node.module.partition(".")[0])
    providers = packages_distributions()
    undeclared = {
        name
        for name in imported - sys.stdlib_module_names - {"rollyard"}
        if not declared & {one.lower().replace("_", "-") for one in providers.get(name, [name])}
    }
    assert undeclared == set()
