"""Writes reference/configuration.md from the config model."""

import json
from collections.abc import Iterator
from pathlib import Path

from pydantic.fields import FieldInfo

from rollyard.agents.config import AgentConfig
from rollyard.agents.dqn.config import DQNConfig
from rollyard.agents.dreamer.config import DreamerConfig, InverseConfig, TIAConfig
from rollyard.agents.evaluator import AdaptationConfig
from rollyard.agents.mlsh.config import MLSHConfig
from rollyard.agents.ppo.config import PPOConfig
from rollyard.agents.rllib.config import RLlibConfig
from rollyard.agents.sac.config import SACConfig
from rollyard.core.config import HOUSEKEEPING, Section
from rollyard.tasks.config.gate import GateConfig
from rollyard.tasks.config.placement import ActorsConfig, Placeable, Resources
from rollyard.tasks.config.run_config import RunConfig
from rollyard.tasks.config.search import SearchConfig
from rollyard.tasks.config.site import NightlyConfig, PoolConfig, RetrainConfig, SiteConfig
from rollyard.tasks.config.sweep import SweepConfig

PAGE = Path(__file__).parent / "reference/configuration.md"
INTRODUCTION = """# Configuration

<!-- Written by configuration.py; edit the model's docstrings instead. -->

`env.id`, `agent.kind` and `steps` make a complete config. Defaults are in brackets, and a key
without one is unset. A *learning key* belongs to the run's identity: these are the keys marked ●,
and all keys under `agent`. Any other key may change between attempts.

- Mappings merge key by key, and a list is replaced whole. An empty value, `null` or `None` means
  the default. An empty section changes nothing.
- `1e-4`, `1e6` and `100_000` are numbers everywhere. `010` is ten, and dates stay text.
- A top-level key may be dotted, as in `agent.gamma: 0.9`. A repeated or unknown key is an error.
- A file is UTF-8, or UTF-16 with a byte-order mark. Its size is [limited](limits.md#sizes).
"""
GATE_AND_SITE = """
Only `compare`, `promote` and `retrain.gate` take the gate's keys.

# Keys of `deploy` and `up`

[Both commands](../guides/deployments.md) read files and overrides as `run` does.
"""


def listing(
    title: str, section: type[Section], marked: bool = False, less: type[Section] = Placeable
) -> Iterator[str]:
    """Lists the keys that `section` adds to `less`. With `marked`, learning keys get a mark."""
    yield f"\n## {title}\n"
    for name, field in section.model_fields.items():
        if field.description and (section is less or name not in less.model_fields):
            mark = " ●" if marked and HOUSEKEEPING not in field.metadata else ""
            yield f"- `{name}`{mark}{default_of(field)}: {' '.join(field.description.split())}"


def default_of(field: FieldInfo) -> str:
    if field.is_required():
        return " (required)"
    if field.default is None:
        return ""
    return f" (`{json.dumps(field.default, default=lambda _: {})}`)"


def agents() -> Iterator[str]:
    yield from listing("agent", AgentConfig)
    for title, section, less in [
        ("ppo", PPOConfig, AgentConfig),
        ("sac", SACConfig, AgentConfig),
        ("dqn", DQNConfig, AgentConfig),
        ("dreamer, tia and inverse", DreamerConfig, AgentConfig),
        ("tia also has", TIAConfig, DreamerConfig),
        ("inverse also has", InverseConfig, DreamerConfig),
        ("mlsh", MLSHConfig, AgentConfig),
        ("rllib", RLlibConfig, AgentConfig),
    ]:
        # The introduction says that these are all learning keys.
        assert not any(HOUSEKEEPING in field.metadata for field in section.model_fields.values())
        yield from listing(f"agent: {title}", section, less=less)


def page() -> str:
    lines = [INTRODUCTION.rstrip(), *listing("Top level", RunConfig, marked=True)]
    for name, field in RunConfig.model_fields.items():
        if name == "agent":
            lines += agents()
        elif isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            lines += listing(name, field.annotation, marked=HOUSEKEEPING not in field.metadata)
        if name == "train":
            lines += listing("train.actors", ActorsConfig, less=Section)
        if name == "evaluate":
            lines += listing("evaluate.adaptation, for mlsh", AdaptationConfig)
        if name == "rollout":
            lines += listing("Each of the five steps", Placeable)
            lines += listing("resources", Resources)
    lines += listing("sweep", SweepConfig)
    lines += listing("search", SearchConfig)
    lines += listing("gate", GateConfig)
    lines.append(GATE_AND_SITE.rstrip())
    for title, section in [
        ("Site", SiteConfig),
        ("pools.NAME", PoolConfig),
        ("nightly", NightlyConfig),
        ("retrain", RetrainConfig),
    ]:
        lines += listing(title, section)
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
