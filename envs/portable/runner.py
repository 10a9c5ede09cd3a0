"""Steps one environment, adds up its episode's return and metrics, and explains its errors."""

from __future__ import annotations

import copy
import logging
import math
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from ...core.errors import EnvError, InputError, NonFiniteError, RollyardError
from . import mistakes
from .builder import Env, EnvBuilder
from .env_variables import Redactor
from .file_accesses import Accesses
from .goals import goal_outcomes
from .instance import Instance
from .mask_sources import MaskSetting
from .nesting import look_up
from .normalizers import REWARD
from .seating import SeatSettings
from .serialization import describe

if TYPE_CHECKING:
    from ...core.protocols import Array, Outcome, State

logger = logging.getLogger(__name__)
T = TypeVar("T")
Step = tuple[Any, float, bool, bool, int]
"""The unchecked observation, the reward, terminated, truncated and the frames."""
Call = tuple[str, Sequence[Any]]
"""The name of one of the environment's own methods, and its arguments."""


class RunnerSettings(NamedTuple):
    """The parts of `EnvConfig` that a runner needs, as values that any interpreter can read."""

    arguments: list[dict[str, Any]]
    """The environment's and then each wrapper's, with variables and paths resolved."""
    time_limit: int | None
    action_repeat: int
    metrics: dict[str, tuple[str, float | None]]
    """For each `info` key, its `reduce` and its `missing`."""
    lives: str | None
    restore: str
    render: bool
    kept_normalizers: list[str]
    normalized_rewards: bool
    redactor: Redactor
    action_mask: MaskSetting
    seats: SeatSettings


class EnvSpaces(NamedTuple):
    """The parts of `Spaces` that only a built environment can tell."""

    observation: Any
    action: Any
    tasks: int | None
    removed_wrappers: dict[str, list[str]]
    kept_normalizers: list[str]
    action_mask: MaskSetting
    agents: dict[str, Any] | None = None


class EpisodePosition(NamedTuple):
    """The place in an episode that an error message names."""

    env_id: str
    task: int | None
    seed: int
    frames: int

    def __str__(self) -> str:
        name = self.env_id + ("" if self.task is None else f", task {self.task}")
        return f"{name}, at frame {self.frames} of the episode with seed {self.seed}"


class DueCalls:
    """Hooks' calls that a new environment has to repeat. The last wait for `times` of a replay."""

    def __init__(self, calls: Sequence[Call] = (), times: Sequence[int] = ()) -> None:
        self.waiting = list(zip([*[-1] * (len(calls) - len(times)), *times], calls))

    def take(self, now: float) -> Iterator[Call]:
        """At -1, these are the calls from before the episode."""
        while self.waiting and self.waiting[0][0] <= now:
            yield self.waiting.pop(0)[1]


class EnvRunner:
    """One environment of a `VecEnv`, which documents the methods of the same names."""

    def __init__(self, builder: EnvBuilder, settings: RunnerSettings) -> None:
        self._id, self._settings = builder.name, settings
        self._repeat = settings.action_repeat
        self._reads_info = bool(settings.metrics or settings.lives)
        options = settings.time_limit, settings.render, settings.kept_normalizers
        try:
            self._instance = Instance(
                builder, settings.arguments, *options, settings.action_mask, settings.seats
            )
        except InputError as error:
            raise InputError(settings.redactor(str(error))) from None
        self._is_metered = REWARD in self._instance.layers.kept
        self._saves_state = settings.restore == "auto" and self._instance.layers.can_save_state()
        self._task: int | None = None
        self._can_render: bool | None = None
        self._lives: float | None
        self._has_lost_life: bool
        self._call_frames: list[int]  # where this episode has had a `call`
        self._due_calls = DueCalls()
        self._begin_episode(seed=0)

    @property
    def env(self) -> Env:
        return self._instance.env

    def spaces(self) -> EnvSpaces:
        layers = self._instance.layers
        observation = getattr(self.env, "observation_space", None)
        action = getattr(self.env, "action_space", None)
        mask, agents = self._instance.action_mask, layers.joint.agents() if layers.joint else None
        wrappers = layers.removed, layers.kept
        return EnvSpaces(observation, action, layers.tasks(), *wrappers, mask, agents)

    def described_spaces(self) -> EnvSpaces:
        """The spaces as plain values, for another interpreter."""
        found = self.spaces()
        return found._replace(
            observation=describe(found.observation), action=describe(found.action)
        )

    def time_limit(self) -> int | None:
        return self._instance.layers.time_limit()

    def set_task(self, task: int | None) -> None:
        self._task, self._ended = task, False  # the last episode could not be replayed in it

    def renew(self) -> str | None:
        """Returns the attribute, if any, for which a slow environment had to be built again."""
        if self._settings.restore == "reset":  # it may be hardware
            return None
        return self._guarded(self._instance.renew)

    def reset(self, seed: int) -> Any:
        self._begin_episode(seed)
        options: Any = {} if self._task is None else {"options": {"task": self._task}}
        try:
            observation = self._instance.reset({"seed": seed, **options})
            if self._is_metered:
                self._instance.layers.metered_reward()  # a wrapper may take steps as it resets
            return observation
        except (Exception, SystemExit) as error:
            raise self._explained(error) from None

    def step(self, action: Array) -> Step:
        if self._due_calls.waiting:
            self.make_due_calls(self._frames)
        total, frames = 0.0, 0
        try:
            while True:
                frames += 1
                given = action.copy() if action.ndim else action  # it may be changed in place
                observation, reward, terminated, truncated, info = self._instance.step(given)
                total += reward if type(reward) is float else float(np.asarray(reward).item())
                if self._reads_info:
                    self._read_info(info)
                if terminated or truncated:
                    if isinstance(terminated or truncated, dict):
                        raise EnvError(mistakes.misplaced_info(self._instance.layers.all))
                    break
                if frames == self._repeat:
                    break
            if not math.isfinite(total):
                raise NonFiniteError(f"the reward is {total}")
        except (Exception, SystemExit) as error:
            self._frames += frames
            raise self._explained(error) from None
        self._frames += frames
        if self._is_metered:
            self._reward += (raw := self._instance.layers.metered_reward())
            total = total if self._settings.normalized_rewards else raw
        else:
            self._reward += total
        self._ended = terminated or truncated
        return observation, total, bool(terminated), bool(truncated), frames

    def outcome(self) -> Outcome:
        joint = self._instance.layers.joint
        return {
            "seed": self._seed,
            "reward": self._reward,
            "frames": self._frames,
            "metrics": {**self._metrics.reduced(), **(joint.scores() if joint else {})},
        }

    def take_lost_life(self) -> bool:
        has_lost, self._has_lost_life = self._has_lost_life, False
        return has_lost

    def goal_outcomes(self, achieved: Array, desired: Array) -> tuple[Array, Array | None]:
        if not self._instance.has_been_reset:  # which may set what the methods read
            self.reset(seed=3)  # not one of training's
        return self._guarded(lambda: goal_outcomes(self._instance.layers.all, achieved, desired))

    def call(self, method: str, arguments: Sequence[Any]) -> Any:
        if not self._instance.has_been_reset:  # which may set what the method reads
            self.reset(seed=3)  # not one of training's
        layers = self._instance.layers
        offered = layers.joint.simulator_layers if layers.joint else layers.all
        owner = next((x for x in offered if hasattr(x, method)), None)
        if not callable(found := getattr(owner, method, None)):
            raise EnvError(f"{self._id} has no method {method}.")
        result = self._guarded(lambda: found(*copy.deepcopy(arguments)))
        self._call_frames.append(self._frames)
        return result

    def repeat_calls(self, calls: Sequence[Call], frames: Sequence[int]) -> None:
        """Makes the calls of earlier episodes. The last ones wait for these frames of a replay."""
        self._due_calls = DueCalls(calls, frames)
        self.make_due_calls(-1)

    def make_due_calls(self, frame: float = math.inf) -> None:
        for call in self._due_calls.take(frame):
            self.call(*call)

    def position(self) -> EpisodePosition:
        return EpisodePosition(self._id, self._task, self._seed, self._frames)

    def state(self) -> State:
        layers = self._instance.layers
        return {
            "seed": self._seed,
            "frames": self._frames,
            "reward": self._reward,
            "info": dict(self._metrics.totals),
            "lives": self._lives,
            **({"call_frames": list(self._call_frames)} if self._call_frames else {}),
            "env": self._guarded(layers.get_state) if self._saves_state else None,
            "ended": bool(self._ended),
            "attributes": self.changed_attributes(),
            "draws_unseeded": self._instance.draws_unseeded(),
        }

    def restore(self, state: State) -> bool:
        if not self._saves_state or state["env"] is None:
            return False
        self.make_due_calls()  # first, since the state may hold what they did
        self.reset(state["seed"])
        self._guarded(lambda: self._instance.layers.set_state(state["env"]))
        self._frames, self._reward = state["frames"], state["reward"]
        self._metrics.totals, self._lives = dict(state["info"]), state.get("lives")
        return True

    def changed_attributes(self) -> dict[str, int]:
        return {} if self._saves_state else self._instance.changed_attributes()

    def accesses(self) -> Accesses:
        return self._instance.accesses()

    def outdated_files(self) -> list[str]:
        return self._instance.outdated_files()

    def can_render(self) -> bool:
        """Tries it once, which also loads the graphics libraries."""
        if self._can_render is None and self.env.render_mode == "rgb_array":
            self.reset(seed=3)  # not one of training's
            self._can_render = self.render()[0] is not None
        return bool(self._can_render)

    def render(self) -> tuple[Array | None, float]:
        rate = (self.env.metadata.get("render_fps") or 30) / self._repeat
        picture: Any = self._guarded(self.env.render)
        # Only a contiguous array leaves a subprocess through shared memory.
        return None if picture is None else np.asarray(picture, order="C"), rate

    def close(self) -> None:
        try:
            self._instance.close()
        except (Exception, SystemExit) as error:  # the work is done, and must not be lost over this
            logger.warning("Closing the environment failed. %s", self._explained(error))

    def _begin_episode(self, seed: int) -> None:
        self._seed, self._frames, self._reward, self._ended = seed, 0, 0.0, False
        self._metrics = EpisodeMetrics(self._settings.metrics)
        self._lives, self._has_lost_life = None, False
        self._call_frames = []

    def _read_info(self, info: Mapping[str, Any]) -> None:
        self._metrics.add(info)
        if key := self._settings.lives:
            if (lives := look_up(info, key)) is None:
                raise EnvError(f"env.lives names {key}, which is not in the step's info")
            self._has_lost_life |= self._lives is not None and float(lives) < self._lives
            self._lives = float(lives)

    def _guarded(self, call: Callable[[], T]) -> T:
        try:
            return call()
        except (Exception, SystemExit) as error:
            raise self._explained(error) from None

    def _explained(self, error: BaseException) -> RollyardError:
        if isinstance(error, (EnvError, NonFiniteError)):
            return type(error)(f"In {self.position()}: {str(error).removesuffix('.')}.")
        if isinstance(error, RollyardError):
            return error
        if mistake := mistakes.behind(error, self._instance.layers.all):
            return self._explained(EnvError(mistake))
        trace = self._settings.redactor(format_trace(error))
        return EnvError(f"The environment raised in {self.position()}:\n{trace}")


class EpisodeMetrics:
    """Reduces the `info` values that `env.metrics` names to one number each for an episode."""

    def __init__(self, metrics: Mapping[str, tuple[str, float | None]]) -> None:
        self._metrics = metrics
        self.totals: dict[str, dict[str, float]] = {}

    def add(self, info: Mapping[str, Any]) -> None:
        """Counts one frame. A key that is absent, None or NaN was not measured in it."""
        for key in self._metrics:
            if not math.isnan(value := _number_in(info, key)):
                old = self.totals.get(key, {"sum": 0, "count": 0, "max": value, "min": value})
                self.totals[key] = {
                    "last": value,
                    "sum": old["sum"] + value,
                    "count": old["count"] + 1,
                    "max": max(old["max"], value),
                    "min": min(old["min"], value),
                }

    def reduced(self) -> dict[str, float]:
        values = {}
        for key, (reduce, missing) in self._metrics.items():
            if totals := self.totals.get(key):
                value = totals["sum"] / totals["count"] if reduce == "mean" else totals[reduce]
                if not math.isnan(value):  # as the sum of inf and -inf is
                    values[key] = value
            elif missing is not None:
                values[key] = missing
        return values


def _number_in(info: Mapping[str, Any], key: str) -> float:
    if (value := look_up(info, key)) is None:
        return math.nan
    try:
        return float(np.asarray(value).item())
    except (TypeError, ValueError):
        kind = type(value).__name__
        raise EnvError(f"env.metrics needs a number in info[{key!r}], not a {kind}") from None


def format_trace(error: BaseException) -> str:
    return "".join(traceback.format_exception(type(error), error, error.__traceback__)).rstrip()
