"""A set shaped like CheXpert, whose "findings" are the Fashion-MNIST items tiled into each image."""

import numpy as np
import pandas as pd
from PIL import Image

from dltoolkit.data.named import load_part

HEADER = (
    "Path,Sex,Age,Frontal/Lateral,AP/PA,No Finding,Enlarged Cardiomediastinum,Cardiomegaly,Lung Opacity,Lung Lesion,"
    "Edema,Consolidation,Pneumonia,Atelectasis,Pneumothorax,Pleural Effusion,Pleural Other,Fracture,Support Devices"
)
KINDS = {"Cardiomegaly": 0, "Edema": 1, "Consolidation": 8, "Atelectasis": 9, "Pleural Effusion": 3, "Fracture": 5}
FIVE = list(KINDS)[:5]


def make_chest(folder, fashion_root, rows=4000):
    """train.csv has blanks and -1s. valid.csv has 234 rows, from the test images, and no positive Fracture."""
    folder, generator = folder / "CheXpert-v1.0-small", np.random.default_rng(0)
    for split, part, count, first in [("train", "train", rows, 1), ("valid", "test", 234, 64541)]:
        items, table = load_part("fashion-mnist", part, str(fashion_root)), []
        kinds = [name for name in KINDS if split == "train" or name != "Fracture"]
        members = {name: np.flatnonzero(np.array(items.labels) == KINDS[name]) for name in kinds}
        for row in range(count):
            present, tiles = (
                generator.choice(kinds, generator.integers(0, 4), replace=False),
                np.zeros((4, 28, 28), "u1"),
            )
            for name, place in zip(present, generator.permutation(4), strict=False):
                tiles[place] = items.images[generator.choice(members[name]), 0]
            path = f"{split}/patient{first + row // 3:05d}/study{row % 3 + 1}/view1_frontal.jpg"
            (folder / path).parent.mkdir(parents=True)
            Image.fromarray(np.block([[*tiles[:2]], [*tiles[2:]]])).save(folder / path, quality=95)
            labels = {name: float(name in present) for name in KINDS}
            for name, luck in zip(KINDS, generator.random(6), strict=True) if split == "train" else []:
                labels[name] = -1.0 if luck < 0.03 else None if luck > 0.5 and name not in present else labels[name]
            table.append({"Path": f"{folder.name}/{path}", "Sex": "Male", "Age": 50 + row % 30, **labels})
        frame = pd.DataFrame(table, columns=HEADER.split(",")).assign(**{"Frontal/Lateral": "Frontal", "AP/PA": "AP"})
        frame.to_csv(folder / f"{split}.csv", index=False)
    return folder
