"""What it costs the kernel to open a long run, and to list many."""

import json
import random
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import dltoolkit as dl
from dltoolkit.panels.live import RunPanel


def seconds(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def lengthen(run: Path, count: int) -> bytes:
    """Give `run` `count` events like its own: one in a hundred is an evaluation. Returns one more."""
    events = [json.loads(line) for line in (run / "events.jsonl").read_text().splitlines()]
    train, val = (next(each for each in events if name in each.get("values", {})) for name in ("lr", "val/loss"))

    def line(step: int, like: dict) -> str:
        values = {name: random.random() for name in like["values"]}
        return json.dumps(like | {"step": step, "epoch": step / 21, "time": step / 7, "values": values}) + "\n"

    with (run / "events.jsonl").open("w") as file:
        file.writelines(
            line(number - 1, val) if number % 100 == 0 else line(number, train) for number in range(1, count + 1)
        )
    return line(count + 1, train).encode()


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        small = dl.fit(dl.Classify(data="digits", epochs=1), out=scratch / "small", devices="cpu")
        RunPanel(small).close()  # imports and fonts, which a kernel pays for once

        further = lengthen(shutil.copytree(small, scratch / "long0"), 1_000_000)
        for copy in (1, 2):  # a run that was opened before would have its reader already
            shutil.copytree(scratch / "long0", scratch / f"long{copy}")
        runs = [dl.Run(scratch / f"long{copy}") for copy in range(3)]
        took = statistics.median(seconds(lambda run=run: RunPanel(run).close()) for run in runs)
        size = (runs[0].path / "events.jsonl").stat().st_size
        print(f"Opening a panel on 1,000,000 events ({size / 1e6:.0f} MB): {took:.2f} s")
        with (runs[0].path / "events.jsonl").open("ab") as file:
            file.write(further)
        print(f"Reading one further event: {1000 * seconds(runs[0]._history.columns):.1f} ms")
        print(f"Reading all its columns, for history(): {seconds(runs[1].history):.2f} s")

        for number in range(500):
            shutil.copytree(small, scratch / f"many/{number}", ignore=shutil.ignore_patterns("*.pt"))
        for label, action in [("dl.list_runs", dl.list_runs), ("dl.RunBrowser", dl.RunBrowser)]:
            took = statistics.median(seconds(lambda action=action: action(scratch / "many")) for _ in range(3))
            print(f"{label} on 500 runs: {took:.2f} s")


if __name__ == "__main__":
    main()
