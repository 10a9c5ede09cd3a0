"""Runs by name.

`--fresh` deletes nothing: it starts the name's next generation, in the folder `NAME~2` and so
on. A bare name means the newest generation, and `NAME~1` means the first.
"""

import re
from collections import defaultdict

from rollyard.core.errors import InputError, suggest
from rollyard.infra.stores import Store
from rollyard.tasks.config.model import RunConfig
from rollyard.tasks.records.manifests import Birth
from rollyard.tasks.records.record import digest
from rollyard.tasks.runs.run import Run

_NAME = r"[^\W_][\w.-]{0,119}"
_FOLDER = re.compile(rf"({_NAME})(?:~([1-9][0-9]{{0,8}}))?")


def check_name(name: str) -> str:
    if not re.fullmatch(_NAME, name) or len(name.encode()) > 240:
        raise InputError(
            f"{name!r} cannot be a run's name. Use up to 120 letters, digits, '.', '_' and '-', "
            "starting with a letter or a digit."
        )
    return name


def default_name(config: RunConfig, inputs: dict[str, str]) -> str:
    """Keys at their defaults are not hashed, so a new release's keys do not rename a run."""
    env = re.sub(r"[^a-z0-9]+", "-", config.env.id.rpartition(":")[2].lower()).strip("-")[:50]
    keys = digest(config.learning_keys(defaults=False))[:8]
    files = digest(inputs)[:6] if inputs else ""
    return f"{env or 'env'}-{config.agent.kind}-s{config.seed}-{keys}{files}"


class Names:
    """The runs of a store, from one listing."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._generations: dict[str, list[int]] = defaultdict(list)
        for folder in store.names():
            if found := _FOLDER.fullmatch(folder):
                self._generations[found[1]].append(int(found[2] or 1))

    def generations(self, name: str) -> list[Run]:
        """Oldest first. A folder without a `run.json` is not a run."""
        numbers = sorted(self._generations.get(name, []))
        numbers = [n for n in numbers if self._folder(name, n).read(Birth.filename) is not None]
        return [
            Run(name if n == numbers[-1] else f"{name}~{n}", self._folder(name, n)) for n in numbers
        ]

    def newest(self, name: str) -> Run | None:
        return next(reversed(self.generations(name)), None)

    def next_generation(self, name: str) -> Run:
        number = max(self._generations.get(name, [0])) + 1
        return Run(name, self._folder(name, number))

    def first_generation(self, name: str) -> Run:
        return Run(name, self._folder(name, 1))

    def starting_with(self, prefix: str) -> list[str]:
        return [name for name in self._generations if name.startswith(prefix)]

    def all(self) -> list[Run]:
        return [run for name in self._generations for run in self.generations(name)]

    def get(self, name: str) -> Run:
        found = _FOLDER.fullmatch(name)
        runs = self.generations(found[1] if found else check_name(name))
        if found and found[2]:
            runs = [run for run in runs if run.folder == self._folder(found[1], int(found[2]))]
        if not runs:
            hint = suggest(name, self._generations) or "Name its store with --store."
            raise InputError(f"There is no run {name} in {self._store.uri}. {hint}")
        return runs[-1]

    def _folder(self, name: str, generation: int) -> Store:
        return self._store / (name if generation == 1 else f"{name}~{generation}")
