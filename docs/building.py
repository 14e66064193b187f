"""The hook by which mkdocs makes a site of pages that are written to be read in the repository.

The README, the notebooks and every file that a page links to become pages too. In the Python reference, each listed
name gives way to its signature and docstring.
"""

import base64
import html
import json
import os
import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files

ROOT = Path(__file__).resolve().parents[1]
DOCS = ROOT / "docs"
RENAMED = {
    ROOT / "README.md": "overview.md",
    ROOT / "CONTRIBUTING.md": "contributing.md",
    ROOT / "CHANGELOG.md": "changelog.md",
}
PICTURES = (".png", ".svg", ".jpg")
CODE_OR_LINK = re.compile(r"^ *(`{3,}).*?^ *\1$|`[^`\n]*`|\]\(([\w./-]+)(#[^)]*)?\)", re.DOTALL | re.MULTILINE)
LISTED_NAME = re.compile(r"^- \[`(jaxref[\w.]*)`\]\(.*", re.MULTILINE)
COLOURS = re.compile(r"\x1b\[[\d;]*[A-Za-z]")


def on_files(files: Files, config: Any) -> Files:
    waiting = [Path(file.abs_src_path) for file in files.documentation_pages()]
    waiting += [*RENAMED, *sorted(ROOT.glob("notebooks/*.ipynb"))]
    done = set()
    while waiting:
        if (path := waiting.pop()) in done:
            continue
        done.add(path)
        if own := files.get_file_from_path(place_of(path)):
            if own.is_documentation_page():
                own.content_string = with_site_links(markdown_of(path), path, waiting)
        elif path.suffix in PICTURES:
            files.append(File.generated(config, place_of(path), abs_src_path=str(path)))
        else:
            page = with_site_links(markdown_of(path), path, waiting)
            files.append(File.generated(config, place_of(path), content=page))
    return files


def place_of(path: Path) -> str:
    """Where a file of the repository lies in the site."""
    if path.is_relative_to(DOCS) and path.suffix in (".md", *PICTURES):
        return path.relative_to(DOCS).as_posix()
    name = path.relative_to(ROOT).as_posix()
    if path.suffix == ".ipynb":
        return name.removesuffix(".ipynb") + ".md"
    # mkdocs leaves out whatever begins with a dot.
    return RENAMED.get(path) or f"source/{name.lstrip('.')}" + ".md" * (path.suffix not in (".md", *PICTURES))


def with_site_links(markdown: str, page: Path, linked: list[Path]) -> str:
    """Adds each link's file to `linked`. A link that leads nowhere stays, and mkdocs reports it."""

    def moved(found: re.Match[str]) -> str:
        if not found[2] or not (target := (page.parent / found[2]).resolve()).exists():
            return found[0]
        linked.append(target)
        return f"]({os.path.relpath(place_of(target), Path(place_of(page)).parent)}{found[3] or ''})"

    return CODE_OR_LINK.sub(moved, markdown)


def markdown_of(path: Path) -> str:
    if path.is_dir():
        text = "\n".join(sorted(each.name for each in path.iterdir() if each.name != "__pycache__"))
    else:
        text = path.read_text("utf-8")
    if path == DOCS / "reference" / "python.md":
        return LISTED_NAME.sub(r"::: \1\n", text)
    if path.suffix == ".md":
        return text
    if path.suffix == ".ipynb":
        return "\n\n".join(map(cell_as_markdown, json.loads(text)["cells"]))
    return f"---\nsearch: {{exclude: true}}\n---\n# `{path.relative_to(ROOT)}`\n\n{fenced(text, path.suffix[1:])}"


def cell_as_markdown(cell: dict[str, Any]) -> str:
    if cell["cell_type"] != "code":
        return "".join(cell["source"])
    parts, printed = [fenced("".join(cell["source"]), "python")], ""
    for output in cell["outputs"]:
        data = {kind: "".join(value) for kind, value in output.get("data", {}).items()}
        if rich := rich_form(data):
            parts, printed = [*parts, fenced(printed), rich], ""
        else:
            printed += data["text/plain"] + "\n" if data else "".join(output.get("text", ""))
    return "\n\n".join(filter(None, [*parts, fenced(printed)]))


def rich_form(data: dict[str, str]) -> str | None:
    """HTML is shown only where the output has no text of its own, and never runs a script."""
    if "image/svg+xml" in data:
        return f"![A plot](data:image/svg+xml;base64,{base64.b64encode(data['image/svg+xml'].encode()).decode()})"
    for kind in ("image/png", "image/jpeg"):
        if kind in data:
            return f'<p><img alt="A plot" src="data:{kind};base64,{"".join(data[kind].split())}"></p>'
    if "text/html" in data and data.get("text/plain", "<").startswith("<"):
        return f'<iframe sandbox width="100%" height="600" srcdoc="{html.escape(data["text/html"])}"></iframe>'
    return data.get("text/markdown")


def fenced(text: str, language: str = "") -> str:
    return f"````{language or 'text'}\n{COLOURS.sub('', text).rstrip()}\n````" if text.strip() else ""
