"""Real JupyterLab, in Chromium, on loopback. Screenshots go to test-results/."""

import json
import os
import secrets
import shutil
import subprocess
import sys

import nbformat
import pytest
from helpers import PROJECT, unavailable, wait_until
from playwright.sync_api import expect, sync_playwright

import dltoolkit as dl

expect.set_options(timeout=120_000)
LIVE_CURVES = "img.widget-image"


class Lab:
    def __init__(self, page, url, token):
        self.page, self.url, self.token = page, url, token

    def open(self, notebook):
        nbformat.write(notebook, "notebook.ipynb")
        self.page.goto(f"{self.url}lab/tree/notebook.ipynb?token={self.token}")
        self.page.locator(".jp-Notebook .jp-Cell").first.wait_for()
        self.wait_for_kernel()

    def wait_for_kernel(self):
        self.page.wait_for_function(
            "jupyterapp.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'"
        )

    def command(self, name):
        self.page.evaluate("name => { jupyterapp.commands.execute(name) }", name)

    def cell(self, text):
        return self.page.locator(".jp-CodeCell", has=self.page.locator(".cm-content", has_text=text))

    def run_cell(self, text):
        self.cell(text).locator(".cm-content").click()
        self.command("notebook:run-cell")

    def screenshot(self, name):
        self.page.screenshot(path=PROJECT / "test-results" / f"{name}.png")


@pytest.fixture
def lab(tmp_path):
    chromium = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        unavailable("needs Chromium: put it on the path, or name it in $CHROMIUM")
    home, token = tmp_path / ".jupyter", secrets.token_hex()
    places = ["JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"]
    environment = os.environ | {name: str(home / name) for name in places} | {"JUPYTER_TOKEN": token}
    settings = {
        "notebook-extension/tracker": {"windowingMode": "none"},  # keeps every cell in the page
        "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    }
    for name, values in settings.items():
        path = home / f"JUPYTER_CONFIG_DIR/lab/user-settings/@jupyterlab/{name}.jupyterlab-settings"
        path.parent.mkdir(parents=True)
        path.write_text(json.dumps(values))
    flags = ["--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0", "--expose-app-in-browser"]
    server = subprocess.Popen(
        [sys.executable, "-m", "jupyterlab", *flags, "--LabApp.extension_manager=readonly"], env=environment
    )
    try:
        about = wait_until(lambda: [text for path in home.glob("*/jpserver-*.json") if (text := path.read_text())])
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=chromium)
            page = browser.new_page(viewport={"width": 1400, "height": 1000})
            page.set_default_timeout(120_000)
            yield Lab(page, json.loads(about[0])["url"], token)
            browser.close()
    finally:
        server.terminate()
        server.wait(timeout=60)


def test_the_quickstart_s_curves_advance_while_another_cell_runs(lab):
    notebook = nbformat.read(PROJECT / "nbs/tutorials/quickstart.ipynb", as_version=4)
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = []
    lab.open(notebook)
    lab.command("notebook:run-all-cells")
    launching, waiting = lab.cell("dl.launch("), lab.cell("run.wait()")
    curves = launching.locator(LIVE_CURVES)

    expect(launching).to_contain_text("val accuracy")
    launching.evaluate("cell => cell.scrollIntoView()")
    pictures = set()
    while len(pictures) < 3:
        source = curves.get_attribute("src")
        pictures.add(curves.screenshot())
        assert "*" in waiting.locator(".jp-InputPrompt").inner_text()
        assert waiting.locator(".jp-OutputArea-child").count() == 0  # nothing lands in the busy cell
        if len(pictures) < 3:
            expect(curves).not_to_have_attribute("src", source)
    lab.screenshot("quickstart-live")

    expect(lab.cell(".predict(").locator("table")).to_be_visible()
    lab.wait_for_kernel()
    expect(launching).to_contain_text("finished")
    lab.screenshot("quickstart-finished")
    lab.page.evaluate("jupyterapp.shell.currentWidget.context.save()")
    saved = nbformat.read("notebook.ipynb", as_version=4)
    outputs = [output for cell in saved.cells for output in cell.get("outputs", [])]
    assert not [output for output in outputs if output.output_type == "error" or output.get("name") == "stderr"]
    picture = next(cell for cell in saved.cells if "dl.launch(" in cell.source).outputs[-1].data
    assert set(picture) == {"text/html", "image/png", "text/plain"} and "finished" in picture["text/plain"]


def test_a_job_survives_a_restart_and_stops_by_its_button(lab):
    name = "<b>x<b> $a_$"
    sources = [
        f"import dltoolkit as dl\ndl.launch(dl.Classify(data='digits', epochs=9999), out={name!r})",
        f"import dltoolkit as dl\ndl.Run({name!r})",
        f"dl.watch({name!r})",
        "dl.Classify(data='digits', epoch=1)",
    ]
    lab.open(
        nbformat.v4.new_notebook(
            cells=list(map(nbformat.v4.new_code_cell, sources)),
            metadata={"kernelspec": {"name": "python3", "display_name": "Python 3"}},
        )
    )
    lab.run_cell("dl.launch")
    expect(lab.cell("dl.launch")).to_contain_text("val accuracy")
    lab.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    lab.wait_for_kernel()

    lab.run_cell("dl.Run")
    panel = lab.cell("dl.Run").locator(".jp-OutputArea")
    expect(panel).to_contain_text(f"{name}running")

    lab.run_cell("dl.watch")
    expect(lab.cell("dl.watch").locator(".jp-OutputArea")).to_contain_text(f"{name}running")
    lab.command("notebook:interrupt-kernel")
    expect(lab.cell("dl.watch")).to_contain_text("KeyboardInterrupt")
    assert dl.Run(name).status == "running"

    panel.get_by_role("button", name="Stop").click()
    expect(panel).to_contain_text("stopped")
    assert dl.Run(name).status == "stopped"
    lab.run_cell("epoch=1)")
    expect(lab.cell("epoch=1)").locator(".jp-OutputArea-output")).to_have_text(
        "InputError: Classify has no option 'epoch'. Did you mean 'epochs'?"
    )
    panel.scroll_into_view_if_needed()
    lab.screenshot("stopped")
