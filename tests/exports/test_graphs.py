"""Every agent's graph against its policy, in every space. Weights are drawn, so that all matter."""

import contextlib

import numpy as np
import onnx
import onnxruntime
import pytest
from gymnasium import spaces as gs
from scipy import stats

import rollyard
from rollyard.agents.nn.onnx.tracing import Trace
from rollyard.agents.nn.sampling import allowed_options
from rollyard.agents.rllib.startup import import_rllib
from rollyard.core.seeds import generator
from rollyard.envs.spaces import Spaces
from rollyard.tasks.evaluation.environments import fitting_spaces
from rollyard.tasks.exports.onnx import export_onnx
from tests.agents.test_contract import MASKS, SPACES
from tests.support.environments import Spaced
from tests.support.exports import new_weights, playback_of, spaced
from tests.support.pipelines import DQN, MLSH, PPO, SAC, TOY, WORLD, config_of

AGENTS = {"ppo": PPO, "sac": SAC, "dqn": DQN, "dreamer": WORLD, "mlsh": MLSH}
VECTORS = [kwargs for kwargs in SPACES.values() if kwargs["observation"] not in ("nested", "image")]
CASES = [
    *(("ppo", kwargs) for kwargs in SPACES.values()),
    *(("sac", kwargs) for kwargs in (SPACES["whole"], {"observation": "nested", "action": "box"})),
    *(("dqn", SPACES[name]) for name in ("vector", *MASKS)),
    *(("dreamer", kwargs) for kwargs in SPACES.values() if kwargs["observation"] != "image"),
    *(("mlsh", kwargs) for kwargs in VECTORS),
]


def session_of(export):
    return onnxruntime.InferenceSession(export.model)


def inputs_for(export, spaces, batch):
    """One observation, as often as the batch is long."""
    spaces.observation.seed(0)
    one = spaces.observation.sample()
    seen = {leaf.name: leaf.read([one]).repeat(batch, axis=0) for leaf in spaces.leaves}
    ports = [*export.metadata.state, *filter(None, [export.metadata.task])]
    return seen | {port.name: np.zeros((batch, *port.shape), port.dtype) for port in ports}


@pytest.fixture(autouse=True)
def _seeded():
    onnxruntime.set_seed(12345)


@pytest.fixture
def playback(tmp_path):
    with contextlib.ExitStack() as stack:
        yield lambda *sources: stack.enter_context(playback_of(tmp_path, *sources))


@pytest.mark.parametrize(
    ("kind", "kwargs"),
    CASES,
    ids=lambda given: given if isinstance(given, str) else "-".join(map(str, given.values())),
)
def test_a_model_acts_and_samples_as_its_policy_in_every_space(tmp_path, kind, kwargs):
    """An export raises unless it does."""
    sources = [*AGENTS[kind], *spaced(kwargs)]
    weights = new_weights(*sources)
    for deterministic in (True, False):
        mode = f"evaluate.deterministic={deterministic}"
        with playback_of(tmp_path / mode, *sources, mode, weights=weights) as playback:
            export, spaces = export_onnx(playback), playback.context.spaces
        onnx.checker.check_model(export.model, full_check=True)
        assert (b"Random" in export.model) != deterministic and export.steps >= 400
        for batch in (0, 1, 7):
            [action] = session_of(export).run(["action"], inputs_for(export, spaces, batch))
            assert action.shape == (batch, *spaces.action.shape)
            assert all(spaces.action.contains(np.asarray(one)) for one in action)


@pytest.mark.parametrize(
    "sources",
    [
        [*PPO, "agent={activation: relu, normalize_observations: false, net_arch: []}"],
        [*PPO, "agent.activation=relu", "env.action_repeat=3"],
        [*PPO, "agent={memory: gru, memory_size: 4}"],
        [*SAC, "agent={batch_norm: false, activation: tanh, normalize_observations: false}"],
        [*WORLD, "agent={kind: tia, dense_act: swish, normalize: false}"],
        [*WORLD, "agent={kind: inverse, dense_act: leaky_relu, action_init_std: 5}"],
        [*MLSH, "agent.normalize_master_input=true", "rollout.task=1"],
        [*MLSH, "rollout.subpolicy=1"],
        [*MLSH, "agent.force_subpolicy=0"],
    ],
    ids=lambda sources: sources[-1],
)
def test_each_setting_that_shapes_acting_is_in_the_model(playback, sources):
    box = spaced({"observation": "vector", "action": "box"})
    export = export_onnx(playback(*sources, *box, "evaluate.deterministic=false"))
    assert export.steps >= 400 and export.metadata.task is None


@pytest.mark.parametrize("action", ["bool", "uint8", "float16"])
def test_uncommon_types_and_keys_are_taken_as_they_are(playback, action):
    opened = playback(*PPO, "env.id=tests.support.exports:Oddities", f"env.kwargs.action={action}")
    export = export_onnx(opened)
    [found] = session_of(export).run(None, inputs_for(export, opened.context.spaces, 3))
    assert (found.dtype, found.shape) == (action, (3, 2))


def test_the_papers_convolutions_are_in_the_model(playback):
    sources = [*WORLD, "env.id=tests.support.exports:Screen"]
    assert export_onnx(playback(*sources)).metadata.observations[0].shape == [32, 32, 3]


@pytest.mark.xdist_group("rllib")
@pytest.mark.parametrize(
    ("algorithm", "observation", "action"),
    [("PPO", "multi", "multi"), ("DQN", "discrete", "discrete"), ("SAC", "scalar", "box")],
)
def test_rllib_s_own_graph_gets_the_same_inputs_and_outputs(
    tmp_path, algorithm, observation, action
):
    import_rllib()
    from rollyard.agents.rllib.export import Exporter, _samples

    sources = [*TOY, *spaced({"observation": observation, "action": action})]
    sources += [f"agent={{kind: rllib, algorithm: {algorithm}}}"]
    config = config_of(*sources)
    spaces = fitting_spaces(config)
    weights = {"policy.onnx": Exporter(config.agent, spaces)._graph(None, _samples(spaces))}
    for deterministic in (True, False):
        mode = f"evaluate.deterministic={deterministic}"
        with playback_of(tmp_path / mode, *sources, mode, weights=weights) as playback:
            export = export_onnx(playback)
        onnx.checker.check_model(export.model, full_check=True)
        [actions] = session_of(export).run(None, inputs_for(export, spaces, 50))
        assert (len(np.unique(actions, axis=0)) == 1) == (deterministic or algorithm == "DQN")


@pytest.mark.parametrize("action", ["discrete", "open"])
def test_a_model_s_samples_have_the_policy_s_distribution(playback, action):
    opened = playback(*WORLD, *spaced({"action": action}), "evaluate.deterministic=false")
    export, spaces = export_onnx(opened), opened.context.spaces
    inputs, session = inputs_for(export, spaces, 20_000), session_of(export)
    [found], [again] = (session.run(["action"], inputs) for _ in range(2))
    policy = rollyard.load_policy(opened.snapshot.folder.uri)._policy
    seen = {"observation": inputs["observation"]}
    chosen, _ = policy.act(seen, policy.initial_state(20_000), generator(0), False)
    wanted = spaces.actions.to_env(chosen)
    assert len(np.unique(found)) > 2 and not np.array_equal(found, again)
    assert np.all(stats.ks_2samp(found, wanted).statistic < 0.02)


@pytest.mark.parametrize(
    ("space", "mask", "allowed"),
    [
        (gs.Discrete(3, start=5), [0, 2.5, 1], [[0, 1, 1]]),
        (gs.MultiDiscrete([1, 3, 2]), [1, 0, 0, 1, 1, 0], [[1, 0, 0], [0, 0, 1], [1, 0, 0]]),
        (gs.MultiBinary(3), [0, 1, 0], [[1, 0], [1, 1], [1, 0]]),
    ],
)
def test_a_mask_allows_what_it_marks_and_a_switch_may_stay_off(space, mask, allowed):
    spaces = Spaces(gs.Dict(mask=gs.Box(0, 9, (len(mask),))), space, "mask")
    assert allowed_options(spaces, {"observation.mask": np.array([mask])}).tolist() == [allowed]


@pytest.mark.parametrize(
    "untraceable", [bool, np.asarray, np.sin, np.sum, lambda x: x[:, :2], lambda x: x.reshape(3, 1)]
)
def test_what_cannot_be_traced_raises_and_is_never_baked_in(untraceable):
    env = Spaced()
    symbol = Trace(Spaces(env.observation_space, env.action_space), {}).observation["observation"]
    with pytest.raises(TypeError):
        untraceable(symbol)
