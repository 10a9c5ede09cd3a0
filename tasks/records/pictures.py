"""An agent's pictures, as PNG files and as TensorBoard events."""

import io
import time

from rollyard.core.protocols import Arrays
from rollyard.infra.stores import Store
from rollyard.tasks.records.metrics import encode_events


def publish(run: Store, step: int, pictures: Arrays) -> None:
    from PIL import Image

    values = []
    for name, picture in pictures.items():
        buffer = io.BytesIO()
        Image.fromarray(picture).save(buffer, "png")
        run.write(f"pictures/{step:012d}-{name}.png", buffer.getvalue())
        height, width, colours = picture.shape
        size = {"height": height, "width": width, "colorspace": colours}
        values.append(
            {"tag": f"model/{name}", "image": size | {"encoded_image_string": buffer.getvalue()}}
        )
    if values:
        events = encode_events([(time.time(), step, values)])
        run.write(f"tensorboard/events.out.tfevents.{step:012d}_pictures", events)


def newest(run: Store) -> dict[str, str]:
    """By the picture's name, the key of its latest file."""
    files = (name for name in (run / "pictures").names() if name.endswith(".png"))
    return {name.partition("-")[2].removesuffix(".png"): f"pictures/{name}" for name in files}
