"""Variables that are read on import. In test_warm.py, their names would make its functions start cold."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import warm

import dltoolkit as dl


@pytest.mark.slow
def test_code_that_counts_on_being_first_is():
    warm()
    Path("a.py").write_text(
        "import os\nos.environ.update(\n    HF_HOME='/mine')\n"
        "from huggingface_hub import constants\nprint(constants.HF_HOME)"
    )
    Path("own/timm").mkdir(parents=True)
    Path("own/timm/__init__.py").write_text("__version__ = 'mine'")
    Path("own/b.py").write_text("import timm\nprint(timm.__version__)")
    Path("c.py").write_text("import sys\nsys.path.insert(0, 'nwo'[::-1])\nimport timm\nprint(timm.__version__)")
    for run in [dl.launch(dl.Script(path=path), devices="cpu") for path in ("a.py", "own/b.py", "c.py")]:
        assert run.wait().log().endswith("mine")


@pytest.mark.slow
def test_a_standby_that_was_started_before_the_kernel_s_own_imports_still_fits():
    kernel = """
import dltoolkit as dl
from dltoolkit.runs.detaching import STANDBYS
first = STANDBYS.warm_up(1)
import sklearn, timm
dl.check(dl.Classify(data="digits"))
assert STANDBYS.warm_up(1) is first
"""
    plain = {name: value for name, value in os.environ.items() if not name.startswith(("TORCH", "KMP"))}
    subprocess.run([sys.executable, "-c", kernel], env=plain, check=True)
