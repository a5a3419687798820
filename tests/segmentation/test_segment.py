"""Training and using a segmenter."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import TINY_UNET, cli, everything, same_weights, stopped_at, unavailable, weights
from PIL import Image
from scenes import COLOURS, make_scenes, save, scene, tiny_segmenter
from sklearn.metrics import accuracy_score, f1_score, jaccard_score
from torch import nn

import dltoolkit as dl
from dltoolkit.api.preparing import first_batch
from dltoolkit.reports.data_report import batch_html
from dltoolkit.segmentation.task import image_losses, pixel_sums
from dltoolkit.segmentation.tiles import tile_spans


def with_unknown_rows(mask):
    mask[:2] = 255
    return mask


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenes")
    for split, numbers in [("train", range(16)), ("val", range(16, 23))]:
        make_scenes(
            folder / split, numbers, lambda number: (28 + 9 * (number % 3), 50 - number), coded=with_unknown_rows
        )
    return folder


def tiny(data, **options):
    return dl.Segment(**{"data": data, "model": tiny_segmenter, "image_size": 32, "steps": 40, "lr": 0.05} | options)


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    return dl.fit(
        tiny(data, classes=["soil", "<b>$disc$</b>", "=box"], eval_every=20), out=tmp_path_factory.mktemp("run") / "run"
    )


def assert_scores_are_scikit_learn_s(scores, trained, folder):
    predictions = trained.predict(folder / "images")
    truth = np.concatenate([np.ravel(Image.open(path.replace("images", "masks"))) for path in predictions["path"]])
    said = np.concatenate([mask.ravel() for mask in predictions["mask"]])
    truth, said = truth[truth != 255], said[truth != 255]
    assert scores["miou"] == pytest.approx(jaccard_score(truth, said, average="macro"), abs=1e-12)
    assert scores["dice_macro"] == pytest.approx(f1_score(truth, said, average="macro"), abs=1e-12)
    assert scores["accuracy"] == pytest.approx(accuracy_score(truth, said), abs=1e-12)
    by_class = [each["iou"] for each in scores["per_class"].values()]
    assert by_class == pytest.approx(jaccard_score(truth, said, average=None).tolist(), abs=1e-12)


def test_it_learns_and_its_scores_are_those_of_its_masks(run, data):
    trained = dl.load(run)
    scores = trained.evaluate()
    assert scores["n"] == 7 and 0.9 < scores["miou"] == run.history()["val/miou"].max()
    assert_scores_are_scikit_learn_s(scores, trained, data / "val")
    assert len(run.predictions("val")["miou"]) == 7


def test_squeezed_images_are_scored_at_their_own_size(data):
    trained = dl.load(dl.fit(tiny(data, resize="squeeze", image_size=(16, 24), eval_every=40)))
    scores = trained.evaluate()
    assert scores["miou"] > 0.7
    assert_scores_are_scikit_learn_s(scores, trained, data / "val")


@pytest.mark.slow
def test_the_default_u_net_learns_from_the_command_line_and_scores_alike_on_any_processes(data):
    done = cli(
        "train",
        "segment",
        "--data",
        data,
        "--steps",
        40,
        "--eval-every",
        40,
        "--batch-size",
        7,
        "--nproc",
        2,
        "--out",
        "run",
    )
    if "Cannot build a segmenter" in done.stderr:
        unavailable("needs timm/resnet18.a1_in1k from the model hub")
    alone, shared = (json.loads(cli("evaluate", "run", "--json", "--nproc", nproc).stdout) for nproc in (1, 3))
    assert_scores_are_scikit_learn_s(shared, dl.load("run"), data / "val")
    assert alone["miou"] == shared["miou"] == dl.Run("run").history()["val/miou"].iloc[-1] > 0.7


def test_losses_match_the_library_s():
    from segmentation_models_pytorch.losses import DiceLoss

    scores, masks = torch.randn(1, 3, 9, 9), torch.randint(3, (1, 9, 9))
    masks[0, :2] = 255
    dice = DiceLoss("multiclass", ignore_index=255)(scores, masks)
    entropy = nn.functional.cross_entropy(scores, masks, ignore_index=255)
    for kind, expected in {"dice": dice, "ce": entropy, "ce+dice": dice + entropy}.items():
        assert image_losses(kind, *pixel_sums(scores, masks)).item() == pytest.approx(expected.item(), rel=1e-5)


def test_micro_batches_a_loss_of_your_own_and_a_resume_change_nothing(data, monkeypatch):
    recipe = tiny(data, steps=6, eval_every=3, log_every=1, optimizer="sgd", augment="overhead", batch_size=5)
    whole = dl.fit(recipe)
    torch.testing.assert_close(weights(dl.fit(recipe.replace(micro_batch_size=2))), weights(whole))
    built_in, own = (dl.fit(recipe.replace(loss=loss)) for loss in ("ce", nn.CrossEntropyLoss))
    torch.testing.assert_close(weights(own), weights(built_in))
    assert own.history()["val/loss"].iloc[-1] == pytest.approx(built_in.history()["val/loss"].iloc[-1], rel=1e-5)
    stopped_at(1, recipe, "cut", monkeypatch)
    assert same_weights(everything(dl.fit(recipe, out="cut", if_exists="resume")), everything(whole))


def test_tiles_cover_a_side_once_and_keep_from_their_edges():
    for length, tile in [(5, 8), (8, 8), (9, 8), (150, 64), (1000, 33), (7, 1)]:
        spans = tile_spans(length, tile)
        assert [pixel for _, span in spans for pixel in range(length)[span]] == list(range(length))
        assert all(span.start - start >= tile // 8 for start, span in spans[1:])
        assert all(start + tile - span.stop >= tile // 8 for start, span in spans[:-1])


def test_a_large_scene_gets_the_mask_that_it_would_get_whole(run):
    trained, pixels = dl.load(run), scene(0, (301, 170))[0]
    inputs = trained.task.tiling.preprocessing.normalize(torch.from_numpy(pixels).permute(2, 0, 1)[None])
    assert np.array_equal(trained.predict(pixels)["mask"][0], trained.model(inputs)[0].argmax(0))


def test_masks_are_written_in_the_data_s_colours_and_over_no_other_file():
    make_scenes("d", coded=lambda mask: COLOURS[mask])
    run = dl.fit(tiny("d", eval_every=40))
    for _ in range(2):
        printed = cli("predict", run.path, "d/images", "--out", "made").stdout.splitlines()
    assert printed[0] == "path,mask,share_0,share_#0000ff,share_#ff0000" and len(printed) == 13
    assert (np.array(Image.open("made/3.png")) == COLOURS[scene(3)[1]]).all(2).mean() > 0.97
    assert "is not a prediction. Nothing was written" in cli("predict", run.path, "d/images", "--out", "d/masks").stderr
    assert "--out" in cli("predict", run.path, "d/images").stderr

    shutil.move("d", "moved")
    assert dl.load(run).evaluate(data_root="moved")["n"] == 1
    other = make_scenes("other", range(30, 33), coded=lambda mask: COLOURS[mask])
    assert dl.load(run).evaluate("test", data=other)["miou"] > 0.9
    shutil.move("moved", "d")
    for file in Path("d/masks").iterdir():
        save(COLOURS[scene(99)[1]], file)
    with pytest.raises(dl.InputError, match=r"masks/\d+\.png has changed"):
        dl.load(run).evaluate()
    with pytest.raises(dl.InputError, match="data"):
        dl.fit(tiny("d", eval_every=40), out=run.path)


def test_overlays_reports_and_the_form_s_batch(run, data):
    assert Image.open(run.path / "samples/overlays-00000040.png").size == (8 * 130 + 2, 3 * 130 + 2)
    report = dl.load(run).report()
    assert list(report.table.index)[-1] == "(mean)" and report.worst(3)["miou"].is_monotonic_increasing
    for page in (report._repr_html_(), dl.save_html(run, "page.html").read_text()):
        assert "Worst images" in page and "&lt;b&gt;" in page and "<b>$" not in page and "The worst images" in page
    assert cli("report", run.path, "--out", "report").returncode == 0 and Path("report/worst.png").exists()
    assert "'=box" in Path("report/report.csv").read_text()
    plan, batch = first_batch(tiny(data))
    assert "A training batch" in batch_html(batch, plan.facts, plan.manifest, dl.load(run).target)


def test_an_albumentations_pipeline_moves_both(data):
    import albumentations

    recipe = tiny(data, transform=albumentations.Compose([albumentations.Affine(rotate=(-90, 90), p=1)]), workers=0)
    assert dl.fit(recipe.replace(eval_every=40)).history()["val/miou"].iloc[-1] > 0.9


@pytest.mark.parametrize("stem_stride", [None, 2])
def test_a_diffusion_run_is_a_frozen_backbone_that_may_then_go(data, stem_stride):
    options = {"image_size": 16, "steps": 2, "ema": 0, "stem_stride": stem_stride}
    diffusion = dl.fit(dl.Diffusion(data=data / "train/images", **options, **TINY_UNET), out="diffusion")
    recipe = dl.Segment(data=data, backbone=diffusion, steps=2, batch_size=2, model_args={"width": 8})
    run, untrained = dl.fit(recipe), dl.fit(recipe.replace(pretrained=False))
    theirs = {f"denoiser.{key}": value for key, value in weights(diffusion).items()}
    assert same_weights(theirs, {key: weights(run)[key] for key in theirs})
    assert not torch.equal(weights(untrained)["denoiser.stem.weight"], theirs["denoiser.stem.weight"])
    assert run.config["options"]["noise_steps"] == [25, 75, 150]
    shutil.rmtree("diffusion")
    assert_scores_are_scikit_learn_s(dl.load(run).evaluate(), dl.load(run), data / "val")


def test_any_encoder_with_several_scales_will_do(data):
    options = {"data": data, "pretrained": False, "image_size": 32, "batch_size": 1}
    assert dl.check(dl.Segment(backbone="test_resnet", **options))["val/loss"] > 0
    with pytest.raises(dl.InputError, match="several scales"):
        dl.Segment(backbone="mixer_s32_224", **options).plan()
    with pytest.raises(dl.InputError, match="no option 'label_columns'"):
        dl.Segment(data=data, label_columns=["a"])
