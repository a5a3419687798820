"""What the guide's pages, `help` and the Tab key tell a user."""

import pydoc
import subprocess
import sys

import nbformat
import pytest
from helpers import PROJECT, code_on
from IPython.core.completer import IPCompleter, provisionalcompleter
from IPython.core.interactiveshell import InteractiveShell
from nbclient import NotebookClient

import dltoolkit as dl


@pytest.mark.slow
def test_the_page_on_tasks_and_recipes_learns_its_wave():
    code = "\n".join(code_on("tasks")).replace("nproc=2", "nproc=2, devices='cpu'")
    assert float(subprocess.check_output([sys.executable, "-c", code])) < 0.1


def test_help_describes_the_options_and_not_pydantic():
    text = pydoc.render_doc(dl.Classify, renderer=pydoc.plaintext)
    assert all(f"- `{name}`: " in text for name in dl.Classify.model_fields)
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


def test_the_site_check_finds_each_kind_of_fault(tmp_path):
    output = '<div class="cell-output"><pre>{}</pre></div>'
    (tmp_path / "good.html").write_text('<a id="here" href="good.html#here"></a><a href="https://example.org"></a>')
    (tmp_path / "bad.html").write_text(
        '<a href="good.html#gone"></a><img src="lost.png"><script type="application/vnd.jupyter.widget-view+json">'
        f"</script>{output.format('in /home/me')}{output.format(chr(10) * 99)}"
    )
    done = subprocess.run([sys.executable, PROJECT / "tools/check_site.py", tmp_path], capture_output=True, text=True)
    faults = ["broken link to good.html#gone", "broken link to lost.png", "widget", "local path", "wall of output"]
    assert done.returncode == 1 and done.stderr.splitlines() == [f"bad.html has a {fault}." for fault in faults]


def test_slow_work_shows_its_bar_in_a_notebook_without_a_red_stripe_and_stays_out_of_logs():
    code = (
        "import time\nfrom dltoolkit.runs.progress import passing_bar\n"
        "for _ in passing_bar('Waiting', range(3)): time.sleep(0.6)"
    )
    notebook = NotebookClient(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)])).execute()
    outputs = notebook.cells[0].outputs
    assert {output.name for output in outputs} == {"stdout"} and "Waiting" in "".join(each.text for each in outputs)
    assert subprocess.check_output([sys.executable, "-c", code], stderr=subprocess.STDOUT) == b""
