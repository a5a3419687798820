"""The launch form, without a browser."""

import re
import shlex
import shutil
from pathlib import Path
from typing import Literal

import pytest
from helpers import make_images
from pressing import press, text_of
from pydantic import Field
from tasks import Plain, points

import dltoolkit as dl
from dltoolkit.cli.parser import make_parser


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
    command = text_of(form._code.value).partition("dltoolkit ")[2]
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
    assert sorted(complaints()) == ["loss", "lr", "mixup"] and any(fold.switch.value for fold in form._fields.folds)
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
        "height" in form._fields.sections[""]
        and (form.recipe.height, form.recipe.task) == (3, Plain)
        and form.recipe.data is data
    )
    assert form._python.startswith("recipe = Bumps(") and "dltoolkit train" not in form._code.value
    form.preview()
    assert "tensors of shape [9," in form._batch.value


def test_a_form_never_changes_the_recipe_that_it_starts_from():
    class Unnamed(dl.Classify):
        clip: float | None = 1.0
        mode: Literal["a", "b"] | None = "a"

    form = dl.LaunchPanel(recipe := Unnamed(data="digits", clip=None, mode=None, model=lambda: None))
    form._catch_up()
    assert type(form.recipe) is Unnamed and dict(form.recipe) == dict(recipe) and "model=your_model" in form._python
    Path("job.yaml").write_text("data: digits\nlearning_rate: 0.5\n")
    with pytest.raises(dl.InputError, match="Did you mean 'lr'"):
        dl.LaunchPanel("job.yaml")


def test_each_recipe_keeps_its_own_options_and_shares_the_data():
    form = dl.LaunchPanel()
    form.set(data="digits", epochs=7, model="resnet18", lr=0.5, mixup=0.2)
    form._chooser.value = "diffusion"
    assert form.recipe.model_fields_set == {"data", "epochs"} and "model, lr, mixup" in form._about.value
    form.set(epochs=9, width=16)
    form._chooser.value = "custom"
    assert form._fields.typed() == {"epochs": "9"}
    form._chooser.value = "autoencoder"
    form._chooser.value = "classify"
    assert dict(form.recipe) == dict(dl.Classify(data="digits", epochs=9, model="resnet18", lr=0.5, mixup=0.2))
    form._chooser.value = "diffusion"
    assert form.recipe.width == 16


def test_errors_and_previews_go_with_their_causes(tmp_path):
    form = dl.LaunchPanel(dl.Classify(data="photos"))
    press(form._buttons[1])
    assert "photos" in form._fields["data"]._error.value and form._notice.value
    make_images(tmp_path / "photos", {"a": 9, "b": 9})
    form._catch_up()  # as after the cell that made them
    assert not form._fields["data"]._error.value and not form._notice.value
    press(form._buttons[1])
    assert "A training batch" in form._batch.value
    form.set(data="digits")
    assert not form._batch.value


def test_the_picker_walks_odd_names_and_reports_on_what_is_chosen(tmp_path):
    make_images(tmp_path / '@my "set" $1$', {"<b>a": 9, "b": 9})
    Path("empty").mkdir()
    form = dl.LaunchPanel()
    press(form._browse)

    def enter(label):
        entries = re.findall(r'data-value="(.*?)">(.*?)</button>', form._picker.entries.value)
        form._chose(next(value for value, text in entries if text_of(text) == label))

    enter("empty/")
    form._picker._choose(form._picker.folder)
    assert "dlt-error" in form._data_report.value
    enter("↑ ..")
    enter('@my "set" $1$/')
    press(form._picker.use)
    assert Path(form.recipe.data).resolve() == tmp_path / '@my "set" $1$'
    assert "&lt;b&gt;a" in form._data_report.value and "<b>a" not in form._picker.entries.value
    form.set(lr=0.1)
    assert form._data_report.value
    form.set(data="digits")
    assert not form._data_report.value


def test_overwriting_from_the_form_is_asked_first(digits_run):
    before = dl.Run(shutil.copytree(digits_run, "a")).config["id"]
    form = dl.LaunchPanel(dl.Classify(data="digits", steps=9999))
    form.set(out="a", if_exists="overwrite")
    assert "if_exists='overwrite'" in form._python and "--if-exists overwrite" in form._code.value
    press(form._buttons[0])
    assert dl.Run("a").config["id"] == before and form.run is None
    press(form._question.yes)
    launched = dl.Run("a").config["id"]
    form._ask_to_launch()
    assert before != launched == dl.Run("a").config["id"] and "already" in form._notice.value
    form.close()
