"""Fail unless dltoolkit/ is exactly what the notebooks export."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path


def modules(project: Path) -> dict[str, bytes]:
    return {path.relative_to(project).as_posix(): path.read_bytes() for path in project.glob("dltoolkit/**/*.py")}


def fresh_export(project: Path) -> dict[str, bytes]:
    # Into an empty package, so that a module with no notebook does not come along.
    with tempfile.TemporaryDirectory() as scratch:
        shutil.copytree(project / "nbs", Path(scratch, "nbs"), ignore=shutil.ignore_patterns("*.pt"))
        shutil.copy(project / "pyproject.toml", scratch)
        subprocess.run([Path(sys.executable).with_name("nbdev-export")], cwd=scratch, check=True)
        return modules(Path(scratch))


def problems(project: Path) -> list[str]:
    held, exported = modules(project), fresh_export(project)
    orphans = [f"{name} has no notebook." for name in sorted(held.keys() - exported.keys())]
    stale = [name for name in sorted(exported) if held.get(name) != exported[name]]
    return orphans + [f"{name} is not what its notebook exports. Run `make export`." for name in stale]


if __name__ == "__main__":
    sys.exit("\n".join(problems(Path(__file__).resolve().parents[1])) or None)
