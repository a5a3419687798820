"""A small label table with patients and sites, and cross-validations of it that train in this process."""

import json

import numpy as np
import pandas as pd
from PIL import Image

import dltoolkit as dl

CLASSES = ["50%", "R&D", "a_b"]


def make_clinic(folder, patients=48, noise=50):
    """Two images of each patient. A class, or a finding, is a brighter colour; the age is in the brightness too."""
    generator, rows = np.random.default_rng(0), []
    folder.mkdir(parents=True)
    for patient in range(patients):
        label = patient % 3
        for view in range(2):
            pixels = generator.normal(100, 20, (8, 8, 3)) + generator.normal(0, noise / 3, 3)
            pixels[..., label] += 40
            Image.fromarray(pixels.clip(0, 255).astype("uint8")).save(folder / f"{patient}-{view}.png")
            row = {"path": f"{patient}-{view}.png", "class": CLASSES[label], "sick": "yes" if label == 0 else "no"}
            row |= {"red": int(label == 0), "green": -1 if patient == 4 else int(label == 1), "age": pixels.mean()}
            row |= {"patient": f"p{patient}", "site": ["north", "=south"][patient % 2] if patient != 9 else None}
            rows.append(row | {"split": "test" if patient % 4 == 1 else "train"})
    pd.DataFrame(rows).to_csv(folder / "labels.csv", index=False)
    return folder / "labels.csv"


def clinic_recipe(table, *labels, kind=dl.Classify, **options):
    usual = {"model": "convnet", "steps": 8, "batch_size": 16, "group_column": "patient"}
    return kind(data=table, label_columns=list(labels), **usual | options)


def fitted_folds(recipe, out, seeds=(0,), folds=3):
    """What `dl.cross_validate` leaves, without the seconds that each of its processes takes to start."""
    entries = [
        {"name": f"{fold}-{seed}", "values": {"fold": fold, "seed": seed}} for fold in range(folds) for seed in seeds
    ]
    for entry in entries:
        dl.fit(recipe.replace(folds=folds, **entry["values"]), out=out / entry["name"], devices="cpu")
    (out / "sweep.json").write_text(json.dumps({"format": 1, "runs": entries, "options": {}, "checkpoint": "last"}))
    return dl.Sweep(out)
