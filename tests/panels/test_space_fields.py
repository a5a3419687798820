"""Grids and spaces as text, and the form's part that takes them."""

import shlex

import pytest
from bs4 import BeautifulSoup
from helpers import cli
from hypothesis import given
from hypothesis import strategies as st

import dltoolkit as dl
from dltoolkit.options.space_text import as_space_text, read_space_text

VALUES = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False)
WORDS = st.text('ab1.:, e_-["é', max_size=6)


@given(st.lists(VALUES | WORDS | st.lists(VALUES | WORDS, max_size=2), min_size=1, max_size=4))
def test_choices_come_back_from_their_text(choices):
    assert repr(read_space_text(as_space_text("x", choices))) == repr({"x": choices})


@pytest.mark.parametrize("text", ["lr", "lr=", "=1", "lr=1,,2", "lr=1;lr=2", "size=[1,2],a", "model='a','b'"])
def test_text_that_is_not_clear_is_refused(text):
    with pytest.raises(dl.InputError):
        read_space_text(text)


def form_for(mode, values="", **numbers):
    form = dl.LaunchPanel(dl.Classify(data="digits", steps=1))
    form.set(out="made")
    form._mode.mode.value, form._mode.values.value = mode, values
    for name, text in numbers.items():
        form._mode.numbers[name].value = text
    return form


@pytest.mark.parametrize(
    ("mode", "values", "numbers"),
    [
        ("sweep", "lr=0.1,0.01", {}),
        ("cross_validate", "", {"folds": "2"}),
        pytest.param("tune", "lr=1e-3:0.1:log\naugment=none,shift", {"trials": "2"}, marks=pytest.mark.slow),
    ],
)
def test_a_form_starts_what_its_code_would(mode, values, numbers):
    form = form_for(mode, values, **numbers)
    started = form.launch().wait(timeout=120)
    assert len(started.runs) == 2 and form._inner.sweep is started
    names = {"dl": dl}
    exec(form._python, names)
    assert list(names.values())[-1].runs == started.runs
    if mode == "tune":
        done = cli(*shlex.split(BeautifulSoup(form._code.value, "html.parser").find_all("pre")[1].text)[1:])
        assert done.returncode == 0 and "already holds this search" in done.stderr


def test_a_slip_is_shown_beside_the_values_and_no_code_is_offered():
    cases = [("sweep", "lr=0.1:1", {}), ("tune", "lr=1:0.1", {}), ("tune", "", {"trials": "<b>"})]
    for (mode, values, numbers), message in zip(cases, ["list of values", "lower number", "&lt;b&gt;"], strict=True):
        form = form_for(mode, values, **numbers)
        assert message in form._mode._error.value and not form._python
