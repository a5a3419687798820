"""The panels in real JupyterLab and Notebook 7."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import pandas as pd
import pytest
from front_ends import serving
from helpers import PROJECT, make_images, training, unavailable, wait_until
from playwright.sync_api import expect

import dltoolkit as dl

CURVE = ".dlt-plot .js-line"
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

# A job that is only there to be watched rests at each step, and leaves the cores to the browser.
ENDLESS = """import time, torch, dltoolkit as dl
def resting(scores, targets):
    time.sleep(0.04)
    return torch.nn.functional.cross_entropy(scores, targets, reduction="none")
dl.launch(dl.Classify(data="digits", epochs=9999, loss=resting), out={!r})"""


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

    expect(launching).to_contain_text("val accuracy")
    launching.evaluate("cell => cell.scrollIntoView()")
    see_the_curves_move(launching)
    assert "*" in waiting.locator(".jp-InputPrompt").inner_text()
    assert waiting.locator(".jp-OutputArea-child").count() == 0  # nothing lands in the busy cell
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
def test_a_job_survives_a_restart_and_stops_by_its_button_while_a_cell_waits(lab):
    name = "<b>x<b> $a_$"
    sources = [
        ENDLESS.format(name),
        f"import dltoolkit as dl\nrun = dl.Run({name!r})\nrun",
        f"dl.watch({name!r})",
        f"print(dl.Run({name!r}).wait().status)",
        "dl.Classify(data='digits', epoch=1)",
    ]
    lab.open_cells(*sources)
    lab.command("application:toggle-left-area")
    lab.run_cell("dl.launch")
    expect(lab.cell("dl.launch")).to_contain_text("val accuracy")
    expect(lab.cell("dl.launch").locator(".dlt-still img")).to_be_attached()  # the picture is renewed every 15 s
    lab.restart_kernel()
    expect(lab.cell("dl.launch").locator(".dlt")).to_be_hidden()
    expect(lab.cell("dl.launch").locator(".dlt-still img")).to_be_visible()

    panel = lab.run_cell("run = dl.Run")
    expect(panel).to_contain_text(f"{name}running")

    lab.run_cell("dl.watch")
    expect(lab.cell("dl.watch").locator(".jp-OutputArea")).to_contain_text(f"{name}running")
    lab.command("notebook:interrupt-kernel")
    expect(lab.cell("dl.watch")).to_contain_text("KeyboardInterrupt")
    assert dl.Run(name).status == "running"

    waiting = lab.run_cell(".wait()")
    expect(lab.cell(".wait()").locator(".jp-InputPrompt")).to_contain_text("*")
    panel.get_by_role("button", name="Stop").dblclick()
    expect(waiting).to_have_text("stopped")
    expect(panel.locator(".dlt")).to_contain_text("stopped")
    lab.run_cell("epoch=1)")
    expect(lab.cell("epoch=1)").locator(".jp-OutputArea-output")).to_have_text(
        "InputError: Classify has no option 'epoch'. Did you mean 'epochs'?"
    )
    panel.scroll_into_view_if_needed()
    lab.look_at(panel, "stopped")
    assert dl.Run(name).status == "stopped" and lab.logged() == ""


def see_the_curves_move(view):
    expect(view.locator(".dlt").last).to_contain_text("val accuracy")
    for _ in range(2):
        expect(curve := view.locator(CURVE).first).not_to_have_attribute("d", curve.get_attribute("d"))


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
    press(form, "Browse…")
    press(form, "labels.csv")
    expect(form.get_by_role("group", name="Some of the images")).to_contain_text(ODD)
    lab.look_at(form, "form-picker")
    press(form, "Close")
    for name, text in {"model": "convnet", "epochs": "many"}.items():
        form.locator(f".dlt-field-{name} input").fill(text)
    expect(form.locator(".dlt-field-epochs")).to_contain_text("epochs cannot be 'many'")
    expect(form.locator("datalist option[value=resnet50]")).to_have_count(1)
    form.locator("select").first.select_option("diffusion")
    expect(form).to_contain_text("Kept for classify: model")
    form.locator("select").first.select_option("classify")
    expect(form.locator(".dlt-field-model input")).to_have_value("convnet")
    form.get_by_text("Training", exact=True).press("Enter")
    expect(form.locator(".dlt-field-precision option:checked")).to_have_text("automatic")
    lab.look_at(form, "form-error")
    form.locator(".dlt-field-epochs input").fill("1e5")
    form.locator(".dlt-field-eval_every input").fill("50")
    form.get_by_text("Training (1 set)").click()
    form.get_by_label("Processes").fill("2")
    form.locator(".dlt-out input").fill(f"runs/{ODD}")
    expect(form).to_contain_text(f"--eval-every 50 --nproc 2 --out 'runs/{ODD}'")
    press(form, "Preview data")
    expect(form.get_by_role("group", name="A training batch")).to_be_visible()
    lab.look_at(form, "form-preview")
    lab.set_theme("JupyterLab Dark")
    expect(form.locator(".dlt-chart").last).to_have_css("filter", re.compile("invert"))
    form.locator(".dlt-field-batch_size input").fill("32")
    expect(form.get_by_role("group", name="A training batch")).to_have_count(0)
    expect(form.locator(".dlt-error")).to_have_count(0)
    form.get_by_label("If it exists").select_option("new")
    form.get_by_role("button", name="Launch").dblclick()
    see_the_curves_move(form)
    press(form, "Launch")
    expect(form.get_by_text("launched already")).to_be_in_viewport()
    assert len(dl.list_runs()) == 2
    lab.look_at(form, "form-launched")
    run = dl.Run(f"runs/{ODD}")
    assert len(training(run)[1]) == 2 and is_plain_text(form)
    expect(form.locator(".dlt .dlt")).to_contain_text(
        re.compile(rf"{re.escape(ODD)}running.*images/s.*left.*for data.*GB")
    )

    lab.restart_kernel()
    expect(form.locator(".dlt").first).to_be_hidden()
    browser = lab.run_cell("RunBrowser")
    lines, attached = browser.locator(".dlt-rows tbody tr"), browser.locator(".dlt .dlt")
    expect(lines.first).to_contain_text(f"{ODD}running")
    lines.first.locator("input").press("Space")  # the page may still be moving, and a click could miss
    expect(lines.first.locator("input")).to_be_checked()
    see_the_curves_move(browser)
    lab.look_at(browser, "browser-live")
    press(attached, "Stop")
    expect(attached).to_contain_text("stopped")
    stopped_at = run.history()["step"].max()
    attached.get_by_text("Report", exact=True).click()
    expect(attached.locator("tbody th").first).to_have_text(ODD)
    (cell := attached.locator(".dlt-matrix button").first).press("Enter")
    expect(attached.get_by_role("group", name="The images of this cell").locator("img")).to_have_count(
        int(cell.inner_text())
    )
    lab.look_at(browser, "browser-report")
    assert is_plain_text(browser)
    press(attached, "Resume")
    wait_until(lambda: run.history()["step"].max() > stopped_at)
    expect(lines.first).to_contain_text("running")

    lines.filter(has_text="earlier").locator("input").check()
    expect(attached).to_contain_text("validated on different sets")
    expect(attached.locator("table")).to_contain_text("split_seed")
    expect(attached.locator("table")).not_to_contain_text("optimizer")
    curve = attached.locator(CURVE).first
    expect(curve).not_to_have_attribute("d", curve.get_attribute("d"))
    run.stop()
    lab.look_at(browser, "browser-compare")
    assert is_plain_text(browser) and lab.logged() == ""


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
dl.launch(dl.Custom(task=Blobs, data=points, val_data=points, steps=50, eval_every=10), nproc=2)"""


@pytest.mark.slow
def test_a_failure_previews_a_sweep_and_what_a_reopened_notebook_shows(lab):
    sweep = "dl.sweep(dl.Classify(data='digits', epochs=2), {'lr': [1e-4, 1e-2], 'seed': [0, 1]}, out='runs/rates')"
    sweep = f"import os; os.environ['DLTOOLKIT_WARM_START'] = '0'\n{sweep}"  # or a job ends before Stop is pressed
    edit = FAILING.partition("    def previews")[0].replace("< 30", "< 99")
    lab.open_cells(FAILING, sweep, edit, "dl.LaunchPanel()")
    lab.command("application:toggle-left-area")
    failed = lab.run_cell("def previews")
    expect(failed.locator(".dlt")).to_contain_text(f"raised AssertionError: {ODD}")
    expect(failed.locator(".dlt pre").first).to_contain_text("line 7 of a cell")
    expect(failed.locator(".dlt pre").first).to_contain_text("assert self.progress.step < 30")
    failed.locator(".dlt").get_by_text("Traceback", exact=True).click()
    failed.get_by_text("Previews", exact=True).click()
    expect(failed.locator(".dlt")).to_contain_text(f"step 20{ODD}")
    lab.look_at(failed, "failed-previews")
    failed.get_by_text("Log", exact=True).click()
    expect(failed.locator(".widget-tab")).to_contain_text("AssertionError")
    lab.look_at(failed, "failed-log")
    assert is_plain_text(failed) and "torch/distributed" not in failed.locator(".widget-tab pre").first.inner_text()
    lab.run_cell("< 99")
    press(failed, "Resume")
    expect(failed.get_by_text("'Blobs' was edited")).to_be_in_viewport()
    lab.look_at(failed, "failed-edited")
    press(failed, "Cancel")
    expect(lab.run_cell("LaunchPanel")).to_contain_text("Preview data")

    board = lab.run_cell("dl.sweep")
    press(board, "Stop all")
    expect(board.locator(".dlt").first).to_contain_text("4 stopped")
    press(board, "Resume")
    expect(board.locator(".dlt")).to_contain_text("4 finished", timeout=300_000)
    press(board, "#1")
    expect(board.locator(".dlt .dlt .dlt-legend [aria-pressed]")).to_have_text([re.compile(r"lr=0\.01")] * 2)
    expect(board.locator(".dlt-plot").first).to_contain_text("accuracy by lr")
    lab.look_at(board, "sweep")

    expect(board.locator(".dlt-still")).to_be_hidden()
    saved = [outputs[-1].data["text/plain"] for outputs in lab.saved_outputs() if outputs]  # no cell has run since
    assert "finished" in saved[1] and "running" not in saved[1] and "A form for Classify" in saved[2]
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
    busy = "import ipykernel, time\nprint(ipykernel.version_info[0])\ntime.sleep(600)"
    with serving(tmp_path, program, PYTHONPATH=str(tmp_path / "older"), OMP_NUM_THREADS="1") as lab:
        lab.open_cells(ENDLESS.format("alpha"), ENDLESS.format("omega"), busy)
        views = [lab.run_cell(text) for text in ("alpha", "omega", "sleep(600)")]
        expect(views[2]).to_have_text(str(kernel))
        for view, name, other in [(views[0], "alpha", "omega"), (views[1], "omega", "alpha")]:
            see_the_curves_move(view)
            expect(view).to_contain_text(f"{name}running")
            expect(view).not_to_contain_text(other)
        expect(views[2]).to_have_text(str(kernel))
        press(views[0], "Stop")
        if kernel == 6:  # it has no subshells
            expect(views[0].get_by_role("button", name="waiting for the kernel")).to_be_visible()
            expect(views[0].get_by_text("interrupt the running cell")).to_be_visible()
            lab.command("notebook:interrupt-kernel")
        expect(views[0].locator(".dlt")).to_contain_text("stopped")
        assert (dl.Run("alpha").status, dl.Run("omega").status) == ("stopped", "running")
        lab.screenshot(f"{program}-ipykernel-{kernel}")


@pytest.mark.slow
def test_a_diffusion_run_shows_previews_as_it_trains_and_then_samples_from_its_form(lab):
    recipe = "dl.Diffusion(data='digits', conditional=True, width=16, steps=99999, eval_every=40, warmup=10)"
    lab.open_cells(f"import dltoolkit as dl\ndl.launch({recipe}, out='run')", "dl.load('run').sample(20)")
    lab.command("application:toggle-left-area")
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
    view.locator(".dlt-steps input").fill("500")
    press(view, "Sample")
    expect(view).to_contain_text("Samplingrunning")
    press(view, "Cancel")
    expect(view).to_contain_text("Samplingstopped")
    view.locator(".dlt-steps input").fill("8")
    press(view, "Sample")
    expect(view.get_by_role("group", name="Samples").locator("img")).to_have_count(20)
    expect(view).to_contain_text(".sample(20, seed=0, label='7', sampling_steps=8, sampler='heun')")
    lab.look_at(view, "diffusion-sampling")
    lab.restart_kernel()
    view = lab.run_cell("dl.launch")
    view.get_by_role("tab", name="Sample").click()
    expect(view.locator(".dlt-steps input")).to_have_value("8")
    expect(view.get_by_role("group", name="Samples").locator("img")).to_have_count(20)
    expect(lab.run_cell("dl.load('run')").locator("img")).to_be_visible()


def copy_run(run, name, number):
    """A copy with another id, rate and score. The scores are shuffled, and that of number 7 is the best."""
    folder = Path(shutil.copytree(run, name, ignore=shutil.ignore_patterns("*.pt", "*.npz")))
    config, status = (json.loads((folder / file).read_text()) for file in ("config.json", "status.json"))
    config["id"], config["options"]["lr"] = f"{number:032d}", (1 + number % 3) / 1000
    if number in (3, 4, 100):
        config["options"] |= {f"option{place}": number for place in range(70)}
    status["best"]["value"] = 0.9 - (number - 7) * 37 % 500 / 1000
    status["state"] = "stopped" if number % 100 == 0 else "finished"
    for file, value in [("config.json", config), ("status.json", status)]:
        (folder / file).write_text(json.dumps(value))


@pytest.mark.slow
def test_five_hundred_runs_are_sorted_filtered_compared_and_tidied(lab, digits_run):
    stem = "resnet50-imagenet-augmentation-cosine-schedule-seed-"
    for number in range(500):
        copy_run(digits_run, f"runs/{stem}{number}", number)
    for number in (3, 4, 100):
        dl.Run(f"runs/{stem}{number}").tags = [ODD]
    lab.open_cells("import dltoolkit as dl\ndl.RunBrowser()", "import time; time.sleep(600)")
    lab.command("application:toggle-left-area")
    browser = lab.run_cell("RunBrowser")
    table, view = browser.locator(".dlt-table"), browser.locator(".dlt .dlt")
    names = table.locator("td.dlt-name")

    press(table, "accuracy")
    names.first.get_by_role("button").click()
    expect(view).to_contain_text(f"{stem}7finished")
    press(view, "All metrics…")
    press(view, "lr")
    view.get_by_label("By").select_option("step")
    expect(view.locator(".dlt-plot h4")).to_have_text(["loss", "accuracy", "lr"])
    expect(view.locator(".g-xtitle").first).to_have_text("step")
    lab.look_at(browser, "browser-best")

    lab.run_cell("time.sleep")  # the table and the chart need no kernel
    plot = view.locator(".dlt-plot").first
    plot.locator(".point").first.hover(force=True)
    expect(plot.locator(".hovertext")).to_contain_text(
        f"{digits_run.history()['val/loss'].dropna().iloc[0]:.5g} at step 21"
    )
    ticks, box = view.locator(".dlt-plot").nth(1).locator(".xtick").first, plot.bounding_box()
    lab.page.mouse.move(box["x"] + box["width"] * 0.6, box["y"] + 100)
    lab.page.mouse.down()
    lab.page.mouse.move(box["x"] + box["width"] * 0.9, box["y"] + 100, steps=4)
    lab.page.mouse.up()
    expect(ticks).not_to_have_text("0")  # the other plots follow
    press(view, "Reset zoom")
    expect(ticks).to_have_text("0")
    view.get_by_role("button", name="training").press("Space")
    expect(plot.locator(".js-line")).to_have_count(1)

    table.get_by_label("Filter").fill("lr=0.002 seed-10")
    expect(names).to_have_count(5)
    table.get_by_role("combobox", name="State").select_option("stopped")
    expect(names).to_have_text([f"{stem}100"])
    table.get_by_label("Filter").fill("")
    table.get_by_role("combobox", name="State").select_option("")
    table.get_by_role("combobox", name="Tag").select_option(ODD)
    press(table, "Columns")
    table.get_by_label("lr", exact=True).check()
    table.get_by_label("Size").check()
    press(table, "lr")
    expect(table.locator("td.dlt-text")).to_have_text(["0.001", "0.002", "0.002"])
    lab.command("notebook:interrupt-kernel")

    press(table, "Untick all")
    table.get_by_label("Tick all that match").check()
    expect(view.locator(".dlt-legend [aria-pressed]")).to_have_count(3)
    expect(view.get_by_role("rowheader", name=re.compile(r"^option\d+$"))).to_have_count(70)
    lab.look_at(browser, "browser-columns")
    press(table, "Columns")
    Path(f"runs/{stem}3").rename("runs/renamed")
    expect(view.locator(".dlt-legend")).to_contain_text("renamed")
    view.get_by_role("tab", name="Manage").click()
    view.get_by_role("button", name="Delete…").dblclick()
    expect(view.get_by_text("Delete 3 runs")).to_be_in_viewport()
    lab.look_at(browser, "browser-delete")
    assert len(dl.list_runs()) == 500 and is_plain_text(browser)
    press(view, "Delete")
    expect(browser).to_contain_text("Deleted 3 runs")
    table.get_by_role("combobox", name="Tag").select_option("")
    expect(table).to_contain_text("of 497 runs")

    names.first.get_by_role("button").click()
    view.get_by_role("tab", name="Curves").press("End")
    lab.page.keyboard.press("Enter")
    view.get_by_label("Note").press_sequentially("a dd b")  # keys that are also the notebook's commands
    press(view, "Save")
    expect(view).to_contain_text("Saved.")
    lab.look_at(browser, "browser-manage")
    assert dl.Run(f"runs/{names.first.inner_text()}").note == "a dd b"
    press(view, "New from this")
    expect(view.locator(".dlt-field-lr input")).to_have_value("0.001")
    assert lab.logged() == ""


@pytest.mark.slow
def test_a_front_end_without_anywidget_gets_a_plain_table_and_a_picture(tmp_path, digits_run):
    shutil.copytree(digits_run, "runs/digits")
    with serving(tmp_path, without=["anywidget"]) as lab:
        lab.open_cells("import dltoolkit as dl\nbrowser = dl.RunBrowser()\nbrowser.select('runs/digits')\nbrowser")
        view = lab.run_cell("RunBrowser").locator(".dlt").first
        expect(view.get_by_role("cell", name="finished")).to_be_visible()
        source = (picture := view.get_by_alt_text("Training and validation curves")).get_attribute("src")
        view.get_by_label("Log scale").check()
        expect(picture).not_to_have_attribute("src", source)
        expect(view.get_by_text("javascript error").filter(visible=True)).to_have_count(0)
        lab.screenshot("without-anywidget")


@pytest.mark.slow
def test_curves_are_live_after_nested_panels_were_closed_and_the_page_is_reloaded(lab, digits_run):
    for number in range(5):
        shutil.copytree(digits_run, f"runs/{'poor' if number else 'best'}{number}")
    lab.open_cells(ENDLESS.format("live"), "dl.RunBrowser('runs')")
    live, browser = lab.run_cell("def resting"), lab.run_cell("RunBrowser")
    table = browser.locator(".dlt-table")
    for name in ("poor1", "poor2", "poor3", "poor4", "best0"):  # each closes the panel of an earlier one
        press(table, name)
        expect(browser.locator(".dlt .dlt")).to_contain_text(f"{name}finished")
    table.get_by_label("Filter").fill("poor")
    expect(table).to_contain_text("1 ticked (1 hidden by the filter)")
    table.get_by_label("Tick all that match").check()
    expect(browser.locator(".dlt-legend [aria-pressed]")).to_have_text([re.compile("poor")] * 4)

    lab.saved_outputs()
    lab.page.reload()
    curve = live.locator(CURVE).first
    expect(curve).to_be_attached(timeout=60_000)
    expect(curve).not_to_have_attribute("d", curve.get_attribute("d"))
    expect(browser.locator(CURVE).first).to_be_attached()


SEARCHED = """import math, dltoolkit as dl
def train(lr=0.1, kind="plain"):
    dl.current_job().log(1, "val", accuracy=0.9 - 0.1 * abs(math.log10(lr) + 2) - 0.03 * (kind != "plain"))
form = dl.LaunchPanel(train)
form"""


@pytest.mark.slow
def test_a_form_starts_a_search_whose_plots_fill_in_and_whose_winner_fills_a_form(lab):
    lab.open_cells(SEARCHED)
    view = lab.run_cell("LaunchPanel")
    view.locator(".dlt-mode select").select_option("a search")
    view.locator(".dlt-values textarea").fill(f"lr=1e-4:1:log\nkind=plain,{ODD}")
    view.get_by_label("trials").fill("9")
    expect(view.locator(".dlt pre").first).to_contain_text("trials=9")
    press(view, "Launch")
    board = view.locator(".dlt .dlt").first
    expect(board).to_contain_text("9 finished", timeout=200_000)
    expect(board).to_contain_text("too good")
    titles = [
        "best accuracy so far",
        "which options matter",
        "parallel coordinates",
        "accuracy by lr",
        "accuracy by kind",
    ]
    expect(board.locator(".dlt-plot h4")).to_have_text(titles)
    expect(board.locator(".dlt-plot").nth(2).locator(".js-line")).to_have_count(3 + 9)
    expect(board.locator(".dlt-plot").last).to_contain_text(ODD)
    lab.look_at(view, "search")
    press(board, "New from the best")
    expect(board.locator(".dlt pre").first).to_contain_text(
        f"'lr': {dl.Sweep(next(Path('runs').iterdir())).leaderboard()['lr'][0]}"
    )
