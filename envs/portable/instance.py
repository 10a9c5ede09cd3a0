"""One built environment, with what is learned about it while it runs."""

from __future__ import annotations

import copy
import functools
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from . import audit
from .attributes import attribute_checksums
from .lookup import Env, EnvBuilder
from .sources import Sources, find_sources
from .wrapper_stack import WrapperStack

_SLOW_BUILD_SECONDS = 0.5
_ALWAYS = ("gymnasium", "numpy")


class Instance:
    """Under `env.python`, a `Proxy` stands for it."""

    _resets: int
    _first_reset: tuple[dict[str, Any], dict[str, int]] | None
    """Its keywords and, if the environment is slow to build, the attributes after it."""
    _generator: tuple[int, int] | None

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
        self._draws_globally = False
        self._build()

    def reset(self, keywords: dict[str, Any]) -> Any:
        self._resets += 1
        before = _global_generator() if self._resets < 4 or self._resets % 16 == 0 else None
        observation, _info = self._log.call(lambda given: self.env.reset(**given), keywords)
        if before:
            after = _global_generator()
            # Resets that seed it, or draw from it, are left to the comparison of two episodes.
            self._draws_globally |= self._generator not in (None, before) and before == after
            self._generator = after
        if self._first_reset is None:
            self._first_reset = (keywords, self._attributes() if self._is_slow else {})
        return observation

    def step(self, action: Any) -> Any:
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

    def draws_globally(self) -> bool:
        """Whether its steps have drawn from NumPy's global generator, which no reset seeds."""
        return self._draws_globally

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
        self._first_reset, self._generator, self._resets = None, None, 0

    def _attributes(self) -> dict[str, int]:
        return attribute_checksums(self.layers.all)


def _global_generator() -> tuple[int, int]:
    _, key, position, *_ = np.random.get_state()
    return int(key[0]), position  # type: ignore[return-value]
