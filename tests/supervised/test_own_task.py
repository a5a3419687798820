"""`task=`: a subclass of a recipe's task, with a loss of its own."""

import copy
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import TINY_UNET, code_on, everything, make_images, run_cells, run_page, same_weights, stopped_at, weights
from PIL import Image
from torch import nn
from torch.nn import functional

import dltoolkit as dl
from dltoolkit.runs.status import read_status

SGD = {"optimizer": "sgd", "lr": 0.05, "scheduler": "constant", "warmup": 0, "weight_decay": 0}


class Net(nn.Module):
    """It has a second head of the same width, defined and called after the first."""

    def __init__(self, num_classes, returns="tuple"):
        super().__init__()
        self.body = nn.Sequential(nn.Flatten(), nn.Linear(64, 12), nn.ReLU(inplace=True))
        self.head = nn.Linear(12, num_classes)
        self.aux = nn.Linear(64, num_classes)
        self.returns = returns

    def forward(self, images):
        scores, aux = self.head(self.body(images)), self.aux(images.flatten(1))
        return (scores, aux) if self.returns == "tuple" else {"aux": aux, self.returns: scores}


class Everything(dl.ClassifyTask):
    layers = ("body.1",)

    def loss_terms(self, forward):
        return {
            "main": forward.losses,
            "aux": functional.cross_entropy(forward.outputs[1], forward.targets, reduction="none"),
            "features": forward.features.square(),
            "hidden": forward.layers["body.1"].abs(),
        }


def pairs(count=16):
    generator = torch.Generator().manual_seed(0)
    return torch.randn(count, 1, 8, 8, generator=generator), torch.arange(count) % 3


@pytest.mark.parametrize("more", [{}, {"micro_batch_size": 5}])
def test_a_step_and_its_logged_terms_are_those_of_a_plain_loop(more):
    images, labels = pairs()
    model = Net(3)
    recipe = dl.Classify(data=pairs(), val_data=pairs(6), model=model, task=Everything, steps=1, **SGD, **more)
    run = dl.fit(recipe.replace(optimizer_args={"momentum": 0, "nesterov": False}))

    hidden = model.body[1](images.flatten(1))
    terms = {
        "main": functional.cross_entropy(model.head(hidden.relu()), labels),
        "aux": functional.cross_entropy(model.aux(images.flatten(1)), labels),
        "features": hidden.relu().square().mean(),
        "hidden": hidden.abs().mean(),
    }
    sum(terms.values()).backward()
    torch.optim.SGD(model.parameters(), lr=0.05).step()
    torch.testing.assert_close(weights(run), model.state_dict())
    row = run.history().iloc[-1]
    assert [row[f"train/{name}"] for name in terms] == pytest.approx([term.item() for term in terms.values()], rel=1e-5)


class Same(dl.ClassifyTask):
    def loss_terms(self, forward):
        return {"same": forward.losses}


@pytest.mark.parametrize("options", [{"mixup": 0.5, "class_weights": [1, 5, 0]}, {"l2_to_0": "head=0.1"}, "labels"])
def test_the_recipe_s_own_loss_as_a_term_changes_nothing(options):
    images, labels = pairs(40)
    if options == "labels":
        options, labels = {}, torch.randint(-1, 2, (40, 3), generator=torch.Generator().manual_seed(0))
    data = {"data": (images, labels), "val_data": (images[:9] + 1, labels[:9])}
    recipe = dl.Classify(**data, model=Net, batch_size=8, steps=6, **SGD, **options)
    plain, own = dl.fit(recipe), dl.fit(recipe.replace(task=Same))
    torch.testing.assert_close(weights(own), weights(plain))
    assert own.history()["train/loss"].tolist() == pytest.approx(plain.history()["train/loss"].tolist(), rel=1e-5)
    assert read_status(own.path).monitor == read_status(plain.path).monitor


@pytest.mark.parametrize("returns", ["tuple", "logits", "out"])
def test_a_model_of_several_outputs_is_scored_predicted_and_exported_by_its_scores(returns):
    import onnxruntime

    trained = dl.load(dl.fit(dl.Classify(data="digits", model=Net, model_args={"returns": returns}, steps=5)))
    image = Image.fromarray(np.random.default_rng(0).integers(0, 255, (8, 8), dtype=np.uint8))
    expected = trained.model.head(trained.model.body(trained.preprocess(image)[None])).softmax(1).detach()
    assert trained.predict([image]).iloc[0, -10:].tolist() == pytest.approx(expected[0].tolist(), abs=1e-6)
    if returns != "out":
        session = onnxruntime.InferenceSession(trained.export("model.onnx"))
        pixels = trained.preprocess(image, normalize=False)[None].numpy()
        np.testing.assert_allclose(session.run(None, {session.get_inputs()[0].name: pixels})[0], expected, atol=1e-5)


def with_feature_term(base):
    class Own(base):
        def setup(self, weight):
            self.weight = weight

        def loss_terms(self, forward):
            assert (
                forward.scores.shape[2:] == forward.targets.shape[-2:] or forward.scores.shape == forward.targets.shape
            )
            return {"main": forward.losses, "features": self.weight * forward.features.square()}

    return {"task": Own, "task_args": {"weight": 0.5}}


def other_recipe(name):
    make_images(Path("set"), {"images": 12}, size=(32, 32))
    if name == "regress":
        pd.DataFrame({"path": [f"set/images/{n}.png" for n in range(12)], "size": range(12)}).to_csv(
            "t.csv", index=False
        )
        return dl.Regress(data="t.csv", label_columns="size", steps=3), dl.RegressTask
    if name == "diffusion":
        return dl.Diffusion(data="digits", steps=3, max_val_steps=1, **TINY_UNET), dl.DiffusionTask
    Path("set/masks").mkdir()
    for n in range(12):
        Image.fromarray((np.arange(32 * 32).reshape(32, 32) > 60 * n + 50).astype(np.uint8)).save(f"set/masks/{n}.png")
    return dl.Segment(data="set", backbone="resnet10t", pretrained=False, steps=3, precision="fp32"), dl.SegmentTask


@pytest.mark.parametrize("name", ["regress", "segment", "diffusion"])
def test_the_other_recipes_take_a_task_too(name):
    recipe, base = other_recipe(name)
    run, plain = dl.fit(recipe.replace(**with_feature_term(base))), dl.fit(recipe)
    history = run.history()
    assert history["train/main"].iloc[0] == pytest.approx(plain.history()["train/loss"].iloc[0], rel=1e-5)
    np.testing.assert_allclose(history["train/loss"], history["train/main"] + history["train/features"], rtol=1e-5)
    assert history["train/features"].gt(0).all() and not same_weights(weights(run), weights(plain))
    assert dl.load(run, checkpoint="last").evaluate()["n"] > 0


class Taught(dl.ClassifyTask):
    def setup(self, teacher):
        self.teacher = dl.load(teacher, device="cpu").model

    def loss_terms(self, forward):
        return {"teacher": (forward.scores - self.teacher(forward.inputs)).square()}


def test_a_teacher_stays_as_it_is_and_is_part_of_the_run():
    dl.fit(dl.Classify(data="digits", steps=3), out="teacher")
    recipe = dl.Classify(data="digits", steps=3, task=Taught, task_args={"teacher": dl.Run("teacher")})
    run = dl.fit(recipe, out="student")
    taught_by = weights("teacher", "best")
    assert same_weights(dl.load(run).task.teacher.state_dict(), taught_by)
    assert "our own Taught in training" in (methods := dl.load(run).methods()) and str(Path.cwd()) not in methods

    dl.fit(dl.Classify(data="digits", steps=4), out="teacher", if_exists="overwrite")
    with pytest.raises(dl.InputError, match=r"task_args\.teacher has changed"):
        dl.fit(recipe, out="student")
    onward = dl.fit(recipe.replace(init_from="student"))
    assert same_weights(dl.load(onward).task.teacher.state_dict(), weights("teacher", "best"))
    shutil.rmtree("teacher")
    assert same_weights(dl.load(run).task.teacher.state_dict(), taught_by)
    run.delete()
    assert not Path("student").exists()


class TaughtByMany(dl.ClassifyTask):
    def setup(self, teachers):
        loaded = [dl.load(each, device="cpu").model for each in teachers]
        self.all = nn.ModuleList(
            [nn.Sequential(nn.Upsample(8), loaded[0]), loaded[1], copy.deepcopy(self.model).eval()]
        )
        self.scale = nn.Linear(1, 1)

    def loss_terms(self, forward):
        return {
            "teachers": self.scale(
                sum((forward.scores - each(forward.inputs)).square() for each in self.all)[..., None]
            )
        }


def test_teachers_in_containers_and_a_copy_of_the_starting_model_stay_as_they_are():
    runs = [dl.fit(dl.Classify(data="digits", steps=2, seed=seed)) for seed in range(3)]
    recipe = dl.Classify(data="digits", steps=3, task=TaughtByMany, task_args={"teachers": runs[:2]}, init_from=runs[2])
    run = dl.fit(recipe)
    expected = [weights(each, "best") for each in runs]
    runs[0].delete()
    first, *others = dl.load(run).task.all
    assert all(same_weights(each.state_dict(), own) for each, own in zip([first[1], *others], expected, strict=True))
    table = dl.parameter_table(run)
    assert table.loc["scale.weight", "trains"] and not table.filter(like="all.", axis=0)["trains"].any()


def test_a_teacher_that_saw_the_validation_images_is_refused_and_one_of_another_scale_is_named():
    make_images(Path("photos"), {"a": 30, "b": 30})
    dl.fit(dl.Classify(data="photos", steps=1), out="teacher")
    recipe = dl.Classify(data="photos", steps=1, task=Taught, task_args={"teacher": "teacher"})
    with pytest.raises(dl.InputError, match=r"task_args\.teacher has weights from .* validation images"):
        dl.fit(recipe.replace(split_seed=5))
    with pytest.warns(UserWarning, match=r"task_args\.teacher has the mean \[0\.5.*not \[0\.1"):
        dl.fit(recipe.replace(mean=0.1))


def returning(terms, **attributes):
    return type("Own", (dl.ClassifyTask,), {"loss_terms": lambda self, forward: terms(forward), **attributes})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": dl.Task}, "subclass of the recipe's task"),
        ({"task": with_feature_term(dl.RegressTask)["task"]}, "needs a subclass of dl.ClassifyTask"),
        ({"task": Same, "task_args": {"weight": 1}}, "Same.setup cannot be called"),
        ({"task_args": {"weight": 1}}, "task is not set"),
        ({"task": returning(lambda forward: forward.losses)}, "should return a dict"),
        ({"task": returning(lambda forward: {"rows": forward.scores.mean(0)})}, r"'rows' has the shape \[10\]"),
        ({"task": returning(dict, layers=["haed"]), "model": Net}, "Did you mean 'head'"),
        ({"task": returning(dict, setup=lambda self: setattr(self, "model", Net(10)))}, "replaces self.model"),
        ({"model": Net, "model_args": {"returns": "classes"}}, "returns 'aux', 'classes'. Call its scores"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(dl.InputError, match=message):
        dl.check(dl.Classify(data="digits", **options))


def test_a_resume_is_exact_with_the_terms_curves(monkeypatch):
    recipe = dl.Classify(data="digits", model=Net, task=Everything, steps=12, log_every=2)
    whole, broken = dl.fit(recipe), stopped_at(4, recipe, "broken", monkeypatch)
    assert broken.status == "stopped"
    dl.fit(recipe, out="broken", if_exists="resume")
    assert same_weights(everything(broken), everything(whole))
    assert broken.history()["train/aux"].tolist() == whole.history()["train/aux"].tolist()


class Enough(dl.Observer):
    def __init__(self, step):
        self.step = step

    def started(self, progress, monitor, best):
        self.progress = progress

    def wants_stop(self):
        return hasattr(self, "progress") and self.progress.step >= self.step


@pytest.mark.parametrize(("step", "eval_every"), [(3, 1000), (6, 6)])
def test_a_run_that_an_observer_ends_is_scored_and_finished(step, eval_every):
    run = dl.fit(dl.Classify(data="digits", steps=1000, eval_every=eval_every, observers=Enough(step)))
    status = read_status(run.path)
    assert (run.status, status.reason) == ("finished", "It finished early, as Enough asked.")
    assert step <= status.step < 1000 and (eval_every > step or status.step == step)
    assert run.history().dropna(subset="val/accuracy")["step"].tolist() == [status.step] == [dl.load(run).step]


@pytest.fixture(scope="module")
def page():
    return "\n".join(code_on("how-to/change_one_thing"))


class StopOnce(dl.Observer):
    """Asks for a stop through the run's folder, as a user would."""

    def __init__(self, out):
        self.out = str(Path(out).resolve())

    def logged(self, row):
        if row["step"] == 2 and Path(self.out).name == "broken":
            Path(self.out, "logs", "1.stop").touch()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["with_centers", "student", "lora", "with_age"])
def test_each_change_on_the_page_trains_on_two_processes_resumes_exactly_and_has_a_report(page, name):
    recipe = run_cells(page)[name].replace(log_every=1)
    whole = dl.launch(recipe, nproc=2, devices="cpu", out="whole").wait()
    broken = dl.launch(recipe.replace(observers=StopOnce("broken")), nproc=2, devices="cpu", out="broken").wait()
    assert broken.status == "stopped" and read_status(broken.path).step < read_status(whole.path).step
    broken.resume().wait()
    first, second = (dl.load(run, checkpoint="last") for run in (whole, broken))
    assert same_weights(first.task.state_dict(), second.task.state_dict())
    assert first.report().scores["accuracy"] == pytest.approx(whole.history()["val/accuracy"].iloc[-1])
    if name == "lora":
        sizes = {file.name[:4]: file.stat().st_size for file in whole.path.glob("checkpoints/*")}
        assert sizes["best"] < sizes["last"] < sizes["froz"] / 10


@pytest.mark.slow
def test_the_page_s_observer_and_sweep_and_a_cross_validation():
    cells = run_page("how-to/change_one_thing")
    run = dl.fit(cells["until_good"])
    assert run.status == "finished" and (run.history()["val/accuracy"].dropna() >= 0.9).sum() == 1
    quick = cells["with_centers"].replace(epochs=None, steps=2)
    zero, one = dl.sweep(quick, {"task_args.weight": [0, 1]}).wait().runs
    assert zero.history()["train/center"].eq(0).all() and one.history()["train/center"].gt(0).all()
    assert dl.cross_validate(quick, folds=2).wait().report().scores["n"] > 1000
