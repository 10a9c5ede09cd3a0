"""Scoring and rolling out any player, and exporting a snapshot."""

import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from rollyard.api.notebook import inline_progress
from rollyard.core.errors import InputError
from rollyard.core.player_names import names_an_external_player
from rollyard.infra.stores import open_store
from rollyard.tasks.config.callables import by_name
from rollyard.tasks.config.loading import Source, validate_as
from rollyard.tasks.config.players import PlayCounts, player_name

if TYPE_CHECKING:
    from rollyard.api.training import Location
    from rollyard.tasks.evaluation.summaries import EvaluationSummary, RolloutSummary
    from rollyard.tasks.exports.summaries import ExportSummary

Player: TypeAlias = str | os.PathLike[str] | Callable[..., Any]


@inline_progress()
def evaluate(
    player: Player,
    *config: Source,
    episodes: int | None = None,
    seed: int | None = None,
    store: "Location | None" = None,
    trust: bool = False,
    imports: Sequence[str] = (),
) -> "EvaluationSummary":
    """Score a snapshot, a controller or an ONNX file, as `rollyard evaluate` does.

    Args:
        player: A snapshot's REF, as for `load_policy`; an ONNX file; or a controller, as
            `module:callable` or as the function or class itself.
        config: `env.KEY=VALUE` overrides, or mappings of such keys. A controller or an ONNX file
            has no environment, so it needs `env.id`, a preset or a YAML file.
        episodes: By default, `rollout.episodes`.
        seed: Draws the episodes. By default, the run's or the config's.
        store: A directory or `s3://bucket/prefix`. By default `ROLLYARD_STORE`, else `./runs`.
        trust: Run the code that a snapshot from outside the store names.
        imports: For RLlib's checkpoint: modules that register what it names.

    Raises:
        InputError: The player, the config or the store has to be corrected.
        RollyardError: Any other failure; also the base of `InputError`.
    """
    name, counts = player_name(player), _counts(episodes=episodes, seed=seed)
    changes = by_name(config)

    from rollyard.tasks.evaluation.standalone import open_evaluator
    from rollyard.tasks.evaluation.summaries import EvaluationSummary

    with open_evaluator(name, open_store(store), changes, counts.seed, trust, imports) as evaluator:
        return EvaluationSummary.of_score(evaluator.snapshot, evaluator.evaluate(counts.episodes))


@inline_progress()
def rollout(
    player: Player,
    *config: Source,
    episodes: int | None = None,
    steps: int | None = None,
    videos: int | None = None,
    out: "Location | None" = None,
    csv: bool = False,
    task: int | None = None,
    subpolicy: int | None = None,
    seed: int | None = None,
    store: "Location | None" = None,
    trust: bool = False,
    imports: Sequence[str] = (),
) -> "RolloutSummary":
    """Play a player, saving every step and some videos, as `rollyard rollout` does.

    The other arguments and the errors are those of `evaluate`.

    Args:
        steps: Stop after this many frames, unless `episodes` are played first.
        videos: How many episodes to film. By default, `rollout.videos`.
        out: An empty folder or S3 prefix. By default, a new one in `./rollouts`.
        csv: Also write the episodes as CSV.
        task: For MLSH: adapt a fresh master to this task.
        subpolicy: For MLSH: have this sub-policy act throughout.
    """
    name = player_name(player)
    counts = _counts(episodes=episodes, steps=steps, videos=videos, seed=seed)
    changes = _with_flags(config, task=task, subpolicy=subpolicy, csv=csv or None)

    from rollyard.tasks.evaluation.standalone import open_evaluator
    from rollyard.tasks.evaluation.summaries import RolloutSummary

    folder = None if out is None else os.fspath(out)
    with open_evaluator(name, open_store(store), changes, counts.seed, trust, imports) as evaluator:
        stored = evaluator.rollout(counts.episodes, counts.steps, counts.videos, folder)
        return RolloutSummary.of_rollout(evaluator.snapshot, stored)


@inline_progress()
def export(
    ref: "Location",
    *config: Source,
    onnx: "Location | None" = None,
    minari: str | None = None,
    task: int | None = None,
    subpolicy: int | None = None,
    agent: str | None = None,
    store: "Location | None" = None,
    trust: bool = False,
) -> "ExportSummary":
    """Export a snapshot as ONNX, or its rollout as a Minari dataset, as `rollyard export` does.

    The other arguments and the errors are those of `evaluate`.

    Args:
        ref: A snapshot's REF. For `minari`, a rollout's folder too.
        config: For `onnx`: overrides, such as `evaluate.deterministic=false`.
        onnx: Write the policy to this path or S3 URI, once it has been checked.
        minari: Make the rollout a dataset of this id, such as `cartpole/ppo-v0`.
        task: For MLSH: export only this task's master.
        subpolicy: For MLSH: export only this sub-policy.
        agent: With agents of several types: export the model that plays this one.
    """
    name, changes = player_name(ref), _with_flags(config, task=task, subpolicy=subpolicy)
    if names_an_external_player(name):
        raise InputError(f"{name} is no snapshot, and only a snapshot can be exported.")
    if onnx is None and minari is None:
        raise InputError("Say what to export: --onnx FILE, --minari ID, or both.")
    if onnx is None and changes:
        raise InputError(
            f"--minari exports episodes as they were played, so {changes[0]} cannot apply. "
            "Give it to rollyard rollout, and export the folder that this saves."
        )

    from rollyard.tasks.evaluation.standalone import open_evaluator
    from rollyard.tasks.exports import minari_dataset, saved_rollouts
    from rollyard.tasks.exports.onnx import destination, export_onnx, require_onnx
    from rollyard.tasks.exports.summaries import ExportSummary

    opened, summary = open_store(store), ExportSummary()
    if minari is not None:
        minari_dataset.vacant_folder(minari)
        saved = saved_rollouts.find_saved_rollout(name, opened)
        if saved.spaces.agents:
            raise InputError("--minari: a Minari dataset holds one agent, and this has several.")
    if onnx is not None:
        require_onnx()
        target = destination(os.fspath(onnx))
        if saved_rollouts.rollout_at(name):
            raise InputError(f"--onnx needs a snapshot, and {name} is a rollout. Name its run.")
        with open_evaluator(name, opened, changes, None, trust) as evaluator:
            if evaluator.snapshot.folder.key_of(target.uri):
                raise InputError(f"--onnx: {onnx} is inside the snapshot, which never changes.")
            exported = export_onnx(evaluator, agent)
        target.parent.write(target.name, exported.model)
        summary = summary.but(
            snapshot=evaluator.snapshot.folder.uri,
            onnx=target.uri,
            checked_steps=exported.steps,
            metadata=exported.metadata,
        )
    if minari is not None:
        dataset = minari_dataset.export_minari(saved, minari)
        summary = summary.but(
            rollout=saved.rollout.folder.uri,
            dataset=dataset.id,
            path=str(dataset.path),
            episodes=int(dataset.episodes),
            steps=int(dataset.steps),
        )
    return summary


def _counts(**given: int | None) -> PlayCounts:
    return validate_as(PlayCounts, given)


def _with_flags(config: Sequence[Source], **flags: int | None) -> list[Source]:
    given = (f"rollout.{key}={value}" for key, value in flags.items() if value is not None)
    return [*by_name(config), *given]
