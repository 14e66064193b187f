"""The Python examples of the README and the manual, run on a tiny model in place of the released one."""

import re
from pathlib import Path

import pytest

from tests.cases import checkpoint

ROOT = Path(__file__).parent.parent
PAGES = ["README.md", "docs/api.md", "docs/arithmetic.md", "docs/kernels.md"]
EXAMPLES = {
    f"{page} {number}": example
    for page in PAGES
    for number, example in enumerate(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL))
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_meets_its_own_assertions(name):
    assert "assert " in EXAMPLES[name]
    exec(EXAMPLES[name].replace('"HuggingFaceTB/SmolLM2-135M-Instruct"', repr(str(checkpoint("llama")))), {})


def test_every_link_between_pages_leads_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\(([\w./-]+\.md)", page.read_text()):
            assert (page.parent / target).exists(), (page, target)
