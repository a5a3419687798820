"""Make README.md from the site's home page; with --check, fail unless it is current."""

import re
import sys
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[1]


def readme(home_page: str) -> str:
    body = home_page.split("---\n", 2)[2]
    body = re.sub(r'!\[\]\((\S+)\)\{.*fig-alt="(.*)"\}', r"![\2](\1)", body)
    body = re.sub(r"\]\((?!https?:)", "](nbs/", body)
    return f"<!-- Made from nbs/index.qmd by `make export`. -->\n\n# dltoolkit\n{body}"


if __name__ == "__main__":
    wanted, file = readme((PROJECT / "nbs/index.qmd").read_text("utf-8")), PROJECT / "README.md"
    if "--check" not in sys.argv:
        file.write_text(wanted, "utf-8")
    elif file.read_text("utf-8") != wanted:
        sys.exit("README.md is not what nbs/index.qmd gives. Edit that page, and run `make export`.")
