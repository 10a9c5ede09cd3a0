"""Steps a batched simulator, adds up its episodes' returns and metrics, and explains its errors."""

import copy
import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorWrapper

from rollyard.core.errors import EnvError, InputError, NonFiniteError, RollyardError
from rollyard.core.protocols import Array, Arrays, Outcome, State
from rollyard.envs.batched.builder import BatchedBuilder
from rollyard.envs.batched.simulator import BatchStep, info_column
from rollyard.envs.portable import file_accesses
from rollyard.envs.portable.action_rows import ActionRows
from rollyard.envs.portable.instance import accesses_of
from rollyard.envs.portable.runner import EnvSpaces, RunnerSettings, format_trace
from rollyard.envs.portable.source_files import find_sources
from rollyard.envs.portable.unseeded_state import GlobalDraws, has_unseeded_generator

logger = logging.getLogger(__name__)
T = TypeVar("T")


class RunnerStep(NamedTuple):
    """Observations are nested like their space, and unchecked. Every array is `[env, ...]`."""

    observation: Any
    reward: Array
    terminated: Array
    truncated: Array
    is_reset: Array
    """Where the simulator has spent this step on a reset, and ignored the action."""
    following: Any
    """The observations to act on next, if episodes have ended and the next ones have begun."""
    outcomes: list[Outcome]


class BatchRunner:
    """The simulator of a `BatchedVecEnv`. It works on whole arrays, except at an episode's end."""

    def __init__(self, builder: BatchedBuilder, settings: RunnerSettings, count: int) -> None:
        self._builder, self._settings = builder, settings
        self._log = file_accesses.log_of(builder.name, settings.arguments)
        self._draws = GlobalDraws()
        self._build(count)

    def renew(self, count: int) -> None:
        self.close()
        self._build(count)

    def _build(self, count: int) -> None:
        self._count, settings = count, self._settings
        build = functools.partial(
            self._builder.simulator, count=count, limit=settings.time_limit, render=settings.render
        )
        try:
            arguments = copy.deepcopy(settings.arguments)  # which the simulator may change
            self._simulator = self._draws.build(lambda: self._log.build(build, arguments))
        except InputError as error:
            raise InputError(settings.redactor(str(error))) from None
        self._rows = ActionRows.of(self._simulator.action_space)
        self._limit = settings.time_limit if self._simulator.can_reset_some else None
        self._has_been_reset = False
        self._begin(seed=0)

    def spaces(self) -> EnvSpaces:
        simulator, mask = self._simulator, self._settings.action_mask or None
        return EnvSpaces(simulator.observation_space, simulator.action_space, None, {}, [], mask)

    def can_save_state(self) -> bool:
        return self._settings.restore == "auto" and self._simulator.can_save_state()

    def reset(self, seed: int) -> Any:
        self._has_been_reset = True
        self._begin(seed)
        return self._draws.reset(lambda: self._guarded(self._simulator.reset, seed))

    def step(self, actions: Array) -> RunnerStep:
        if self._draws.steps_to_watch:
            return self._draws.step(lambda: self._guarded(self._step, actions))
        return self._guarded(self._step, actions)

    def call(self, method: str, arguments: Sequence[Any]) -> list[Any]:
        """Calls the simulator's own method, or else that of each environment that it holds."""
        if not self._has_been_reset:  # which may set what the method reads
            self.reset(seed=3)  # not one of training's
        env, arguments = self._simulator.env, copy.deepcopy(arguments)
        while not hasattr(env, method) and isinstance(env, VectorWrapper):
            env = env.env
        if callable(found := getattr(env, method, None)):
            return [self._guarded(lambda given: found(*given), arguments)]
        if isinstance(env, SyncVectorEnv | AsyncVectorEnv):
            return list(self._guarded(lambda given: env.call(method, *given), arguments))
        raise EnvError(f"{self._builder.name} has no method {method}.")

    def take_outcomes(self, rows: Array) -> list[Outcome]:
        return self._totals.take(rows, self._seed)

    def render(self, row: int) -> tuple[Array | None, float]:
        env = self._simulator.env
        pictures: Any = self._guarded(lambda env: env.render(), env)
        picture = None if pictures is None or row >= len(pictures) else np.asarray(pictures[row])
        return picture, env.metadata.get("render_fps") or 30

    def position(self) -> str:
        name, steps = self._builder.name, self._steps
        return f"{name}, at step {steps:,} of the batch of {self._count} with seed {self._seed}"

    def state(self) -> State | None:
        """All that `restore` needs, if the simulator can give its own state."""
        if not self.can_save_state():
            return None
        own = {"steps": self._steps, "resetting": self._resetting, "totals": self._totals.arrays}
        return copy.deepcopy(own | {"env": self._guarded(lambda s: s.get_state(), self._simulator)})

    def restore(self, seed: int, state: State) -> None:
        self.reset(seed)
        state = copy.deepcopy(state)
        self._guarded(self._simulator.set_state, state["env"])
        self._steps, self._resetting = state["steps"], state["resetting"]
        self._totals.arrays = state["totals"]

    def draws_unseeded(self) -> bool:
        """Whether the simulator has drawn from a generator that is not its own, or has no seed."""
        return self._draws.seen_since_reset() or has_unseeded_generator(self._simulator.watched())

    def accesses(self) -> file_accesses.Accesses:
        return accesses_of(self._log, find_sources(self._builder))

    def close(self) -> None:
        try:
            self._guarded(lambda env: env.close(), self._simulator.env)
        except RollyardError as error:  # the work is done, and must not be lost over this
            logger.warning("Closing the environment failed. %s", error)

    def _begin(self, seed: int) -> None:
        self._seed, self._steps = seed, 0
        self._resetting = np.zeros(self._count, bool)
        self._totals = _EpisodeTotals(self._count, self._settings.metrics)

    def _step(self, actions: Array) -> RunnerStep:
        self._steps += 1
        step = self._simulator.step(self._rows.nested(actions) if self._rows else actions)
        is_reset, self._resetting = self._resetting, np.zeros(self._count, bool)
        for column in (step.reward, step.terminated, step.truncated):
            column[is_reset] = 0
        if not np.isfinite(step.reward).all():
            index = np.flatnonzero(~np.isfinite(step.reward))[0]
            raise NonFiniteError(f"the reward of environment {index} is {step.reward[index]}")
        self._totals.add(step, ~is_reset)
        ended, truncated = step.terminated | step.truncated, step.truncated
        if self._limit:
            truncated = truncated | (self._totals.arrays["frames"] >= self._limit)
        following, outcomes = None, []
        if (over := ended | truncated).any():
            outcomes = self._totals.take(np.flatnonzero(over), self._seed)
            following = self._simulator.next_episodes(ended, over & ~ended)
            if following is None:
                self._resetting = over
        ends = step.terminated, truncated
        return RunnerStep(step.observation, step.reward, *ends, is_reset, following, outcomes)

    def _guarded(self, function: Callable[[Any], T], argument: Any) -> T:
        try:
            return self._log.call(function, argument)
        except (EnvError, NonFiniteError) as error:
            raise type(error)(f"In {self.position()}: {str(error).removesuffix('.')}.") from None
        except RollyardError:
            raise
        except (Exception, SystemExit) as error:
            trace = self._settings.redactor(format_trace(error))
            raise EnvError(f"The environment raised in {self.position()}:\n{trace}") from None


class _EpisodeTotals:
    """The return, length and metrics so far of each environment's episode, as arrays `[env]`."""

    def __init__(self, count: int, metrics: Mapping[str, tuple[str, float | None]]) -> None:
        self._metrics = metrics
        self.arrays: Arrays = {"reward": np.zeros(count), "frames": np.zeros(count, np.int64)}
        for key, (reduce, _) in metrics.items():
            self.arrays[f"{reduce}:{key}"] = np.zeros(count)
            self.arrays[f"count:{key}"] = np.zeros(count, np.int64)

    def add(self, step: BatchStep, is_frame: Array) -> None:
        self.arrays["reward"] += step.reward
        self.arrays["frames"] += is_frame
        for key, (reduce, _) in self._metrics.items():
            values = info_column(step, key)
            rows = is_frame & ~np.isnan(values)
            total = self.arrays.setdefault(f"{reduce}:{key}", np.zeros(len(rows)))
            count = self.arrays.setdefault(f"count:{key}", np.zeros(len(rows), np.int64))
            with np.errstate(invalid="ignore"):  # the sum of inf and -inf
                combined = _COMBINE[reduce](total, values)
            total[rows] = np.where(count > 0, combined, values)[rows]
            count += rows

    def take(self, rows: Array, seed: int) -> list[Outcome]:
        """The outcomes of episodes that have ended. Their totals start again."""
        pairs = zip(*(self.arrays[key][rows].tolist() for key in ("reward", "frames")), strict=True)
        outcomes = [Outcome(seed=seed, reward=r, frames=n, metrics={}) for r, n in pairs]
        for key, (reduce, missing) in self._metrics.items():
            total, count = self.arrays[f"{reduce}:{key}"][rows], self.arrays[f"count:{key}"][rows]
            values = total / np.maximum(count, 1) if reduce == "mean" else total
            values = np.where(count > 0, values, np.nan if missing is None else missing)
            for row in np.flatnonzero(~np.isnan(values)):
                outcomes[row]["metrics"][key] = values.item(row)
        for array in self.arrays.values():
            array[rows] = 0
        return outcomes


_COMBINE: dict[str, Callable[[Array, Array], Array]] = {
    "last": lambda _, value: value,
    "sum": np.add,
    "mean": np.add,
    "max": np.maximum,
    "min": np.minimum,
}
