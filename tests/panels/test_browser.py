"""The panels in real JupyterLab and Notebook 7."""

import re
import subprocess
import sys

import nbformat
import pandas as pd
import pytest
from front_ends import serving
from helpers import PROJECT, make_images, training, unavailable, wait_until
from playwright.sync_api import expect

import dltoolkit as dl

LIVE_CURVES = "img.widget-image"
ODD = "<b>x</b> $a_$"


@pytest.fixture
def lab(tmp_path):
    with serving(tmp_path) as lab:
        yield lab


UNHURRIED = """
import os, time, torch

def unhurried(scores, targets):
    time.sleep(0.4 * os.path.exists({flag!r}))
    return torch.nn.functional.cross_entropy(scores, targets, reduction="none")

recipe = recipe.replace(loss=unhurried)
run = dl.launch("""


@pytest.mark.slow
def test_the_quickstart_s_curves_advance_while_another_cell_runs(lab, tmp_path):
    (looking := tmp_path / "looking").touch()  # holds the job back, or a quick machine would finish it first
    notebook = nbformat.read(PROJECT / "nbs/tutorials/quickstart.ipynb", as_version=4)
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = []
            cell.source = cell.source.replace("run = dl.launch(", UNHURRIED.format(flag=str(looking)))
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
    looking.unlink()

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


@pytest.mark.slow
def test_a_job_survives_a_restart_and_stops_by_its_button(lab):
    name = "<b>x<b> $a_$"
    sources = [
        f"import dltoolkit as dl\ndl.launch(dl.Classify(data='digits', epochs=9999), out={name!r})",
        f"import dltoolkit as dl\ndl.Run({name!r})",
        f"dl.watch({name!r})",
        "dl.Classify(data='digits', epoch=1)",
    ]
    lab.open_cells(*sources)
    lab.run_cell("dl.launch")
    expect(lab.cell("dl.launch")).to_contain_text("val accuracy")
    lab.restart_kernel()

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


def see_the_curves_move(view):
    expect(view.locator(".dlt").last).to_contain_text("val accuracy")
    for _ in range(2):
        expect(curves := view.locator(LIVE_CURVES)).not_to_have_attribute("src", curves.get_attribute("src"))


def press(view, label):
    view.get_by_role("button", name=label, exact=True).click()


def is_plain_text(view):
    return not view.locator("mjx-container").count() and not view.locator("b", has_text=re.compile("^x$")).count()


@pytest.mark.slow
def test_from_the_form_through_a_restart_to_a_comparison(lab, tmp_path):
    make_images(tmp_path, {"a": 40, "b": 20})
    files = sorted(tmp_path.glob("[ab]/*.png"))
    pd.DataFrame({"path": files, "label": [ODD] * 40 + ["other"] * 20}).to_csv("labels.csv", index=False)
    dl.fit(dl.Classify(data="labels.csv", epochs=20, lr=1e-5, split_seed=1), out="runs/earlier")
    lab.open_cells("import dltoolkit as dl\ndl.LaunchPanel()", "import dltoolkit as dl\ndl.RunBrowser('runs')")
    lab.command("application:toggle-left-area")

    form = lab.run_cell("LaunchPanel")
    for name, text in {"data": "labels.csv", "model": "convnet", "epochs": "many"}.items():
        form.locator(f".dlt-field-{name} input").fill(text)
    expect(form.locator(".dlt-field-epochs")).to_contain_text("epochs cannot be 'many'")
    expect(form.locator("datalist option[value=resnet50]")).to_have_count(1)
    form.get_by_text("Training", exact=True).click()
    expect(form.locator(".dlt-field-precision option:checked")).to_have_text("automatic")
    lab.look_at(form, "form-error")
    form.locator(".dlt-field-epochs input").fill("1e5")
    form.locator(".dlt-field-eval_every input").fill("50")
    form.get_by_text("Training (1 set)").click()
    form.get_by_label("Processes").fill("2")
    form.locator(".dlt-out input").fill(f"runs/{ODD}")
    expect(form).to_contain_text(f"--eval-every 50 --nproc 2 --out 'runs/{ODD}'")
    press(form, "Preview data")
    expect(form.get_by_alt_text("A training batch")).to_be_visible()
    lab.look_at(form, "form-preview")
    press(form, "Launch")
    see_the_curves_move(form)
    run = dl.Run(f"runs/{ODD}")
    assert len(training(run)[1]) == 2 and is_plain_text(form)
    expect(form.locator(".dlt .dlt")).to_contain_text(
        re.compile(rf"{re.escape(ODD)}running.*images/s.*left.*for data.*GB")
    )

    lab.restart_kernel()
    browser = lab.run_cell("RunBrowser")
    lines, attached = browser.locator(".dlt-line"), browser.locator(".dlt .dlt")
    expect(lines.first).to_contain_text(f"{ODD}classifyrunning")
    lines.first.locator("input").check()
    see_the_curves_move(browser)
    lab.look_at(browser, "browser-live")
    press(attached, "Stop")
    expect(attached).to_contain_text("stopped")
    stopped_at = run.history()["step"].max()
    attached.get_by_text("Report", exact=True).click()
    expect(attached.locator("tbody th").first).to_have_text(ODD)
    lab.look_at(browser, "browser-report")
    assert is_plain_text(browser)
    press(attached, "Resume")
    wait_until(lambda: run.history()["step"].max() > stopped_at)
    expect(lines.first).to_contain_text("running")

    lines.filter(has_text="earlier").locator("input").check()
    expect(attached).to_contain_text("validated on different sets")
    expect(attached.locator("table")).to_contain_text("split_seed")
    expect(attached.locator("table")).not_to_contain_text("optimizer")
    run.stop()
    lab.look_at(browser, "browser-compare")
    assert is_plain_text(browser)


FAILING = """import torch, dltoolkit as dl
class Blobs(dl.Task):
    def __init__(self):
        super().__init__()
        self.model = torch.nn.Linear(2, 2)
    def forward(self, batch):
        assert self.progress.step < 30, "<b>x</b> $a_$"
        return self.model(batch[0]) ** 2
    def previews(self):
        return {"<b>x</b> $a_$": torch.randint(256, (8, 3, 16, 16), dtype=torch.uint8)}
points = torch.randn(64, 2)
dl.launch(dl.Custom(task=Blobs, data=points, val_data=points, steps=50, eval_every=10))"""


@pytest.mark.slow
def test_a_failure_previews_a_sweep_and_what_a_reopened_notebook_shows(lab):
    sweep = "dl.sweep(dl.Classify(data='digits', epochs=2), {'lr': [1e-4, 1e-2], 'seed': [0, 1]}, out='runs/rates')"
    lab.open_cells(FAILING, sweep, "print('done')")
    lab.command("application:toggle-left-area")
    failed = lab.run_cell("class Blobs")
    expect(failed.locator(".dlt")).to_contain_text(f"raised AssertionError: {ODD}")
    failed.locator(".dlt").get_by_text("Traceback", exact=True).click()
    failed.get_by_text("Previews", exact=True).click()
    expect(failed.locator(".dlt")).to_contain_text(f"step 20{ODD}")
    lab.look_at(failed, "failed-previews")
    failed.get_by_text("Log", exact=True).click()
    expect(failed.locator(".widget-tab")).to_contain_text("AssertionError")
    lab.look_at(failed, "failed-log")
    assert is_plain_text(failed)

    board = lab.run_cell("dl.sweep")
    press(board, "Stop all")
    expect(board.locator(".dlt")).to_contain_text("4 stopped")
    press(board, "Resume")
    expect(board.locator(".dlt")).to_contain_text("4 finished", timeout=300_000)
    lab.look_at(board, "sweep")

    expect(lab.run_cell("print(")).to_contain_text("done")
    lab.wait_for_kernel()
    expect(board.locator(".dlt-still")).to_be_hidden()
    lab.page.evaluate("jupyterapp.shell.currentWidget.context.save()")
    lab.restart_kernel()
    lab.page.reload()
    expect(failed.get_by_alt_text("Training and validation curves")).to_be_visible()
    expect(board.get_by_text("4 finished")).to_be_visible()
    expect(lab.page.get_by_text("Error displaying widget").filter(visible=True)).to_have_count(0)
    lab.screenshot("reopened")


@pytest.mark.slow
@pytest.mark.parametrize(("program", "kernel"), [("notebook", 7), ("jupyterlab", 6)])
def test_two_live_views_beside_a_busy_cell_in_other_front_ends(tmp_path, program, kernel):
    older = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--quiet",
        "--no-deps",
        "--target",
        "older",
        "ipykernel<7",
        "nest-asyncio",
    ]
    if kernel == 6 and subprocess.run(older).returncode:
        unavailable("needs a package index")
    launching = "import dltoolkit as dl\ndl.launch(dl.Classify(data='digits', epochs=9999), out='{}')"
    busy = "import ipykernel, time\nprint(ipykernel.version_info[0])\ntime.sleep(600)"
    with serving(tmp_path, program, PYTHONPATH=str(tmp_path / "older"), OMP_NUM_THREADS="1") as lab:
        lab.open_cells(launching.format("alpha"), launching.format("omega"), busy)
        views = [lab.run_cell(text) for text in ("alpha", "omega", "sleep")]
        expect(views[2]).to_have_text(str(kernel))
        for view, name, other in [(views[0], "alpha", "omega"), (views[1], "omega", "alpha")]:
            see_the_curves_move(view)
            expect(view).to_contain_text(f"{name}running")
            expect(view).not_to_contain_text(other)
        expect(views[2]).to_have_text(str(kernel))
        lab.command("notebook:interrupt-kernel")
        press(views[0], "Stop")
        expect(views[0].locator(".dlt")).to_contain_text("stopped")
        assert (dl.Run("alpha").status, dl.Run("omega").status) == ("stopped", "running")
        lab.screenshot(f"{program}-ipykernel-{kernel}")


@pytest.mark.slow
def test_a_diffusion_run_shows_previews_as_it_trains_and_then_samples_from_its_form(lab):
    recipe = "dl.Diffusion(data='digits', conditional=True, width=16, steps=99999, eval_every=40, warmup=10)"
    lab.open_cells(f"import dltoolkit as dl\ndl.launch({recipe}, out='run')", "dl.load('run').sample(20)")
    view = lab.run_cell("dl.launch")
    view.get_by_role("tab", name="Previews").click()
    expect(view).to_contain_text(re.compile(r"step [1-9]\d\d\b"))
    lab.look_at(view, "diffusion-previews")
    press(view, "Stop")

    view.get_by_role("tab", name="Sample").click()
    view.locator(".dlt-label select").select_option("7")
    view.locator(".dlt-sampler select").select_option("heun")
    view.locator(".dlt-steps input").fill("many")
    press(view, "Sample")
    expect(view).to_contain_text("sampling_steps cannot be 'many'")
    view.locator(".dlt-steps input").fill("8")
    press(view, "Sample")
    expect(view.get_by_alt_text("Samples", exact=True)).to_be_visible()
    expect(view).to_contain_text(".sample(20, seed=0, label='7', sampling_steps=8, sampler='heun')")
    lab.look_at(view, "diffusion-sampling")
    expect(lab.run_cell("dl.load('run')").locator("img")).to_be_visible()
