from pathlib import Path
from types import SimpleNamespace

from dltoolkit.utils import files


def test_on_windows_a_write_waits_for_a_reader_to_let_go(monkeypatch, tmp_path):
    def replace(source, target):
        if refusals:
            raise refusals.pop()
        return real(source, target)

    real, refusals = Path.replace, [PermissionError("Access is denied")] * 2
    monkeypatch.setattr(files, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(Path, "replace", replace)
    files.write_json(tmp_path / "status.json", {"step": 1})
    assert files.read_json(tmp_path / "status.json") == {"step": 1} and not refusals
