"""A password in a config refuses a new run. An older run's is masked wherever it would be seen."""

import contextlib
import json
import os
import subprocess
import sys

import pytest
import yaml

import rollyard
from rollyard import InputError
from rollyard.api.training import plan_run
from rollyard.core import secret_detection
from rollyard.envs.portable import env_variables
from rollyard.flows.server_setup.desired_state import desired_state
from rollyard.infra.stores import open_store
from rollyard.tasks.config.loading import combine, validate_as
from rollyard.tasks.config.passwords import refuse_passwords
from rollyard.tasks.config.site import SiteConfig
from rollyard.tasks.groups import lifecycle
from rollyard.tasks.groups.group_plan import plan_group
from rollyard.tasks.groups.group_summary import summarize_group
from rollyard.tasks.groups.request import requested
from rollyard.tasks.planning.claim import claim
from rollyard.tasks.runs.run import open_run_handle
from rollyard.tasks.runs.run_summary import summarize
from tests.support.jobs import work
from tests.support.pipelines import PPO, ROOT, TOY, config_of, stored_run

SECRET, OTHER = "m4de-up-9fQ2", "als0-made-up"
SIGNED = "tests.support.readers:Signed"


@pytest.mark.parametrize(
    ("given", "line"),
    [
        ({"password": SECRET}, 'password: "${env:PASSWORD}"'),
        ({"password": 123456}, 'password: "${env:PASSWORD}"'),
        ({"password": "!%&/()"}, 'password: "${env:PASSWORD}"'),
        ({"apiKey": "letmein"}, 'apiKey: "${env:API_KEY}"'),
        ({"token": "correct-horse-battery"}, 'token: "${env:TOKEN}"'),
        ({"password": f"[{SECRET}]"}, 'password: "${env:PASSWORD}"'),
        ({"token": SECRET}, 'token: "${env:TOKEN}"'),
        ({"db": [{"client_secret": SECRET}]}, 'db[0].client_secret: "${env:CLIENT_SECRET}"'),
        ({"url": f"pg://ann:{SECRET}@db/shop"}, 'url: "pg://ann:${env:URL_PASSWORD}@db/shop"'),
        ({"url": f"redis://:p@{SECRET}@db"}, 'url: "redis://:${env:URL_PASSWORD}@db"'),
        ({"url": f"amqp://ann:a/{SECRET}@db"}, 'url: "amqp://ann:${env:URL_PASSWORD}@db"'),
        ({"url": f"pg://${{env:U}}:{SECRET}@db"}, 'url: "pg://${env:U}:${env:URL_PASSWORD}@db"'),
        ({"url": f"http://sim/?api_key={SECRET}&a=1"}, "/?api_key=${env:URL_API_KEY}&a=1"),
        ({"dsn": f"Server=db;Uid=ann;Pwd={SECRET};"}, "Uid=ann;Pwd=${env:DSN_PWD};"),
        ({"dsn": f"host=db password={SECRET} user=ann"}, "password=${env:DSN_PASSWORD} user"),
        ({"headers": {"Authorization": f"Bearer {SECRET}"}}, 'ation: "${env:AUTHORIZATION}"'),
        ({"argv": ["--fast", "--password", SECRET]}, 'argv[2]: "${env:ARGV_PASSWORD}"'),
        ({"extra": json.dumps({"password": SECRET})}, "${env:EXTRA_PASSWORD}"),
        ({"hub": "hf_" + "aB3" * 11}, 'hub: "${env:HUB_TOKEN}"'),
    ],
)
def test_a_password_is_refused_with_the_line_to_write(given, line):
    with pytest.raises(InputError) as caught:
        refuse_passwords({"env": {"kwargs": given}})
    assert line in str(caught.value) and SECRET not in str(caught.value)
    assert SECRET not in json.dumps(secret_detection.masked(given))
    [advised] = yaml.safe_load(str(caught.value).partition("\n")[2]).values()
    refuse_passwords({"env": {"kwargs": {next(iter(given)): advised}}})


def test_ordinary_settings_are_not_taken_for_passwords():
    kwargs = {
        **{"key": "left", "keys": ["w", "a"], "obs_key": "state", "sort_key": "a1b2c3d4e5f6a7b8"},
        **{"token": "BTC", "max_tokens": 4096, "pad_token": "<pad>", "tokenizer": "gpt2-medium"},
        **{"secret": 42, "secret_door": "north-east", "bypass": "valve_12", "pw": 200, "pass": 2},
        **{"password": "", "use_password": True, "api_key": None, "password_length": 128},
        **{"password_file": "/run/db", "api_key_env": "SIM_KEY", "credentials": "gcp.json"},
        **{"auth": "oauth2", "author": "ann1984", "compass": "magnetic", "passengers": 1200},
        "urls": ["http://sim:8080/a@b", "ssh://git@host:22/a", "s3://bucket/a:b@c", "ann@host.org"],
        "game": {"secret": "goal_position", "token": "[MASK]", "credentials": "secrets/sim"},
        "image": "registry:5000/sim@sha256:" + "a1" * 32,
        "db": {"url": "pg://ann:${env:PASSWORD}@db:5432", "password": "${env:PASSWORD}"},
    }
    config = config_of(*TOY, {"env": {"kwargs": kwargs, "metrics": {"pass": "sum"}}}).plain()
    refuse_passwords(config)
    assert secret_detection.masked(config) == config


@pytest.mark.parametrize(
    "override",
    [
        f"env.kwargs.password={SECRET}",
        f"evaluate.env.kwargs.url=pg://ann:{SECRET}@db",
        f"env.wrappers=[{{id: '{SIGNED}', kwargs: {{api_key: {SECRET}}}}}]",
        f"sweep.grid={{env.kwargs.password: ['${{env:A}}', {SECRET}]}}",
        f"sweep.sets=[{{env.kwargs.size: 1}}, {{env.kwargs.token: {SECRET}}}]",
    ],
)
def test_no_new_run_or_group_stores_one(override, store):
    start = rollyard.run_group if "sweep" in override else rollyard.run
    with pytest.raises(InputError, match=r"cannot stand in a config(.|\n)*\$\{env:") as caught:
        start(*TOY, override, store=store)
    assert SECRET not in str(caught.value) and not list(store.rglob("*.json"))


@pytest.mark.parametrize(
    "settings",
    [
        [f"nightly.config=[cartpole, env.kwargs.password={SECRET}]"],
        ["retrain.model=m", f"retrain.config=[cartpole, 'env.kwargs.url=pg://a:{SECRET}@db']"],
        [f"pools.a={{type: process, variables: {{command: 'go --password {SECRET}'}}}}"],
        [f"pools.a={{type: process, env: {{SIM: 'http://sim?token={SECRET}'}}}}"],
    ],
)
def test_no_deployment_is_given_one(settings, store):
    with pytest.raises(InputError, match=r"password or token|credential") as caught:
        desired_state(
            validate_as(SiteConfig, combine(["code=false", *settings])), open_store(store)
        )
    assert SECRET not in str(caught.value)


def test_the_password_inside_a_variable_is_hidden_in_errors(monkeypatch):
    monkeypatch.setenv("DB", f"pg://ann:{SECRET}%21@db")
    config = config_of(*TOY, "evaluate.env.kwargs.url=${env:DB}")
    assert env_variables.redact(f"{SECRET}! was refused", config) == "*** was refused"


@contextlib.contextmanager
def as_an_older_release():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(secret_detection, "secret_settings", lambda *_: [])
        patch.setattr(secret_detection, "secrets_in", lambda *_: [])
        yield


def planned(store, *sources):
    return plan_run(sources, "old", open_store(store), False, False)


LOGIN = f"env.kwargs={{password: {SECRET}, url: 'pg://ann:{OTHER}@db/shop'}}"
OLD = [*TOY, LOGIN]


def test_an_older_run_resumes_and_can_trade_its_passwords_for_variables(store, monkeypatch):
    with as_an_older_release():
        work(claim(planned(store, *OLD, "steps=400")))
    work(claim(planned(store, *OLD, "steps=800")))
    work(claim(planned(store, "steps=1000")))
    with pytest.raises(InputError, match="cannot stand in a config"):
        planned(store, "env.kwargs.password=a-new-0ne")
    with pytest.raises(InputError, match=r'"pg://ann:\*\*\*@db/shop"} and is now') as caught:
        planned(store, "env.kwargs.url=pg://ann:${env:B}@elsewhere/shop")
    assert OTHER not in str(caught.value)

    monkeypatch.setenv("A", SECRET), monkeypatch.setenv("B", OTHER)
    variable = "env.kwargs={password: '${env:A}', url: 'pg://ann:${env:B}@db/shop'}"
    work(claim(planned(store, variable, "steps=1300")))
    state = stored_run(store, "old").state
    assert state.status == "completed" and SECRET not in state.model_dump_json()


def test_an_older_runs_error_that_quotes_its_password_is_masked(store):
    with as_an_older_release():
        handle = claim(planned(store, *OLD))
        error = rollyard.RollyardError(f"{OTHER} was refused")
        open_run_handle(handle).release(handle["attempt"], error)
        assert OTHER in stored_run(store, "old").state.error
    assert "*** was refused" in summarize(stored_run(store, "old")).error


COMMANDS = """
import shlex, sys
from rollyard.cli.app import app
for line in sys.argv[1:]:
    assert not app(shlex.split(line), standalone_mode=False), line
"""


def test_an_older_runs_passwords_are_in_nothing_that_is_shown_or_exported(store, tmp_path):
    sweep = f"sweep.grid={{env.kwargs.api_key: [{SECRET}-a, {SECRET}-b]}}"
    wrapper = {"id": SIGNED, "kwargs": {"token": SECRET}}
    with as_an_older_release():
        work(claim(planned(store, *PPO, LOGIN, {"env.wrappers": [wrapper]}, "steps=300")))
        request = requested([*TOY, "steps=300", sweep], "both", opened := open_store(store))
        plan = plan_group(request, opened, "both", False, False, True)
        lifecycle.claim(plan, "owner", False)
        for _, member in plan.pending:
            work(claim(member))
    views = ["show old", "show both", "list", "check --name old", "check --name both"]
    views += ["models m@1", "report old", "report old both --out all.html"]
    lines = ["promote old --model m gate.episodes=10", "export old --onnx a.onnx --minari a-v0"]
    lines += [f"{view} {form}" for view in views for form in ("", "--json")]
    (out := tmp_path / "out").mkdir()
    paths = os.pathsep.join(map(str, [ROOT, ROOT / "tests/support/site"]))
    places = {"ROLLYARD_STORE": str(store), "MINARI_DATASETS_PATH": str(out), "PYTHONPATH": paths}
    program = [sys.executable, "-P", "-c", COMMANDS, *lines]
    done = subprocess.run(program, cwd=out, env=os.environ | places, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()

    seen = {path.name: path.read_bytes() for path in out.rglob("*") if path.is_file()}
    seen["printed"] = done.stdout + done.stderr
    assert [name for name, x in seen.items() if SECRET.encode() in x or OTHER.encode() in x] == []
    for name in ("printed", "report.html", "all.html", "a.onnx"):
        assert b"pg://ann:***@db/shop" in seen[name]
    assert "metadata.json" in seen
    recipes = summarize_group(plan.group).recipes
    assert [recipe.overrides for recipe in recipes] == [{"env.kwargs.api_key": "***"}] * 2
