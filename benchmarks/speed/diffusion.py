"""Training steps and DDIM sampling of one U-Net, at 32 px."""

import functools
from collections.abc import Iterator

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader

import dltoolkit as dl
from dltoolkit.api.process import build_trainer
from dltoolkit.training.evaluation import evaluating

from .timing import OURS, Settings, Workload, seconds
from .trainers import adamw

BATCH = 16


def _train_peer(model: nn.Module, images: torch.Tensor, device: torch.device, is_tuned: bool) -> float:
    from accelerate import Accelerator
    from diffusers import DDPMScheduler

    accelerator, schedule, losses = Accelerator(cpu=device.type == "cpu"), DDPMScheduler(), []
    model, optimizer, loader = accelerator.prepare(
        model, adamw(model, is_tuned), DataLoader(images / 127.5 - 1, BATCH, True)
    )

    def train() -> None:
        for clean in loader:
            clean = clean.contiguous(memory_format=torch.channels_last) if is_tuned else clean
            noise, steps = torch.randn_like(clean), torch.randint(1000, (len(clean),), device=device)
            accelerator.backward(
                loss := functional.mse_loss(model(schedule.add_noise(clean, noise, steps), steps.float()), noise)
            )
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())

    return seconds(train)


@torch.no_grad()
def _sample_peer(model: nn.Module, steps: int, device: torch.device) -> float:
    from diffusers import DDIMScheduler

    (schedule := DDIMScheduler()).set_timesteps(steps)

    def sample() -> torch.Tensor:
        state = torch.randn(BATCH, 3, 32, 32, device=device)
        for step in schedule.timesteps:
            state = schedule.step(model(state, step.float().to(device).expand(BATCH)), step, state).prev_sample
        return state.cpu()

    return seconds(sample)


def workloads(settings: Settings) -> Iterator[Workload]:
    device, steps = settings.device, 2 if settings.small else 10 if settings.device.type == "cpu" else 100
    images = torch.randint(256, (BATCH * steps, 3, 32, 32), dtype=torch.uint8)
    like_peers = {"schedule": "linear", "objective": "noise", "loss_weighting": "none", "ema": 0, "preview_samples": 0}
    work = {"steps": steps, "log_every": 50, "batch_size": BATCH, "sampler": "ddim", "sampling_steps": steps}
    plan = dl.Diffusion(data=images, val_data=images[:2].flip(2), **like_peers, **work).plan()

    def network(is_tuned: bool) -> nn.Module:
        layout = torch.channels_last if is_tuned else torch.contiguous_format
        return plan.recipe.build_task(plan, fresh=True).model.to(device, memory_format=layout)

    def train(is_tuned: bool) -> float:
        return 1e3 * _train_peer(network(is_tuned), images, device, is_tuned) / steps

    entries = {OURS: lambda: 1e3 * seconds(build_trainer(plan, device, [], validates=False).fit) / steps}
    entries["diffusers with Accelerate"] = functools.partial(train, False)
    entries["diffusers with Accelerate, tuned"] = functools.partial(train, True)
    yield Workload(f"Diffusion training: 32 px, batch {BATCH}", "ms a step", entries, rounds=9)

    def ours() -> float:
        with evaluating(task := plan.recipe.build_task(plan, fresh=True).to(device)):
            return 1e3 * seconds(lambda: task.generate(0, torch.arange(BATCH), None, task.sampling)) / steps

    def sample(is_tuned: bool) -> float:
        return 1e3 * _sample_peer(network(is_tuned).eval(), steps, device) / steps

    entries = {OURS: ours, "diffusers": lambda: sample(False), "diffusers, tuned": lambda: sample(True)}
    yield Workload(f"DDIM sampling: 32 px, batch {BATCH}", "ms a step", entries, rounds=9)
