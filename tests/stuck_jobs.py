"""A pytest plugin: a failing test's report says where the jobs that it left running were."""

import signal
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from helpers import job_processes, wait_until

LOG_LINES = 400


def abort_ranks(processes):
    """A rank or a worker that it forked prints its stacks on SIGABRT, even while it is deadlocked in C."""
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.suspend()  # or each would leave its place on seeing another end
    ranks = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if "dltoolkit.worker.rank" in process.cmdline():
                ranks.append((len(process.parents()), process.pid, process))
    for _, _, process in sorted(ranks, reverse=True):  # workers first, which would not outlive their rank
        with suppress(psutil.NoSuchProcess, AssertionError):
            process.send_signal(signal.SIGABRT)
            process.resume()
            wait_until(lambda process=process: process.status() == psutil.STATUS_ZOMBIE, timeout=10)


def where_jobs_are(folder):
    """The live processes of the jobs in `folder`, and the ends of their logs. This ends the ranks."""
    processes = job_processes(folder)
    lines = []
    runs = set()
    for process in processes:
        with suppress(psutil.NoSuchProcess, StopIteration):
            words = process.cmdline()
            place = next(place for place, word in enumerate(words) if word.startswith("dltoolkit.worker."))
            lines.append(f"{words[place]} {process.pid}, child of {process.ppid()}: {process.status()}")
            runs.add(Path(words[place + 1]))
    abort_ranks(processes)
    for run in sorted(runs):
        for log in sorted(run.glob("logs/*.log")):
            if printed := log.read_text(errors="replace").splitlines():
                lines += [f"{log}:", *printed[-LOG_LINES:]]
    return "\n".join(lines)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.when == "call" and report.failed and (found := where_jobs_are(item.funcargs["tmp_path"])):
        report.sections.append(("Jobs still running", found))
    return report
