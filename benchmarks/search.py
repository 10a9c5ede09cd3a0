"""`tune` against PPO's defaults and a random search: python -m benchmarks.search [TASK...] [k=v...]

The random search trains as many random settings to the end as the trials' steps would pay for, and
has its best three trained again on the same fresh seeds.
"""

import math
import sys
import tempfile
from statistics import fmean
from typing import Any

import rollyard
from rollyard.tasks.groups.search_summary import gain_interval

TASKS = {
    "pendulum": ["env.id=Pendulum-v1", "steps=30_000"],
    "double-pendulum": ["env.id=InvertedDoublePendulum-v5", "steps=30_000"],
}
SHARED = ["agent.kind=ppo", "seed=10", "rollout={episodes: 30, videos: 0}"]
"""The rungs and PPO's space were chosen on seed 0."""


def compare(sources: list[str], store: str) -> bool:
    """Returns whether `tune` has beaten the defaults, by an interval that excludes 0."""
    search = rollyard.tune(*sources, store=store)
    runs = search.trial_steps / rollyard.open_run(search.group, store=store).config()["steps"]
    [untuned] = [retest for retest in search.retests if retest.trial is None]
    tuned = next(retest for retest in search.retests if retest is not untuned)

    def returns(recipes: list[dict[str, Any]], *more: Any) -> list[list[float]]:
        group = rollyard.run_group(*sources, {"sweep": {"sets": recipes}}, *more, store=store)
        return [[run.mean_return for run in group.runs if run.overrides == x] for x in recipes]

    drawn = [trial.overrides for trial in search.trials[: math.ceil(runs)]]  # these are random
    scores = returns(drawn, "rollout.episodes=10")
    best = [one for _, one in sorted(zip(scores, drawn, strict=True), key=lambda x: x[0])[-3:]]
    seeds = {"sweep": {"seeds": search.seeds}}
    sources = [source for source in sources if not source.startswith("seed=")]
    random = max(returns(best, seeds), key=fmean)
    gains = [ours - theirs for ours, theirs in zip(random, untuned.scores, strict=True)]

    print(f"  untuned {untuned.score:8.1f}  {_shown(untuned.scores)}")
    print(f"  tune    {tuned.score:8.1f}  {_shown(tuned.scores)}")
    print(f"    {runs:.1f} runs; gain {_shown(search.gain_interval)}; {tuned.overrides}")
    print(f"  random  {fmean(random):8.1f}  {_shown(random)}")
    print(f"    {len(drawn)} runs; gain {_shown(gain_interval(gains, len(best)))}")
    return bool(search.gain_interval and search.gain_interval[0] > 0)


def _shown(numbers: Any) -> str:
    return ", ".join(f"{number:.0f}" for number in numbers or [])


def main(arguments: list[str]) -> int:
    overrides, passed = [word for word in arguments if "=" in word], True
    for task in [word for word in arguments if "=" not in word] or TASKS:
        print(task)
        with tempfile.TemporaryDirectory() as store:
            passed &= compare([*TASKS[task], *SHARED, *overrides], store)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    sys.exit(main(sys.argv[1:]))
