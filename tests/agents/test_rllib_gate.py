"""RLlib's policies before the gate."""

import pytest

import rollyard
from rollyard.infra.stores import open_store
from rollyard.tasks.registry.gate.comparison import compare
from tests.agents.test_rllib import ray, sources  # noqa: F401
from tests.agents.test_rllib_checkpoints import MODULE, trial  # noqa: F401
from tests.support.gate_policies import ask, gate_of

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("rllib")]


def test_a_snapshot_is_registered_with_its_graph_and_meets_another_agent(ray, run, store):  # noqa: F811
    rollyard.run(*sources("PPO", "steps=300"), store=store, name="theirs")
    assert ask(store, "theirs").version.number == 1
    assert list(store.glob("_models/walker/versions/*/*.onnx"))
    played = ask(store, run().run).comparison.manifest
    assert played.incumbent.name == "model:walker@1" and len(played.incumbent.score.returns) == 100


def test_rllibs_own_checkpoint_is_compared_but_not_registered(trial, store):  # noqa: F811
    ref, score = str(trial[0]), trial[1]
    played = compare((ref, ref), open_store(store), gate_of("episodes=10"), True, [MODULE]).manifest
    assert played.decision.verdict == "inconclusive" and played.candidate.score.mean_return == score
    with pytest.raises(rollyard.InputError, match="pickles, which the registry does not take"):
        ask(store, ref)
