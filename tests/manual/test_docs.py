"""The manual's code runs as it stands, and its links lead somewhere."""

import pkgutil
import re

import pytest

import tritonops
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
FOLDERS = "tritonops", "tests", "perf", "simulator", "examples", "docs"


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S)


@pytest.mark.manual
@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page)], ids=lambda page: str(page.relative_to(ROOT))
)
def test_code_runs(page, tmp_path, monkeypatch, launches):
    monkeypatch.chdir(tmp_path)
    for package in re.findall(r"^(?:import|from) (\w+)", "".join(blocks(page)), re.M):
        pytest.importorskip(package)
    namespace = {}
    for block in blocks(page):
        exec(compile(block, str(page), "exec"), namespace)
    assert launches or page.name == "file-format.md"  # it only writes a file


def test_links_resolve():
    links = [
        (page, link)
        for page in (*PAGES, ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md")
        for link in re.findall(r"\]\((?!http)(.*?)\)", page.read_text())
    ]
    assert links
    for page, link in links:
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.is_file(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            words = [re.sub(r"[^\w -]", "", heading.lower()) for heading in headings]
            assert anchor in [each.replace(" ", "-") for each in words], link


def test_every_public_name_is_in_the_api_reference():
    listed = re.findall(r"^::: (.*)", "".join(page.read_text() for page in PAGES), re.M)
    shown = [pkgutil.resolve_name(name) for name in listed if "integrations" not in name]
    for module in (tritonops, tritonops.nn, tritonops.data):
        values = {name: getattr(module, name) for name in set(module.__all__) - {"nn", "data"}}
        assert not [name for name, value in values.items() if value not in shown]


def test_files_that_are_named_exist():
    """In the manual, and in the package's comments and docstrings."""
    sources = [path for folder in FOLDERS for path in (ROOT / folder).rglob("*.py")]
    for path in (*PAGES, ROOT / "CONTRIBUTING.md", *(ROOT / "tritonops").rglob("*.py")):
        for name in re.findall(r"`([\w/]+\.py)`", path.read_text()):
            assert any(each.match(name) for each in sources), (path, name)


@pytest.mark.parametrize(
    "fact",
    [
        "ROCm.*XPU.*--no-deps",
        "MPS",
        "bCopyDiff",
        "keeps the sign",
        "MyCaffe.*label_start",
        "shrunk.*after an earlier call",
    ],
)
def test_the_manual_warns_of_what_differs_elsewhere(fact):
    paragraphs = [text for page in PAGES for text in page.read_text().split("\n\n")]
    assert any(re.search(fact, text, re.S) for text in paragraphs)
