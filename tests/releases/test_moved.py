"""The dotted paths by which earlier releases' pickles name our classes and functions."""

import functools
import importlib
import json
import pkgutil

import pytest
from helpers import FIXTURES

from dltoolkit.migrations.names import MOVED, current_name, first_module

FIRST_HOMES = json.loads((FIXTURES / "format-1-paths.json").read_text())
IN_SUBCLASSES = json.loads((FIXTURES / "second-release-subclasses/pickled-names.json").read_text())


def found(module, name):
    module, name = current_name(module, name)
    return functools.reduce(getattr, name.split("."), importlib.import_module(module))


def test_every_row_leads_to_something():
    for old in (old for moves in MOVED for old in moves):
        module, _, name = old.partition(":")
        assert importlib.import_module(current_name(f"dltoolkit.{module}", "")[0])
        assert not name or found(f"dltoolkit.{module}", name)


def test_each_public_name_is_found_from_its_first_module_and_leads_back_to_it():
    for public, module in FIRST_HOMES.items():
        name = public.partition(":")[2]
        today = pkgutil.resolve_name(public)
        assert found(module, name) is today
        assert first_module(today.__module__, today.__name__) == module


@pytest.mark.parametrize("path", IN_SUBCLASSES)
def test_what_a_stored_subclass_of_a_recipe_names_is_found(path):
    assert found(*path.split(":"))


def test_old_paths_do_not_import():
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("dltoolkit.recipes.classify")
