"""Time and memory to read and split a CheXpert-shaped table, at its real size and at ten times that.

Each size runs in a fresh process. Finding the files is included; decoding them is not.
"""

import argparse
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

from dltoolkit.data.splits import find_splits, located
from dltoolkit.options.data import DataOptions

LABELS = ["Cardiomegaly", "Edema", "Consolidation", "Atelectasis", "Pleural Effusion", *"ABCDEFGHI"]
VIEWS = [f"study{study}/view{view}_frontal.jpg" for study in (1, 2) for view in (1, 2)]


def make_table(folder: Path, rows: int) -> Path:
    """Four rows to a patient. Each patient's folder is a link to one set of empty files, to spare the disk."""
    for view in VIEWS:
        (folder / "patient" / view).parent.mkdir(parents=True, exist_ok=True)
        (folder / "patient" / view).touch()
    (folder / "train").mkdir()
    for patient in range(-(-rows // 4)):
        (folder / f"train/patient{patient:06d}").symlink_to("../patient")
    paths = [f"{folder.name}/train/patient{row // 4:06d}/{VIEWS[row % 4]}" for row in range(rows)]
    marks = np.array(["", "", "1.0", "0.0", "-1.0"], object)[np.random.default_rng(0).integers(5, size=(14, rows))]
    about = {"Path": paths, "Sex": "Male", "Age": 50, "Frontal/Lateral": "Frontal", "AP/PA": "AP"}
    pd.DataFrame(about | dict(zip(LABELS, marks, strict=True))).to_csv(folder / "train.csv", index=False)
    return folder / "train.csv"


def measure(table: str) -> None:
    """Print the seconds taken, and the megabytes by which the peak of memory rose."""
    before, began = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    splits = find_splits(located(DataOptions(data=table)))
    seconds = time.perf_counter() - began
    assert len(splits.classes) == 14 and splits.samples["val"].groups
    print(seconds, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[224_000, 2_240_000])
    parser.add_argument("--make", help=argparse.SUPPRESS)
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.measure:
        measure(given.measure)
    elif given.make:  # in a process of its own, as a child starts from its parent's peak of memory
        make_table(Path(given.make), given.rows[0])
    else:
        for rows in given.rows:
            with tempfile.TemporaryDirectory() as scratch:
                subprocess.run([sys.executable, __file__, "--make", scratch, "--rows", str(rows)], check=True)
                command = [sys.executable, __file__, "--measure", f"{scratch}/train.csv"]
                runs = [subprocess.check_output(command, stderr=subprocess.DEVNULL).split() for _ in range(3)]
            seconds, megabytes = (statistics.median(map(float, column)) for column in zip(*runs, strict=True))
            print(f"{rows:>9,} rows: {seconds:5.1f} s, {megabytes:5.0f} MB", flush=True)


if __name__ == "__main__":
    main()
