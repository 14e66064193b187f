"""How each kind of server is asked for a completion, with its sampler set to change nothing."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

Fields = dict[str, Any]
MLX_LISTED = 11  # the most that mlx-lm gives
NO_PENALTY = {"presence_penalty": 0.0, "frequency_penalty": 0.0}


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    count: int  # of tokens to generate
    temperature: float = 1.0
    top_k: int = 0  # 0 keeps all
    echo: bool = False  # whether to ask for the prompt's log-probabilities too
    reuse: bool = False  # whether the server may take the prompt's start from its cache, where it can be told not to
    endless: bool = True  # whether to go on past an end token, where the server can
    listed: int = 20  # log-probabilities a position. No server gives more by default


@dataclass(frozen=True)
class Dialect:
    path: str
    takes: Literal["ids", "text", "messages"]
    fields: Callable[[Request], Fields]  # all but the prompt and the model's name
    servers: tuple[str, ...]  # that are known to speak it
    echoes: bool = False


def _sampler(request: Request) -> Fields:
    """A model's own config may change any of these, and some servers then give log-probabilities after the change."""
    return NO_PENALTY | {"temperature": request.temperature, "top_k": request.top_k, "top_p": 1.0, "min_p": 0.0}


def _llama_cpp(request: Request) -> Fields:
    return _sampler(request) | {"seed": 0, "repeat_penalty": 1.0}


def _llama_server_sampler(request: Request) -> Fields:
    return _llama_cpp(request) | {"ignore_eos": request.endless, "cache_prompt": request.reuse}


def _llama_server(request: Request) -> Fields:
    own = {"n_predict": request.count, "n_probs": request.listed, "return_tokens": True}
    return _llama_server_sampler(request) | own


def _ollama(request: Request) -> Fields:
    options = _llama_cpp(request) | {"num_predict": request.count}
    return {"stream": False, "options": options} | _chat_lists(request)


def _openai(request: Request) -> Fields:
    fields = NO_PENALTY | {"max_tokens": request.count, "temperature": request.temperature, "top_p": 1.0, "seed": 0}
    return fields | ({"logprobs": request.listed} if request.listed else {})


def _openai_chat(request: Request) -> Fields:
    return _openai(request) | _chat_lists(request)


def _chat_lists(request: Request) -> Fields:
    return {"logprobs": True, "top_logprobs": request.listed} if request.listed else {}


def _tensorrt_llm(request: Request) -> Fields:
    return _openai(request) | _sampler(request) | {"repetition_penalty": 1.0, "ignore_eos": request.endless}


def _vllm(request: Request) -> Fields:
    by_id = {"return_tokens_as_token_ids": True, "return_token_ids": True}
    return _tensorrt_llm(request) | by_id | {"top_k": request.top_k or -1}


def _mlx_lm(request: Request) -> Fields:
    """A seed would keep a request out of every batch."""
    lists = _chat_lists(replace(request, listed=min(request.listed, MLX_LISTED)))
    return _sampler(request) | lists | {"max_tokens": request.count}


def _joined(*parts: Callable[[Request], Fields], **more: Any) -> Callable[[Request], Fields]:
    return lambda request: {key: value for part in parts for key, value in part(request).items()} | more


TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
# A server that is not known is asked in each of these in turn. OpenAI's own fields, which all take, come last.
DIALECTS = (
    Dialect(TEXT, "ids", _vllm, ("vllm", "sglang"), echoes=True),
    Dialect("/completion", "ids", _llama_server, ("llamacpp",)),
    Dialect(TEXT, "ids", _joined(_openai, _llama_server_sampler), ("llamacpp",)),
    Dialect("/api/generate", "text", _joined(_ollama, raw=True), ("ollama",)),
    Dialect(TEXT, "ids", _joined(_tensorrt_llm, detokenize=False), ("tensorrt_llm",)),
    # llama-cpp-python's echo is off by one position for a model without BOS.
    Dialect(TEXT, "text", _joined(_openai, _llama_cpp), ("llama-cpp-python",)),
    Dialect(TEXT, "text", _mlx_lm, ("mlx-lm",)),
    Dialect(TEXT, "text", _openai, ("transformers",)),
    Dialect(CHAT, "messages", _joined(_vllm, _chat_lists), ("vllm", "sglang")),
    # With `verbose`, llama-server adds its tokens and the text of its prompt.
    Dialect(
        CHAT, "messages", _joined(_openai_chat, _llama_server_sampler, verbose=True, return_tokens=True), ("llamacpp",)
    ),
    Dialect("/api/chat", "messages", _ollama, ("ollama",)),
    Dialect(CHAT, "messages", _joined(_tensorrt_llm, _chat_lists), ("tensorrt_llm",)),
    Dialect(CHAT, "messages", _joined(_openai_chat, _llama_cpp), ("llama-cpp-python",)),
    Dialect(CHAT, "messages", _mlx_lm, ("mlx-lm",)),
    Dialect(CHAT, "messages", _openai_chat, ("transformers",)),
)
