"""`jaxref generate --prompts`, and `jaxref eval --generate`."""

import json
import shutil

import jax
import numpy as np
import pytest

import jaxref
from jaxref.corpus.encoder import Encoder
from jaxref.evaluation import records
from jaxref.evaluation.answers import _Judge
from jaxref.evaluation.prompts import Expected
from jaxref.generation.choosing import Chooser
from jaxref.generation.continuation import Continuation
from jaxref.generation.scheduling import Scheduler
from jaxref.running.executor import Executor
from jaxref.running.options import Options
from tests.evaluation import tiny
from tests.evaluation.test_devices import two_hosts
from tests.evaluation.tiny import EOS, TEXT, oracle_logits, refusal, result

PROMPTS = [TEXT[start : start + length] for start, length in enumerate([9, 3, 14, 6, 1, 12, 5])]
SAMPLING = "--max-tokens", 5, "--temperature", 1.5, "--top-p", 0.9, "--seed", 7
SAMPLE = tiny.DATA / "formats" / "generation-1"


def written(path, records):
    path.write_text("".join(json.dumps(each) + "\n" for each in records))
    return path


def lines_in(folder, *keys):
    found = map(json.loads, (folder / "generations.jsonl").read_text().splitlines())
    return [each[keys[0]] if len(keys) == 1 else tuple(each[key] for key in keys) for each in found]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """About one token in six ends a reply."""
    folder = tiny.with_template(tiny.with_tokenizer(tmp_path_factory.mktemp("model")))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [EOS, *range(215, 256)]}))
    return folder


@pytest.fixture
def command(model, tmp_path):
    asked = written(tmp_path / "asked.jsonl", ({"prompt": each, "id": f"q{at}"} for at, each in enumerate(PROMPTS)))
    return "generate", model, "--prompts", asked, *SAMPLING, "--out"


@pytest.fixture(scope="module")
def sampled(model):
    with jax.enable_x64(True):
        out = jax.device_get(jaxref.generate(model, PROMPTS, 5, 1.5, None, 0.9, jax.random.key(7)))
    assert len(set(out.lengths)) > 2
    return [row[:length].tolist() for row, length in zip(out.tokens, out.lengths, strict=True)]


def test_a_run_that_is_stopped_resumes_in_another_batch_with_the_same_text(command, sampled, tmp_path, monkeypatch):
    out, save = tmp_path / "out", records.Records.save

    def save_once(self, counts):
        save(self, counts)
        with open(out / "generations.jsonl", "a") as file:
            file.write('{"document": ')
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(records.Records, "save", save_once)
        assert tiny.run(*command, out, "--batch", 1).status == 130
    summary = result(*command, out, "--batch", 2)
    assert 0 < summary["resumed_prompts"] < summary["prompts"] == 7 and summary["tokens"] == sum(map(len, sampled))
    assert lines_in(out, "id", "tokens") == [(f"q{at}", tokens) for at, tokens in enumerate(sampled)]
    alone = result("generate", command[1], PROMPTS[0], *SAMPLING)
    assert lines_in(out, "tokens", "text", "stop")[0] == (alone["tokens"], alone["text"], alone["stop"])

    before = (out / "generations.jsonl").read_bytes()
    assert "after 7 prompts" in tiny.run(*command, out).out
    assert "seed was 7, and is now 8" in refusal(*command, out, "--seed", 8)
    assert "a run of `jaxref generate`" in refusal("eval", *command[1:4:2], "--field", "prompt", "--out", out)
    assert (out / "generations.jsonl").read_bytes() == before


def test_the_kept_folder_resumes(tmp_path):
    """It was stopped after some of its prompts."""
    out, model = shutil.copytree(SAMPLE / "out", tmp_path / "out"), tiny.CONFORMANCE / "llama"
    summary = result(
        "generate", model, "--prompts", SAMPLE / "ids.jsonl", "--max-tokens", 3, "--batch", 1, "--out", out
    )
    assert 0 < summary["resumed_prompts"] < summary["prompts"] == len(lines_in(out, "tokens")) == 5
    for prompt, tokens in lines_in(out, "prompt_tokens", "tokens"):
        assert oracle_logits(prompt + tokens[:-1])[len(prompt) - 1 :].argmax(axis=1).tolist() == tokens


def test_every_form_of_record_gives_its_prompt_without_its_answer(model, tmp_path):
    user, reply = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}
    plain = [{"text": "Hi"}, {"prompt": "Hi", "answer": "!"}, {"prompt": "Hi", "choices": ["a", "b"]}]
    plain += [{"input_ids": [72, 105]}, {"input_ids": [72, 105, 9], "labels": [-100, -100, 9]}]
    chats = [{"messages": [user]}, {"messages": [user, reply]}, {"prompt": [user]}, {"instruction": "Hi"}]
    (tmp_path / "a.csv").write_text("Prompt,topic\nHi,greeting\n")
    (tmp_path / "b.txt").write_text("Hi")
    files = written(tmp_path / "c.jsonl", plain + chats), tmp_path / "a.csv", tmp_path / "b.txt"
    result("generate", model, *(f"--prompts={each}" for each in files), "--max-tokens", 1, "--out", tmp_path / "all")
    in_chat = b"\1user\nHi\2\n\1assistant\n"
    assert list(map(bytes, lines_in(tmp_path / "all", "prompt_tokens"))) == [b"Hi"] * 5 + [in_chat] * 4 + [b"Hi"] * 2

    files[2].write_text("Hi\n\nHi\n")
    command = "generate", model, "--prompts", files[2], "--max-tokens", 1, "--out"
    assert "add --lines" in tiny.run(*command, tmp_path / "whole").err
    result(*command, tmp_path / "lines", "--lines", "--chat")
    assert lines_in(tmp_path / "lines", "line", "prompt_tokens") == [(1, list(in_chat)), (3, list(in_chat))]


def test_bad_prompts_and_flags_are_refused_before_anything_is_written(command, tmp_path):
    out, model = tmp_path / "out", command[1]
    assert "give --out" in refusal(*command[:-1])
    assert "not both" in refusal(*command, out, "A prompt")
    assert "--batch goes with --prompts" in refusal("generate", model, "A prompt", "--batch", 2)
    assert "--top-p must be" in refusal(*command, out, "--top-p", 2)
    assert "line 3 has 14 tokens" in refusal(*command, out, "--context", 13)
    for record, message in [({"prompt": ""}, "line 2: the prompt is empty"), ({"query": "Hi"}, "--prompt-field")]:
        written(command[3], [{"prompt": "Hi"}, record])
        assert message in refusal(*command, out)
    assert not out.exists()


@pytest.mark.thorough
def test_two_hosts_of_two_devices_write_what_one_does(python, command, sampled, tmp_path):
    def with_devices(*arguments):
        return python(*arguments, XLA_FLAGS="--xla_force_host_platform_device_count=2")

    ends = two_hosts(with_devices, (*command, tmp_path / "out", "--batch", 1, "--shard-weights", "--json"))
    assert [status for _, _, status in ends] == [0, 0], ends
    assert ends[0][0] == ends[1][0] and json.loads(ends[0][0])["devices"] == 4
    assert lines_in(tmp_path / "out", "tokens") == sampled


def test_a_chat_does_not_read_its_earlier_turns_again_and_a_streamed_model_agrees(model, monkeypatch):

    executor, read, run = jaxref.Reference.load(model).with_cache_budget(0)._setup.executor, [], Executor.run
    monkeypatch.setattr(Executor, "run", lambda *given: read.append(int(given[1].lengths[0])) or run(*given))
    scheduler, tokens = Scheduler(executor, Options(0), Chooser.of(), 1), [5, 6, 7]
    with jax.enable_x64(True):
        for more in ([8], list(range(14)), []):
            ((reply,),) = scheduler.finished([Continuation(np.array(tokens), 2)])
            assert oracle_logits(tokens + reply.tokens[:1])[-2:].argmax(axis=1).tolist() == reply.tokens
            tokens = tokens + reply.tokens + more
    assert read == [3, 1, 2, 1, 15, 1]


def test_eval_gives_the_token_accuracy_and_the_exact_match(tmp_path):
    tokens = [5, 6, 7]
    for _ in range(3):
        tokens.append(int(oracle_logits(tokens)[-1].argmax()))
    sequences = [tokens, [*tokens[:5], tokens[5] ^ 1], tokens[:5]]
    asked = [{"input_ids": each, "labels": [-100] * 3 + each[3:]} for each in sequences] + [{"input_ids": tokens}]
    command = "eval", tiny.CONFORMANCE / "llama", written(tmp_path / "asked.jsonl", asked)
    plain, out = result(*command), tmp_path / "out"
    assert plain["token_accuracy"] == 7 / 8 and "exact_match" not in plain
    assert result(*command, "--kv", "f16", "--breakdown")["token_accuracy"] == 7 / 8
    for _ in range(2):
        summary = result(*command, "--generate", "--out", out)
        assert (summary["exact_match"], summary["replies"], summary["token_accuracy"]) == (2 / 3, 3, 7 / 8)
        assert lines_in(out, "generated", "exact_match") == [
            (tokens[3:], True),
            (tokens[3:], False),
            (tokens[3:5], True),
        ]
    assert jaxref.evaluate(command[1], iter(asked), generate=True)["exact_match"] == 2 / 3
    assert "exact match" in tiny.run(*command, "--generate").out
    assert "no record with a prompt" in refusal(*command[:2], written(command[2], asked[3:]), "--generate")
    assert "token_accuracy" not in result(*command)


@pytest.mark.parametrize(
    ("answer", "reply", "matches"),
    [
        (b" 4", b"4 \2", True),
        (b"4", b"42\2", False),
        (b"4", b"\n4\nNext", True),
        (b"4\n5", b"4\n5\n\n6", True),
        (b"4\n5", b"4\n6\n", False),
        (b"4\2\n", b"4\2", True),
        (b"4\2", b"4\nor 5\2", False),
    ],
)
def test_a_reply_matches_only_if_it_ends_where_its_answer_does(model, answer, reply, matches):
    judge = _Judge(Expected(np.ones(1), np.array(list(answer))), Encoder(jaxref.load(model)), {EOS})
    end = next((end for end in range(1, len(reply)) if judge.is_over(list(reply[:end]))), None)
    assert judge.reply(list(reply[:end])).exact_match == matches
