"""Does TIA keep task and distractor apart? python -m benchmarks.separation KIND SEED [k=v...]

Prints one line of JSON: the return on unseen backgrounds and, for TIA, the probes and the mask.
"""

import json
import sys
from typing import Any

import numpy as np

from benchmarks.bare import Bare, bare
from benchmarks.spotlight import Spotlight
from rollyard.core.protocols import Array, Arrays
from rollyard.core.seeds import Purpose, episode_seed, generator

SHARED = [
    "env={id: 'benchmarks.spotlight:Spotlight', count: 2}",
    "agent={num_units: 64, batch_size: 16, batch_length: 8, horizon: 8, model_lr: 2e-3}",
    "agent={pcont: false, cnn_act: elu, reward_scale: 100}",
    "agent={train_every: 50, train_steps: 25, replay_capacity: 50_000}",
    "prefill.steps=4000",
    "steps=20_000",
]
# Dreamer's one stream is widened until the two world models have about as many weights.
SIZES = {
    "tia": [
        "agent={kind: tia, deter_size: 32, stoch_size: 4, cnn_depth: 8}",
        "agent={disen_deter_size: 32, disen_stoch_size: 16, disen_cnn_depth: 8}",
        "agent={disen_neg_rew_scale: 1000, disen_rec_scale: 0.6}",
    ],
    "dreamer": ["agent={kind: dreamer, deter_size: 48, stoch_size: 20, cnn_depth: 12}"],
}
EPISODES, LENGTH = 200, 26


def held_out(run: Bare) -> tuple[Arrays, Array]:
    """Random episodes on seeds of evaluation, `[time, episode, ...]`, and where the agent was."""
    env, rng, episodes = Spotlight(), generator(0, "held out"), []
    for index in range(EPISODES):
        seen, _ = env.reset(seed=episode_seed(run.config.seed, Purpose.EVALUATE, "probe", index))
        rows = [(seen, np.zeros(2, np.float32), 0.0, env.cover())]
        while len(rows) < LENGTH:
            action = rng.uniform(-1, 1, 2).astype(np.float32)
            seen, reward, *_ = env.step(action)
            rows.append((seen, action, reward, env.cover()))
        episodes.append([np.array(column) for column in zip(*rows, strict=True)])
    seen, action, reward, cover = (np.stack(x, axis=1) for x in zip(*episodes, strict=True))
    first = np.broadcast_to(np.arange(LENGTH)[:, None] == 0, reward.shape)
    rows = {"observation": seen, "action": action, "reward": np.float32(reward), "first": first}
    return rows | {"terminated": np.zeros_like(first)}, cover


def explained(states: Array, reward: Array) -> float:
    """R² of a new two-layer probe, fitted on half of the episodes and scored on the others."""
    import keras

    keras.utils.set_random_seed(0)
    half = EPISODES // 2
    x, y = states[1:], (reward[1:] - reward[1:].mean()) / reward[1:].std()
    x = (x - x.mean(axis=(0, 1))) / (x.std(axis=(0, 1)) + 1e-6)
    (x_fit, x_test), (y_fit, y_test) = (
        [np.concatenate(part.swapaxes(0, 1)) for part in (a[:, :half], a[:, half:])] for a in (x, y)
    )
    probe = keras.Sequential(
        [*(keras.layers.Dense(64, "elu") for _ in "ab"), keras.layers.Dense(1)]
    )
    probe.compile(keras.optimizers.Adam(3e-3), "mse")
    # An overfitted probe would score low on anything, so it stops at its best on unseen episodes.
    best = keras.callbacks.EarlyStopping(patience=15, restore_best_weights=True)
    probe.fit(x_fit, y_fit, 128, 150, verbose=0, validation_split=0.2, callbacks=[best])
    return float(1 - np.mean((probe.predict(x_test, verbose=0)[:, 0] - y_test) ** 2) / y_test.var())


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


def main(kind: str, seed: str, *overrides: str) -> None:
    with bare(*SHARED, *SIZES[kind], f"seed={seed}", *overrides) as run:
        metrics = run.train_to(run.config.steps)
        weights = run.trainer.weights()
        world = [x.size for k, x in weights.items() if k.startswith(("model", "disen.", "decode"))]
        result: dict[str, Any] = {"kind": kind, "seed": int(seed), "weights": sum(world)}
        result |= {"seconds": run.seconds, "return": run.score(100, Purpose.ROLLOUT)}
        result |= separation(run) if kind == "tia" else {}
        print(json.dumps(metrics), file=sys.stderr)
        print(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
