"""Plays a batched simulator's episodes in fixed blocks, each as one batch.

The environments of a batch may share one generator, so an episode may depend on the others in its
batch. Its number therefore fixes its block, and every block starts in a newly built simulator. An
environment contributes its first episode, however long that takes, so short ones are not favoured.
"""

import bisect
import contextlib
import functools
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar, cast

import numpy as np

from rollyard.core.protocols import Array, Arrays, BatchPolicy, Episode, Outcome
from rollyard.core.seeds import Purpose, episode_seed, generator, purpose_of
from rollyard.envs.factory import Factory
from rollyard.envs.observations import concatenate
from rollyard.envs.player import ATTEMPTS, EpisodeSpec, Player
from rollyard.envs.portable import file_accesses
from rollyard.envs.spaces import Spaces
from rollyard.envs.vec_env import BatchedVecEnv, CrashError, open_training_envs

logger = logging.getLogger(__name__)
T = TypeVar("T")
_BOUNDS = (0, 1, 10, 20, 50, 100)
"""No block crosses these, or a multiple of the last, so few episodes are played unasked. The first
episode is alone, so that its seed and actions can be replayed to notice a changed environment."""
_MOST_IMAGES = 8  # more would go through Keras, whose rounding depends on the back end
_TRIAL_SEEDS, _TRIAL_STEPS, _TRIAL_ENVS = 4, 10, 9


class Block(NamedTuple):
    """Consecutive episodes that are played as one batch."""

    seed: int
    first: int
    """The number of the episode in the first environment."""
    size: int


class BlockPlayer:
    """Holds the batched simulator for blocks, which it opens when the first one is played."""

    def __init__(
        self, factory: Factory, spaces: Spaces, random: BatchPolicy, on_step: Callable[[], None]
    ) -> None:
        """`random` acts in the environments whose episodes have ended."""
        unsaved = factory.config.model_copy(update={"restore": "reset"})
        self._factory, self._spaces = replace(factory, config=unsaved), spaces
        self._random, self._on_step = random, on_step
        self._resources = contextlib.ExitStack()
        self._envs: BatchedVecEnv | None = None

    def block_of(self, spec: EpisodeSpec) -> Block | None:
        """The episode's block, or None if it is played in a simulator of its own."""
        if not spec.number or self._width == 1:
            return None
        base, place = spec.number - spec.number % _BOUNDS[-1], spec.number % _BOUNDS[-1]
        bounds = (0, _BOUNDS[-1]) if base else _BOUNDS
        after = bisect.bisect(bounds, place)
        first = spec.number - (place - bounds[after - 1]) % self._width
        size = min(self._width, base + bounds[after] - first)
        return Block(episode_seed(spec.series, purpose_of(spec.seed), "block", first), first, size)

    def play(self, player: Player, block: Block, specs: Sequence[EpisodeSpec]) -> list[Episode]:
        """Some episodes of one block. Raises CrashError if the simulator keeps crashing."""
        return _retried(lambda: self.play_in(self._renewed(block.size), player, block, specs))

    def play_in(
        self, envs: BatchedVecEnv, player: Player, block: Block, specs: Sequence[EpisodeSpec]
    ) -> list[Episode]:
        """`envs` is newly built. The specs have one `max_frames`, which caps the whole block."""
        rows = np.array([spec.number - block.first for spec in specs])
        is_recorded = np.zeros(block.size, bool)
        is_recorded[rows] = [player.record or spec.record for spec in specs]
        live = _LiveBlock(envs, player, self._random, block.seed, is_recorded)
        for left in reversed(range(player.cap_of(specs[0]))):
            live.step(is_last=not left)
            if live.is_over[rows].all():
                break
        return [live.episode(row) for row in rows.tolist()]

    def accesses(self) -> file_accesses.Accesses:
        return file_accesses.merged([self._envs.accesses()] if self._envs else [])

    def close(self) -> None:
        self._envs = None
        self._resources.close()

    @functools.cached_property
    def _width(self) -> int:
        """The most episodes in a block."""
        config = self._factory.config
        width = min(config.count, _MOST_IMAGES) if self._spaces.images else config.count
        try:
            shared = width > 1 and _retried(lambda: self._shared_draw(min(width, _TRIAL_ENVS)))
        except CrashError:
            logger.warning(
                "%s keeps crashing in a batch, so it plays one episode at a time.", config.id
            )
            return 1
        if shared:
            logger.info(
                "%s draws its %s once for a whole batch, so each episode is played in a simulator "
                "of its own.",
                *(config.id, shared),
            )
            return 1
        return width

    def _shared_draw(self, count: int) -> str | None:
        """Names a value that varies with the seed, but never between a batch's environments.

        The episodes of a block would not be independent then, and their interval too narrow.
        """
        envs = self._renewed(count)
        trials = [self._trial(envs, number) for number in range(_TRIAL_SEEDS)]
        length = min(map(len, trials))
        for name in trials[0][0]:
            # [seed, time, env, ...]
            values = np.array([[step[name] for step in trial[:length]] for trial in trials])
            is_shared = (values == values[:, :, :1]).all(axis=(0, 1, 2))
            if (is_shared & (values != values[:1]).any(axis=(0, 1, 2))).any():
                return name
        return None

    def _trial(self, envs: BatchedVecEnv, number: int) -> list[Arrays]:
        """The first steps from one seed. Masks permitting, all environments act alike."""
        observation = envs.reset(episode_seed(0, Purpose.EVALUATE, "trial", number))
        everyone = np.arange(envs.num_envs)
        steps = [_rows(observation, everyone) | {"reward": np.zeros(envs.num_envs)}]
        for time in range(_TRIAL_STEPS):
            self._on_step()
            chosen = [
                self._random.act(_rows(observation, row), {}, generator(time), False)[0]
                for row in everyone[:, None]
            ]
            step = envs.step(self._spaces.actions.to_env(np.concatenate(chosen)))
            observation = step.observation
            steps.append(_rows(observation | {"reward": step.reward}, everyone))
            if step.outcomes:
                break
        return steps

    def _renewed(self, count: int) -> BatchedVecEnv:
        if self._envs:
            self._envs.renew(count)
        else:
            opened = self._resources.enter_context(open_training_envs(self._factory, count))
            self._envs = cast(BatchedVecEnv, opened)
        self._on_step()
        return self._envs


class _LiveBlock:
    """A block that is being played. The policy sees only the episodes that go on."""

    def __init__(
        self,
        envs: BatchedVecEnv,
        player: Player,
        random: BatchPolicy,
        seed: int,
        is_recorded: Array,
    ) -> None:
        self._envs, self._player, self._random, self._seed = envs, player, random, seed
        self._live = np.arange(len(is_recorded))
        self.is_over = np.zeros(len(is_recorded), bool)
        self._rng, self._idle_rng = generator(seed, "act"), generator(seed, "idle")
        self._memory = player.policy.initial_state(len(is_recorded))
        self._noted = getattr(player.policy, "noted", ())
        self._observation = envs.reset(seed)
        self._is_recorded, self._first = is_recorded, _rows(self._observation, self._live)
        self._steps: list[Arrays] = []
        self._owners: list[Array] = []  # the environment of each row of `_steps`
        self._ends: dict[int, tuple[Outcome, bool]] = {}

    def step(self, is_last: bool) -> None:
        actions, live = self._act(), self._live
        step = self._envs.step(actions)
        self._observation = step.following or step.observation
        ended = step.terminated | step.truncated
        if (is_kept := self._is_recorded[live]).any():
            truncated = step.truncated | ~ended if is_last else step.truncated
            flags = {"terminated": step.terminated, "truncated": truncated}
            columns = step.observation | {"action": actions, "reward": step.reward} | flags
            notes = {key: self._memory[key][is_kept] for key in self._noted}
            self._owners.append(live[is_kept])
            self._steps.append(_rows(columns, self._owners[-1]) | notes)
        if step.outcomes:
            self._end(np.flatnonzero(ended), step.outcomes, is_capped=False)
        if is_last:
            self._end(self._live, self._envs.take_outcomes(self._live), is_capped=True)

    def episode(self, row: int) -> Episode:
        """Its seed is the block's plus its row, as Gymnasium and envpool seed a batch."""
        outcome, is_capped = self._ends[row]
        outcome["seed"] = self._seed + row
        episode = Episode(outcome=outcome, capped=is_capped)
        if self._is_recorded[row]:
            owners, columns = self._recording
            steps = _rows(columns, owners == row)
            episode["steps"] = steps | concatenate([_rows(self._first, np.array([row])), steps])
        return episode

    @functools.cached_property
    def _recording(self) -> tuple[Array, Arrays]:
        steps, self._steps = self._steps, []
        return np.concatenate(self._owners), concatenate(steps)

    def _act(self) -> Array:
        """The actions `[env, ...]` of the whole batch, in the environment's own space."""
        player, seen = self._player, _rows(self._observation, self._live)
        player.on_step()
        chosen, self._memory = player.policy.act(
            seen, self._memory, self._rng, player.deterministic
        )
        if len(chosen) == len(self.is_over):
            return player.spaces.actions.to_env(chosen)
        idle = self._random.act(self._observation, {}, self._idle_rng, False)[0]
        actions = player.spaces.actions.to_env(idle)
        actions[self._live] = player.spaces.actions.to_env(chosen)
        return actions

    def _end(self, rows: Array, outcomes: list[Outcome], is_capped: bool) -> None:
        for row, outcome in zip(rows.tolist(), outcomes, strict=True):
            self._ends.setdefault(row, (outcome, is_capped))
        self.is_over[rows] = True
        goes_on = ~self.is_over[self._live]
        self._live, self._memory = self._live[goes_on], _rows(self._memory, goes_on)


def _retried(attempt: Callable[[], T]) -> T:
    for _ in range(ATTEMPTS - 1):
        with contextlib.suppress(CrashError):
            return attempt()
    return attempt()


def _rows(batch: Arrays, rows: Array) -> Arrays:
    """A copy of some rows, by their indices or a mask."""
    return {name: values[rows] for name, values in batch.items()}
