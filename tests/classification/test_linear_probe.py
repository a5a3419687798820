"""A head that is fitted first, and features that are computed once."""

import re

import numpy as np
import pytest
import torch
from helpers import everything, make_images, same_weights, stopped_at, weights
from sklearn.linear_model import LogisticRegression, Ridge
from torch import nn

import dltoolkit as dl

SEEN = []


class Net(nn.Module):
    def __init__(self, num_classes, drop_rate=0.0):
        super().__init__()
        self.body = nn.Sequential(nn.Flatten(), nn.Linear(6, 8), nn.Tanh(), nn.Dropout(drop_rate))
        self.head = nn.Linear(8, num_classes)

    def forward(self, inputs):
        SEEN.append(len(inputs))
        return self.head(self.body(inputs))


def points(count, seed=0):
    inputs = torch.randn(count, 6, generator=torch.Generator().manual_seed(seed))
    return inputs, (inputs[:, :3] + torch.tensor([1.0, 0, 0])).argmax(1)


def recipe(**options):
    return dl.Classify(**{"data": points(90), "val_data": points(30, 1), "model": Net, "batch_size": 16} | options)


def chosen_c(capsys):
    return float(re.search(r"C=([\d.]+)", "".join(capsys.readouterr()))[1])


def scaled_features(model, inputs):
    with torch.no_grad():
        features = model.body(inputs).double().numpy()
    return features / np.sqrt(features.var(0).mean())


@pytest.mark.parametrize("options", [{}, {"micro_batch_size": 5, "mixup": 0.5}])
def test_the_fitted_head_is_scikit_learn_s_logistic_regression(options, capsys):
    model = dl.load(dl.fit(recipe(head_first=True, eval_only=True, **options))).model
    inputs, classes = points(90)
    features = scaled_features(model, inputs)
    expected = (
        LogisticRegression(C=chosen_c(capsys), tol=1e-9, max_iter=2000).fit(features, classes).predict_proba(features)
    )
    assert model(inputs).softmax(1).detach().numpy() == pytest.approx(expected, abs=5e-3)


def test_for_numbers_it_is_ridge_regression(capsys):
    inputs = points(90)[0]
    targets = 3 * inputs[:, :1] + 10
    fitted = dl.Regress(data=(inputs, targets), val_data=(inputs[:9] + 1, targets[:9]), model=Net, head_first=True)
    trained = dl.load(dl.fit(fitted.replace(eval_only=True)))
    features = scaled_features(trained.model, inputs)
    scaled = ((targets - targets.mean()) / targets.std(correction=0)).numpy()
    expected = Ridge(alpha=0.5 / chosen_c(capsys)).fit(features, scaled).predict(features)
    assert trained.model(inputs).detach().numpy().ravel() == pytest.approx(expected.ravel(), abs=5e-3)


def test_labels_that_are_noise_get_a_stronger_penalty(capsys):
    inputs, classes = points(90)
    chosen = []
    for labels in (classes, points(90, seed=5)[1]):
        dl.fit(recipe(data=(inputs, labels), head_first=True, eval_only=True))
        chosen.append(chosen_c(capsys))
    assert chosen[0] >= 100 * chosen[1]


def test_the_fitted_head_stays_best_if_fine_tuning_spoils_it_and_a_resume_is_exact(monkeypatch):
    spoiling = recipe(head_first=True, epochs=2, lr=5, log_every=1)
    whole = dl.fit(spoiling)
    assert torch.load(whole.path / "checkpoints/best.pt")["step"] == 0
    stopped_at(1, spoiling, "cut", monkeypatch)
    assert same_weights(everything(dl.fit(spoiling, out="cut", if_exists="resume")), everything(whole))


@pytest.mark.parametrize("options", [{}, {"balance": True, "ema": 0.5}])
def test_a_frozen_backbone_sees_each_image_once_and_trains_the_same_head(options, monkeypatch):
    frozen = recipe(freeze="^body", epochs=4, lr=0.1, log_every=1, **options)
    SEEN.clear()
    kept = dl.fit(frozen)
    assert sum(SEEN) == 90 + 30 + 4  # and two images twice, to see that the model suits
    stopped_at(1, frozen, "cut", monkeypatch)
    assert same_weights(everything(dl.fit(frozen, out="cut", if_exists="resume")), everything(kept))

    monkeypatch.setattr("dltoolkit.supervised.linear_probe._MOST_BYTES", 0)
    SEEN.clear()
    plain = dl.fit(frozen, out="plain")
    assert sum(SEEN) > 4 * 120
    torch.testing.assert_close(weights(kept), weights(plain))
    assert dl.load(kept).evaluate()["loss"] == pytest.approx(dl.load(plain).evaluate()["loss"], rel=1e-5)


@pytest.mark.parametrize("options", [{"model_args": {"drop_rate": 0.01}}, {"mixup": 0.5}, {"freeze": "^body.1.bias"}])
def test_features_that_would_vary_are_not_kept(options):
    SEEN.clear()
    dl.fit(recipe(**{"freeze": "^body", "epochs": 2} | options))
    assert sum(SEEN) >= 2 * 120


def test_a_model_that_does_not_end_in_a_linear_layer_is_refused():
    def model(num_classes):
        return nn.Sequential(nn.Linear(6, num_classes), nn.LogSoftmax(1))

    with pytest.raises(dl.InputError, match="ends in one trainable linear layer"):
        dl.fit(recipe(model=model, head_first=True))


def test_few_photos_get_it_unless_the_run_is_brief_or_a_paper_s(tmp_path):
    photos = dl.Classify(data=make_images(tmp_path / "d", {"a": 40, "b": 40}, size=(80, 80)), epochs=5)
    picked = photos.plan().recipe
    assert (picked.head_first, picked.eval_first, picked.head_lr) == (True, True, 1e-3)
    for options in [
        {"epochs": None, "steps": 1},
        {"preset": "domainnet-paper"},
        {"pretrained": False},
        {"head_first": False},
    ]:
        assert not photos.replace(**options).plan().recipe.head_first


@pytest.mark.slow
def test_three_processes_fit_and_train_the_head_as_one_does():
    frozen = recipe(freeze="^body", head_first=True, epochs=2, optimizer="sgd")
    three = dl.launch(frozen, nproc=3, devices="cpu").wait()
    torch.testing.assert_close(weights(three), weights(dl.fit(frozen)), atol=1e-2, rtol=0)


def test_a_form_or_a_file_of_the_default_probe_trains_once_it_is_given_a_rate(tmp_path, monkeypatch):
    monkeypatch.setattr("dltoolkit.supervised.defaults.PROBE_MODEL", "convnet")
    run = dl.fit(dl.Classify(data=make_images(tmp_path / "d", {"a": 6, "b": 6}, size=(80, 80)), image_size=72))
    assert run.config["options"]["eval_only"] and dl.Classify.from_file(run).eval_only
    assert not dl.Classify.from_file(run, lr=0.01).eval_only
    form = dl.LaunchPanel(run)
    assert form.recipe.model_fields_set == {"data", "image_size"}
    form.set(lr=0.01)
    assert not form.recipe.plan().recipe.eval_only
