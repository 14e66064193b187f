"""The requests that take a server down each of its paths."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

import numpy as np

from jaxref.diagnosis.servers.apis import Request, Server
from jaxref.diagnosis.servers.connection import Refusal
from jaxref.diagnosis.servers.replies import Observed, Reply, Top, observed
from jaxref.diagnosis.servers.sampling import Sampling
from jaxref.errors import InputError

GENERATED = 32
PREFIXES = 16  # whose last positions stand for the prompt's, where a server gives no others
TOGETHER = 3
FEWEST_TOKENS = 8
PROBE_TEMPERATURE, PROBE_TOP_K = 0.5, 4
CACHE_UNSTATED = (
    "The server does not say whether the second request used its prefix cache. Start vLLM with "
    "--enable-prompt-tokens-details, or SGLang with --enable-cache-report."
)
CACHE_UNUSED = (
    "The server took nothing of the text from its prefix cache. Turn that on, and give a text that fills several "
    "of its blocks."
)


@dataclass(frozen=True)
class Evidence:
    """What a server gave, by the name of each exercise, in the order in which each builds on the last."""

    exercises: dict[str, list[Observed]]
    of_llama_cpp: bool
    notes: tuple[str, ...] = ()
    sampling: Sampling = field(default_factory=Sampling)  # that the request is known to have asked for
    own_ids: list[int] | None = None  # of the prompt, where they are the server's own
    greedy: Observed | None = None  # tokens that were asked for as the likeliest
    cache_missed: str | None = None  # why `prefix` may not have tried the cache


def exercise(server: Server, prompt: list[int], opening: int) -> Evidence:
    """The first `opening` tokens of the prompt, such as BOS, begin every request."""
    start, text = prompt[:opening], prompt[opening:]
    if len(text) < FEWEST_TOKENS:
        raise InputError(f"the text has {len(text)} tokens: give at least {FEWEST_TOKENS}, and better a few hundred")
    first = _with_echo(server, Request(prompt, GENERATED))
    prefill, decoding = observed(first, prompt, GENERATED)

    shared = len(text) * 3 // 4
    again = start + text[:shared] + text[::-1][: len(text) - shared]
    second = server.complete(Request(again, GENERATED, reuse=True))
    missed = CACHE_UNSTATED if second.cached is None else CACHE_UNUSED if second.cached <= opening else None
    greedy = _generated(server, Request(prompt, GENERATED, reuse=True, temperature=0.0))

    # Each begins elsewhere in the text, so that none is in a cache, and no two have one length.
    others = [start + text[len(text) * number // (TOGETHER + 1) :] for number in range(1, TOGETHER + 1)]
    with ThreadPoolExecutor(TOGETHER) as pool:
        together = list(pool.map(lambda own: _generated(server, Request(own, GENERATED)), others))

    if not prefill.rows:
        lengths = np.linspace(0, len(prompt), PREFIXES + 1).round().astype(int).clip(1)
        asked = sorted(set((lengths[1:] - 1).tolist()))
        steps = [_generated(server, Request(prompt[: position + 1], 1)).steps for position in asked]
        prefill = Observed(prompt, {at: each[at] for at, each in zip(asked, steps, strict=True) if at in each}, asked)
    probe = _generated(server, Request(prompt, 1, temperature=PROBE_TEMPERATURE, top_k=PROBE_TOP_K))
    notes = _notes_on_sampling(decoding.rows.get(len(prompt) - 1, {}), probe.rows.get(len(prompt) - 1, {}))
    if max(map(len, greedy.rows.values()), default=0) < 2:
        notes.append("The server lists no other tokens beside a greedy one, so its greedy choice was not tested.")
    prefix = observed(second, again, GENERATED)[1]
    found = {"prefill": [prefill], "decoding": [decoding], "prefix": [prefix], "together": together}
    sampling = Sampling(may_penalise=False)
    return Evidence(found, server.is_llama_cpp, tuple(notes), sampling, greedy=greedy, cache_missed=missed)


def _with_echo(server: Server, request: Request) -> Reply:
    try:
        return server.complete(replace(request, echo=True))
    except Refusal:  # if the reason was another, it will be given again
        return server.complete(request)


def _generated(server: Server, request: Request) -> Observed:
    return observed(server.complete(request), request.prompt, request.count)[1]


def _notes_on_sampling(plain: Top, probed: Top) -> list[str]:
    """From one position's log-probabilities, asked for plainly, and with a temperature and a top-k."""
    steps, common = [], [token for token in plain if token in probed]
    if len(common) > 1:
        own, other = (np.array([top[token] for token in common]) for top in (plain, probed))
        own, other = own - own.mean(), other - other.mean()
        steps += ["temperature"] * bool(
            np.linalg.norm(other - own / PROBE_TEMPERATURE) < np.linalg.norm(other - own) / 3
        )
    steps += ["truncation"] * (0 < len(probed) <= PROBE_TOP_K and len(plain) > 2 * PROBE_TOP_K)
    note = (
        f"This server gives log-probabilities after {' and '.join(steps)}, where a request asks for that. Ours did not."
    )
    return [note] * bool(steps)
