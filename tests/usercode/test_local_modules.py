"""A job trains what the notebook has, and its `code/` shows that."""

import importlib
import importlib.machinery
import os
import sys
from pathlib import Path

import pytest
from helpers import run_cells

import dltoolkit as dl

SHOP = """
from torch import nn

SCALE = 1

class CFG:
    shift = 0

def value(scores, targets):
    return SCALE * 10 + CFG.shift

class Net(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)

    def forward(self, x):
        return super().forward(x) * 1
"""
START = """
import dltoolkit as dl
from tasks import points
from torch import nn

def recipe(value, model=nn.Linear(4, 3)):
    return dl.Classify(data=points(30), model=model, metrics={"value": value}, steps=1)
"""


def logged(run):
    return run.wait().history()["val/value"].iloc[-1]


@pytest.mark.parametrize("start", [dl.launch, dl.fit, dl.check])
@pytest.mark.parametrize("edit", [("* 10", "* 20"), ("(x) * 1", "(x) * 2"), ("def value", "def worth"), ("def", "dfe")])
def test_a_module_that_was_edited_after_its_import_is_refused(beside, tmp_path, start, edit):
    beside("shop.py", SHOP)
    recipe = run_cells(START + "import shop\nmade = recipe(shop.value, shop.Net)")["made"]
    beside("shop.py", SHOP.replace(*edit))
    with pytest.raises(dl.InputError, match=r"shop\.py was edited.*importlib\.reload\(shop\)"):
        start(recipe)
    assert not (tmp_path / "runs").exists()


def test_a_reload_cures_it_once_the_cell_has_run_again_and_comments_do_not_count(beside):
    beside("shop.py", SHOP)
    cell = START + "from shop import value\nmade = recipe(value)"
    old = run_cells(cell)["made"]
    beside("shop.py", f"# A new comment.\n{SHOP}")
    assert logged(dl.fit(old)) == 10
    beside("shop.py", SHOP.replace("* 10", "* 20"))
    importlib.reload(sys.modules["shop"])
    with pytest.raises(dl.InputError, match="run the cells that use it again"):
        dl.fit(old)
    assert logged(dl.fit(run_cells(cell)["made"])) == 20


@pytest.mark.filterwarnings("ignore:shop.CFG.shift is not what")
def test_settings_from_a_cell_are_trained_shown_compared_and_loaded(beside):
    beside("shop.py", SHOP)
    recipe = run_cells(START + "import shop\nshop.SCALE, shop.CFG.shift = 2, 3\nmade = recipe(shop.value)")["made"]
    with pytest.warns(UserWarning, match="shop.SCALE is not what shop.py gives"):
        run = dl.launch(recipe, out="run", devices="cpu")
        assert dl.launch(recipe, out="run") == run
    assert logged(run) == 23 and "SCALE = 2" in (run.path / "code/modules/shop.py").read_text()
    sys.modules["shop"].SCALE = 1
    with pytest.raises(dl.InputError, match=r"its shop\.py has changed"):
        dl.launch(recipe, out="run")
    assert dl.load(run).evaluate()["value"] == 23 and sys.modules["shop"].SCALE == 1


@pytest.mark.filterwarnings("ignore:shop.* is not what")
@pytest.mark.parametrize(
    ("setting", "expected"),
    [("shop.SCALE = torch.tensor(4.0)", 40), ("shop.value = lambda scores, targets: 7", 7), ("shop.SCALE = 1.5", 15)],
)
def test_a_setting_may_be_any_object(beside, setting, expected):
    beside("shop.py", SHOP)
    cell = f"import shop, torch\n{setting}\nmade = recipe(lambda scores, targets: shop.value(scores, targets))"
    run = dl.fit(run_cells(START + cell)["made"])
    del sys.modules["shop"]
    assert dl.load(run).evaluate()["value"] == expected


def test_what_a_module_fills_or_draws_by_itself_is_no_setting(beside, recwarn):
    text = "import logging, random, threading, time\nSTARTED, LOCK = time.time(), threading.Lock()\n"
    beside("shop.py", SHOP + text + "rng, log = random.Random(0), logging.getLogger(__name__)\nprint('imported')")
    recipe = run_cells(START + "import shop\nmade = recipe(shop.value)")["made"]
    run = dl.fit(recipe, out="run")
    sys.modules["shop"].rng.random()
    assert dl.fit(recipe, out="run") == run and not [each for each in recwarn if "shop" in str(each.message)]


@pytest.mark.parametrize(
    "statement", ["import shop", "from shop import CFG; import shop", "shop = importlib.import_module('shop')"]
)
def test_a_module_imported_inside_a_function_is_kept_and_checked(beside, statement):
    beside("shop.py", SHOP)
    cell = f"import importlib\ndef value(s, t):\n    {statement}\n    return shop.value(s, t)\nmade = recipe(value)"
    recipe = run_cells(START + cell)["made"]
    run = dl.fit(recipe, out="run")
    assert (run.path / "code/modules/shop.py").read_text() == SHOP
    beside("shop.py", SHOP.replace("* 10", "* 20"))
    with pytest.raises(dl.InputError, match="was edited"):
        dl.launch(recipe)
    importlib.reload(sys.modules["shop"])
    with pytest.raises(dl.InputError, match=r"its shop\.py has changed"):
        dl.launch(recipe, out="run")
    if "import_module" not in statement:  # which is known to find the kernel's
        assert dl.load(run).evaluate()["value"] == 10


@pytest.mark.parametrize("mark", ["records", "compiled"])
def test_a_library_on_pythonpath_is_not_copied_but_a_project_there_is(beside, tmp_path, monkeypatch, mark):
    beside("site/vision/__init__.py", "def ten(): return 10")
    beside("site/project/__init__.py", "import vision\ndef value(scores, targets): return vision.ten()")
    if mark == "records":
        beside("site/vision_python-1.0.dist-info/RECORD", "vision/__init__.py,,\n")
    else:
        beside(f"site/vision/native/core{importlib.machinery.EXTENSION_SUFFIXES[0]}", "")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)
    monkeypatch.syspath_prepend(tmp_path / "site")
    run = dl.fit(run_cells(START + "import project\nmade = recipe(project.value)")["made"])
    kept = {path.parent.name for path in Path(run.path, "code/modules").rglob("*.py")}
    assert kept == {"project"} and dl.load(run).evaluate()["value"] == 10
