"""Finds out that a simulator allows only one instance, and whether a run can do with one."""

import contextlib
import logging

from rollyard.agents.capabilities import StepsOwnEnvs
from rollyard.core.errors import EnvError, InputError
from rollyard.core.seeds import Purpose, episode_seed
from rollyard.envs.factory import Factory
from rollyard.envs.vec_env import open_vec_env
from rollyard.tasks.config.run_config import RunConfig
from rollyard.tasks.jobs.watchdog import Watchdog
from rollyard.tasks.players.fixed_players import factory_of

logger = logging.getLogger(__name__)
_STEPS_THAT_PLAY = ("prefill", "train", "evaluate", "rollout")


def with_finding(config: RunConfig, is_single: bool | None) -> RunConfig:
    """The config with what an environment check has found, unless the user has said otherwise."""
    if not is_single or config.env.single_instance is not None:
        return config
    env = config.env.model_copy(update={"single_instance": True})
    return config.model_copy(update={"env": env})


def diagnosed(config: RunConfig, version: int, error: EnvError | InputError) -> RunConfig:
    """After two environments have failed together, return the config for using one at a time.

    Raises `error` if their number was not the cause.
    """
    factory, name = factory_of(config.env, version), config.env.id
    with Watchdog(config.stall_seconds, "Trying one environment at a time"):
        if config.env.single_instance is not None or not (refusal := _failure(factory, 2)):
            raise error
        if isinstance(alone := _failure(factory, 1), InputError):  # it was built for its spaces
            raise InputError(
                f"{name} was built once and closed, but cannot be built again. Release all that "
                f"it holds in close(). {alone}"
            )
        if alone:
            raise error
    single, cause = with_finding(config, True), str(refusal).splitlines()[-1]
    if obstacle := _obstacle(single):
        advice = " If the limit is one in each process, set env.parallel=process instead."
        raise InputError(
            f"{name} allows one instance at a time. {obstacle}"
            f"{advice * (config.env.parallel != 'process' and not config.env.python)} "
            f"A second one failed with: {cause}"
        )
    logger.info("%s allows one instance at a time, so the steps take turns with it.", name)
    return single


def require_fit(config: RunConfig) -> None:
    if config.env.single_instance and (obstacle := _obstacle(config)):
        raise InputError(f"env.single_instance: the run would need a second instance. {obstacle}")


def _failure(factory: Factory, count: int) -> EnvError | InputError | None:
    """The error of opening and resetting that many environments, if there is one."""
    try:
        with contextlib.ExitStack() as stack:
            for _ in range(count):
                envs = stack.enter_context(open_vec_env(factory, 1))
                envs.reset([episode_seed(0, Purpose.EVALUATE, "trial")])
    except (EnvError, InputError) as error:
        return error
    return None


def _obstacle(config: RunConfig) -> str | None:
    """What would need a second instance, or one in a second process."""
    if config.env.count > 1 and not Factory.of(config.env).is_batched:
        return "Set env.count=1."
    if config.evaluator or isinstance(config.agent, StepsOwnEnvs):
        return f"Choose an agent other than {config.agent.kind}, which opens several."
    if config.train.actors.count:
        return "Remove train.actors."
    for step in _STEPS_THAT_PLAY:
        placed = getattr(config, step)
        if placed.resources.ranks or placed.resources.nodes:
            return f"Remove {step}.resources.{'ranks' if placed.resources.ranks else 'nodes'}."
    jobs = [set(placement.steps) for placement in config.placements()]
    if any(job & {*_STEPS_THAT_PLAY} and not job >= {*_STEPS_THAT_PLAY} for job in jobs):
        return "Give prefill, train, evaluate and rollout the same pool and resources, or none."
    return None
