"""Every recipe on the pretend device, for test_pretend.py. Writes each case's problem, or null, to found.json."""

import json
import traceback
from pathlib import Path

import pytest
import torch
from lives import LIVES, Accelerator

from benchmarks import operations
from tools.pretend_device import DEVICE, counting, pretending


def planted_mistakes(on):
    there = torch.ones(3, device=DEVICE)
    with pytest.raises(RuntimeError, match="same device"):
        there + torch.ones(3)
    with counting() as tally:
        (there * 2).sum()
        assert not tally.waits
        there.sum().item(), there.cpu(), there[there > 0], torch.ones(3).to(DEVICE)
    assert len(tally.waits) == 4


if __name__ == "__main__":
    found = {}
    for case in [planted_mistakes, *LIVES]:
        try:
            with pretending():
                found[case.__name__] = case(Accelerator(DEVICE, counting))
        except Exception:
            found[case.__name__] = traceback.format_exc()
    recipes = operations.recipes()
    for name in ("fastnet, shift and flip", "ResNet-18, imagenet"):
        found[name] = operations.count_step(recipes[name])["rest"]
    Path("found.json").write_text(json.dumps(found))
