"""The papers' sizes, without Prefect: python -m benchmarks.gpu VIDEOS_TRAIN VIDEOS_TEST [CONFIG...]

Times an update, learns cartpole_balance from pixels, and sets TIA beside Dreamer on video.
With `debug` for a config, it only shows that all of this runs.
"""

import sys

from benchmarks.bare import bare
from rollyard.core.seeds import Purpose

# Eight simulators in subprocesses, since rendering is slower than learning.
CARTPOLE = {
    "env": {"id": "dmc_cartpole_balance", "count": 8, "parallel": "process"},
    "steps": 100_000,
}


def update_time(changes: list[str]) -> None:
    with bare("dreamer-dmc", {"prefill.steps": 1000}, *changes, "agent.pretrain=1e6") as run:
        milliseconds, first = run.milliseconds_per_update(10)
    print(f"An update: {milliseconds:.1f} ms (aim: 15 or less); the first took {first:.0f} s")


def score(label: str, *sources: str | dict[str, object]) -> None:
    with bare(*sources) as run:
        run.train_to(run.config.steps)
        mean = run.score(run.config.rollout.episodes, Purpose.ROLLOUT)
    print(f"{label}: {mean:.0f} at {run.config.steps:,} steps, in {run.seconds:.0f} s", flush=True)


def main(train: str, test: str, *changes: str) -> None:
    update_time(list(changes))
    score("Dreamer, plain (aim: 400 or more)", "dreamer-dmc", CARTPOLE, *changes)
    folders = {"video_dir_train": train, "video_dir_test": test}
    video = {"env": {"id": "dmc_cartpole_balance_video", "kwargs": folders}}
    for kind in ("dreamer", "tia"):
        score(f"{kind}, unseen videos", f"{kind}-dmc", CARTPOLE, video, *changes)


if __name__ == "__main__":
    main(*sys.argv[1:])
