"""What each server refuses, and the form of its replies, after its source and recordings of it."""

import re
from collections.abc import Callable
from typing import NamedTuple

OPENAI = {"model", "prompt", "messages", "max_tokens", "temperature", "top_p", "seed", "logprobs", "top_logprobs"}
OPENAI |= {"presence_penalty", "frequency_penalty", "echo"}
STRICT = {"transformers": OPENAI}
STRICT["tensorrt_llm"] = OPENAI | {"top_k", "min_p", "repetition_penalty", "ignore_eos", "detokenize"}
TEXT_ONLY = {"llama-cpp-python": 500, "mlx-lm": 404, "transformers": 400, "ollama": 400}


def complaint(kind, body, most_listed):
    """A status and a message, if the server would refuse the request."""
    if unknown := body.keys() - STRICT.get(kind, body.keys()):
        return 422, f"Unexpected fields in the request: {unknown}"
    if kind == "mlx-lm" and not isinstance(body.get("logprobs", False), bool):
        return 400, "logprobs must be of type bool"
    if body.get("top_logprobs", body.get("logprobs", 0)) > (11 if kind == "mlx-lm" else most_listed):
        return 400, "too many log-probabilities"
    if kind in TEXT_ONLY and isinstance(body.get("prompt"), list):
        return TEXT_ONLY[kind], "prompt must be a string."
    return None


class Answer(NamedTuple):
    request: dict
    tokens: list
    length: int  # of the prompt
    rows: list  # at each position, all the log-probabilities, and the ids that are listed
    cached: int | None
    spell: Callable
    drafts: bool

    @property
    def generated(self):
        return self.tokens[self.length :]

    def steps(self, start=None):
        start = self.length if start is None else start
        return [(token, *row) for token, row in zip(self.tokens[start:], self.rows[start - 1 :], strict=True)]

    def text(self, *tokens, errors="replace"):
        return b"".join(map(self.spell, tokens)).decode(errors=errors)

    def entries(self, describe):
        """As in a chat. `describe` gives what is said of a token, besides its log-probability."""
        return [
            describe(token)
            | {"logprob": values[token], "top_logprobs": [describe(each) | {"logprob": values[each]} for each in top]}
            for token, values, top in self.steps()
        ]

    def columns(self, name, adds_own=True):
        """As in a completion of text. Of two tokens with one name, the last is kept."""
        echo = bool(self.request.get("echo"))
        steps = self.steps(1 if echo else None)
        tops = [{name(each): values[each] for each in top + [token] * adds_own} for token, values, top in steps]
        return {
            "tokens": [name(token) for token in self.tokens[0 if echo else self.length :]],
            "token_logprobs": [None] * echo + [values[token] for token, values, _ in steps],
            "top_logprobs": [None] * echo + tops,
        }

    def completion(self, columns=None, entries=None, text=None, cached=None, **choice):
        text = self.text(*self.generated) if text is None else text
        if "messages" in self.request:
            choice |= {"message": {"role": "assistant", "content": text}, "logprobs": entries and {"content": entries}}
        else:
            choice |= {"text": text, "logprobs": columns}
        choice |= {"index": 0, "finish_reason": "length"} | ({} if self.request.get("logprobs") else {"logprobs": None})
        usage = {"prompt_tokens": self.length, "completion_tokens": len(self.generated)}
        details = None if cached is None else {"cached_tokens": cached}
        return {"model": "tiny", "choices": [choice], "usage": usage | {"prompt_tokens_details": details}}


def encoded_again(text):
    return {"token": text, "bytes": list(text.encode())}


def llama_server(answer):
    entries = answer.entries(lambda token: {"id": token, "bytes": list(answer.spell(token))})
    for entry in entries[1:] if answer.drafts else ():
        entry |= {"logprob": 0.0, "top_logprobs": []}
    reply = {"tokens_predicted": len(entries), "tokens_evaluated": answer.length, "tokens": answer.generated}
    reply |= {"completion_probabilities": entries, "timings": {"cache_n": answer.cached}}
    if "messages" not in answer.request:
        return reply
    verbose = {"__verbose": reply | {"prompt": rendered(answer)}} if answer.request.get("verbose") else {}
    return answer.completion(entries=entries, cached=answer.cached) | {"timings": reply["timings"]} | verbose


def rendered(answer):
    return answer.text(*answer.tokens[: answer.length]).replace("\1", "<s>").replace("\2", "</s>")


def vllm(answer):
    def name(token):
        return f"token_id:{token}" if answer.request.get("return_tokens_as_token_ids") else answer.text(token)

    entries = answer.entries(lambda token: encoded_again(answer.text(token)) | {"token": name(token)})
    reply = answer.completion(answer.columns(name), entries, cached=answer.cached or None, stop_reason=None)
    choice = reply["choices"][0]
    if answer.request.get("return_token_ids"):
        choice["token_ids"] = answer.generated
        (reply if "messages" in answer.request else choice)["prompt_token_ids"] = answer.tokens[: answer.length]
    if answer.request.get("echo"):
        steps = answer.steps(1)[: answer.length - 1]
        rows = [{str(each): {"logprob": values[each]} for each in [token, *top]} for token, values, top in steps]
        choice["prompt_logprobs"] = [None, *rows]
    return reply


def sglang(answer):
    def name(token):
        return answer.spell(token).decode("latin-1") if "\ufffd" in answer.text(token) else answer.text(token)

    entries = answer.entries(lambda token: {"token": answer.text(token), "bytes": list(answer.spell(token))})
    text = answer.text(*answer.tokens) if answer.request.get("echo") else None
    columns = answer.columns(name, adds_own=False)
    reply = answer.completion(columns, entries, text, answer.cached or None, matched_stop=None)
    if answer.request.get("return_token_ids"):
        generated = "response_token_ids" if "messages" in answer.request else "token_ids"
        reply["choices"][0] |= {generated: answer.generated, "prompt_token_ids": answer.tokens[: answer.length]}
    return reply


def sglang_generate(answer):
    steps, length = answer.steps(1), answer.length
    own = [[None, answer.tokens[0], None]] + [[values[token], token, None] for token, values, _ in steps]
    tops = [None] + [[[values[each], each, None] for each in top] for _, values, top in steps]
    info = {"input_token_logprobs": own[:length], "output_token_logprobs": own[length:], "prompt_tokens": length}
    return {"meta_info": info | {"input_top_logprobs": tops[:length], "output_top_logprobs": tops[length:]}}


def tensorrt_llm(answer):
    entries = answer.entries(lambda token: encoded_again(answer.text(token)))
    by_id = {} if answer.request.get("detokenize", True) else {"text": "", "token_ids": answer.generated}
    return answer.completion(answer.columns(answer.text), entries, cached=answer.cached, stop_reason=None, **by_id)


def ollama(answer):
    def described(token):
        return encoded_again(re.sub("[\udc80-\udcff]", "\ufffd", answer.text(token, errors="surrogateescape")))

    if answer.request.get("_debug_render_only"):
        return {"done": False, "_debug_info": {"rendered_template": rendered(answer)}}
    text = answer.text(*answer.generated, errors="ignore")
    reply = {"message": {"content": text}} if "messages" in answer.request else {"response": text}
    reply |= {"logprobs": answer.entries(described)} if answer.request.get("logprobs") else {}
    counts = {"prompt_eval_count": answer.length, "eval_count": len(answer.generated)}
    return reply | counts | {"done": True, "done_reason": "length"}


def llama_cpp_python(answer):
    def name(*tokens):
        return answer.text(*tokens, errors="ignore")

    entries = answer.entries(lambda token: {"token": name(token), "bytes": None})
    return answer.completion(answer.columns(name), entries, name(*answer.generated)) | {"model": "tiny.gguf"}


def mlx_lm(answer):
    """Its lists are in no order, and an entry repeats the first of its list."""
    lists = [each["top_logprobs"][::-1] for each in answer.entries(lambda token: {"id": token})]
    entries = [each[0] | {"top_logprobs": each} for each in lists if each]
    text = answer.text(*answer.generated).removeprefix(" ")
    return answer.completion({"content": entries}, entries, text, answer.cached)


REPLIES = {
    "llamacpp": llama_server,
    "vllm": vllm,
    "sglang": sglang,
    "sglang generate": sglang_generate,
    "tensorrt_llm": tensorrt_llm,
    "ollama": ollama,
    "llama-cpp-python": llama_cpp_python,
    "mlx-lm": mlx_lm,
    "transformers": Answer.completion,
}
