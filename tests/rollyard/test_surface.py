"""All that users' programs may rely on. A release may add lines to surface.txt, and drop none.

After adding something on purpose: python -m tests.rollyard.test_surface
"""

import inspect
from pathlib import Path
from typing import get_args

import typer
from prefect import Flow
from pydantic import BaseModel

import rollyard
from rollyard import extending
from rollyard.agents.config import agent_config_class, agent_kinds
from rollyard.cli.app import app
from rollyard.flows import deployed
from rollyard.tasks.config.gate import GateSettings
from rollyard.tasks.config.loading import presets
from rollyard.tasks.config.run_config import RunConfig
from rollyard.tasks.config.search import SearchConfig
from rollyard.tasks.config.site import SiteConfig
from rollyard.tasks.config.sweep import SweepConfig

PINNED = Path(__file__).with_name("surface.txt")
EXTENDING = Path(__file__).parents[2] / "docs/guides/extending.md"


def models_in(annotation):
    if inspect.isclass(annotation) and issubclass(annotation, BaseModel):
        yield annotation
    for inner in get_args(annotation):
        yield from models_in(inner)


def keys(prefix, model):
    for name, field in model.model_fields.items():
        yield f"{prefix}{name}"
        for inner in models_in(field.annotation):
            yield from keys(f"{prefix}{name}.", inner)


def parameters(name, function):
    """With its place if it has one, and whether it may be left out."""
    yield name
    for place, given in enumerate(inspect.signature(function).parameters.values()):
        where = "" if given.kind is given.KEYWORD_ONLY else f"{place}: "
        star = "*" if given.kind is given.VAR_POSITIONAL else ""
        yield f"{name}({where}{star}{given.name}{'' if given.default is given.empty else '='})"


def names(module, is_public=lambda method: not method.startswith("_")):
    for name in module.__all__:
        value, full = getattr(module, name), f"{module.__name__}.{name}"
        yield from parameters(full, value) if inspect.isfunction(value) else [full]
        if any(models_in(value)):
            yield from keys(f"{full}.", value)
        for method, function in vars(value).items() if inspect.isclass(value) else ():
            if inspect.isfunction(function) and is_public(method):
                yield from parameters(f"{full}.{method}", function)


def surface():
    yield from names(rollyard)
    yield from names(extending, lambda method: f"`{method}(" in EXTENDING.read_text())
    for name, command in typer.main.get_command(app).commands.items():
        yield f"command {name}"
        yield from (f"command {name} {word}" for given in command.params for word in given.opts)
    yield from keys("key ", RunConfig)
    yield from keys("key sweep.", SweepConfig)
    yield from keys("key search.", SearchConfig)
    yield from keys("key ", GateSettings)
    yield from keys("site key ", SiteConfig)
    for kind in set(agent_kinds()) - {"toy"}:
        yield from keys(f"key of {kind} agent.", agent_config_class(kind))
    yield from (f"preset {name}" for name in presets())
    for name, flow in vars(deployed).items():
        if isinstance(flow, Flow) and flow is not deployed.step:
            yield from (f"deployment {name} {key}" for key in flow.parameters.properties)


def test_nothing_that_was_released_has_gone_and_nothing_is_new_by_accident():
    pinned, found = set(PINNED.read_text().splitlines()), set(surface())
    assert not pinned - found, "These were released, and have to keep working."
    assert not found - pinned, "If these are meant to be public for good, pin them."


if __name__ == "__main__":
    lines = {*PINNED.read_text().splitlines(), *surface()}
    PINNED.write_text("".join(f"{line}\n" for line in sorted(lines)))
