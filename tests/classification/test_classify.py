import json
import shutil

import numpy as np
import pytest
import timm
import torch
from helpers import make_images, same_weights, unavailable, weights
from PIL import Image
from sklearn import metrics as sk
from sklearn.datasets import load_sample_image

import dltoolkit as dl
from dltoolkit.data.named import load_part


def test_digits_are_learnt_and_the_reloaded_best_gives_the_logged_scores(digits_run):
    trained = dl.load(digits_run, device="cpu")
    scores = trained.evaluate()
    logged = digits_run.history().set_index("step").loc[scores["step"]].filter(like="val/")
    assert {f"val/{name}": scores[name] for name in scores if f"val/{name}" in logged} == logged.to_dict()
    assert scores["accuracy"] == digits_run.history()["val/accuracy"].max()
    assert trained.evaluate(split="test")["accuracy"] > 0.95


def test_predictions_and_predict_agree_with_evaluate_by_scikit_learn(digits_run):
    trained, digits = dl.load(digits_run), load_part("digits", "test", None)
    scores, table, kept = trained.evaluate("test"), trained.predict(digits.images), digits_run.predictions("test")
    true = [str(label) for label in digits.labels]
    assert scores["f1_macro"] == pytest.approx(sk.f1_score(true, table["label"], average="macro"))
    assert scores["loss"] == pytest.approx(sk.log_loss(true, table.filter(like="prob_")), abs=1e-6)
    assert kept["target"].tolist() == true and kept.attrs["step"] == trained.step
    raw = torch.tensor(kept.filter(like="score_").to_numpy())
    np.testing.assert_allclose(raw.softmax(1), table.filter(like="prob_"), atol=1e-5)


def test_every_form_of_an_image_gets_the_same_prediction(digits_run, tmp_path):
    pixels = load_part("digits", "test", None).images[0]
    (tmp_path / "folder").mkdir()
    (image := Image.fromarray(pixels[0].numpy())).save("folder/one.png")
    forms = [
        "folder/one.png",
        tmp_path / "folder",
        image,
        image.convert("RGB"),
        pixels,
        pixels[0],
        np.array(image.convert("RGB")),
    ]
    table = dl.load(digits_run).predict(forms)
    assert len(table) == 7 and table["path"][0] == "folder/one.png"
    assert table.filter(like="prob_").std().max() < 1e-6


@pytest.mark.parametrize(
    ("given", "message"), [(torch.rand(1, 8, 8), "uint8"), ([], "no images"), (3, "int"), ("no.png", r"no\.png")]
)
def test_predict_refuses_what_it_would_have_to_guess_at(digits_run, given, message):
    with pytest.raises(dl.InputError, match=message):
        dl.load(digits_run).predict(given)


def test_a_timm_model_takes_its_arguments_and_loads_without_dltoolkit():
    arguments = {"depth": 2, "patch_size": 4, "drop_rate": 0.1, "drop_path_rate": 0.2}
    run = dl.fit(dl.Classify(data="digits", model="vit_tiny_patch16_224", model_args=arguments, steps=3))
    plain = timm.create_model("vit_tiny_patch16_224", num_classes=10, in_chans=1, img_size=8, **arguments)
    plain.load_state_dict(weights(run, "best"), strict=True)
    model = dl.load(run).model
    assert type(model) is type(plain) and not model.training
    assert (len(model.blocks), model.head_drop.p, model.blocks[1].drop_path1.drop_prob) == (2, 0.1, pytest.approx(0.2))


def test_photos_get_a_pretrained_model_with_its_own_preprocessing(tmp_path):
    root = make_images(tmp_path / "d", {"a": 3, "b": 3}, size=(120, 100))
    plan = dl.Classify(data=root, epochs=5).plan()
    assert (plan.recipe.pretrained, plan.recipe.augment, plan.recipe.image_size) == (True, "crop", 224)
    assert "model='resnet18.a1_in1k'" in plan.notes[-1]
    other = dl.Classify(data=root, model="vit_tiny_patch16_224", lr=0.5).plan()
    assert other.facts["preprocessing"]["mean"] == (0.5, 0.5, 0.5) != plan.facts["preprocessing"]["mean"]
    assert other.recipe.lr == 0.5 and " lr=" not in other.notes[-1]


def test_fine_tuning_starts_from_the_published_weights_and_keeps_their_statistics(tmp_path):
    try:
        published = timm.create_model("resnet18.a1_in1k", pretrained=True).state_dict()
    except Exception as error:
        unavailable(f"needs timm/resnet18.a1_in1k from the model hub: {error}")
    for name in ("china", "flower"):
        (tmp_path / "d" / name).mkdir(parents=True)
        for number in range(12):
            Image.fromarray(load_sample_image(f"{name}.jpg")[100:300, 20 * number + 100 : 20 * number + 320]).save(
                f"d/{name}/{number}.jpg"
            )
    run = dl.fit(dl.Classify(data="d", image_size=96, epochs=3, batch_size=8, val_fraction=0.3))
    tuned = weights(run)
    assert dl.load(run).evaluate()["accuracy"] == 1
    assert 0 < (tuned["conv1.weight"] - published["conv1.weight"]).abs().max() < 0.01
    assert all(torch.equal(tuned[key], published[key]) for key in tuned if "running" in key)


@pytest.mark.parametrize("options", [{"model": "resnet18.a1_in1k"}, {"model": "resnet18", "image_size": 224}])
def test_naming_weights_or_enlarging_small_images_asks_for_fine_tuning(options):
    assert dl.Classify(data="digits", **options).plan().recipe.pretrained


def test_runs_kept_inside_the_data_are_not_a_class(tmp_path):
    recipe = dl.Classify(data=make_images(tmp_path, {"a": 3, "b": 3}), steps=1)
    (run := dl.fit(recipe)).plot().savefig(run.path / "curves.png")
    assert recipe.plan().facts["classes"] == ["a", "b"]


def test_the_seed_decides_the_run():
    first, again, other = (
        weights(dl.fit(dl.Classify(data="digits", steps=3, seed=seed), devices="cpu")) for seed in (0, 0, 1)
    )
    assert same_weights(first, again) and not same_weights(first, other)


def test_a_broken_image_is_named_before_the_first_step_and_the_test_split_is_not_read(tmp_path):
    root = make_images(tmp_path / "d", {"train/a": 20, "train/b": 20, "val/a": 2, "test/a": 2})
    (root / "test/a/1.png").write_bytes(b"")
    assert dl.fit(dl.Classify(data=root, steps=2)).status == "finished"
    for name in ("1.png", "2.png"):
        (root / "val/a" / name).write_bytes(b"")
    with pytest.raises(dl.InputError, match=r"val/a/1\.png.*\n.*val/a/2\.png"):
        dl.fit(dl.Classify(data=root, steps=2), out="broken")
    assert not (tmp_path / "broken").exists()


def test_the_manifest_pins_the_splits_and_notices_changed_files(tmp_path):
    root = make_images(tmp_path / "d", {"a": 10, "b": 10})
    run = dl.fit(dl.Classify(data=root, steps=10))
    before = dl.load(run).evaluate()
    shutil.copytree(root / "a", root / "a/more")
    assert dl.load(run).evaluate() == before
    with pytest.warns(UserWarning, match="27 of these images"):
        assert dl.load(run).evaluate(data=root)["n"] == 30
    moved = root.rename("moved")
    assert dl.load(run).evaluate(data_root=moved) == before
    with pytest.raises(dl.InputError, match="has gone"):
        run.resume(steps=20)
    assert (run.status, run.config["options"]["steps"]) == ("finished", 10)
    moved.rename(root)
    with pytest.raises(dl.InputError, match="no test split"):
        dl.load(run).evaluate("test")
    Image.new("RGB", (5, 5)).save(edited := root / run.predictions()["id"][0])
    with pytest.raises(dl.InputError, match=f"{edited.name} has changed"):
        dl.load(run).evaluate()


def test_a_moved_run_opens_and_unknown_fields_are_ignored(digits_run, tmp_path):
    moved = shutil.copytree(digits_run, tmp_path / "moved")
    for name in ("config.json", "status.json"):
        (moved / name).write_text(json.dumps(json.loads((moved / name).read_text()) | {"later": 1}))
    assert dl.load(moved).evaluate() == dl.load(digits_run).evaluate()
    assert dl.load(moved, checkpoint="last").step == 63


def test_a_batch_of_grey_images_needs_no_channel_axis(digits_run):
    images, trained = torch.randint(256, (5, 8, 8), dtype=torch.uint8), dl.load(digits_run)
    assert trained.predict(images).equals(trained.predict(images[:, None]))
