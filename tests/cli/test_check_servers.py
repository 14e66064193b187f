"""`jaxref check` on live servers, on their saved replies, and with --text."""

import contextlib
import json
import time

import numpy as np
import pytest

from tests.cases import flowing
from tests.cli.mock_servers import WORDS, Engine, logits_of, serving
from tests.evaluation.tiny import refusal, result, run

PROMPT = list(WORDS.encode())
EXERCISES = ["prefill", "decoding", "prefix", "together"]
KEY = "sk-secret-1234"
thorough = pytest.mark.thorough


def checked(model, *arguments):
    done = run("check", model, *arguments, "--precision", "f32", "--no-cause", "--json")
    report = json.loads(done.out or pytest.fail(done.err))
    assert done.status == {"rounding": 0, "fault": 1, "inconclusive": 3}[report["verdict"]]
    return report


def live(model, words, engine, path=""):
    with serving(engine) as url:
        return checked(model, "--server", url + path, words)


def saved(folder, content):
    (folder / "reply.json").write_text(json.dumps(content))
    return folder / "reply.json"


def request(**more):
    asked = {"prompt": PROMPT, "max_tokens": 24, "echo": True, "logprobs": 20, "return_tokens_as_token_ids": True}
    return asked | more


@pytest.mark.parametrize("kind", ["llamacpp", "vllm", "sglang"])
def test_a_sound_server_passes_every_exercise(model, words, kind):
    report = live(model, words, Engine(kind))
    assert [(each["name"], each["verdict"]) for each in report["exercises"]] == [
        (name, "rounding") for name in EXERCISES
    ]
    assert [each["positions"] for each in report["exercises"]] == [16 if kind == "llamacpp" else 29, 32, 32, 96]
    assert report["verdict"] == "rounding" and not any("after" in note for note in report["notes"])


@pytest.mark.parametrize("kind", ["vllm", pytest.param("llamacpp", marks=thorough)])
@pytest.mark.parametrize(("fault", "position"), [("prefill", 5), ("decoding", 33), ("prefix", 29), ("together", 22)])
def test_the_exercise_that_went_wrong_is_named(model, words, kind, fault, position):
    report = live(model, words, Engine(kind, fault))
    assert (report["first_exercise"], report["first_position"], report["mismatch"]) == (fault, position, None)


@pytest.mark.parametrize(("sampling", "name"), [({"temperature": 0.7}, "temperature"), ({"top_k": 12}, "truncation")])
def test_sampling_that_was_not_asked_for_is_named(model, words, sampling, name):
    report = live(model, words, Engine("vllm", sampling=sampling))
    assert (report["verdict"], report["mismatch"]) == ("fault", name)
    assert ("temperature of 0.7," in report["explanation"]) == (name == "temperature")


def test_a_server_that_gives_what_its_sampler_saw_passes_with_a_note(model, words):
    report = live(model, words, Engine("vllm", processes=True))
    assert report["verdict"] == "rounding" and any("after temperature and truncation" in n for n in report["notes"])


def test_llama_server_is_taken_to_round_its_activations_at_every_position(model, words, tmp_path):
    report = result("check", model, saved(tmp_path, Engine("llamacpp").reply(request())), "--text", words)
    assert (report["precision"], report["judged_as"]) == ("llama.cpp", "llama.cpp-no-blas")


@pytest.mark.parametrize("fault", [None, "decoding"])
def test_the_sampling_of_a_saved_request_is_undone_and_hides_no_fault(model, tmp_path, fault):
    asked = request(temperature=0.6, top_k=12)
    report = checked(model, saved(tmp_path, {"request": asked, "reply": Engine("vllm", fault, True).reply(asked)}))
    assert (report["first_exercise"], report["mismatch"]) == (fault, None)
    assert fault or any("temperature of 0.6, as the request asked" in note for note in report["notes"])


@pytest.mark.parametrize("kind", ["llamacpp", "vllm", "sglang", "sglang generate"])
def test_a_saved_reply_is_judged(model, words, tmp_path, kind):
    text = ["--text", words] * (kind == "llamacpp")
    assert checked(model, saved(tmp_path, Engine(kind).reply(request())), *text)["verdict"] == "rounding"
    report = checked(model, saved(tmp_path, Engine(kind, "decoding").reply(request())), *text)
    assert (report["first_exercise"], report["first_position"]) == ("decoding", 33)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"error": "busy"}, "is no completion"),
        ({"choices": [{"logprobs": {"tokens": ["a"], "token_logprobs": ["b"]}}]}, "not in a form"),
        ({"choices": [{}, {}]}, "2 choices"),
        ({"choices": [{"logprobs": None, "prompt_token_ids": [5]}]}, "no log-probabilities"),
        ({"tokens_predicted": 1}, "--text"),
        ({"tokens_predicted": 1, "prompt": "ab", "tokens_evaluated": 3}, "a prompt of 3 tokens, and this one has 2"),
        ([{}], "one reply"),
    ],
)
def test_a_useless_reply_is_refused(model, tmp_path, content, message):
    assert message in refusal("check", model, saved(tmp_path, content))


def test_log_probabilities_after_a_greedy_choice_are_refused(model, tmp_path):
    reply = Engine("llamacpp", sampling={"top_k": 1}).reply(request()) | {"prompt": WORDS}
    assert "greedy" in refusal("check", model, saved(tmp_path, reply), "--precision", "f32")


@pytest.mark.parametrize(
    ("tokens", "position"), [(PROMPT + [97] * 9, None), ([1, *PROMPT], 0), (PROMPT[:7] + PROMPT, 7)]
)
def test_the_first_id_that_is_not_the_tokenizers_is_named(model, words, tmp_path, tokens, position):
    np.savez(tmp_path / "dump.npz", tokens=tokens, logits=logits_of(tokens))
    report = checked(model, tmp_path / "dump.npz", "--text", words)
    assert report["first_position"] == position and (report["verdict"] == "fault") == (position is not None)
    if found := report["token_mismatch"]:
        assert (found["engine"], found["tokenizer"]) == (tokens[position], PROMPT[position])
        assert found["logits_verdict"] == "rounding"


def test_a_servers_own_tokenizer_is_compared(model, words):
    with serving(Engine("vllm", tokenise=lambda text: [*text.encode(), 2])) as url:
        done = run("check", model, "--server", url, words, "--html", words.with_suffix(".html"))
    assert "fault in the tokens" in words.with_suffix(".html").read_text()
    assert done.status == 1 and "at position 30 the engine has 2 '</s>', and the tokenizer nothing" in flowing(done.out)
    assert "taken to compute as bf16" in flowing(done.out)


def test_only_the_given_url_is_asked_and_with_the_key(model, words, monkeypatch):
    engine, bystander = Engine("vllm"), Engine("vllm")

    def redirect(handler, body):
        handler.send_response(307)
        handler.send_header("Location", other + handler.path)
        handler.end_headers()

    with serving(bystander) as other, serving(redirect) as url:
        for name in ("http_proxy", "HTTP_PROXY", "all_proxy"):
            monkeypatch.setenv(name, other)
        monkeypatch.setenv("no_proxy", "")
        monkeypatch.setenv("JAXREF_API_KEY", KEY)
        assert "redirects" in refusal("check", model, "--server", url, words)
        assert KEY not in json.dumps(live(model, words, engine, "/v1/completions"))
    assert not bystander.asked and set(engine.asked) == {("/v1/completions", f"Bearer {KEY}")}


@pytest.mark.parametrize(("status", "message"), [(401, "was not accepted"), (500, "500: no such key as [key]")])
def test_the_key_is_not_printed_even_if_the_server_repeats_it(model, words, monkeypatch, status, message):
    monkeypatch.setenv("JAXREF_API_KEY", KEY)
    with serving(lambda *_: (status, {"error": {"message": f"no such key as {KEY}"}})) as url:
        said = refusal("check", model, "--server", url, words)
        said += refusal("check", model, "--server", url.replace("//", f"//user:{KEY}@"), words)
    assert message in said and "no user, password" in said and KEY not in said


def test_a_reply_that_never_ends_is_given_up(model, words):
    def drip(handler, body):
        handler.send_response(200)
        handler.end_headers()
        with contextlib.suppress(OSError):
            for _ in range(500):
                handler.wfile.write(b" ")
                time.sleep(0.02)

    with serving(drip) as url:
        assert "no whole reply in 0.2 seconds" in refusal("check", model, "--server", url, words, "--timeout", 0.2)


def test_bad_arguments_are_refused_before_anything_is_asked(model, words):
    with serving(engine := Engine("vllm")) as url:
        assert "one text file" in refusal("check", model, "--server", url)
        assert "must be a URL" in refusal("check", model, "--server", url.removeprefix("http://"), words)
        assert "--timeout" in refusal("check", model, "--server", url, words, "--timeout", "nan")
        assert "needs --precision" in refusal("check", model, words)
        assert "give a dump" in refusal("check", model)
    assert not engine.asked
