import csv
import gc
import io
import json
import os
import pty
import signal
import subprocess
import sys
import termios
from contextlib import suppress

import pytest
from helpers import cli, cli_process, make_images, wait_until
from PIL import Image

import dltoolkit as dl
from dltoolkit.cli.main import main


def test_train_evaluate_and_predict(tmp_path, capsys):
    make_images(tmp_path / "d", {"train/=1+1": 12, "train/b, $c$": 12, "train/rare": 4, "val/=1+1": 3, "val/b, $c$": 3})
    done = cli(
        "train",
        "classify",
        "--data",
        "d",
        "--steps",
        "3e1",
        "--model-args",
        '{"width": 8}',
        "--no-flip",
        "--out",
        "run",
    )
    assert done.returncode == 0, done.stderr
    assert "val/accuracy" in done.stdout and "run/curves.png" in done.stdout and "Picked" in done.stderr
    assert "\r" not in done.stderr and Image.open("run/curves.png").width > 500

    assert main(["evaluate", "run", "--json"]) == 0
    scores = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    assert (scores["n"], scores["accuracy"], scores["top5"], scores["f1_macro"]) == (6, 1, 1, 1)
    assert scores["per_class"]["rare"]["sensitivity"] is None

    assert main(["predict", "run", "d/val"]) == 0
    header, *rows = csv.reader(io.StringIO(capsys.readouterr().out))
    assert header == ["path", "label", "prob_=1+1", "prob_b, $c$", "prob_rare"]
    assert [row[1] for row in rows] == ["'=1+1"] * 3 + ["b, $c$"] * 3
    assert sum(map(float, rows[0][2:])) == pytest.approx(1)


@pytest.mark.slow
def test_detach_ls_watch_and_stop():
    assert (
        cli_process("train", "classify", "--data", "digits", "--epochs", "1e5", "--out", "runs/a", "--detach").stdout
        == "runs/a\n"
    )
    assert cli_process("ls").stdout.splitlines()[1].split()[:3] == ["runs/a", "classify", "running"]

    def interrupted(*arguments):
        command = [sys.executable, "-m", "dltoolkit", *arguments]
        # The test runner may itself have been started with Ctrl-C ignored.
        with subprocess.Popen(
            command, stderr=subprocess.PIPE, text=True, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
        ) as process:
            next(line for line in process.stderr if "val accuracy" in line)
            process.send_signal(signal.SIGINT)
            assert "Traceback" not in process.communicate()[1]
        return process.returncode

    assert interrupted("watch", "runs/a") == 130 and dl.Run("runs/a").status == "running"
    assert "stopped" in cli_process("stop", "runs/a").stdout
    assert main(["train", "classify", "--data", "digits", "--epochs", "1e5", "--out", "runs/a"]) == 3
    assert interrupted("resume", "runs/a") == 130
    wait_until(lambda: dl.Run("runs/a").status == "stopped", timeout=10)


@pytest.mark.slow
def test_a_terminal_gets_a_progress_bar():
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 120))
    command = [sys.executable, "-m", "dltoolkit", "train", "classify", "--data", "digits", "--epochs", "4"]
    with subprocess.Popen(command, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        shown = b""
        with suppress(OSError):  # how Linux ends a terminal's output
            while chunk := os.read(ours, 4096):
                shown += chunk
    os.close(ours)
    assert process.returncode == 0 and b"/84 [" in shown and b"step/s" in shown


@pytest.mark.parametrize(
    "code", ["main(['ls', run])", "main(['train', 'classify', '--help'])", "dl.Run(run).history()"]
)
def test_looking_at_runs_imports_no_torch(digits_run, code):
    imports = "import sys, dltoolkit as dl; from dltoolkit.cli.main import main"
    script = f"{imports}; run = sys.argv[1]; {code}; print(*sys.modules, file=sys.stderr)"
    loaded = subprocess.run(
        [sys.executable, "-c", script, digits_run], capture_output=True, text=True, check=True
    ).stderr.split()
    assert "dltoolkit.runs.run" in loaded and not {"torch", "ipywidgets", "matplotlib"} & set(loaded)


def test_importing_ipykernel_does_not_move_progress_to_standard_output(capsys):
    import ipykernel  # noqa: F401

    dl.fit(dl.Classify(data="digits", steps=1))
    printed = capsys.readouterr()
    assert printed.out == "" and "val loss" in printed.err


def test_a_caller_of_main_keeps_its_garbage_collector_as_it_was():
    before = gc.get_threshold()
    assert main(["--version"]) == 0
    assert gc.get_threshold() == before


def test_the_program_still_collects_young_cycles_and_flushes_open_files_at_exit(tmp_path):
    script = """
import weakref
from dltoolkit.cli.main import main

class Node:
    pass

main()
node = Node()
node.itself = node
is_alive = weakref.ref(node)
del node
kept = [[] for _ in range(10_000)]
left_open = open("left_open.txt", "w")
left_open.write(f"{is_alive()}")
"""
    subprocess.run([sys.executable, "-c", script, "--version"], check=True)
    assert (tmp_path / "left_open.txt").read_text() == "None"
