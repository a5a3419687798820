"""The run browser and the leaderboard, without a browser."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import FIXTURES
from pressing import open_tab, press

import dltoolkit as dl
from dltoolkit.panels import browser as browser_module
from dltoolkit.panels.leaderboard import SweepPanel
from dltoolkit.runs.leaderboard import leaderboard
from dltoolkit.runs.status import Status
from dltoolkit.runs.sweep_plot import option_axis
from dltoolkit.utils.lock import LOCK, Lock


def column(panel, key, part=1):
    return [row["cells"].get(key, [None, ""])[part] for row in json.loads(panel._table.view.data)["rows"]]


def test_the_browser_has_scores_and_options_and_passes_over_damage(digits_run):
    for number in range(4):
        shutil.copytree(digits_run, f"runs/{number}", ignore=shutil.ignore_patterns("*.pt"))
    other = dl.fit(dl.Classify(data="digits", steps=3, lr=0.02), out="runs/other")
    Path("runs/0/config.json").write_text("[")
    Path("runs/1/status.json").write_text('{"state": "finished", "best": 3}')
    Path("runs/2/run_notes.json").write_text('{"tags": 3}')
    with Lock.take(Path("runs/3", LOCK)):
        Status(state="running").save(Path("runs/3"))
        browser = dl.RunBrowser("runs")
        browser.refresh()
        assert column(browser, "name") == ["3", "other", "2"] and browser._damaged.value.count("damaged") == 2
        assert column(browser, "option/lr", 0) == [0.003, 0.02, 0.003]
        assert column(browser, "score/auroc", 0)[:2] == [None, other.history()["val/auroc"].iloc[-1]]
        assert column(browser, "size", 0)[1] == other.disk_usage() and "Cannot read" in column(browser, "note")[2]
        assert "option/optimizer" not in [each.key for each in browser._table.columns]
        browser.close()


def test_ticked_runs_are_managed_together_and_followed_when_they_move(digits_run):
    runs = [dl.fit(dl.Classify(data="digits", steps=1, seed=seed), out=f"runs/{seed}") for seed in range(3)]
    browser = dl.RunBrowser("runs")
    browser._table.view.selected = [str(run.path) for run in runs]
    Path("runs/old").mkdir()
    Path("runs/0").rename("runs/old/zero")
    browser.refresh()
    assert browser.selected == [dl.Run("runs/old/zero"), *runs[1:]] and "old/zero" in column(browser, "name")
    assert browser._table.view.selected == [str(run.path) for run in browser.selected]
    browser._inner._tabs.selected_index = 1
    browser._inner._manage.tags.value = "poor"
    press(browser._inner._manage.add)
    assert column(browser, "tags") == ["poor"] * 3
    with Lock.take(runs[2].path / LOCK):
        Status(state="running").save(runs[2].path)
        browser._inner.refresh()
        press(browser._inner._manage.delete, browser._inner._question.yes)
        assert browser.selected == [runs[2]] == dl.list_runs() and "Deleted 2 runs" in browser._notice.value
    browser.close()


def test_a_leaderboard_s_row_leads_to_its_runs_and_a_run_to_a_form():
    sweep = dl.Sweep(shutil.copytree(FIXTURES / "format-1-code/runs/sweep", "sweep"))
    panel, board = SweepPanel(sweep), sweep.leaderboard()
    option = board.columns[0]
    assert column(panel, "mean", 0) == board["mean"].tolist() and set(board.attrs) == {"monitor", "warnings"}
    points = json.loads(panel._chart.plots.figure)["plots"][0]
    labels = [points["layout"]["xaxis"]["ticktext"][place] for place in points["traces"][1]["x"]]
    assert labels == board[option].map(str).tolist() and points["traces"][1]["y"] == board["mean"].tolist()
    assert sweep.plot().axes[0].collections[0].get_offsets()[:, 1].tolist() == pytest.approx(board["mean"].tolist())

    panel._table.view.selected = [panel._table.rows[-1].id]
    shown = getattr(panel._inner, "_runs", None) or [panel._inner.run]
    assert set(shown) == {run for run in sweep.runs if run.config["options"][option] == board[option].iloc[-1]}
    browser = dl.RunBrowser("sweep")
    browser.select(shown[0])
    press(browser._inner._copy)
    assert float(browser._inner._inner._fields.typed()[option]) == board[option].iloc[-1]
    browser.close()
    shutil.rmtree("sweep")
    panel.refresh()
    assert "deleted or moved" in panel._heading.value and not panel._notice.value
    panel.close()


def test_a_grid_s_none_and_whole_numbers_show_as_they_were_given():
    entries = [{"name": str(size), "values": {"micro_batch_size": size}} for size in (None, 16)]
    board = leaderboard(Path(), entries, {entry["name"]: Status(state="stopped") for entry in entries})
    assert option_axis(board["micro_batch_size"]).labels == ["16", "None"]


def test_a_ticked_run_that_is_renamed_during_a_survey_stays_ticked(digits_run, monkeypatch):
    for name in ("a", "b"):
        shutil.copytree(digits_run.path, f"runs/{name}")
    panel = dl.RunBrowser()
    survey = browser_module.survey

    def overtaken(root, earlier):
        monkeypatch.setattr(browser_module, "survey", survey)
        listed, damaged = survey(root, earlier)
        (root / "a").rename(root / "renamed")
        return [each for each in listed if each.run.path.name != "a"], damaged

    panel.select("runs/a", "runs/b")
    monkeypatch.setattr(browser_module, "survey", overtaken)
    panel.refresh()
    panel.refresh()
    assert [run.path.name for run in panel.selected] == ["renamed", "b"]
    panel.close()


def test_saving_in_manage_keeps_what_was_changed_elsewhere(digits_run, monkeypatch):
    monkeypatch.setattr("dltoolkit.panels.presses._QUIET_SECONDS", 0)  # or two presses are a double click
    run = dl.Run(shutil.copytree(digits_run, "runs/a"))
    run.tags = ["old", "kept"]
    browser = dl.RunBrowser("runs")
    browser.select(run)
    panel = browser._inner
    manage = open_tab(panel, "Manage").manage
    manage.tags.value = "kept, typed"
    run.tags, run.note = [*run.tags, "elsewhere"], "from a cell"
    panel.refresh()
    press(manage.save)
    assert (run.tags, run.note) == (["elsewhere", "kept", "typed"], "from a cell")
    manage.note.value, run.note = "typed", "from a command"
    press(manage.save)
    assert run.note == "from a command" and "changed elsewhere" in panel._notice.value
    press(manage.save)
    assert run.note == "typed"
    browser.close()
