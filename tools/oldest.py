"""Print each run-time requirement at its lower bound, for pip."""

from configparser import ConfigParser
from pathlib import Path

if __name__ == "__main__":
    (parser := ConfigParser()).read(Path(__file__).resolve().parents[1] / "settings.ini", encoding="utf-8")
    for name, requirements in parser["DEFAULT"].items():
        if name.endswith("requirements") and name not in ("dev_requirements", "bench_requirements"):
            print(*(each.replace(">=", "==") for each in requirements.split()))
