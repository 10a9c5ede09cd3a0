"""TIA and Dreamer among distractors: python -m benchmarks.separation [ARM...] [SEED...] [k=v...]

Prints a line of JSON for each run: the last policy's return and, for TIA, the probes and the mask.
"""

import json
import sys
import time
from typing import Any

import numpy as np
from scipy import stats

from benchmarks.bare import Bare, bare
from rollyard.agents.nn.layers import Layers, Tensor, Tensors
from rollyard.core.protocols import Array, Arrays
from rollyard.core.seeds import Purpose, episode_seed, generator
from rollyard.envs.suite.distractors import Distractors

ARMS = {
    "tia": ["tia-distractors"],
    "dreamer": ["dreamer-distractors"],
    "undistracted": ["dreamer-distractors", "env.kwargs.count=0"],
    "weighted": ["dreamer-distractors", "agent.reward_scale=25"],  # about TIA's own
    "inverse": ["dreamer-distractors", "agent={kind: inverse, deter_size: 48, cnn_depth: 9}"],
}
EPISODES, LENGTH = 300, 16


def held_out(run: Bare) -> tuple[Arrays, Array]:
    """Random episodes on seeds of evaluation, `[time, episode, ...]`, and where the agent was."""
    env, rng, episodes = Distractors(**run.config.env.kwargs), generator(0, "held out"), []
    for index in range(EPISODES):
        seen, _ = env.reset(seed=episode_seed(run.config.seed, Purpose.EVALUATE, "probe", index))
        rows = [(seen, np.zeros(2, np.float32), 0.0, env.agent_mask())]
        while len(rows) < LENGTH:
            action = rng.uniform(-1, 1, 2).astype(np.float32)
            seen, reward, *_ = env.step(action)
            rows.append((seen, action, reward, env.agent_mask()))
        episodes.append([np.array(column) for column in zip(*rows, strict=True)])
    seen, action, reward, cover = (np.stack(x, axis=1) for x in zip(*episodes, strict=True))
    first = np.broadcast_to(np.arange(LENGTH)[:, None] == 0, reward.shape)
    rows = {"observation": seen, "action": action, "reward": np.float32(reward), "first": first}
    return rows | {"terminated": np.zeros_like(first)}, cover


def explained(states: Array, reward: Array) -> float:
    """R² of a new two-layer probe, which is fitted, stopped and scored on separate episodes."""
    from keras import ops

    from rollyard.agents.nn import backend
    from rollyard.agents.nn.network import Network
    from rollyard.agents.nn.optimizers import GroupedAdam

    x, y = (np.concatenate(a[1:].swapaxes(0, 1)) for a in (states, reward[..., None]))
    x, y = ((a - a.mean(axis=0)) / (a.std(axis=0) + 1e-6) for a in (x, y))
    fitted, *unseen = np.split(np.arange(len(x)), [len(x) * 7 // 10, len(x) * 8 // 10])

    def forward(layers: Layers, inputs: Tensors) -> Tensor:
        return layers.dense("probe.out", layers.mlp("probe", inputs["x"], [64, 64], "elu"), 1)

    probe = Network(forward, {"x": x.shape[1:]})
    adam = GroupedAdam(probe.layout.shapes, {"probe": 3e-3}, 100, 0, "float32")

    def step(groups: Any, x: Tensor, y: Tensor) -> Any:
        def loss(weights: Tensors) -> tuple[Tensor, None]:
            return ops.mean(ops.square(forward(Layers(weights, ops), {"x": x}) - y)), None

        return adam.step(groups, loss)[0]

    groups, update = adam.initial_groups(probe.initial_weights(0)), backend.jit(step, xla=False)
    scores = []
    for batches in generator(0, "probe").choice(fitted, (20, 50, 128)):
        for rows in batches:
            groups = update(groups, x[rows], y[rows])
        predict = probe.bind(adam.weights(groups))
        scores.append(
            [1 - np.mean((predict({"x": x[r]}) - y[r]) ** 2) / y[r].var() for r in unseen]
        )
    # An overfitted probe would score low on anything, so it stops at its best on unseen episodes.
    return float(max(scores)[1])


def overlap(mask: Array, cover: Array) -> float:
    """Soft intersection over union."""
    return float(np.minimum(mask, cover).sum() / np.maximum(mask, cover).sum())


def best_constant_overlap(cover: Array) -> float:
    """Of the best mask that is the same in every frame, pixel by pixel, by Dinkelbach's method."""
    frames, best = cover.reshape(-1, *cover.shape[2:]), 0.0
    for _ in range(20):  # raising a pixel pays while enough frames lie above it
        best = overlap(np.quantile(frames, 1 / (1 + best), axis=0) + 0 * frames, frames) or 1e-3
    return best


def separation(run: Bare) -> dict[str, float]:
    from keras import ops

    from rollyard.agents.dreamer.unrolling import SEEDS, Noise, observe

    trainer, (rows, cover) = run.trainer, held_out(run)
    model, layers = trainer._learner.model, trainer._learner.layers(trainer._state.groups)
    batch = {key: ops.convert_to_tensor(x) for key, x in trainer._inputs.batch(rows).items()}
    noise = Noise(ops.convert_to_tensor(np.arange(2 * SEEDS, dtype=np.uint32).reshape(-1, 2)))
    targets = model.task.encoders.targets(layers, batch)
    task, other = (
        observe(layers, stream, batch, targets, noise, LENGTH).state
        for stream in (model.task, model.distractor)
    )
    mask = np.asarray(model.mix(layers, task, other)["image_0"].mask).reshape(cover.shape)
    by_time = (LENGTH, EPISODES, -1)
    return {
        "task_r2": explained(np.reshape(task, by_time), rows["reward"]),
        "distractor_r2": explained(np.reshape(other, by_time), rows["reward"]),
        "mask_overlap": overlap(mask, cover),
        "constant_overlap": best_constant_overlap(cover),
    }


def outcome(arm: str, seed: int, overrides: list[str]) -> dict[str, float]:
    with bare(*ARMS[arm], f"seed={seed}", *overrides) as run:
        start = time.process_time()
        updates = run.train_to(run.config.steps)["updates"]
        result = {"cpu_seconds": time.process_time() - start, "updates": updates}
        world = ("model", "disen.", "decode")
        weights = run.trainer.weights().items()
        result["weights"] = sum(x.size for name, x in weights if name.startswith(world))
        result["return"] = run.score(100, Purpose.ROLLOUT)
        return result | (separation(run) if arm == "tia" else {})


def main(arguments: list[str]) -> None:
    overrides = [word for word in arguments if "=" in word]
    seeds = [int(word) for word in arguments if word.isdigit()] or range(5)
    returns: dict[str, list[float]] = {}
    for arm in [word for word in arguments if word in ARMS] or ARMS:
        for seed in seeds:
            result = outcome(arm, seed, overrides)
            returns.setdefault(arm, []).append(result["return"])
            print(json.dumps({"arm": arm, "seed": seed} | result), flush=True)
    for arm in returns if "tia" in returns and len(seeds) > 1 else ():
        if arm != "tia":
            test = stats.ttest_ind(returns["tia"], returns[arm], equal_var=False)
            low, high = test.confidence_interval()
            print(f"tia less {arm}: {(low + high) / 2:.1f}, 95% from {low:.1f} to {high:.1f}")


if __name__ == "__main__":
    main(sys.argv[1:])
