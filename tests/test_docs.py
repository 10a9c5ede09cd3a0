import re
import runpy
import shlex

from tests.support.pipelines import ROOT, command


def test_the_configuration_page_is_current():
    script = runpy.run_path(str(ROOT / "docs/configuration.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["page"]()


def test_every_link_leads_to_a_file_and_a_heading():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
            slugs = [re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings]
            assert not anchor or anchor in slugs, f"{page.name}: {path}#{anchor}"


def test_the_readme_runs_as_it_is_written(tmp_path, monkeypatch):
    """`.ci/check-install` runs its `make demo`."""
    text = (ROOT / "README.md").read_text()
    for line in re.findall(r"^rollyard (.*)", text, re.MULTILINE):
        command(*shlex.split(line, comments=True), cwd=tmp_path)
    assert (tmp_path / "policy.onnx").exists() and (tmp_path / "report.html").exists()
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python(.*?)```", text, re.DOTALL)[1], names := {})
    assert names["action"] in (0, 1)


def test_the_example_learns(store):
    result, _ = command("run", "warehouse.yaml", "--store", store, "--json", cwd=ROOT / "examples")
    assert result["metrics"]["success"] > 0.9 and len(result["videos"]) == 1
