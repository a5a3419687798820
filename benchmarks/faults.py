"""Kill a job at random moments, resume it, and compare its final weights with an unbroken run's.

Each trial is a run of its own. A rank or the launcher gets SIGKILL at a random moment, or the saving rank gets it
while a checkpoint is half written.
"""

import argparse
import random
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil
import torch

import dltoolkit as dl

# Everything that holds state or draws random numbers is on.
RECIPE = dl.Classify(
    data="digits",
    steps=80,
    model_args={"width": 16, "drop_rate": 0.2},
    augment="shift",
    mixup=0.2,
    ema=0.99,
    micro_batch_size=12,
    checkpoint_every=3,
)


def wait_until(condition: Callable[[], object], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.001)
    return True


def processes(run: dl.Run) -> list[psutil.Process]:
    return [process for process in psutil.process_iter(["cmdline"]) if str(run.path) in (process.info["cmdline"] or [])]


def is_saving(run: dl.Run) -> bool:
    return any(run.path.glob("checkpoints/.*.tmp"))


def kill(run: dl.Run, victim: str, chance: random.Random) -> int:
    """Kill `victim` some way into the run, and return the last step that was logged."""
    step, events = chance.randrange(1, 65), run.path / "events.jsonl"
    if not wait_until(lambda: events.exists() and events.read_bytes().count(b"train/loss") >= step, 300):
        raise TimeoutError(run.log())
    (agent,) = [process for process in processes(run) if "dltoolkit.worker.agent" in process.cmdline()]
    ranks = sorted(agent.children(), key=lambda rank: rank.pid)  # they are started in order
    time.sleep(chance.uniform(0, 0.03))
    while victim == "save":
        if not wait_until(lambda: is_saving(run), 60):
            raise TimeoutError("No save was caught.")
        ranks[0].suspend()  # holds it still, to be sure that the kill lands inside the save
        wait_until(lambda: ranks[0].status() == psutil.STATUS_STOPPED, 5)
        if is_saving(run):
            break
        ranks[0].resume()
    {"launcher": agent, "rank": chance.choice(ranks), "save": ranks[0]}[victim].kill()
    return events.read_bytes().count(b"train/loss")


def final_weights(run: dl.Run) -> list[torch.Tensor]:
    saved = torch.load(run.wait().path / "checkpoints/last.pt", weights_only=True)
    return [*saved["model"].values(), *saved["ema"].values()]


def trial(out: Path, nproc: int, victim: str, expected: list[torch.Tensor], chance: random.Random) -> bool:
    run = dl.launch(RECIPE, nproc=nproc, devices="cpu", out=out)
    try:
        step, killed_at = kill(run, victim, chance), time.monotonic()
        is_clean = wait_until(lambda: not processes(run), 15) and run.status == "failed"
        seconds = time.monotonic() - killed_at
        is_same = all(map(torch.equal, final_weights(run.resume()), expected)) and run.history()["step"].is_unique
        is_clean &= wait_until(lambda: not processes(run), 15)
    finally:
        for process in processes(run):
            with suppress(psutil.NoSuchProcess):
                process.kill()
    print(
        f"nproc {nproc}, {victim:8} at step {step:2}: identical {is_same}, none left {is_clean} ({seconds:.1f} s)",
        flush=True,
    )
    return is_same and is_clean


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--nproc", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    chance, passed = random.Random(flags.seed), 0
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        unbroken = {
            n: final_weights(dl.launch(RECIPE, nproc=n, devices="cpu", out=scratch / f"whole-{n}")) for n in flags.nproc
        }
        for number in range(flags.kills):
            nproc, victim = flags.nproc[number // 3 % len(flags.nproc)], ("rank", "launcher", "save")[number % 3]
            passed += trial(scratch / f"trial-{number}", nproc, victim, unbroken[nproc], chance)
    print(f"{passed} of {flags.kills} kills ended with identical weights and no process left.")
    return int(passed < flags.kills)


if __name__ == "__main__":
    sys.exit(main())
