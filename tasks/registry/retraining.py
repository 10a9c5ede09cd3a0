"""The stages of a scheduled retraining before and after its run: start, check, gate, export."""

import logging

from rollyard.tasks.config.gate import GateConfig
from rollyard.tasks.config.run_config import RunConfig
from rollyard.tasks.evaluation.callable_policy import find_callable
from rollyard.tasks.evaluation.environments import fitting_spaces
from rollyard.tasks.evaluation.standalone import open_evaluator, playable
from rollyard.tasks.exports.onnx import export_onnx, require_onnx
from rollyard.tasks.records.commits import commit, find, write_files
from rollyard.tasks.records.model_registry import ONNX, Exported, Model, Version
from rollyard.tasks.records.score_ranges import ScoreRanges
from rollyard.tasks.registry.gate import observed_ranges
from rollyard.tasks.registry.gate.comparison import GateEnv, require_decidable
from rollyard.tasks.registry.promotion import PromotionResult, find_candidate, promote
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
    earlier = ScoreRanges()
    if model.production:
        gate_env = GateEnv.of_model(model).for_candidate(config, fitting_spaces(config))
        gate_env.require_same_serving(config)
        config, gate = gate_env.config, gate.for_a_later_version()
        serving = playable(model.snapshot(model.production))
        earlier = observed_ranges.of_snapshot(serving.snapshot, serving.config, model.store)
    elif gate.incumbent:
        find_callable(gate.incumbent)
    require_decidable(gate, config, earlier)


def judge(run: Run, model: Model, gate: GateConfig) -> PromotionResult:
    """Submits the run's best snapshot to the gate."""
    model.log.refresh()
    result = promote(find_candidate(run.name, model.store, False), model, gate, unattended=True)
    logger.info("The verdict is %s. %s", result.decision.verdict, result.decision.reason)
    return result


def export(model: Model, version: Version) -> str:
    """Exports the version as ONNX unless that has been done, and returns the file's URI."""
    folder = model.export_folder(version)
    if not (stored := find(folder, Exported)):
        with open_evaluator(model.ref(version), model.store, [], None, False) as evaluator:
            contents = {ONNX: export_onnx(evaluator).model}
        stored = commit(folder, Exported(files=write_files(folder, contents, new_id())))
    return (folder / stored.manifest.files[ONNX].path).uri
