"""Scripts as people write them: for Hydra, as modules of a package, and on transformers and Accelerate."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from helpers import cli, wait_until

import dltoolkit as dl

needs_hydra_main = pytest.mark.skipif(sys.version_info >= (3, 14), reason="hydra.main itself fails on Python 3.14")

SHOWING = """
import json, os, hydra
from omegaconf import OmegaConf

@hydra.main(version_base=None, config_path=PLACE, config_name="config")
def main(config):
    shown = OmegaConf.to_container(config) | {"made": hydra.utils.instantiate(config.part)}
    folder = hydra.core.hydra_config.HydraConfig.get().runtime.output_dir
    json.dump(shown, open(os.path.join(folder, "shown.json"), "w"))
    1 / config.lr

main()
"""


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def project(place="'../configs'"):
    write(
        {
            "src/train.py": SHOWING.replace("PLACE", place),
            "src/parts.py": "def make(size):\n    return 2 * size\n",
            "configs/config.yaml": "defaults: [_self_, {part: small}]\nlr: 1.0\ntag: null\n",
            "configs/part/small.yaml": "_target_: parts.make\nsize: 1\n",
            "configs/part/large.yaml": "_target_: parts.make\nsize: 50\n",
        }
    )
    return dl.Script(path="src/train.py")


def shown(run):
    return json.loads((run.wait().path / "hydra/shown.json").read_text())


@needs_hydra_main
def test_a_hydra_application_keeps_its_config_and_the_modules_that_it_names():
    script = project().replace(args=["lr=0", "--config-name", "config"])
    with pytest.raises(dl.JobError, match=r"(?s)ZeroDivisionError.*1 / config\.lr"):
        dl.launch(script, out="run").wait()
    write({"configs/part/small.yaml": "_target_: parts.make\nsize: 7\n"})
    with pytest.raises(dl.InputError, match=r"config/part/small\.yaml has changed"):
        dl.launch(script, out="run")
    shutil.rmtree("configs"), shutil.rmtree("src"), shutil.rmtree("run/hydra")
    with pytest.raises(dl.JobError, match="ZeroDivisionError"):
        dl.Run("run").resume().wait()
    assert json.loads(Path("run/hydra/shown.json").read_text())["made"] == 2
    write({"run/code/config/part/small.yaml": "_target_: os.getpid\n"})
    with pytest.raises(dl.InputError, match="trust"):
        dl.Run("run").resume()
    dl.Run("run").delete()
    assert not Path("run/code").exists()


@needs_hydra_main
def test_a_config_folder_that_the_script_computes_is_compared():
    script = project("os.path.join(os.path.dirname(os.path.dirname(__file__)), 'configs')")
    assert shown(dl.launch(script, out="run"))["made"] == 2
    write({"configs/config.yaml": "lr: 2.0\n"})
    with pytest.raises(dl.InputError, match=r"config\.yaml"):
        dl.launch(script, out="run")


def test_a_config_that_the_script_composes_is_found_and_compared():
    project()
    code = "from hydra import compose, initialize\nwith initialize('../configs'):\n    print(compose('config'))"
    write({"src/own.py": code})
    assert "'size': 1" in dl.launch(dl.Script(path="src/own.py"), out="run").wait().log()
    write({"configs/part/small.yaml": "size: 2\n"})
    with pytest.raises(dl.InputError, match=r"small\.yaml"):
        dl.launch(dl.Script(path="src/own.py"), out="run")


@needs_hydra_main
def test_a_sweep_gives_hydra_its_overrides():
    script = project().replace(args=["lr=5"])
    sweep = dl.sweep(script, {"lr": [1e-5], "part": ["small", "large"], "tag": ["it's 1, 2"]}).wait()
    found = [(each["lr"], each["made"], each["tag"]) for each in map(shown, sweep.runs)]
    assert found == [(1e-5, 2, "it's 1, 2"), (1e-5, 100, "it's 1, 2")]
    with pytest.raises(dl.InputError, match=r"multirun.*dl\.sweep"):
        dl.launch(script.replace(args=["--multirun", "lr=1,2"]))


LIGHTNING = """
import time, hydra, lightning, torch

class Line(lightning.LightningModule):
    def __init__(self, lr):
        super().__init__()
        self.lr, self.layer = lr, torch.nn.Linear(1, 1)

    def training_step(self, batch):
        loss = (self.layer(batch[0]) - 3 * batch[0]).square().mean()
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", (self.layer(batch[0]) - 3 * batch[0]).square().mean(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)

@hydra.main(version_base="1.1", config_path="conf", config_name="config")
def main(config):
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.linspace(-1, 1, 64)[:, None]), 8)
    trainer = lightning.Trainer(max_epochs=3, accelerator="cpu", devices=config.devices, log_every_n_steps=1)
    trainer.fit(Line(config.lr), loader, loader)
    while config.waits_for and not __import__("os").path.exists(config.waits_for):
        time.sleep(0.1)

if __name__ == "__main__":
    main()
"""


@pytest.mark.slow
@needs_hydra_main
def test_hydra_and_lightning_run_on_two_processes_with_live_curves_and_in_a_sweep():
    write({"train.py": LIGHTNING, "conf/config.yaml": "lr: 0.1\ndevices: 2\nwaits_for: null\n"})
    script = dl.Script(path="train.py")
    run = dl.launch(script.replace(args=[f"waits_for={Path('seen').resolve()}"]), nproc=2, devices="cpu")
    wait_until(lambda: run.status != "running" or "val/loss" in run.history())
    assert run.status == "running", run.log()
    Path("seen").touch()
    assert run.wait().history()["train/loss"].count() == 3 * 64 // 16
    sweep = dl.sweep(script, {"lr": [1e-6, 0.5]}, nproc=2, devices="cpu").wait()
    assert sweep.best == [sweep.runs[1]] and sweep.runs[1].history()["val/loss"].min() < 0.01


PACKAGE = {
    "pkg/__init__.py": "print('package imported')\n",
    "pkg/tools/numbers.py": "ANSWER = 42\n",
    "pkg/__main__.py": "from .tools import numbers\nprint('main', numbers.ANSWER)\n",
    "pkg/tools/train.py": (
        "import sys\nfrom .numbers import ANSWER\nimport beside\n"
        "print(__name__, __package__, __spec__.name, ANSWER, beside.WORD, sys.argv[1:])\nsys.exit(len(sys.argv) == 1)\n"
    ),
    "beside.py": "WORD = 'beside'\n",
}


def test_a_module_runs_with_its_relative_imports_from_the_run_s_copies():
    write(PACKAGE)
    done = cli("run", "--out", "run", "-m", "pkg.tools.train", "--lr", "1", "-m")
    assert done.returncode == 0, done.stderr
    assert "package imported\n__main__ pkg.tools pkg.tools.train 42 beside ['--lr', '1', '-m']" in dl.Run("run").log()
    assert "main 42" in dl.launch(dl.Script(module="pkg")).wait().log()

    with pytest.raises(dl.JobError, match=r"sys\.exit"):
        dl.launch(dl.Script(module="pkg.tools.train"), out="failed").wait()
    shutil.rmtree("pkg")
    with pytest.raises(dl.JobError, match="42 beside"):
        dl.Run("failed").resume().wait()
    with pytest.raises(dl.InputError, match=r"There is no module 'pkg\.train'"):
        dl.launch(dl.Script(module="pkg.train"))


def test_an_installed_module_runs_too():
    Path("a.json").write_text('{"b":1}')
    assert '"b": 1' in dl.launch(dl.Script(module="json.tool", args=["a.json"])).wait().log()


def test_the_summary_that_transformers_logs_is_not_mixed_into_the_last_loss():
    def train():
        import transformers  # noqa: F401
        from torch.utils.tensorboard import SummaryWriter

        with SummaryWriter("output_dir/runs/Jan02") as writer:
            for tag, value, step in [("train/loss", 4, 1), ("train/loss", 2, 2), ("train/train_loss", 3, 2)]:
                writer.add_scalar(tag, value, step)

    history = dl.fit(train).history()
    assert history["train/loss"].tolist() == [4, 2] and history["train/train_loss"].iloc[-1] == 3


def accelerated(by_step, fails):
    import accelerate

    config = accelerate.DataLoaderConfiguration(use_seedable_sampler=True)
    accelerator = accelerate.Accelerator(cpu=True, dataloader_config=config)
    loader = accelerator.prepare(torch.utils.data.DataLoader(range(12), batch_size=4, shuffle=True))
    job, seen = dl.current_job(), {"order": []}
    done = job.restore(seen=seen)
    for epoch in range(done // 3, 4):
        if fails and epoch == 2 and not done:
            raise RuntimeError("planted")
        for number, batch in enumerate(loader):
            seen["order"] += batch.tolist()
            if by_step:
                job.checkpoint(3 * epoch + number)
        if not by_step:
            job.checkpoint(3 * epoch + 3)
    return seen["order"]


@pytest.mark.slow
@pytest.mark.parametrize("by_step", [False, True])
def test_accelerate_s_seedable_sampler_goes_on_with_the_next_epoch_s_order(by_step):
    def launch(fails):
        return dl.launch(
            dl.Function(function=accelerated, args={"by_step": by_step, "fails": fails}, checkpoint_every=1)
        )

    whole, broken = launch(False).wait(), launch(True)
    with pytest.raises(dl.JobError, match="planted"):
        broken.wait()
    assert broken.resume().wait().result == whole.result and whole.result[:24] != whole.result[24:]
