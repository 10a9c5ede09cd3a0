"""Chromium, and Prefect's UI as a user works it."""

import base64
import contextlib
import os
import re
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
from playwright.sync_api import expect, sync_playwright

PATIENCE = 240_000
"""Milliseconds. The limit only ends a test that has failed already."""
_NO_GRAPH = "export const FlowRunGraph = () => null"


@contextlib.contextmanager
def chromium():
    if not (program := shutil.which("chromium")):
        pytest.skip("Chromium is missing. On Debian: apt-get install chromium")
    with sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--disable-component-update"]
        yield playwright.chromium.launch(executable_path=program, args=quiet)


def photograph(page, name):
    """Saves the screen in the folder that TEST_SCREENSHOTS names, if it is set."""
    if folder := os.environ.get("TEST_SCREENSHOTS"):
        page.screenshot(path=Path(folder, f"{name}.png"), full_page=True)


class PrefectUI:
    """Each step returns once its page is shown.

    After a click on a link, the UI keeps the old page until the new one has loaded, and a step that
    came too early would act on that one.
    """

    def __init__(self, browser, url, password):
        self.url, self.password = url, password
        self.page = page = browser.new_page(viewport={"width": 1280, "height": 900})
        page.set_default_timeout(PATIENCE)
        page.emulate_media(reduced_motion="reduce")
        expect.set_options(timeout=PATIENCE)
        # Without a GPU, the graph of a flow run's tasks would keep a core busy.
        no_graph = {"content_type": "text/javascript", "body": _NO_GRAPH}
        page.route("**/flow-run-graph-*.js", lambda route: route.fulfill(**no_graph))
        self.load()

    def load(self):
        """Signs in if it is asked to, as it also is when the stored password's check fails."""
        page = self.page
        page.goto(self.url)
        field, inside = page.locator("input[type=password]"), page.get_by_role("link", name="Runs")
        field.or_(inside).first.wait_for()
        if field.is_visible():
            field.fill(self.password)
            page.keyboard.press("Enter")
        self.await_page("Dashboard")

    def await_page(self, title):
        """The title changes with what is shown, whereas the address changes at the click."""
        expect(self.page).to_have_title(re.compile(f"^{re.escape(title)}"))

    def shown(self):
        return f"{self.page.url}\n{self.page.locator('body').aria_snapshot(timeout=10_000)}"

    def open_section(self, name):
        """By the UI's own router, which spares loading all its scripts again."""
        if not self.page.url.startswith(f"{self.url}/v2"):
            self.load()
        self.page.get_by_role("link", name=name, exact=True).first.click()
        self.await_page(name)

    def open_form(self, deployment):
        page = self.page
        self.open_section("Deployments")
        page.get_by_role("link", name=deployment, exact=True).click()
        self.await_page(f"Deployment: {deployment}")
        page.get_by_role("button", name="Run", exact=True).click()
        page.get_by_text("Custom run").click()
        self.await_page(f"Create Flow Run for Deployment: {deployment}")

    def field(self, name):
        label = self.page.locator("label", has_text=re.compile(rf"^{name}( \(Optional\))?$"))
        group = label.locator("xpath=ancestor::div[contains(@class, 'group')][1]")
        return group.locator("textarea, input:visible, [role=switch]").first

    def choose(self, name, option):
        button = self.page.get_by_role("button", name=f"Select {name}")
        button.click()
        self.page.get_by_role("option", name=option, exact=True).click()
        expect(button).to_be_focused()  # or the closing list takes the focus from the next field

    def submit(self):
        """Returns the new flow run."""
        return self._submit(self.page.get_by_role("button", name="Submit").click, 1)[0]

    def submit_twice(self):
        """Returns the flow runs of a double click, in order. No answer comes between the clicks."""
        button = self.page.get_by_role("button", name="Submit")
        both = self._submit(lambda: button.evaluate("it => { it.click(); it.click(); }"), 2)
        return sorted(both, key=lambda flow_run: (flow_run["created"], flow_run["id"]))

    def _submit(self, click, count):
        answers = []

        def is_the_last(answer):
            if answer.url.endswith("/create_flow_run"):
                answers.append(answer)
            return len(answers) == count

        with self.page.expect_response(is_the_last):
            click()
        assert all(answer.ok for answer in answers), [answer.text() for answer in answers]
        self.await_page("Deployment: ")
        return [answer.json() for answer in answers]

    def open_flow_run(self, flow_run, tab):
        self.open_section("Runs")
        self.page.locator(f"main a[href*='flow-run/{flow_run['id']}']").first.click()
        self.await_page("Flow Run: ")
        self.open_tab(tab)

    def open_tab(self, name):
        self.page.get_by_role("tab", name=name).click()
        self.page.get_by_role("tab", name=name, selected=True).wait_for()

    def press(self, flow_run, action):
        """Chooses Cancel or Retry in the flow run's menu, and confirms it."""
        self.open_flow_run(flow_run, "Details")
        page = self.page
        page.locator("main button[aria-haspopup=menu]").first.click()
        page.get_by_role("menuitem", name=action).click()
        with page.expect_response("**/set_state") as answer:
            page.locator("[role$=dialog]").get_by_role("button").last.click()
        assert answer.value.json().get("status") == "ACCEPT", answer.value.text()

    def open_artifact(self, flow_run, description):
        self.open_flow_run(flow_run, "Artifacts")
        self.page.get_by_test_id("flow-run-artifacts-grid").get_by_text(description).click()
        self.await_page("Artifact")

    def summary(self, flow_run):
        self.open_artifact(flow_run, "Summary")
        return self.page.get_by_test_id("markdown-display")

    def chart(self, flow_run, description):
        self.open_artifact(flow_run, description)
        image = self.page.get_by_alt_text("artifact-image")
        assert image.evaluate("image => image.decode().then(() => image.naturalWidth)")
        return ElementTree.fromstring(base64.b64decode(image.get_attribute("src").split(",")[1]))

    def rest(self):
        """Leaves the pages that poll the server."""
        self.open_section("Variables")
