"""jaxref as a model of lm-evaluation-harness. This module also runs the harness's own command line:

python -m jaxref.evaluation.lm_eval --model jaxref --model_args pretrained=MODEL --tasks hellaswag
"""

import functools
import itertools
import json
import logging
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

try:
    import lm_eval.models  # noqa: F401  # the harness registers its own models only while its registry is empty
    from lm_eval.api.model import TemplateLM
    from lm_eval.api.registry import register_model
    from lm_eval.models.utils import normalize_gen_kwargs
    from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
    from tqdm import tqdm
except ModuleNotFoundError as missing:
    advice = f"the adapter needs lm-eval ({missing}): pip install 'jaxref[lm-eval]'"
    raise (SystemExit(advice) if __name__ == "__main__" else ModuleNotFoundError(advice)) from None

from jaxref.boundary.tokens import as_sequence, positive
from jaxref.checkpoint.locate import at_revision, locate
from jaxref.corpus.encoder import Encoder
from jaxref.corpus.windows import Window
from jaxref.errors import InputError, JaxrefError, UnsupportedError
from jaxref.evaluation.scoring import group_scores, require_finite, shared_length
from jaxref.generation.continuation import Continuation
from jaxref.generation.scheduling import Scheduler
from jaxref.generation.settings import GenerationSettings, stored_settings
from jaxref.hooks.modes import Arithmetic
from jaxref.kernels.residues.choice import Product, products
from jaxref.kernels.tiles import bucket
from jaxref.model import Model
from jaxref.reference import AnyModel, Reference, resolve
from jaxref.running.batching import default_batch
from jaxref.running.budget import parse_bytes
from jaxref.running.devices import Devices, choose_dtype, computing_in
from jaxref.running.options import Options
from jaxref.running.provenance import describe, model_notes
from jaxref.running.watching import Hooks
from jaxref.text.template import TemplateRefusal

__all__ = ["JaxrefLM"]

DEFAULT_MAX_LENGTH = 2048
DEFAULT_NEW_TOKENS = 256


@register_model("jaxref")
class JaxrefLM(TemplateLM):
    """A model for lm-evaluation-harness. It tokenises, truncates and stops as the harness's `hf` model does.

    Args:
        pretrained: A folder, a file or a hub id, or a `Model`. Or a `Reference`, which brings its roundings, hooks and
            budget, and whose context is the default `max_length`.
        tokenizer: The checkpoint whose tokenizer to use. The default is the model's own.
        hooks: As in `jaxref.forward`. A hook sees one request at a time, on one device.
        skill: The `skill` folder that a bake wrote.
        peft: A PEFT LoRA, as a folder or a hub id.
        revision: The revision of a hub id.
        trust_remote_code: Not read: no code from a repository is ever run.
        chat_template_args: Variables for the chat template.
        enable_thinking: The template's variable of that name.
        overrides: Other values for keys of the config, as in `jaxref.open`.
        ignore_keys: Keys of the config to leave out.
        dtype: "float64" or "float32". The default is float64, and float32 on a TPU.
        product: "auto", "native" or "residues", as in `jaxref.products`.
        activations: How to round what matrices read, as in `jaxref.Arithmetic`.
        kv: How to round the cache.
        state: How to round recurrent memories.
        cache_budget: The tensor data to keep in memory, such as "2GiB". The rest is streamed.
        devices: How many devices to use. The default is all.
        shard_weights: Give each device a share of the weights, and not a copy.
        max_length: The most tokens that the model reads at once. The default is its trained context, or else 2,048.
        add_bos_token: Whether to open text with the BOS token. By default, the tokenizer decides.
        prefix_token_id: The token that stands for an empty context. The default is BOS, or else EOS.
        seed: For sampling.
        batch_size: Requests at once on each device. The default, like "auto", is what fits.
        max_batch_size: A limit on that default.
        device: Not read: JAX chooses the device.
        **unknown: Any other argument is refused by name.

    Examples:
        >>> lm_eval.simple_evaluate(JaxrefLM("HuggingFaceTB/SmolLM2-135M-Instruct"), tasks=["hellaswag"])
    """

    def __init__(
        self,
        pretrained: AnyModel,
        *,
        tokenizer: str | None = None,
        hooks: Hooks | None = None,
        skill: str | None = None,
        peft: str | None = None,
        revision: str | None = None,
        trust_remote_code: bool | None = None,
        chat_template_args: Mapping[str, Any] | None = None,
        enable_thinking: bool | None = None,
        overrides: Mapping[str, Any] | None = None,
        ignore_keys: str | Sequence[str] = (),
        dtype: str | None = None,
        product: Product | None = None,
        activations: str = "exact",
        kv: str = "exact",
        state: str = "exact",
        cache_budget: int | str | None = None,
        devices: int | None = None,
        shard_weights: bool = False,
        max_length: int | None = None,
        add_bos_token: bool | None = None,
        prefix_token_id: int | None = None,
        seed: int = 0,
        batch_size: int | str | None = None,
        max_batch_size: int | None = None,
        device: str | None = None,
        **unknown: Any,
    ) -> None:
        super().__init__()
        if unknown:
            raise InputError(f"the jaxref model does not take {', '.join(unknown)}")
        if not isinstance(overrides, Mapping | None):
            raise InputError(
                f"overrides must map keys to values, not be {overrides!r}: give the model's arguments as JSON"
            )
        opening: dict[str, Any] = {"adapter": peft, "skill": skill, "overrides": overrides, "ignore_keys": ignore_keys}
        if isinstance(pretrained, Model | Reference):
            opening["revision"] = revision  # to be refused
        else:
            pretrained = at_revision(os.fspath(pretrained), revision)
        setup = resolve(pretrained, "JaxrefLM", ("roundings", "context", "hooks", "budget"), **opening)
        self._executor, self._watch, spec = setup.executor, setup.watching(hooks), setup.executor.spec
        if self._watch and (devices or 1, shard_weights) != (1, False):
            raise InputError("hooks see one request at a time, so they run on one device")
        if devices is not None or shard_weights or cache_budget is not None or not isinstance(pretrained, Reference):
            budget = self._executor.budget if cache_budget is None else parse_bytes(cache_budget)
            chosen = Devices(1 if self._watch else devices, shard_weights)
            self._executor = chosen.executor(self._executor.weights, budget)
        self._encoder = Encoder(
            self._executor.weights, tokenizer, None if add_bos_token is None else bool(add_bos_token)
        )
        self._tokenizer_name = str(tokenizer or self._encoder.name)
        self._arithmetic, self._product = setup.rounding(Arithmetic(activations, kv, state)), product
        with products(product):
            self._dtype = choose_dtype(dtype)
        longest = max_length or setup.context or spec.trained_context or DEFAULT_MAX_LENGTH
        self.max_length = positive("max_length", longest)
        if setup.context and (spec.short_context or self.max_length > setup.context):
            raise InputError("a Reference's context must hold max_length, and cannot choose LongRope's factors here")
        automatic = batch_size is None or str(batch_size).startswith("auto")
        self._batch = None if automatic else positive("batch_size", int(batch_size or 0))
        self._most, self._seed, self._numbers = max_batch_size or sys.maxsize, seed, itertools.count()
        self._text, self._ends = self._encoder.tokenizer, self._encoder.end_tokens
        self._bos = self._encoder.bos
        for note in model_notes(self._executor.weights, self._arithmetic):
            logging.getLogger(__name__).warning(note)
        self._variables = dict(chat_template_args or {})
        self._variables |= {} if enable_thinking is None else {"enable_thinking": enable_thinking}
        self._eos = min(self._ends, default=None) if self._text.eos_token is None else self._text.eos_token
        self._prefix = next(
            (each for each in (prefix_token_id, self._text.bos_token, self._eos) if each is not None), None
        )

    @property
    def eot_token_id(self) -> int:
        """The id of the token that ends a text."""
        if self._eos is None:
            raise InputError(f"{self._encoder.name} names no end-of-text token")
        return self._eos

    @property
    def prefix_token_id(self) -> int:
        """The id that stands for an empty context."""
        if self._prefix is None:
            raise InputError(f"{self._encoder.name} names no token to open a text with: give prefix_token_id")
        return self._prefix

    @property
    def tokenizer_name(self) -> str:
        """The name under which the harness caches requests."""
        return self._tokenizer_name.replace("/", "__")

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        """Gives the chat template's source, which the harness keeps with its results.

        Args:
            chat_template: True or "default" asks for it, and False gives None. No other template can be named.
        """
        if isinstance(chat_template, str) and chat_template != "default":
            raise UnsupportedError(f"the jaxref model applies its default chat template, not {chat_template!r}")
        return self._encoder.chat.template(self._variables).source if chat_template else None

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        """Writes a conversation out as text.

        As in the `hf` model, markers in a message become tokens, and a system message that is refused is dropped.

        Args:
            chat_history: Messages, each with a `role` and a `content`.
            add_generation_prompt: Open a new turn of the assistant's. If False, the last message is left open.
        """
        template = self._encoder.chat.template(self._variables)

        def rendered(messages: list[dict[str, str]]) -> str:
            if add_generation_prompt:
                return template.render(messages, self._variables, prompting=True)
            return template.continued(messages, self._variables)

        try:
            return rendered(chat_history)
        except TemplateRefusal as refusal:
            logging.getLogger(__name__).warning("%s. Trying without the system message", refusal)
            return rendered([message for message in chat_history if message["role"] != "system"])

    def get_model_info(self) -> dict[str, Any]:
        """Gives the model, its arithmetic and the versions, which the harness keeps with its results."""
        with products(self._product):
            described = describe(self._executor, self._arithmetic, self._dtype)
        return {"jaxref": described | {"bos": self._bos, "hooks": list(self._watch.patches)}}

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        """Turns text into ids.

        Args:
            string: The text.
            add_special_tokens: False leaves out the BOS token that the model would otherwise get.
            **_: The harness's other options, which are not read.
        """
        tokens = self._encoder.encode(string).tolist()
        if add_special_tokens is False or self._bos is None or tokens[:1] == [self._bos]:
            return tokens
        return [self._bos, *tokens]

    def _loglikelihood_tokens(
        self, requests: Sequence[Any], disable_tqdm: bool = False, **_: Any
    ) -> list[tuple[float, bool]]:
        answers = self._scores([(context, continuation) for _, context, continuation in requests], disable_tqdm)
        for (key, _, _), answer in zip(requests, answers, strict=True):
            self.cache_hook.add_partial("loglikelihood", key, answer)
        return answers

    def loglikelihood_rolling(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[float]:
        """Gives the log-probability of each whole text, in windows of `max_length`.

        Args:
            requests: The harness's requests, each with a text.
            disable_tqdm: Hide the progress bar.
        """
        documents = [
            list(get_rolling_token_windows(self.tok_encode(request.args[0]), self.prefix_token_id, self.max_length, 1))
            for request in requests
        ]
        scores = iter(self._scores([make_disjoint_window(pair) for each in documents for pair in each], disable_tqdm))
        totals = [sum((score for score, _ in itertools.islice(scores, len(each))), 0.0) for each in documents]
        for request, total in zip(requests, totals, strict=True):
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, total)
        return totals

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        """Gives each prompt's continuation, up to its first stop string.

        Args:
            requests: The harness's requests, each with a prompt and its settings. The model's
                `generation_config.json` gives the others, as in the `hf` model.
            disable_tqdm: Hide the progress bar.
        """

        def kind(index: int) -> str:
            return json.dumps(requests[index].args[1], sort_keys=True, default=str)

        answers, numbers = [""] * len(requests), [next(self._numbers) for _ in requests]
        prompts = [self.tok_encode(request.args[0]) or [self.prefix_token_id] for request in requests]
        order = sorted(range(len(requests)), key=lambda index: (kind(index), -len(prompts[index])))
        with (
            products(self._product),
            computing_in(self._dtype),
            tqdm(total=len(requests), disable=disable_tqdm, desc="generating") as bar,
        ):
            for _, alike in itertools.groupby(order, kind):
                indices = {numbers[index]: index for index in alike}
                asked = requests[next(iter(indices.values()))].args[1]
                for number, text in self._continued({number: prompts[at] for number, at in indices.items()}, asked):
                    answers[indices[number]] = text
                    self.cache_hook.add_partial("generate_until", requests[indices[number]].args, text)
                    bar.update()
        return answers

    @functools.cached_property
    def _stored_settings(self) -> dict[str, Any]:
        """For a model that was made from tensors, its tokenizer's stand in. A GGUF file has no such settings."""
        origin = self._encoder.origin
        location = origin.location if origin.settings else locate(self._tokenizer_name, headers_only=True)
        return stored_settings([location.folder] * (not location.is_gguf) + list(origin.laid_over))

    def _options(self, context: int) -> Options:
        return Options(context, self._dtype, self._arithmetic, watch=self._watch)

    def _scores(self, pairs: Sequence[tuple[list[int], list[int]]], quiet: bool) -> list[tuple[float, bool]]:
        """Each continuation's log-probability, and whether it is the greedy one."""
        windows = {index: self._window(*pair) for index, pair in enumerate(pairs) if pair[1]}
        answers, short_context = [(0.0, True)] * len(pairs), self._executor.spec.short_context

        def read(group: list[int]) -> int:
            return max(len(windows[index].tokens) for index in group) - 1

        def kind(group: list[int]) -> tuple:
            """Rows share a batch if they are padded alike, and take the same LongRope table."""
            return bucket(read(group)), read(group) > (short_context or 0), len(group) > 1

        order = sorted(_by_context(windows, short_context), key=lambda group: (kind(group), read(group)), reverse=True)
        with (
            products(self._product),
            computing_in(self._dtype),
            tqdm(total=len(windows), disable=quiet, desc="scoring") as bar,
        ):
            for _, alike in itertools.groupby(order, kind):
                longest = read((groups := list(alike))[0])
                batch = self._batch or min(default_batch(self._executor, longest), self._most)
                rows = ([windows[index] for index in group] for group in groups)
                scored = group_scores(self._executor, rows, self._options(longest), batch)
                for index, (_, losses, likeliest) in zip(itertools.chain(*groups), scored, strict=True):
                    require_finite(losses, f"request {index}")
                    answers[index] = -float(losses.sum()), bool(likeliest.all())
                    bar.update()
        return answers

    def _window(self, context: list[int], continuation: list[int]) -> Window:
        if len(continuation) > self.max_length:
            raise InputError(f"a continuation of {len(continuation)} tokens exceeds max_length {self.max_length}")
        tokens = [*(context or [self.prefix_token_id]), *continuation][-self.max_length - 1 :]
        return Window(as_sequence(tokens, self._executor.spec.vocab), len(tokens) - len(continuation))

    def _continued(self, prompts: Mapping[int, list[int]], asked: Mapping[str, Any]) -> Iterator[tuple[int, str]]:
        """The text after each numbered prompt, as it is finished."""
        spec, asked = self._executor.spec, dict(normalize_gen_kwargs(asked, DEFAULT_NEW_TOKENS))
        stops, most = list(filter(None, asked.pop("until"))), asked.pop("max_gen_toks")
        if (room := self.max_length - most) < 1:
            raise InputError(f"max_gen_toks leaves no room for a prompt in max_length {self.max_length}")
        settings = GenerationSettings.of(self._stored_settings, asked)
        # The harness gives transformers a max_length, which the file's max_new_tokens overrules.
        most = settings.max_new_tokens or most
        ends = {self._eos, *(self._ends if settings.eos_token_id is None else np.ravel(settings.eos_token_id))}
        chooser = settings.chooser(ends - {None}, spec.vocab)
        scheduler = Scheduler(self._executor, self._options(self.max_length), chooser, self._batch, self._most)
        # Each token has a byte or more. A few further ones settle how the first of them is spelt.
        reach = max((len(stop.encode()) for stop in stops), default=0) + 4

        def continuation(number: int, prompt: list[int], made: list[int]) -> Continuation:
            def ends_text(tokens: list[int]) -> bool:
                tail = self._text.backend.decode([*made[-reach:], *tokens[-reach:]], skip_special_tokens=False)
                return any(stop in tail for stop in stops)

            tokens, name = as_sequence(prompt + made, spec.vocab), f"request {number}"
            return Continuation(tokens, most - len(made), number, self._seed, None, name, len(made), ends_text)

        waiting = [continuation(number, prompt[-room:], []) for number, prompt in prompts.items()]
        while waiting:
            finished, waiting = (each for grown in scheduler.advances(waiting) for each in grown if each.stop), []
            for each in finished:
                prompt = prompts[each.number][-room:]
                made = [*each.prompt[len(prompt) :].tolist(), *each.tokens]
                # As in transformers, a row that outgrows LongRope's short factors is read again with the long ones.
                if each.stop == "context":
                    waiting.append(continuation(each.number, prompt, made))
                    continue
                text = self._text.backend.decode(made, skip_special_tokens=True)
                yield each.number, functools.reduce(lambda text, stop: text.partition(stop)[0], stops, text)


def _by_context(windows: Mapping[int, Window], short_context: int | None) -> Iterator[list[int]]:
    """The windows' numbers, those together whose context is worth computing once."""
    alike: dict[bytes, list[int]] = {}
    for index, window in windows.items():
        alike.setdefault(window.tokens[: window.first_scored].tobytes(), []).append(index)
    for group in alike.values():
        shares = shared_length([windows[index] for index in group], short_context)
        yield from [group] if shares else ([index] for index in group)


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    from jaxref.running.allocator import allow_tuning

    allow_tuning()
    try:
        cli_evaluate()
    except JaxrefError as error:
        print(f"jaxref: error: {error}", file=sys.stderr)
        sys.exit(2)
