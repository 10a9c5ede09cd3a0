"""Plays a snapshot, and stores every step with some videos."""

import contextlib
import functools
import io
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator
from statistics import fmean

import numpy as np

from rollyard.agents.capabilities import forcing
from rollyard.core.errors import DamagedError
from rollyard.core.protocols import Arrays, Episode, MultiTaskPolicy
from rollyard.core.seeds import Purpose
from rollyard.envs.player import episode_specs
from rollyard.envs.spaces import Spaces
from rollyard.infra.stores import Store
from rollyard.tasks.config.run_config import EvaluateConfig
from rollyard.tasks.evaluation.environments import warm_evaluation_envs
from rollyard.tasks.evaluation.played_episodes import PlayedEpisodes
from rollyard.tasks.evaluation.players import Players, trained_player
from rollyard.tasks.evaluation.rollout_csv import StepTable, episode_table
from rollyard.tasks.evaluation.scoring import StepEvaluationContext
from rollyard.tasks.evaluation.video import VideoEpisode, VideoRecorder
from rollyard.tasks.jobs.context import StepContext
from rollyard.tasks.jobs.progress import report
from rollyard.tasks.records.commits import File, Stored, check_file, commit, read_file, write_files
from rollyard.tasks.records.heartbeats import Progress
from rollyard.tasks.records.manifests import WEIGHTS, Rollout, Snapshot
from rollyard.tasks.records.scores import Score

logger = logging.getLogger(__name__)


def roll_out(
    context: StepContext,
    snapshot: Stored[Snapshot],
    folder: Store,
    *,
    seed: int,
    episodes: int | None,
    frames: int | None = None,
    videos: int,
    below: str = "",
    rules: EvaluateConfig | None = None,
    kept: PlayedEpisodes | None = None,
) -> Stored[Rollout]:
    """Commits a rollout of `episodes` or of `frames`, whichever is reached first.

    `rules` say which episode is the best, for the videos. By default, the snapshot's do. `kept` has
    the first `episodes`, if an earlier attempt has played any, and gets the rest.
    """
    eval_envs, choice = context.warm(warm_evaluation_envs), context.config.rollout
    weights = snapshot.arrays(WEIGHTS)
    evaluator = context.config.evaluator
    if evaluator and choice.task is not None and choice.subpolicy is None:
        here = StepEvaluationContext(context, is_leader=False)
        weights = weights | evaluator.adapt(here, weights, choice.task, seed)
    agent = forcing(context.config.agent, choice.subpolicy)
    players = Players(context, trained_player, agent, weights, True, "mark")
    player = players.own.player
    held = player.policy.tasks if isinstance(player.policy, MultiTaskPolicy) else []
    tasks = held if choice.task is None else [choice.task]
    kept = kept or PlayedEpisodes()
    earlier = _with_whole_files(kept, folder, context.beat)
    specs = functools.partial(episode_specs, seed, Purpose.ROLLOUT, episodes, tasks)
    planned = itertools.islice(specs(), len(kept.episodes), None)
    files: dict[str, File] = {}
    played: list[Episode] = []
    recorded: list[int] = []
    table = StepTable(context.spaces) if choice.csv else None
    total = 0
    filming = (
        contextlib.closing(VideoRecorder(eval_envs.factory, eval_envs.blocks)) if videos else None
    )
    with filming or contextlib.nullcontext() as recorder:
        spent = sum(episode["outcome"]["frames"] for episode, _ in earlier)
        new = players.play_for(planned, frames - spent) if frames else players.play(planned)
        for episode, file in itertools.chain(
            earlier, _stored(new, context.spaces, kept, folder, below)
        ):
            files[_episode_name(len(played))] = file
            for part in table.add(len(played), _steps(folder, file)) if table else ():
                files |= write_files(folder, part, below)
                context.beat()
            played.append(episode)
            total += episode["outcome"]["frames"]
            recent = fmean(episode["outcome"]["reward"] for episode in played[-100:])
            done, goal = (len(played), episodes) if episodes else (total, frames or 0)
            report(Progress("rollout", done, goal, recent))

        kept.require_a_result()
        crashed = [episode for episode in kept.episodes if "crashed" in episode]
        # One that `frames` cuts short has its steps kept, but no return.
        is_cut = played[-1]["capped"] and played[-1]["outcome"]["frames"] < eval_envs.max_frames
        score = eval_envs.scored((played[:-1] if is_cut else played) + crashed)
        pairs = zip(kept.episodes, specs(), strict=False)
        whole = [spec for episode, spec in pairs if "crashed" not in episode]
        blocks = list(map(players.own.block_of, whole))
        if recorder:
            rules = rules or EvaluateConfig.model_validate(snapshot.manifest.config["evaluate"])
            # A batch draws all of its environments to show one, and the first blocks are small.
            notable = [] if any(blocks) else _notable(score, rules)
            chosen = [*dict.fromkeys([*notable, *range(len(played))])][:videos]
            to_record = (
                VideoEpisode.of(
                    whole[i],
                    played[i]["outcome"],
                    _steps(folder, files[_episode_name(i)]),
                    blocks[i],
                )
                for i in chosen
            )
            for index, video in zip(chosen, recorder.record(player, to_record), strict=False):
                files |= write_files(folder, {f"video-{len(recorded):05d}.mp4": video}, below)
                recorded.append(index)

    if table:
        summary = episode_table(
            score, [*dict.fromkeys([*eval_envs.factory.config.metrics, *score.metrics])]
        )
        files |= write_files(folder, {"episodes.csv": summary, **table.take()}, below)
    rollout = Rollout(
        files=files,
        snapshot=snapshot.folder.name,
        weights_sha256=snapshot.manifest.files[WEIGHTS].sha256,
        frames=total,
        score=score,
        video_episodes=recorded,
        played_alone=blocks.count(None) if any(blocks) else None,
    )
    return commit(folder, rollout)


def _stored(
    episodes: Iterable[Episode], spaces: Spaces, kept: PlayedEpisodes, folder: Store, below: str
) -> Iterator[tuple[Episode, File]]:
    """Moves each episode's steps to a file. One that crashed is only kept."""
    written = sum("file" in episode for episode in kept.episodes)
    for episode in episodes:
        if "crashed" in episode:
            kept.add(episode)
            continue
        name, written = _episode_name(written), written + 1
        steps = episode.pop("steps")
        steps |= spaces.split_actions(steps.pop("action"))
        file = write_files(folder, {name: _npz(steps)}, below)[name]
        kept.add({**episode, "file": file.model_dump()})
        yield episode, file


def _with_whole_files(
    kept: PlayedEpisodes, folder: Store, beat: Callable[[], None]
) -> list[tuple[Episode, File]]:
    """The kept episodes with their files, or none if a file is damaged."""
    earlier = [(episode, File(**episode["file"])) for episode in kept.episodes if "file" in episode]
    try:
        for _, file in earlier:
            check_file(folder, file)
            beat()
    except DamagedError as error:
        logger.warning("%s The rollout starts again.", error)
        kept.clear()
        return []
    return earlier


def _steps(folder: Store, file: File) -> Arrays:
    return dict(np.load(io.BytesIO(read_file(folder, file))))


def _notable(score: Score, rules: EvaluateConfig) -> list[int]:
    """The best episode, the worst, and the median. By return, if none has the metric."""
    ranking = score.ranking(rules.metric, rules.goal) or score.ranking("return", "max")
    return [ranking[place] for place in (0, -1, len(ranking) // 2)] if ranking else []


def _episode_name(index: int) -> str:
    return f"episode-{index:05d}.npz"


def _npz(arrays: Arrays) -> bytes:
    buffer = io.BytesIO()
    np.savez_compressed(buffer, allow_pickle=False, **arrays)
    return buffer.getvalue()
