"""Turns the sequential test's findings into a verdict with its reasons.

It also refuses the settings under which no number of episodes could give a verdict.
"""

import math
from collections.abc import Iterator
from typing import Literal

import numpy as np

from rollyard.core.errors import InputError
from rollyard.core.protocols import Array
from rollyard.envs.config import BUILT_IN_METRICS
from rollyard.tasks.config.gate import GateConfig, Requirement
from rollyard.tasks.records.model_registry import Decision, LimitResult
from rollyard.tasks.records.score_ranges import Ranges
from rollyard.tasks.records.scores import Score
from rollyard.tasks.registry.gate.sequential_test import (
    GAIN_ERROR,
    LIMIT_ERROR,
    Assessment,
    Finding,
    LimitFinding,
    assess,
    episodes_needed,
    lower_bound,
    value_range,
)

_ROUNDING = 1e-6
"""How far a value may pass a declared range, as a share of the range's size."""


def require_showable(gate: GateConfig, seen: Ranges) -> None:
    """Refuse a limit that `gate.max_episodes` faultless episodes would not show to hold."""
    for required in gate.requirements():
        if not (known := required.range or _presumed_range(required, seen)):
            continue
        worst, best = sorted(required.sign * end for end in known)
        threshold = required.sign * required.limit
        needed = 0 if worst >= threshold else episodes_needed(best, threshold, worst, LIMIT_ERROR)
        if needed <= gate.most_episodes:
            continue
        if math.isinf(needed):
            problem = f"no number of episodes can show a mean of {required}. Loosen it."
        else:
            problem = (
                f"showing a mean of {required} takes {needed:,} episodes or more, and "
                f"gate.max_episodes is {gate.most_episodes:,}. Raise that, or loosen the limit."
            )
        advice = "" if required.range else f" If its range is another, set {required.range_key}."
        raise InputError(
            f"{required.key}: with {required.name} between {known[0]:g} and {known[1]:g}, "
            f"{problem}{advice}"
        )


def outside_range(gate: GateConfig, seen: Ranges) -> str | None:
    """A message that names a declared range which the values seen have left, if there is one."""
    declared = {"return": ("gate.range", gate.range)}
    declared |= {r.name: (r.range_key, r.range) for r in gate.requirements()}
    for name, (key, ends) in declared.items():
        if ends:
            slack = _ROUNDING * max(map(abs, ends))
            for value in seen.get(name, ()):
                if not ends[0] - slack <= value <= ends[1] + slack:
                    return (
                        f"{key} is [{ends[0]:g}, {ends[1]:g}], but an episode's {name} has "
                        f"been {value:g}. Declare a range that holds every possible value."
                    )
    return None


def is_final(candidate: Score, incumbent: Score | None, gate: GateConfig, seen: Ranges) -> bool:
    """Whether the gate stops after these episodes."""
    assessment = _assess(candidate, incumbent, gate, seen)
    return bool(assessment.is_final) or any(_undecidable(candidate, gate, assessment))


def decide(candidate: Score, incumbent: Score | None, gate: GateConfig, seen: Ranges) -> Decision:
    """The verdict on paired episodes: both policies played the same seeds, in the same order."""
    assessment, count = _assess(candidate, incumbent, gate, seen), len(candidate.returns)
    undecidable = list(_undecidable(candidate, gate, assessment))
    if undecidable and not assessment.rejects:
        raise InputError(" ".join(undecidable))

    decision = Decision(verdict="promote", reason="There is no incumbent to beat.")
    if incumbent and assessment.gain:
        differences = np.subtract(candidate.returns, incumbent.returns)
        decision = _gain_decision(
            differences, assessment.gain, bool(assessment.is_within_margin), gate
        )
    limits = [_limit_result(candidate, finding) for finding in assessment.limits]
    if assessment.promotes:
        reasons = [decision.reason, *_caveats(count, gate, assessment)]
    else:
        status = "broken" if assessment.rejects else "open"
        reasons = [decision.reason] * (decision.verdict != "promote")
        reasons += [
            _limit_reason(result, finding.required, count)
            for result, finding in zip(limits, assessment.limits, strict=True)
            if result.status == status
        ]
        decision = decision.but(verdict="reject" if assessment.rejects else "inconclusive")
    return decision.but(reason=" ".join([*reasons, *undecidable]), limits=limits)


def _presumed_range(required: Requirement, seen: Ranges) -> tuple[float, float] | None:
    """The range that the test would allow for, if that is finite and the limit lies in it.

    A metric is taken for a rate until a value other than 0 and 1 is seen.
    """
    if required.name in BUILT_IN_METRICS and required.name not in seen:
        return None
    ends = np.array(seen.get(required.name, (0, 1)), float)
    low, high = map(float, value_range(ends, None, None))
    return (low, high) if np.isfinite(ends).all() and low <= required.limit <= high else None


def _values(score: Score, required: Requirement) -> Array:
    """The values of a limited metric that the test is given, `[episode]`.

    If some episodes lack the metric, only an infinite value is evidence. All others count as just
    at the limit, which neither shows nor breaks it.
    """
    column = score.columns().get(required.name) or [None] * len(score.returns)
    if None in column:
        column = [required.limit if v is None or math.isfinite(v) else v for v in column]
    return np.array(column, float)


def _assess(
    candidate: Score, incumbent: Score | None, gate: GateConfig, seen: Ranges
) -> Assessment:
    columns = {required.name: _values(candidate, required) for required in gate.requirements()}
    theirs = np.array(incumbent.returns) if incumbent else None
    return assess(columns | {"return": np.array(candidate.returns)}, theirs, gate, seen)


def _undecidable(candidate: Score, gate: GateConfig, assessment: Assessment) -> Iterator[str]:
    """A message for each limit that no further episodes could show to hold."""
    counts, episodes = candidate.reported, len(candidate.returns)
    for name in gate.limits:
        if (count := counts.get(name, 0)) < episodes:
            some = f"only {count:,} of {episodes:,} episodes reported it"
            problem = some if count else "no episode's info held it"
            yield (
                f"gate.limits.{name}: {problem}, so it has no mean. "
                f"Say what its absence means, as in gate.limits.{name}.missing=0."
            )
    for finding in assessment.limits:
        required, worst = finding.required, finding.worst
        if required.sign * worst == -math.inf and not finding.fails:
            yield (
                f"{required.key}: an earlier episode's {required.name} was {worst:g}, so no number "
                f"of episodes can show a mean of {required}. Limit a metric that stays finite."
            )


def _gain_decision(
    differences: Array, gain: Finding, is_within_margin: bool, gate: GateConfig
) -> Decision:
    count, mean = len(differences), float(differences.mean())
    low, high = float(gain.low), float(gain.high)
    better = f"better by more than the margin, {gate.margin:g}" if gate.margin else "better"
    if gain.passes:
        decision = Decision(verdict="promote", reason=f"The candidate is {better}.")
    elif gain.fails:
        decision = Decision(verdict="reject", reason="The candidate is worse.")
    elif is_within_margin:
        decision = Decision(verdict="inconclusive", reason=f"The candidate is not {better}.")
    else:
        reason = f"{count:,} episodes do not show that the candidate is {better}."
        needed = episodes_needed(mean, gate.margin, low - high, GAIN_ERROR)
        if gate.most_episodes < needed < math.inf:
            reason += (
                f" With returns from {low:.5g} to {high:.5g}, a gain of {mean:.3g} takes "
                f"{needed:,} episodes or more to show."
            )
        decision = Decision(verdict="inconclusive", reason=reason)
    interval = (
        lower_bound(differences, low - high, GAIN_ERROR),
        0 - lower_bound(-differences, low - high, GAIN_ERROR),
    )
    return decision.but(difference=mean, interval=interval, range=(low, high))


def _limit_result(candidate: Score, finding: LimitFinding) -> LimitResult:
    required = finding.required
    values = [v for v in candidate.columns().get(required.name, ()) if v is not None]
    mean = sum(values) / len(values) if values else None
    status: Literal["holds", "broken", "open"] = "broken" if finding.fails else "open"
    bound = None
    if mean is not None and len(values) == len(candidate.returns):
        status = "holds" if finding.passes else status
        worst = required.sign * finding.worst
        signed = required.sign * np.array(values, float)
        bound = 0 + required.sign * lower_bound(signed, worst, LIMIT_ERROR)
        bound = bound if math.isfinite(mean) else mean
    return LimitResult(
        name=required.name,
        kind=required.kind,
        limit=required.limit,
        status=status,
        mean=mean,
        bound=bound,
        reported=len(values),
    )


def _limit_reason(result: LimitResult, required: Requirement, count: int) -> str:
    name, noun = result.name, "floor" if result.kind == "floor" else "limit"
    if result.status == "broken":
        side = "below" if required.sign > 0 else "above"
        return f"Its mean {name}, {result.mean:.5g}, is {side} the {noun} of {result.limit:g}."
    return (
        f"{count:,} episodes do not show that its mean {name} is {required}: it is "
        f"{result.mean:.5g}, with a 95% bound of {result.bound:.5g}."
    )


def _caveats(count: int, gate: GateConfig, assessment: Assessment) -> Iterator[str]:
    """The warning that, without a declared range, a rare episode may be worse than any seen."""
    unseen, keys = [], []
    if assessment.gain and not gate.range:
        unseen.append(f"return below {float(assessment.gain.low):.5g}")
        keys.append("gate.range")
    for finding in assessment.limits:
        if not (required := finding.required).range:
            side = "below" if required.sign > 0 else "above"
            unseen.append(f"{required.name} {side} {finding.worst:.5g}")
            keys.append(required.range_key)
    if unseen:
        share = 100 * (1 - 0.05 ** (1 / count))
        yield (
            f"Without {' and '.join(dict.fromkeys(keys))}, {count:,} episodes cannot exclude a "
            f"failure in {share:.2g}% of episodes that is worse than any seen "
            f"({', or '.join(dict.fromkeys(unseen))})."
        )
