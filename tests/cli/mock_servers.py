"""Servers on loopback that answer as llama-server, vLLM and SGLang do, from jaxref's own float32 path."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
from scipy.special import log_softmax

import jaxref
from tests.tiny import model_of

LENGTH = 64  # every sequence is padded to it, so one program serves them all
LETTERS = np.arange(97, 123)


@contextlib.contextmanager
def serving(answer):
    """`answer(handler, body)` gives a status and a JSON value, or None if it has replied by itself. Yields the URL."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if found := answer(self, json.loads(body or "null")):
                self.send_response(found[0])
                self.end_headers()
                self.wfile.write(json.dumps(found[1]).encode())

        do_GET = do_POST

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def logits_of(tokens):
    model, padded = model_of("llama"), np.pad(tokens, (0, LENGTH - len(tokens)))[None]
    state = jaxref.init_state(model.spec, capacity=LENGTH, dtype=np.float32)
    return np.asarray(jaxref.forward(model, state, padded).logits)[0, : len(tokens)]


class Engine:
    """`fault` names the exercise in which it misreads a token. `sampling` is what it applies unless a request says."""

    cached, greedy_rank = 16, 0  # what it says of a hit in its cache, and which token it takes for the likeliest

    def spoil(self, reply):
        """May change a reply in place."""

    def __init__(self, kind, fault=None, processes=False, tokenise=lambda text: list(text.encode()), **sampling):
        self.kind, self.fault, self.processes, self.tokenise, self.sampling = kind, fault, processes, tokenise, sampling
        self.asked, self.earlier, self.lock = [], [], threading.Lock()
        self.crowd = threading.Barrier(3)

    def __call__(self, handler, body):
        self.asked.append((handler.path, handler.headers.get("Authorization")))
        if handler.path == "/v1/models":
            return 200, {"data": [{"id": "tiny", "owned_by": self.kind}]}
        if handler.path == "/tokenize":
            return 200, {"tokens": self.tokenise(body.get("content") or body["prompt"])}
        if handler.path != ("/completion" if self.kind == "llamacpp" else "/v1/completions"):
            return 404, {"detail": "Not Found"}
        return 200, self.reply(body)

    def reply(self, body):
        prompt, count = body["prompt"], body.get("n_predict") or body["max_tokens"]
        with self.lock:
            reuses = body.get("cache_prompt", True) and not body.get("echo")
            cached = reuses and any(each[:4] == prompt[:4] for each in self.earlier)
            crowded = bool(self.earlier) and not cached and count > 1
            self.earlier.append(prompt)
        if crowded:
            self.crowd.wait(30)  # which breaks unless the requests really come together
        tokens = prompt + np.random.default_rng(len(prompt)).choice(LETTERS, count).tolist()
        misread = {"prefill": 5, "decoding": len(prompt) + 3, "prefix": cached and 2, "together": crowded and 2}
        read = [token + (at == (misread.get(self.fault) or -1)) for at, token in enumerate(tokens)]
        logits = logits_of(read)
        settings = (body if self.processes else {}) | self.sampling
        if body.get("temperature") == 0:
            tokens, settings = self.greedy(prompt, min(count, 4)), self.sampling
            logits = logits_of(tokens)
        rows = [top_of(row, **(settings if at >= len(prompt) - 1 else {})) for at, row in enumerate(logits[:-1])]
        reply = REPLIES[self.kind](tokens, len(prompt), rows, body.get("echo"))
        if self.cached is not None and self.kind == "llamacpp":
            reply["timings"] = {"cache_n": self.cached * cached}
        elif self.cached is not None and "usage" in reply:
            reply["usage"]["prompt_tokens_details"] = {"cached_tokens": self.cached * cached}
        return self.spoil(reply) or reply

    def greedy(self, tokens, count):
        for _ in range(count):
            tokens = [*tokens, int(np.argsort(-logits_of(tokens)[-1])[self.greedy_rank])]
        return tokens


def top_of(logits, temperature=1.0, top_k=0, **_):
    """The log-probabilities of the whole vocabulary, and the ids of the top 20."""
    order = np.argsort(-logits)[: top_k if top_k > 0 else None]
    values = np.full(len(logits), -9999.0)
    values[order] = log_softmax(logits[order] / np.float32(temperature))
    return values.tolist(), order[:20].tolist()


def llama_server(tokens, length, rows, echo):
    entries = [
        {"id": token, "bytes": [token], "logprob": values[token]}
        | {"top_logprobs": [{"id": each, "logprob": values[each]} for each in top]}
        for token, (values, top) in zip(tokens[length:], rows[length - 1 :], strict=True)
    ]
    counts = {"tokens_predicted": len(entries), "tokens_evaluated": length}
    return counts | {"tokens": tokens[length:], "completion_probabilities": entries}


def openai_style(name):
    def reply(tokens, length, rows, echo):
        pairs = list(zip(tokens[1:], rows, strict=True))[0 if echo else length - 1 :]
        first = [None] * bool(echo)
        logprobs = {
            "tokens": [name(token) for token in tokens[0 if echo else length :]],
            "token_logprobs": first + [values[token] for token, (values, _) in pairs],
            "top_logprobs": first + [{name(each): values[each] for each in top} for _, (values, top) in pairs],
        }
        usage = {"prompt_tokens": length, "completion_tokens": len(tokens) - length}
        return {"choices": [{"logprobs": logprobs}], "usage": usage}

    return reply


def sglang_generate(tokens, length, rows, echo):
    own = [[None, tokens[0], None]] + [
        [row[0][token], token, None] for token, row in zip(tokens[1:], rows, strict=True)
    ]
    tops = [None] + [[[values[each], each, None] for each in top] for values, top in rows]
    info = {"input_token_logprobs": own[:length], "output_token_logprobs": own[length:], "prompt_tokens": length}
    return {"meta_info": info | {"input_top_logprobs": tops[:length], "output_top_logprobs": tops[length:]}}


REPLIES = {
    "llamacpp": llama_server,
    "vllm": openai_style(lambda token: f"token_id:{token}"),
    "sglang": openai_style(lambda token: bytes([token]).decode(errors="replace")),
    "sglang generate": sglang_generate,
}
