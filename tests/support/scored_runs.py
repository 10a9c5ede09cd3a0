"""Runs whose scores are given, written as the records that the steps would have left."""

from rollyard.infra.stores import open_store
from rollyard.tasks.groups.group import GroupState, Member, groups_of
from rollyard.tasks.records import manifests, metrics
from rollyard.tasks.records.commits import commit, write_files
from rollyard.tasks.records.scores import Score
from rollyard.tasks.runs.lease import Attempt
from rollyard.tasks.runs.run import Run
from tests.support.pipelines import config_of

BASE = ["env.id=Maze-v0", "agent.kind=ppo", "steps=400", "prefill.steps=10"]


def score_of(values):
    """A metric, `cost`, is the return's opposite. A pair gives both, and None is no cost."""
    pairs = [value if isinstance(value, tuple) else (value, -value) for value in values]
    outcomes = [
        {
            "seed": 10 + index,
            "reward": reward,
            "frames": 5,
            "metrics": {} if cost is None else {"cost": cost},
        }
        for index, (reward, cost) in enumerate(pairs)
    ]
    return Score.of([{"outcome": outcome, "capped": False} for outcome in outcomes], ["cost"])


def written(store, name, *overrides, curve=(1, 2, 3, 4), final=(5,), every=100, videos=(), **state):
    """`curve` has an episode or a list of them for each round, and `final` the rollout's episodes.

    `videos` are contents by episode, and `state` goes into the log.
    """
    config, run = config_of(*BASE, *overrides), Run(name, open_store(store) / name)
    shared = {"config": config.plain(), "code": state.pop("code", {}), "inputs": {}, "inexact": []}
    nothing = {"identity": {}, "spaces": {}, "origin": None, "packages": {}, "git": None}
    commit(run.folder, manifests.RunManifest(**shared, **nothing))
    commit(run.folder / "prefill", manifests.Prefill(chunks=[], frames=10, baseline=score_of([0])))
    links = {}
    for index, value in enumerate(curve, 1):
        step = index * every
        tag, score = (
            f"{step:012d}-00000000",
            score_of(value if isinstance(value, list) else [value]),
        )
        rules = {"weights_sha256": "", "conditions": run.conditions()}
        rules["metrics"] = config.env.metrics
        commit(
            run.folder / "evaluations" / tag, manifests.Evaluation(step=step, score=score, **rules)
        )
        run.folder.write(f"snapshots/{tag}/{manifests.WEIGHTS}", b"")
        row = metrics.row(
            step, episode={"return": score.returns[0] / 2}, time={"collect": 2, "learn": 1}
        )
        run.folder.write(f"metrics/{step:012d}.jsonl", metrics.encode_rows([row]))
    if curve:
        folder = run.folder / "checkpoints" / tag
        files = write_files(folder, {manifests.WEIGHTS: b""})
        facts = {"episodes": 3, "seconds": 12, "ends_round": True, "machine": {}}
        saved = commit(folder, manifests.Checkpoint(files=files, step=step, **facts))
        links["checkpoints"] = [run.link(saved)]
    if state.setdefault("status", "completed") == "completed":
        folder, films = run.folder / "rollouts" / tag, dict(videos).values()
        files = write_files(folder, {f"video-{i:05d}.mp4": v for i, v in enumerate(films)})
        facts = {"snapshot": run.ranking()[0], "weights_sha256": "", "frames": 5}
        if list(videos) != list(range(len(videos))):  # else as in the older formats
            facts["video_episodes"] = list(videos)
        rollout = commit(folder, manifests.Rollout(files=files, score=score_of(final), **facts))
        links["rollout"] = run.link(rollout)
    run.update(lambda old: old.but(attempt=Attempt.new(), **links, **state))
    return Run(name, run.folder)


def seeds(store, prefix, finals, *overrides, **options):
    return [
        written(store, f"{prefix}-{seed}", f"seed={seed}", *overrides, final=[final], **options)
        for seed, final in enumerate(finals)
    ]


def failed_group(store, name, folders):
    members = [Member(folder=one, seed=seed, overrides={}) for seed, one in enumerate(folders)]
    entry = GroupState(status="failed", attempt=Attempt.new(), config={}, members=members, owner="")
    groups_of(open_store(store)).first_generation(name).log.append(entry)
