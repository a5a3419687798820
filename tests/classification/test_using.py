"""A trained model in use: TTA, ensembles, files in bulk, Grad-CAM and ONNX."""

import json
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import timm
import torch
from clinic import CLASSES, clinic_recipe, make_clinic
from helpers import cli, code_on, make_images, run_cells
from PIL import Image
from sklearn import metrics
from torch.nn import functional

import dltoolkit as dl
from dltoolkit.inference.explain import grad_cam
from dltoolkit.inference.scoring import Scorer

VIT = {"model": "vit_tiny_patch16_224", "model_args": {"depth": 2, "patch_size": 4, "embed_dim": 24}}


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return make_clinic(tmp_path_factory.mktemp("clinic") / "images")


@pytest.fixture(scope="module")
def files(table):
    return [str(table.parent / f"{patient}-0.png") for patient in range(5)]


@pytest.fixture(scope="module")
def runs(table):
    options = [{"flip": True}, {"flip": False, "seed": 1, "mean": 0.3}, {"image_size": 16, "pretrained": False, **VIT}]
    return [
        dl.fit(clinic_recipe(table, "class", **each), out=table.parents[1] / str(n)) for n, each in enumerate(options)
    ]


def chances(table):
    return table.filter(like="prob_").to_numpy()


def test_preprocess_is_what_the_model_gets(runs, files):
    trained, seen = dl.load(runs[2], device="cpu"), []
    with trained.model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
        trained.predict(files[0])
    assert torch.equal(trained.preprocess(Image.open(files[0])), seen[0][0]) and seen[0].shape == (1, 3, 16, 16)
    with pytest.raises(dl.InputError, match="one image"):
        trained.preprocess(files)


def test_tta_mirrors_only_if_training_did_and_otherwise_shifts(runs, files):
    pixels = np.stack([np.array(Image.open(file)) for file in files])
    padded = np.pad(pixels, [(0, 0), (1, 1), (1, 1), (0, 0)], "edge")
    shifted = [padded[:, top : top + 8, left : left + 8] for top, left in [(1, 1), (0, 1), (2, 1), (1, 0), (1, 2)]]
    for run, views in [(runs[0], [pixels, pixels[:, :, ::-1]]), (runs[1], shifted)]:
        trained = dl.load(run)
        expected = np.mean([chances(trained.predict(view)) for view in views], 0)
        assert np.allclose(chances(trained.predict(files, tta=True)), expected, atol=1e-6)


def test_an_ensemble_averages_its_members_and_has_their_methods(runs, files, table):
    members = [dl.load(run) for run in runs]
    members[0]._facts["temperature"] = 2.0
    ensemble = dl.load([members[0], runs[1], runs[2].path])
    for tta in (False, True):
        expected = np.mean([chances(member.predict(files, tta=tta)) for member in members], 0)
        assert np.allclose(chances(ensemble.predict(files, tta=tta)), expected, atol=1e-6)
    test = pd.read_csv(table).query("split == 'test'")
    found = chances(ensemble.predict([table.parent / name for name in test["path"]]))
    scores = ensemble.evaluate("test")
    assert scores["loss"] == pytest.approx(metrics.log_loss(test["class"], found), abs=1e-5)
    assert scores["auroc"] == pytest.approx(metrics.roc_auc_score(test["class"], found, multi_class="ovr"))
    assert "ensemble of 3" in repr(ensemble.report("test")) and ensemble.methods().count("We trained") == 3
    assert ensemble.features(files).shape == (5, sum(member.features(files).shape[1] for member in members))
    assert np.allclose(chances(pd.read_csv(ensemble.predict(files, tta=True, out="all.csv"))), expected, atol=1e-6)
    assert dl.load(runs[:2]).explain(files).maps.shape == (5, 8, 8) and type(dl.load(runs[:1])) is type(members[0])
    for using in (ensemble.preprocess, ensemble.explain):
        with pytest.raises(dl.InputError, match="different ways"):
            using(files[0])


def test_runs_that_answer_different_questions_make_no_ensemble(runs, table, digits_run, files):
    ages = [dl.fit(clinic_recipe(table, "age", kind=dl.Regress, steps=2, split_seed=seed)) for seed in (0, 1)]
    expected = np.mean([dl.load(run).predict(files)["age"] for run in ages], 0)
    assert np.allclose(dl.load(ages).predict(files)["age"], expected)
    rows = pd.read_csv(table).query("split == 'test'")
    found = dl.load(ages).predict([table.parent / name for name in rows["path"]])["age"]
    assert dl.load(ages).report("test").scores["mae"] == pytest.approx(
        metrics.mean_absolute_error(rows["age"], found), 1e-4
    )
    for given, cause in [
        ([runs[0], digits_run], "different outputs"),
        ([runs[0], ages[0]], "classify and regress"),
        ([], "a list of runs"),
    ]:
        with pytest.raises(dl.InputError, match=cause):
            dl.load(given)


@pytest.fixture
def folder(table, tmp_path):
    shutil.copytree(table.parent, tmp_path / "new")
    (tmp_path / "new/10-0.png").write_bytes(b"\x89PNG, or not")
    (tmp_path / "new/0-0.png").rename(tmp_path / 'new/=a, "b"\n.png')
    return tmp_path / "new"


def test_a_bad_file_is_named_in_its_row_and_the_rest_go_on(runs, folder, monkeypatch):
    monkeypatch.setattr(Scorer, "chunk_size", 7)
    trained = dl.load(runs[0])
    with pytest.warns(UserWarning, match="2 of 97 files could not be read"):
        rows = pd.read_csv(trained.predict([folder, "gone.png"], out="deep/predictions.csv"))
    bad, good = rows[rows["error"].notna()], rows[rows["error"].isna()]
    assert [Path(path).name for path in bad["path"]] == ["10-0.png", "gone.png"] and bad["label"].isna().all()
    expected = trained.predict(good["path"])
    assert np.allclose(chances(good), chances(expected), atol=1e-6) and list(good["label"]) == list(expected["label"])
    done = cli("predict", runs[0].path, "gone.png", "--out", "deep/predictions.csv")
    assert done.returncode == 0 and len(pd.read_csv(done.stdout.strip())) == 1


def not_small(image):
    if image.width < 8:
        raise ValueError("too small")
    return image


def test_a_file_that_the_transform_fails_on_is_a_bad_file(table, files):
    Image.new("RGB", (4, 4)).save("small.png")
    trained = dl.load(dl.fit(clinic_recipe(table, "class", steps=1, transform=not_small)))
    with pytest.warns(UserWarning, match="1 of 2"):
        rows = pd.read_csv(trained.predict(["small.png", files[0]], out="rows.csv"))
    assert "too small" in rows["error"][0] and rows["label"][1] in CLASSES


def test_predictions_replace_no_other_file_and_an_interrupt_keeps_what_was_done(runs, folder, monkeypatch):
    trained, before = dl.load(runs[0]), (folder / "labels.csv").read_bytes()
    for images, out, cause in [
        (folder, folder / "labels.csv", "holds no predictions"),
        (folder, "masks", r"ends in \.csv"),
        (Image.new("RGB", (8, 8)), "new.csv", "in memory"),
    ]:
        with pytest.raises(dl.InputError, match=cause):
            trained.predict(images, out=out)
    assert (folder / "labels.csv").read_bytes() == before

    calls = iter([True, True])

    def interrupt(*_):
        if not next(calls, False):
            raise KeyboardInterrupt

    monkeypatch.setattr(Scorer, "chunk_size", 7)
    with trained.model.register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        trained.predict(folder, out="cut.csv")
    assert len(pd.read_csv("cut.csv.partial")) == 14 and not Path("cut.csv").exists()


@pytest.mark.slow
def test_two_processes_write_the_same_rows_and_memory_does_not_grow_with_the_files(runs, folder, files):
    trained, peaks = dl.load(runs[0], device="cpu"), []
    for count in (200, 200, 2000):
        tracemalloc.start()
        trained.predict((file for _ in range(count) for file in files), out="many.csv")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + 300_000  # the 9,000 more paths alone would be a megabyte
    for nproc in (1, 2):
        flags = ["--tta", "--device", "cpu", "--nproc", nproc, "--out", f"{nproc}.csv"]
        assert cli("predict", runs[0].path, *[folder] * 7, *flags).returncode == 0
    one, two = pd.read_csv("1.csv"), pd.read_csv("2.csv")
    assert len(two) == 7 * 96 and two["error"].count() == 7
    pd.testing.assert_frame_equal(one, two, atol=1e-5)


def test_grad_cam_of_a_resnet_is_its_class_activation_map():
    torch.manual_seed(0)
    model, image = timm.create_model("resnet10t", num_classes=3).eval().requires_grad_(False), torch.randn(1, 3, 96, 64)
    model.fc.weight[2].abs_()
    heat, layer = grad_cam(model, image, 2)
    coarse = (model.forward_features(image) * model.fc.weight[2, :, None, None]).sum(1, keepdim=True).relu()
    expected = functional.interpolate(coarse, (96, 64), mode="bilinear")[0, 0]
    assert layer == "layer4" and torch.allclose(heat, expected / expected.max(), atol=1e-5)
    model.fc.weight.zero_()
    assert not grad_cam(model, image, 2)[0].any()


@pytest.mark.parametrize(
    ("name", "arguments", "layer"),
    [
        ("vit_tiny_patch16_224", {"depth": 2, "img_size": 64}, "blocks.1.norm1"),
        ("vit_tiny_patch16_224", {"depth": 2, "img_size": 64, "global_pool": "avg", "reg_tokens": 4}, "blocks.1.norm2"),
        ("swin_tiny_patch4_window7_224", {"depths": (1, 1), "num_heads": (3, 6), "img_size": 64}, "norm"),
        ("convnext_atto", {}, "stages"),
    ],
)
def test_grad_cam_finds_the_last_layer_that_has_places(name, arguments, layer):
    model = timm.create_model(name, num_classes=2, **arguments)
    heat, found = grad_cam(model, torch.randn(1, 3, 64, 64), 0)
    assert found == layer and heat.shape == (64, 64) and model.training
    assert all(each.grad is None for each in model.parameters())


def test_grad_cam_of_a_vit_weighs_its_patches_where_the_class_token_last_reads_them():
    torch.manual_seed(0)
    model = timm.create_model("vit_tiny_patch16_224", depth=2, img_size=(48, 64), num_classes=2).eval()
    image, read = torch.randn(1, 3, 48, 64), []
    with model.blocks[1].attn.register_forward_pre_hook(lambda _, inputs: read.append(inputs[0])):
        (slopes,) = torch.autograd.grad(model(image)[0, 1], read)
    coarse = (read[0][0, 1:] @ slopes[0, 1:].mean(0)).relu().view(1, 1, 3, 4)
    expected = functional.interpolate(coarse, (48, 64), mode="bilinear")[0, 0]
    assert torch.allclose(grad_cam(model, image, 1)[0], expected / expected.max(), atol=1e-4)


@pytest.mark.slow
def test_the_maps_of_a_trained_convnet_point_at_the_evidence():
    generator = torch.Generator().manual_seed(0)
    images, labels = torch.randint(100, (400, 3, 32, 32), generator=generator, dtype=torch.uint8), torch.arange(400) % 2
    corners = torch.randint(4, (400, 2), generator=generator) * 8
    spots = torch.zeros(400, 32, 32, dtype=torch.bool)
    for image, spot, label, (top, left) in zip(images, spots, labels, corners, strict=True):
        spot[top : top + 8, left : left + 8] = True
        image[label][spot] = 255
    recipe = dl.Classify(data=(images, labels), model="convnet", augment="none", steps=60, batch_size=32)
    explanation = dl.load(dl.fit(recipe), checkpoint="last").explain(images[:40])
    assert explanation.labels == list(map(str, labels[:40].tolist()))
    hottest = explanation.maps.flatten(1).argmax(1)
    assert spots[:40].flatten(1)[range(40), hottest].float().mean() > 0.8  # a guess would get one in 16


def test_explanations_are_drawn_alone_and_with_the_worst_predictions(runs, files):
    trained = dl.load(runs[2])
    explanation = trained.explain(files, label="R&D", layer="blocks.0")
    assert explanation.labels == ["R&D"] * 5 and explanation.images.shape == (5, 3, 16, 16)
    for figure in (explanation.plot(3), trained.report().plot_worst(3, explain=True)):
        assert sum(bool(axes.images) for axes in figure.axes) == 6
    for arguments, cause in [
        ({"label": "RD"}, "R&D"),
        ({"layer": "block.0"}, "blocks.0"),
        ({"layer": "head"}, "a map"),
    ]:
        with pytest.raises(dl.InputError, match=cause):
            trained.explain(files, **arguments)


def onnx_matches(trained, files, columns="prob_"):
    session = onnxruntime.InferenceSession(trained.export("model.onnx"), providers=["CPUExecutionProvider"])
    pixels = np.stack([trained.preprocess(file, normalize=False) for file in files])
    expected = trained.predict(files).filter(like=columns).to_numpy()
    for size in (1, 5):
        assert np.abs(session.run(None, {"images": pixels[:size]})[0] - expected[:size]).max() < 1e-4
    return session.get_modelmeta().custom_metadata_map


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"model": "fastnet", "shuffle_blocks": 8}, {"model": "resnet18"}, VIT], ids=["fastnet", "resnet", "vit"]
)
def test_onnxruntime_gives_the_probabilities_of_predict_at_two_batch_sizes(options, table, files):
    run = dl.fit(clinic_recipe(table, "class", image_size=32, pretrained=False, **options))
    metadata = onnx_matches(dl.load(run, device="cpu"), files)
    assert json.loads(metadata["classes"]) == json.loads(metadata["dltoolkit"])["classes"] == CLASSES
    assert b"site-packages" not in Path("model.onnx").read_bytes()


@pytest.mark.slow
def test_onnx_holds_a_temperature_an_ensemble_several_labels_and_a_regressor_s_units(runs, table, files):
    ensemble = dl.load(runs[:2])
    ensemble._facts["temperature"], ensemble.members[1]._facts["temperature"] = 0.5, 3.0
    assert json.loads(onnx_matches(ensemble, files)["dltoolkit"])["temperature"] == 0.5
    onnx_matches(dl.load(dl.fit(clinic_recipe(table, "age", kind=dl.Regress))), files, "age")
    trained = dl.load(dl.fit(clinic_recipe(table, "red", "green")))
    onnx_matches(trained, files)
    Image.open(files[0]).save("new.jpg")
    (page,) = [code for code in code_on("how-to/deploy") if "onnxruntime" in code]
    assert np.allclose(run_cells(page)["probabilities"], chances(trained.predict("new.jpg")), atol=1e-4)


def test_a_second_run_or_an_empty_folder_among_the_images_is_named(digits_run, tmp_path):
    make_images(tmp_path, {"new": 1}, size=(8, 8))
    (tmp_path / "empty").mkdir()
    done = cli("predict", digits_run.path, digits_run.path, "empty", "new")
    assert done.returncode == 0 and "is a run" in done.stderr and "empty has no images" in done.stderr
