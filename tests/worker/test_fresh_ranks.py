"""Apart from the other tests of warm starts, whose functions would carry this file along and start cold."""

from pathlib import Path

import pytest
from helpers import warm

import dltoolkit as dl


@pytest.mark.slow
def test_code_that_counts_on_being_first_is():
    warm()
    Path("a.py").write_text(
        "import os\nos.environ['HF_HOME'] = '/mine'\nfrom huggingface_hub import constants\nprint(constants.HF_HOME)"
    )
    Path("own/timm").mkdir(parents=True)
    Path("own/timm/__init__.py").write_text("__version__ = 'mine'")
    Path("own/b.py").write_text("import timm\nprint(timm.__version__)")
    for run in [dl.launch(dl.Script(path=path), devices="cpu") for path in ("a.py", "own/b.py")]:
        assert run.wait().log().endswith("mine")
