"""Drawing from a trained diffusion run, in memory and as files."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import TINY_UNET, contents, make_images, wait_until
from PIL import Image

import dltoolkit as dl
from dltoolkit.cli.main import main
from dltoolkit.data import read_image
from dltoolkit.errors import InputError


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    recipe = dl.Diffusion(data="digits", conditional=True, steps=40, **TINY_UNET)
    return dl.fit(recipe, out=tmp_path_factory.mktemp("diffusion") / "run", devices="cpu")


@pytest.fixture(scope="module")
def trained(run):
    return dl.load(run)


def read(folder):
    return torch.stack([read_image(file)[:1] for file in sorted(Path(folder).iterdir())])


def alike(first, second):
    return first.shape == second.shape and (first.int() - second.int()).abs().max() <= 1


@pytest.mark.parametrize("sampler", ["ddpm", "ddim", "heun", "dpmpp-2m"])
def test_an_image_depends_on_its_seed_and_number_alone(trained, sampler):
    state = torch.get_rng_state()
    many = trained.sample(9, seed=3, sampler=sampler, guidance=2)
    assert alike(many[:5], trained.sample(5, seed=3, sampler=sampler, guidance=2, batch_size=2))
    assert not alike(many, trained.sample(9, seed=4, sampler=sampler, guidance=2))
    assert len(many.unique(dim=0)) == 9 and torch.equal(state, torch.get_rng_state())


def test_sampling_uses_the_moving_average(run, trained):
    average = torch.load(run.path / "checkpoints/best.pt", weights_only=True)["ema"]
    torch.testing.assert_close(trained.model.state_dict(), average)
    assert not torch.equal(trained.sample(8), dl.load(run, ema=False).sample(8))


@pytest.mark.slow
def test_two_processes_write_exactly_the_images_of_one(run, trained):
    flags = ["--n", "7", "--out", "out", "--seed", "5", "--label", "3", "--sampler", "ddpm", "--nproc", "2"]
    assert main(["sample", str(run.path), *flags, "--device", "cpu"]) == 0
    assert alike(read("out"), trained.sample(7, seed=5, label=3, sampler="ddpm"))


def test_sampling_goes_on_after_a_kill(run, trained, tmp_path):
    flags = ["sample", str(run.path), "--n", "600", "--out", "out", "--batch-size"]
    with subprocess.Popen([sys.executable, "-m", "dltoolkit", *flags, "1"]) as process:
        wait_until(lambda: len(list(tmp_path.glob("out/*.png"))) > 3)
        process.send_signal(signal.SIGKILL)
    before = {file: file.stat().st_mtime_ns for file in tmp_path.glob("out/*.png")}
    assert len(before) < 600 and main([*flags, "200"]) == 0
    assert alike(read("out"), trained.sample(600))
    assert all(file.stat().st_mtime_ns == written for file, written in before.items())


def test_a_folder_is_never_mixed_or_overwritten(trained, tmp_path):
    trained.save_samples(4, "out")
    make_images(tmp_path, {"photos": 1})
    before = contents(tmp_path)
    for count, folder, options, cause in [
        (4, "out", {"seed": 1}, "was drawn with seed 0, not 1"),
        (4, "out", {"sampling_steps": 9}, "was drawn with sampling_steps"),
        (4, "out", {"label": 7}, "was drawn with label"),
        (3, "out", {}, "is beyond the 3 images"),
        (4, "photos", {}, "is not one of these samples"),
        (4, "new", {"trajectories": "out"}, "not one of these trajectories"),
        (4, "photos/0.png", {}, "photos/0.png"),
    ]:
        with pytest.raises(InputError, match=cause):
            trained.save_samples(count, folder, **options)
    assert contents(tmp_path) == before
    assert len(trained.save_samples(6, "out")) == len(read("out")) == 6


def test_a_trajectory_goes_from_noise_to_the_image(trained, tmp_path):
    samples = trained.sample(3, sampling_steps=20, trajectory=True)
    assert samples.trajectory.shape == (3, 11, 1, 8, 8) and samples.grid().size == (11 * 9 - 1, 3 * 9 - 1)
    assert torch.equal(samples.trajectory[:, -1], trained.sample(3, sampling_steps=20))
    trained.save_samples(3, "out", sampling_steps=20, trajectories="strips")
    trained.save_samples(3, "out", sampling_steps=20, trajectories="frames", frames=True)
    assert [Image.open(file).size for file in tmp_path.glob("strips/*")] == [(98, 8)] * 3
    assert alike(read("frames/000002-2"), samples.trajectory[2])


def test_a_number_is_never_a_place_among_classes_that_are_numbers(tmp_path):
    make_images(tmp_path, {"grades/1": 10, "grades/2": 10})
    trained = dl.load(dl.fit(dl.Diffusion(data="grades", conditional=True, steps=1, **TINY_UNET)))
    assert trained.sample(2, label=torch.tensor([2, 1])).labels == ["2", "1"]
    with pytest.raises(InputError, match="no class '0'"):
        trained.sample(1, label=0)


def test_class_names_stay_inside_the_folder(tmp_path):
    import pandas as pd

    files = list(make_images(tmp_path, {"a": 12}).glob("a/*"))
    table = pd.DataFrame({"path": map(str, files), "class": ["../up", "<b>é"] * 6})
    trained = dl.load(dl.fit(dl.Diffusion(data=table, conditional=True, steps=1, **TINY_UNET)))
    assert sorted(trained.save_samples(2, "out")) == sorted(tmp_path.glob("out/*.png"))
    assert trained.sample(2, label="<b>é").labels == ["<b>é"] * 2


@pytest.mark.filterwarnings("ignore:.*images are few")
def test_a_run_scores_as_the_folder_of_its_samples_does(digits_run, tmp_path, capsys):
    dl.fit(dl.Diffusion(data="digits", steps=5, **TINY_UNET), out="run")
    assert main(["sample", "run", "--n", "30", "--out", "out", "--seed", "2"]) == 0

    def score(*words):
        capsys.readouterr()
        assert main(["fid", *words, "run/val", "--extractor", str(digits_run.path), "--json"]) == 0
        return json.loads(capsys.readouterr().out)["frechet_distance"]

    assert score("--n", "30", "--seed", "2", "run") == pytest.approx(score("out"), rel=1e-3)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"label": 10}, "no class '10'"),
        ({"label": [1, 2]}, "2 classes, for 16 images"),
        ({"steps": 5}, "sampling_steps"),
        ({"n": 0}, "n cannot be 0"),
        ({"n": 10**7, "trajectory": True}, "save_samples"),
        ({"sampler": lambda denoiser, x, levels: x[0]}, "shaped like its x"),
    ],
)
def test_a_mistake_in_sampling_is_named(trained, options, cause):
    with pytest.raises(InputError, match=cause):
        trained.sample(**options)
