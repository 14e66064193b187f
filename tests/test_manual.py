"""The examples and the links of the README and the manual. tests/manual.py says how an example is run."""

import re

import pytest
from typer.main import get_command

import jaxref.cli
import jaxref_training.cli
from benchmarks import figures
from tests import manual
from tests.manual import PAGES, ROOT

APPS = {"jaxref": jaxref.cli.app, "jaxref-bake": jaxref_training.cli.app}
# The other pages' examples run with the thorough tests.
QUICK = ("README.md",)
WITH_EXAMPLES = [
    pytest.param(page, marks=() if page in QUICK else pytest.mark.thorough)
    for page in PAGES
    if any(not block.not_run for block in manual.blocks(page))
]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return manual.write_files(tmp_path_factory.mktemp("manual"))


@pytest.mark.parametrize("page", WITH_EXAMPLES)
def test_the_examples_of_a_page_run(page, files, tmp_path):
    manual.run_page(page, files, tmp_path)


@pytest.mark.parametrize("page", [page for page in PAGES if manual.blocks(page)])
def test_every_example_parses_and_has_only_real_flags(page):
    for block in manual.blocks(page):
        if block.language == "python":
            block.compiled()
            continue
        for line in block.commands():
            words, _ = manual.jaxref_words(re.sub(r"\$\{?\w+\}?", "1", line))
            if words and not {"--help", "--version"} & set(words):
                name, command = words[0], get_command(APPS[words.pop(0)])
                command = command.commands[words.pop(0)] if name == "jaxref" else command
                assert command.make_context(name, words).params, line


def test_each_table_of_figures_is_shown_once_and_is_fresh():
    assert list(figures.stale_pages()) == [], "run `python -m benchmarks.figures`"
    shown = [found[2] for text in figures.pages().values() for found in figures.SHOWN.finditer(text)]
    assert sorted(shown) == sorted(figures.read())


def test_a_recorded_row_replaces_only_its_own_and_reaches_the_page(tmp_path):
    (tmp_path / "benchmarks").mkdir()
    (tmp_path / figures.RESULTS).write_text("{}")
    (page := tmp_path / "README.md").write_text("<!-- figures: speed -->\n<!-- end of figures -->\n")
    figures.record("speed", [["work", "time"], ["a", "1 s"], ["b", "2 s"]], "one machine", tmp_path)
    figures.record("speed", [["work", "time"], ["a", "3 s"]], "one machine", tmp_path)
    figures.record("speed", [["work", "time"], ["a", "4 s"]], root=tmp_path)
    assert re.findall(r"\| (\w) \| (\d) s", page.read_text()) == [("a", "3"), ("b", "2"), ("a", "4")]
    assert figures.this_machine() in page.read_text()
    page.write_text(page.read_text().replace("2 s", "1 s"))
    assert list(figures.stale_pages(tmp_path)) == [page]


def prose(path):
    return manual.FENCE.sub("", path.read_text("utf-8"))


def anchors(path):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_every_link_leads_somewhere_in_the_repository(page):
    broken = []
    for target, anchor in re.findall(r"\]\(([\w./-]*)(?:#([^)]+))?\)", re.sub(r"`[^`\n]*`", "", prose(ROOT / page))):
        path = (ROOT / page).parent / target if target else ROOT / page
        # The site makes the headings of the API from docstrings, and `make docs` checks those.
        has_anchor = not anchor or anchor.startswith("jaxref") or not path.is_file() or anchor in anchors(path)
        if not (path.exists() and has_anchor):
            broken.append(f"{target}#{anchor}".rstrip("#"))
    assert broken == []


@pytest.mark.parametrize(
    ("example", "complaint"),
    [
        ("```sh\njaxref eval absent.gguf text.txt\n```", "exits with 2"),
        ("```sh\nNAME=absent.txt\ncat > made.txt <<END\nwords\nEND\ncat made.txt \\\n  $NAME\n```", "absent.txt"),
        ("```sh\npip install .\n```", "not run"),
        ("<!-- not run: a sketch -->\n```python\n1 / 0\n```\n```python\nassert False, 'ran'\n```", "ran"),
        ("```python\nx = 7\n```\n```python\nimport torch\n```\n```python\nassert not x, x\n```", "7"),
    ],
)
def test_a_broken_example_fails(example, complaint, tmp_path):
    (tmp_path / "files").mkdir()
    (tmp_path / "page.md").write_text(example)
    with pytest.raises(AssertionError, match=complaint):
        manual.run_page(str(tmp_path / "page.md"), tmp_path / "files", tmp_path / "folder")
