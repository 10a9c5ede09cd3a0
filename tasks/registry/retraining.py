"""The stages of a scheduled retraining, around its run."""

import logging

from rollyard.tasks.config.gate import GateConfig
from rollyard.tasks.config.run_config import RunConfig
from rollyard.tasks.evaluation.environments import fitting_spaces
from rollyard.tasks.evaluation.standalone import open_evaluator, playable
from rollyard.tasks.exports.onnx import export_onnx, require_onnx
from rollyard.tasks.records.commits import commit, find, write_files
from rollyard.tasks.records.model_registry import ONNX, Exported, Model, Version
from rollyard.tasks.records.score_ranges import ScoreRanges
from rollyard.tasks.registry.gate import observed_ranges
from rollyard.tasks.registry.gate.callable_policy import find_controller
from rollyard.tasks.registry.gate.comparison import GateEnv, require_decidable
from rollyard.tasks.registry.promotion import PromotionResult, find_candidate, promote
from rollyard.tasks.runs.lease import new_id
from rollyard.tasks.runs.lookup import RunIndex
from rollyard.tasks.runs.run import Run

logger = logging.getLogger(__name__)


def warm_start(model: Model, name: str) -> dict[str, str | None]:
    """A run that has begun keeps its start, wherever production has moved since."""
    if existing := RunIndex(model.store).newest(name):
        return {"init_from": existing.config.init_from}
    return {"init_from": model.ref(model.production)} if model.production else {}


def require_fit(config: RunConfig, model: Model, gate: GateConfig) -> None:
    """Refuse before training what the gate or the export would refuse after it."""
    require_onnx()
    earlier = ScoreRanges()
    if model.production:
        venue = GateEnv.of_model(model).hosting(config, fitting_spaces(config))
        venue.require_same_manner(config)
        config, gate = venue.config, gate.for_a_later_version()
        serving = playable(model.snapshot(model.production))
        earlier = observed_ranges.of_snapshot(serving.snapshot, serving.config, model.store)
    elif gate.incumbent:
        find_controller(gate.incumbent)
    require_decidable(gate, config, earlier)


def judge(run: Run, model: Model, gate: GateConfig) -> PromotionResult:
    model.log.refresh()
    ruling = promote(find_candidate(run.name, model.store, False), model, gate, unattended=True)
    logger.info("The verdict is %s. %s", ruling.decision.verdict, ruling.decision.reason)
    return ruling


def export(model: Model, version: Version) -> str:
    """The URI of the version as ONNX."""
    folder = model.export_folder(version)
    if not (stored := find(folder, Exported)):
        with open_evaluator(model.ref(version), model.store, [], None, False) as playback:
            contents = {ONNX: export_onnx(playback).model}
        stored = commit(folder, Exported(files=write_files(folder, contents, new_id())))
    return (folder / stored.manifest.files[ONNX].path).uri
