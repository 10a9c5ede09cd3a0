"""A result belongs to the environment that made it."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from rollyard import InputError
from rollyard.api.training import plan_run
from rollyard.infra.stores import open_store
from rollyard.tasks.evaluation.standalone import open_evaluator
from rollyard.tasks.planning.claim import claim
from rollyard.tasks.records.commits import read_file, sha256
from rollyard.tasks.records.model_registry import Model
from rollyard.tasks.runs.verification import verify
from tests.support.gate_policies import ask
from tests.support.pipelines import stored_run
from tests.support.projects import SHOP
from tests.support.toy_agent import ToyConfig

READ = "Path('bonus.txt').read_text()"
UNSEEN = "subprocess.check_output(['cat', {}])"
# In training only, so that no replay of a scored episode can tell.
RARELY = "({} if self.training and self.age == 7 else 0)"
CASES = {
    "a file read at every step": ({"bonus": READ}, "bonus.txt", []),
    "a file read late": ({"bonus": RARELY.format(READ)}, "bonus.txt", []),
    "a file read on import": ({"top": f"B = {READ}", "bonus": "B"}, "bonus.txt", []),
    "a file read by NumPy": (
        {"build": "self.b = np.loadtxt('b.csv')", "bonus": "self.b"},
        "b.csv",
        [],
    ),
    "a file read in a thread": (
        {
            "top": "from concurrent.futures import ThreadPoolExecutor",
            "build": "self.b = ThreadPoolExecutor().submit(Path('b.csv').read_text).result()",
            "bonus": RARELY.format("self.b"),
        },
        "b.csv",
        [],
    ),
    "a CSV in a named folder": (
        {"bonus": RARELY.format("Path(self.given['data'], 'a.csv').read_text()")},
        "data/a.csv",
        ["env.kwargs.data=data"],
    ),
    "a clip that a program decodes": (
        {"build": f"self.b = {UNSEEN.format(repr('clips/a/b.mp4'))}", "bonus": "self.b"},
        "clips/a/b.mp4",
        ["env.kwargs.clips=clips"],
    ),
    "a module loaded by name": (
        {"bonus": RARELY.format("importlib.import_module('tar' + 'iff').B")},
        "tariff.py",
        [],
    ),
}


def content(path, value):
    return {path: f"B = {value}" if path.endswith(".py") else str(value)}


def evaluate(project, *overrides):
    with open_evaluator("mine", open_store(project.store), overrides, None, False) as playback:
        return playback.evaluate(None)


@pytest.fixture(params=CASES.values(), ids=CASES)
def case(request, project):
    parts, path, overrides = request.param
    project.shop(**parts)
    project.write(content(path, 1))
    return path, overrides


def test_a_finished_run_does_not_hand_back_its_score_for_other_data(project, case):
    path, overrides = case
    first = project.run(*overrides)
    assert first.exact and project.run(*overrides) == first
    project.write(content(path, 2))
    with pytest.raises(InputError, match=rf"last ran: {path}\. Add --fresh"):
        project.run(*overrides)
    project.write(content(path, 1))
    assert project.run(*overrides) == first

    project.write(content(path, 2))
    accepted = project.run(*overrides, accept_changes=True)
    assert accepted.inexact_reasons == [f"{path} changed at step 300"]
    assert accepted.rollout != first.rollout and project.run(*overrides) == accepted
    assert verify(stored_run(project.store, "mine")).problems == []


def test_a_second_change_at_the_same_step_is_accepted_for_good(project):
    project.shop(READ)
    for bonus in "123":
        project.write({"bonus.txt": bonus})
        accepted = project.run(accept_changes=True)
    assert accepted.inexact_reasons == ["bonus.txt changed at step 300"]
    assert project.run() == accepted


def test_a_resume_on_other_data_is_refused_or_inexact(project, case):
    path, overrides = case
    project.interrupt(*overrides)
    project.write(content(path, 2))
    with pytest.raises(InputError, match=rf"last ran: {path}\."):
        project.run(*overrides)
    assert not project.run(*overrides, accept_changes=True).exact


def test_a_change_while_the_run_is_live_is_named(project, case, caplog):
    path, overrides = case
    project.at_step(180, lambda: project.write(content(path, 2)))
    reason = f"{path} changed while the run was live"
    assert project.run(*overrides).inexact_reasons == [reason] and reason in caplog.text
    with pytest.raises(InputError, match=path):
        project.run(*overrides)


def test_a_file_that_is_changed_and_changed_back_between_checkpoints_is_noticed(project):
    project.shop(READ)
    project.write({"bonus.txt": "1"})
    project.at_step(40, lambda: project.write({"bonus.txt": "2"}))
    project.at_step(50, lambda: project.write({"bonus.txt": "1"}))
    assert project.run().inexact_reasons == ["bonus.txt changed while the run was live"]


def test_a_named_file_that_changes_before_the_first_checkpoint_is_not_taken_for_a_log(project):
    project.shop(READ)
    project.write({"bonus.txt": "1"})
    project.at_step(40, lambda: project.write({"bonus.txt": "2"}))
    assert not project.run("env.kwargs.path=bonus.txt").exact


def test_the_best_snapshot_is_chosen_among_those_scored_on_the_same_data(project):
    project.shop(READ)
    project.write({"bonus.txt": "100"})
    project.at_step(280, lambda: project.write({"bonus.txt": "0"}))
    assert "/000000000300-" in project.run().snapshot


def test_a_module_that_is_edited_while_the_run_is_live_is_named(project):
    project.shop("1")
    project.at_step(150, lambda: project.shop("2"))
    assert project.run().inexact_reasons == ["shop.py changed while the run was live"]


def test_a_new_file_in_a_folder_that_the_environment_lists_is_a_change(project):
    project.shop(build="self.days = os.listdir('days')")
    project.write({"days/1.csv": "1"})
    project.run()
    project.write({"days/2.csv": "2"})
    with pytest.raises(InputError, match=r"last ran: days/\."):
        project.run()


def test_a_change_of_unknown_origin_shows_in_a_replay(project, monkeypatch):
    project.shop("os.environ['SHOP_BONUS']")
    monkeypatch.setenv("SHOP_BONUS", "1")
    first = project.run()
    monkeypatch.setenv("SHOP_BONUS", "2")
    with pytest.raises(InputError, match=r"what shop:Shop does \(first at step 1 of"):
        project.run()
    accepted = project.run(accept_changes=True)
    assert (
        not accepted.exact
        and first.mean_return != accepted.mean_return == evaluate(project).mean_return
    )

    project.at_step(150, lambda: monkeypatch.setenv("SHOP_BONUS", "3"))
    reasons = project.run(fresh=True).inexact_reasons
    assert reasons == ["what shop:Shop does changed while the run was live"]


@pytest.mark.parametrize(("old", "new"), [("1", "2"), ("1.000000000000001e0 ", "2.5 ")])
def test_a_variable_that_alters_the_environment_is_named(project, monkeypatch, old, new):
    project.shop("self.given['bonus']")
    monkeypatch.setenv("BONUS", old)
    project.interrupt("env.kwargs.bonus=${env:BONUS}")
    monkeypatch.setenv("BONUS", new)
    with pytest.raises(InputError, match=r"\$\{env:BONUS\}"):
        project.run("env.kwargs.bonus=${env:BONUS}")


def test_a_setting_that_no_replay_shows_still_ends_exactness(project, monkeypatch):
    project.shop(RARELY.format("self.given['bonus']"))
    monkeypatch.setenv("BONUS", "1")
    project.interrupt("env.kwargs.bonus=${env:BONUS}")
    monkeypatch.setenv("BONUS", "2")
    assert "${env:BONUS}" in project.run("env.kwargs.bonus=${env:BONUS}").inexact_reasons[-1]


def test_a_file_under_a_variables_path_is_tracked_without_that_path(project, tmp_path, monkeypatch):
    project.shop(RARELY.format("Path(self.given['data'], 'a.csv').read_text()"))
    project.write({"../far-away/a.csv": "1"})
    monkeypatch.setenv("DATA", str(tmp_path / "far-away"))
    project.run("env.kwargs.data=${env:DATA}")
    stored = (path.read_bytes() for path in project.store.rglob("*") if path.is_file())
    assert not any(b"far-away" in data for data in stored)
    project.write({"../far-away/a.csv": "2"})
    with pytest.raises(InputError, match=r"\$\{env:DATA\}/a.csv"):
        project.run("env.kwargs.data=${env:DATA}")


@pytest.fixture
def install(project, tmp_path):
    sys.path.append(str(tmp_path / "site-packages"))

    def install(name, source):
        project.write({f"../site-packages/{name}/__init__.py": source})
        project.restart_python()

    return install


def test_a_run_resumes_after_an_upgrade_and_says_that_it_is_not_exact(project, install):
    install("pricing", "B = 1")
    project.shop("pricing.B", top="import pricing")
    project.interrupt()
    install("pricing", "B = 1  # faster")
    assert project.run().inexact_reasons == ["it resumed with a change in: pricing"]


def test_an_upgrade_that_alters_the_environment_has_the_run_scored_again(project, install):
    install("pricing", "B = 1")
    project.shop("pricing.B", top="import pricing")
    first = project.run()
    install("pricing", "B = 1  # faster")
    assert project.run() == first
    install("pricing", "B = 5")
    again = project.run()
    assert first.mean_return != again.mean_return == evaluate(project).mean_return
    assert again.inexact_reasons[0].startswith("pricing, and so what shop:Shop does")
    assert project.run() == again


def test_what_alters_nothing_is_no_change(project, install, monkeypatch, caplog):
    """A rotated token, a cache, a system file, an unrelated package, and what it writes itself."""
    install("unrelated", "B = 1")
    project.shop(
        build="[Path(name).read_bytes() for name in "
        "('token.txt', 'auth.dat', '.cache/index', '/proc/uptime', '/etc/passwd')]",
        reset="open('logs/episodes.csv', 'a').write('1'); Path('logs/episodes.csv').read_text()",
        step="self.age == 9 and self.x > 1 and subprocess.run('echo 1 >> seen.txt', shell=True)",
    )
    overrides = ["env.kwargs={token: '${env:SIM}', file: token.txt, logs: logs, seen: seen.txt}"]
    project.write({"logs/older.csv": "1", "logs/README.md": "", "seen.txt": "0"})

    def rotate(number):
        monkeypatch.setenv("SIM", "abc" * number)
        files = ["token.txt", ".cache/index", "logs/older.csv", "logs/README.md"]
        project.write(
            dict.fromkeys(files, str(number)) | {"auth.dat": f"a8Kd93jf{number}Lq0zX7b2m"}
        )
        install("unrelated", f"B = {number}")

    rotate(1)
    unbroken = project.run(*overrides, name="unbroken")
    project.interrupt(*overrides)
    rotate(2)
    project.at_step(20, lambda: project.write({"token.txt": "3"}))
    resumed = project.run(*overrides)
    assert resumed.exact and resumed.weights_sha256 == unbroken.weights_sha256
    rotate(4)
    assert project.run(*overrides) == resumed
    evaluate(project)
    assert "hanged" not in caplog.text


@pytest.mark.parametrize(
    ("path", "text"),
    [
        ("sim_token.txt", "tok-{}"),
        ("auth.json", '{{"access_token": "a8Kd93jfLq0zX7b2m{0}", "expires": {0}}}'),
        ("prices_cache.json", "[{}]"),
    ],
)
def test_a_token_or_a_cache_is_no_change_by_any_usual_name(project, path, text):
    project.shop(build=f"Path('{path}').read_text()")
    project.write({path: text.format(1)})
    project.interrupt()
    project.write({path: text.format(2)})
    assert project.run().exact


def test_a_run_that_waits_to_begin_does_not_take_other_data_in_silence(project):
    """As a member of a group does."""
    project.shop(READ)
    project.write({"bonus.txt": "1"})
    claim(plan_run(SHOP, "mine", open_store(project.store), False, False))
    project.write({"bonus.txt": "2"})
    with pytest.raises(InputError, match=r"bonus\.txt"):
        project.run()


def test_a_change_as_small_as_rounding_counts_only_on_the_same_cpu(project, monkeypatch):
    project.shop("os.environ['SHOP_BONUS']")
    monkeypatch.setenv("SHOP_BONUS", "1")
    first = project.run()
    monkeypatch.setenv("SHOP_BONUS", "1.0000001")
    with pytest.raises(InputError, match="what shop:Shop does"):
        project.run()
    monkeypatch.setattr("rollyard.tasks.dependencies.provenance.cpu", lambda: "another")
    assert project.run() == first


def test_a_project_that_has_moved_is_the_same(project, tmp_path, monkeypatch):
    project.shop("(Path(__file__).parent / 'bonus.txt').read_text()")
    project.write({"bonus.txt": "1"})
    project.interrupt()
    project.restart_python()
    sys.path.remove(str(Path.cwd()))
    monkeypatch.chdir(shutil.move(Path.cwd(), tmp_path / "moved"))
    assert project.run().exact


def test_hardware_is_never_replayed(project):
    project.shop(reset="open('../resets', 'a').write(f\"{keywords['seed']} \")", bonus=READ)
    project.write({"bonus.txt": "1"})
    first = project.run("env.restore=reset")
    seeds = Path("../resets").read_text().split()
    assert project.run("env.restore=reset") == first
    assert Path("../resets").read_text().split() == seeds
    scored = [seed for seed in seeds if int(seed) % 4]
    assert len(scored) == 3 * 3 + 3
    project.write({"bonus.txt": "2"})
    with pytest.raises(InputError, match=r"bonus\.txt"):
        project.run("env.restore=reset")


@pytest.mark.parametrize("edit", ["shop", "tariff"])
def test_a_fresh_run_in_the_same_python_trains_the_edited_code(project, edit):
    project.write({"tariff.py": "B = 0"})
    project.shop("0 + B", top="from tariff import B")
    first = project.run()
    if edit == "shop":
        project.shop("9 + B", top="from tariff import B")
    else:
        project.write({"tariff.py": "B = 9"})
    fresh = project.run(fresh=True)
    project.restart_python()
    assert fresh.weights_sha256 == project.run(name="other").weights_sha256 != first.weights_sha256


def test_an_edit_to_an_agent_of_ones_own_is_a_change(project, monkeypatch):
    project.shop()
    project.write({"learner.py": "RATE = 1"})
    monkeypatch.setattr(ToyConfig, "__module__", "learner")
    project.run()
    project.write({"learner.py": "RATE = 2"})
    with pytest.raises(InputError, match="Restart Python"):
        project.run(fresh=True)
    monkeypatch.setattr("rollyard.tasks.dependencies.provenance._first_seen", {})
    with pytest.raises(InputError, match=r"The agent of mine has changed .*: learner\.py"):
        project.run()
    accepted = project.run(accept_changes=True)
    assert not accepted.exact and project.run() == accepted


def test_data_that_python_has_cached_is_not_trained_on_as_new(project):
    top = f"import functools\nbonus = functools.cache(lambda: {READ})"
    project.shop("self.b", top=top, build="self.b = bonus()")
    project.write({"bonus.txt": "1"})
    project.run()
    project.write({"bonus.txt": "2"})
    with pytest.raises(InputError, match=r"bonus\.txt changed after the environment read it"):
        project.run(fresh=True)


@pytest.mark.parametrize(
    "bonus",
    [
        "np.random.randn() if self.age == 9 else 0",
        "random.random() if self.age == 10 else 0",
        RARELY.format("np.random.randn()"),
    ],
)
def test_randomness_late_in_an_episode_is_not_exact(project, bonus):
    project.shop(bonus)
    summary = project.run()
    assert re.search("random generator", summary.inexact_reasons[0])
    assert project.run() == summary


@pytest.mark.parametrize(
    "parts",
    [
        {"bonus": "random.random() < 1e-9"},
        {"reset": "self.b = random.random() < 1e-9", "bonus": "self.b"},
        {"reset": "self.b = np.random.random() < 1e-9", "bonus": "self.b"},
        {"build": "self.rng = np.random.default_rng()", "bonus": "self.rng.random() < 1e-9"},
        {"build": "self.rng = np.random.RandomState()", "bonus": "self.rng.rand() < 1e-9"},
    ],
)
def test_an_unseeded_chance_that_no_replay_meets_is_not_exact(project, parts):
    project.shop(**parts)
    assert "random generator" in project.run().inexact_reasons[0]


@pytest.mark.parametrize(
    "parts",
    [
        {"build": "self.name = random.random(), np.random.random(), np.random.default_rng()"},
        {"build": "self.spare = np.random.default_rng()"},
        {"reset": "random.seed(keywords['seed']); self.b = random.random()", "bonus": "self.b"},
        {"reset": "np.random.seed(keywords['seed']); self.b = np.random.rand()", "bonus": "self.b"},
        {
            "build": "self.rng = np.random.default_rng(); self.rng.random()",
            "reset": "self.rng = np.random.default_rng(keywords['seed'])",
            "bonus": "self.rng.random()",
        },
    ],
)
def test_a_generator_that_is_seeded_or_left_alone_is_exact(project, parts):
    project.shop(**parts)
    assert project.run().exact


def test_every_scored_episode_is_the_first_of_its_environment(project, caplog):
    level = {"build": "self.level = 0", "reset": "self.level += 1"}
    project.shop("self.level", step="rest[-1]['level'] = self.level", **level)
    summary = project.run("env.metrics=[level]")
    rounds = stored_run(project.store, "mine").evaluations().values()
    assert [evaluation.score.means()["level"] for evaluation in rounds] == [1, 1, 1]
    assert summary.metrics["level"] == 1 and evaluate(project).mean_return == summary.mean_return
    assert "keeps state from one episode to the next" in caplog.text


@pytest.mark.parametrize("name", ["level", "total_timesteps"])
def test_state_that_outlives_an_episode_is_missed_by_no_resume(project, name):
    project.shop(f"self.{name} // 50", build=f"self.{name} = 0", reset=f"self.{name} += 1")
    project.interrupt()
    assert f"Shop.{name} outlived an episode" in project.run().inexact_reasons[0]


def test_evaluate_names_what_has_changed(project, monkeypatch, caplog):
    project.shop(f"float({READ}) + float(os.environ['SHOP_BONUS'])")
    project.write({"bonus.txt": "1"})
    monkeypatch.setenv("SHOP_BONUS", "1")
    project.run()
    evaluate(project), evaluate(project, "env.kwargs.other=1")
    assert "Changed" not in caplog.text
    monkeypatch.setenv("SHOP_BONUS", "2")
    evaluate(project)
    assert "this snapshot was made: what shop:Shop does" in caplog.text
    project.write({"bonus.txt": "2"})
    evaluate(project), evaluate(project, "env.kwargs.other=1")
    assert caplog.text.count("this snapshot was made: bonus.txt.") == 2


def test_a_verdict_records_its_data_and_a_version_keeps_copies(project, caplog):
    project.shop(READ)
    project.write({"bonus.txt": "1"})
    project.run()
    project.write({"bonus.txt": "2"})
    verdict = ask(project.store, "mine", "episodes=10").comparison.manifest
    assert verdict.inputs == {"bonus.txt": sha256(b"2")} and verdict.changed == ["bonus.txt"]
    assert "was recorded: bonus.txt." in caplog.text
    shutil.rmtree(project.store / "mine")
    model = Model(open_store(project.store), "walker")
    assert read_file(model.folder, model.card(model.production).inputs["bonus.txt"]) == b"1"
    copies = project.store.glob("_models/walker/inputs/*/bonus.txt")
    assert sorted(path.read_text() for path in copies) == ["1", "2"]


def test_data_that_changes_while_the_gate_plays_gives_no_verdict(project):
    edit = "keywords['seed'] % 4 == 3 and subprocess.run('echo 2 > bonus.txt', shell=True)"
    project.shop(READ, reset=edit)
    project.write({"bonus.txt": "1"})
    project.run()
    with pytest.raises(InputError, match=r"bonus\.txt changed while the gate played"):
        ask(project.store, "mine", "episodes=10")
    assert ask(project.store, "mine", "episodes=10").decision.verdict == "promote"


def test_a_run_keeps_copies_only_of_what_lies_in_its_folder_or_is_named(project, tmp_path):
    late = RARELY.format("Path('late.txt').read_text()")
    project.shop(f"float({READ}) + float({late}) + float(Path('../far.txt').read_text())")
    project.write({"bonus.txt": "1", "late.txt": "2", "../far.txt": "3", "../data/a.csv": "4"})
    os.utime("late.txt", (0, 0))
    project.run(f"env.kwargs.data={tmp_path / 'data'}")
    copies = sorted(path.name for path in project.store.glob("mine/inputs/*/*"))
    assert copies == ["a.csv", "bonus.txt", "late.txt"]
