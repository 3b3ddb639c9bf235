"""MkDocs hooks that add the top-level pages to the site, and rewrite the links to them."""

import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]
PAGES = {name: name for name in ("CHANGELOG.md", "CONTRIBUTING.md")} | {"README.md": "index.md"}


def on_files(files, config):
    for name, page in PAGES.items():
        text = (ROOT / name).read_text(encoding="utf-8").replace("](docs/", "](")
        files.append(File.generated(config, page, content=text))
    return files


def on_page_markdown(markdown, **_):
    names = "|".join(map(re.escape, PAGES))
    return re.sub(rf"\]\((?:\.\./)?({names})", lambda link: f"]({PAGES[link[1]]}", markdown)
