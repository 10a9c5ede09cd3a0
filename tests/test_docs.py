import os
import re
import runpy
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import typer.main

from rollyard.cli.app import app
from rollyard.infra.stores import open_store
from rollyard.tasks.config.gate import GateSettings
from rollyard.tasks.config.loading import combine, validate_as
from rollyard.tasks.config.site import SiteConfig
from rollyard.tasks.groups.request import requested
from rollyard.tasks.groups.search_request import requested_search
from tests.support.pipelines import ROOT, TOY, command, finish, stored_run
from tests.support.sites import until

pytestmark = pytest.mark.xdist_group("docs")  # groups start first, so these are not the long tail

PAGES = sorted(ROOT.glob("docs/**/*.md"))
# The example in extending.md needs its own package, which test_example_agent.py installs and runs.
GUIDES = [page for page in PAGES if page.parent.name == "guides" and page.stem != "extending"]
# The other guides open with the first run's commands, or need a server, Redis, MPI or Ray.
LOCAL_GUIDES = ["running", "environments", "ppo", "off-policy", "world-models", "mlsh"]
LOCAL_GUIDES += ["sweeps", "reports", "multi-agent"]
COMMANDS = typer.main.get_command(app).commands


def test_the_configuration_page_is_current():
    script = runpy.run_path(str(ROOT / "docs/configuration.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["page"]()


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def links_of(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose_of(page)):
        yield (page.parent / path).resolve() if path else page, anchor


def test_every_link_leads_to_a_file_and_a_heading():
    for page in [ROOT / "README.md", ROOT / "CHANGELOG.md", *PAGES]:
        for target, anchor in links_of(page):
            assert target.exists(), f"{page.name}: {target}"
            headings = re.findall(r"^#+ (.*)", prose_of(target), re.MULTILINE) if anchor else []
            slugs = [re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings]
            assert not anchor or anchor in slugs, f"{page.name}: {target}#{anchor}"


def test_the_index_lists_every_page():
    index = ROOT / "docs/README.md"
    assert {target for target, _ in links_of(index)} >= set(PAGES) - {index}


def test_every_page_that_the_code_names_exists():
    pattern = r"docs/[a-z/-]+\.(md|svg|png)"
    search = ["git", "grep", "--only-matching", "--no-color", "-hE", pattern]
    named = subprocess.check_output(search, cwd=ROOT, text=True).split()
    assert [path for path in named if not (ROOT / path).exists()] == []


def blocks_of(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def validated_commands(text):
    """Parses each `rollyard` command of the shell examples, and validates its config.

    A YAML example that starts with `# NAME.yaml` is written to the working directory first.
    Returns each command's name and arguments.
    """
    for block in blocks_of(text, "yaml"):
        if named := re.match(r"# (\S+\.yaml)\n", block):
            Path(named[1]).write_text(block, encoding="utf-8")
    shell = "".join(blocks_of(text, "sh")).replace("\\\n", "")
    lines = re.findall(r"^(?:\w+=\S+ )*rollyard (.*)", shell, re.MULTILINE)
    commands = []
    for name, *words in (shlex.split(line.partition(" > ")[0], comments=True) for line in lines):
        given = COMMANDS[name].make_context(name, list(words)).params  # it empties the list
        if name in ("run", "check"):
            requested(given["config"] or [], None, open_store("runs"), given["seeds"] or None)
        elif name == "tune" and given["config"]:
            requested_search(given["config"], None, open_store("runs"), given["trials"])
        elif name in ("deploy", "up"):
            validate_as(SiteConfig, combine(given["site"] or []))
        elif name in ("compare", "promote"):
            validate_as(GateSettings, combine(given["settings"] or []))
        commands.append((name, words))
    return commands


def opening_of(guide):
    return guide.read_text(encoding="utf-8").partition("\n## ")[0]


@pytest.mark.parametrize("guide", GUIDES, ids=lambda guide: guide.stem)
def test_a_guide_opens_with_an_example_and_its_examples_are_valid(guide, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert validated_commands(opening_of(guide))
    text = guide.read_text(encoding="utf-8")
    validated_commands(text)
    for block in blocks_of(text, "python"):
        compile(block, guide.name, "exec")
    for block in blocks_of(text, "yaml"):
        if not block.startswith("# "):  # a part of a run's config
            Path("part.yaml").write_text(block, encoding="utf-8")
            requested(["cartpole", "part.yaml"], None, open_store("runs"))


@pytest.mark.parametrize("name", LOCAL_GUIDES)
def test_a_local_guide_opens_with_a_run_that_passes_rollyard_check(name, tmp_path, monkeypatch):
    """`rollyard check` builds and plays the environment, and fits the agent to it."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(ROOT / "examples/warehouse.py", tmp_path)
    commands = validated_commands(opening_of(ROOT / f"docs/guides/{name}.md"))
    arguments = next(words for verb, words in commands if verb == "run")
    command("check", *arguments, "--store", "runs", cwd=tmp_path)


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("run cartpole --seedz 1", "--seedz"),
        ("run cartpole agent.gama=1", "gama"),
        ("deploy nightly.crom=x", "crom"),
        ("promote pole --model m gate.margins=1", "margins"),
    ],
)
def test_a_wrong_example_would_be_noticed(line, complaint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(Exception, match=complaint):
        validated_commands(f"```sh\nrollyard {line}\n```")


def follow(text, folder):
    """Saves a page's YAML example, and runs its commands."""
    [config] = blocks_of(text, "yaml")
    (folder / config.split()[1]).write_text(config)
    for line in re.findall(r"^rollyard (.*)", text, re.MULTILINE):
        words = shlex.split(line, comments=True)
        if words[-2:-1] == [">"]:
            (folder / words[-1]).write_text(command(*words[:-2], cwd=folder)[0])
        else:
            command(*words, cwd=folder)


@pytest.mark.parametrize(
    "verb",
    [
        pytest.param("check", marks=pytest.mark.integration),
        pytest.param("tune", marks=pytest.mark.slow),
    ],
)
def test_the_readme_runs_as_it_is_written(verb, tmp_path, monkeypatch):
    """In CI, `check` prints a config in place of `tune`. `.ci/check-install` runs `make demo`."""
    text = (ROOT / "README.md").read_text()
    shutil.copy(ROOT / "examples/shop.py", tmp_path)
    follow(text.replace("\nrollyard tune ", f"\nrollyard {verb} "), tmp_path)
    monkeypatch.chdir(tmp_path)
    validated_commands(text)
    assert (tmp_path / "runs/first/report.html").exists()
    [program] = blocks_of(text, "python")
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.slow
def test_the_first_run_goes_as_it_is_written(tmp_path):
    follow((ROOT / "docs/getting-started/first-run.md").read_text(), tmp_path)
    assert (tmp_path / "policy.onnx").exists() and (tmp_path / "report.html").exists()


@pytest.mark.integration
def test_the_slurm_script_saves_requeues_and_resumes(store, tmp_path):
    """With stand-ins: `srun` is MPICH's launcher, and `scontrol` notes its arguments."""
    for name, line in {"srun": 'shift 2; exec mpiexec "$@"', "scontrol": "echo $@ >asked"}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{line}")
        (tmp_path / name).chmod(0o755)
    slurm = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "2", "ROLLYARD_STORE": str(store)}
    slurm["PATH"] = f"{tmp_path}:{Path(sys.executable).parent}:{os.environ['PATH']}"
    slurm["PYTHONPATH"] = f"{ROOT}:{ROOT / 'tests/support/site'}"

    def submit(*more):
        script = ["bash", ROOT / "examples/requeue.sbatch", *TOY, "evaluate.every=1e9", *more]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(script, cwd=tmp_path, env=os.environ | slurm, **pipes)

    job = submit("steps=1e9", "train.checkpoint_seconds=0.1")
    until(lambda: job.poll() or list(store.glob("slurm-7/metrics/*.jsonl")), "some training")
    job.send_signal(signal.SIGUSR1)
    assert "saved at step" in finish(job)[1]
    assert (tmp_path / "asked").read_text() == "requeue 7\n"
    steps = stored_run(store, "slurm-7").newest_checkpoint().step + 400
    finish(submit(f"steps={steps}"))
    assert stored_run(store, "slurm-7").newest_checkpoint().step == steps


@pytest.mark.integration
def test_the_example_learns(store):
    result, _ = command("run", "warehouse.yaml", "--store", store, "--json", cwd=ROOT / "examples")
    assert result["metrics"]["success"] > 0.9 and len(result["videos"]) == 1
