"""Gives a process the threads and the GPU that its steps ask for, before it loads the agent."""

import logging
import math
import os
import sys
from collections.abc import Iterable

from rollyard.agents.capabilities import StepsOwnEnvs, preload
from rollyard.agents.config import AgentConfig
from rollyard.core import gpus
from rollyard.core.keras_import import has_chosen_threads
from rollyard.core.libraries import THREAD_VARIABLES, set_threads
from rollyard.tasks.config.run_config import RunConfig
from rollyard.tasks.dependencies import provenance
from rollyard.tasks.jobs.context import StepContext
from rollyard.tasks.jobs.job import Job
from rollyard.tasks.runs.run import Run

logger = logging.getLogger(__name__)


def prepare_job(job: Job) -> None:
    """Does for a job on a pool what `RunPlan.prepare_process` does for the parent."""
    if "train" in job.steps and not job.ranks("train"):
        choose_threads(job.config, job.run)
    section = getattr(job.config, job.steps[0]) if job.steps else job.config.train.actors
    if section.resources.gpus:  # a pool of plain processes gives every job all of them
        gpus.take_free_gpus(section.resources.gpus)
    for key, library in gpus_of_job(job.config, job.steps, job.actor is not None).items():
        gpus.require_gpu(key, library)


def gpus_of_job(
    config: RunConfig, steps: Iterable[str], is_actor: bool
) -> dict[str, gpus.Library | None]:
    """The keys that ask for a GPU in a job on a pool, each with the library that has to see it."""
    asking = own_gpu_steps(config, steps, pooled=True)
    asking += ["train.actors"] if is_actor and config.train.actors.resources.gpus else []
    return {f"{step}.resources.gpus": _library(step, config.agent) for step in asking}


def choose_threads(config: RunConfig, run: Run | None) -> None:
    """Sets the threads by `train.resources.cpus`, unless a stored run needs its earlier ones."""
    count = math.ceil(config.train.resources.cpus or 0)
    asked = dict.fromkeys(THREAD_VARIABLES, str(count)) if count else {}
    kept = _threads_to_keep(run) if run else None
    if count and kept not in (None, asked):
        logger.info("The run keeps the threads that it has trained with, to stay exact.")
    wanted = asked if kept is None else kept
    if not has_chosen_threads():
        set_threads(wanted)
    elif not wanted.items() <= os.environ.items():
        logger.warning("This process has loaded Keras before, so its threads stay as they are.")
    if count and isinstance(config.agent, StepsOwnEnvs) and "OMP_NUM_THREADS" not in os.environ:
        preload(config.agent)
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(count)


def _threads_to_keep(run: Run) -> dict[str, str] | None:
    """Sums round differently for each number of threads. None if the run cannot stay exact."""
    if run.state.inexact or not (checkpoint := run.newest_checkpoint()):
        return None
    then, now = checkpoint.machine, provenance.machine()
    if any(then.get(fact) != now.get(fact) for fact in ("CPU", "cores", "ranks")):
        return None
    return {name: then[name] for name in THREAD_VARIABLES if name in then}


def own_gpu_steps(config: RunConfig, steps: Iterable[str], pooled: bool) -> list[str]:
    """The steps that need a GPU in a job's own process. Ranks may be on other hosts."""
    return [step for step in config.gpu_steps(steps, pooled) if not config.ranks(step, pooled)]


def require_gpu(step: str, agent: AgentConfig) -> None:
    gpus.require_gpu(f"{step}.resources.gpus", _library(step, agent))


def require_gpu_on_rank(context: StepContext, step: str) -> None:
    require_gpu(step, context.config.agent)


def _library(step: str, agent: AgentConfig) -> gpus.Library | None:
    """What the agent learns with. In other steps, a GPU serves the environment."""
    if step != "train":
        return None
    preload(agent)
    is_torch = isinstance(agent, StepsOwnEnvs) and "torch" in sys.modules
    return "torch" if is_torch else gpus.loaded_library()
