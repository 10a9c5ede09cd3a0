"""The stages of a scheduled retraining before and after its run: start, check, gate, export."""

import logging

from rollyard.envs.joint_policy import policy_spaces
from rollyard.tasks.config.gate import GateConfig
from rollyard.tasks.config.run_config import RunConfig
from rollyard.tasks.dependencies.env_dependencies import open_env
from rollyard.tasks.evaluation.environments import fitting_spaces
from rollyard.tasks.evaluation.standalone import open_evaluator, playable
from rollyard.tasks.exports.onnx import export_onnx, require_onnx
from rollyard.tasks.players.fixed_players import run_with_pins
from rollyard.tasks.records.commits import commit, find, write_files
from rollyard.tasks.records.model_registry import ONNX, Exported, Model, Version
from rollyard.tasks.records.score_ranges import ScoreRanges
from rollyard.tasks.registry.gate.comparison import Competitor, require_decidable
from rollyard.tasks.registry.gate.gate_env import GateEnv
from rollyard.tasks.registry.promotion import (
    PromotionResult,
    find_candidate,
    first_incumbent,
    promote,
)
from rollyard.tasks.runs.lease import new_id
from rollyard.tasks.runs.lookup import RunIndex
from rollyard.tasks.runs.run import Run

logger = logging.getLogger(__name__)


def warm_start(model: Model, name: str) -> dict[str, str | None]:
    """The config that starts the run from production. A run that has begun keeps its start."""
    if existing := RunIndex(model.store).newest(name):
        return {"init_from": existing.config.init_from}
    return {"init_from": model.ref(model.production)} if model.production else {}


def require_fit(config: RunConfig, model: Model, gate: GateConfig) -> None:
    """Refuses before training what the gate or the export would refuse after it."""
    require_onnx()
    config = run_with_pins(config, model.store)
    rules = config.evaluate.model_copy(update={"env": {}})
    evaluated = config.model_copy(update={"env": config.evaluation_env, "evaluate": rules})
    own = GateEnv("the run", evaluated, fitting_spaces(config))
    gate_env = GateEnv.for_promotion(model, own, gate, is_scheduled=True)
    if gate.env:
        with open_env(config, gate_env.config.env, own.spaces, "Building gate.env") as (envs, _):
            envs.spaces.require_same(own.spaces, "the policy")
    if model.production:
        production = Competitor.of_version(model, model.production)
        require_decidable(gate.for_a_later_version(), gate_env.config, production.extremes)
    else:
        first_incumbent(gate, gate_env, model.store, trust=False)
        require_decidable(gate, gate_env.config, ScoreRanges())


def judge(run: Run, model: Model, gate: GateConfig) -> PromotionResult:
    """Submits the run's best snapshot to the gate, which plays on the run's own, present data."""
    model.log.refresh()
    result = promote(find_candidate(run.name, model.store, False), model, gate, unattended=True)
    logger.info("The verdict is %s. %s", result.decision.verdict, result.decision.reason)
    return result


def export(model: Model, version: Version) -> str | None:
    """Exports the version as ONNX unless that has been done, and returns the file's URI."""
    if len(policy_spaces(playable(model.snapshot(version)).spaces)) > 1:
        logger.info("Each type of agent has its own ONNX model. Export them with --agent.")
        return None
    folder = model.export_folder(version)
    if not (stored := find(folder, Exported)):
        with open_evaluator(model.ref(version), model.store, [], None, False) as evaluator:
            contents = {ONNX: export_onnx(evaluator).model}
        stored = commit(folder, Exported(files=write_files(folder, contents, new_id())))
    return (folder / stored.manifest.files[ONNX].path).uri
