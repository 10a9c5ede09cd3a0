"""The section "Best and worst episodes": which videos the page holds."""

import math
from dataclasses import dataclass

from rollyard.core.errors import DamagedError
from rollyard.infra.stores import Store
from rollyard.tasks.records.commits import File, read_file
from rollyard.tasks.reports.report_data import Arm, Environment, Objective, Report
from rollyard.tasks.reports.run_results import RunResult

MOST_BYTES = 12 * 2**20
_MOST_ARMS = 6


@dataclass
class Video:
    result: RunResult
    episode: int
    seed: int
    value: float
    folder: Store
    file: File
    title: str = ""
    data: bytes = b""
    problem: str = ""
    """Why there is no `data`."""


@dataclass
class ArmVideos:
    """The videos of one recipe in one environment."""

    environment: Environment
    arm: Arm
    clips: list[Video]
    lacks_worst: bool
    """Whether the worst episode was not filmed."""


def choose(report: Report) -> list[ArmVideos]:
    """The best and the worst filmed episode of each leading recipe."""
    arms = [(env, arm) for env in report.environments for arm in env.arms]
    arms.sort(key=lambda pair: pair[0].arms.index(pair[1]))
    found = [videos for env, arm in arms if (videos := _videos_of(env, arm, report.objective))]
    room = MOST_BYTES
    for clip in (clip for videos in found[:_MOST_ARMS] for clip in videos.clips):
        if clip.file.size > room:
            clip.problem = f"The page has no room for {clip.folder.uri}/{clip.file.path}"
            continue
        try:
            clip.data = read_file(clip.folder, clip.file)
            room -= clip.file.size
        except DamagedError as error:
            clip.problem = str(error)
    return found[:_MOST_ARMS]


def _videos_of(env: Environment, arm: Arm, objective: Objective) -> ArmVideos | None:
    scores, filmed = [], []
    for result in arm.seeds:
        if not (rollout := result.rollout):
            continue
        played = rollout.manifest.score
        column = enumerate(played.columns().get(objective.metric, []))
        values = {i: value for i, value in column if value is not None and not math.isnan(value)}
        scores += [objective.sign * value for value in values.values()]
        filmed += [
            Video(result, index, played.seeds[index], values[index], rollout.folder, file)
            for index, file in rollout.manifest.filmed.items()
            if index in values
        ]
    if not filmed:
        return None
    filmed.sort(key=lambda clip: -objective.sign * clip.value)
    clips = [filmed[0], *filmed[1:][-1:]]
    for clip in clips:
        clip.title = _title(objective.sign * clip.value, scores)
    return ArmVideos(env, arm, clips, objective.sign * filmed[-1].value > min(scores))


def _title(score: float, scores: list[float]) -> str:
    """An episode's rank in words. The scores are signed, so that more is better."""
    if min(scores) == max(scores):
        return f"One of {len(scores):,} equal episodes" if scores[1:] else "The only episode"
    ranked = f"Number {1 + sum(other > score for other in scores):,}"
    rank = {max(scores): "Best", min(scores): "Worst"}.get(score, ranked)
    return f"{rank} of {len(scores):,} episodes"
