"""Does MLSH specialise? python -m benchmarks.hierarchies [bandits|fourrooms|plot]... [k=v...]"""

import sys
import tempfile
from pathlib import Path
from statistics import fmean, median

import numpy as np

from benchmarks.bare import bare
from benchmarks.running import measure, rollyard, training_rows
from rollyard.core.protocols import Array, Arrays
from rollyard.core.seeds import Purpose
from rollyard.envs.suite import families
from rollyard.tasks.evaluation.scoring import score_weights
from rollyard.tasks.reports.charts import line_chart

SEEDS, FLOOR, MOST_SECONDS = range(5), 35, 120
ROOM_SEEDS, ROOM_STEPS = range(10, 15), 100
PLOT = Path(__file__).parents[1] / "docs/images/adaptation.svg"
ITERATIONS = 20
FLAT = [
    "env={id: MovementBandits-v0, count: 8}",
    "agent={kind: ppo, n_steps: 50, batch_size: 100, learning_rate: 1e-3, ent_coef: 0.01}",
    "steps=2_561_000",
]


def outcome(*sources: str) -> tuple[list[float], list[list[float]], float]:
    """By task, on fresh episodes: new masters and each sub-policy. And the seconds of training."""
    with tempfile.TemporaryDirectory() as store:
        where = ("--store", store, "--json")
        measure(rollyard("run", *sources, "rollout.videos=0", "--name", "run", *where))
        scored = measure(rollyard("evaluate", "run", "--episodes", "400", "--seed", "99", *where))
        rows = training_rows(store)
    tasks = scored.result["tasks"]
    table = [task["subpolicies"] for task in tasks]
    return [task["mean_return"] for task in tasks], table, rows[-1]["run/seconds"]


def bandits(overrides: list[str]) -> None:
    for ranks in (1, 2):
        passed = 0
        for seed in SEEDS:
            placed = (f"seed={seed}", f"train.resources.ranks={ranks}")
            masters, table, seconds = outcome("mlsh-bandits", *placed, *overrides)
            apart = max(min(table[0][k], table[1][1 - k]) for k in (0, 1))
            passed += min(apart, *masters) >= FLOOR and seconds < MOST_SECONDS
            print(*placed, np.round(masters, 1), np.round(table, 1).tolist(), f"{seconds:.0f} s")
        print(f"On {ranks} rank(s), {passed} of 5 specialise in time (aim: 4)", flush=True)


def fourrooms_optimum(goal: int) -> tuple[float, float, Array]:
    """By dynamic programming: the best return, and a sub-policy's return and action in each cell.

    A sub-policy cannot see the time, so it always takes the action that is best at the first step.
    """
    cells = np.arange(len(families.CELLS))
    moves = np.zeros((len(cells), 4, len(cells)))
    for cell, action in np.ndindex(len(cells), 4):
        if (moved := families.NEIGHBOURS[cell][action]) is None:
            moves[cell, action, cell] = 1
            continue
        free = [other for other in families.NEIGHBOURS[moved] if other is not None]
        moves[cell, action, moved] = 1 - families.SLIP
        moves[cell, action, free] = families.SLIP / len(free)
    reward, best, earned = cells == goal, np.zeros(len(cells)), np.zeros(len(cells))
    for _ in range(ROOM_STEPS):
        worth = moves @ (reward + best)
        best = worth.max(axis=1)
    actions = worth.argmax(axis=1)
    for _ in range(ROOM_STEPS):
        earned = moves[cells, actions] @ (reward + earned)
    return best[families.START], earned[families.START], actions


def fourrooms(overrides: list[str]) -> None:
    best, earned, _ = zip(*map(fourrooms_optimum, families.GOALS), strict=True)
    for name, returns in (("The optimum", best), ("With a sub-policy for each goal", earned)):
        print(f"{name}: {fmean(returns):.2f}: {np.round(returns, 2)}")
    scores = []
    for seed in ROOM_SEEDS:
        masters, table, seconds = outcome("mlsh-fourrooms", f"seed={seed}", *overrides)
        scores.append(fmean(masters))
        shown = f"{scores[-1]:.1f}: {np.round(masters, 1)}"
        print(f"seed={seed}", shown, np.round(table).tolist(), f"{seconds:.0f} s", flush=True)
    print(f"Median: {median(scores):.1f} (aim: 62, with 30 on the second and third goals)")


def flat_curve(start: Arrays | None) -> list[tuple[float, float]]:
    """PPO on one task, in iterations of 400 steps: the mean of two seeds on each task."""
    returns = np.zeros(ITERATIONS)
    for seed in range(4):
        with bare(*FLAT, f"env.kwargs.task={seed % 2}", f"seed={seed}") as run:
            if start:
                run.trainer.load(start, None)
            for iteration in range(ITERATIONS):
                run.trainer.advance(lambda: False)
                returns[iteration] += fmean(o["reward"] for o in run.collector.take_outcomes()) / 4
    return list(zip(range(0, 400 * ITERATIONS, 400), returns.tolist(), strict=True))


def plot(overrides: list[str]) -> None:
    with bare("mlsh-bandits", f"evaluate.adaptation.iterations={ITERATIONS}", *overrides) as run:
        run.train_to(run.config.steps)
        tasks = score_weights(run.context, run.trainer.weights(), 0, Purpose.ROLLOUT, 8).score.tasks
    with bare(*FLAT, "env.count=128", "agent={batch_size: 800, n_epochs: 4}") as run:
        run.train_to(run.config.steps)  # each episode draws its task
        shared = run.trainer.weights()
    curves = {
        "new PPO": flat_curve(None),
        "MLSH": np.mean([task.curve for task in tasks], axis=0).tolist(),
        "PPO, trained on both tasks": flat_curve(shared),
    }
    PLOT.write_text(line_chart(curves).image() + "\n", encoding="utf-8")
    for name, curve in curves.items():
        print(name, [round(mean, 1) for _, mean in curve])


if __name__ == "__main__":
    parts = {"bandits": bandits, "fourrooms": fourrooms, "plot": plot}
    given = [argument for argument in sys.argv[1:] if "=" in argument]
    for part in [word for word in sys.argv[1:] if word not in given] or parts:
        parts[part](given)
