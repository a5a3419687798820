"""What the reference pages, `help` and the Tab key tell a user."""

import pydoc
import re
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from helpers import PROJECT, code_on, make_images, run_cells
from IPython.core.completer import IPCompleter, provisionalcompleter
from IPython.core.interactiveshell import InteractiveShell
from nbclient import NotebookClient

import dltoolkit as dl


@pytest.mark.slow
def test_the_page_on_tasks_and_recipes_learns_its_wave():
    code = "\n".join(code_on("reference/tasks")).replace("nproc=2", "nproc=2, devices='cpu'")
    error, sine_of_1 = map(float, subprocess.check_output([sys.executable, "-c", code]).split())
    assert error < 0.1 and sine_of_1 == pytest.approx(0.84, abs=0.15)


def test_help_describes_the_main_options_first_and_not_pydantic():
    text = pydoc.render_doc(dl.Classify, renderer=pydoc.plaintext)
    main, others = (re.findall(r"- `(\w+)`: ", part) for part in text.split("Other options:"))
    assert len(main) == 10 and main[:2] == ["data", "model"]
    assert {*main, *others} == {name for name in dl.Classify.model_fields if not name.startswith("legacy_")}
    assert "image_size=None" in text and "replace(" in text
    assert "model_dump" not in text and "Validator" not in text
    assert all(pydoc.getdoc(getattr(dl, name)) for name in dl.__all__)


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("dl.lau", "launch"),
        ("dl.metrics.au", "auroc"),
        ("dl.Classify(image_s", "image_size="),
        ("dl.Diffusion(data='digits', sampling_st", "sampling_steps="),
        ("dl.launch(recipe, npr", "nproc="),
        ("recipe.mix", "mixup"),
    ],
)
def test_tab_completes(typed, offered):
    completer = IPCompleter(InteractiveShell(), {"dl": dl, "recipe": dl.Classify(data="digits")}, {})
    with provisionalcompleter():
        assert offered in [each.text.rpartition(".")[2] for each in completer.completions(typed, len(typed))]


def test_slow_work_shows_its_bar_in_a_notebook_without_a_red_stripe_and_stays_out_of_logs():
    code = (
        "import time\nfrom dltoolkit.utils.messages import transient_bar\n"
        "for _ in transient_bar('Waiting', range(3)): time.sleep(0.6)"
    )
    notebook = NotebookClient(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)])).execute()
    outputs = notebook.cells[0].outputs
    assert {output.name for output in outputs} == {"stdout"} and "Waiting" in "".join(each.text for each in outputs)
    assert subprocess.check_output([sys.executable, "-c", code], stderr=subprocess.STDOUT) == b""


def test_the_reference_s_own_target_trains():
    make_images(Path("dials"), {"all": 20})
    Path("dials.csv").write_text("path,degrees\n" + "".join(f"dials/all/{n}.png,{18 * n}\n" for n in range(20)))
    cells = run_cells(code_on("reference/targets")[0].replace("dl.launch", "dl.fit"))
    assert dl.load(cells["run"]).predict("dials")["degrees"].between(0, 360).all()


def test_the_version_is_the_changelog_s_newest():
    assert re.search(r"(?m)^## (.*)", (PROJECT / "CHANGELOG.md").read_text())[1] == dl.__version__
