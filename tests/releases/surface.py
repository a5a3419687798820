"""All that a user's program may rely on, as a set of facts for each name."""

import argparse
import dis
import inspect
import itertools
import json
import re
import typing
from pathlib import Path

from clinic import fitted_folds
from helpers import TINY_UNET, make_images
from safetensors import safe_open
from scenes import make_scenes, tiny_segmenter

import dltoolkit as dl
from dltoolkit.api.profiling import Profile
from dltoolkit.cli.parser import make_parser
from dltoolkit.data.named import load_part
from dltoolkit.options.generative import FidOptions, GuidingOptions, SamplingOptions
from dltoolkit.options.training import TrainingOptions
from dltoolkit.recipes.recipe import BaseRecipe
from dltoolkit.runs.sampling import SamplingJob
from dltoolkit.training.evaluation import Evaluation
from dltoolkit.training.extending import ForwardPass
from dltoolkit.training.task import Progress


def default_of(value):
    return value.__name__ if callable(value) else repr(value)


def arguments(function):
    """A new argument adds a fact. One that is renamed, moved, required or given another default loses one."""
    given = [each for name, each in inspect.signature(function).parameters.items() if name != "self"]
    required = [each.name for each in given if each.default is each.empty and "VAR" not in each.kind.name]
    yield f"needs ({', '.join(required)})"
    for place, each in enumerate(given):
        name = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, each.name)
        default = "" if each.default is each.empty else f"={default_of(each.default)}"
        yield (f"{place}: " if "POSITIONAL" in each.kind.name else "") + name + default


def choices(annotation):
    parts = typing.get_args(annotation)
    return (
        parts if typing.get_origin(annotation) is typing.Literal else [each for part in parts for each in choices(part)]
    )


def options(kind):
    for name, field in kind.model_fields.items():
        yield name if field.is_required() else f"{name}={field.default!r}"
        yield from (f"{name} takes {choice!r}" for choice in choices(field.annotation))


def assigned(classes):
    made_by = [vars(kind)["__init__"].__code__ for kind in classes if "__init__" in vars(kind)]
    pairs = (pair for code in made_by for pair in itertools.pairwise(dis.get_instructions(code)))
    stores = ((owner.argval, step.argval) for owner, step in pairs if step.opname == "STORE_ATTR")
    # From Python 3.13, one instruction may load both the value and its owner.
    return [name for owner, name in stores if (owner[-1] if isinstance(owner, tuple) else owner) == "self"]


def members(name, thing):
    """The public members of a class or an object, without those that it has from torch."""
    ours = [
        base for base in (thing if isinstance(thing, type) else type(thing)).__mro__ if "dltoolkit" in base.__module__
    ]
    declared = {key for base in ours for key in (*vars(base), *inspect.get_annotations(base))}
    declared |= set(assigned(ours) if isinstance(thing, type) else vars(thing))
    is_recipe = BaseRecipe in ours
    public = {key for key in declared if key[0] != "_" and not (is_recipe and key not in dir(thing))}
    yield f"{name} members", public
    for key in public:
        if inspect.isroutine(method := getattr(thing, key, None)) and callable(method):
            yield f"{name}.{key}", arguments(method)


def names():
    for module, prefix in [
        (dl, "dl"),
        *((getattr(dl, each), f"dl.{each}") for each in ("data", "diffusion", "metrics")),
    ]:
        yield prefix, module.__all__
        for name in module.__all__:
            thing = getattr(module, name)
            if hasattr(thing, "loss_terms"):  # the recipe makes it, and the guide shows a subclass only these
                yield f"{prefix}.{name} members", {"setup", "loss_terms", "layers"} & set(dir(thing))
                yield f"{prefix}.{name}.loss_terms", arguments(thing.loss_terms)
                continue
            if isinstance(thing, type):
                yield from members(f"{prefix}.{name}", thing)
            if isinstance(thing, type) and issubclass(thing, BaseRecipe):
                yield f"{prefix}.{name}", options(thing)
            elif not (isinstance(thing, type) and issubclass(thing, Exception)):
                yield f"{prefix}.{name}", arguments(thing)
    for name, kind in [
        ("dl.Trainer", TrainingOptions),
        ("dl.fid", FidOptions),
        ("sample", SamplingOptions),
        ("sample guide", GuidingOptions),
    ]:
        yield f"{name} options", options(kind)
    for kind in (Progress, Evaluation, ForwardPass, Profile):
        yield from members(kind.__name__, kind)


def commands(parser):
    flags = []
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for inner in action.choices.values():
                yield from commands(inner)
        else:
            flags += action.option_strings or [action.metavar]
            flags += [f"{action.dest} takes {choice}" for choice in action.choices or ()]
    yield re.sub(r" \[.*", "", parser.prog), flags


def keys(value, above=""):
    for key, item in value.items() if isinstance(value, dict) else ():
        yield (path := f"{above}{key}")
        yield from keys(item[0] if isinstance(item, list) and item else item, f"{path}.")


def results(folder):
    """The members, keys and columns of what real runs give."""

    def trained(recipe):
        return dl.load(dl.fit(recipe.replace(steps=2), devices="cpu"), device="cpu")

    photos, digits = make_images(folder / "photos", {"a": 10, "b": 10}), load_part("digits", "test", None).images[:8]
    Path("labels.csv").write_text("path,x,y\n" + "".join(f"photos/a/{n}.png,{n % 2},{n // 5}\n" for n in range(10)))
    vit = {"model": "vit_tiny_patch16_224", "model_args": {"depth": 2, "patch_size": 8, "embed_dim": 24}}
    classifier, labeller = trained(dl.Classify(data=photos, **vit)), trained(dl.Classify(data="labels.csv"))
    exits, diffusion = trained(dl.ExitHeads(backbone=classifier.run)), trained(dl.Diffusion(data=photos, **TINY_UNET))
    spiking = trained(dl.SpikingDiffusion(data=digits.repeat(3, 1, 1, 1), **TINY_UNET))
    autoencoder, guide = (
        trained(dl.Autoencoder(data=photos, width=8)),
        trained(dl.Guide(diffusion=diffusion.run, width=8)),
    )
    models = {"classify": classifier, "multi-label": labeller, "exit-heads": exits, "diffusion": diffusion}
    for name, model in (models | {"spiking": spiking, "autoencoder": autoencoder, "guide": guide}).items():
        yield from members(f"loaded {name}", model)
        yield f"{name} evaluate keys", keys(model.evaluate())
        yield f"{name} history columns", model.run.history()
        yield f"{name} config keys", model.run.config
        if hasattr(model, "predict"):
            yield from members(f"{name} report", report := model.report(bootstrap=20))
            yield f"{name} report keys", keys(json.loads(report.to_json()))
            yield f"{name} report columns", report.table
            yield f"{name} worst columns", report.worst()
            yield f"{name} predict columns", model.predict(digits)
            yield f"{name} predictions columns", model.run.predictions()
    segmenter = trained(dl.Segment(data=make_scenes(folder / "scenes"), model=tiny_segmenter))
    for name, model in {
        "segment": segmenter,
        "regress": trained(dl.Regress(data="labels.csv", label_columns="y")),
    }.items():
        yield from members(f"loaded {name}", model)
        yield from members(f"{name} report", report := model.report())
        yield f"{name} report keys", keys(json.loads(report.to_json()))
        yield f"{name} report columns", report.table
        yield f"{name} worst columns", report.worst()
        yield f"{name} predict columns", model.predict(digits)
        yield f"{name} predictions columns", model.run.predictions()
    study = fitted_folds(dl.Classify(data=photos, steps=2), folder / "study", folds=2)
    yield from members("study report", report := study.report(bootstrap=20))
    yield "study report keys", keys(json.loads(report.to_json()))
    yield "study folds columns", report.folds
    yield "study predictions columns", study.predictions()
    yield "test columns", dl.compare(classifier.run, exits.run).test("auroc")
    yield from members("subgroups", labeller.report().by("x"))
    yield from members("ensemble", dl.load(study))
    yield from members("explanation", classifier.explain(digits))
    yield from members("interpolation", dl.interpolate(classifier.run, classifier.run, points=2))
    yield from members("data report", inspected := dl.inspect_data(photos))
    yield from members("comparison", comparison := dl.compare(classifier.run, labeller.run))
    yield from members("lr search", search := dl.find_lr(dl.Classify(data=photos), steps=10))
    yield from members("samples", diffusion.sample(2))
    yield from members("sampling job", SamplingJob)
    yield from members("current job", dl.current_job())
    yield "data keys", keys(json.loads(inspected.to_json()))
    yield "data problems columns", inspected.problems
    yield "comparison columns", comparison.scores
    yield "lr search columns", search.table
    yield "parameter_table columns", dl.parameter_table(classifier.run)
    yield "cost columns", spiking.cost(2)
    yield "fid keys", keys(dl.fid(diffusion, photos, n=4, kid=True, extractor=classifier.run))
    diffusion.save_samples(4, "drawn", guide=guide.run)
    yield "select columns", dl.select("drawn", classifier=classifier.run, out="selected")
    yield "status keys", json.loads((classifier.run.path / "status.json").read_text())
    with safe_open(classifier.export("model.safetensors"), "pt") as file:
        yield "export keys", keys(json.loads(file.metadata()["dltoolkit"]))


def surface(folder):
    return {name: set(facts) for part in (names(), commands(make_parser()), results(folder)) for name, facts in part}
