"""`eval`, `compare` and the lm-eval adapter on SmolLM2, against llama-perplexity and the harness's `hf` model."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest

from jaxref.evaluation.base_file import BaseReader
from tests.evaluation.tiny import result
from tests.peers import smollm2

WINDOW, WINDOWS = 128, 3
STORY = """The ferry left the harbour at seven, as it had every morning for thirty years. The captain knew the channel
so well that he rarely looked at the chart. On the left were the salt marshes, where the birds came in autumn, and on
the right stood the old lighthouse, which had been turned into a small museum. Most of the passengers were children on
their way to school. They sat at the back of the boat and finished their homework, or pretended to.

One morning in November the fog was so thick that nobody could see the water. The captain slowed the engine and asked
the children to be quiet, so that he could hear the bell on the buoy. They listened for a long time. At last the
youngest girl said that she could hear it, far to the left of where it should have been. The captain thought about this,
and then he turned the wheel. Ten minutes later the pier came out of the fog, straight ahead of them.

The next day the newspaper printed a short article about it. It said that the tide had been 12 inches higher than usual,
and that the town council would buy a radar for the ferry. The children were disappointed, because they had hoped to be
asked to listen again. The captain had the radar fitted in the spring. He kept it covered with a towel, and on foggy
days he still slowed the engine and asked for quiet. When he retired, the girl was studying to be an engineer in the
city. She came back for the party, and she brought him a recording of the bell, which he played once and put away.

Years later she designed a bridge across the same channel. It took four summers to build, and when it opened the ferry
was sold to a man who wanted to turn it into a restaurant. She asked the council to leave the buoy where it was.
"""
PROTOCOL = "--protocol", "llama.cpp", "--window", WINDOW, "--max-windows", WINDOWS


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "story.txt"
    path.write_text("<|im_start|>" + STORY)
    return path


def figure(done, label):
    return float(re.search(rf"{label}\s*[=:]\s*(-?[\d.]+)", done.stdout + done.stderr)[1])


def test_perplexity_and_base_files_agree_with_llama_cpp(llama_cpp, smollm2_gguf, text, tmp_path):
    model, ours, theirs = smollm2_gguf("Q4_K_M"), tmp_path / "ours", tmp_path / "theirs"
    tool = "llama-perplexity", "-m", model, "-c", WINDOW, "-t", 1, "--kl-divergence-base"
    perplexity = figure(llama_cpp.tool(*tool, theirs, "-f", text, "--chunks", WINDOWS), "Final estimate: PPL")
    found = result("eval", model, text, *PROTOCOL, "--kl-divergence-base", ours)
    np.testing.assert_array_equal(
        *([each.tokens for each in BaseReader(path).windows(None)] for path in (ours, theirs))
    )
    assert found["perplexity"] == pytest.approx(perplexity, rel=0.01)

    read_by_them, read_by_us = llama_cpp.tool(*tool, ours, "--kl-divergence"), result("compare", theirs, model, text)
    assert figure(read_by_them, r"Mean PPL\(base\)") == pytest.approx(
        result("compare", ours, model)["a"]["perplexity"], rel=1e-5
    )
    assert abs(figure(read_by_them, r"Mean\s+KLD")) < 0.01 and abs(read_by_us["kl"]) < 0.01
    assert read_by_us["b"]["nll"] == pytest.approx(found["nll"], rel=0, abs=1e-12)
    print("llama.cpp", perplexity, figure(read_by_them, r"Mean\s+KLD"), "jaxref", found["perplexity"], read_by_us["kl"])


def test_float32_is_within_1e_5_of_float64(text):
    found = result("eval", smollm2.folder(), text, "--window", WINDOW, "--max-windows", 2, "--dtype", "float32")
    assert found["audit"]["tokens"] == found["tokens"] and 0 < abs(found["audit"]["difference"]) < 1e-5
    print("float32", found["audit"])


def write_tasks(folder):
    rows = [
        {
            "question": "The capital of the country that lies between Spain and Belgium, and is called France, is",
            "choices": ["Paris", "a large fish"],
            "label": 0,
            "text": STORY[:70],
        },
        {"question": "One, two, three,", "choices": ["blue", "four"], "label": 1, "text": STORY[70:190]},
    ]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    source = {"data_files": {"test": str(folder / "rows.jsonl")}, "cache_dir": str(folder / "cache")}
    generation = {"until": [".", "\n"], "max_gen_toks": 5}
    tasks = {
        "multiple_choice": ("acc", {"doc_to_text": "question", "doc_to_choice": "choices", "doc_to_target": "label"}),
        "loglikelihood_rolling": ("bits_per_byte", {"doc_to_text": "", "doc_to_target": "text"}),
        "generate_until": (
            "exact_match",
            {"doc_to_text": "question", "doc_to_target": " {{choices[label]}}", "generation_kwargs": generation},
        ),
    }
    for kind, (metric, settings) in tasks.items():
        task = {"task": f"local_{kind}", "output_type": kind, "dataset_path": "json", "dataset_kwargs": source}
        task |= {"test_split": "test", "metric_list": [{"metric": metric}]}
        (folder / f"{kind}.yaml").write_text(json.dumps(task | settings))
    return [f"local_{kind}" for kind in tasks]


CHAT = ["--apply_chat_template", "--system_instruction", "Be brief."]


@pytest.mark.parametrize(("length", "flags"), [(16, []), (64, CHAT)], ids=["plain", "chat"])
def test_a_local_task_gives_the_scores_of_the_hf_model(pytestconfig, tmp_path, monkeypatch, length, flags):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.chdir(pytestconfig.rootpath)  # where `python -m` finds tests.peers
    tasks = write_tasks(tmp_path)

    def answers(module, name, extra):
        arguments = [
            "--model",
            name,
            "--model_args",
            f"pretrained={smollm2.folder()},max_length={length}{extra}",
            *flags,
        ]
        arguments += ["--tasks", ",".join(tasks), "--include_path", tmp_path, "--batch_size", "2", "--device", "cpu"]
        arguments += ["--log_samples", "--output_path", tmp_path / name]
        done = subprocess.run([sys.executable, "-m", module, *arguments], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-3000:]
        scores = json.loads(next((tmp_path / name).glob("*/results_*")).read_text())["results"]
        files = [next((tmp_path / name).glob(f"*/samples_{task}_*")) for task in tasks]
        return scores, [
            np.array([json.loads(line)["resps"] for line in file.read_text().splitlines()]) for file in files
        ]

    scores, (choices, rolling, texts) = answers("jaxref.evaluation.lm_eval", "jaxref", "")
    their_scores, (their_choices, their_rolling, their_texts) = answers(
        "tests.peers.run_harness", "hf", ",dtype=float64"
    )
    for task, metric in zip(tasks, ("acc,none", "bits_per_byte,none", "exact_match,none"), strict=True):
        assert scores[task][metric] == pytest.approx(their_scores[task][metric], rel=1e-10)
    np.testing.assert_allclose(choices[..., 0].astype(float), their_choices[..., 0].astype(float), rtol=0, atol=1e-10)
    np.testing.assert_allclose(rolling.astype(float), their_rolling.astype(float), rtol=0, atol=1e-10)
    assert choices[..., 1].tolist() == their_choices[..., 1].tolist()
    assert texts.tolist() == their_texts.tolist()
