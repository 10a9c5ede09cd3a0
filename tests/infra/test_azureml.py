"""What an AzureML job is told, and how its nodes get their secrets."""

import subprocess
import sys

import pytest
from prefect.settings import temporary_settings

from rollyard.core.errors import InputError, LostError
from rollyard.infra.azureml.node import read_secrets
from rollyard.infra.azureml.settings import AzureMLJobConfiguration
from tests.support.azureml import IDENTITY, Azure


@pytest.fixture(scope="module")
def azure(tmp_path_factory):
    with Azure(tmp_path_factory.mktemp("azure")).running() as azure:
        azure.secrets = {"ray-auth-token": "shared"}
        yield azure


@pytest.fixture
def as_a_node(azure, monkeypatch):
    for name, value in azure.identity_variables("node").items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("DEFAULT_IDENTITY_CLIENT_ID", IDENTITY)
    azure.reset()


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"compute": "", "image": ""}, "lacks compute, image.*pools.NAME.variables.compute="),
        ({"key_vault": "my-vault"}, "key_vault: must be a URL"),
        ({"shm_size": "8 GiB"}, "shm_size: must be a whole number"),
        ({"inputs": {"warm": "/etc"}}, "inputs.warm: .* NAME:VERSION"),
        ({"inputs": {"warm": "azureml:no-version"}}, "inputs.warm: "),
        ({"inputs": {"warm": "https://blob.example/runs?sig=1"}}, "inputs.warm: "),
        ({"inputs": {"a-b": "policy:1"}}, "inputs.a-b: use letters"),
        ({"secrets": {"LICENCE": "not/a+name"}}, "secrets.LICENCE: must be the name"),
        ({"secrets": {"RAY_AUTH_TOKEN": None}}, "Ray needs a token"),
        ({"env": {"AWS_SESSION_TOKEN": "x"}}, "AWS_SESSION_TOKEN holds a credential"),
        ({"env": {"PREFECT_API_URL": "https://me:word@x/api"}}, "PREFECT_API_URL holds a cred"),
    ],
)
def test_unsound_variables_are_refused_by_name(azure, variables, message):
    AzureMLJobConfiguration(**azure.pool, inputs={"a": "azureml:b@latest"}).require_sound()
    with pytest.raises(InputError, match=message):
        AzureMLJobConfiguration(**azure.pool | variables).require_sound()


def test_a_job_reads_from_the_vault_what_its_worker_needs_for_prefect(azure):
    secrets = {"AWS_ACCESS_KEY_ID": None, "AWS_SECRET_ACCESS_KEY": "s3", "LICENCE": "licence"}
    settings = AzureMLJobConfiguration(
        **azure.pool, secrets=secrets, env={"LICENCE": "x", "A": "b"}
    )
    with temporary_settings({"api.key": "cloud-key"}):
        assert settings.wanted_secrets() == {
            "RAY_AUTH_TOKEN": "ray-auth-token",
            "AWS_SECRET_ACCESS_KEY": "s3",
            "PREFECT_API_KEY": "prefect-api-key",
            "LICENCE": "licence",
        }
    assert settings.open_variables() == {"A": "b"}


def test_a_throttled_vault_is_asked_again(azure, as_a_node):
    azure.faults = {"GET /secrets/.*": (refusals := [429] * 5)}
    assert read_secrets(azure.url, {"TOKEN": "ray-auth-token"}, "") == {"TOKEN": "shared"}
    assert not refusals

    refusals += [429] * 20
    with pytest.raises(LostError, match="does not answer"):
        read_secrets(azure.url, {"TOKEN": "ray-auth-token"}, "")


def test_a_missing_secret_role_or_identity_is_named(azure, as_a_node, monkeypatch):
    with pytest.raises(InputError, match="has no secret licence, for LICENCE"):
        read_secrets(azure.url, {"LICENCE": "licence"}, "")
    with pytest.raises(InputError, match="needs a managed identity"):
        read_secrets(azure.url, {"TOKEN": "ray-auth-token"}, "another-identity")
    monkeypatch.setenv("MSI_SECRET", "stranger")
    with pytest.raises(InputError, match="the role Key Vault Secrets User"):
        read_secrets(azure.url, {"TOKEN": "ray-auth-token"}, "")


def test_rays_object_store_fits_the_shared_memory_of_a_large_node():
    code = """
import shutil, types
from rollyard.infra.azureml.node import fit_object_store
shutil.disk_usage = lambda path: types.SimpleNamespace(free=10**9)
fit_object_store()
from ray._private.utils import resolve_object_store_memory
print(resolve_object_store_memory(available_memory_bytes=400 * 10**9))
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True)
    assert int(done.stdout) == 9 * 10**8


def test_the_worker_type_loads_without_the_extra_and_then_names_it():
    code = """
import sys
sys.modules["azure"] = sys.modules["ray"] = None
from rollyard.infra.azureml.worker import AzureMLWorker, CommandJob
CommandJob("job", AzureMLWorker.job_configuration())
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "InputError: The worker needs azure. Install the azureml extra" in done.stderr
