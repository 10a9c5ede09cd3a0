"""What `tune` asks for: the untuned config, and the space of settings to try in it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rollyard.agents.capabilities import Tunable
from rollyard.core.config import Section
from rollyard.core.errors import InputError
from rollyard.infra.stores import Store
from rollyard.tasks.config.json_values import json_values
from rollyard.tasks.config.loading import Source, combine, is_override, validate, validate_as
from rollyard.tasks.config.merging import expanded, leaves, merged
from rollyard.tasks.config.placement import Placeable
from rollyard.tasks.config.run_config import RunConfig
from rollyard.tasks.config.search import Range, SearchConfig, Space
from rollyard.tasks.groups.request import label, sweep_of, with_stored_config

_FREE_SECTIONS = ("agent.", "prefill.", "train.hooks", "init_from")
_FREE_ENV_KEYS = ("env.count", "env.action_repeat", "env.lives", "env.images", "env.ignore")


class _SearchSection(Section):
    """Validates `search` below its key, so that an error names the full path."""

    search: SearchConfig = SearchConfig()


@dataclass(frozen=True)
class SearchRequest:
    base: dict[str, Any]
    """The config as given, without its search."""
    config: RunConfig
    search: SearchConfig

    def plain(self) -> dict[str, Any]:
        search = self.search.model_dump(exclude_defaults=True)
        found: dict[str, Any] = json_values({**self.base, "search": search})
        return found

    def config_with(self, *changes: dict[str, Any]) -> RunConfig:
        """Return the config with these values, by dotted key."""
        given = self.base
        for change in changes:
            given = merged(given, expanded(change, "search.space"))
        return validate(given)

    def settings(self) -> dict[str, Any]:
        """Return all that the trials and their scores depend on, without the defaults."""
        scoring = self.config.model_dump(
            mode="json",
            exclude_defaults=True,
            include={"steps": True, "evaluate": True, "stop": True, "env": {"metrics"}},
            exclude={"evaluate": set(Placeable.model_fields)},
        )
        search = self.search.model_dump(mode="json", exclude_defaults=True)
        own = {f"search.{key}": search[key] for key in ("space", "fixed") if key in search}
        return self.config.learning_keys(defaults=False) | dict(leaves(scoring)) | own

    def first_update(self) -> int:
        agent = self.config.agent
        waits = agent.steps_before_learning() if isinstance(agent, Tunable) else 0
        return max(self.config.prefill.steps, waits)

    def space(self, first_rung: int) -> Space:
        """Return the given space, or else the agent's. Raises InputError for a key or a bound."""
        space = self.search.space or self._agents_space(first_rung)
        return {key: self._checked(key, values) for key, values in space.items()}

    def _agents_space(self, first_rung: int) -> Space:
        agent, env, fixed = self.config.agent, self.config.env, self.search.fixed
        if not isinstance(agent, Tunable):
            raise InputError(
                f"search.space is required, as {agent.kind} has no space of its own. For example: "
                "search.space={agent.learning_rate: {log: [1e-5, 1e-2]}}"
            )
        steps = (first_rung - self.first_update()) // (env.count * env.action_repeat)
        own = {f"agent.{key}": values for key, values in agent.search_space(steps).items()}
        if not (free := {key: values for key, values in own.items() if key not in fixed}):
            raise InputError(f"All the keys of {agent.kind}'s space are fixed. Give search.space.")
        return search_of({"search": {"space": free}}).space

    def _checked(self, key: str, values: Range | list[Any]) -> Range | list[Any]:
        """A range holds whole numbers if its bounds are whole, unless the key takes any number."""
        if not self._leaves_scores_alike(key):
            advice = f" Set evaluate.{key} too." if key.startswith("env.") else ""
            raise InputError(
                f"search.space: {key} cannot be tuned, as the trials' scores would not compare. "
                f"Choose keys of agent, prefill and train.hooks.{advice}"
            )
        if not self.search.space:
            return values
        for value in values.bounds if isinstance(values, Range) else values:
            taken = self._taken_alone(key, value)
        if isinstance(values, Range) and isinstance(taken, float):
            return Range.model_validate({values.scale: tuple(map(float, values.bounds))})
        return values

    def _leaves_scores_alike(self, key: str) -> bool:
        if key.startswith(_FREE_SECTIONS) or key in _FREE_ENV_KEYS:
            return True
        return key in dict(leaves({"env": self.config.evaluate.env}))

    def _taken_alone(self, key: str, value: Any) -> Any:
        """Return the value as the config takes it. Only another tuned key may rule it out."""
        try:
            return dict(leaves(self.config_with({key: value}).plain())).get(key)
        except InputError as error:
            if str(error).partition(":")[0] in self.search.space.keys() - {key}:
                return value
            raise InputError(f"In search.space, with {label({key: value})}: {error}") from None


def requested_search(
    sources: Sequence[Source], name: str | None, store: Store, trials: int | None = None
) -> SearchRequest:
    """A key that an override sets is not tuned. A name without `env.id` means that search."""
    given = with_stored_config(combine(sources), name, store)
    if trials is not None:
        given = merged(given, {"search": {"trials": trials}})
    if sweep_of(given).makes_a_group:
        raise InputError("sweep: a search chooses its own settings and seeds. Add sweep=off.")
    request = request_of(given)
    typed = {key for key, _ in leaves(combine(filter(is_override, sources)))}
    search, agent = request.search, request.config.agent
    if key := min({*typed, *search.fixed} & search.space.keys(), default=None):
        raise InputError(f"{key} would have no effect, as search.space tunes it. Remove one.")
    if search.space or not isinstance(agent, Tunable):
        return request
    tuned = {f"agent.{key}" for key in agent.search_space(request.config.steps)}
    if key := min(set(search.fixed) - tuned, default=None):
        raise InputError(
            f"search.fixed: {key} is not tuned. These are: {', '.join(sorted(tuned))}."
        )
    fixed = tuple(sorted({*search.fixed, *(typed & tuned)}))
    return SearchRequest(request.base, request.config, search.model_copy(update={"fixed": fixed}))


def request_of(given: dict[str, Any]) -> SearchRequest:
    base = {key: value for key, value in given.items() if key not in ("search", "sweep")}
    return SearchRequest(base, validate(base), search_of(given))


def search_of(given: dict[str, Any]) -> SearchConfig:
    return validate_as(_SearchSection, {"search": given.get("search")}).search
