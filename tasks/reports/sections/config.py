"""The section "Config": what the runs' configs and software share, and where they differ."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from rollyard.tasks.config.run_config import RunConfig
from rollyard.tasks.reports.report_data import Environment, Recipe, Report
from rollyard.tasks.reports.run_grouping import Keys, flattened, shown
from rollyard.tasks.reports.run_results import RunResult

_PACKAGES = ("rollyard", "python", "gymnasium", "keras", "tensorflow", "jax", "ray", "mujoco")


class Variant(NamedTuple):
    """One value of a key, and its runs: as whole recipes or environments if possible."""

    value: str
    recipes: Sequence[Recipe] = ()
    environments: Sequence[Environment] = ()
    results: Sequence[RunResult] = ()


class Settings(NamedTuple):
    differing: dict[str, list[Variant]]
    shared: Keys
    chosen: Keys
    """The shared keys that are not at their defaults."""


def settings(report: Report) -> Settings:
    keys = {result: _keys(result) for result in report.results}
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
                _variant(report, shown(key, text), own) for text, own in holders.items()
            ]
    given = [key for result in report.results[:1] for key in _changed_keys(result.run.config)]
    chosen = {key: shared[key] for key in given if key in shared}
    return Settings(differing, shared, chosen)


def _changed_keys(config: RunConfig) -> Keys:
    """The keys that are not at their defaults, with those that affect learning first."""
    others = config.model_dump(mode="json", exclude_defaults=True)
    return flattened(config.learning_keys(defaults=False)) | flattened(others)


def _keys(result: RunResult) -> Keys:
    manifest = result.run.manifest
    versions = {name: manifest.packages[name] for name in _PACKAGES if name in manifest.packages}
    keys = flattened(result.run.config.plain())
    keys |= {f"version of {name}": version for name, version in versions.items()}
    if manifest.git:
        edited = ", edited" if manifest.git["dirty"] else ""
        keys["git commit"] = f"{manifest.git['commit']}{edited}"
    if manifest.origin:
        keys["started from"] = manifest.origin.uri
    return keys


def _variant(report: Report, value: str, results: list[RunResult]) -> Variant:
    holders = set(results)
    recipes = {arm.recipe for arm in report.arms if holders.intersection(arm.results)}
    if holders == {r for arm in report.arms if arm.recipe in recipes for r in arm.results}:
        return Variant(value, recipes=sorted(recipes, key=lambda recipe: recipe.rank))
    envs = [env for env in report.environments if holders.intersection(env.results)]
    if holders == {result for env in envs for result in env.results}:
        return Variant(value, environments=envs)
    return Variant(value, results=results)
