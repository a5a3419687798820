"""Every recipe on a pretend accelerator, which refuses misplaced tensors and counts operations and waits."""

import json
import os
import subprocess
import sys

import pytest
from helpers import PROJECT
from lives import LIVES

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pretend")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(PROJECT), str(PROJECT / "tests")])}
    subprocess.run(
        [sys.executable, PROJECT / "tests/training/pretend_script.py"], cwd=folder, env=environment, check=True
    )
    return json.loads((folder / "found.json").read_text())


def test_the_device_finds_planted_mistakes(found):
    assert found["planted_mistakes"] is None


@pytest.mark.parametrize("case", [life.__name__ for life in LIVES])
def test_a_recipe_trains_resumes_and_is_used_with_no_misplaced_tensor_or_wait(found, case):
    assert found[case] is None, found[case]


def test_few_operations_lie_outside_the_model_and_the_optimiser(found):
    assert 0 < found["fastnet, shift and flip"] <= 32 and 0 < found["ResNet-18, imagenet"] <= 40
