"""Writes reference/configuration.md from the config model."""

import json
from collections.abc import Iterator
from pathlib import Path

from rollyard.agents.dreamer.config import DreamerConfig, InverseConfig, TIAConfig
from rollyard.agents.mlsh.config import MLSHConfig
from rollyard.agents.ppo.config import PPOConfig
from rollyard.agents.rllib.config import RLlibConfig
from rollyard.core.config import HOUSEKEEPING, Section
from rollyard.tasks.config.actors import ActorsConfig
from rollyard.tasks.config.model import AdaptationConfig, RunConfig
from rollyard.tasks.config.placement import Placeable, Resources
from rollyard.tasks.config.site import NightlyConfig, PoolConfig, RetrainConfig, SiteConfig
from rollyard.tasks.config.sweep import SweepConfig
from rollyard.tasks.models.config import GateConfig

PAGE = Path(__file__).parent / "reference/configuration.md"
INTRODUCTION = """# Configuration

<!-- Written by configuration.py; edit the model's docstrings instead. -->

`env.id`, `agent.kind` and `steps` make a complete config. A key marked ● affects learning, and so
belongs to the run's identity; any other may change between attempts.

- Mappings merge key by key, and a list is replaced whole. An empty value, `null` or `None` means
  the default. An empty section changes nothing.
- `1e-4`, `1e6` and `100_000` are numbers everywhere. `010` is ten, and dates stay text.
- [`sweep`](../guides/sweeps.md#the-sweep-section) makes a group of runs from the rest.
- A top-level key may be dotted, as in `agent.gamma: 0.9`. A repeated or unknown key is an error.
- A file is UTF-8, or UTF-16 with a byte-order mark. Its size is [limited](limits.md#sizes).
"""
SITE = """
# Keys of `deploy` and `up`

These are read from files and overrides in the same way.
[Deployments](../guides/deployments.md) has examples.
"""


def table(
    title: str, section: type[Section], learning: bool, less: type[Section] = Placeable
) -> Iterator[str]:
    yield f"\n## {title}\n\n| Key | Default | Meaning |\n|---|---|---|"
    for name, field in section.model_fields.items():
        if field.description and (section is less or name not in less.model_fields):
            mark = " ●" if learning and HOUSEKEEPING not in field.metadata else ""
            default = (
                "required"
                if field.is_required()
                else f"`{json.dumps(field.default, default=lambda _: {})}`"
            )
            meaning = " ".join(field.description.split()).replace("|", r"\|")
            yield f"| `{name}`{mark} | {default} | {meaning} |"


def page() -> str:
    lines = [INTRODUCTION.rstrip(), *table("Top level", RunConfig, learning=True)]
    for name, field in RunConfig.model_fields.items():
        title, section = ("agent: ppo", PPOConfig) if name == "agent" else (name, field.annotation)
        if isinstance(section, type) and issubclass(section, Section):
            lines += table(title, section, learning=HOUSEKEEPING not in field.metadata)
        if name == "agent":
            lines += table("agent: dreamer, tia and inverse", DreamerConfig, learning=True)
            lines += table("agent: tia also has", TIAConfig, learning=True, less=DreamerConfig)
            lines += table(
                "agent: inverse also has", InverseConfig, learning=True, less=DreamerConfig
            )
            lines += table("agent: mlsh", MLSHConfig, learning=True)
            lines += table("agent: rllib", RLlibConfig, learning=True)
        if name == "train":
            lines += table("train.actors", ActorsConfig, learning=False, less=Section)
        if name == "evaluate":
            lines += table("evaluate.adaptation, for mlsh", AdaptationConfig, learning=False)
        if name == "rollout":
            lines += table("Each of those five steps", Placeable, learning=False)
            lines += table("resources", Resources, learning=False)
    lines += table("sweep", SweepConfig, learning=False)
    lines.append(SITE.rstrip())
    for title, section in [
        ("Site", SiteConfig),
        ("pools.NAME", PoolConfig),
        ("nightly", NightlyConfig),
        ("retrain", RetrainConfig),
        ("retrain.gate, and `gate` for `compare` and `promote`", GateConfig),
    ]:
        lines += table(title, section, learning=False)
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
