"""What docs/getting-started/coming-from.md says that Rollyard has, it has."""

import re
import shlex

import pytest
import typer.main

from rollyard.agents.config import agent_config_class, agent_kinds
from rollyard.cli.app import app
from rollyard.tasks.config.loading import presets
from rollyard.tasks.config.run_config import RunConfig
from rollyard.tasks.config.site import PoolConfig
from tests.support.pipelines import ROOT, config_of

PAGE = (ROOT / "docs/getting-started/coming-from.md").read_text(encoding="utf-8")
EXAMPLES = [block.replace("\\\n", "") for block in re.findall(r"```sh\n(.*?)\n```", PAGE, re.S)]
FLAGS = {
    name: {flag for parameter in command.params for flag in parameter.opts}
    for name, command in typer.main.get_command(app).commands.items()
}


def keys_of(section, prefix=""):
    for name, field in section.model_fields.items():
        yield prefix + name
        if hasattr(field.annotation, "model_fields"):
            yield from keys_of(field.annotation, f"{prefix}{name}.")


KEYS = {
    *keys_of(RunConfig),
    *keys_of(RunConfig.model_fields["env"].annotation, "evaluate.env."),
    *keys_of(PoolConfig, "pools.NAME."),
    *(key for kind in agent_kinds() for key in keys_of(agent_config_class(kind), "agent.")),
}


def exists(text):
    first, *rest = shlex.split(text)
    if first == "rollyard":
        flags = {word for word in rest if word.startswith("--")}
        return rest[0] in FLAGS and flags <= FLAGS[rest[0]]
    if first.startswith("--"):
        return any(first in flags for flags in FLAGS.values())
    key = re.sub(r"(\.kwargs|\.variables)\..*|=.*", r"\1", first)  # below these, any key will do
    return key in KEYS or first in presets()


def test_every_key_flag_and_command_of_ours_exists():
    """Ours are each table's second column, and whatever else looks like one of ours."""
    column = " ".join(re.findall(r"^\|.*?\|(.*?)\|", PAGE, re.M))
    sections = "|".join(RunConfig.model_fields)
    named = {
        *re.findall(r"`(.+?)`", column),
        *re.findall(rf"`((?:rollyard |(?:{sections})\.)\w.*?)`", PAGE),
        *EXAMPLES,
    }
    assert len(named) > 80
    assert sorted(text for text in named if not exists(text)) == []


@pytest.mark.parametrize(
    "text", ["agent.gama=1", "env.kwarg.a", "--seedz", "rollyard play", "rollyard show --fresh"]
)
def test_a_wrong_name_would_be_noticed(text):
    assert not exists(text)


def test_each_example_of_a_run_is_a_valid_config():
    runs = [shlex.split(text.partition(" --")[0]) for text in EXAMPLES if "rollyard run" in text]
    kinds = [config_of(*words[2:]).agent.kind for words in runs]
    assert kinds == ["ppo", "tia", "mlsh", "ppo"]
