"""Checks that an exported model, in onnxruntime, acts as its policy does on real observations."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from gymnasium import spaces as gs

from rollyard.agents.nn.onnx.contract import DRAW, NEXT_STATE, STATE, TASK, per_decision_inputs
from rollyard.agents.nn.onnx.sessions import open_session
from rollyard.agents.nn.onnx.subgraphs import shape_and_type
from rollyard.core.errors import InputError, RollyardError
from rollyard.core.protocols import Array, Arrays, BatchPolicy, MultiTaskPolicy
from rollyard.core.seeds import Purpose, generator
from rollyard.envs.actions import Continuous
from rollyard.envs.collector import cut
from rollyard.envs.joint_policy import JointPolicy
from rollyard.envs.observations import concatenate
from rollyard.envs.player import episode_specs
from rollyard.envs.spaces import Spaces
from rollyard.tasks.evaluation.environments import warm_evaluation_envs
from rollyard.tasks.evaluation.standalone import StandaloneEvaluator
from rollyard.tasks.jobs.context import StepContext, batched

_STEPS = 400
_LEAST_EPISODES = 4
_BATCH = 50
_TOLERANCE = 1e-3  # as for a snapshot's probe: the policy may be on a GPU
_MOST_FLIPPED = 2  # rounding may flip a choice between two options that are all but equal


class Step(NamedTuple):
    """A policy's inputs at one step, as a batch of one."""

    policy: BatchPolicy
    observation: Arrays
    state: Arrays
    task: int | None
    is_first: bool


def real_steps(
    evaluator: StandaloneEvaluator, policy: BatchPolicy, tasks: Sequence[int], spaces: Spaces
) -> list[Step]:
    """Plays the beginnings of several episodes, and at least one for each task.

    Of a `JointPolicy`, the steps are those of the type that has these spaces.
    """
    context, steps = evaluator.context, list[Step]()
    eval_envs, least = context.warm(warm_evaluation_envs), max(_LEAST_EPISODES, len(tasks))
    frames = -(-_STEPS // least) * context.config.evaluation_env.action_repeat
    planned = episode_specs(evaluator.seed, Purpose.ROLLOUT, None, tasks)
    for number, episode in enumerate(planned, 1):
        player = eval_envs.player(_recording(policy, episode.task, spaces, steps), on_crash="mark")
        next(player.play(eval_envs.envs, [episode._replace(max_frames=frames)]))
        if (len(steps) >= _STEPS and number >= least) or number >= max(least, _STEPS):
            break
    if not steps:
        raise InputError(
            f"The policy never acted in {number} episodes, so its export cannot be checked. If "
            "fixed players took its seats, choose others with env.players."
        )
    return steps


def check(model: onnx.ModelProto, steps: list[Step], context: StepContext, spaces: Spaces) -> None:
    """Raises if the model acts otherwise than the policy.

    Each step starts from the policy's own state, so that rounding does not build up.
    """
    flipped, boxes = 0, _boxes(spaces)
    for step, found in zip(steps, _model_outputs(model, steps), strict=True):
        context.tick()
        wanted = _policy_outputs(step, found, context, spaces)
        differing = [
            name for name, x in wanted.items() if not _is_same(found[name], x, boxes.get(name))
        ]
        # Amounts that follow from another choice differ too, and prove nothing more.
        choices = [name for name in differing if wanted[name].dtype.kind != "f"]
        flipped += bool(choices)
        if (differing and not choices) or flipped > _MOST_FLIPPED:
            name = (choices or differing)[0]
            raise RollyardError(
                f"The ONNX model does not act as the snapshot does, so it is not kept: its {name} "
                f"is {found[name][0]} where the snapshot's is {wanted[name][0]}."
            )


def _policy_outputs(step: Step, found: Arrays, context: StepContext, spaces: Spaces) -> Arrays:
    """The policy's action and next state. If it samples, it is given the model's draws."""
    deterministic = context.config.evaluate.deterministic
    rng: Any = generator(0) if deterministic else _RepeatedDraws(found)
    chosen, state = step.policy.act(step.observation, step.state, rng, deterministic)
    kept = {NEXT_STATE + key: x for key, x in state.items() if NEXT_STATE + key in found}
    return kept | spaces.split_actions(spaces.actions.to_env(chosen))


def _boxes(spaces: Spaces) -> dict[str, Continuous]:
    """The scale of each Box among the action's leaves, by the name of its output."""
    return {
        leaf.name: Continuous(leaf.space, spaces.version)
        for leaf in spaces.action_leaves
        if isinstance(leaf.space, gs.Box)
    }


def _is_same(found: Array, wanted: Array, box: Continuous | None) -> bool:
    if (found.shape, found.dtype) != (wanted.shape, wanted.dtype):
        return False
    if wanted.dtype.kind != "f":
        return np.array_equal(found, wanted)
    if box:  # in the agent's units, so that the tolerance fits any bounds
        found, wanted = map(box.from_env, (found, wanted))
    return np.allclose(found, wanted, _TOLERANCE, _TOLERANCE)


def _model_outputs(model: onnx.ModelProto, steps: list[Step]) -> Iterator[Arrays]:
    """For each step, the model's outputs and draws: of the first alone, and then in batches."""
    with_draws = copy.deepcopy(model)
    draws = [name for node in model.graph.node for name in node.output if name.startswith(DRAW)]
    with_draws.graph.output.extend(onnx.ValueInfoProto(name=name) for name in draws)
    session = open_session(with_draws.SerializeToString())
    names = [output.name for output in with_draws.graph.output]
    blank = {port.name: _zeros(port) for port in model.graph.input}
    for batch in [steps[:1], *batched(steps[1:], _BATCH)]:
        offered = concatenate([blank | _inputs(step) for step in batch])
        offered = per_decision_inputs(offered, repeats_actions=True)
        outputs = session.run(names, {x.name: offered[x.name] for x in model.graph.input})
        for row in range(len(batch)):
            yield {name: x[row : row + 1] for name, x in zip(names, outputs, strict=True)}


def _zeros(port: onnx.ValueInfoProto) -> Array:
    shape, dtype = shape_and_type(port)
    return np.zeros((1, *shape), dtype)


def _inputs(step: Step) -> Arrays:
    state = {STATE + k: np.zeros_like(x) if step.is_first else x for k, x in step.state.items()}
    return step.observation | state | {TASK: np.array([step.task or 0], np.int64)}


def _recording(
    policy: BatchPolicy, task: int | None, spaces: Spaces, steps: list[Step]
) -> BatchPolicy:
    """The policy for one episode, which adds its inputs to `steps`."""
    if not isinstance(policy, JointPolicy):
        return _RecordingPolicy(policy, task, steps)
    return JointPolicy(
        [
            (own, _RecordingPolicy(inner, task, steps) if own.spaces is spaces else inner)
            for own, inner in policy.policies
        ]
    )


class _RecordingPolicy:
    def __init__(self, policy: BatchPolicy, task: int | None, steps: list[Step]) -> None:
        if task is not None and isinstance(policy, MultiTaskPolicy):
            policy = policy.for_task(task)
        self._policy, self._task, self._steps, self._is_first = policy, task, steps, True

    def initial_state(self, batch: int) -> Arrays:
        return self._policy.initial_state(batch)

    def act(
        self, observation: Arrays, state: Arrays, rng: np.random.Generator, deterministic: bool
    ) -> tuple[Array, Arrays]:
        for row in range(len(next(iter(observation.values())))):
            seen, remembered = cut(observation, [row]), cut(state, [row])
            self._steps.append(Step(self._policy, seen, remembered, self._task, self._is_first))
        self._is_first = False
        return self._policy.act(observation, state, rng, deterministic)


class _RepeatedDraws:
    """A generator that repeats a model's draws, passing over those that are not asked for."""

    def __init__(self, outputs: Arrays) -> None:
        self._left = iter(outputs.items())

    def standard_normal(self, size: tuple[int, ...], dtype: object = None) -> Array:
        return self._next("normal", size)

    def random(self, size: tuple[int, ...]) -> Array:
        return self._next("uniform", size)

    def gumbel(self, size: tuple[int, ...]) -> Array:
        return self._next("gumbel", size)

    def _next(self, distribution: str, size: tuple[int, ...]) -> Array:
        for name, numbers in self._left:
            if name.startswith(f"{DRAW}{distribution}.") and numbers.shape == size:
                return numbers
        raise RollyardError(
            "The ONNX model does not sample as the snapshot does, so it is not kept."
        )
