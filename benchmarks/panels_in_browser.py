"""How long the run browser takes in JupyterLab, and what a live panel costs. It needs tests/ and tests/panels/."""

import json
import random
import shutil
import statistics
import tempfile
import time
from contextlib import chdir
from pathlib import Path

import psutil
from front_ends import Lab, expect, serving

import dltoolkit as dl

# Seconds from a cell's start until its table has rows.
OPEN = """async () => {
  const cell = jupyterapp.shell.currentWidget.content.activeCell.node;
  const old = cell.querySelector(".dlt-rows tbody tr");
  const began = performance.now();
  jupyterapp.commands.execute("notebook:run-cell");
  while ([null, old].includes(cell.querySelector(".dlt-rows tbody tr"))) await new Promise(requestAnimationFrame);
  return (performance.now() - began) / 1000;
}"""
SORT = """async (heading) => {
  const began = performance.now();
  heading.click();
  await new Promise(requestAnimationFrame);
  return performance.now() - began;
}"""


def make_runs(count: int) -> None:
    run = dl.fit(dl.Classify(data="digits", epochs=1), out="first", devices="cpu")
    for number in range(count):
        folder = Path(shutil.copytree(run, f"runs/{number}", ignore=shutil.ignore_patterns("*.pt")))
        config, status = (json.loads((folder / name).read_text()) for name in ("config.json", "status.json"))
        config["options"] |= {name: random.random() for name in ("lr", "weight_decay", "mixup", "label_smoothing")}
        status["best"]["value"] = random.random()
        (folder / "config.json").write_text(json.dumps(config))
        (folder / "status.json").write_text(json.dumps(status))


def share_of_a_core(lab: Lab, kernel: psutil.Process, seconds: int) -> float:
    before, began = sum(kernel.cpu_times()[:2]), time.monotonic()
    lab.page.wait_for_timeout(1000 * seconds)
    return (sum(kernel.cpu_times()[:2]) - before) / (time.monotonic() - began)


def measure(lab: Lab) -> None:
    launch = "run = dl.launch(dl.Classify(data='digits', epochs=100_000), out='live', devices='cpu')\nrun"
    lab.open_cells("import os; print(os.getpid())", "import dltoolkit as dl\ndl.RunBrowser()", launch)
    expect(printed := lab.run_cell("getpid")).not_to_be_empty()
    kernel = psutil.Process(int(printed.inner_text()))
    print(f"An idle kernel: {share_of_a_core(lab, kernel, 10):.1%} of a core")

    (cell := lab.cell("RunBrowser")).locator(".cm-content").click()
    times = []
    for _ in range(8):
        times.append(lab.page.evaluate(OPEN))
        lab.page.wait_for_timeout(2000)  # until the kernel has read the hidden columns too
    first, *later = times
    print(f"Opening the browser on 500 runs: {statistics.median(later):.2f} s; with the imports, {first:.2f} s")
    heading = cell.get_by_role("button", name="accuracy")
    print(f"Sorting them: {statistics.median(heading.evaluate(SORT) for _ in range(9)):.0f} ms")
    print(f"The browser left open: {share_of_a_core(lab, kernel, 30):.1%} of a core")
    lab.command("notebook:clear-cell-output")

    expect(lab.run_cell("dl.launch").locator(".dlt")).to_contain_text("val accuracy")
    print(f"An open panel on a live run: {share_of_a_core(lab, kernel, 60):.1%} of a core")


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        make_runs(500)
        try:
            with serving(Path(scratch)) as lab:
                measure(lab)
        finally:
            if Path("live").exists():
                dl.Run("live").stop(force=True)


if __name__ == "__main__":
    main()
