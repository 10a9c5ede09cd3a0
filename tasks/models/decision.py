"""From two policies' episodes to a verdict."""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy.special import stdtrit

from rollyard.core.errors import InputError
from rollyard.tasks.models.config import GateConfig, Limit
from rollyard.tasks.models.records import Decision
from rollyard.tasks.records.scores import Score


def decide(candidate: Score, incumbent: Score | None, gate: GateConfig) -> Decision:
    """The scores' episodes are pairs: both policies met the same seeds, in the same order."""
    if incumbent is None:
        decision = Decision(verdict="promote", reason="There is no incumbent to beat.")
    else:
        decision = _on_returns(np.subtract(candidate.returns, incumbent.returns).tolist(), gate)
    if breaches := list(_breaches(candidate.means(), gate)):
        return decision.but(verdict="reject", reason=" ".join(breaches))
    return decision


def _on_returns(differences: Sequence[float], gate: GateConfig) -> Decision:
    """Student's interval. A correction for skew would cost more power than the gate has."""
    count, mean = len(differences), float(np.mean(differences))
    radius = float(stdtrit(count - 1, 0.975) * np.std(differences, ddof=1) / np.sqrt(count))
    low, high = mean - radius, mean + radius
    better = f"better by more than the margin, {gate.margin:g}" if gate.margin else "better"
    if low > gate.margin:
        decision = Decision(verdict="promote", reason=f"The candidate is {better}.")
    elif high < 0:
        decision = Decision(verdict="reject", reason="The candidate is worse.")
    else:
        reason = f"{count:,} episodes do not show that the candidate is {better}."
        decision = Decision(verdict="inconclusive", reason=reason)
    return decision.but(difference=mean, interval=(low, high))


def _breaches(means: dict[str, float], gate: GateConfig) -> Iterator[str]:
    limits = [(name, "limit", limit) for name, limit in gate.limits.items()]
    if gate.floor is not None:
        limits.append(("return", "floor", Limit(min=gate.floor)))
    for name, kind, limit in limits:
        if name not in means:
            raise InputError(f"gate.limits.{name}: no episode's info held it, so it has no mean.")
        # Written so that NaN breaks either bound.
        if limit.min is not None and not means[name] >= limit.min:
            yield f"Its mean {name}, {means[name]:.5g}, is below the {kind} of {limit.min:g}."
        if limit.max is not None and not means[name] <= limit.max:
            yield f"Its mean {name}, {means[name]:.5g}, is above the {kind} of {limit.max:g}."
