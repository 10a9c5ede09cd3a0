"""A run's metrics and pictures, as JSON lines, PNG files and TensorBoard events.

Rows are published only after the commit that holds them, in files named for their last step. So a
resumed run neither repeats a row nor leaves a gap, and publishing twice changes nothing.
"""

import io
import json
import re
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from rollyard.core import strict_json
from rollyard.core.protocols import Arrays
from rollyard.infra.stores import Store
from rollyard.tasks.records.scores import Score

Row: TypeAlias = dict[str, Any]
"""One line of metrics: `step`, `time`, and any number of `group/name: value`."""
_EVENTS = "events.out.tfevents."
_TIME = re.compile(rb'"time": [\d.]+')


def row(step: int, **groups: Mapping[str, float]) -> Row:
    values = {f"{g}/{name}": v for g, group in groups.items() for name, v in group.items()}
    return {"step": step, "time": round(time.time(), 3), **values}


def score_groups(group: str, score: Score) -> dict[str, Mapping[str, float]]:
    """Return a score's means and, if the user has metrics, each mean's count of episodes."""
    return {group: score.means(), f"{group}_reported": score.reported if score.metrics else {}}


def encode_rows(rows: Iterable[Row]) -> bytes:
    return "".join(strict_json.dumps(row) + "\n" for row in rows).encode()


def decode_rows(data: bytes) -> list[Row]:
    return [json.loads(line) for line in data.splitlines()]


def publish(run: Store, step: int, rows: Sequence[Row], suffix: str = "") -> None:
    """A row that is made again with the same values keeps its time, by which MLflow knows it."""
    if not rows:
        return
    key, data = f"metrics/{step:012d}{suffix}.jsonl", encode_rows(rows)
    if _TIME.sub(b"", run.read(key) or b"") != _TIME.sub(b"", data):
        run.write(key, data)
    events = _encode_events(list(map(_summary, rows)))
    run.write(f"tensorboard/{_EVENTS}{step:012d}{suffix}", events)


def withdraw_after(run: Store, step: int) -> None:
    """Remove what was published after `step`, as a damaged checkpoint's work is done again."""
    for kind, prefix in [("metrics", ""), ("tensorboard", _EVENTS), ("pictures", "")]:
        folder = run / kind
        for name in folder.names_after(f"{prefix}{step:012d}"):
            if (found := re.search(r"\d{12}", name)) and int(found[0]) > step:
                folder.delete(name)


def read_rows(run: Store) -> list[Row]:
    folder = run / "metrics"
    return [row for name in folder.names() for row in decode_rows(folder.read(name) or b"")]


def _encode_events(summaries: Sequence[tuple[float, int, list[dict[str, Any]]]]) -> bytes:
    """Return a TensorBoard file with each summary's time, step and values."""
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    buffer = io.BytesIO()
    writer = RecordWriter(buffer)
    writer.write(Event(wall_time=summaries[0][0], file_version="brain.Event:2").SerializeToString())
    for when, step, values in summaries:
        event = Event(wall_time=when, step=step, summary={"value": values})
        writer.write(event.SerializeToString())
    return buffer.getvalue()


def _summary(row: Row) -> tuple[float, int, list[dict[str, Any]]]:
    values = [{"tag": tag, "simple_value": value} for tag, value in row.items() if "/" in tag]
    return row["time"], row["step"], values


def publish_pictures(run: Store, step: int, pictures: Arrays) -> None:
    from PIL import Image

    values = []
    for name, picture in pictures.items():
        buffer = io.BytesIO()
        Image.fromarray(picture).save(buffer, "png")
        run.write(f"pictures/{step:012d}-{name}.png", buffer.getvalue())
        height, width, colours = picture.shape
        size = {"height": height, "width": width, "colorspace": colours}
        image = size | {"encoded_image_string": buffer.getvalue()}
        values.append({"tag": f"model/{name}", "image": image})
    if values:
        events = _encode_events([(time.time(), step, values)])
        run.write(f"tensorboard/{_EVENTS}{step:012d}_pictures", events)


def newest_pictures(run: Store) -> dict[str, str]:
    """Return the key of each picture's newest file, by the picture's name."""
    files = (name for name in (run / "pictures").names() if name.endswith(".png"))
    return {name.partition("-")[2].removesuffix(".png"): f"pictures/{name}" for name in files}
