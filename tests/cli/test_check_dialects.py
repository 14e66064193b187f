"""`jaxref check` speaks to each kind of server, and holds its chat template and its cache to the model's."""

import json
import re

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models

from tests.cli.mock_servers import Engine, serving
from tests.cli.test_check_servers import WORDS, checked, live, request, saved
from tests.evaluation.tiny import refusal, run, with_template, with_tokenizer

thorough = pytest.mark.thorough
# A tiny model's likeliest bytes are no UTF-8, so these servers have a character for each token.
CHARACTERS = [chr(token if token == 10 or 32 <= token < 127 else 0x400 + token) for token in range(256)]
IN_CHARACTERS = {
    "spell": lambda token: CHARACTERS[token].encode(),
    "tokenise": lambda text: [*map(CHARACTERS.index, text)],
}
MESSAGES = [{"role": "user", "content": "Who counted them?"}]


@pytest.fixture(scope="module")
def lettered(tmp_path_factory):
    folder = with_tokenizer(tmp_path_factory.mktemp("lettered"))
    tokenizer = Tokenizer(models.BPE({text: token for token, text in enumerate(CHARACTERS)}, []))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="module")
def chatty(tmp_path_factory):
    folder = with_template(with_tokenizer(tmp_path_factory.mktemp("chatty")))
    (folder / "tokenizer_config.json").write_text('{"bos_token": "<s>", "eos_token": "</s>"}')
    return folder


def lines(report):
    return {each["name"]: (each["verdict"], each["positions"]) for each in report["exercises"]}


@pytest.mark.parametrize("fault", [None, pytest.param("decoding", marks=thorough)])
@pytest.mark.parametrize("kind", ["tensorrt_llm", "ollama", "llama-cpp-python", "mlx-lm"])
def test_a_server_is_asked_in_its_own_dialect(lettered, words, kind, fault):
    report = live(lettered, words, engine := Engine(kind, fault, **IN_CHARACTERS))
    assert (report["verdict"], report["first_exercise"]) == ("fault" if fault else "rounding", fault)
    assert [lines(report)[name][1] for name in ("prefill", "decoding", "together")] == [16, 32, 96]
    assert not engine.refused


@pytest.mark.parametrize(
    ("kind", "most", "listed"),
    [("mlx-lm", 20, 11), *[pytest.param(*each, marks=thorough) for each in [("vllm", 7, 8), ("tensorrt_llm", 1, 2)]]],
)
def test_an_unknown_server_is_asked_for_as_many_as_it_allows(lettered, words, kind, most, listed):
    report = live(lettered, words, engine := Engine(kind, most_listed=most, **IN_CHARACTERS), "/v1/completions")
    assert report["verdict"] == "rounding" and any(f"top {listed} entries" in note for note in report["notes"])
    assert {path for path, _ in engine.asked} == {"/v1/completions"}


def test_a_refusal_of_every_dialect_is_passed_on(model, words):
    def answer(handler, body):
        return (400, {"error": {"message": "too long"}}) if handler.path == "/v1/completions" else (404, {})

    with serving(answer) as url:
        assert "400: too long" in refusal("check", model, "--server", url, words)


@pytest.mark.parametrize("kind", ["sglang", "tensorrt_llm", "ollama", "llama-cpp-python"])
def test_the_text_of_a_reply_settles_parts_of_characters(model, words, tmp_path, kind):
    asked = request(echo=False, logprobs=20)
    reply = Engine(kind, sampled=list("a今天, é😀 to it".encode())).reply(asked)
    assert lines(checked(model, saved(tmp_path, reply), "--text", words)) == {"decoding": ("rounding", 21)}


def test_tokens_that_nothing_settles_are_no_fault(model, words, tmp_path):
    reply = Engine("llama-cpp-python", sampled=[97, 0xE4, 0x80, *b"boats and more"]).reply(request(echo=False))
    assert checked(model, saved(tmp_path, reply), "--text", words)["verdict"] == "inconclusive"


def test_a_count_of_tokens_that_is_not_the_tokenizers_is_a_fault_of_the_tokens_alone(model, words):
    report = live(model, words, Engine("ollama", tokenise=lambda text: [7, 7, *text.encode()]))
    found = report["token_mismatch"]
    assert (report["verdict"], found["position"], found["logits_verdict"]) == ("fault", None, "inconclusive")
    assert "has 32 tokens, and the model's own 30" in found["explanation"]


def with_system(messages):
    return Engine("vllm").render([{"role": "system", "content": "Hi"}, *messages])


def with_two_bos(messages):
    return [1, *Engine("vllm").render(messages)]


@pytest.mark.parametrize(
    ("kind", "render", "position", "said"),
    [
        ("vllm", None, None, None),
        ("vllm", with_system, 1, None),
        ("sglang", with_two_bos, 1, "a second BOS"),
        ("llamacpp", with_system, 1, None),
        ("tensorrt_llm", with_two_bos, 1, "That is a guess"),
    ],
)
def test_a_saved_chat_is_held_to_the_models_template(chatty, tmp_path, kind, render, position, said):
    asked = {"messages": MESSAGES, "max_tokens": 16, "logprobs": True, "top_logprobs": 20}
    asked |= {"return_token_ids": True, "verbose": True}
    reply = Engine(kind, **{"render": render} if render else {}).reply(asked)
    report = checked(chatty, saved(tmp_path, {"request": asked, "reply": reply}))
    found = report["token_mismatch"] or {"position": None, "logits_verdict": report["verdict"], "explanation": None}
    assert (found["position"], found["logits_verdict"]) == (position, "rounding")
    assert said in found["explanation"] if said else not found["explanation"]


@pytest.mark.parametrize(("path", "verdict"), [("/api/chat", "fault"), ("", "rounding")])
def test_a_live_servers_template_is_compared(chatty, words, path, verdict):
    report = live(chatty, words, Engine("ollama", render=with_system), path)
    assert report["verdict"] == verdict
    if path:
        assert (report["token_mismatch"]["position"], report["token_mismatch"]["logits_verdict"]) == (1, "rounding")
    else:
        assert any("at position 1 the engine has 115 's'" in note for note in report["notes"])


@pytest.mark.parametrize(("fault", "states"), [(None, True), ("prefix", True), ("prefix", False)])
def test_a_short_text_is_made_long_enough_for_the_largest_block(model, words, fault, states):
    with serving(Engine("vllm", fault, block=640, states_cache=states)) as url:
        report = checked(model, "--server", url, words, "--context", 768)
    assert (report["first_exercise"], lines(report)["prefix"][0]) == (fault, "fault" if fault else "rounding")


@pytest.mark.parametrize(
    ("engine", "advice"),
    [(Engine("llamacpp", block=None), "took nothing"), (Engine("vllm", states_cache=False), "does not say")],
)
def test_a_cache_that_was_not_seen_to_be_hit_makes_only_its_exercise_inconclusive(model, words, engine, advice):
    with serving(engine) as url:
        report = checked(model, "--server", url, words, "--context", 128)
    assert (report["verdict"], lines(report)["prefix"][0]) == ("rounding", "inconclusive")
    assert any(advice in note for note in report["notes"])


@pytest.mark.parametrize(("kind", "drafts"), [("transformers", False), ("llamacpp", True)])
@pytest.mark.parametrize("rank", [0, pytest.param(1, marks=thorough)])
def test_tokens_without_log_probabilities_are_judged_as_greedy_choices(lettered, words, kind, drafts, rank):
    with serving(engine := Engine(kind, drafts=drafts, greedy_rank=rank, **IN_CHARACTERS)) as url:
        report = checked(lettered, "--server", url, words, "--context", 128)
    assert report["verdict"] == ("fault" if rank else "rounding") and not engine.refused
    assert [lines(report)[name][1] for name in ("decoding", "together")] == [64, 192]
    assert rank or any("from tokens alone" in note for note in report["notes"])


@pytest.mark.parametrize(("stated", "verdict"), [({"repetition_penalty": 1}, "fault"), (None, "inconclusive")])
def test_a_saved_text_is_judged_only_if_it_was_asked_for_greedily(lettered, words, tmp_path, stated, verdict):
    asked = {"prompt": WORDS, "max_tokens": 24, "temperature": 0}
    reply = Engine("transformers", greedy_rank=1, **IN_CHARACTERS).reply(asked)
    path = saved(tmp_path, {"request": asked | stated, "reply": reply} if stated else reply)
    assert checked(lettered, path, "--text", words)["verdict"] == verdict


def test_the_page_shows_every_request(model, words):
    with serving(Engine("vllm")) as url:
        assert run("check", model, "--server", url, words, "--html", words.with_suffix(".html")).status == 0
    headings = re.findall(r"<h3>Request \d: (\w+)</h3>\n<div", words.with_suffix(".html").read_text())
    assert headings == ["prefill", "decoding", "prefix", *["together"] * 3]


def with_errors(size, prompts=None):
    def disturb(logits, prompt):
        errors = size * np.random.default_rng(prompt).standard_normal(logits.shape)
        return logits + errors * (prompts is None or len(prompt) in prompts)

    return disturb


@pytest.mark.parametrize(("size", "prompts", "blamed"), [(0.05, None, None), (0.06, (23, 15, 8), "together")])
def test_a_small_error_shows_in_the_pool_and_is_blamed_only_where_it_differs(model, words, size, prompts, blamed):
    with serving(Engine("vllm", disturb=with_errors(size, prompts))) as url:
        report = json.loads(run("check", model, "--server", url, words, "--no-cause", "--json").out)
    assert (report["verdict"], report["first_exercise"]) == ("fault", blamed)
    assert [name for name, (verdict, _) in lines(report).items() if verdict == "fault"] == [blamed] * bool(blamed)


def test_the_bos_that_llama_cpp_python_leaves_out_of_an_echo_is_put_back(model_with_bos, tmp_path):
    reply = Engine("llama-cpp-python").reply(request(prompt=[1, *b"Nobody counted them"]))
    for column in (columns := reply["choices"][0]["logprobs"]).values():
        del column[0]
    columns["token_logprobs"][0] = columns["top_logprobs"][0] = None
    assert checked(model_with_bos, saved(tmp_path, reply))["verdict"] == "rounding"
