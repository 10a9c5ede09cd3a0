"""In a real Jupyter kernel. The tests share one, which first runs the example notebook."""

import html
import json
import os
import re

import nbformat
import pytest
from jupyter_client import KernelManager
from nbclient import NotebookClient

import rollyard
from tests.support.pipelines import ROOT

pytestmark = [pytest.mark.integration, pytest.mark.xdist_group("notebook")]

EXAMPLE = ROOT / "examples/notebook.ipynb"
INTERRUPTIBLE = """
import time
from rollyard.tasks.jobs import signals

steps_to_go = -1

class Waiting(Thermostat):
    def step(self, heat):
        global steps_to_go
        steps_to_go -= 1
        if steps_to_go == 0:
            print("Interrupt me.", flush=True)
            while not signals.pending():
                time.sleep(0.01)
        return super().step(heat)

short = config, {"env.id": Waiting, "steps": 4000}
"""
DEPLOY = """
from prefect import settings
from rollyard.flows import temporary_server

server = temporary_server.start()
own = {settings.PREFECT_API_URL: server.url, settings.PREFECT_API_AUTH_STRING: server.password}
with settings.temporary_settings(own):
    deployed = [rollyard.deploy(store="runs") for _ in range(2)]
"""


class Kernel(NotebookClient):
    """It interrupts the kernel, as Jupyter's button does, when a cell asks for that."""

    def process_message(self, message, cell, index):
        if "Interrupt me." in message["content"].get("text", ""):
            self.km.interrupt_kernel()
        return super().process_message(message, cell, index)

    def run(self, source):
        """The outputs of a new cell, which may fail."""
        self.nb.cells.append(
            nbformat.v4.new_code_cell(source, metadata={"tags": ["raises-exception"]})
        )
        return self.execute_cell(self.nb.cells[-1], len(self.nb.cells) - 1).outputs

    def value(self, expression):
        outputs = self.run(f"import json; print(json.dumps({expression}))")
        assert not errors(outputs)
        return json.loads(next(one.text for one in outputs if one.get("name") == "stdout"))

    def outputs_of(self, text):
        code = (cell for cell in self.nb.cells if cell.cell_type == "code")
        return next(cell.outputs for cell in code if text in cell.source)


def errors(outputs):
    return "\n".join(line for one in outputs for line in one.get("traceback", []))


def pages(outputs):
    return [one.data["text/html"] for one in outputs if "text/html" in one.get("data", {})]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("notebook")


@pytest.fixture(scope="module")
def kernel(folder, tmp_path_factory):
    home = tmp_path_factory.mktemp("jupyter")
    manager = KernelManager(
        client_class="jupyter_client.asynchronous.AsyncKernelClient",
        connection_file=str(home / "kernel.json"),
    )
    client = Kernel(nbformat.read(EXAMPLE, 4), manager, timeout=600, startup_timeout=300)
    variables = {k: v for k, v in os.environ.items() if k != "PYTEST_CURRENT_TEST"}
    variables |= {"IPYTHONDIR": str(home), "PYTHONPATH": str(ROOT)}
    with client.setup_kernel(cwd=folder, env=variables, cleanup_kc=True):
        for index, cell in enumerate(client.nb.cells):
            client.execute_cell(cell, index)
        nbformat.write(client.nb, home / "executed.ipynb")  # to look at after a failure
        yield client


def test_the_example_is_stored_without_outputs_learns_and_warns_of_nothing(kernel, folder):
    assert not any(cell.get("outputs") for cell in nbformat.read(EXAMPLE, 4).cells)
    result = rollyard.show("thermostat", store=folder / "runs")
    assert result.env == "__main__:Thermostat" and result.exact
    assert result.interval[0] > result.baseline_return
    assert kernel.outputs_of("load_policy")[0].data["text/plain"] == "{15: 1, 25: 0}"
    cells = nbformat.read(EXAMPLE, 4).cells
    outputs = [one for cell in kernel.nb.cells[: len(cells)] for one in cell.get("outputs", [])]
    assert [one.text for one in outputs if one.output_type == "stream"] == []


def test_progress_summaries_and_the_report_show_inline(kernel, folder):
    progress, summary = pages(kernel.outputs_of("rollyard.run("))
    assert '<progress value="8000" max="8000">' in progress and "Step 8,000: return" in progress
    assert "completed at step 8,000 of 8,000" in summary and "comfortable" in summary
    progress, group = pages(kernel.outputs_of("run_group("))
    assert '<progress value="2" max="2">' in progress and progress.count("<progress") == 1
    assert "agent.learning_rate=0.001" in group and group.count("1 of 1") == 2
    assert pages(kernel.outputs_of("list_runs("))[0].count("__main__:Thermostat") == 3
    [frame] = pages(kernel.outputs_of("report("))
    page = html.unescape(re.fullmatch(r'<iframe [^<>]* srcdoc="([^"<>]*)"></iframe>', frame)[1])
    assert page.replace('<base href="about:srcdoc">', "") == (folder / "report.html").read_text()


def test_an_interrupt_saves_and_the_same_cell_resumes_to_the_unbroken_weights(kernel, folder):
    assert not errors(kernel.run(INTERRUPTIBLE))
    unbroken = kernel.value("rollyard.run(*short, name='unbroken').weights_sha256")
    played = kernel.value("-steps_to_go")
    assert not errors(kernel.run(f"steps_to_go = {played} * 2 // 3"))
    cell = "resumed = rollyard.run(*short, name='broken')"
    assert errors(kernel.run(cell)).startswith(
        "Interrupted: Stopped by SIGINT.\nRun the cell again"
    )
    saved = rollyard.show("broken", store=folder / "runs")
    assert saved.status == "interrupted" and 0 < saved.steps < 4000 and saved.steps % 2000
    assert [one.output_type for one in kernel.run(cell)] == ["display_data"]
    assert kernel.value("[resumed.weights_sha256, resumed.exact]") == [unbroken, True]


def test_subprocesses_play_a_cell_s_environment_as_the_kernel_and_a_member_do(kernel, folder):
    same = "{'steps': 4000, 'seed': 1, 'env.parallel': 'process', 'env.processes': 1}"
    weights = kernel.value(f"rollyard.run(config, {same}, name='apart').weights_sha256")
    assert weights == rollyard.show("rates", store=folder / "runs").runs[1].weights_sha256


def test_what_cannot_travel_is_refused_before_a_run_is_made(kernel, folder):
    locked = "import threading\nlock = threading.Lock()\ndef locked():\n    with lock:\n"
    assert not errors(kernel.run(locked + "        return Thermostat()"))
    group = "rollyard.run_group(config, {'env.id': locked}, seeds=[0], name='refused')"
    assert "__main__:locked cannot be sent to a group's members" in errors(kernel.run(group))
    actors = "rollyard.run(config, 'train.actors.count=2', name='refused')"
    assert "Move it to a module of its own" in errors(kernel.run(actors))
    assert not list((folder / "runs").rglob("refused*"))


def test_evaluate_plays_a_cell_s_environment_as_the_run_did(kernel):
    bar, shown = kernel.run("rollyard.evaluate('thermostat').mean_return == result.mean_return")
    assert shown.data["text/plain"] == "True" and "20/20" in bar.data["text/plain"]


def test_deploy_works_beside_the_kernel_s_event_loop(kernel):
    assert not errors(kernel.run(DEPLOY))
    first, second = kernel.value("[[change.outcome for change in one] for one in deployed]")
    assert set(first) == {"created"} and set(second) == {"unchanged"}


def test_an_edited_cell_is_noticed_and_one_that_is_run_again_is_not(kernel):
    definition = next(cell.source for cell in kernel.nb.cells if "class Thermostat" in cell.source)
    again = "\nrollyard.run(config, name='thermostat');"

    def rerun(old, new):
        assert old in definition
        return kernel.run(definition.replace(old, new) + again)

    # No recorded step could show this edit: no room gets that hot.
    refusal = errors(rerun("-error, False", "-error, self.degrees > 99"))
    assert "has changed since it last ran: __main__:Thermostat. Add fresh=True" in refusal
    assert "ran: __main__:LEAK. Add" in errors(rerun("LEAK = 0.1", "LEAK = 0.2"))
    [shown] = pages(rerun("LEAK = 0.1", "# A comment\nLEAK = 0.1"))
    assert "already complete" in shown
