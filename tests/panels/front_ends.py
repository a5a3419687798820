"""Real Jupyter front ends, in Chromium, on loopback. Screenshots go to test-results/."""

import json
import os
import re
import secrets
import shutil
import subprocess
import sys
from contextlib import contextmanager, suppress

import nbformat
import psutil
from helpers import PROJECT, unavailable, wait_until
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=120_000)

FITS = """panel => panel.scrollWidth - panel.clientWidth <= 2 && [...panel.querySelectorAll(".dlt-plot")].every(
    plot => !plot.offsetWidth || Math.abs(plot.querySelector("svg").clientWidth - plot.offsetWidth) <= 2)"""


class Lab:
    def __init__(self, page, url, token):
        self.page, self.url, self.token = page, url, token

    def open_cells(self, *sources):
        cells, kernel = list(map(nbformat.v4.new_code_cell, sources)), {"name": "python3", "display_name": "Python 3"}
        self.open(nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel}))

    def open(self, notebook):
        nbformat.write(notebook, "notebook.ipynb")
        self.page.goto(f"{self.url}/notebook.ipynb?token={self.token}")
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
        return self.cell(text).locator(".jp-OutputArea")

    def restart_kernel(self):
        self.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
        self.wait_for_kernel()

    def set_theme(self, name):
        self.page.evaluate("theme => { jupyterapp.commands.execute('apputils:change-theme', {theme}) }", name)
        expect(self.page.locator("body")).to_have_attribute("data-jp-theme-name", name)
        expect(self.page.locator("#jupyterlab-splash")).to_have_count(0)

    def look_at(self, view, name):
        """A screenshot of `view` at 900 px, where nothing may stick out; with $ALL_LOOKS, also wide and dark."""
        looks = [("Dark", 900), ("Dark", 1500), ("Light", 900), ("Light", 1500)]
        for theme, width in looks if os.environ.get("ALL_LOOKS") else [("Light", 900)]:
            self.set_theme(f"JupyterLab {theme}")
            self.page.set_viewport_size({"width": width, "height": 1700})
            self.page.wait_for_function(FITS, arg=view.locator(".dlt").first.element_handle(), timeout=30_000)
            view.screenshot(path=PROJECT / "test-results" / f"{name}-{theme.lower()}-{width}.png")

    def saved_outputs(self):
        self.page.evaluate("jupyterapp.shell.currentWidget.context.save()")
        return [cell.get("outputs", []) for cell in nbformat.read("notebook.ipynb", as_version=4).cells]

    def logged(self):
        """What has gone to JupyterLab's log console, as a callback's errors and warnings do."""
        self.command("logconsole:open")
        self.page.locator(".jp-LogConsolePanel").wait_for()
        return "\n".join(self.page.locator(".jp-LogConsolePanel .jp-OutputArea-output").all_inner_texts())

    def screenshot(self, name):
        self.page.screenshot(path=PROJECT / "test-results" / f"{name}.png")


@contextmanager
def serving(tmp_path, program="jupyterlab", without=(), **variables):
    """JupyterLab or Notebook 7, `without` some extensions. The page may ask no other host for anything."""
    chromium = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        unavailable("needs Chromium: put it on the path, or name it in $CHROMIUM")
    home, token = tmp_path / ".jupyter", secrets.token_hex()
    places = ["JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"]
    environment = os.environ | {name: str(home / name) for name in places} | {"JUPYTER_TOKEN": token} | variables
    settings = {
        "notebook-extension/tracker": {"windowingMode": "none"},  # keeps every cell in the page
        "docmanager-extension/plugin": {"autosave": False},  # or it may rewrite the file as a test reads it
        "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    }
    for name, values in settings.items():
        path = home / f"JUPYTER_CONFIG_DIR/lab/user-settings/@jupyterlab/{name}.jupyterlab-settings"
        path.parent.mkdir(parents=True)
        path.write_text(json.dumps(values))
    (config := home / "JUPYTER_CONFIG_DIR/labconfig/page_config.json").parent.mkdir()
    config.write_text(json.dumps({"disabledExtensions": dict.fromkeys(without, True)}))
    flags = ["--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0", "--expose-app-in-browser"]
    server = subprocess.Popen(
        [sys.executable, "-m", program, *flags, "--LabApp.extension_manager=readonly"], env=environment
    )
    try:
        about = wait_until(lambda: [text for path in home.glob("*/jpserver-*.json") if (text := path.read_text())])
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=chromium)
            page = browser.new_page(viewport={"width": 1400, "height": 1000})
            page.set_default_timeout(120_000)
            outside = []
            page.route(
                re.compile(r"^https?://(?!127\.0\.0\.1[:/])"),
                lambda route: (outside.append(route.request.url), route.abort()),
            )
            yield Lab(
                page, json.loads(about[0])["url"] + ("lab/tree" if program == "jupyterlab" else "notebooks"), token
            )
            browser.close()
            assert not outside
    finally:
        started = [psutil.Process(server.pid), *psutil.Process(server.pid).children(recursive=True)]
        server.terminate()
        for process in psutil.wait_procs(started, timeout=10)[1]:  # it can hang on a kernel that is just starting
            with suppress(psutil.NoSuchProcess):
                process.kill()
        server.wait()
