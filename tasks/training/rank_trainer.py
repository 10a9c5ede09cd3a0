"""One rank's share of training: a trainer like every other rank's, and its own environments."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from rollyard.agents.capabilities import StepsOwnEnvs, Workers, preload, relabels_goals
from rollyard.core.errors import InputError
from rollyard.core.protocols import (
    Arrays,
    Experience,
    ExperienceSource,
    RelabelsGoals,
    State,
    TakesDemonstrations,
)
from rollyard.envs.batch_collector import BatchCollector
from rollyard.envs.collector import Collector
from rollyard.envs.goals import ask_for_outcomes
from rollyard.envs.portable.runner import Call
from rollyard.envs.vec_env import BatchedVecEnv, VecEnv, open_training_envs, open_vec_env
from rollyard.tasks.distributed.mpi.collector import RankBatchCollector, RankCollector
from rollyard.tasks.jobs.context import StepContext
from rollyard.tasks.players.fixed_players import factory_of
from rollyard.tasks.records import array_trees
from rollyard.tasks.records.commits import sha256

if TYPE_CHECKING:
    from rollyard.tasks.distributed.actors.experience import ActorExperience


class RankTrainer:
    def __init__(
        self, context: StepContext, run: str, step: int, actors: ExperienceSource | None = None
    ) -> None:
        config = context.config
        preload(config.agent)
        self._context = context
        experience: Any = actors or _experience(context, run, step)
        self.collector: ExperienceSource = experience
        self.trainer = config.agent.trainer(context.spaces, experience, config.seed, config.steps)
        if hasattr(self.trainer, "close"):
            context.resources.callback(self.trainer.close)
        # Goals' rewards are computed apart, so that no episode is disturbed.
        self._needs_spare_env = bool(actors) or (
            relabels_goals(config.agent) and not config.env.single_instance
        )
        if relabels_goals(config.agent):
            envs = self._spare_env if self._needs_spare_env else experience.envs
            ask = functools.partial(ask_for_outcomes, envs)
            cast(RelabelsGoals, self.trainer).compute_outcomes = ask

    def prefill(self, episodes: list[State], are_demonstrations: bool) -> None:
        for played in episodes:
            episode = played["steps"]
            if played.get("capped") and isinstance(self.trainer, TakesDemonstrations):
                episode = episode | {"capped": np.array(True)}
            if are_demonstrations and isinstance(self.trainer, TakesDemonstrations):
                self.trainer.add_demonstration(episode)
            else:
                self.trainer.prefill(episode)
            self._context.tick()

    def imitate(self) -> None:
        if isinstance(self.trainer, TakesDemonstrations):
            self.trainer.imitate(self._context.tick)

    def load(self, weights: Arrays, state: State | None) -> None:
        self.trainer.load(weights, state)

    def call_envs(self, method: str, arguments: Sequence[Any]) -> list[Any] | None:
        """Actors make the call before their next batch, and give no results."""
        if self._needs_spare_env:
            self._spare_env.call(method, arguments)
        return self._own_envs().call(method, arguments)

    def restore_episodes(self, state: State, calls: Sequence[Call]) -> set[str]:
        """`calls` are those that `call_envs` had been given when the state was saved."""
        if calls and self._needs_spare_env:
            self._spare_env.repeat_calls(calls, [{}])
        if calls:
            own = self._context.communicator.share(len(state["lanes"]))
            self._own_envs().repeat_calls(calls, [state["lanes"][index] for index in own])
        return self.collector.load(state, self._context.tick)

    def follow_advance(self) -> None:
        """Does on a follower what the train step does on the leader."""
        if self.trainer.advance(self._never_pause) is not None:
            self.collector.take_outcomes()

    def state(self) -> State:
        return {"trainer": self.trainer.state(), "experience": self.collector.state()}

    def weights_sha256(self) -> str:
        return sha256(array_trees.pack_arrays(self.trainer.weights()))

    @functools.cached_property
    def _spare_env(self) -> VecEnv:
        """It gives goals' rewards, and shows a hook's mistake before an actor would meet it."""
        factory = factory_of(self._context.config.env, self._context.spaces.version)
        return self._context.resources.enter_context(open_vec_env(factory, 1))

    def _own_envs(self) -> "VecEnv | BatchedVecEnv | ActorExperience":
        if isinstance(self.collector, Collector | BatchCollector):
            return self.collector.envs
        if isinstance(self._context.config.agent, StepsOwnEnvs):
            raise InputError("call_envs cannot reach the environments that an agent steps itself.")
        return cast("ActorExperience", self.collector)

    def _never_pause(self) -> bool:
        self._context.beat()
        return False


def _experience(context: StepContext, run: str, step: int) -> Experience:
    env, communicator = context.config.env, context.communicator
    if isinstance(agent := context.config.agent, StepsOwnEnvs):
        given = context.config.train.resources
        workers = Workers(given.env_runners or 0, given.learners or 0, given.gpus)
        return agent.own_experience(env, context.spaces, step, workers)
    count = len(communicator.share(env.count))
    factory = factory_of(env, context.spaces.version).for_learning()
    envs: Any = context.resources.enter_context(open_training_envs(factory, count, context.beat))
    envs.require_spaces(context.spaces, f"the run {run}")
    arguments, is_shared = (context.config.seed, step, communicator), communicator.size > 1
    if factory.is_batched:
        return (RankBatchCollector if is_shared else BatchCollector)(envs, *arguments)
    return (RankCollector if is_shared else Collector)(envs, *arguments)
