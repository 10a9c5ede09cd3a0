import os
import re
import runpy
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.pipelines import ROOT, TOY, command, finish, stored_run
from tests.support.sites import until

pytestmark = pytest.mark.xdist_group("docs")  # groups start first, so these are not the long tail


def test_the_configuration_page_is_current():
    script = runpy.run_path(str(ROOT / "docs/configuration.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["page"]()


def test_every_link_leads_to_a_file_and_a_heading():
    for page in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
            slugs = [re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings]
            assert not anchor or anchor in slugs, f"{page.name}: {path}#{anchor}"


def follow(text, folder):
    for line in re.findall(r"^rollyard (.*)", text, re.MULTILINE):
        command(*shlex.split(line, comments=True), cwd=folder)
    assert (folder / "policy.onnx").exists() and (folder / "report.html").exists()


def test_the_readme_runs_as_it_is_written(tmp_path, monkeypatch):
    """`.ci/check-install` runs its `make demo`."""
    text = (ROOT / "README.md").read_text()
    follow(text, tmp_path)
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python(.*?)```", text, re.DOTALL)[1], names := {})
    assert names["action"] in (0, 1)


@pytest.mark.slow
def test_the_first_run_goes_as_it_is_written(tmp_path):
    text = (ROOT / "docs/getting-started/first-run.md").read_text()
    (tmp_path / "gentle.yaml").write_text(re.search(r"```yaml(.*?)```", text, re.DOTALL)[1])
    follow(text, tmp_path)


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


def test_the_example_learns(store):
    result, _ = command("run", "warehouse.yaml", "--store", store, "--json", cwd=ROOT / "examples")
    assert result["metrics"]["success"] > 0.9 and len(result["videos"]) == 1
