"""A program written against a release keeps working. Additions pass; removals and changes fail."""

import json
import os
import subprocess
import sys

import pytest

from tests import manual
from tests.checkpoint.tiny import config_of
from tests.release import commands, names
from tests.release.stored import RECORDS, differences, each

# Deliberate changes, each as (released, now), with the reason why no program that was right is broken.
CORRECTED = {
    # The default is still room for 1,024 tokens, but it no longer declares a context, which misled LongRope.
    "jaxref.init_state": ("capacity=1024", "capacity=None"),
}
# Runs a command as if the files of a folder lay in jaxref/architectures/families.
WITH_A_FAMILY = f"""
import pkgutil, sys, jaxref.architectures.families
jaxref.architectures.families.__path__.append(sys.argv.pop(1))
pkgutil.resolve_name("{commands.SCRIPTS["jaxref"]}")()
"""


@pytest.fixture(scope="module")
def example_files(tmp_path_factory):
    return manual.write_files(tmp_path_factory.mktemp("manual"))


def broken(recorded, current):
    def served(name, line):
        forms = (line, line.replace(*CORRECTED.get(name, ("", ""))))
        return name in current and any(names.serves(form, current[name]) for form in forms)

    return [
        f"{name} {line} is now {current.get(name, 'gone')}" for name, line in recorded.items() if not served(name, line)
    ]


@pytest.mark.parametrize(("release", "dotted"), [pair for pair in each("names") if names.LM_EVAL not in pair[1]])
def test_a_public_name_takes_the_same_calls(release, dotted):
    assert broken(RECORDS[release]["names"][dotted], names.uses(dotted)) == []


@pytest.mark.parametrize(("release", "module"), each("exported"))
def test_a_star_import_gives_the_same_names(release, module):
    assert set(RECORDS[release]["exported"][module]) - set(names.exported(module)) == set()


@pytest.mark.parametrize("release", RECORDS)
def test_results_keep_their_members(release, workplace):
    assert broken(RECORDS[release]["results"], names.results("llama")) == []


@pytest.mark.parametrize("release", RECORDS)
def test_a_family_written_as_the_manual_showed_is_found_and_read(release, tmp_path):
    (tmp_path / "example.py").write_text("\n".join(RECORDS[release]["adding a family"]))
    config = config_of("llama", {"model_type": "example"})
    sizes = ("model_type", "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    (tmp_path / "config.json").write_text(json.dumps({key: config[key] for key in sizes}))
    arguments = [sys.executable, "-c", WITH_A_FAMILY, tmp_path, "inspect", tmp_path / "config.json", "--json"]
    done = subprocess.run(arguments, capture_output=True, text=True, env=os.environ | {"XDG_CACHE_HOME": os.devnull})
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert [found[key] for key in ("family", "layers", "width", "vocab")] == ["example", 2, 64, 256]


@pytest.mark.parametrize(("release", "page"), each("examples"))
@pytest.mark.thorough
def test_the_examples_of_a_released_page_run(release, page, example_files, tmp_path):
    (tmp_path / "page.md").write_text("\n".join(RECORDS[release]["examples"][page]))
    manual.run_page(str(tmp_path / "page.md"), example_files, tmp_path / "folder")


@pytest.mark.parametrize(("release", "family"), each("site shapes"))
def test_sites_keep_their_names_and_shapes(release, family):
    assert differences(RECORDS[release]["site shapes"][family], names.site_shapes(family), 0) == []


@pytest.mark.parametrize(("release", "checkpoint"), each("parameter keys"))
def test_parameters_keep_their_keys(release, checkpoint):
    assert set(RECORDS[release]["parameter keys"][checkpoint]) - set(names.parameter_keys(checkpoint)) == set()


@pytest.mark.parametrize(("release", "checkpoint"), each("sites"))
@pytest.mark.thorough
def test_near_calls_keep_their_site_names(release, checkpoint):
    assert set(RECORDS[release]["sites"][checkpoint]) - set(names.sites(checkpoint)) == set()


@pytest.mark.parametrize("release", RECORDS)
def test_commands_keep_their_flags(release):
    assert commands.broken_flags(RECORDS[release]["flags"], commands.flags()) == []


@pytest.mark.parametrize(("release", "line"), each("JSON keys"))
def test_a_command_keeps_its_json_keys(release, line, workplace):
    assert set(RECORDS[release]["JSON keys"][line]) - commands.key_paths(commands.printed(line)) == set()


@pytest.mark.parametrize(
    ("new", "serves"),
    [
        ("(a, b=1, *, c=2)", True),
        ("(a, b=1, d=0, *, e=None, c=2)", True),
        ("(a=0, b=1, c=2)", True),
        ("(a, *, b=1, c=2)", False),
        ("(a, /, b=1, *, c=2)", False),
        ("(a, d=0, b=1, *, c=2)", False),
        ("(z, b=1, *, c=2)", False),
        ("(a, b=2, *, c=2)", False),
        ("(a, b, *, c=2)", False),
        ("(a, b=1)", False),
        ("(a, b=1, *, c=2, d)", False),
        ("attribute", False),
    ],
)
def test_only_additions_to_a_signature_pass(new, serves):
    assert names.serves("(a, b=1, *, c=2)", new) == serves


@pytest.mark.parametrize(
    ("current", "problems"),
    [
        ({"run --mode": ["default a", "takes a", "takes b", "takes c"], "run --new": ["default 1"]}, 0),
        ({"run --mode": ["default a", "takes a", "takes b"], "new #0": ["required"]}, 0),
        ({"run --mode": ["default a", "takes a", "takes b"], "run --new": ["required"]}, 1),
        ({"run --mode": ["default b", "takes b"]}, 2),
        ({}, 1),
    ],
)
def test_only_additions_to_the_flags_pass(current, problems):
    assert len(commands.broken_flags({"run --mode": ["default a", "takes a", "takes b"]}, current)) == problems
