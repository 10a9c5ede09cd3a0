"""The tracking guide's script for Weights & Biases, run offline."""

import json
import struct
import subprocess
import sys

import pytest

from rollyard.infra.stores import open_store
from tests.support.pipelines import ROOT, command_variables
from tests.support.tracking import stored_points

BLOCK, HEADER = 32768, 7


def records_in(data):
    """A `.wandb` file is a LevelDB log of protocol buffers, each in one or more parts."""
    from wandb.proto.wandb_internal_pb2 import Record

    place, parts = HEADER, b""
    while place < len(data):
        if (left := BLOCK - place % BLOCK) < HEADER:
            place += left
            continue
        _, size, kind = struct.unpack_from("<IHB", data, place)
        parts += data[place + HEADER : (place := place + HEADER + size)]
        if kind in (1, 4):  # whole, or the last part
            yield Record.FromString(parts)
            parts = b""


def values_of(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


@pytest.mark.integration
def test_the_script_gives_wandb_the_config_and_every_point(unbroken, tmp_path):
    guide = (ROOT / "docs/guides/tracking.md").read_text(encoding="utf-8")
    (tmp_path / "to_wandb.py").write_text(guide.partition("# to_wandb.py RUN")[2].split("```")[0])
    folders = {f"WANDB_{kind}DIR": tmp_path for kind in ("", "CACHE_", "CONFIG_", "DATA_")}
    variables = command_variables(
        WANDB_MODE="offline",
        WANDB_ERROR_REPORTING="false",
        ROLLYARD_STORE=open_store(unbroken.uri).parent.uri,
        **folders,
    )
    script = [sys.executable, "to_wandb.py", unbroken.run]
    subprocess.run(script, cwd=tmp_path, env=variables, check=True)

    [file] = tmp_path.glob("wandb/offline-run-*/*.wandb")
    records = list(records_in(file.read_bytes()))
    rows = [values_of(record.history.item) for record in records]
    sent = [(key, row["_step"], row[key]) for row in rows for key in row if "/" in key]
    assert sorted(sent) == [(key, step, x) for key, step, _, x in stored_points(unbroken.uri)]
    run = next(record.run for record in records if record.HasField("run"))
    assert values_of(run.config.update)["agent"]["kind"] == "toy"
    summary = values_of(item for record in records for item in record.summary.update)
    assert summary["rollout/return"] == unbroken.mean_return
