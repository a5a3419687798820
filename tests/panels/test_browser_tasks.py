"""Browse, Preview and Report for each kind of target, and the faults that only a real page shows."""

import json
import re
import shutil
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from front_ends import serving
from helpers import wait_until
from PIL import Image
from playwright.sync_api import expect
from scenes import save, scene
from test_browser import CURVE, ENDLESS, ODD, is_plain_text, press

import dltoolkit as dl

pytestmark = pytest.mark.slow


@pytest.fixture
def lab(tmp_path):
    with serving(tmp_path) as lab:
        yield lab


def reloaded(lab):
    lab.saved_outputs()
    lab.page.reload()
    lab.page.locator(".jp-Notebook .jp-Cell").first.wait_for()


def tab(view, title):
    view.get_by_role("tab", name=title).click()


def write_table():
    rows = []
    for number in range(60):
        pixels, mask = scene(number, (32, 32))
        save(pixels, Path(f"images/{number}.png"))
        save(mask, Path(f"masks/{number}.png"))
        down, across = np.argwhere(mask == 2).mean(0)
        truths = {"kind": [ODD, "y", "z"][number % 3], "odd": number % 2, "third": int(number % 3 == 0)}
        rows.append({"path": f"images/{number}.png", "mask": f"masks/{number}.png", "x": across, "y": down} | truths)
    pd.DataFrame(rows).to_csv("table.csv", index=False)


RECIPES = f"""import dltoolkit as dl, torch
from PIL import ImageDraw

class Spot(dl.Target):
    names, columns, monitor, higher_is_better = ["spot"], ["x", "y"], "miss", {{"miss": False}}
    num_outputs = 2
    def read(self, row, image): return [row["x"] / image.width, row["y"] / image.height]
    def loss(self, raw, truth): return (raw - truth).square().sum(1)
    def records(self, output, truth): return {{"miss": (output - truth).norm(dim=1)}}
    def score(self, records, weights): return {{"miss": weights @ records["miss"] / weights.sum(1)}}
    def show(self, image, truth, output): ImageDraw.Draw(image).circle(tuple(truth * image.width), 8, "red")

def pixel_net(num_classes): return torch.nn.Conv2d(3, num_classes, 3, padding=1)

quick = dict(data="table.csv", steps=30, val_fraction=0.3)
recipes = dict(
    classes=dl.Classify(label_columns="kind", **quick),
    labels=dl.Classify(label_columns="odd,third", **quick),
    numbers=dl.Regress(label_columns="x,y", **quick),
    masks=dl.Segment(mask_column="mask", classes=["sky", {ODD!r}, "box"], model=pixel_net, lr=0.1, **quick),
    own=dl.Supervised(target=Spot, **quick),
)"""
# What each kind shows beside its images, and its first card.
KINDS = {
    "classes": (ODD, "Accuracy"),
    "labels": ("odd", "AUROC"),
    "numbers": (re.compile(r"x \d.*y \d"), "MAE"),
    "masks": ("truth", "Mean IoU"),
    "own": (".png", "miss"),
}


def test_browse_preview_and_report_for_each_kind_of_target(lab):
    write_table()
    lab.open_cells(RECIPES, *(f"dl.LaunchPanel(recipes[{kind!r}])" for kind in KINDS))
    lab.command("application:toggle-left-area")
    lab.run_cell("class Spot")
    for kind, (caption, _) in KINDS.items():
        form = lab.run_cell(f"[{kind!r}]")
        press(form, "Browse…")
        press(form, "table.csv")
        expect(images := form.get_by_role("group", name="Some of the images")).to_contain_text(caption)
        press(form, "Preview data")
        expect(batch := form.get_by_role("group", name="A training batch")).to_be_visible()
        if kind != "own":  # which draws on the images, and writes nothing under them
            expect(batch).to_contain_text(caption)
        assert min(images.locator("img").count(), batch.locator("img").count()) >= 12 and is_plain_text(form)
        assert form.locator(".dlt-field-data input").bounding_box()["width"] > 400
        lab.look_at(form, f"{kind}-form")
        press(form, "Close")
        press(form, "Launch")
        expect(form.locator(".dlt .dlt")).to_contain_text("finished")

    reloaded(lab)
    for kind, (_, first_card) in KINDS.items():
        view = lab.cell(f"[{kind!r}]").locator(".jp-OutputArea")
        tab(view, "Report")
        card = view.get_by_role("group", name="Main scores").locator("div").first
        expect(card).to_have_text(re.compile(rf"^{first_card}[\d.]+ ?[\d.]+ to [\d.]+$"))
        expect(view.get_by_role("group", name=re.compile("The worst")).locator("img").first).to_be_visible()
        lab.look_at(view, f"{kind}-report")
        cells = view.locator(".dlt-scores td small").evaluate_all("all => all.map(each => each.offsetHeight)")
        assert 0 < max(cells) < 24 and is_plain_text(view)  # no interval wraps
        expect(view.locator(".dlt-notes").last).to_contain_text("In the row (mean)")
    expect(lab.cell("['numbers']").locator(".dlt .dlt")).to_contain_text(re.compile(r"val mae [\d.]+, val R² -?[\d.]+"))

    viewer = lab.cell("['masks']").locator(".dlt-masks").filter(has_text="prediction")
    expect(viewer.locator(".dlt-views").first.locator("small")).to_have_text(["image", "truth", "prediction"])
    expect(layer := viewer.locator(".dlt-class-1").first).to_be_visible()
    viewer.get_by_label("Opacity").fill("0.2")
    expect(layer).to_have_css("opacity", "0.2")
    viewer.get_by_label(ODD).uncheck()
    expect(layer).to_be_hidden()
    expect(viewer.locator(".dlt-class-2").first).to_be_visible()
    assert lab.logged() == ""


GATED = """import os, time, dltoolkit as dl
def train():
    job = dl.current_job()
    print("a line of the log", flush=True)
    for gate, step in [("first", 1), ("second", 2)]:
        while not os.path.exists(gate):
            time.sleep(0.05)
        job.log(step, loss=1 / step, wobble=float("nan") if step == 2 else 1.0, sharpness=step)
    import torch
    job.log(2, picture=torch.rand(3, 8, 8))
    while not os.path.exists("third"):
        time.sleep(0.05)
dl.launch(train, out="run")"""


def test_tabs_while_a_cell_runs_a_loop_s_metrics_and_the_saved_picture_after_a_reload(lab):
    lab.open_cells(GATED, "time.sleep(600)")
    view = lab.run_cell("def train")
    expect(view).to_contain_text("The curves appear with the first logged step")
    expect(view.locator(".dlt-plot")).to_have_count(0)
    wait_until(lambda: "a line" in dl.Run("run").log())
    reloaded(lab)
    expect(view.get_by_role("tab", name="Log")).to_be_visible()
    lab.run_cell("sleep(600)")
    Path("first").touch()
    expect(view.locator(".dlt-plot h4")).to_have_text(["loss", "wobble", "sharpness"])
    tab(view, "Options")
    expect(view.get_by_role("rowheader", name="seed")).to_be_visible()
    tab(view, "Log")
    expect(view.get_by_text("a line of the log")).to_be_visible()
    Path("second").touch()
    expect(view.get_by_role("tab", name="Previews")).to_be_visible()
    expect(view.get_by_role("tab", selected=True)).to_have_text("Log")
    expect(view.get_by_text("a line of the log")).to_be_visible()
    tab(view, "Curves")
    expect(view.locator(".dlt-plot").nth(1)).to_contain_text("train/wobble is NaN or infinite at step 2.")
    lab.command("notebook:interrupt-kernel")

    picture = lab.saved_outputs()[0][-1].data["text/html"]
    assert re.search(r"This is a picture, from \d{4}-\d\d-\d\d at \d\d:\d\d", picture) and "dlt-live" in picture
    Path("third").touch()
    expect(view.locator(".dlt").first).to_contain_text("finished")
    wait_until(lambda: time.sleep(0.5) or "finished" in lab.saved_outputs()[0][-1].data["text/plain"])
    assert lab.logged() == ""


def test_a_form_starts_no_live_job_twice_keeps_each_in_sight_and_speaks_in_its_own_words(lab):
    recipe = ENDLESS.partition("dl.launch")[0] + "dl.LaunchPanel(dl.Classify(data='digits', epochs=9999, loss=resting))"
    function = (
        "from pathlib import Path\ndef train(folder: Path, log=Path('a')): pass\n"
        "dl.LaunchPanel(dl.Function(function=train, args={'folder': Path('my data')}))"
    )
    lab.open_cells(recipe, function, "dl.Run(dl.list_runs()[0]).wait()")
    form = lab.run_cell("def resting")
    for rate, count in [("0.001", 1), ("0.002", 2), ("0.001", 2)]:
        form.locator(".dlt-field-lr input").fill(rate)
        expect(form.locator(".dlt pre").first).to_contain_text(f"lr={rate}")
        time.sleep(0.5)  # or the press would be the second of a double click
        press(form, "Launch")
        wait_until(lambda count=count: Path("runs").exists() and len(dl.list_runs()) == count)
        expect(form.get_by_role("button", name="Launch")).to_be_enabled()
    expect(form.get_by_text("launched already")).to_be_visible()
    second, first = dl.list_runs()
    expect(form.locator(".dlt .dlt b").first).to_have_text(f"runs/{first.path.name}")
    expect(form.locator(".dlt-earlier")).to_contain_text(f"{second.path.name}running")
    lab.look_at(form, "form-two-launches")

    form.locator(".dlt-field-lr input").fill("0.003")
    form.locator(".dlt-out input").fill(f"runs/{first.path.name}")
    expect(form.locator(".dlt pre").first).to_contain_text("out=")
    press(form, "Launch")
    error = form.locator(".widget-gridbox", has=lab.page.locator(".dlt-out")).get_by_role("alert")
    expect(error).to_contain_text("Choose another Folder, or set “If it exists” to")
    expect(form.locator(".dlt-field-lr .dlt-error, .dlt-field-data .dlt-error")).to_have_count(0)

    other = lab.run_cell("def train")
    other.locator(".dlt-field-log input").fill("b")
    expect(code := other.locator(".dlt pre").first).to_contain_text("{'folder': Path('my data'), 'log': Path('b')}")
    assert code.inner_text().startswith("from pathlib import Path")

    lab.run_cell(".wait()")
    expect(lab.cell(".wait()").locator(".jp-InputPrompt")).to_contain_text("*")
    press(form.locator(".dlt-earlier"), "Stop")
    expect(form.locator(".dlt-earlier")).to_have_count(0)
    assert (first.status, second.status) == ("running", "stopped")


def logging_loop(lr=0.1, width=8, kind="plain"):
    for step in range(1, 101):
        loss = 1e3 * step**2 if lr > 1 and step > 20 else 0.5 + 10 / step + lr
        dl.current_job().log(step, loss=loss, val_loss=loss, val_accuracy=1 - lr / 10 - 1 / (step + 9))


def y_ticks(plot):
    return [float(text.replace("−", "-").replace(",", "")) for text in plot.locator(".ytick").all_text_contents()]  # noqa: RUF001


def test_the_run_table_and_the_curves_of_several_runs(lab):
    for name, lr in {"slow": 0.001, "quick": 0.01, "diverged": 5.0}.items():
        dl.fit(dl.Function(function=logging_loop, args={"lr": lr}), out=f"runs/{name}")
    dl.sweep(logging_loop, {"lr": [0.015, 0.2, 0.3, 0.4, 0.5]}, out="runs/grid").wait()
    lab.open_cells("import dltoolkit as dl\ndl.RunBrowser()")
    lab.command("application:toggle-left-area")
    browser = lab.run_cell("RunBrowser")
    table, view = browser.locator(".dlt-table"), browser.locator(".dlt .dlt")
    names = table.locator("td.dlt-name")

    expect(table.locator(".dlt-group")).to_contain_text("grid5 runs")
    expect(table.locator(".dlt-bands")).to_have_text("ValidationOptions")
    expect(names).to_have_count(3 + 3)
    press(table, "Show all")
    expect(names).to_have_count(3 + 5)
    for typed, found in {
        "lr=1e-3": ["slow"],
        "lr = 0.01": ["quick"],
        "accuracy>0.989 lr!=0.001": ["quick", "lr=0.015"],
        "width=8 kind=plain lr>=5": ["diverged"],
        "width<8": [],
    }.items():
        table.get_by_label("Filter").fill(typed)
        expect(names).to_have_count(len(found))
        assert sorted(names.all_inner_texts()) == sorted(found)
    table.get_by_label("Filter").fill("")
    expect(names.first).to_have_css("position", "sticky")

    for count, name in enumerate(("slow", "diverged", "quick"), 1):
        table.get_by_label(f"Tick {name}").check()
        expect(view.locator(".dlt-legend [aria-pressed]")).to_have_count(3 if count == 1 else count)
    expect(plot := view.locator(".dlt-plot").first).to_contain_text("Off the scale: 'diverged'")
    for name in ("slow", "diverged", "quick"):
        colour = view.get_by_role("button", name=name).evaluate(
            "each => getComputedStyle(each, '::before').backgroundColor"
        )
        expect(table.get_by_label(f"Tick {name}").locator("+ i")).to_have_css("background-color", colour)
    assert 8 <= max(y_ticks(plot)) < 30
    lab.look_at(browser, "browser-diverged")

    other, box = view.locator(".dlt-plot").nth(1), plot.bounding_box()
    press(view, "diverged")
    lab.page.mouse.move(box["x"] + box["width"] * 0.6, box["y"] + 140)
    lab.page.mouse.down()
    lab.page.mouse.move(box["x"] + box["width"] * 0.9, box["y"] + 140, steps=4)
    lab.page.mouse.up()
    wait_until(lambda: max(y_ticks(plot)) < 1 and min(y_ticks(other)) > 0.97, timeout=20)
    press(plot, "Enlarge")
    wait_until(lambda: plot.bounding_box()["width"] > 1.9 * box["width"] and plot.bounding_box()["height"] > 500)
    with lab.page.expect_download() as saved:
        press(plot, "Save PNG")
    picture = Image.open(saved.value.path())
    assert (saved.value.suggested_filename, picture.size) == ("loss.png", (1800, 1000))
    assert len(picture.getcolors(2**20)) > 50
    picture.save(Path(__file__).parents[2] / "test-results/saved-plot.png")

    reloaded(lab)
    expect(browser.locator(CURVE).first).to_be_attached()
    assert lab.logged() == ""


def test_changes_that_are_made_elsewhere(lab, digits_run):
    shutil.copytree(digits_run, "runs/before")
    study = dl.cross_validate(dl.Classify(data="digits", steps=2), folds=2, out="study").wait()
    grid = dl.sweep(logging_loop, {"lr": [0.1, 0.2]}, out="grid").wait()
    lab.open_cells("import dltoolkit as dl\ndl.RunBrowser()", "dl.Sweep('study')", "dl.Sweep('grid')")
    browser = lab.run_cell("RunBrowser")
    press(browser, "before")
    tab(view := browser.locator(".dlt .dlt"), "Manage")
    view.get_by_label("Note").fill("half a thou")
    size = view.get_by_text("on disk").inner_text()
    (run := dl.Run("runs/before")).rename("runs/inside/after")
    expect(view).to_contain_text("runs/inside/afterfinished")
    dl.prune_checkpoints(run)
    expect(view.get_by_text("on disk")).not_to_have_text(size)
    expect(view.get_by_label("Note")).to_have_value("half a thou")
    press(view, "Save")
    wait_until(lambda: run.note == "half a thou")

    board = lab.run_cell("'study'")
    press(board, "#1")
    expect(board.locator(".dlt .dlt .dlt-legend [aria-pressed]")).to_have_count(len(study.runs))
    expect(board).not_to_contain_text("cannot be compared")

    board = lab.run_cell("'grid'")
    board.get_by_label("Tick all that match").check()
    expect(board).to_contain_text("2 settings, 2 ticked")
    (gone := grid.runs[0]).delete()
    expect(board.locator(".dlt-tools").last).to_contain_text(re.compile(r"1 setting, 1 ticked[^ ]"))
    with pytest.raises(dl.InputError, match="the place of one of a sweep's runs"):
        run.rename(gone.path)
    run.path.rename(gone.path)
    assert json.loads((gone.path / "status.json").read_text())["best"] and len(grid.leaderboard()) == 1
    assert lab.logged() == ""
