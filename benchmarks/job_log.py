"""Time `job.log` and `job.checkpoint` in a launched job. Run as `python benchmarks/job_log.py`."""

import statistics
import tempfile
import time

import torch

import dltoolkit as dl


def timed(calls: int = 20_000) -> dict[str, tuple[float, float]]:
    """The median and the mean of each kind of call, in µs. The mean includes the ticks, and the thread's share."""
    job = dl.current_job()
    job.restore(model=torch.nn.Linear(2, 2))
    loss = torch.ones((), requires_grad=True) * 2
    losses = torch.ones(64)
    meter = dl.metrics.AverageMeter()
    kinds = {
        "log a number": lambda step: job.log(step, number=0.5),
        "log a tensor of one number": lambda step: job.log(step, loss=loss),
        "log a tensor of 64": lambda step: job.log(step, losses=losses),
        "log three values": lambda step: job.log(step, a=loss, b=0.5, c=loss),
        "log a meter": lambda step: job.log(step, meter=meter),
        "checkpoint": job.checkpoint,
    }
    found = {}
    for number, (name, call) in enumerate(kinds.items()):
        times = []
        for step in range(number * calls, (number + 1) * calls):
            began = time.perf_counter()
            call(step)
            times.append(1e6 * (time.perf_counter() - began))
        found[name] = statistics.median(times), statistics.fmean(times)
        time.sleep(3)  # the thread catches up
    return found


if __name__ == "__main__":
    for nproc in (1, 2):
        with tempfile.TemporaryDirectory() as folder:
            for name, (median, mean) in dl.launch(timed, nproc=nproc, out=f"{folder}/run").wait().result.items():
                print(f"nproc={nproc}  {name:28} median {median:6.1f} µs, mean {mean:6.1f} µs")
