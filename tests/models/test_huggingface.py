"""transformers' models, against transformers' own pipeline."""

import pytest
import torch
import transformers
from helpers import make_images

import dltoolkit as dl

SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 14, "image_size": 28}


def saved(kind, folder):
    crop = {"size": {"shortest_edge": 33}, "crop_size": {"height": 28, "width": 28}}
    config, processor = {
        "dinov2": lambda: (transformers.Dinov2Config(**SMALL), transformers.BitImageProcessor(**crop)),
        "vit": lambda: (transformers.ViTConfig(**SMALL, intermediate_size=8), transformers.ViTImageProcessor(size=28)),
        "resnet": lambda: (
            transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], num_labels=7),
            transformers.ConvNextImageProcessor(size={"shortest_edge": 28}),
        ),
        "flipped": lambda: (transformers.MobileViTConfig(), transformers.MobileViTImageProcessor(**crop)),
    }[kind]()
    processor.save_pretrained(folder)
    (config if kind == "flipped" else transformers.AutoModelForImageClassification.from_config(config)).save_pretrained(
        folder
    )
    return f"hf:{folder}"


@pytest.mark.parametrize("kind", ["dinov2", "vit", "resnet"])
def test_probabilities_are_those_of_the_pipeline_on_the_saved_weights(kind, tmp_path):
    photos = make_images(tmp_path / "photos", {"ant": 6, "bee": 6}, size=(53, 40))
    run = dl.fit(dl.Classify(data=photos, model=saved(kind, "start"), steps=3, head_lr=0.1), devices="cpu")
    trained = dl.load(run, device="cpu")
    start = transformers.AutoModelForImageClassification.from_pretrained("start").base_model
    assert run.config["options"]["pretrained"] and run.config["options"]["model"] == f"hf:{tmp_path}/start"
    torch.testing.assert_close(
        *(next(model.parameters()) for model in (trained.model.base_model, start)), atol=1e-3, rtol=0
    )
    trained.model.save_pretrained("tuned")
    pipeline = transformers.pipeline("image-classification", "tuned", image_processor="start", device="cpu")
    table = trained.predict(photos)
    theirs = [{each["label"]: each["score"] for each in scores}["bee"] for scores in pipeline(table["path"].tolist())]
    tolerance = 1e-4 if transformers.__version__.startswith("4.") else 1e-5  # its processor resizes with Pillow
    assert table["prob_bee"].tolist() == pytest.approx(theirs, abs=tolerance) and table["prob_bee"].std() > 1e-3
    assert trained.features(photos).shape[0] == 12 and trained.export("model.safetensors").exists()


def test_a_processor_that_cannot_be_repeated_and_a_wrong_setting_are_refused(tmp_path):
    photos = make_images(tmp_path / "photos", {"ant": 6, "bee": 6})
    with pytest.raises(dl.InputError, match="Give its processor as a transform"):
        dl.Classify(data=photos, model=saved("flipped", "flipped")).plan()
    with pytest.raises(dl.InputError, match="Did you mean 'hidden_dropout_prob'"):
        dl.Classify(data=photos, model=saved("vit", "vit"), model_args={"hidden_dropout": 0.1}).plan()
    with pytest.raises(dl.InputError, match=r"position_embeddings.* would not fit"):
        dl.fit(dl.Classify(data=photos, model="hf:vit", image_size=56, model_args={"image_size": 56}), devices="cpu")
