"""Choosing the videos that a page holds."""

import math
from dataclasses import dataclass

from rollyard.core.errors import DamagedError
from rollyard.infra.stores import Store
from rollyard.tasks.records.commits import File, read_file
from rollyard.tasks.reports.report import Arm, Environment, Measure, Study
from rollyard.tasks.reports.run_results import Result

MOST_BYTES = 12 * 2**20
_MOST_ARMS = 6


@dataclass
class Clip:
    result: Result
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
class Reel:
    environment: Environment
    arm: Arm
    clips: list[Clip]
    lacks_worst: bool


def reels(study: Study) -> list[Reel]:
    """Of each leading recipe, the best and the worst among the episodes that were filmed."""
    arms = [(place, arm) for place in study.environments for arm in place.arms]
    arms.sort(key=lambda pair: pair[0].arms.index(pair[1]))
    found = [reel for place, arm in arms if (reel := _reel(place, arm, study.measure))]
    room = MOST_BYTES
    for clip in (clip for reel in found[:_MOST_ARMS] for clip in reel.clips):
        if clip.file.size > room:
            clip.problem = f"The page has no room for {clip.folder.uri}/{clip.file.path}"
            continue
        try:
            clip.data = read_file(clip.folder, clip.file)
            room -= clip.file.size
        except DamagedError as error:
            clip.problem = str(error)
    return found[:_MOST_ARMS]


def _reel(place: Environment, arm: Arm, measure: Measure) -> Reel | None:
    merits, filmed = [], []
    for result in arm.seeds:
        if not (rollout := result.rollout):
            continue
        score = rollout.manifest.score
        column = enumerate(score.columns().get(measure.metric, []))
        values = {i: value for i, value in column if value is not None and not math.isnan(value)}
        merits += [measure.sign * value for value in values.values()]
        filmed += [
            Clip(result, index, score.seeds[index], values[index], rollout.folder, file)
            for index, file in rollout.manifest.filmed.items()
            if index in values
        ]
    if not filmed:
        return None
    filmed.sort(key=lambda clip: -measure.sign * clip.value)
    clips = [filmed[0], *filmed[1:][-1:]]
    for clip in clips:
        clip.title = _title(measure.sign * clip.value, merits)
    return Reel(place, arm, clips, measure.sign * filmed[-1].value > min(merits))


def _title(merit: float, merits: list[float]) -> str:
    if min(merits) == max(merits):
        return f"One of {len(merits):,} equal episodes" if merits[1:] else "The only episode"
    ranked = f"Number {1 + sum(other > merit for other in merits):,}"
    place = {max(merits): "Best", min(merits): "Worst"}.get(merit, ranked)
    return f"{place} of {len(merits):,} episodes"
