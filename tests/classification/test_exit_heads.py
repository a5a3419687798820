import csv
import io
import json
import shutil

import pytest
import timm
import torch
from helpers import cli, everything, make_images, same_weights, stopped_at, weights
from sklearn.metrics import top_k_accuracy_score
from torch.nn import functional

import dltoolkit as dl
from dltoolkit.classification.exit_heads.task import ExitHeadsTask, ExitMeter
from dltoolkit.data.batches import Batches
from dltoolkit.models.exits import ViTWithExits

VIT = {"model": "vit_tiny_patch16_224", "model_args": {"patch_size": 2, "embed_dim": 24, "depth": 4}}
SMALL = {"img_size": 12, "patch_size": 4, "embed_dim": 24, "depth": 3, "num_heads": 3, "num_classes": 7}


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    arguments = VIT["model_args"] | {"drop_rate": 0.1, "drop_path_rate": 0.1}
    recipe = dl.Classify(data="digits", model=VIT["model"], model_args=arguments, epochs=8, lr=5e-3, split_seed=3)
    return dl.fit(recipe, out=tmp_path_factory.mktemp("backbone") / "run", devices="cpu")


@pytest.fixture(scope="module")
def exits(backbone, tmp_path_factory):
    return dl.fit(dl.ExitHeads(backbone=backbone, epochs=3), out=tmp_path_factory.mktemp("exits") / "run")


def part(state, prefix):
    return {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}


def some_digits():
    from sklearn.datasets import load_digits

    return torch.tensor(load_digits().images[:70, None] * 255 / 16).round().byte()


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("vit_tiny_patch16_224", {}),
        ("vit_tiny_patch16_224", {"img_size": (8, 12), "reg_tokens": 2}),
        ("vit_tiny_patch16_224", {"dynamic_img_size": True}),
        ("vit_tiny_patch16_224", {"global_pool": "avg"}),
        ("deit_tiny_distilled_patch16_224", {}),
        ("deit3_small_patch16_224", {}),
    ],
)
def test_exits_follow_the_formula_on_timm_s_own_intermediates(name, changes):
    torch.manual_seed(0)
    vit = timm.create_model(name, **SMALL | changes)
    model, images = ViTWithExits(vit).eval(), torch.randn(5, 3, *changes.get("img_size", (12, 12)))
    assert torch.equal(model(images), vit(images))
    stages = vit.forward_intermediates(images, norm=True, return_prefix_tokens=True, intermediates_only=True)
    for number, (head, (patches, prefix)) in enumerate(zip(model.heads, stages, strict=False), 1):
        patches, token = vit.fc_norm(patches.movedim(1, 3)).movedim(3, 1), vit.fc_norm(prefix[:, 0])
        refined = (head.second(head.first(patches).relu()) + patches).relu().mean((2, 3)) + head.token(token)
        layers = vit.get_classifier() if "distilled" in name else [vit.head]
        expected = sum(layer(vit.fc_norm(refined)) for layer in layers) / len(layers)
        assert torch.allclose(model(images, exit=number), expected, atol=1e-5)


def test_the_meter_agrees_with_scikit_learn():
    generator = torch.Generator().manual_seed(0)
    refined, unrefined = 3 * torch.randn(2, 90, 4, 8, generator=generator)
    targets, meter = torch.randint(8, (90,), generator=generator), ExitMeter(4)
    for rows in torch.arange(90).split(32):
        meter.update(refined[rows], unrefined[rows], targets[rows])
    found = meter.compute()
    for prefix, scores in [("", refined), ("unrefined_", unrefined)]:
        for name, k in [("accuracy", 1), ("top5", 5)]:
            expected = [top_k_accuracy_score(targets, each, k=k) for each in scores.unbind(1)]
            assert [row[prefix + name] for row in found["exits"]] == pytest.approx(expected)
            together = top_k_accuracy_score(targets, scores.softmax(2).mean(1), k=k)
            assert found[f"ensemble_{prefix}{name}"] == pytest.approx(together)
    for row in found["early_exit"]:
        stops = [next((k for k in range(3) if each[k].softmax(0).max() >= row["confidence"]), 3) for each in refined]
        hits = refined[range(90), stops].argmax(1) == targets
        assert (row["accuracy"], row["mean_exit"]) == pytest.approx((int(hits.sum()) / 90, sum(stops) / 90 + 1))


def small_task(head_by_head):
    torch.manual_seed(0)
    model = ViTWithExits(timm.create_model("vit_tiny_patch16_224", **SMALL | {"depth": 4}))
    batches = Batches(torch.randn(8, 3, 12, 12), torch.arange(8) % 7, batch_size=8)
    return ExitHeadsTask(model, "abcdefg", head_by_head), batches


@pytest.mark.parametrize(("head_by_head", "blocks"), [(True, [0, 0, 1, 0, 1, 2, 0]), (False, [0, 1, 2] * 4)])
def test_training_a_head_runs_no_later_block(head_by_head, blocks):
    (task, batches), ran = small_task(head_by_head), []
    for number, block in enumerate(task.model.backbone.blocks):
        block.register_forward_hook(lambda *_, number=number: ran.append(number))
    dl.Trainer(task, batches, epochs=4, observers=[]).fit()
    assert ran == blocks


def test_both_schedules_give_a_head_the_same_step():
    states = []
    for head_by_head, epochs in [(True, 3), (False, 1)]:
        task, batches = small_task(head_by_head)
        dl.Trainer(task, batches, epochs=epochs, optimizer="sgd", scheduler="constant", observers=[]).fit()
        states.append(task.model.heads.state_dict())
    torch.testing.assert_close(*states)
    assert not torch.equal(states[0]["2.token.bias"], small_task(True)[0].model.heads[2].token.bias)


def test_a_step_and_an_evaluation_need_no_host_sync():
    task, batches = small_task(head_by_head=False)
    batch = next(batches.epoch(device="meta"))
    assert task.to("meta").objectives()[0].loss(batch).is_meta
    outputs = task(batch).outputs
    ExitMeter(4).update(outputs["refined"], outputs["unrefined"], outputs["target"])


def test_refined_exits_beat_unrefined_ones_and_the_backbone_is_untouched(backbone, exits):
    scores, own = json.loads(cli("evaluate", exits.path, "--json").stdout), dl.load(backbone).evaluate()
    assert [row["exit"] for row in scores["exits"]] == [1, 2, 3, 4]
    assert scores["mean_exit_accuracy"] > scores["mean_unrefined_accuracy"] + 0.1
    last = scores["exits"][-1]
    assert last["accuracy"] == last["unrefined_accuracy"] == scores["accuracy"] == own["accuracy"]
    assert same_weights(part(weights(exits), "backbone."), weights(backbone, "best"))
    at_its_best = backbone.predictions("val", step=dl.load(backbone).step)
    assert exits.predictions("val").equals(at_its_best)  # on the backbone's own split


def test_prediction_from_an_exit_and_from_the_first_confident_one(exits):
    trained, images = dl.load(exits), some_digits()
    each = [trained.predict(images, exit=number).filter(like="prob_") for number in (1, 2, 3, 4)]
    assert trained.predict(images).filter(like="prob_").equals(each[-1])
    together = trained.predict(images, exit="ensemble").filter(like="prob_")
    assert together.to_numpy() == pytest.approx(sum(each).to_numpy() / 4, abs=1e-5)
    sizes, confidence = [], float(each[0].max(axis=1).quantile(0.4))
    trained.model.backbone.blocks[1].register_forward_hook(lambda _, inputs, output: sizes.append(len(output)))
    early = trained.predict(images, confidence=confidence)
    stops = [next((k for k in range(3) if each[k].iloc[row].max() >= confidence), 3) for row in range(70)]
    assert early["exit"].tolist() == [stop + 1 for stop in stops] and sum(sizes) == sum(map(bool, stops)) == 28
    for row, stop in enumerate(stops):
        assert early.filter(like="prob_").iloc[row].tolist() == pytest.approx(each[stop].iloc[row].tolist(), abs=1e-4)
    for wrong in [{"exit": 0}, {"exit": 5}, {"exit": True}, {"confidence": 90}, {"exit": 1, "confidence": 0.5}]:
        with pytest.raises(dl.InputError, match=next(iter(wrong))):
            trained.predict(images, **wrong)


def test_the_commands_and_the_page_show_the_exits(exits, digits_run, tmp_path):
    make_images(tmp_path, {"new": 2})
    rows = list(csv.DictReader(io.StringIO(cli("predict", exits.path, "new", "--confidence", 0).stdout)))
    assert [row["exit"] for row in rows] == ["1", "1"]
    assert "--exit is for exit-heads" in cli("predict", digits_run.path, "new", "--exit", 1).stderr
    report = dl.load(exits).report()
    assert list(report.exits.index) == [1, 2, 3, 4, "ensemble"]
    assert {"exits.csv", "exits.png", "report.csv"} <= {file.name for file in report.save("report").iterdir()}
    assert "unrefined_top5" in dl.save_html(exits, "page.html").read_text()


@pytest.mark.parametrize("head_schedule", ["all-at-once", "head-by-head"])
def test_a_new_classifier_is_fitted_then_frozen_and_a_resume_is_exact(backbone, head_schedule, tmp_path, monkeypatch):
    data = make_images(tmp_path / "data", {"a": 20, "b": 20, "c": 20})
    moved = shutil.copytree(backbone.path, tmp_path / "backbone")
    options = {"batch_size": 18, "epochs": 5, "classifier_steps": 3, "keep_checkpoints": "all"}
    recipe = dl.ExitHeads(backbone=moved, data=data, head_schedule=head_schedule, **options)
    whole = dl.fit(recipe, out="whole", devices="cpu")
    fitted, last, start = weights(whole, "step-00000003"), weights(whole), weights(backbone, "best")
    assert fitted["backbone.head.weight"].shape == (3, 24) and fitted["backbone.head.weight"].any()
    assert same_weights(part(fitted, "backbone."), part(last, "backbone."))
    assert all(torch.equal(last[f"backbone.{key}"], start[key]) for key in start if not key.startswith("head."))
    second = weights(whole, "step-00000006")
    moving = [not same_weights(part(fitted, f"heads.{k}."), part(second, f"heads.{k}.")) for k in range(3)]
    assert moving == [True, head_schedule == "all-at-once", head_schedule == "all-at-once"]

    stopped = stopped_at(2, recipe, "broken", monkeypatch)
    assert stopped.status == "stopped"
    assert same_weights(everything(dl.fit(recipe, out="broken", if_exists="resume")), everything(whole))
    shutil.rmtree(moved)
    assert dl.load(whole).evaluate()["n"] == 6 and dl.check(dl.Recipe.from_file(whole))


@pytest.mark.slow
def test_a_hybrid_s_statistics_stay_frozen_in_two_processes_and_across_a_resume():
    def hybrid(num_classes):
        vit = timm.create_model(VIT["model"], img_size=8, in_chans=1, num_classes=num_classes, **VIT["model_args"])
        vit.patch_embed.proj = torch.nn.Sequential(vit.patch_embed.proj, torch.nn.BatchNorm2d(24))
        return vit

    first = dl.fit(dl.Classify(data="digits", model=hybrid, epochs=1), out="vit")
    with pytest.raises(dl.InputError, match="model came from cells"):
        dl.ExitHeads(backbone=first).plan()
    recipe = dl.ExitHeads(backbone=first, model=hybrid, head_schedule="head-by-head", epochs=3, ema=0.9)
    whole = dl.launch(recipe.replace(epochs=4), nproc=2, devices="cpu", out="whole").wait()
    resumed = dl.launch(recipe, nproc=2, devices="cpu", out="resumed").wait().resume(epochs=4).wait()
    assert same_weights(everything(whole), everything(resumed))
    assert same_weights(part(weights(resumed), "backbone."), weights(first, "best"))
    trained = dl.load(resumed)
    assert same_weights(trained.model.backbone.state_dict(), weights(first, "best"))
    assert trained.evaluate(nproc=2)["exits"] == trained.evaluate()["exits"]


def test_a_checkpoint_of_a_distilled_deit_is_a_backbone():
    arguments = {"patch_size": 4, "embed_dim": 24, "depth": 2}
    deit = timm.create_model("deit_tiny_distilled_patch16_224", img_size=8, num_classes=10, **arguments)
    torch.save({"model": deit.state_dict()}, "deit.pth")
    options = {"model": "deit_tiny_distilled_patch16_224", "model_args": arguments, "steps": 4}
    run = dl.fit(dl.ExitHeads(backbone="deit.pth", data="digits", **options), out="kept")
    assert same_weights(part(weights(run), "backbone."), deit.state_dict())
    run = dl.fit(dl.ExitHeads(backbone="deit.pth", data="digits", new_classifier=True, **options), out="new")
    assert all(0 < weights(run)[f"backbone.{name}.weight"].abs().max() < 0.01 for name in ("head", "head_dist"))


@pytest.mark.parametrize("classes", [1000, 10])
def test_published_weights_keep_their_classifier_if_it_fits(classes, monkeypatch):
    arguments, create = {"patch_size": 4, "embed_dim": 24, "depth": 2}, timm.create_model
    state = create(VIT["model"], img_size=8, **arguments).state_dict()
    overlay = {"pretrained_cfg_overlay": {"state_dict": state, "custom_load": False}}  # in place of the download
    monkeypatch.setattr(timm, "create_model", lambda *name, **options: create(*name, **options | overlay))
    data = [(torch.zeros(3, 8, 8, dtype=torch.uint8), label) for label in range(classes)]
    plan = dl.ExitHeads(backbone=VIT["model"], model_args=arguments, image_size=8, data=data, val_data=data).plan()
    loaded = plan.recipe.build_task(plan, fresh=True).model.backbone
    assert plan.recipe.new_classifier == (classes == 10) and torch.equal(loaded.pos_embed, state["pos_embed"])
    assert torch.equal(loaded.head.weight, state["head.weight"] if classes == 1000 else torch.zeros(10, 24))


def test_the_preset_has_the_published_settings(backbone):
    options = dl.ExitHeads(backbone=backbone, preset="token-refinement").plan().recipe
    assert (options.optimizer, options.lr, options.weight_decay, options.batch_size) == ("sgd", 0.01, 1e-4, 256)
    assert (options.head_schedule, options.epochs, options.scheduler) == ("head-by-head", 3, "constant")


def test_the_other_tools_take_the_recipe(backbone, exits):
    recipe = dl.ExitHeads(backbone=backbone, head_schedule="head-by-head", new_classifier=True)
    assert dl.find_lr(recipe, steps=10).table["loss"].notna().all()
    assert dl.check(recipe)["train/classifier_loss"] == pytest.approx(
        functional.cross_entropy(torch.zeros(10), torch.tensor(0))
    )
    assert "split_seed=3" in str(dl.inspect_data(recipe))
    table = dl.parameter_table(exits)
    assert table["trains"].tolist() == table.index.str.startswith("heads.").tolist()
    warm = dl.fit(dl.ExitHeads(backbone=backbone, init_from=exits, steps=1, lr=1e-9), out="warm")
    assert torch.allclose(weights(warm)["heads.0.token.weight"], weights(exits, "best")["heads.0.token.weight"])


def test_what_would_mislead_is_refused_or_warned_of(backbone):
    with pytest.raises(dl.InputError, match=r"backbone has weights.*trained on 1.. of the \d+ validation images"):
        dl.fit(dl.ExitHeads(backbone=backbone, split_seed=0))
    with pytest.warns(UserWarning, match="only 2 of the 3 heads"):
        dl.ExitHeads(backbone=backbone, head_schedule="head-by-head", epochs=2).plan()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "needs a backbone"),
        ({"backbone": "resnet18"}, "is a ResNet, not a ViT"),
        ({"backbone": "convnet"}, "is a ConvNet, not a ViT"),
        ({"backbone": "vit_tiny_patch16_22"}, "no model.*vit_tiny_patch16_224"),
        ({"backbone": "runs/gone"}, "does not exist"),
        ({"backbone": "weights.pt"}, "Name their ViT with model"),
        ({"backbone": "weights.pt", **VIT}, "backbone does not fit this model"),
        ({**VIT, "pretrained": False, "data": None}, "needs data"),
        ({**VIT, "pretrained": False, "epochs": 1, "classifier_steps": 50}, "leaves none for the heads"),
        ({"model": VIT["model"], "model_args": {"depth": 1}}, "single block"),
        ({"model": VIT["model"], "model_args": {"class_token": False, "global_pool": "avg"}}, "no class token"),
    ],
)
def test_mistakes_are_refused_at_launch(options, cause):
    torch.save({"weight": torch.zeros(1)}, "weights.pt")
    with pytest.raises(dl.InputError, match=cause):
        dl.ExitHeads(**{"data": "digits"} | options).plan()


def test_the_run_of_a_convnet_is_refused(digits_run):
    with pytest.raises(dl.InputError, match="not a ViT"):
        dl.ExitHeads(backbone=digits_run).plan()
