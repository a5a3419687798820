"""The tutorials that train for minutes, in a real kernel and with short runs on little data."""

import re

import nbformat
import pytest
import timm
from helpers import PROJECT, unavailable
from nbclient import NotebookClient

pytestmark = pytest.mark.slow
SMALLER = [
    (r"\bsteps=\d+", "steps=3"),
    (r"(find_lr.*steps=)\d+", r"\g<1>10"),  # a curve needs some points
    (r"(samples|\.sample)([=(])\d+", r"\1\g<2>10"),
    (r"\bsampling_steps=\d+", "sampling_steps=2"),
    (r"\bbootstrap=\d+", "bootstrap=20"),
    (r"\bstudy\.report\(", "study.report(bootstrap=20, "),
    (r"\bfolds=\d+", "folds=2"),
    (r"\btrials=\d+", "trials=2"),
    (r"\[:750\]", "[:60]"),
    (r"\[:4000\]", "[:200]"),
    (r"\bscenes=\d+", "scenes=12"),
    (r'(make_gauges\("[\w/]+", )\d+', r"\g<1>40"),
    (r"\(0, 1, 2\)", "(0,)"),
    (r"\(3, 10\)", "(3,)"),
]


@pytest.fixture(scope="module")
def small_fashion_root(fashion_root, tmp_path_factory):
    """The first tenth of each file. With runs this short, scoring the whole set would be most of the time."""
    root = tmp_path_factory.mktemp("small")
    (root / "FashionMNIST/raw").mkdir(parents=True)
    for file in (fashion_root / "FashionMNIST/raw").iterdir():
        whole = file.read_bytes()
        header = 16 if "images" in file.name else 8  # its second word is the count
        count = int.from_bytes(whole[4:8]) // 10
        end = header + (len(whole) - header) // 10
        (root / "FashionMNIST/raw" / file.name).write_bytes(whole[:4] + count.to_bytes(4) + whole[8:end])
    return root


@pytest.mark.parametrize(
    "name",
    [
        "imbalance",
        "study",
        "transfer",
        "exit_heads",
        "diffusion",
        "synthetic",
        "spiking",
        "segmentation",
        "few_masks",
        "own_target",
        "tuning",
    ],
)
def test_a_tutorial_runs_and_draws_its_pictures(name, small_fashion_root, tmp_path):
    try:
        timm.create_model("resnet18.a1_in1k", pretrained=name == "transfer")
    except Exception as error:
        unavailable(f"needs timm/resnet18.a1_in1k from the model hub: {error}")
    (tmp_path / "data").symlink_to(small_fashion_root)
    notebook = nbformat.read(PROJECT / f"nbs/tutorials/{name}.ipynb", as_version=4)
    for cell in notebook.cells:
        for pattern, less in SMALLER:
            cell.source = re.sub(pattern, less, cell.source)
    NotebookClient(notebook, timeout=500).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    pictures = sum("image/png" in output.get("data", {}) for output in outputs)
    assert pictures >= {"synthetic": 2, "own_target": 1, "tuning": 1}.get(name, 3)  # those pages have mostly tables
