"""The panels' widgets and their Python twins, without a browser."""

import html
import json
import re
import shlex
import shutil
import subprocess
import sys
import threading
from pathlib import Path
from typing import Literal

import numpy as np
import pytest
import torch
from helpers import make_images, wait_until
from hypothesis import given
from hypothesis import strategies as st
from pydantic import Field
from tasks import Plain, points
from torch import nn

import dltoolkit as dl
from dltoolkit.cli.parser import make_parser
from dltoolkit.panels.live import RunPanel
from dltoolkit.runs.curves import smoothed, to_png
from dltoolkit.runs.events import append_event
from dltoolkit.runs.history import History
from dltoolkit.runs.status import Status
from dltoolkit.utils.lock import LOCK, Lock


def panel_threads():
    return [thread for thread in threading.enumerate() if thread.name == "dltoolkit-panel"]


def text_of(html):
    return re.sub(r"<[^>]+>", "", html)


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
    assert re.search(r"Memory ran out.*<details>.*&lt;oops&gt;", panel._trouble.value, re.DOTALL)
    assert panel._titles == ("Curves", "Previews", "Log", "Options") and panel._resume.layout.display is None
    newest = panel._previews._images.value
    panel._previews.slider.value = 0
    assert panel._previews._label.value == "step 1" and panel._previews._images.value != newest
    assert "&lt;i&gt;dots" in newest and "&lt;i&gt;dots" in dl.save_html("run").read_text()


def test_the_curves_follow_their_controls(digits_run):
    panel, pictures = RunPanel(digits_run), set()
    controls = panel._curves
    for control, value in [
        (controls.metric, "accuracy"),
        (controls.metric, "lr"),
        (controls.log_scale, True),
        (controls.smoothing, 0.9),
    ]:
        control.value = value
        pictures.add(bytes(controls.picture.value))
    assert len(pictures) == 4 and not panel._notice.value
    raw, smooth = digits_run.plot(smoothing=1).axes[0].lines[:2]
    assert np.abs(np.diff(smooth.get_ydata())).sum() < np.abs(np.diff(raw.get_ydata())).sum()
    assert smoothed(np.array([1e20] + [1.0] * 999), 0.3)[500] == pytest.approx(1)
    with pytest.raises(dl.InputError, match="Did you mean 'accuracy'"):
        digits_run.plot("acuracy")


def test_the_browser_pages_filters_and_passes_over_damage(digits_run):
    for number in range(14):
        shutil.copytree(digits_run, f"runs/{number:02d}", ignore=shutil.ignore_patterns("*.pt"))
    Path("runs/00/config.json").write_text("[")
    Path("runs/01/status.json").write_text('{"state": "finished", "best": 3}')
    with Lock.take(Path("runs/07", LOCK)):
        Status(state="running").save(Path("runs/07"))
        browser = dl.RunBrowser("runs")
        assert text_of(browser._texts[0].value).startswith("07") and "1–10 of 12 runs" in browser._count.value
    assert browser._damaged.value.count("damaged") == 2
    browser._ticks[1].value = True
    browser._forth.click()
    assert [line.layout.display for line in browser._lines[:3]] == [None, None, "none"] and not browser._ticks[1].value
    browser._ticks[1].value = True
    assert len(browser.selected) == 2 and "The options are the same" in browser._view._details.value
    browser._filter.value = "13 finished"
    assert "1 run." in browser._count.value
    browser.close()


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
    browser._view._tabs.selected_index = browser._view._titles.index("Report")
    assert "Worst predictions" in browser._view._pages["Report"].value
    assert "model" in dl.compare("runs/a", "runs/b").code and dl.save_html("runs/a").exists()
    assert dl.LaunchPanel("runs/a")._fields["model"].input.value == "@model" and not Path("sprung").exists()


def test_the_form_s_python_and_command_line_give_its_recipe():
    options = {"data": "-my 'photos'", "flip": False, "balance": 0.5, "lr_rules": {"^a{1,2}": 0.1}, "precision": "bf16"}
    options |= {"label_columns": ["a, b", "c"], "model_args": {"act": "gelu", "n": [1]}, "uncertain": {"c": "ones"}}
    form = dl.LaunchPanel(recipe := dl.Classify(**options))
    form.set(nproc=2, out="runs/$a b")
    assert dict(form.recipe) == dict(recipe)
    launches = []
    exec(
        form._python,
        {
            "dl": type(
                "Recorder",
                (),
                {"Classify": dl.Classify, "launch": lambda *given, **named: launches.append((given, named))},
            )
        },
    )
    assert dict(launches[0][0][0]) == dict(recipe) and launches[0][1] == {"nproc": 2, "out": "runs/$a b"}
    command = html.unescape(text_of(form._code.value)).partition("dltoolkit ")[2]
    flags = vars(make_parser().parse_args(shlex.split(command)))
    assert dict(dl.Classify(**{name: flags[name] for name in options})) == dict(recipe) and flags["out"] == "runs/$a b"


def test_the_form_puts_each_error_beside_its_field(tmp_path):
    form = dl.LaunchPanel()

    def complaints():
        return {name: text_of(field._error.value) for name, field in form._fields.items() if field._error.value}

    assert not complaints()
    form._buttons[0].click()
    assert list(complaints()) == ["data"]
    form.set(data="digits", lr="fast", mixup="-1", loss="@nothing")
    assert sorted(complaints()) == ["loss", "lr", "mixup"] and form._folds.selected_index is not None
    form.set(lr="", mixup="", loss="", model="resnet81")
    form._buttons[0].click()
    assert "resnet18" in complaints()["model"] and form.run is None and not list(tmp_path.iterdir())
    form._fields["model"].input.value = "resn"
    assert "resnet50" in form._fields["model"].input.options


def test_a_form_starts_from_a_run_or_a_recipe_of_one_s_own(digits_run):
    assert dict(dl.LaunchPanel(digits_run).recipe) == dict(dl.Recipe.from_file(digits_run))

    class Bumps(dl.Custom):
        """Bumps of a given height."""

        name = "bumps"
        height: float = Field(2.0, gt=0, description="How high.")

    form = dl.LaunchPanel()
    form._chooser.value = "bumps"
    form.set(task=Plain, data=(data := points(9)), height=3)
    assert (
        "height" in form._sections[""]
        and (form.recipe.height, form.recipe.task) == (3, Plain)
        and form.recipe.data is data
    )
    assert form._python.startswith("recipe = Bumps(") and "dltoolkit train" not in form._code.value
    form.preview()
    assert "tensors of shape [9," in form._said.value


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


def test_a_form_never_changes_the_recipe_that_it_starts_from():
    class Unnamed(dl.Classify):
        clip: float | None = 1.0
        mode: Literal["a", "b"] | None = "a"

    form = dl.LaunchPanel(recipe := Unnamed(data="digits", clip=None, mode=None, model=lambda: None))
    form._catch_up()
    assert type(form.recipe) is Unnamed and dict(form.recipe) == dict(recipe) and "model=..." in form._python
    Path("job.yaml").write_text("data: digits\nlearning_rate: 0.5\n")
    with pytest.raises(dl.InputError, match="Did you mean 'lr'"):
        dl.LaunchPanel("job.yaml")
