"""`SearchSummary`: a search's trials, and the result of training the best on fresh seeds."""

import html
import math
import statistics
from collections.abc import Sequence
from typing import Any, Literal

import yaml

from rollyard.core import display
from rollyard.core.secret_detection import masked
from rollyard.core.summary import Summary
from rollyard.tasks.config.merging import expanded
from rollyard.tasks.config.search import Space
from rollyard.tasks.groups.group import Group
from rollyard.tasks.groups.group_summary import GroupSummary, MemberSummary, causes, summarize_group
from rollyard.tasks.groups.trials import Search
from rollyard.tasks.records.scores import mean_of

_FEWEST_SEEDS, _ERROR = 3, 0.05


class TrialSummary(Summary):
    number: int
    run: str | None
    """The name of the trial's run."""
    overrides: dict[str, Any]
    """The trial's settings, by dotted key."""
    scores: list[float]
    """The score at each rung that it has reached. The best are too high, as they were selected."""
    failure: str | None
    """Why it counts as bad, such as that it diverged."""


class Retest(Summary):
    """One config, trained anew on each fresh seed."""

    trial: int | None
    """The trial that it comes from. None is the untuned config."""
    overrides: dict[str, Any]
    scores: list[float | None]
    """The rollout's mean of the metric for each seed. A run that has diverged has none."""
    score: float | None
    """Their mean, if every seed has one."""
    mean_return: float | None
    """The same for the return."""

    @property
    def title(self) -> str:
        return "untuned" if self.trial is None else f"trial {self.trial}"


class SearchSummary(Summary):
    """What `rollyard.tune` returns, and what `tune` and `show` print with `--json`."""

    group: str
    """The search's name."""
    uri: str
    """The search's folder in the store."""
    status: str
    """One of a run's statuses. The fields from `retests` on are empty until all runs have ended."""
    error: str | None
    """What ended the last attempt, if it did not complete."""
    report: str | None
    """The URI of the report."""
    metric: str
    """`evaluate.metric`, which all scores are of."""
    goal: Literal["max", "min"]
    space: Space
    rungs: list[int]
    """The steps at which trials are scored."""
    trials: list[TrialSummary]
    trial_steps: int
    """The steps of all trials together, without the training on fresh seeds."""
    seeds: list[int]
    """The fresh seeds."""
    inexact_reasons: list[str]
    """Why some runs are not exact. Unless there are none, another try may end otherwise."""
    retests: list[Retest] = []
    """The best trials' settings and the untuned config, the winner first."""
    best: dict[str, Any] | None = None
    """The winner's overrides, by dotted key. They are empty if the untuned config has won."""
    best_return: float | None = None
    """The winner's mean return on the fresh seeds."""
    untuned_return: float | None = None
    """The untuned config's, on the same seeds."""
    gain: float | None = None
    """The score of the best tuned config, less that of the untuned one."""
    gain_interval: tuple[float, float] | None = None
    """The 95% interval of the gain over seeds, widened for the choice among the trials."""

    def facts(self) -> list[tuple[str, str | None]]:
        bad = sum(bool(trial.failure) for trial in self.trials)
        cost = f"{len(self.trials)}, in {self.trial_steps:,} steps"
        return [
            ("search", self.group),
            ("status", self.status),
            ("trials", cost + (f"; {bad} diverged or had no score" if bad else "")),
            ("result", self.verdict()),
            ("not exact", "; ".join(self.inexact_reasons[:3]) or None),
            ("report", self.report),
            ("error", self.error),
        ]

    def table(self) -> tuple[list[str], list[list[str]]]:
        """Return the header and the rows of the scores on fresh seeds."""
        header = ["on fresh seeds", self.metric, *(f"seed {seed}" for seed in self.seeds)]
        return header, [
            [own.title, *(display.number(score) or "none" for score in [own.score, *own.scores])]
            for own in self.retests
        ]

    def _repr_html_(self) -> str:
        best = f"<pre>{html.escape(self.best_as_yaml())}</pre>" if self.best else ""
        return display.html_facts(self.facts()) + display.html_table(*self.table()) + best

    def best_as_yaml(self) -> str:
        """Return the winner's overrides as a config file."""
        return yaml.safe_dump(expanded(self.best or {}, "best"), allow_unicode=True).rstrip()

    def verdict(self) -> str | None:
        """Say what the fresh seeds have shown."""
        if not self.retests:
            return None
        winner = self.retests[0]
        who = "The untuned config" if winner.trial is None else f"Trial {winner.trial}"
        if self.gain is None:
            return f"{who} did best. Some runs have no score, so the gain is unknown."
        change = f"Tuning changes the mean {self.metric} by {self.gain:+.5g}"
        if not self.gain_interval:
            return f"{who} did best. {change}. These seeds give no interval."
        low, high = self.gain_interval
        doubt = " That may be chance: raise search.seeds to tell." if low <= 0 <= high else ""
        return f"{who} did best. {change} (95%: {low:.5g} to {high:.5g}).{doubt}"


def summarize_group_or_search(group: Group) -> GroupSummary | SearchSummary:
    return summarize_search(group) if group.state.search else summarize_group(group)


def summarize_search(group: Group) -> SearchSummary:
    whole, search = summarize_group(group), group.state.search
    assert search
    runs = {run.trial: run for run in whole.runs if run.is_trial}
    summary = SearchSummary(
        **whole.model_dump(include={"group", "uri", "status", "error", "report"}),
        **search.model_dump(include={"metric", "goal", "space", "rungs", "seeds"}),
        trials=[
            TrialSummary(
                **dict(trial) | {"overrides": masked(trial.overrides)},
                run=runs[trial.number].run if trial.number in runs else None,
            )
            for trial in search.trials
        ],
        inexact_reasons=sorted({why for run in whole.runs for why in run.inexact_reasons}),
        trial_steps=sum(run.steps for run in runs.values()),
    )
    has_result = search.is_retesting and not causes(whole.runs, whole.missing)
    return summary.model_copy(update=_result(search, whole.runs) if has_result else {})


def gain_interval(differences: Sequence[float], candidates: int) -> tuple[float, float] | None:
    """Student's interval for the mean, with Bonferroni's correction for the best of several."""
    from scipy.special import stdtrit  # late, for commands that show no interval

    count = len(differences)
    if count < _FEWEST_SEEDS or not all(map(math.isfinite, differences)):
        return None
    quantile = float(stdtrit(count - 1, 1 - _ERROR / 2 / candidates))
    radius = quantile * statistics.stdev(differences) / math.sqrt(count)
    mean = statistics.fmean(differences)
    return (mean - radius, mean + radius) if radius else None


def _result(search: Search, runs: Sequence[MemberSummary]) -> dict[str, Any]:
    def rank(retest: Retest) -> tuple[int, float]:
        scored = [score for score in retest.scores if score is not None]
        return -len(scored), -search.merit(mean_of(scored) or 0)

    untuned, *tuned = (_retest(search, number, runs) for number in [None, *search.finalists])
    retests = sorted([untuned, *tuned], key=rank)  # a tie goes to the untuned config
    result: dict[str, Any] = {
        "retests": retests,
        "best": retests[0].overrides,
        "best_return": retests[0].mean_return,
        "untuned_return": untuned.mean_return,
    }
    pairs = zip(min(tuned, key=rank).scores, untuned.scores, strict=True)
    gains = [ours - theirs for ours, theirs in pairs if ours is not None and theirs is not None]
    if len(gains) == len(search.seeds) and not any(map(math.isnan, gains)):
        result |= {"gain": mean_of(gains), "gain_interval": gain_interval(gains, len(tuned))}
    return result


def _retest(search: Search, trial: int | None, runs: Sequence[MemberSummary]) -> Retest:
    own = [run for run in runs if run.trial == trial and not run.is_trial]

    def mean(metric: str) -> float | None:
        scored = [x for run in own if (x := run.complete_mean(metric)) is not None]
        return mean_of(scored) if len(scored) == len(own) else None

    return Retest(
        trial=trial,
        overrides=own[0].overrides,
        scores=[run.complete_mean(search.metric) for run in own],
        score=mean(search.metric),
        mean_return=mean("return"),
    )
