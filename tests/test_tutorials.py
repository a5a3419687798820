"""The tutorials that train for minutes, in a real kernel and with short runs."""

import re

import nbformat
import pytest
import timm
from helpers import PROJECT, unavailable
from nbclient import NotebookClient

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", ["imbalance", "transfer", "exit_heads", "diffusion", "synthetic", "spiking"])
def test_a_tutorial_runs_and_draws_its_pictures(name, fashion_root, tmp_path):
    try:
        timm.create_model("resnet18.a1_in1k", pretrained=name == "transfer")
    except Exception as error:
        unavailable(f"needs timm/resnet18.a1_in1k from the model hub: {error}")
    (tmp_path / "data").symlink_to(fashion_root)
    notebook = nbformat.read(PROJECT / f"nbs/tutorials/{name}.ipynb", as_version=4)
    for cell in notebook.cells:
        cell.source = re.sub(r"\bsteps=\d+", "steps=10", cell.source).replace("(0, 1, 2)", "(0,)")
        cell.source = re.sub(r"(samples|\.sample)([=(])\d+", r"\1\g<2>10", cell.source)
    NotebookClient(notebook, timeout=500).execute()
    assert (
        sum("image/png" in output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", [])) >= 3
    )
