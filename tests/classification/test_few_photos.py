"""The default for few photos: a linear probe, on features that are kept on disk."""

import pytest
import torch
from helpers import everything, make_images, same_weights, stopped_at, unavailable, weights

import dltoolkit as dl
from dltoolkit.supervised import linear_probe


@pytest.fixture
def photos(tmp_path, monkeypatch):
    """With a network that is quicker than the real default."""
    monkeypatch.setattr("dltoolkit.supervised.defaults.PROBE_MODEL", "resnet18.a1_in1k")
    monkeypatch.setenv("DLTOOLKIT_CACHE", str(tmp_path / "cache"))
    return dl.Classify(data=make_images(tmp_path / "d", {"a": 10, "b": 10}, size=(80, 80)), image_size=72)


@pytest.fixture
def computed(monkeypatch):
    counts, features = [], linear_probe._features

    def counting(model, head, images):
        counts.append(len(images))
        return features(model, head, images)

    monkeypatch.setattr(linear_probe, "_features", counting)
    return counts


def test_a_second_run_reads_the_features_and_ends_the_same(photos, computed):
    first = dl.fit(photos, out="first")
    assert (first.status, first.history()["step"].max()) == ("finished", 0) and sum(computed) >= 20
    assert dl.load(first).evaluate()["loss"] == pytest.approx(first.history()["val/loss"].iloc[-1], rel=1e-3)
    computed.clear()
    assert same_weights(weights(dl.fit(photos, out="second")), weights(first))
    dl.fit(photos.replace(folds=3, fold=1), out="fold")
    assert computed == [2, 2]  # only the trials of whether the model suits


def test_a_changed_image_is_not_read_from_the_cache(photos, tmp_path, monkeypatch):
    dl.fit(photos, out="first")
    make_images(tmp_path / "d", {"a": 3}, size=(80, 80), seed=1)
    cached = dl.fit(photos, out="cached")
    monkeypatch.setenv("DLTOOLKIT_CACHE", str(tmp_path / "empty"))
    assert same_weights(weights(dl.fit(photos, out="afresh")), weights(cached))


def test_a_resume_with_a_length_goes_on_to_fine_tune(photos):
    before = weights(dl.fit(photos, out="run"))
    tuned = dl.Run("run").resume(epochs=1).wait()
    assert 0 < (weights(tuned)["conv1.weight"] - before["conv1.weight"]).abs().max() < 0.01


def test_its_config_repeats_it_and_with_a_length_fine_tunes(photos):
    config = (first := dl.fit(photos, out="first")).path / "config.json"
    assert same_weights(weights(dl.fit(dl.Classify.from_file(config), out="again")), weights(first))
    assert dl.fit(dl.Classify.from_file(config, steps=2), out="tuned").history()["step"].max() == 2


def test_a_probe_chose_no_checkpoint_and_is_a_start_for_fine_tuning(photos):
    probe = dl.fit(photos)
    assert not dl.load(probe).evaluate()["chose_checkpoint"]
    assert photos.replace(init_from=probe).plan().recipe.lr == 1e-4


def test_a_resumed_frozen_body_gives_its_own_features(photos, monkeypatch):
    frozen = photos.replace(freeze="^(?!fc)", augment="none", flip=False, epochs=3, head_first=False, log_every=1)
    whole = dl.fit(frozen)
    stopped_at(1, frozen, "cut", monkeypatch)
    assert same_weights(everything(dl.fit(frozen, out="cut", if_exists="resume")), everything(whole))


@pytest.mark.parametrize("options", [{"freeze": "^(?!fc)"}, {"epochs": 2}, {"lr": 1e-4}, {"augment": "crop"}])
def test_an_option_of_training_gets_the_resnet(tmp_path, options):
    picked = dl.Classify(data=make_images(tmp_path, {"a": 4, "b": 4}, size=(80, 80)), **options).plan().recipe
    assert (picked.model, picked.eval_only) == ("resnet18.a1_in1k", False)


@pytest.mark.slow
def test_the_real_default_learns_a_number(tmp_path):
    folder = make_images(tmp_path / "d", {"a": 12, "b": 12}, size=(80, 80))
    rows = [f"{path.relative_to(folder)},{10 if path.parent.name == 'a' else 30}" for path in folder.glob("*/*.png")]
    (folder / "table.csv").write_text("\n".join(["path,size", *sorted(rows)]))
    try:
        run = dl.fit(dl.Regress(data=folder / "table.csv", label_columns=["size"], val_fraction=0.25))
    except dl.InputError as error:
        unavailable(f"needs ConvNeXt from the model hub: {error}")
    trained = dl.load(run)
    assert run.config["options"]["model"] == "convnext_tiny.fb_in22k" and trained.evaluate()["mae"] < 2
    assert torch.load(run.path / "checkpoints/best.pt")["step"] == 0
