"""The trainer's policy in the store, for as long as an actor may need it."""

from collections.abc import Iterable

from rollyard.core.protocols import Arrays
from rollyard.infra.stores import Store
from rollyard.tasks.records import array_trees
from rollyard.tasks.records.commits import File, sha256


class PolicyVersions:
    def __init__(self, run: Store, attempt: str) -> None:
        self._run = run
        self._folder = f"actors/{attempt}"
        self._kept: set[str] = set()

    def publish(self, weights: Arrays, in_use: Iterable[File]) -> File:
        data = array_trees.pack_arrays(weights)
        checksum = sha256(data)
        file = File(path=f"{self._folder}/{checksum}.safetensors", sha256=checksum, size=len(data))
        if file.path not in self._kept:
            self._run.write(file.path, data)
        needed = {file.path, *(other.path for other in in_use)}
        for path in self._kept - needed:
            self._run.delete(path)
        self._kept = needed
        return file
