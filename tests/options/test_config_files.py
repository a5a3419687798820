import json

import json5
import pytest

import dltoolkit as dl
from dltoolkit.cli.main import main

EXPECTED = dl.Classify(data="//share/café", steps=10_000, lr=0.001, flip=False, seed=10, optimizer_args={"eps": 1e-8})
YAML = "# a job\nrecipe: classify\ndata: //share/café\n"
YAML += "steps: 1e4\nlr: 1e-3\nflip: no\nseed: 010\noptimizer-args: {eps: 1e-8}\n"
JSON = """{"data": "//share/café", // on the share
  "steps": 1e4, "lr": 0.001, /* no flips */ "flip": false, "seed": 10, "optimizer_args": {"eps": 1e-8},
}"""
ALIASES = "".join(f"  a{level + 1}: &a{level + 1} [*a{level}, *a{level}, *a{level}]\n" for level in range(13))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(("name", "text"), [("job.yaml", YAML), ("job.JSON", JSON)])
def test_a_file_as_people_save_it_gives_the_same_recipe(tmp_path, name, text, encoding):
    (tmp_path / name).write_text(text, encoding=encoding, newline="\r\n")
    assert dl.Classify.from_file(name) == EXPECTED


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.yaml", "data: x\nlr: 1\nlr: 2", "'lr' is given twice"),
        ("a.json", '{"lr": 1, "lr": 2}', "'lr' is given twice"),
        ("a.json", '{"data": "x"\n"lr": 1}', "line 2"),
        ("a.yaml", "data: x\n\tlr: 1", "line 2"),
        ("a.yaml", "", "should map option names"),
        ("a.yaml", "data: !!python/name:os.getcwd", "constructor"),
        ("a.yaml", "data: x\nepoch: 3", "Did you mean 'epochs'"),
        ("a.yaml", "recipe: custom", "for the recipe 'custom'"),
        ("a.yaml", "#" * 2**22, "larger than"),
        ("a.yaml", "data: x\nmodel_args:\n  a0: &a0 [0]\n" + ALIASES, "with its aliases written out"),
        ("a.yaml", "data: x\nmodel_args: &own {again: *own}", "with its aliases written out"),
        ("a.yaml", "data: " + "[" * 100_000, "nest"),
        ("a.json", '{"data": ' + "[" * 100_000, "nested"),
        ("a.json", '{"class_weights": [' + "1, " * 20_000 + "]}", "above 32 KiB, JSON may have no comments"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_names_its_fault(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(dl.InputError, match=message):
        dl.Classify.from_file(name)


def test_a_run_s_config_describes_that_run_and_flags_override_it(digits_run, capsys):
    assert (
        dl.Recipe.from_file(digits_run.path / "config.json").plan()._config()["options"] == digits_run.config["options"]
    )
    arguments = ["train", "classify", "--config", str(digits_run.path / "config.json"), "--out", str(digits_run.path)]
    assert main([*arguments, "--steps", "5"]) == 2
    assert "its epochs is 3, not None; its steps is None, not 5" in capsys.readouterr().err


def test_an_escaped_emoji_is_one_character(tmp_path):
    (tmp_path / "job.json").write_text(r'{"data": "\ud83d\udc1d\ud83d\udc1c"} // as json.dumps writes it')
    assert dl.Classify.from_file("job.json").data == "🐝🐜"


def test_plain_json_does_not_go_through_the_slow_parser(tmp_path, monkeypatch):
    monkeypatch.delattr(json5, "loads")
    weights = [1 + number / 7 for number in range(80_000)]
    (tmp_path / "job.json").write_text(json.dumps({"data": "x", "class_weights": weights}))
    assert dl.Classify.from_file("job.json").class_weights == weights


def test_a_modest_alias_is_written_out(tmp_path):
    (tmp_path / "job.yaml").write_text("data: x\nlr: &rate 0.5\nweight_decay: *rate")
    assert dl.Classify.from_file("job.yaml").weight_decay == 0.5
