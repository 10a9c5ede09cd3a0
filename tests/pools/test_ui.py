"""Prefect's UI in Chromium, as a new user works it.

The tests share one run on S3, which trains on a pool, and one group in a directory.
"""

import re
from types import SimpleNamespace
from urllib.parse import parse_qs, urlsplit

import httpx
import pytest
from playwright.sync_api import expect

from rollyard.infra.stores import open_store
from rollyard.tasks.config.yaml_parser import dump_yaml
from rollyard.tasks.groups.group import find_group
from rollyard.tasks.records.metrics import read_rows
from rollyard.tasks.reports.formatting import number, span
from rollyard.tasks.runs.run_summary import summarize
from tests.support.browsers import PrefectUI, chromium, photograph
from tests.support.pipelines import TOY, combine, stored_run
from tests.support.sites import PASSWORD

pytestmark = pytest.mark.usefixtures("ui")  # first, so that a fixture's failure shows the page

NAME = "my-walk"


@pytest.fixture(scope="module")
def site(installation):
    with pytest.MonkeyPatch.context() as patch:
        installation.enter(patch)
        installation.await_workers(*installation.workers)
        yield installation
        installation.gate.order = "go"


@pytest.fixture(scope="module")
def ui(site):
    with chromium() as browser:
        yield PrefectUI(browser, site.server.url, PASSWORD)


def fill_in(ui, site, more=""):
    ui.open_form("pipeline")
    ui.page.get_by_label("Run Name", exact=True).fill(NAME)
    ui.choose("config", "corridor.yaml")
    pasted = f"agent:\n  kind: toy\nenv.kwargs.gate: {site.gate.url}\ntrain:\n  pool: process\n"
    ui.field("overrides").fill(pasted + more)


def finished(ui, site, flow_run):
    ui.rest()
    return site.exit_of(flow_run)


def headline_of(summary):
    score = f"{number(summary.mean_return)} (95% interval {span(summary.interval)}, 3 episodes)"
    return f"Mean return {score}."


@pytest.fixture(scope="module")
def walk(ui, site):
    """A run that is submitted by a double click, cancelled in training, and retried."""
    site.gate.order = "hold"
    fill_in(ui, site)
    photograph(ui.page, "form")
    first, second = ui.submit_twice()
    assert first["name"] == second["name"] == NAME
    finished(ui, site, second)

    def has_a_curve(state):
        return any("episode/return" in row for row in read_rows(open_store(site.store) / NAME))

    site.await_state(NAME, has_a_curve, "a curve")
    ui.press(first, "Cancel")
    cancelled = finished(ui, site, first)
    job = site.flow_runs(f"{NAME}-train")[0]
    site.exit_of(job)
    stop = summarize(stored_run(site.store, NAME))
    site.gate.order = "go"
    ui.press(first, "Retry")
    ending = finished(ui, site, first)
    summary = summarize(stored_run(site.store, NAME))
    return SimpleNamespace(**locals())


def test_retry_resumes_a_cancelled_run(site, walk, toy):
    assert walk.cancelled["type"] == "CANCELLED" and 0 < walk.stop.steps < 3000
    assert walk.ending["type"] == "COMPLETED", walk.ending
    site.assert_same(site.result_of(walk.ending), toy)


def test_a_cancel_leaves_no_failed_task_and_no_traceback(ui, site, walk):
    ui.open_flow_run(walk.job, "Task Runs")
    tasks = ui.page.get_by_role("tabpanel").first
    expect(tasks.get_by_text("Cancelled", exact=True)).to_be_visible()
    assert tasks.get_by_text("Failed").count() == 0
    photograph(ui.page, "cancelled-tasks")
    ui.open_tab("Logs")
    expect(ui.page.get_by_text("Finished in state Cancelled").first).to_be_visible()
    photograph(ui.page, "cancelled-log")
    only = {"flow_run_id": {"any_": [walk.first["id"], walk.job["id"]]}}
    logs = site.post("logs/filter", {"logs": only})
    assert [log for log in logs if log["level"] > 30 or "Traceback" in log["message"]] == []


def test_a_double_click_skips_the_second_flow_run(ui, walk):
    ui.open_flow_run(walk.second, "Details")
    expect(ui.page.get_by_text("Skipped", exact=True).first).to_be_visible()
    expect(ui.page.get_by_text(f"the first flow run {NAME} does the work").first).to_be_visible()
    photograph(ui.page, "skipped")


def test_the_form_takes_a_deployed_config_file_and_pasted_yaml(site, walk):
    config = stored_run(site.store, NAME).config
    assert (config.env.id, config.steps) == ("corridor:Corridor", 3000)
    assert (config.agent.kind, config.train.pool) == ("toy", "process")


def test_the_summary_and_the_log_state_the_score(ui, walk):
    ui.open_flow_run(walk.first, "Logs")
    ui.page.get_by_role("combobox", name="log sort order").click()
    ui.page.get_by_role("option", name="Newest to oldest").click()
    expect(ui.page.get_by_text(headline_of(walk.summary)).first).to_be_visible()
    photograph(ui.page, "log")
    ui.open_tab("Artifacts")
    expect(ui.page.get_by_text("Summary")).to_have_text([f"Summary: {headline_of(walk.summary)}"])
    photograph(ui.page, "artifacts")
    expect(ui.summary(walk.first).locator("> :first-child")).to_have_text(headline_of(walk.summary))
    photograph(ui.page, "summary")


def test_the_chart_keeps_the_curve_from_before_the_stop(ui, walk):
    training, evaluation = ui.chart(walk.first, "Mean return by step").findall(".//{*}polyline")
    photograph(ui.page, "chart")
    steps = [float(point.split(",")[0]) / 100 * 3000 for point in training.get("points").split()]
    assert round(steps[0]) <= walk.stop.steps and steps[-1] > 2900
    assert len(evaluation.get("points").split()) == 5


def test_evaluate_finds_the_typed_name_and_gives_each_metric_its_interval(ui, site, walk):
    ui.open_form("evaluate")
    ui.field("ref").fill(NAME)
    ui.field("ref").press("Enter")
    flow_run = ui.submit()
    assert flow_run["parameters"]["ref"] == f"{NAME}\n"
    assert finished(ui, site, flow_run)["type"] == "COMPLETED"
    summary = ui.summary(flow_run)
    expect(summary.locator("h2")).to_have_text(headline_of(walk.summary))
    expect(summary.locator("tbody tr").first.locator("td")).to_have_text(
        ["return", number(walk.summary.mean_return), span(walk.summary.interval), "3"]
    )
    photograph(ui.page, "evaluate")


def test_a_report_on_s3_opens_by_a_link_that_expires_and_holds_no_secret(ui, site, walk):
    link = ui.summary(walk.first).get_by_role("link", name="Report")
    url = link.get_attribute("href")
    assert parse_qs(urlsplit(url).query)["X-Amz-Expires"] == [str(7 * 24 * 3600)]
    assert site.credentials["AWS_SECRET_ACCESS_KEY"] not in str(site.post("artifacts/filter"))
    link.click()
    expect(ui.page.locator(".tiles b").first).to_have_text(number(walk.summary.mean_return))
    photograph(ui.page, "report-on-s3")


@pytest.mark.slow
def test_a_finished_run_that_is_submitted_again_shows_its_result(ui, site, walk):
    fill_in(ui, site)
    flow_run = ui.submit()
    assert finished(ui, site, flow_run)["type"] == "COMPLETED"
    expect(ui.summary(flow_run).locator("h2")).to_have_text(headline_of(walk.summary))
    assert stored_run(site.store, NAME).state.time == walk.summary.updated


@pytest.mark.slow
def test_a_refusal_advises_what_the_form_has(ui, site, walk):
    fill_in(ui, site, "seed: 1")
    expect(ui.field("fresh")).not_to_be_checked()
    flow_run = ui.submit()
    finished(ui, site, flow_run)
    ui.open_flow_run(flow_run, "Details")
    advice = "Restore them, choose another `name`, or switch on `fresh`."
    expect(ui.page.get_by_text(advice).first).to_be_visible()
    photograph(ui.page, "refused")


@pytest.fixture(scope="module")
def group(ui, site):
    """Two recipes in the server's own store, under the name that the form suggests."""
    (store := site.folder / "server/runs").mkdir(exist_ok=True)
    config = combine([*TOY, "steps=800", "rollout.videos=1", "sweep.agent.n_steps=[8, 16]"])
    ui.open_form("pipeline")
    ui.field("overrides").fill(dump_yaml(config))
    ui.field("store").fill(str(store))
    ui.field("code").fill(" ")
    flow_run = ui.submit()
    assert finished(ui, site, flow_run)["type"] == "COMPLETED"
    name = site.http.get(f"flow_runs/{flow_run['id']}").json()["name"]
    assert re.fullmatch(r"walk-toy-sweep-\w{8}", name)
    return SimpleNamespace(flow_run=flow_run, runs=find_group(open_store(store), name).runs())


@pytest.mark.slow
def test_a_groups_report_opens_from_a_directory_and_its_chart_has_the_same_legend(ui, group):
    chart = ui.chart(group.flow_run, "Evaluation return in")
    photograph(ui.page, "group-chart")
    legend = {e.find("{*}text").text: e.get("fill") for e in chart.find("{*}g[@class='legend']")}
    assert {label[3:] for label in legend} == {"toy n_steps=8", "toy n_steps=16"}
    link = ui.summary(group.flow_run).get_by_role("link", name="Report")
    expect(link).to_be_visible()
    photograph(ui.page, "group-summary")
    link.click()
    report = ui.page.frame_locator("iframe")
    report.get_by_role("link", name="Runs").click()
    expect(report.locator("#runs")).to_be_in_viewport()
    photograph(ui.page, "report-in-a-directory")
    colour = "it => getComputedStyle(it).getPropertyValue('--c')"
    entries = report.locator("#curves .legend > span").all()
    assert {": ".join(e.inner_text().split(None, 1)): e.evaluate(colour) for e in entries} == legend


@pytest.mark.slow
def test_a_video_in_a_directory_plays(ui, site, group):
    [member] = site.flow_runs(group.runs[0].name)
    ui.open_flow_run(group.flow_run, "Subflow Runs")
    ui.page.get_by_role("link", name=member["name"]).first.click()
    ui.await_page(f"Flow Run: {member['name']}")
    ui.open_tab("Artifacts")
    ui.page.get_by_text("Summary").click()
    ui.page.get_by_role("link", name="Video of episode").click()
    assert ui.page.locator("video").evaluate("it => it.play().then(() => it.videoWidth)") == 34
    photograph(ui.page, "video")


@pytest.mark.slow
def test_the_viewer_runs_no_script_of_a_report(ui, site, group):
    (page := site.folder / "server/runs/report.html").write_text(
        "<p>plain</p><script>document.querySelector('p').textContent = 'scripted'</script>"
    )
    ui.page.goto(f"{ui.url}/rollyard/file?uri={page}")
    expect(ui.page.frame_locator("iframe").locator("p")).to_have_text("plain")


@pytest.mark.slow
def test_the_viewer_needs_the_password_and_shows_only_its_stores_reports(site, group, tmp_path):
    folder = group.runs[0].folder.uri
    (outside := tmp_path / "report.html").write_text("private")
    page = {"uri": f"{folder}/report.html"}
    assert site.http.get("rollyard/file", params=page).status_code == 200
    assert httpx.get(f"{site.server.url}/api/rollyard/file", params=page).status_code == 401
    for uri in (f"{folder}/run.json", outside, f"{folder}{'/..' * 30}{outside}", ""):
        assert site.http.get("rollyard/file", params={"uri": str(uri)}).status_code == 404
