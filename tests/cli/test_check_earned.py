"""`jaxref check` reads all that a file or a reply holds, and passes nothing that it could not examine."""

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.cases import flowing
from tests.cli.mock_servers import Engine, logits_of
from tests.cli.test_check_servers import PROMPT, checked, live, request, saved
from tests.diagnosis.engines import float32_dump
from tests.evaluation.tiny import refusal, result, run
from tests.tiny import model_of


def verdicts(report):
    return {each["name"]: each["verdict"] for each in report["exercises"] if each["verdict"] != "rounding"}


def lists_of(reply):
    given = reply["choices"][0]["logprobs"]
    return given["token_logprobs"], given["top_logprobs"]


def written(folder, **arrays):
    np.savez(folder / "dump.npz", **{"tokens": PROMPT, "logits": logits_of(PROMPT)} | arrays)
    return folder / "dump.npz"


def test_an_inconclusive_check_exits_with_3_and_says_so_in_each_form(model, tmp_path):
    path = written(tmp_path, logits=np.where(np.arange(30)[:, None] < 4, logits_of(PROMPT), -np.inf))
    done = run("check", model, path, "--precision", "f32", "--html", tmp_path / "page.html")
    page, report = (tmp_path / "page.html").read_text(), checked(model, path)
    assert (done.status, report["verdict"], report["judged_positions"]) == (3, "inconclusive", 4)
    assert report["unjudged"][0] in flowing(done.out) and report["unjudged"][0] in page
    assert 'class="inconclusive"' in page and "position 3: " in page and "position 4: " not in page


@pytest.mark.parametrize("names", [["0.mixer.out"], ["layer_0", "layer_1"], ["hidden_state.0", "hidden_state.1"]])
def test_arrays_under_other_names_are_judged(model, tmp_path, names):
    assert checked(model, written(tmp_path, **dict.fromkeys(names, np.ones((30, 64)))))["first_layer"] == 0


@pytest.mark.parametrize(
    ("name", "said"),
    [
        *[(name, repr(name)) for name in ("min_p", "labels", "mask", "9.mixer.out", "log_probs", "input_ids")],
        ("layer_1", "not number 0"),
        ("position_ids", "position_ids"),
    ],
)
def test_an_array_that_would_go_unread_is_refused_by_name(model, tmp_path, name, said):
    assert said in refusal("check", model, written(tmp_path, **{name: np.ones(30, int)}), "--precision", "f32")


def test_a_padded_file_passes(model, tmp_path):
    dump = float32_dump(model_of("llama"), np.array(PROMPT))
    padded = {"tokens": [0, 0, *PROMPT], "logits": np.pad(dump["logits"], [(2, 0), (0, 0)])}
    path = written(tmp_path, **padded, attention_mask=np.arange(32) >= 2, position_ids=np.arange(32))
    assert checked(model, path)["verdict"] == "rounding"


@pytest.mark.parametrize("name", ["own.npz", "own.safetensors"])
def test_what_logits_captures_is_judged(model, words, tmp_path, name):
    flags = "--capture", "0.mixer.out", "--capture", "1.*.window", "--layers", "--ignore-key", "use_cache"
    result("logits", model, words, "--out", tmp_path / name, *flags)
    assert (load_file if name.endswith("s") else np.load)(tmp_path / name)["tokens"].tolist() == PROMPT
    report = checked(model, tmp_path / name)
    assert report["verdict"] == "rounding" and report["stages"][0]["name"] == "0.mixer.out"


def test_an_output_has_the_format_that_its_suffix_names(model, words, tmp_path):
    loss = result("grads", model, words, "--only", "model.norm.weight", "--out", tmp_path / "grads.npz")["loss"]
    with np.load(tmp_path / "grads.npz") as file:
        assert file["loss"] == loss and file["model.norm.weight"].shape == (64,)
    for command in (
        ("logits", words, "--out"),
        ("grads", words, "--out"),
        ("check", written(tmp_path), "--precision", "f32", "--html"),
        ("eval", words, "--protocol", "llama.cpp", "--kl-divergence-base"),
    ):
        assert "would not be a .npy file" in refusal(command[0], model, *command[1:], tmp_path / "out.npy")


@pytest.mark.parametrize("value", [None, -9999.0])
def test_a_server_that_gives_nothing_from_its_third_token_is_inconclusive(model, words, value):
    def spoil(reply):
        own, tops = lists_of(reply)
        for at in range(len(own) - reply["usage"]["completion_tokens"] + 2, len(own)):
            own[at], tops[at] = value, value and dict.fromkeys(tops[at], value)

    report = live(model, words, Engine("vllm", spoil=spoil))
    assert report["verdict"] == "inconclusive" and "In decoding, 2 of 32 positions" in report["unjudged"][0]
    assert list(verdicts(report)) == ["decoding", "prefix", "together"]


def test_a_server_whose_greedy_token_is_not_its_best_is_a_fault(model, words):
    report = live(model, words, Engine("vllm", greedy_rank=1))
    assert (report["mismatch"], verdicts(report)) == ("greedy", {"decoding": "fault"})


@pytest.mark.parametrize(
    ("rank", "more", "verdict"),
    [(0, {}, "rounding"), (1, {}, "fault"), (1, {"logit_bias": {"7": -100}}, "rounding")],
)
def test_a_saved_greedy_choice_is_judged_unless_it_was_steered(model, tmp_path, rank, more, verdict):
    asked = request(temperature=0, **more)
    path = saved(tmp_path, {"request": asked, "reply": Engine("vllm", greedy_rank=rank).reply(asked)})
    assert checked(model, path)["verdict"] == verdict


def lower_own(reply):
    (own, tops), names = lists_of(reply), reply["choices"][0]["logprobs"]["tokens"]
    own[next(at for at in range(1, len(own)) if names[at] in tops[at])] -= 0.5


def other_copy(reply):
    rows = [{name[9:]: {"logprob": x - 0.5} for name, x in top.items()} for top in lists_of(reply)[1][1:30]]
    reply["choices"][0]["prompt_logprobs"] = [None, *rows]


def even_ids(reply):
    tops, names = lists_of(reply)[1], reply["choices"][0]["logprobs"]["tokens"]
    for at in range(1, len(tops)):
        tops[at] = {name: x for name, x in tops[at].items() if int(name[9:]) % 2 == 0 or name == names[at]}


def cut_short(reply):
    reply["usage"]["completion_tokens"] += 24


def no_lists_later(reply):
    lists_of(reply)[1][32:] = [None] * 22


def unknown_name(reply):
    reply["choices"][0]["logprobs"]["tokens"][38] = "no token's text"


def text_alone(reply):
    reply["choices"][0]["logprobs"] = None


@pytest.mark.parametrize(
    ("spoil", "verdict", "mismatch"),
    [
        (lower_own, "fault", "contradiction"),
        (other_copy, "fault", None),
        (even_ids, "fault", "top_k"),
        *[(each, "inconclusive", None) for each in (cut_short, no_lists_later, unknown_name, text_alone)],
    ],
)
def test_no_part_of_a_saved_reply_is_dropped_in_silence(model, tmp_path, spoil, verdict, mismatch):
    report = checked(
        model, saved(tmp_path, {"request": request(), "reply": Engine("vllm", spoil=spoil).reply(request())})
    )
    assert report["verdict"] == verdict and mismatch in (None, report["mismatch"])
