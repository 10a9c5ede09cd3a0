"""From the names on a command line to the runs that they mean."""

import fnmatch
from collections.abc import Sequence
from typing import NamedTuple

from rollyard.core.errors import InputError
from rollyard.infra.stores import Store
from rollyard.tasks.groups.group import find_group
from rollyard.tasks.runs.names import Names
from rollyard.tasks.runs.run import Run

_MOST_NAMES_IN_A_TITLE = 3


class Selection(NamedTuple):
    title: str
    runs: list[Run]
    missing: dict[str, str]


def select(store: Store, words: Sequence[str]) -> Selection:
    """Each word is a run, a group, or a shell's pattern for the names of runs."""
    words, names = list(dict.fromkeys(words)), Names(store)
    runs: list[Run] = []
    missing: dict[str, str] = {}
    for word in words:
        if set(word) & set("*?["):
            matches = fnmatch.filter(names.starting_with(""), word)
            if not (matching := [*filter(None, map(names.newest, matches))]):
                raise InputError(f"No run's name in {store.uri} matches {word}.")
            runs += matching
        elif run := names.find(word):
            runs.append(run)
        elif group := find_group(store, word):
            runs += group.runs()
            missing |= group.missing()
        else:
            runs.append(names.get(word))  # which says what is wrong with the name
    shown, rest = words[:_MOST_NAMES_IN_A_TITLE], words[_MOST_NAMES_IN_A_TITLE:]
    return Selection(", ".join(shown) + (f" and {len(rest)} more" if rest else ""), runs, missing)
