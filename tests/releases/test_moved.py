"""Dotted paths of the first release, as scripts import them and pickles name them."""

import importlib
import json
import pickle
import pkgutil
import subprocess
import sys

import pytest
from helpers import FIXTURES

import dltoolkit as dl
from dltoolkit.moved import MOVED

FIRST_HOMES = json.loads((FIXTURES / "format-1-paths.json").read_text())


def test_every_row_leads_to_something_that_has_not_moved_itself():
    for old, new in MOVED.items():
        module, _, name = old.partition(":")
        target = pkgutil.resolve_name(f"dltoolkit.{new}")
        assert new not in MOVED
        stand_in = importlib.import_module(f"dltoolkit.{module}")
        assert not name or getattr(stand_in, name) is target


def test_each_public_name_imports_and_unpickles_from_its_first_module():
    for public, module in FIRST_HOMES.items():
        name = public.partition(":")[2]
        assert getattr(importlib.import_module(module), name) is pkgutil.resolve_name(public)
        assert pickle.loads(f"c{module}\n{name}\n.".encode()) is pkgutil.resolve_name(public)


def test_what_never_existed_is_still_an_error():
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("dltoolkit.recipes.no_such_module")
    assert not hasattr(importlib.import_module("dltoolkit.recipes.classify"), "NoSuchName")
    assert not hasattr(dl, "NoSuchName")


def test_an_old_path_of_a_recipe_imports_no_torch():
    code = "import sys; from dltoolkit.recipes.diffusion import Diffusion; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
