"""Every kind of agent on every type of pool, with S3 as the store."""

import contextlib
import functools

import psutil
import pytest

from rollyard.agents.config import agent_kinds
from rollyard.core.errors import InputError
from rollyard.tasks.config.placement import STEPS
from tests.support import pools, servers
from tests.support.mpi_hosts import two_hosts
from tests.support.pipelines import DQN, MLSH, PPO, SAC, WORLD, config_of, curve, stored_run

BRIEF = ["steps=500", "evaluate={every: 250, episodes: 2}", "rollout.episodes=2"]
POLE = ["env.id=CartPole-v1", *BRIEF]
AGENTS = {
    "ppo": [*PPO, *POLE],
    "sac": [*SAC, *BRIEF],
    "dqn": [*DQN, *POLE],
    **{kind: [*WORLD, *POLE, f"agent.kind={kind}"] for kind in ("dreamer", "tia", "inverse")},
    "mlsh": [*MLSH, *BRIEF],
    "rllib": [
        "rllib-cartpole",
        "agent.settings={train_batch_size_per_learner: 200, minibatch_size: 50, num_epochs: 1}",
        *("prefill.steps=100", "rollout.videos=0", *BRIEF),
    ],
}
POOLS = ["process", "kubernetes", "mpi", "ray", "azureml"]
DIAGONAL = {"process": "dreamer", "kubernetes": "tia", "ray": "rllib", "azureml": "inverse"}


@pytest.fixture(scope="module")
def in_process(installation):
    @functools.cache
    def result(kind, *more):
        name = f"{kind}-here{len(more)}"
        return installation.command("run", *AGENTS[kind], *more, "--name", name, "--json")[0]

    return result


@contextlib.contextmanager
def opened(name, request):
    site, folders = map(request.getfixturevalue, ["installation", "tmp_path_factory"])
    if name == "kubernetes":
        request.getfixturevalue("kubernetes")
    with {
        "mpi": lambda: pools.mpi_pool(site),
        "ray": lambda: pools.ray_pool(site, folders.mktemp("ray")),
        "azureml": lambda: pools.azureml_pool(site, folders.mktemp("azure")),
    }.get(name, contextlib.nullcontext)():
        yield name


@pytest.fixture(scope="module")
def pool(request, installation):
    with opened(request.param, request) as name:
        yield name


def run_on(pool, kind, site, name):
    # The MPI pool is there for ranks. One is all that every agent can use.
    more = [f"{step}.resources.ranks=1" for step in STEPS if pool == "mpi"]
    placed = [f"{step}.pool={pool}" for step in STEPS]
    summary, _ = site.command("run", *AGENTS[kind], *placed, *more, "--name", name, "--json")
    assert [job.pool for job in stored_run(site.store, name).state.jobs] == [pool]
    return summary


def assert_like(summary, expected):
    assert summary["status"] == "completed" and summary["steps"] == expected["steps"]
    assert summary["mean_return"] is not None
    if summary["agent"] != "rllib":
        assert summary["weights_sha256"] == expected["weights_sha256"]
        assert summary["mean_return"] == expected["mean_return"]
        assert curve(summary["uri"]) == curve(expected["uri"]) != []


def test_the_table_has_every_kind():
    assert set(AGENTS) == set(agent_kinds()) - {"toy"}


@pytest.mark.parametrize("pool", DIAGONAL, indirect=True)
def test_the_diagonal_completes(pool, site):
    """PPO, in process, is the cell that most other tests run. MLSH on MPI is below."""
    summary = run_on(pool, DIAGONAL[pool], site, f"diagonal-{pool}")
    assert summary["status"] == "completed" and summary["steps"] >= 500
    assert summary["mean_return"] is not None and curve(summary["uri"])


@pytest.mark.slow
@pytest.mark.parametrize("kind", AGENTS)
@pytest.mark.parametrize("pool", POOLS, indirect=True)
def test_all_five_steps_give_what_they_give_in_process(pool, kind, site, in_process):
    assert_like(run_on(pool, kind, site, f"{kind}-on-{pool}"), in_process(kind))


@pytest.mark.parametrize("kind", ["sac", "dqn", "dreamer", "tia", "inverse", "rllib"])
def test_ranks_are_refused_to_an_agent_that_cannot_share_an_update(kind):
    with pytest.raises(InputError, match="ranks"):
        config_of(*AGENTS[kind], "train.resources.ranks=2")


def test_postgres_tls_and_open_mpi_on_two_hosts_give_the_result_of_one_machine(
    site, in_process, tmp_path, monkeypatch
):
    """The installation's server is on PostgreSQL."""
    ranks = "train.resources.ranks=2"
    expected = in_process("mlsh", ranks)
    rows = curve(expected["uri"])
    with two_hosts(tmp_path / "hosts") as hosts, contextlib.ExitStack() as stack:
        minio = servers.minio(tmp_path, hosts.address, tls=True).start()
        stack.callback(minio.stop)
        store = minio.new_bucket(monkeypatch)
        stack.enter_context(pools.hosts_pool(site, hosts, **minio.client_variables))
        arguments = (*AGENTS["mlsh"], ranks, "train.pool=hosts", "--store", store, "--json")
        summary, _ = site.command("run", *arguments, **minio.client_variables)
        assert curve(summary["uri"]) == rows != []
        wires = psutil.net_io_counters(pernic=True)
        sent = [io.bytes_recv for name, io in wires.items() if name.endswith(("-near", "-far"))]
        assert len(sent) == 2 and min(sent) > 10_000  # each host has sent gradients
    assert (summary["status"], summary["exact"]) == ("completed", True)
    assert summary["weights_sha256"] == expected["weights_sha256"]
    assert summary["mean_return"] == expected["mean_return"]


@pytest.mark.slow
@pytest.mark.parametrize("place", ["steps", "parent"])
@pytest.mark.parametrize("pool", ["kubernetes", "ray", "azureml"], indirect=True)
def test_a_group_gives_what_it_gives_in_process(pool, place, site, request):
    name, kind = f"{place}-on-{pool}", "ppo" if pool == "kubernetes" else "toy"  # pods lack the toy
    config = site.corridor(name, f"agent.kind={kind}")
    group = ("run", *config, "--seeds=0,1", "sweep.concurrency=2", "--json")
    if place == "steps":
        result, _ = site.command(*group, *(f"{step}.pool={pool}" for step in STEPS))
    else:
        with site.moving("pipeline", pool):
            site.command(*group, "--detach")
            ending = site.ending_of(site.flow_runs(name)[0])
        assert ending["type"] == "COMPLETED", ending["message"]
        result = site.result_of(ending)
    site.assert_same(result["runs"][0], request.getfixturevalue(kind))
    assert [(run["seed"], run["status"]) for run in result["runs"]][1:] == [(1, "completed")]


@pytest.mark.slow
def test_one_pipeline_spans_kubernetes_mpi_and_ray(site, in_process, request):
    ranks = "train.resources.ranks=2"
    places = dict(zip(STEPS, ["kubernetes", "mpi", "ray", "kubernetes", "ray"], strict=True))
    placed = [f"{step}.pool={pool}" for step, pool in places.items()]
    with opened("kubernetes", request), opened("mpi", request), opened("ray", request):
        summary, _ = site.command("run", *AGENTS["ppo"], ranks, *placed, "--name=span", "--json")
    assert_like(summary, in_process("ppo", ranks))
    assert len(stored_run(site.store, "span").state.jobs) == 3
