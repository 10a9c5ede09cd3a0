"""From a user's keys to jobs, pools and deployments, without a server."""

import re

import pytest

from rollyard import InputError
from rollyard.flows.deployments.parameters import lasting_store
from rollyard.flows.server_setup.desired_state import desired_state
from rollyard.flows.work_pools.requirements import job_variables
from rollyard.infra.stores import open_store
from rollyard.tasks.config.loading import combine, validate_as
from rollyard.tasks.config.site import SiteConfig
from tests.support.pipelines import config_of


def planned(*settings, store="/mnt/runs"):
    return desired_state(
        validate_as(SiteConfig, combine(["code=false", *settings])), open_store(store)
    )


def pod_spec(pool, *overrides):
    """As Prefect's Kubernetes worker fills the template in."""
    from prefect.utilities.templating import apply_values
    from prefect_kubernetes.worker import KubernetesWorkerJobConfiguration as Configuration

    template = planned(f"pools.gpu={pool}").pools[-1].template
    values = Configuration._get_base_config_defaults(template["variables"]["properties"])
    values |= job_variables(config_of("cartpole", *overrides).train.resources)
    job = Configuration(**apply_values(template["job_configuration"], values)).job_manifest
    return job["spec"]["template"]["spec"]


def test_an_nfs_export_is_mounted_at_the_stores_path_and_gpus_are_a_limit():
    spec = pod_spec("{type: kubernetes, nfs: 'files.lan:/export/rl'}", "train.resources.gpus=2")
    assert spec["volumes"] == [
        {"name": "store", "nfs": {"server": "files.lan", "path": "/export/rl"}}
    ]
    [container] = spec["containers"]
    assert container["volumeMounts"] == [{"name": "store", "mountPath": "/mnt/runs"}]
    assert container["resources"] == {"requests": {}, "limits": {"nvidia.com/gpu": 2}}


@pytest.mark.parametrize(
    ("typed", "meant"),
    [("4Gi", "4Gi"), ("4 GB", "4G"), ("512m", "512M"), ("1.5gib", "1.5Gi"), ("2T", "2T")],
)
def test_memory_means_what_people_mean(typed, meant):
    assert config_of("cartpole", f"train.resources.memory={typed}").train.resources.memory == meant


def test_labels_and_tolerations_are_text():
    given = "{node_selector: {spot: true, cores: 8}, tolerations: {key: gpu, value: true}}"
    assert job_variables(config_of("cartpole", f"train.resources={given}").train.resources) == {
        "node_selector": {"spot": "true", "cores": "8"},
        "tolerations": [{"key": "gpu", "value": "true"}],
    }


def test_steps_share_a_job_if_pool_and_resources_are_equal():
    placed = [f"{step}.pool=a" for step in ("prefill", "train", "evaluate")]
    config = config_of("cartpole", *placed, "train.resources.gpus=1")
    assert [p.steps for p in config.placements()] == [["prefill", "evaluate"], ["train"]]
    assert config.learning_keys() == config_of("cartpole").learning_keys()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.resources.memory=4", "train.resources.memory: must be an amount with a unit"),
        ("train.resources.gpu=1", "Did you mean gpus?"),
        ("train.gpus=1", "Did you mean resources.gpus?"),
        ("pool=gpu", "Did you mean train.pool?"),
        ("train.resources.tolerations={1: x}", "unknown key 1."),
        ("train.pool=a/b", "train.pool: must be letters"),
        ("train.resources.tolerations={efect: x}", "unknown key efect. Did you mean effect?"),
    ],
)
def test_bad_placement_names_its_key(override, message):
    with pytest.raises(InputError, match=re.escape(message)):
        config_of("cartpole", override)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("pools.a.type=kubernets", "Did you mean kubernetes?"),
        ("pools.a={type: kubernetes, variables: {imag: x}}", "variables.imag: unknown key"),
        ("pools.a={type: process, claim: runs}", "for a directory store on a Kubernetes pool"),
        ("pools.a={type: kubernetes, nfs: files}", "pools.a.nfs: must be server:/path"),
        ("pools.a.claim=runs", "pools.a.type: is required"),
        ("pools.a={type: process, env: {AWS_SECRET_ACCESS_KEY: x}}", "looks like a credential"),
        ("pools.a={type: process, env: {DB: 'pg://me:pw@host'}}", "looks like a credential"),
        ("deployments=[pipline]", "deployments.0: must be 'pipeline', 'evaluate'"),
        ("nightly.cron=often", "nightly.cron: 'often' is not a cron line"),
        ("nightly.timezone=Europe/Olso", "Did you mean Europe/Oslo?"),
        ("nightly.config=[cartpole, stepz=1]", "nightly.config: stepz: unknown key"),
        ("retrain.model=pole", "retrain.config: is required beside retrain.model"),
        ("retrain.config=cartpole", "retrain.model: is required beside retrain.config"),
        ("retrain={model: a/b, config: cartpole}", "retrain.model: 'a/b' cannot be a model's"),
        ("retrain={model: a, config: [cartpole, stepz=1]}", "retrain.config: stepz: unknown"),
        ("retrain.gate.margn=1", "retrain.gate.margn: unknown key. Did you mean margin?"),
        ("retrain.seconds=0", "retrain.seconds: must be greater than 0"),
        ("retrain.cron=often", "retrain.cron: 'often' is not a cron line"),
    ],
)
def test_a_bad_site_is_refused_before_a_server_is_asked(setting, message):
    with pytest.raises(InputError, match=re.escape(message)):
        planned(setting)


@pytest.mark.parametrize(
    ("settings", "active"),
    [
        ([], False),
        (["retrain.cron=0 1 * * *", "nightly.config=pendulum"], False),
        (["retrain={model: pole, config: cartpole}"], True),
        (["retrain={model: pole, config: cartpole, active: false}"], False),
    ],
)
def test_retrain_is_off_until_it_has_a_model(settings, active):
    [spec] = [spec for _, spec in planned(*settings).deployments if spec["name"] == "retrain"]
    assert spec["schedules"][0].active is active


@pytest.mark.parametrize(
    ("settings", "active"),
    [
        ([], False),
        (["nightly.cron=0 1 * * *", "retrain={model: pole, config: cartpole}"], False),
        (["nightly.config=cartpole"], True),
        (["nightly.active=true"], True),
        (["nightly={config: cartpole, active: false}"], False),
    ],
)
def test_nightly_is_off_until_it_is_asked_for(settings, active):
    [spec] = [spec for _, spec in planned(*settings).deployments if spec["name"] == "nightly"]
    assert spec["schedules"][0].active is active


def test_every_pool_gets_a_step_deployment():
    desired = planned("pools.gpu.type=Kubernetes", "pools.rollyard.type=kubernetes")
    steps = {s["name"]: s["work_pool_name"] for flow, s in desired.deployments if "step" in flow}
    assert steps == {name: name for name in ("process", "kubernetes", "gpu", "rollyard")}
    assert desired.asked_for == {"rollyard/pipeline", "rollyard-step/gpu", "rollyard-step/rollyard"}


@pytest.mark.parametrize("uri", ["", ".", "/not/mounted"])
def test_a_deployed_flow_refuses_a_store_that_would_vanish_with_its_job(uri):
    with pytest.raises(InputError, match=r"No store is named|cannot be seen from this pool"):
        lasting_store(uri)
