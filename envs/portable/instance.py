"""One built environment, with what is learned about it while it runs."""

from __future__ import annotations

import copy
import functools
import time
from collections.abc import Sequence
from typing import Any

from . import audit
from .attributes import attribute_checksums
from .generators import GlobalDraws, has_unseeded_generator
from .lookup import Env, EnvBuilder
from .sources import Sources, find_sources
from .wrapper_stack import WrapperStack

_SLOW_BUILD_SECONDS = 0.5
_ALWAYS = ("gymnasium", "numpy")


class Instance:
    """Under `env.python`, a `Proxy` stands for it."""

    _first_reset: tuple[dict[str, Any], dict[str, int]] | None
    """Its keywords and, if the environment is slow to build, the attributes after it."""

    def __init__(
        self,
        recipe: EnvBuilder,
        arguments: Sequence[dict[str, Any]],
        limit: int | None,
        render: bool,
        kept: Sequence[str] = (),
    ) -> None:
        self._recipe, self._arguments, self._options = recipe, arguments, (limit, render)
        self._kept_normalizers = kept
        self._log = audit.log_of(recipe.name, arguments)
        self._draws = GlobalDraws()
        self._build()

    def reset(self, keywords: dict[str, Any]) -> Any:
        observation, _info = self._draws.reset(
            lambda: self._log.call(lambda given: self.env.reset(**given), keywords)
        )
        if self._first_reset is None:
            self._first_reset = (keywords, self._attributes() if self._is_slow else {})
        return observation

    def step(self, action: Any) -> Any:
        if self._draws.steps_to_watch:
            return self._draws.step(functools.partial(self._log.call, self.env.step, action))
        return self._log.call(self.env.step, action)

    def renew(self) -> str | None:
        """Become an environment that has played no episode.

        One that is slow to build is kept if its first reset, repeated, leaves every attribute as
        it did then. If an attribute prevents that, its name is returned.
        """
        if self._first_reset is None:
            return None
        keywords, before = self._first_reset
        kept = []
        if self._is_slow:
            self.reset(keywords)
            after = self._attributes()
            if not (kept := [name for name in before if before[name] != after.get(name)]):
                return None
        self.close()
        self._build()
        return next(iter(kept), None)

    def changed_attributes(self) -> dict[str, int]:
        """The checksums of those that are no longer as they were built."""
        return dict(self._attributes().items() - self._as_built.items())

    def draws_unseeded(self) -> bool:
        """Whether it has drawn from a generator that no reset seeds."""
        return self._draws.seen or has_unseeded_generator(self.layers.all)

    def accesses(self) -> audit.Accesses:
        sources = self._sources
        logs = [self._log, *map(audit.log_of, sources.named)]
        report = audit.merged(log.report(map(str, sources.files.values())) for log in logs)
        report["libraries"] = sorted({*report["libraries"], *sources.libraries, *_ALWAYS})
        return report

    def outdated_files(self) -> list[str]:
        return self._log.outdated()

    def close(self) -> None:
        self._log.call(lambda env: env.close(), self.env)

    @functools.cached_property
    def _sources(self) -> Sources:
        return find_sources(self._recipe)

    def _build(self) -> None:
        start = time.monotonic()
        arguments = copy.deepcopy(self._arguments)  # which the environment may change
        built = self._log.build(lambda a: self._recipe.build(a, *self._options), arguments)
        self.layers = WrapperStack(built, self._kept_normalizers)
        self.env: Env = self.layers.env
        self._is_slow = time.monotonic() - start > _SLOW_BUILD_SECONDS
        self._as_built = self._attributes()
        self._first_reset = None
        self._draws.rebuilt()

    def _attributes(self) -> dict[str, int]:
        return attribute_checksums(self.layers.all)
