"""Playing an existing snapshot."""

import contextlib
from collections.abc import Iterator, Sequence

from rollyard.core.errors import InputError
from rollyard.flows.hosted.context import deployed_bundle
from rollyard.infra.stores import Store
from rollyard.tasks.config.gate import names_a_model
from rollyard.tasks.config.run_config import MOST_EPISODES
from rollyard.tasks.dependencies import bundles
from rollyard.tasks.evaluation.standalone import StandaloneEvaluator, open_evaluator
from rollyard.tasks.records.model_registry import find_version
from rollyard.tasks.runs.lookup import RunIndex

_LEAST = {"episodes": 1, "steps": 1, "videos": 0, "seed": 0}


@contextlib.contextmanager
def playback(
    ref: str,
    store: Store,
    overrides: Sequence[str],
    seed: int | None,
    code: str,
    trust: bool,
    imports: Sequence[str],
) -> Iterator[StandaloneEvaluator]:
    own = None
    if names_a_model(ref):
        model, version = find_version(ref, store)
        ref, own = model.ref(version), model.bundle(version)
    elif "/" not in ref:
        own = bundles.bundle_of(RunIndex(store).get(ref.partition("@")[0]))
    with (
        bundles.working_in(own or deployed_bundle(store, code)),
        open_evaluator(ref, store, overrides, seed, trust, imports) as opened,
    ):
        yield opened


def require_ranges(**given: int | None) -> None:
    for key, value in given.items():
        if value is not None and value < _LEAST[key]:
            raise InputError(f"{key}: must be at least {_LEAST[key]}; got {value}.")
    if (given.get("episodes") or 0) > MOST_EPISODES:
        raise InputError(f"episodes: must be at most {MOST_EPISODES:,}.")
