import pytest

import dltoolkit as dl
from dltoolkit.cli.main import main

EXPECTED = dl.Classify(data="//share/café", steps=10_000, lr=0.001, flip=False, seed=10, optimizer_args={"eps": 1e-8})
YAML = "# a job\nrecipe: classify\ndata: //share/café\n"
YAML += "steps: 1e4\nlr: 1e-3\nflip: no\nseed: 010\noptimizer-args: {eps: 1e-8}\n"
JSON = """{"data": "//share/café", // on the share
  "steps": 1e4, "lr": 0.001, /* no flips */ "flip": false, "seed": 10, "optimizer_args": {"eps": 1e-8},
}"""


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
