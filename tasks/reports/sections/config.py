"""What the runs' configs and software share, and where they differ."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from rollyard.tasks.reports.report import Environment, Recipe, Study
from rollyard.tasks.reports.run_grouping import Keys, flattened, shown
from rollyard.tasks.reports.run_results import Result

_PACKAGES = ("rollyard", "python", "gymnasium", "keras", "tensorflow", "jax", "ray", "mujoco")


class Variant(NamedTuple):
    """A value and who has it: whole recipes if that says it, else environments, else runs."""

    value: str
    recipes: Sequence[Recipe] = ()
    environments: Sequence[Environment] = ()
    results: Sequence[Result] = ()


class Settings(NamedTuple):
    differing: dict[str, list[Variant]]
    shared: Keys
    chosen: Keys
    """The shared keys that affect learning and are not at their defaults."""


def settings(study: Study) -> Settings:
    keys = {result: _keys(result) for result in study.results}
    kinds = {own["agent.kind"] for own in keys.values()}
    differing, shared = {}, {}
    for key in {key: 0 for own in keys.values() for key in own}:
        holders = defaultdict(list)
        for result, own in keys.items():
            if key in own or len(kinds) == 1 or not key.startswith("agent."):
                holders[own.get(key, "unset")].append(result)  # another agent lacks its keys
        if [len(results) for results in holders.values()] == [len(keys)]:
            [shared[key]] = (shown(key, value) for value in holders)
        elif key != "seed":
            differing[key] = [
                _variant(study, shown(key, text), own) for text, own in holders.items()
            ]
    first = study.results[:1]
    given = [key for r in first for key in flattened(r.run.config.learning_keys(defaults=False))]
    chosen = {key: shared[key] for key in [*given, "steps"] if key in shared}
    return Settings(differing, shared, chosen)


def _keys(result: Result) -> Keys:
    birth = result.run.manifest
    versions = {name: birth.packages[name] for name in _PACKAGES if name in birth.packages}
    keys = flattened(result.run.config.plain())
    keys |= {f"version of {name}": version for name, version in versions.items()}
    if birth.git:
        keys["git commit"] = f"{birth.git['commit']}{', edited' if birth.git['dirty'] else ''}"
    if birth.origin:
        keys["started from"] = birth.origin.uri
    return keys


def _variant(study: Study, value: str, results: list[Result]) -> Variant:
    holders = set(results)
    recipes = {arm.recipe for arm in study.arms if holders.intersection(arm.results)}
    if holders == {r for arm in study.arms if arm.recipe in recipes for r in arm.results}:
        return Variant(value, recipes=sorted(recipes, key=lambda recipe: recipe.rank))
    places = [place for place in study.environments if holders.intersection(place.results)]
    if holders == {result for place in places for result in place.results}:
        return Variant(value, environments=places)
    return Variant(value, results=results)
