"""Proposes a search's trials with Optuna's TPE, as a pure function of the earlier trials.

Trials come in batches whose sizes are fixed, and a batch sees the first scores of the batches
before it. So the proposals depend neither on how many trials run at once nor on how many follow.
"""

import contextlib
import itertools
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.trial import FrozenTrial, TrialState, create_trial

from rollyard.core.errors import InputError
from rollyard.core.seeds import derive, generator
from rollyard.tasks.config.search import Range
from rollyard.tasks.groups.request import label
from rollyard.tasks.groups.trials import Search, Trial

Check: TypeAlias = Callable[[dict[str, Any]], None]
"""Raises InputError if the agent cannot train with these overrides."""
_FIRST_BATCH = 9
_GUIDED_DRAWS, _MOST_DRAWS = 10, 300


def next_batch(search: Search, total: int, seed: int, check: Check) -> list[Trial]:
    """Return the next trials, up to `total` in all. There are none if the space is used up."""
    start, end = 0, _FIRST_BATCH
    while end <= len(search.trials):
        start, end = end, end + max(_FIRST_BATCH, end // 2)
    trials = list(search.trials)
    with _quietly():
        for number in range(len(trials), min(end, total)):
            history = [_recorded(search, trial, trial.number < start) for trial in trials]
            draws = _draws(search, history if start else [], derive(seed, "search", number))
            draws = draws if start else itertools.chain([_spread(search, number, seed)], draws)
            if (overrides := _first_usable(draws, trials, check)) is None:
                break
            trials.append(Trial(number=number, overrides=overrides))
    return trials[len(search.trials) :]


def _first_usable(
    draws: Iterator[dict[str, Any]], trials: list[Trial], check: Check
) -> dict[str, Any] | None:
    """A draw that repeats a trial, or whose values do not go together, costs no trial."""
    passed_over, refusal = [trial.overrides for trial in trials], ""
    for overrides in draws:
        if overrides in passed_over:
            continue
        try:
            check(overrides)
        except InputError as error:
            passed_over.append(overrides)
            refusal = f"With {label(overrides)}: {error}"
        else:
            return overrides
    if not trials:
        raise InputError(f"search.space: none of its settings can be trained. {refusal}")
    return None


def _spread(search: Search, number: int, seed: int) -> dict[str, Any]:
    """The first batch is a Latin hypercube: it has a trial in each ninth of every key's range."""
    overrides = {}
    for key, own in search.space.items():
        rng = generator(seed, "search", key)
        share = (
            float((rng.permutation(_FIRST_BATCH) + rng.random(_FIRST_BATCH))[number]) / _FIRST_BATCH
        )
        if isinstance(own, Range):
            low, high = map(own.position, own.bounds)
            overrides[key] = own.value_at(low + share * (high - low))
        else:
            overrides[key] = own[int(share * len(own))]
    return overrides


def _draws(search: Search, history: list[FrozenTrial], seed: int) -> Iterator[dict[str, Any]]:
    """Yield TPE's proposals if there is a history, and then random ones."""
    distributions = _distributions(search)
    for draw in range(_MOST_DRAWS):
        is_guided = bool(history) and draw < _GUIDED_DRAWS
        study = optuna.create_study(
            direction="maximize",
            sampler=optuna.samplers.TPESampler(
                seed=derive(seed, draw), n_startup_trials=1, multivariate=True, constant_liar=True
            ),
        )
        study.add_trials(history if is_guided else [])
        positions = study.ask(distributions).params
        yield {
            key: own.value_at(positions[key]) if isinstance(own, Range) else own[positions[key]]
            for key, own in search.space.items()
        }


def _distributions(search: Search) -> dict[str, BaseDistribution]:
    """Optuna sees positions: on a range's scale, or in a list. Numbers in order keep that order."""
    found: dict[str, BaseDistribution] = {}
    for key, own in search.space.items():
        if isinstance(own, Range):
            low, high = map(own.position, own.bounds)
            found[key] = FloatDistribution(low, high)
        elif all(type(value) in (int, float) for value in own) and own == sorted(own):
            found[key] = IntDistribution(0, len(own) - 1)
        else:
            found[key] = CategoricalDistribution(range(len(own)))
    return found


def _recorded(search: Search, trial: Trial, is_known: bool) -> FrozenTrial:
    """TPE proposes away from a running trial. It would ignore a failed one, so that gets -inf."""
    value = search.merit(trial.scores[0]) if trial.scores else -math.inf
    return create_trial(
        state=TrialState.COMPLETE if is_known else TrialState.RUNNING,
        value=value if is_known else None,
        distributions=_distributions(search),
        params={
            key: (own.position if isinstance(own, Range) else own.index)(trial.overrides[key])
            for key, own in search.space.items()
        },
    )


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings(
            category=optuna.exceptions.ExperimentalWarning, action="ignore"
        ):
            yield
    finally:
        optuna.logging.set_verbosity(verbosity)
