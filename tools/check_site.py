"""Fail if the rendered site has a broken link, a widget with no kernel, a local path or a wall of output."""

import re
import sys
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import unquote, urlsplit

MOST_LINES = 60


class Page(HTMLParser):
    """The `anchors` of a page, its `links`, and the text of its cells' `outputs`."""

    def __init__(self, text: str) -> None:
        super().__init__()
        self.text = text
        self.anchors: set[str | None] = set()
        self.links: set[str] = set()
        self.outputs = re.findall(r'(?s)<div class="cell-output[^>]*>\s*<pre>(.*?)</pre>', text)
        self.feed(text)

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.anchors.update(value for name, value in attrs if name == "id")
        self.links.update(value for name, value in attrs if name in ("href", "src") and value)


def is_broken(link: str, file: Path, pages: dict[Path, Page]) -> bool:
    parts = urlsplit(link)
    if parts.scheme:
        return False
    if parts.netloc or parts.path.startswith("/"):  # the site may be served from any folder
        return True
    target = (file.parent / unquote(parts.path)).resolve() if parts.path else file
    lacks_anchor = bool(parts.fragment) and target in pages and unquote(parts.fragment) not in pages[target].anchors
    return not target.exists() or target.suffix in (".qmd", ".ipynb") or lacks_anchor


def problems(site: Path) -> list[str]:
    pages = {file: Page(file.read_text("utf-8")) for file in sorted(site.resolve().rglob("*.html"))}
    found = [] if pages else [f"{site} has no pages."]
    for file, page in pages.items():
        faults = [f"a broken link to {link}" for link in sorted(page.links) if is_broken(link, file, pages)]
        faults += ["a widget"] * ("application/vnd.jupyter.widget" in page.text)
        faults += ["a local path"] * any(re.search(r"(?<![\w.])/(tmp|home|root|Users)/", each) for each in page.outputs)
        faults += ["a wall of output"] * any(each.count("\n") > MOST_LINES for each in page.outputs)
        found += [f"{file.relative_to(site.resolve())} has {fault}." for fault in faults]
    return found


if __name__ == "__main__":
    sys.exit("\n".join(problems(Path(sys.argv[1]))) or None)
