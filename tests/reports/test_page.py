"""The page, in a browser that has no network."""

import contextlib
import re
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect

import rollyard
from rollyard.infra.stores import open_store
from rollyard.tasks.reports import publishing
from rollyard.tasks.reports.report_data import build_report
from rollyard.tasks.runs.run import Run
from tests.support.browsers import chromium, photograph
from tests.support.pipelines import TOY
from tests.support.scored_runs import seeds, written
from tests.support.tables import rows_of

MARKUP = "\"'></title></style></svg><img src=x onerror=alert(1)>{{7*7}}"


@pytest.fixture(scope="module")
def filmed(tmp_path_factory):
    """Before the browser starts, as Playwright keeps an event loop running in this thread."""
    store = tmp_path_factory.mktemp("filmed")
    return rollyard.run(*TOY, "steps=800", "rollout.videos=2", store=store)


@pytest.fixture(scope="module")
def browser(filmed):
    with chromium() as launched:
        yield launched


def publish(store, title, runs, missing=None):
    return publishing.write(build_report(title, runs, missing or {}), open_store(store))


@contextlib.contextmanager
def opened(browser, path):
    """It must ask for nothing else, and fit a phone."""
    address, complaints = Path(path).as_uri(), []
    with contextlib.closing(browser.new_context(offline=True)) as context:
        page = context.new_page()
        page.set_default_timeout(60_000)
        page.on("request", lambda r: r.url.startswith((address, "data:")) or complaints.append(r))
        page.on("console", lambda message: complaints.append(message.text))
        page.goto(address)
        yield page
        for link in page.locator("nav a").all():
            expect(page.locator(link.get_attribute("href"))).to_be_visible()
        page.set_viewport_size({"width": 360, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        assert page.locator("script, img, link[href^=http]").count() == 0
    assert complaints == []


def test_a_run_s_page_has_its_scores_curves_and_videos_that_play(browser, filmed, tmp_path):
    with opened(browser, shutil.copy(Path(filmed.uri, "report.html"), tmp_path)) as page:
        tiles = page.locator(".tiles b").all_inner_texts()
        assert (tiles[0], tiles[2]) == (
            f"{filmed.mean_return:.4g}",
            f"{filmed.baseline_return:.4g}",
        )
        assert page.locator("#curves .area").count() == page.locator(".random").count() == 2
        titles = page.locator("#videos figcaption b").all_inner_texts()
        assert titles == ["Best of 4 episodes", "Worst of 4 episodes"]
        for video in page.locator("video").all():
            assert video.evaluate("video => video.play().then(() => video.videoWidth)") == 34
        assert "evaluate" in page.locator("#time .legend").first.inner_text()


def test_a_group_s_page_draws_scores_where_its_axes_say_and_names_failures(browser, store):
    runs = [
        *seeds(store, "slow", [1, 2, 3]),
        written(store, "crashed", "seed=3", curve=[1, 2], status="failed", error="NaN loss"),
        *seeds(store, "fast", [4, 6], "agent.gamma=0.5"),
    ]
    with opened(browser, publish(store, "both", runs, {"lost": "No pool."})) as page:

        def middle(locator):
            box = locator.first.bounding_box()
            return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2

        fast, slow = page.locator(".scores tbody tr").all()
        assert "5 no interval" in " ".join(fast.inner_text().split())
        assert "2 -1.258 to 5.258 3 of 4 seeds" in " ".join(slow.inner_text().split())
        expect(page.get_by_text("an interval is not meaningful")).to_be_visible()
        assert page.locator("#unscored li").all_inner_texts() == [
            "crashed Failed at step 200 of 400. NaN loss",
            "lost No pool.",
        ]
        tick = page.locator(".scores .ruler").get_by_text("2", exact=True)
        assert middle(slow.locator(".best .middle"))[0] == pytest.approx(middle(tick)[0], abs=1)
        chart = page.locator(".chart").first
        x = middle(chart.locator(".axes .x", has_text="200"))[0]
        label = chart.locator(".axes .y", has_text=re.compile("^2$"))
        y = middle(label.locator("xpath=preceding-sibling::*[1]"))[1]  # its grid line
        assert middle(chart.locator(".cross")) == pytest.approx((x, y), abs=1)
        assert page.locator(".matrix td > b").all_inner_texts() == ["100%", "0%"]


def test_on_a_phone_the_improvements_say_who_beats_whom(browser, store):
    runs = [
        *seeds(store, "slow", [1, 2, 3]),
        *seeds(store, "fast", [4, 5, 6], "agent.gamma=0.5"),
        *seeds(store, "even", [2, 3, 5], "agent.gamma=0.9", "agent.learning_rate=0.001"),
    ]
    with opened(browser, publish(store, "three", runs)) as page:
        photograph(page, "improvement-wide")
        page.set_viewport_size({"width": 360, "height": 700})
        photograph(page, "improvement-phone")
        best = " ".join(page.locator(".matrix tbody tr").first.inner_text().split())
        rivals = r"beats B ppo .*gamma=0.9\b.* 83% .* beats C ppo .*gamma=0.99.* 100% .*"
        assert re.fullmatch(rf"A ppo .*gamma=0.5.* {rivals}", best)
        assert page.locator("#improvement .card").evaluate("it => it.scrollWidth <= it.clientWidth")


def test_what_differs_from_the_defaults_has_every_such_key(browser, store):
    run = written(store, "one", "evaluate={episodes: 7, metric: cost}", "env.metrics=[cost]")
    with opened(browser, publish(store, "one", [run])) as page:
        photograph(page, "config")
        rows = page.locator("#config .card > .pairs > div").all_inner_texts()
        assert dict(row.split() for row in rows) == {
            **{"env.id": "Maze-v0", "agent.kind": "ppo", "steps": "400", "prefill.steps": "10"},
            **{"evaluate.episodes": "7", "evaluate.metric": "cost", "env.metrics.cost": "last"},
        }


@pytest.mark.parametrize("count", [1, 2])
def test_markup_and_formulas_stay_text(browser, store, count):
    env = {"kwargs": {MARKUP: MARKUP, "long": "x" * 300}}
    config = {"env": env | {"metrics": [MARKUP]}}
    first = written(store, "first", config, "env.id==1+1", status="failed", error=MARKUP)
    second = written(store, "second", config, "env.id==1+1", {"init_from": MARKUP})
    runs = [Run(MARKUP, first.folder), Run("=SUM(A1)", second.folder)][:count]
    missing = {"@x": "-2+3"} if count > 1 else {}
    with opened(browser, publish(store, MARKUP, runs, missing)) as page:
        assert page.title().startswith(MARKUP) and page.locator("h1").inner_text() == MARKUP
        assert page.locator("#unscored li").first.inner_text().count(MARKUP) == 2
        assert MARKUP in page.locator("#config dd").all_inner_texts()
        with page.expect_download() as download:
            page.get_by_role("link", name="CSV").click()
        rows = rows_of(download.value.path().read_bytes())
    assert rows[0]["environment"] == "'=1+1"
    assert {row["run"] for row in rows} == {MARKUP, *(["'=SUM(A1)", "'@x"] if missing else [])}
    assert not any(cell.startswith(tuple("=+-@")) for row in rows for cell in row.values())
