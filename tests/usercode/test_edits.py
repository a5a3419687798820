"""Telling that a run's code was edited since its launch."""

import linecache
import shutil
import sys
from pathlib import Path
from types import ModuleType

import pytest

import dltoolkit as dl
from dltoolkit.runs.status import read_status
from dltoolkit.runs.tracebacks import own_line
from dltoolkit.usercode.edits import edited_since

CELL = """import torch
WIDTH, unused = 8, 1
DEPTH = 2
class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(DEPTH, 2)
loss = lambda scores, targets: torch.nn.functional.cross_entropy(scores, targets, reduction="none")
"""


@pytest.fixture
def run_cell(monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", notebook := ModuleType("__main__"))

    def run(text):
        name = f"/tmp/ipykernel_1/{abs(hash(text))}.py"
        monkeypatch.setitem(linecache.cache, name, (len(text), None, text.splitlines(keepends=True), name))
        exec(compile(text, name, "exec"), vars(notebook))
        return notebook

    return run


def test_edits_to_classes_lambdas_and_their_constants_are_found_and_comments_are_not(run_cell):
    cell = run_cell(CELL)
    data = cell.torch.randn(40, 2), cell.torch.arange(40) % 2
    code = dl.fit(dl.Classify(data=data, model=cell.Net, loss=cell.loss, steps=1)).path / "code"
    for old, new, edited in [
        ("(DEPTH, 2)", "(DEPTH, 2, bias=False)", ["Net"]),
        ("DEPTH = 2", "DEPTH = 3", ["DEPTH"]),
        ("lambda scores, targets: ", "lambda scores, targets: 2 * ", ["loss"]),
        ("8, 1", "9, 2  # a comment", []),
    ]:
        run_cell(CELL.replace(old, new))
        assert edited_since(code) == edited


def test_a_module_s_failing_line_is_shown_as_it_was_and_its_edit_is_told(beside):
    beside("faulty.py", text := "def loss(scores, targets):\n    half = scores / 2\n    return half.nothing\n")
    import faulty

    with pytest.raises(AttributeError):
        dl.fit(dl.Classify(data="digits", loss=faulty.loss, steps=1), out="run")
    assert dl.Run("run")._edits() is None
    beside("faulty.py", text.replace("nothing", "sum(1)"))
    moved = Path(shutil.move("run", "moved")).resolve()
    shown = own_line(moved, read_status(moved).error)
    assert "line 3 of faulty.py" in shown and "half = scores / 2" in shown and "half.nothing" in shown
    with pytest.warns(UserWarning, match="'faulty.py' was edited"):
        dl.Run(moved).resume().stop(force=True)
