"""No credential leaves the user's folder, by any way, unless the user asks for that file."""

import io
import json
import os
import shutil
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

from rollyard import InputError
from rollyard.api.training import plan_run
from rollyard.flows.groups.flow import pack_bundles
from rollyard.flows.server_setup.desired_state import desired_state
from rollyard.infra.stores import open_store
from rollyard.tasks.config.site import SiteConfig
from rollyard.tasks.dependencies import bundles, pool_checks
from rollyard.tasks.groups.group_plan import plan_group
from rollyard.tasks.groups.request import requested
from rollyard.tasks.planning.claim import claim
from rollyard.tasks.runs.run import open_run_handle
from tests.support.pipelines import ROOT

SECRET = "m4de-up-9fQ2"
PRIVATE_KEY = f"-----BEGIN RSA PRIVATE KEY-----\n{SECRET}\n-----END RSA PRIVATE KEY-----\n"
BY_NAME = [
    *("credentials.json", "id_rsa", "deploy/id_ed25519", "tls.pem", "server.key", "secrets.yaml"),
    *("prod.env", "prod.env.bak", ".env", "kubeconfig", "API_KEY.TXT", "token.json", "a.p12"),
    *("secrets/db.yaml", "gcp-service-account.json", "terraform.tfstate", "db_password.txt"),
]
BY_CONTENT = {
    "deploy/host": PRIVATE_KEY,
    "project-1.json": json.dumps({"type": "robot", "private_key": PRIVATE_KEY}),
    "db.yaml": f"db:\n  user: ann\n  password: {SECRET}\n",
    "db.toml": f'url = "postgres://ann:{SECRET}@db/shop"',
    "aws.ini": f"[default]\naws_secret_access_key = {SECRET}\n",
    "login.sh": f"#!/bin/sh\nexport SIM_TOKEN={SECRET}\n",
    "plant.xml": f"<plant><password>{SECRET}</password></plant>",
    "users.csv": f"user,password\nann,{SECRET}\n",
    "notes.txt": "the bot uses ghp_" + "a1B2" * 9,
    "local_settings.py": f'API_KEY = "{SECRET}"\n',
    "explore.ipynb": json.dumps({"source": [f'connect(password="{SECRET}")']}),
    "windows.cfg": f"password={SECRET}\r\n".encode("utf-16"),
}
ORDINARY = {
    "tokenizer.py": 'token = "identifier"\npad_token = "<pad>"\n',
    "secrets.py": 'import os\npassword = os.environ["DB_PASSWORD"]\n',
    "credentials/load.py": "def load(password: str = None): return connect(password=password)\n",
    "client.py": 'a = {"Authorization": "Bearer " + token}\nb = f"pg://{user}:{password}@db"\n',
    "keys.py": 'KEY = "api_key"\nHEADER = "-----BEGIN PRIVATE KEY-----"\n',
    "tokenizer.json": '{"eos_token": "</s>", "vocab": {"password": 7, "token": 8}}',
    "keys.json": '{"left": "a", "right": "d"}',
    "keyboard.yaml": "key: space\nsecret: door\nmax_tokens: 512\n",
    "sprites/key.png": b"\x89PNG\0://a:\xff\xfe@b",
    "monkey.txt": "A password opens the door.",
    "id_rsa.pub": "ssh-rsa AAAA",
    "remote.yaml": 'password: "${env:SIM_PASSWORD}"\nurl: pg://ann:${env:SIM_PASSWORD}@db\n',
    "compose.yaml": "password: ${DB_PASSWORD}\npassword_file: /run/db\n",
}
OWN = ["corridor.py", "corridor.yaml", "maps/short.txt", "physics.py"]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/support/project", tmp_path / "project"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    before = os.umask(0o022)
    yield
    os.umask(before)
    for name in ("corridor", "physics"):
        sys.modules.pop(name, None)


def write(files, mode=0o644):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
        Path(name).chmod(mode)


def claimed(store, *overrides):
    sources = ["corridor.yaml", "agent.kind=toy", "train.pool=far", *overrides]
    plan = plan_run(sources, None, open_store(store), False, False)
    return open_run_handle(claim(plan, pool_checks.bundle_for(plan.config, plan.code, plan.store)))


def sent_by_a_run(store):
    return bundles.names(bundles.bundle_of(claimed(store)))


def sent_by_deploy(store):
    return bundles.names(desired_state(SiteConfig(), open_store(store)).bundle)


def zipped(files, comment=b""):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.comment = comment
        for name, text in files.items():
            archive.writestr(name, text)
    return buffer.getvalue()


@pytest.mark.parametrize("sent", [sent_by_a_run, sent_by_deploy])
def test_credentials_are_left_out_and_named_by_name_mode_and_content(sent, store, caplog):
    write(dict.fromkeys(BY_NAME, "x") | BY_CONTENT | ORDINARY)
    write({"mine.dat": "x"}, 0o600)
    assert sent(store) == sorted([*OWN, *ORDINARY])
    assert all(f"  {name}: " in caplog.text for name in [*BY_NAME, *BY_CONTENT, "mine.dat"])
    assert "db.yaml: line 3 holds a password" in caplog.text and SECRET not in caplog.text


def test_a_link_or_an_archive_does_not_carry_a_credential_out(store, caplog):
    write({"id_rsa": "x", "maps.zip": zipped({"a.txt": "1"}), "broken.zip": "PK"})
    write({"backup.zip": zipped({"a.txt": "1", "db.yaml": BY_CONTENT["db.yaml"]})})
    Path("innocent.txt").symlink_to("id_rsa")
    with tarfile.open("home.tar.gz", "w:gz") as archive:
        archive.add("id_rsa")
    assert sent_by_a_run(store) == sorted([*OWN, "broken.zip", "maps.zip"])
    assert "backup.zip: it contains db.yaml (line 3" in caplog.text


def test_modes_say_nothing_where_every_file_is_private(store):
    write({"id_rsa": "x"})
    for name in OWN:
        Path(name).chmod(0o600)
    assert sent_by_a_run(store) == OWN


@pytest.mark.parametrize("name", ["credentials.json", "maps/.layout", "maps/mine.txt"])
def test_a_needed_file_is_refused_with_the_line_that_sends_it(name, store):
    write({name: "3"}, 0o600 if "mine" in name else 0o644)
    with pytest.raises(InputError, match=rf"needs {name}.* add the line !{name} to \.rollyardig"):
        claimed(store, f"env.kwargs.layout={name}")
    assert not list(store.rglob("*.zip"))

    write({".rollyardignore": f"!{name}\n"})
    run = claimed(store, f"env.kwargs.layout={name}")
    assert [path.name for path in store.glob("*/inputs/*/*")] == [Path(name).name]
    with bundles.working_in(bundles.bundle_of(run)):
        assert Path(name).read_text() == "3"


def test_a_pattern_sends_no_credential_and_an_ignored_one_is_not_named(store, caplog):
    write({"credentials.json": "x", "id_rsa": "x", ".env": "x", ".gitignore": ".env"})
    write({".rollyardignore": "!*.json\nid_rsa\n"})
    assert sent_by_a_run(store) == [".rollyardignore", *OWN]
    assert "credentials.json: " in caplog.text
    assert "id_rsa" not in caplog.text and ".env" not in caplog.text


def test_an_input_with_a_password_is_not_stored_by_a_run_without_pools(store, caplog):
    caplog.set_level("INFO", "rollyard")
    write({"db.yaml": BY_CONTENT["db.yaml"], "a.yaml": "size: 3"})
    reader = ["env.id=tests.support.readers:Reader", "env.kwargs.paths=[db.yaml, a.yaml]"]
    claim(
        plan_run([*reader, "agent.kind=toy", "steps=2000"], None, open_store(store), False, False)
    )
    assert [path.name for path in store.glob("*/inputs/*/*")] == ["a.yaml"]
    assert "db.yaml is not stored" in caplog.text


def test_a_sweep_names_what_it_leaves_out_once(store, caplog):
    write({"id_rsa": "x"})
    sources = ["corridor.yaml", "agent.kind=toy", "sweep.grid={steps: [100, 200]}"]
    request = requested(sources, None, opened := open_store(store))
    plan = plan_group(request, opened, None, False, False, False)
    assert (
        len(pack_bundles(plan, lambda its: pool_checks.bundle_for(its.config, its.code, opened)))
        == 2
    )
    assert caplog.text.count("id_rsa: ") == 1


def test_a_new_copy_of_an_older_bundle_has_no_credentials(store):
    old = zipped({"sim.py": "", "tls.pem": "x", **BY_CONTENT}, b'{"import_paths": []}')
    saved = bundles.save(old, open_store(store), "code")
    assert bundles.names((store / saved.path).read_bytes()) == ["sim.py"]
