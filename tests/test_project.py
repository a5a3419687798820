import json
import re
import shutil
import subprocess
import sys

from helpers import PROJECT


def test_the_export_check_finds_a_hand_edit_and_a_module_with_no_notebook(tmp_path):
    for name in ("nbs", "dltoolkit", "tools"):
        shutil.copytree(PROJECT / name, name)
    shutil.copy(PROJECT / "pyproject.toml", ".")
    (tmp_path / "dltoolkit/stray.py").write_text("x = 1\n")
    with (tmp_path / "dltoolkit/errors.py").open("a") as module:
        module.write("x = 1\n")
    done = subprocess.run([sys.executable, "tools/check_export.py"], capture_output=True, text=True)
    assert done.returncode == 1
    assert [line.split()[0] for line in done.stderr.splitlines()] == ["dltoolkit/stray.py", "dltoolkit/errors.py"]


def test_notebooks_keep_no_widget_state_and_no_local_path():
    notebooks = [path for path in PROJECT.glob("nbs/**/*.ipynb") if ".ipynb_checkpoints" not in path.parts]
    assert notebooks
    for path in notebooks:
        notebook = json.loads(path.read_text())
        outputs = json.dumps([cell.get("outputs") for cell in notebook["cells"]])
        assert "widgets" not in notebook["metadata"] and "jupyter.widget" not in outputs, path
        assert not re.search(rf"[ '\"](/tmp/|/home/|/root/|/Users/|{re.escape(str(PROJECT))})", outputs), path
        assert "site-packages" not in outputs, path
