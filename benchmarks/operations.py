"""Count the operations that one training step would launch on a GPU. Run as `python -m benchmarks.operations`."""

from collections import Counter
from typing import Any

import torch

import dltoolkit as dl
from dltoolkit.api.process import build_trainer
from tools.pretend_device import DEVICE, Tally, counting, pretending


def _images(side: int, channels: int) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.randint(256, (64, channels, side, side), dtype=torch.uint8), torch.arange(64) % 4


def recipes() -> dict[str, dl.Recipe]:
    short: dict[str, Any] = {"batch_size": 4, "steps": 4, "log_every": 10, "eval_every": 10}
    unet: dict[str, Any] = {"data": "digits", "preview_samples": 0}
    resnet: dict[str, Any] = {"model": "resnet18", "pretrained": False, "image_size": 64}
    return {
        "fastnet, shift and flip": dl.Classify(data=_images(28, 1), augment="shift", flip=True, **short),
        "fastnet, no augmentation": dl.Classify(data=_images(28, 1), augment="none", flip=False, **short),
        "ResNet-18, imagenet": dl.Classify(data=_images(80, 3), augment="imagenet", **resnet, **short),
        "diffusion": dl.Diffusion(**unet, **short),
        "spiking diffusion": dl.SpikingDiffusion(**unet, **short),
    }


class _ThirdStep(dl.Observer):
    """Keeps what was counted between the ends of the second step and the third, when all is warm."""

    def __init__(self, tally: Tally) -> None:
        self.tally = tally
        self.marks: list[tuple[int, int, int]] = []

    def advanced(self) -> None:
        self.marks.append((self.tally.operations.total(), self.tally.on_host, len(self.tally.waits)))

    def counts(self) -> list[int]:
        return [after - before for before, after in zip(*self.marks[1:3], strict=True)]


def count_step(recipe: dl.Recipe) -> Counter[str]:
    """A step's operations: those of the model alone, of its optimiser and average, and the rest."""
    with pretending(), counting() as tally:
        third = _ThirdStep(tally)
        trainer = build_trainer(recipe.plan(), DEVICE, [third], validates=False)
        model = trainer.task.plain_model()
        calls = []
        hook = model.register_forward_pre_hook(lambda _, *given: calls.append(given), with_kwargs=True)
        trainer.fit()
        hook.remove()

        args, kwargs = calls[0]
        with counting() as forward:
            output = model(*args, **kwargs)
        gradient = torch.ones_like(output)
        with counting() as backward:
            output.backward(gradient)
        with counting() as update:
            trainer._updaters["loss"].optimizer.step()
            if trainer._ema:
                trainer._ema.update(1)
    everything, on_host, waits = third.counts()
    in_model = forward.operations.total() + backward.operations.total()
    rest = everything - in_model - update.operations.total()
    return Counter(model=in_model, rest=rest, on_host=on_host - update.on_host, waits=waits)


if __name__ == "__main__":
    print(f"{'Operations in a step':28}{'model':>8}{'the rest':>10}{'on the host':>13}{'waits':>7}")
    for name, recipe in recipes().items():
        found = count_step(recipe)
        print(f"{name:28}{found['model']:8}{found['rest']:10}{found['on_host']:13}{found['waits']:7}")
    print("The optimiser is left out: on a GPU it is a few fused kernels.")
