"""The checks that `make check` and `make docs` run."""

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


def check_site(folder):
    return subprocess.run([sys.executable, PROJECT / "tools/check_site.py", folder], capture_output=True, text=True)


def test_the_site_check_finds_each_kind_of_fault(tmp_path):
    output = '<div class="cell-output"><pre>{}</pre></div>'
    (tmp_path / "index.html").write_text('<a href="good.html"></a><a href="bad.html"></a>')
    (tmp_path / "good.html").write_text('<a id="here" href="good.html#here"></a><a href="https://example.org"></a>')
    (tmp_path / "bad.html").write_text(
        '<a href="good.html#gone"></a><img src="lost.png"><script type="application/vnd.jupyter.widget-view+json">'
        f"</script>{output.format('in /home/me')}{output.format(chr(10) * 99)}"
    )
    done = check_site(tmp_path)
    faults = ["broken link to good.html#gone", "broken link to lost.png", "widget", "local path", "wall of output"]
    assert done.returncode == 1 and done.stderr.splitlines() == [f"bad.html has a {fault}." for fault in faults]


def test_the_site_check_finds_pages_that_link_only_to_each_other(tmp_path):
    links = {"index": "near", "near": "far", "far": "index", "lost": "stray", "stray": "lost"}
    for page, target in links.items():
        (tmp_path / f"{page}.html").write_text(f'<a href="{target}.html"></a>')
    done = check_site(tmp_path)
    assert done.returncode == 1
    assert re.findall(r"(\S+) cannot be reached", done.stderr) == ["lost.html", "stray.html"]


def test_the_site_check_finds_what_is_loaded_from_another_host(tmp_path):
    (tmp_path / "index.html").write_text('<a href="good.html"></a><a href="bad.html"></a>')
    (tmp_path / "good.html").write_text(
        '<link rel="canonical" href="https://example.org"><link rel="stylesheet" href="good.css">'
        '<img src="data:image/png;base64,//AA"><pre>url(https://example.org)</pre>'
    )
    (tmp_path / "good.css").write_text("/* https://example.org */ a { background: url(data:image/png;base64,//AA) }")
    (tmp_path / "bad.html").write_text(
        '<script src="https://example.org/a.js"></script><link rel="stylesheet" href="//example.org/b.css">'
        '<script type="module">import c from "https://example.org/c.js"</script>'
        "<style>@font-face { src: url('https://example.org/d.woff2') }</style>"
    )
    (tmp_path / "bad.css").write_text('@import"https://example.org/e.css";')
    done = check_site(tmp_path)
    found = re.findall(r"(\S+) loads \S*example.org/(\S+) from another host", done.stderr)
    assert done.returncode == 1 and len(done.stderr.splitlines()) == 5
    assert sorted(found) == [
        ("bad.css", "e.css"),
        *(("bad.html", name) for name in ("a.js", "b.css", "c.js", "d.woff2")),
    ]
