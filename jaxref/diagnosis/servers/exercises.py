"""The requests that take a server down each of its paths."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from jaxref.diagnosis.servers.apis import Server
from jaxref.diagnosis.servers.connection import Refusal
from jaxref.diagnosis.servers.dialects import Request
from jaxref.diagnosis.servers.observed import Observed, Observer, Top
from jaxref.diagnosis.servers.prompts import Prompt
from jaxref.diagnosis.servers.replies import Reply
from jaxref.diagnosis.servers.sampling import Sampling
from jaxref.errors import InputError

GENERATED, GENERATED_UNLISTED = 32, 64  # tokens a request. Without log-probabilities, each says less
PREFIXES, MESSAGES = 16, 4  # whose last positions stand for the prompt's, where a server gives no others
TOGETHER = 3
FEWEST_TOKENS = 8
ATTEMPTS = 3  # at an answer that does not end at once
LARGEST_BLOCK = 640  # of vLLM's prefix cache, which holds only whole blocks
PAST_THE_BLOCK = 16
# These keep the last prompts, whatever their length, and do not say when they use one.
WITHOUT_BLOCKS = ("ollama", "llama-cpp-python")
PROBE_TEMPERATURE, PROBE_TOP_K = 0.5, 4
CACHE_UNSTATED = (
    "The server does not say whether the second request used its prefix cache. vLLM says so with "
    "--enable-prompt-tokens-details, and SGLang with --enable-cache-report."
)
CACHE_UNUSED = "The server took nothing of the text from its prefix cache. Turn that on."
UNLISTED = "The server gives no log-probabilities{}, so it was asked for its likeliest tokens."


@dataclass(frozen=True)
class Answers:
    """What a server gave, by the name of each exercise, in the order in which each builds on the last."""

    exercises: dict[str, list[Observed]]
    kind: str | None  # of server
    notes: tuple[str, ...] = ()
    sampling: Sampling = field(default_factory=Sampling)  # that the request is known to have asked for
    greedy: Observed | None = None  # an extra request, which is held only against its own lists
    cache_missed: str | None = None  # why `prefix` may not have tried the cache

    @property
    def prompt(self) -> Prompt:
        """The first that the server made other tokens of than the model would, or else the first of all."""
        prompts = [each.prompt for sequences in self.exercises.values() for each in sequences]
        return next((each for each in prompts if each.differs), prompts[0])


def exercise(server: Server, observer: Observer, prompt: list[int], opening: int, context: int | None) -> Answers:
    """The first `opening` tokens of the prompt, such as BOS, begin every request. `context` is the model's."""
    if len(prompt) - opening < FEWEST_TOKENS:
        raise InputError(
            f"the text has {len(prompt) - opening} tokens: give at least {FEWEST_TOKENS}, and better a few hundred"
        )
    try:
        return _Exercises(server, observer, prompt, opening, context, listed=True).answers()
    except _UnlistedError as found:
        note = UNLISTED.format(" for a draft model's tokens" * found.drafted)
    answers = _Exercises(server, observer, prompt, opening, context, listed=False).answers()
    return replace(answers, notes=(*answers.notes, note))


class _UnlistedError(Exception):
    """Sampled tokens came without log-probabilities, which leaves nothing to judge them by."""

    def __init__(self, drafted: bool) -> None:
        self.drafted = drafted


class _Exercises:
    def __init__(
        self, server: Server, observer: Observer, prompt: list[int], opening: int, context: int | None, *, listed: bool
    ) -> None:
        self._server, self._observer, self._context, self._listed = server, observer, context, listed
        self._prompt, self._start, self._text = prompt, prompt[:opening], prompt[opening:]

    def answers(self) -> Answers:
        prompt, notes = self._prompt, list[str]()
        answer = self._server.complete(blind := self._request(prompt, echo=self._listed))
        if (request := self._request(prompt, echo=self._listed)) != blind:  # now that the kind of server is known
            answer = self._server.complete(request)
        prefill, first = self._observed(request, answer)
        decoding = self._lengthened(request, first)
        prefix, missed = self._prefix()
        greedy = self._generated(self._request(prompt, reuse=True, temperature=0.0)) if self._listed else None
        together = self._together()
        found = {"prefill": [prefill] if prefill.rows else self._prefixes() if first.rows else []}
        found |= {"decoding": decoding, "prefix": prefix, "together": together}
        if greedy:
            probe = self._generated(Request(prompt, 1, PROBE_TEMPERATURE, PROBE_TOP_K))
            notes += _notes_on_sampling(*(each.rows.get(len(each.prompt.ran) - 1, {}) for each in (first, probe)))
            if max(map(len, greedy.rows.values()), default=0) < 2:
                notes.append("The server lists no other tokens beside a greedy one, so its choice was not tested.")
        exercises = {name: sequences for name, sequences in found.items() if sequences}
        return Answers(exercises, self._server.kind, tuple(notes), Sampling(may_penalise=False), greedy, missed)

    def _prefix(self) -> tuple[list[Observed], str | None]:
        """Unless the server says that the text itself hit its cache, it is sent one that fills the largest block."""
        text, server = self._text, self._server
        shared = len(text) * 3 // 4
        found, cached = self._after(self._start + text[:shared] + text[: len(text) - shared])
        length = min(LARGEST_BLOCK + 2 * PAST_THE_BLOCK, (self._context or 1 << 30) - GENERATED_UNLISTED)
        missed = cached is None or cached <= len(self._start)
        if missed and server.kind not in WITHOUT_BLOCKS and shared < length - 2 * PAST_THE_BLOCK:
            # In shuffled pieces, as a text that repeats itself has a copy of whatever a cache might lose.
            starts = np.random.default_rng(0).integers(len(text) - 3, size=length // 4 + PAST_THE_BLOCK)
            long = self._start + [token for at in starts for token in text[at : at + 4]]
            try:
                server.complete(self._request(long[:length], count=1))
                more, cached = self._after(long[: length - PAST_THE_BLOCK] + long[-PAST_THE_BLOCK:])
                found += more
            except Refusal as refusal:
                return found, f"A prompt of {length} tokens, to fill a block of the cache, was refused: {refusal}"
        return found, CACHE_UNSTATED if cached is None else CACHE_UNUSED if cached <= len(self._start) else None

    def _after(self, prompt: list[int]) -> tuple[list[Observed], int | None]:
        """With how many of the prompt's tokens came from the cache."""
        answer = self._server.complete(request := self._request(prompt, reuse=True))
        return self._lengthened(request, self._observed(request, answer)[1]), answer[1].cached

    def _together(self) -> list[Observed]:
        """Each begins elsewhere in the text, so that none is in a cache, and no two have one length."""
        cuts = [len(self._text) * number // (TOGETHER + 1) for number in range(1, TOGETHER + 1)]
        requests = [self._request(self._start + self._text[cut:]) for cut in cuts]
        found = list[Observed]()
        for _ in range(ATTEMPTS):
            with ThreadPoolExecutor(TOGETHER) as pool:
                answers = list(pool.map(self._server.complete, requests))
            own = [self._observed(*each)[1] for each in zip(requests, answers, strict=True)]
            if not any(map(self._is_short, own)):
                return found + own
            found, requests = found + _as_far_as_told(own), [*map(_shortened, requests)]
            if sum(len(each.steps) for each in found) >= (TOGETHER - 1) * GENERATED:
                return found
        return found + [each for each in own if not each.steps]

    def _prefixes(self) -> list[Observed]:
        """One sequence for those that the server took as the start of the whole prompt, and one for each other."""
        count = MESSAGES if self._server.dialect.takes == "messages" else PREFIXES
        lengths = np.linspace(len(self._start), len(self._prompt), count + 1).round().astype(int)[1:]
        *parts, whole = [
            self._generated(self._request(self._prompt[:length], count=1))
            for length in np.unique(lengths.clip(len(self._start) + 1))
        ]
        apart = [
            each for each in parts if each.prompt.differs or whole.prompt.ran[: each.prompt.length] != each.prompt.ran
        ]
        joined = [each for each in (*parts, whole) if not any(each is other for other in apart)]
        steps = {at: each.steps[at] for each in joined if (at := len(each.prompt.ran) - 1) in each.steps}
        asked = [at for each in joined for at in each.asked[:1]]
        excused = frozenset().union(*(each.excused for each in joined))
        return [Observed(whole.prompt, whole.prompt.ran, steps, asked, excused=excused), *_as_far_as_told(apart)]

    def _lengthened(self, request: Request, sequence: Observed) -> list[Observed]:
        """An answer that ends at once, or whose tokens cannot be told, is followed by one to a shorter prompt."""
        earlier = list[Observed]()
        while self._is_short(sequence) and len(earlier) + 1 < ATTEMPTS:
            earlier.append(sequence)
            sequence = self._generated(request := _shortened(request))
        return [*_as_far_as_told(earlier), sequence]

    def _is_short(self, sequence: Observed) -> bool:
        """A server that takes ids can be told to go on, and names its tokens."""
        endless = self._listed and self._server.dialect.takes == "ids"
        return not endless and len(sequence.steps) < max(GENERATED // 2, len(sequence.asked) - 3)

    def _request(self, prompt: list[int], count: int | None = None, **settings: Any) -> Request:
        request = Request(prompt, count or (GENERATED if self._listed else GENERATED_UNLISTED), **settings)
        if not self._listed:  # to go on past an end token, a server passes over its likeliest
            return replace(request, temperature=0.0, endless=False)
        # mlx-lm does not say which token it chose, and the likeliest is always in its list.
        return replace(request, temperature=0.0) if self._server.kind == "mlx-lm" else request

    def _generated(self, request: Request) -> Observed:
        return self._observed(request, self._server.complete(request))[1]

    def _observed(self, request: Request, answer: tuple[list[int], Reply]) -> tuple[Observed, Observed]:
        (expected, reply), greedy = answer, request.temperature == 0
        prefill, sequence = self._observer.observed(reply, expected, request.count, greedy=greedy)
        if self._server.dialect.takes == "ids" and sequence.prompt.differs:
            raise InputError(f"the server ran other tokens than the {len(expected)} ids of the prompt")
        drafted = any(step.drafted for step in sequence.steps.values())
        if self._listed and (drafted or (sequence.asked and not reply.generated)):
            raise _UnlistedError(drafted)
        return prefill, sequence


def _shortened(request: Request) -> Request:
    return replace(request, prompt=request.prompt[: max(len(request.prompt) - 2, 2)], echo=False)


def _as_far_as_told(sequences: list[Observed]) -> list[Observed]:
    """Others stand in for what these lack."""
    return [replace(each, asked=each.asked[: len(each.steps)]) for each in sequences if each.steps]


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
