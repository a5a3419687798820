"""How soon a search reaches the best validation score of a 30-point grid.

The search gets ranges with the grid's own ends, the same recipe, the same seed and as many jobs at a time. It is
stopped once a finished trial is as good as the grid's best, or at half of the grid's time. Both times are from the
call, with a standby ready and the image cache filled.
"""

import argparse
import tempfile
import time
from contextlib import chdir
from pathlib import Path

import dltoolkit as dl

JOBS = 2
DECAYS = [0.005, 0.05, 0.5]


def solar(folder: str) -> tuple[dl.Classify, dict[str, list]]:
    model = {"model": "mobilenetv4_conv_small.e2400_r224_in1k", "image_size": 96, "resize": "squeeze"}
    recipe = dl.Classify(data=f"{folder}/train", **model, head_first=False, epochs=4, val_fraction=0.25)
    return recipe, {"lr": [1e-5, 3e-5, 1e-4, 3e-4, 1e-3], "weight_decay": DECAYS, "augment": ["none", "shift"]}


def fashion(root: str) -> tuple[dl.Classify, dict[str, list]]:
    length = {"steps": 250, "eval_every": 50, "val_fraction": 0.03}
    recipe = dl.Classify(data="fashion-mnist", data_root=root, model_args={"widths": [8, 16, 32]}, **length)
    return recipe, {"lr": [3e-4, 1e-3, 3e-3, 1e-2, 3e-2], "weight_decay": DECAYS, "label_smoothing": [0.0, 0.2]}


def as_space(grid: dict[str, list]) -> dict[str, tuple | list]:
    def between(values: list) -> tuple | list:
        if isinstance(values[0], str):
            return values
        return (values[0], values[-1], "log") if values[0] else (values[0], values[-1])

    return {name: between(values) for name, values in grid.items()}


def compare(recipe: dl.Classify, grid: dict[str, list]) -> str:
    dl.sweep(recipe.replace(max_steps_per_epoch=1, epochs=1, steps=None), {"seed": [0]}, max_jobs=JOBS).wait()
    began = time.perf_counter()
    scores = dl.sweep(recipe, grid, max_jobs=JOBS).wait().leaderboard()["mean"]
    whole = time.perf_counter() - began

    began = time.perf_counter()
    search = dl.tune(recipe, as_space(grid), trials=1000, max_jobs=JOBS)
    best = by_a_third = 0.0
    while best < scores[0] and (share := (time.perf_counter() - began) / whole) < 0.5:
        time.sleep(0.5)
        winner = search._search().winner
        best = winner.score if winner else 0.0
        by_a_third = best if share <= 1 / 3 else by_a_third
    outcome = f"reached it in {share:.2f} of that time" if best >= scores[0] else "had not reached it in half"
    tally = search._search().tally()
    search.stop(force=True)
    return (
        f"the grid's best is {scores[0]:.4f} (median {scores.median():.4f}), in {whole:.0f} s. The search {outcome}, "
        f"with {by_a_third:.4f} by a third and {best:.4f} at its end ({tally})."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--solar", type=lambda path: str(Path(path).resolve()), help="The folder that holds train/.")
    parser.add_argument("--data-root", type=lambda path: str(Path(path).resolve()), help="Where Fashion-MNIST is.")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    given = parser.parse_args()
    for seed in given.seeds:
        for case, place in [(fashion, given.data_root), (solar, given.solar)]:
            if place:
                recipe, grid = case(place)
                with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch, chdir(scratch):
                    print(f"{case.__name__}, seed {seed}: {compare(recipe.replace(seed=seed), grid)}", flush=True)
