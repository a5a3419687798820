"""Fail if the rendered site loads from another host, or has a broken link, a lost page or an output of no use."""

import re
import sys
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import unquote, urlsplit

MOST_LINES = 60
CELL_OUTPUT = re.compile(r'(?s)<div class="cell-output[^>]*>\s*<pre>(.*?)</pre>')
LOCAL_PATH = re.compile(r"(?<![\w.])/(tmp|home|root|Users)/")
REMOTE_IN_STYLE = re.compile(r"""(?:url\(|@import)\s*["']?((?:https?:)?//[^"')\s]+)""")
REMOTE_IN_SCRIPT = re.compile(r"""\b(?:import|from)[\s(]*["']((?:https?:)?//[^"']+)""")
# A <link> of these kinds only names another page. The browser fetches every other kind.
NOT_FETCHED = {"canonical", "alternate", "prev", "next"}


class Page(HTMLParser):
    """The `anchors` of a page, its `links`, the `remote` addresses that it loads, and its cells' `outputs`."""

    def __init__(self, text: str) -> None:
        super().__init__()
        self.text = text
        self.anchors: set[str] = set()
        self.links: set[str] = set()
        self.remote: set[str] = set()
        self.outputs = CELL_OUTPUT.findall(text)
        self._inside = ""
        self.feed(text)

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self._inside = tag
        attributes = {name: value for name, value in attrs if value}
        if "id" in attributes:
            self.anchors.add(attributes["id"])
        if "style" in attributes:
            self.remote.update(REMOTE_IN_STYLE.findall(attributes["style"]))
        if "src" in attributes:
            self._add_address(attributes["src"], is_fetched=True)
        if "href" in attributes:
            is_fetched = tag == "link" and attributes.get("rel") not in NOT_FETCHED
            self._add_address(attributes["href"], is_fetched)

    def handle_endtag(self, tag: str) -> None:
        self._inside = ""

    def handle_data(self, data: str) -> None:
        if self._inside == "style":
            self.remote.update(REMOTE_IN_STYLE.findall(data))
        elif self._inside == "script":
            self.remote.update(REMOTE_IN_SCRIPT.findall(data))

    def _add_address(self, address: str, is_fetched: bool) -> None:
        if is_fetched and urlsplit(address).netloc:
            self.remote.add(address)
        else:
            self.links.add(address)


def target_of(link: str, file: Path) -> Path:
    path = unquote(urlsplit(link).path)
    return (file.parent / path).resolve() if path else file


def is_broken(link: str, file: Path, pages: dict[Path, Page]) -> bool:
    parts = urlsplit(link)
    if parts.scheme:
        return False
    if parts.netloc or parts.path.startswith("/"):  # the site may be served from any folder
        return True
    target = target_of(link, file)
    if not target.exists() or target.suffix in (".qmd", ".ipynb"):
        return True
    if parts.fragment and target in pages:
        return unquote(parts.fragment) not in pages[target].anchors
    return False


def faults_of(file: Path, pages: dict[Path, Page]) -> list[str]:
    page = pages[file]
    faults = [f"loads {address} from another host" for address in sorted(page.remote)]
    for link in sorted(page.links):
        if is_broken(link, file, pages):
            faults.append(f"has a broken link to {link}")
    if "application/vnd.jupyter.widget" in page.text:
        faults.append("has a widget")
    if any(LOCAL_PATH.search(output) for output in page.outputs):
        faults.append("has a local path")
    if any(output.count("\n") > MOST_LINES for output in page.outputs):
        faults.append("has a wall of output")
    return faults


def reached_from(start: Path, pages: dict[Path, Page]) -> set[Path]:
    reached, waiting = set(), [start]
    while waiting:
        file = waiting.pop()
        if file in pages and file not in reached:
            reached.add(file)
            waiting += [target_of(link, file) for link in pages[file].links if not urlsplit(link).scheme]
    return reached


def problems(site: Path) -> list[str]:
    site = site.resolve()
    pages = {file: Page(file.read_text("utf-8")) for file in sorted(site.rglob("*.html"))}
    if not pages:
        return [f"{site} has no pages."]
    found = []
    reached = reached_from(site / "index.html", pages)
    for file in pages:
        if file not in reached:
            found.append(f"{file.relative_to(site)} cannot be reached from the first page. Add it to nbs/_quarto.yml.")
        for fault in faults_of(file, pages):
            found.append(f"{file.relative_to(site)} {fault}.")
    for file in sorted(site.rglob("*.css")):
        for address in REMOTE_IN_STYLE.findall(file.read_text("utf-8")):
            found.append(f"{file.relative_to(site)} loads {address} from another host.")
    return found


if __name__ == "__main__":
    if found := problems(Path(sys.argv[1])):
        sys.exit("\n".join(found))
