"""What a release's user docs show. Only that is promised, so a record keeps nothing else."""

import ast
import inspect
import json
import re

from tests.release import names

FOR_CONTRIBUTORS = "architecture.md"
FENCED = re.compile(r"^ *```\w*\n.*?^ *```", re.DOTALL | re.MULTILINE)
EXAMPLE = re.compile(r"^(?: *<!-- not run: [^\n]+ -->\s*\n)? *```(?:python|sh|bash)\n.*?^ *```", re.DOTALL | re.M)
# "Adding a family" shows these only in part, so its example is run in place of holding their whole signatures.
FOR_FAMILIES = ("jaxref.architectures.", "jaxref.spec.")
SHOWN_OF_FAMILIES = (
    "Settings.expect", "Settings.ignore", "Settings.layers",
    "Family.defaults", "Family.spellings", "Family.names", "Family.gguf_names", "Family.frame",
)  # fmt: skip
# Members whose names the docs use for something else.
NOT_MEANT = (".of", ".part", ".shared", "site.replace", "router.replace")


class Manual:
    """The README, the pages and the notebooks under `root`, and the docstrings that the site's reference prints."""

    def __init__(self, root):
        paths = [root / "README.md", *sorted(root.glob("docs/**/*.md"))]
        self.pages = {str(path.relative_to(root)): path.read_text() for path in paths if path.name != FOR_CONTRIBUTORS}
        cells = [cell for path in root.glob("notebooks/*.ipynb") for cell in json.loads(path.read_text())["cells"]]
        programs = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
        self.text = "\n".join([*self.pages.values(), *("".join(cell["source"]) for cell in cells)])
        self.programs = re.findall(r"```python\n(.*?)```", self.text, re.DOTALL)
        self.programs += [re.sub(r"(?m)^[%!].*", "", program) for program in programs]
        self.listed = re.findall(r"(?m)^- \[`(jaxref[\w.]*)`\]", self.pages.get("docs/reference/python.md", ""))
        docstrings = "\n".join(text for dotted in self.listed for text in _docstrings(dotted))
        prose = FENCED.sub("", self.text) + docstrings
        code = [*FENCED.findall(self.text), *programs, *re.findall(r"`[^`]+`", prose)]
        self.words = set(re.findall(r"--[\w-]+|\w+", "\n".join(code)))
        self.words |= {word[2:].replace("-", "_") for word in self.words if word.startswith("--")}
        self.words.update(re.findall(r"(?m)^    (\w+): ", docstrings))

    def dotted_names(self):
        found = set(re.findall(r"\bjaxref(?:_training)?(?:\.[A-Za-z]\w*)+", self.text))
        for program in self.programs:
            nodes = list(ast.walk(ast.parse(program)))
            imports = [node for node in nodes if isinstance(node, ast.ImportFrom) and node.module.startswith("jaxref")]
            aliases = {
                each.asname or each.name: f"{node.module}.{each.name}" for node in imports for each in node.names
            }
            found.update(aliases.values())
            for node in nodes:
                if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in aliases:
                    found.add(f"{aliases[node.value.id]}.{node.attr}")
        exports = (name for module in names.MODULES if module != "jaxref.errors" for name in names.exported(module))
        return found | {name for name in exports if name.rpartition(".")[2] in self.words}

    def examples(self):
        """The blocks of each page that has Python, as lines of Markdown."""
        pages = {page: "\n".join(EXAMPLE.findall(text)) for page, text in self.pages.items()}
        return {page: text.splitlines() for page, text in pages.items() if "```python" in text}

    def shows(self, path):
        """Whether each word of a path such as "worst[].kl" is shown. The pages give two endings by a pattern."""
        words = re.findall(r"--[\w-]+|[A-Za-z_]\w*", path)
        return all({word, re.sub(r"_(stderr|text)$", "", word)} & self.words for word in words)

    def lines(self, dotted, lines):
        """Those lines of `names.uses` that the docs show."""
        if dotted.startswith(FOR_FAMILIES):
            shown = [name for name in lines if name.endswith(SHOWN_OF_FAMILIES) and self.shows(name.split(".")[-1])]
            return {dotted: names.PRESENT} | {name: lines[name] for name in shown}
        kept = {name: line for name, line in lines.items() if self._shows_line(dotted, name)}
        if lines[dotted].startswith("(") and inspect.isclass(names.resolve(dotted)) and not self._constructs(dotted):
            kept[dotted] = names.PRESENT
        return kept

    def _shows_line(self, dotted, name):
        if not name.startswith(f"{dotted}."):
            return not name.endswith("derives from StrEnum")
        member = name.removeprefix(f"{dotted}.")
        if dotted in self.listed and getattr(vars(names.resolve(dotted)).get(member), "__doc__", None):
            return member != "replace" or dotted == "jaxref.State"  # which flax gives every pytree
        return self.shows(member) or self.shows(member.lower())

    def _constructs(self, dotted):
        """Users make some classes themselves, and only receive the others."""
        described = dotted in self.listed and "Args:" in names.resolve(dotted).__doc__
        return (
            described or dotted.startswith("jaxref.ops.") or re.search(rf"\b{dotted.rpartition('.')[2]}\(", self.text)
        )

    def result(self, value):
        """A command's JSON without the keys that are not shown."""
        if isinstance(value, dict):
            return {key: self.result(item) for key, item in value.items() if self.shows(key)}
        return [self.result(item) for item in value] if isinstance(value, list) else value

    def part_of(self, record):
        """The record without what the docs do not show."""
        public = self.dotted_names()

        def lists(section):
            return {key: list(filter(self.shows, paths)) for key, paths in record[section].items()}

        def members(lines):
            meant = (name for name in lines if not name.endswith(NOT_MEANT))
            return {name: lines[name] for name in meant if self.shows(name.split(".")[-1])}

        def results(section, *keys):
            return {
                line: kept | {key: self.result(kept[key]) for key in keys} for line, kept in record[section].items()
            }

        return record | {
            "names": {name: self.lines(name, lines) for name, lines in record["names"].items() if name in public},
            "exported": {
                module: kept for module, every in record["exported"].items() if (kept := sorted(public & set(every)))
            },
            "results": members(record["results"]),
            "parameter keys": lists("parameter keys"),
            "sites": lists("sites"),
            "site shapes": {
                family: {site: shape for site, shape in sites.items() if self.shows(site)}
                for family, sites in record["site shapes"].items()
            },
            "flags": {flag: terms for flag, terms in record["flags"].items() if self.shows(flag.split()[-1])},
            # `inspect` has a key "spec", and the docs do not say what lies within it.
            "JSON keys": {
                line: [path for path in paths if not path.startswith("spec.")]
                for line, paths in lists("JSON keys").items()
            },
            "dumps": {line: self.result(kept) for line, kept in record["dumps"].items()},
            "unfinished evaluations": results("unfinished evaluations", "summary", "documents"),
            "unfinished bakes": results("unfinished bakes", "report"),
            "finished bakes": results("finished bakes", "report"),
        }


def _docstrings(dotted):
    found = names.resolve(dotted)
    members = [each for name, each in vars(found).items() if name[0] != "_"] if inspect.isclass(found) else []
    own = [each for each in members if inspect.isroutine(each) or isinstance(each, property)]
    return [inspect.cleandoc(each.__doc__) for each in (found, *own) if each.__doc__]
