"""A whole run's peak memory against its replay's size: python -m benchmarks.world_memory"""

import tempfile

from benchmarks.running import measure, rollyard

ROW_BYTES = 64 * 64 * 3
SHARED = [
    "env={id: 'benchmarks.world_speed:Blank', kwargs: {size: pixels}, time_limit: 100}",
    "agent={kind: dreamer, cnn_depth: 2, batch_size: 4, pretrain: 1}",
    "agent={train_every: 2000, train_steps: 1}",
    "evaluate={every: 1e9, episodes: 1}",
    "rollout={episodes: 1, videos: 0}",
]


def peaks(rows: int) -> list[float]:
    """Of a run that overfills its replay, and of the command that resumes and extends it."""
    with tempfile.TemporaryDirectory() as store:
        command = rollyard("run", *SHARED, f"agent.replay_capacity={rows}", "--store", store)
        lengths = (rows + 4000, rows + 8000)
        return [measure([*command, f"steps={n}"], memory=True).peak_megabytes for n in lengths]


if __name__ == "__main__":
    sizes = {rows * ROW_BYTES / 1e6: peaks(rows) for rows in (10_000, 160_000)}
    for raw, (first, resumed) in sizes.items():
        print(
            f"A replay of {raw:,.0f} MB: a peak of {first:,.0f} MB, and {resumed:,.0f} MB resumed"
        )
    (small, low), (large, high) = sizes.items()
    growth = max(more - less for less, more in zip(low, high, strict=True)) / (large - small)
    print(f"Each further byte of replay takes {growth:.2f} bytes (aim: 1.2 or less)")
