"""The gate on real episodes, against rare disasters, rare crashes and sparse metrics."""

import json
import math
import re
import shutil

import pytest

import rollyard
from rollyard import InputError
from rollyard.infra.stores import open_store
from rollyard.tasks.records.commits import digest, sha256
from rollyard.tasks.records.model_registry import Model
from rollyard.tasks.registry.gate.comparison import compare
from rollyard.tasks.registry.retraining import require_fit
from rollyard.tasks.runs.lookup import find_snapshot
from tests.support import rare_events
from tests.support.gate_policies import ask, gate_of
from tests.support.pipelines import ROOT, command, config_of
from tests.support.rare_events import HERE

# It samples its actions, so it takes action 1 now and then whatever its weights.
BRIEF = [
    "agent={kind: toy, n_steps: 20}",
    "env.count=2",
    "prefill.steps=10",
    "steps=90",
    "evaluate={episodes: 2, deterministic: false}",
    "rollout={episodes: 1, videos: 0}",
]
IDLE = f"{HERE}:idle"
STAGED = f"env.id={HERE}:StagedDisaster"
FEW = "max_episodes=100"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Trains each run once for the module."""
    home = tmp_path_factory.mktemp("rare_events")
    sources = {
        "rare": [f"env.id={HERE}:RareDisaster", "agent.n_steps=500", "env.count=8", "steps=16010"],
        "calm": [STAGED],
        "safe": [f"env={{id: '{HERE}:Crashes', kwargs: {{rate: 0}}, metrics: [crashes]}}"],
        "crashing": [f"env={{id: '{HERE}:Crashes', kwargs: {{rate: 0.02}}, metrics: [crashes]}}"],
        "sparse": [f"env.id={HERE}:SparseInfo", "env.metrics=[success, cost]"],
    }

    def folder(name):
        if not (home / name).exists():
            overrides = sources.get(name, [STAGED, f"env.kwargs.during={name}"])
            rollyard.run(*BRIEF, *overrides, store=home, name=name)
        return home / name

    return folder


@pytest.fixture
def have(store, trained):
    """Copies a run into this test's own store."""
    return lambda name: shutil.copytree(trained(name), store / name).name


def compared(store, candidate, incumbent, *settings):
    return compare((candidate, incumbent), open_store(store), gate_of(*settings), False).manifest


def lowest_allowed_for(store, candidate, incumbent=IDLE):
    return compared(store, candidate, incumbent, "max_episodes=10").decision.range[0]


def in_format_4(run):
    """As it was stored before checkpoints and snapshots held the extremes of training."""
    renamed = {}
    for path in [*run.glob("*/*/manifest.json"), *sorted(run.glob("log/*.json"))]:
        text = before = path.read_text()
        for old, new in renamed.items():
            text = text.replace(old, new)
        content = json.loads(text)
        if content.pop("training", None) or text != before:
            del content["sha256"]
            checksum = sha256(path.read_bytes())
            path.write_text(json.dumps(content | {"sha256": digest(content)}))
            renamed[checksum] = sha256(path.read_bytes())


def test_a_policy_whose_training_met_a_rare_disaster_is_not_promoted(store, have):
    run = have("rare")
    for model in "abcde":
        decision = ask(store, run, f"incumbent={IDLE}", FEW, model=model).decision
        assert decision.verdict != "promote" and decision.range[0] < -999
        shutil.rmtree(store / "_models")  # so that it learns nothing from this ask


def test_a_gain_that_is_small_beside_a_declared_range_is_not_promoted(store, have):
    decision = ask(store, have("calm"), f"incumbent={IDLE}", "range=[-1000, 1]", FEW).decision
    assert decision.verdict == "inconclusive" and decision.interval[0] < 0 < decision.difference
    assert re.search(r"from -1000 to 1, a gain of \S+ takes [\d,]+ episodes", decision.reason)


def test_where_no_disaster_has_been_seen_the_verdict_says_what_it_cannot_exclude(store, have):
    run = have("calm")
    decision = compared(store, run, IDLE).decision
    assert decision.verdict == "promote"
    assert "Without gate.range, 100 episodes cannot exclude a failure in 3%" in decision.reason
    decision = compared(store, run, IDLE, "range=[0, 0.1]").decision
    assert (decision.verdict, decision.reason) == ("promote", "The candidate is better.")


@pytest.mark.parametrize("step", ["prefill", "train", "evaluate", "rollout"])
def test_each_step_of_either_policys_run_is_evidence_and_a_version_keeps_it(store, have, step):
    run, calm = have(step), have("calm")
    assert lowest_allowed_for(store, calm) == 0
    assert lowest_allowed_for(store, run) < -999
    assert lowest_allowed_for(store, calm, run) < -999
    ask(store, run, "episodes=10")
    shutil.rmtree(store / run)
    assert lowest_allowed_for(store, "model:walker") < -999


def test_a_snapshot_that_is_copied_out_keeps_the_evidence_of_its_training(store, trained):
    snapshot = find_snapshot("train", open_store(trained("train").parent))
    copy = shutil.copytree(snapshot.folder.uri, store / "_shelf/copy")
    assert lowest_allowed_for(store, str(copy)) < -999


def test_a_warm_start_inherits_the_evidence_of_its_source(store, have):
    rollyard.run(*BRIEF, STAGED, f"init_from={have('evaluate')}", store=store, name="child")
    assert lowest_allowed_for(store, "child") < -999


def test_a_resumed_run_keeps_the_evidence_of_its_earlier_steps(store, have):
    rollyard.run("steps=170", store=store, name=have("prefill"))
    snapshot = find_snapshot("prefill@170", open_store(store)).manifest
    assert snapshot.training.extremes.overall()["return"][0] < -999


def test_an_older_runs_disaster_is_found_in_its_curves(store, have):
    in_format_4(store / have("rare"))
    assert find_snapshot("rare", open_store(store)).manifest.training is None
    assert lowest_allowed_for(store, "rare") < -900


@pytest.mark.parametrize("asked", ["compare", "promote"])
def test_a_disaster_in_an_earlier_verdict_is_evidence(store, have, monkeypatch, asked):
    run = have("calm")
    with monkeypatch.context() as patch:
        patch.setattr(rare_events.StagedDisaster, "during_gate", True)
        if asked == "compare":
            compared(store, run, IDLE, "max_episodes=10")
        else:
            ask(store, run, "episodes=10", model="other")
    assert ask(store, run, f"incumbent={IDLE}", FEW).decision.verdict == "inconclusive"


def test_a_return_outside_the_declared_range_is_refused_and_remembered(store, have, monkeypatch):
    refusal = r"gate\.range is \[0, 1\], but an episode's return has been -(999|1000)"
    with pytest.raises(InputError, match=refusal):
        ask(store, have("train"), "range=[0, 1]")
    with monkeypatch.context() as patch:
        patch.setattr(rare_events.StagedDisaster, "during_gate", True)
        with pytest.raises(InputError, match=refusal):
            ask(store, have("calm"), "range=[0, 1]")
    with pytest.raises(InputError, match=refusal):
        ask(store, "calm", "range=[0, 1]")
    assert rollyard.models(store=store).models == []


def test_a_policy_that_crashes_in_2_percent_of_episodes_does_not_pass_1_percent(store, have):
    run = have("crashing")
    for model in "abcde":
        ruling = ask(store, run, "limits.crashes.max=0.01", "max_episodes=400", model=model)
        [limit] = ruling.decision.limits
        assert ruling.decision.verdict != "promote" and limit.bound > 0.01
        assert limit.status == "broken" or limit.reported == 400


def test_the_gate_plays_on_until_a_limit_is_shown(store, have):
    ruling = ask(store, have("safe"), "limits.crashes.max=0.01")
    [limit], seeds = ruling.decision.limits, ruling.comparison.manifest.candidate.score.seeds
    assert ruling.decision.verdict == "promote" and limit.bound <= 0.01
    assert 299 <= len(set(seeds)) == len(seeds) < 400  # no valid test needs fewer


def test_a_limit_that_cannot_be_shown_is_refused_before_any_episode(store, have, monkeypatch):
    run, settings = have("safe"), ["limits.crashes.max=0.01", FEW]
    config = config_of(find_snapshot(run, open_store(store)).manifest.config)
    monkeypatch.setattr(rare_events.Crashes, "reset", pytest.fail)
    refusal = r"gate\.limits\.crashes\.max: .* takes 3\d\d episodes .*gate\.max_episodes is 100"
    for attempt in [
        lambda: ask(store, run, *settings),
        lambda: compared(store, run, IDLE, *settings),
        lambda: require_fit(config, Model(open_store(store), "walker"), gate_of(*settings)),
    ]:
        with pytest.raises(InputError, match=refusal):
            attempt()


def test_a_metric_that_only_some_episodes_report_passes_no_limit_without_missing(store, have):
    run = have("sparse")
    with pytest.raises(InputError, match=r"only \d+ of 100 episodes reported it.*missing=0"):
        ask(store, run, "limits.success.min=0.9")
    decision = ask(store, run, "limits.success={min: 0.9, missing: 0}").decision
    assert decision.verdict == "reject" and decision.limits[0].mean < 0.25
    assert ask(store, run, "limits.success={min: 0.9, missing: 1}", model="other").version


def test_a_verdict_shows_an_infinite_mean_and_how_many_episodes_reported_a_metric(store, have):
    limits = ["gate.limits.success.min=0.9", "gate.limits.cost.max=2"]
    asked = ["promote", have("sparse"), "--model", "walker", "--store", store, *limits]
    data, _ = command(*asked, "--json", status=3)
    candidate = data["candidate"]
    count = candidate["reported"]["success"]
    assert (data["verdict"], candidate["metrics"]["cost"]) == ("reject", math.inf)
    assert 0 < count < candidate["reported"]["cost"] == data["episodes"] == 100
    assert [limit["status"] for limit in data["limits"]] == ["open", "broken"]
    text, _ = command(*asked, status=3)
    assert f"success 1 (in {count} of 100 episodes)" in text and "cost, inf, is above" in text


def test_a_verdict_of_format_4_opens_and_stands(store, caplog):
    shutil.copytree(ROOT / "tests/fixtures/format-4", store)
    promotion = rollyard.models("swing", "production", store=store).promotion
    assert (promotion.verdict, promotion.episodes, promotion.limits) == ("promote", 10, [])
    assert ask(store, "ppo", "episodes=10", model="swing").repeated
    assert "another gate" not in caplog.text
