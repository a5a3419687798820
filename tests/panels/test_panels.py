"""The live view and its Python twins, without a browser."""

import json
import re
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from clinic import fitted_folds
from helpers import make_images, wait_until
from hypothesis import given
from hypothesis import strategies as st
from pressing import open_tab, press, text_of
from tasks import Plain, points
from torch import nn

import dltoolkit as dl
from dltoolkit.panels.live import RunPanel
from dltoolkit.runs.curves import smoothed, to_png
from dltoolkit.runs.events import append_event
from dltoolkit.runs.history import History
from dltoolkit.runs.status import Status
from dltoolkit.utils.lock import LOCK, Lock


def panel_threads():
    return [thread for thread in threading.enumerate() if thread.name == "dltoolkit-panel"]


@given(st.lists(st.tuples(st.sampled_from(["train", "val", "rewind", "read", "tear"]), st.integers(0, 9)), max_size=30))
def test_the_history_is_what_a_plain_replay_gives(tmp_path_factory, actions):
    folder, expected, step = tmp_path_factory.mktemp("events"), {}, 0
    history = History(folder)
    for action, number in actions:
        if action == "rewind":
            append_event(folder, "start", step=(step := min(step, number)))
            expected = {at: row for at, row in expected.items() if at <= step}
        elif action == "tear":
            with (folder / "events.jsonl").open("a") as file:
                file.write('{"kind": "values", "st')
        elif action == "read":
            assert history.rows() == list(expected.values())
        else:
            step, values = step + (action == "train" or not step), {f'{action}/"é{number % 3}': number / 7}
            append_event(folder, "values", step=step, epoch=step / 2, time=1.5, values=values)
            expected[step] = expected.get(step, {"step": step, "epoch": step / 2, "time": 1.5}) | values
    assert history.rows() == History(folder).rows() == list(expected.values())


def test_a_long_run_keeps_its_spikes_and_is_read_once_by_all_its_views(digits_run):
    run = dl.Run(shutil.copytree(digits_run, "long"))
    losses = {step: {12_345: 99.0, 23_456: -7.0}.get(step, 1.0) for step in range(1, 30_001)}
    lines = (
        json.dumps({"kind": "values", "step": step, "epoch": step, "time": 0, "values": {"train/loss": loss}})
        for step, loss in losses.items()
    )
    (log := run.path / "events.jsonl").write_text("\n".join(lines) + "\n")
    drawn = run.plot().axes[0].lines[0].get_ydata()
    assert (drawn.max(), drawn.min()) == (99, -7) and len(drawn) < 1000
    log.write_bytes(b"\n" * log.stat().st_size)  # reading any of it again would lose it
    append_event(run.path, "values", step=30_001, epoch=1, time=0, values={"train/loss": 2})
    assert dl.Run("long").history()["train/loss"].tolist() == [*losses.values(), 2]


def test_reading_only_a_plot_s_columns_draws_the_same_picture(digits_run, monkeypatch):
    whole = [to_png(digits_run.plot(metric)) for metric in (None, "lr", "val/auroc")]
    monkeypatch.setattr("dltoolkit.runs.history._LONG_LOG", 0)
    run = dl.Run(shutil.copytree(digits_run, "long"))
    assert to_png(run.plot()) == whole[0] and len(run._history.columns()) == 7
    assert [to_png(run.plot(metric)) for metric in ("lr", "val/auroc")] == whole[1:]
    assert run.history().equals(digits_run.history())


def test_a_closed_hidden_or_broken_panel_leaves_no_thread(digits_run):
    run = dl.Run(shutil.copytree(digits_run, "live"))
    with Lock.take(run.path / LOCK):
        Status(state="running").save(run.path)
        panels = [RunPanel(run), RunPanel(run), dl.RunBrowser("."), RunPanel(run), RunPanel(run)]
        panels[2].select(run)
        assert len(panel_threads()) == 6
        panels[0].close()
        panels[1].widget.close()
        panels[2].close()
        panels[3].widget._view_count = 1
        panels[3].widget._view_count = 0  # its output was cleared
        wait_until(lambda: len(panel_threads()) == 1)
        (run.path / "status.json").unlink()
        (run.path / "config.json").write_text("{")
        wait_until(lambda: not panel_threads())
    assert "stopped updating" in panels[4]._notice.value and ".json" in panels[4]._notice.value


def test_a_failure_is_told_in_words_above_its_traceback_and_previews_slide():
    class Failing(Plain):
        def forward(self, batch):
            if self.progress.step == 3:
                raise RuntimeError("CUDA out of memory <oops>")
            return super().forward(batch)

        def previews(self):
            return {"<i>dots</i>": torch.full((2, 1, 4, 4), self.progress.step, dtype=torch.uint8)}

    with pytest.raises(RuntimeError):
        dl.fit(dl.Custom(task=Failing, data=points(9), steps=5, eval_every=1), out="run")
    panel = RunPanel(dl.Run("run"))
    assert re.search(
        r"Memory ran out.*In forward.*→ +\d+ +raise RuntimeError.*<details>.*&lt;oops&gt;",
        panel._trouble.value,
        re.DOTALL,
    )
    assert (
        panel._tabs.titles == ("Curves", "Previews", "Log", "Options", "Manage")
        and panel._resume.layout.display is None
    )
    newest = panel._tabs.previews._images.value
    panel._tabs.previews.slider.value = 0
    assert panel._tabs.previews._label.value == "step 1" and panel._tabs.previews._images.value != newest
    assert "&lt;i&gt;dots" in newest and "&lt;i&gt;dots" in dl.save_html("run").read_text()


def test_compare_shows_only_what_differs_and_warns_of_other_validation_sets(digits_run):
    same, other = (
        dl.fit(dl.Classify(data="digits", epochs=3, **options)) for options in ({"lr": 0.01}, {"split_seed": 1})
    )
    comparison = dl.compare(digits_run, same)
    assert comparison.options.to_numpy().tolist() == [[0.003, 0.01]] and not comparison.warnings and not comparison.code
    assert comparison.scores["val/accuracy"].tolist() == [
        run.history()["val/accuracy"].max() for run in (digits_run, same)
    ]
    assert "different sets" in dl.compare([digits_run, same], other.path).warnings[0]
    with pytest.raises(dl.InputError, match="not 1"):
        dl.compare(same, same)


def test_browsing_comparing_and_saving_open_no_pickle():
    inputs, labels = torch.randn(40, 4), torch.arange(40) % 2
    for name, model in [("a", lambda: nn.Linear(4, 2)), ("b", lambda: nn.Linear(4, 2, bias=False))]:
        dl.fit(dl.Classify(data=(inputs, labels), model=model, steps=2), out=f"runs/{name}")
        Path(f"runs/{name}/code/objects.pkl").write_bytes(b"cos\nmkdir\n(S'sprung'\ntR.")
    browser = dl.RunBrowser("runs")
    browser.select("runs/a")
    assert "Worst predictions" in open_tab(browser._inner, "Report").report.images.value
    assert "model" in dl.compare("runs/a", "runs/b").code and dl.save_html("runs/a").exists()
    assert dl.LaunchPanel("runs/a")._fields["model"].input.value == "@model" and not Path("sprung").exists()


def test_a_saved_page_needs_nothing_and_opening_the_browser_needs_no_torch(tmp_path):
    run = dl.fit(dl.Classify(data=make_images(tmp_path / "d", {"<b>x": 4, "y": 4}), steps=2), out="runs/a")
    page = dl.save_html(run, "page.html").read_text()
    assert not re.search(r"(src|href)=\"(?!data:)|<script|<b>x", page) and "&lt;b&gt;x" in page
    shutil.rmtree("d")
    assert "has gone" in dl.save_html(run).read_text()
    script = (
        "import sys, dltoolkit as dl; dl.RunBrowser().select('runs/a'); dl.LaunchPanel(); print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"


def plotted(panel):
    return {plot["title"]: plot for plot in json.loads(panel._tabs.curves.chart.plots.figure)["plots"]}


def test_the_curves_are_the_history_along_each_axis(digits_run):
    panel, history = RunPanel(digits_run), digits_run.history().dropna(subset="val/accuracy")
    curves = panel._tabs.curves
    assert list(plotted(panel)) == ["loss", "accuracy"]
    for x, places in [("step", history["step"]), ("time", history["time"] / 60), ("epoch", history["epoch"])]:
        curves.x.value = x
        line = next(each for each in plotted(panel)["accuracy"]["traces"] if each["meta"] == "validation")
        drawn = digits_run.plot(x=x).axes[1].lines[1]
        assert line["x"] == places.tolist() == drawn.get_xdata().tolist()
        assert line["y"] == history["val/accuracy"].tolist() == drawn.get_ydata().tolist()
    curves.switches["lr"].value = curves.switches["auroc"].value = curves.log_scale.value = True
    curves.switches["loss"].value = False
    curves.smoothing.value = 0.9
    assert list(plotted(panel)) == ["accuracy", "lr", "auroc"] and not panel._notice.value
    assert curves.chart.png() == to_png(digits_run.plot(["accuracy", "lr", "auroc"], smoothing=0.9, log_scale=True))
    raw, smooth = digits_run.plot(smoothing=1).axes[0].lines[:2]
    assert np.abs(np.diff(smooth.get_ydata())).sum() < np.abs(np.diff(raw.get_ydata())).sum()
    assert smoothed(np.array([1e20] + [1.0] * 999), 0.3)[500] == pytest.approx(1)
    for wrong, cure in [({"metric": "acuracy"}, "'accuracy'"), ({"x": "steps"}, "'step'")]:
        with pytest.raises(dl.InputError, match=f"Did you mean {cure}"):
            digits_run.plot(**wrong)


@pytest.mark.parametrize("multi_label", [False, True])
def test_a_confusion_cell_opens_the_images_that_it_counts(tmp_path, multi_label):
    data = make_images(tmp_path / "d", {"<b>x": 30, "y": 30, "z": 30})
    if multi_label:
        rows = [f"{file},{number % 2},{number % 3 // 2}" for number, file in enumerate(sorted(data.glob("*/*")))]
        (data := Path("labels.csv")).write_text("\n".join(["path,<b>x,y", *rows]))
    panel = RunPanel(run := dl.fit(dl.Classify(data=data, steps=1, lr=1e-6)))
    tab, report = open_tab(panel, "Report").report, dl.load(run).report()
    cells = re.findall(r'data-value="(\d+),(\d+)">(\d+)<', tab.grid.value)
    assert sum(int(count) for *_, count in cells) == report.scores["n"] * (2 if multi_label else 1)
    predictions = run.predictions()
    for down, across, count in cells:
        panel._chose(f"{down},{across}")
        row, column = tab._matrix.rows[int(down)], tab._matrix.columns[int(across)]
        assert tab.images.value.count("<img") == int(count) and "<b>x" not in tab.images.value + tab.grid.value
        assert sum(len(axes.images) for axes in report.plot_confusion_cell(row, column).axes) == int(count)
        if not multi_label:
            said = predictions.filter(like="score_").idxmax(axis=1).str.removeprefix("score_")
            members = predictions["id"][(predictions["target"] == row) & (said == column)]
            assert set(report.confusion_cell(row, column)["id"]) == set(members)
    with pytest.raises(dl.InputError, match="no row 'w'"):
        report.plot_confusion_cell("w", "y")


@pytest.mark.slow
def test_no_row_is_cut_from_a_report_or_a_comparison():
    run = dl.fit(dl.Classify(data=(torch.rand(700, 1, 8, 8), torch.arange(700) % 70), steps=1))
    page = dl.save_html(run).read_text()
    assert all(f"<th>{label}</th>" in page for label in range(70))
    config = run.config
    for name in "ab":
        options = config["options"] | {f"option{number}": name for number in range(80)}
        Path(shutil.copytree(run, "x" * 60 + name), "config.json").write_text(json.dumps(config | {"options": options}))
    comparison = dl.compare("x" * 60 + "a", "x" * 60 + "b")
    assert all(f"<th>option{number}</th>" in comparison._repr_html_() for number in range(80))
    assert len({text.get_text() for text in comparison.plot().legends[0].texts}) == 2


def test_a_panel_follows_a_rename_and_owns_up_to_a_deletion(digits_run):
    panel = RunPanel(dl.Run(shutil.copytree(digits_run, "runs/a")))
    Path("runs/a").rename("runs/b")
    panel.refresh()
    assert text_of(panel._heading.value).startswith("runs/bfinished")
    manage = open_tab(panel, "Manage").manage
    manage.note.value, manage.tags.value, manage.name.value = "<i>Mine</i>", "b, a", "c"
    panel.refresh()  # which must not undo the typing
    press(manage.save, manage.rename)
    assert (dl.Run("runs/c").note, dl.Run("runs/c").tags) == ("<i>Mine</i>", ["a", "b"])
    press(manage.prune, panel._question.yes)
    assert "Freed" in panel._notice.value and manage.prune.disabled
    shutil.copytree("runs/c", "runs/backup")  # it has the same id, and must not be taken for the run
    press(manage.delete)
    assert Path("runs/c").exists()
    press(panel._question.yes)
    assert not Path("runs/c").exists() and "deleted or moved" in panel._still()["text/html"]
    assert panel._body.layout.display == panel._save.layout.display == "none"


def test_a_question_is_not_answered_for_another_run(digits_run):
    panel = RunPanel(dl.Run(shutil.copytree(digits_run, "a")))
    press(open_tab(panel, "Manage").manage.delete)
    other = dl.fit(dl.Classify(data="digits", steps=1), out="a", if_exists="overwrite")
    press(panel._question.yes)
    assert other.status == "finished" and "another run" in panel._notice.value


def test_a_comparison_a_study_and_a_large_confusion_matrix_are_saved_as_pages():
    images, labels = torch.rand(240, 1, 8, 8), torch.arange(240) % 60
    recipe = dl.Classify(data=(images, labels), steps=1)
    study = fitted_folds(recipe, Path("study").resolve(), folds=2)
    page = dl.save_html(study).read_text()
    assert page.count('<th scope="row">59</th>') == page.count('<th scope="col"><span>59</span>') == 1
    assert all(part in text_of(page) for part in ("Balanced accuracy", "Methods", "Leaderboard", "Saved on"))
    assert (
        "cannot be compared" not in (page := dl.save_html(dl.compare(study), "both.html").read_text())
        and "<img" in page
    )
    with pytest.raises(dl.InputError, match="Name the file"):
        dl.save_html(dl.compare(study))
    with pytest.raises(dl.InputError, match="takes a run, a sweep"):
        dl.save_html(recipe)
