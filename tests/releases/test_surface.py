"""A program written for one release works in every later one. Never delete from either record."""

import json
import os

import pytest
from helpers import PROJECT
from surface import arguments, surface

FIRST_RELEASE = PROJECT / "tests/public_surface.json"
ADDED = PROJECT / "tests/public_surface_added.json"


def lacking(wanted, held):
    def known(facts):  # an option that was required may gain a default
        return {*facts, *(fact.partition("=")[0] for fact in facts)}

    return {name: sorted(gone) for name, facts in wanted.items() if (gone := set(facts) - known(held.get(name, ())))}


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_public_surface_is_as_recorded(tmp_path):
    first, added = json.loads(FIRST_RELEASE.read_text()), json.loads(ADDED.read_text())
    current = surface(tmp_path)
    assert lacking(first, current) == lacking(added, current) == {}, "These were public, and have gone or changed."
    new = lacking(current, first)
    if os.environ.get("RECORD_SURFACE"):
        lines = [f"{json.dumps(name)}: {json.dumps(facts)}" for name, facts in sorted(new.items())]
        ADDED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    else:
        assert lacking(new, added) == {}, "Make these private, or record them with RECORD_SURFACE=1."


@pytest.mark.parametrize(
    ("later", "breaks"),
    [
        (lambda a, b=1, d=0, *, c=2, e=3: None, False),
        (lambda b=1, a=0, *, c=2: None, True),
        (lambda a, b=5, *, c=2: None, True),
        (lambda a, b=1, *, renamed=2: None, True),
        (lambda a, b=1, *, c=2, needed: None, True),
    ],
)
def test_only_a_change_that_breaks_a_caller_loses_a_fact(later, breaks):
    assert bool(set(arguments(lambda a, b=1, *, c=2: None)) - set(arguments(later))) == breaks
