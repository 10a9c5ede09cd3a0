import runpy

from tests.support.pipelines import ROOT, command


def test_the_configuration_page_is_current():
    script = runpy.run_path(str(ROOT / "docs/configuration.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["page"]()


def test_the_example_learns(store):
    result, _ = command("run", "warehouse.yaml", "--store", store, "--json", cwd=ROOT / "examples")
    assert result["metrics"]["success"] > 0.9 and len(result["videos"]) == 1
