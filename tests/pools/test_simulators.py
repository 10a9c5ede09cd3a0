"""A simulator with an interpreter and config files of its own, on a process pool."""

import shutil

from rollyard.tasks.records.manifests import Checkpoint, Rollout
from tests.support.interpreters import FOREIGN, simulator_python
from tests.support.pipelines import stored_run
from tests.support.tables import assert_tables_agree


def test_it_trains_with_checkpoints_by_episodes_and_its_tables_agree(site, tmp_path):
    for folder, name in [("project", "rules.yaml"), ("common", "laydown.yaml")]:
        (tmp_path / folder).mkdir()
        shutil.copy(FOREIGN / name, tmp_path / folder)
    summary, _ = site.command(
        *("run", "--name", "network", "--json", "agent.kind=toy", "steps=500", "prefill.steps=20"),
        f"env.python={simulator_python(tmp_path / 'python')}",
        "env={id: 'netsim:Network', count: 2, metrics: {down: sum}}",
        "env.kwargs={rules: rules.yaml, laydown: ../common/laydown.yaml}",
        "train={pool: process, checkpoint_episodes: 10, checkpoint_seconds: 1e6, keep: 100}",
        "evaluate={every: 500, episodes: 2}",
        "rollout={episodes: 3, videos: 0, csv: true}",
        cwd=tmp_path / "project",
    )
    assert summary["status"] == "completed" and summary["exact"]
    run = stored_run(site.store, "network")
    *counts, last = [
        run.follow(link, Checkpoint).manifest.episodes for link in run.state.checkpoints
    ]
    assert [count // 10 for count in counts] == list(range(1, len(counts) + 1))
    assert all(count % 10 < 2 for count in counts) and 40 <= last <= counts[-1] + 11
    kept = [file.key.partition("/")[2] for file in (run.folder / "inputs").files()]
    assert sorted(kept) == ["laydown.yaml", "rules.yaml"]
    episodes, steps = assert_tables_agree(run.follow(run.state.rollout, Rollout))
    assert len(episodes) == 3 and "observation.load[1][0]" in steps[0] and "down" in episodes[0]
    site.assert_nothing_runs("network")
