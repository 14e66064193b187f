"""A config or GGUF metadata, read with checks. Whatever is left unread at the end is an error."""

import copy
import functools
import math
import re
import reprlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from jaxref.checkpoint.source import TensorInfo
from jaxref.errors import CheckpointError, UnsupportedError
from jaxref.spec import Limit

MOST_LAYERS = 1024
MOST_KEYS_LISTED = 200
LARGEST_SIZE = (1 << 31) - 1

# Keys that no family's forward pass reads.
HARMLESS = re.compile(
    r"""architectures|auto_map|model_type|_name_or_path|_commit_hash|_from_model_config|transformers_version
    |transformers\.js_config|(torch_)?dtype|use_cache|cache_implementation|_?(attn|experts)_implementation\w*
    |\w+_token_(ids?|index)|initializer_range|\w*dropout|\w+_pdrop|pretraining_tp|gradient_checkpointing|unsloth\w*
    |output_(router_logits|attentions|hidden_states|scores)|router_(aux_loss_coef|z_loss_coef|jitter_noise)
    |aux_loss_alpha|seq_aux|ep_size|base_model_\w+_plan|id2label|label2id|num_labels|problem_type|return_dict\w*
    |torchscript|use_bfloat16|tf_legacy_loss|chunk_size_feed_forward|tokenizer_class|is_decoder|tie_encoder_decoder
    |(max|min)_length|do_sample|early_stopping|num_beams|num_beam_groups|temperature|top_[kp]|typical_p|\w+_penalty
    |\w*no_repeat_ngram_size|num_return_sequences|remove_invalid_values|\w*suppress_tokens
    |_flash_attn_2_enabled|use_flash_att\w+|max_sequence_length|task_specific_params|finetuning_task|bad_?words_?ids
    |model_name|name_or_path|organization|internal_version|use_grouped_mm|for_llm_compressor|use_liger_kernel
    |keys_to_ignore_at_inference|model_max_length|max_seq_length|(max|min)_new_tokens|padding_side|init_method
    |generation_config""",
    re.VERBOSE,
)
ONLY_IF_EMPTY = ("is_encoder_decoder", "add_cross_attention", "pruned_heads")
REMEDY = (
    "leave it out with --ignore-key KEY; --set KEY=VALUE changes a value. "
    "In Python, these are ignore_keys= and overrides="
)

# transformers' key, and the same setting in GGUF, after "<architecture>.".
GGUF_KEYS = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "sliding_window": "attention.sliding_window",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "norm_topk_prob": "expert_weights_norm",
    "routed_scaling_factor": "expert_weights_scale",
    "n_shared_experts": "expert_shared_count",
    "n_group": "expert_group_count",
    "topk_group": "expert_group_used_count",
    "first_k_dense_replace": "leading_dense_block_count",
    "num_nextn_predict_layers": "nextn_predict_layers",
    "q_lora_rank": "attention.q_lora_rank",
    "kv_lora_rank": "attention.kv_lora_rank",
    "index_n_heads": "attention.indexer.head_count",
    "index_head_dim": "attention.indexer.key_length",
    "index_topk": "attention.indexer.top_k",
    "hc_mult": "hyper_connection.count",
    "hc_sinkhorn_iters": "hyper_connection.sinkhorn_iterations",
    "hc_eps": "hyper_connection.epsilon",
    "o_groups": "attention.output_group_count",
    "o_lora_rank": "attention.output_lora_rank",
    "compress_ratios": "attention.compress_ratios",
    "compress_rope_theta": "attention.compress_rope_freq_base",
    "num_hash_layers": "hash_layer_count",
    "num_kv_shared_layers": "attention.shared_kv_layers",
    "hidden_size_per_layer_input": "embedding_length_per_layer_input",
    "attention_value_scale": "attention.value_scale",
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
    "hc_count": "hyper_connection.count",
    "hc_lowrank": "hyper_connection.low_rank",
    "indexer_n_heads": "attention.indexer.head_count",
    "indexer_head_dim": "attention.indexer.key_length",
    "indexer_budget": "attention.indexer.top_k",
    "ngram_size": "ple.ngram_size",
    "heads_per_ngram": "ple.heads_per_ngram",
    "ple_conv_kernel_size": "ple.conv_kernel",
    "clip_qkv": "attention.clamp_kqv",
    "post_norm_eps": "post_norm_epsilon",
    "output_multiplier": "logit_scale",
    "moe_hidden_size": "moe_latent_size",
    "hc_magnitude": "hyper_connection.magnitude",
    "index_kpool": "attention.indexer.kpool",
    "index_kpool_always_select_tail": "attention.indexer.kpool_select_tail",
    "index_block_size": "attention.indexer.block_size",
    "index_topk_blocks": "attention.indexer.top_k",
    "index_local_blocks": "attention.indexer.local_blocks",
    "altup_num_inputs": "altup.num_inputs",
    "altup_active_idx": "altup.active_idx",
    "swiglu_limits": "swiglu_clamp_exp",
    "swiglu_limits_shared": "swiglu_clamp_shexp",
}

Value = TypeVar("Value")


@dataclass
class Reading:
    """What all the sections of one config share. Keys have their whole names, such as "text_config.head_dim"."""

    notes: list[str] = field(default_factory=list)
    given: list[str] = field(default_factory=list)  # keys that could matter
    used: set[str] = field(default_factory=set)
    ignored: set[str] = field(default_factory=set)
    hidden_by: dict[str, str] = field(default_factory=dict)  # a key, and the other spelling that prevails over it
    limits: list[Limit] = field(default_factory=list)
    sizes: dict[str, int] = field(default_factory=dict)  # the whole numbers that were read, defaults among them
    # If this is a dict, a key that must agree with others gets its right value here, and is not refused.
    mended: dict[str, Any] | None = None

    def refuse(self, key: str, error: UnsupportedError) -> None:
        """For a setting that transformers does not apply. If this returns, the family goes on as transformers does."""
        raise error

    @property
    def unknown(self) -> list[str]:
        return [key for key in dict.fromkeys(self.given) if key not in self.used and key not in self.ignored]

    def refuse_unknown(self, origin: str, remedy: str = REMEDY) -> None:
        if unknown := self.unknown:
            raise UnsupportedError(
                f"{origin} has {listed_keys(unknown)}, which jaxref does not handle for this family. "
                f"An unknown key could change the result. If you know that it does not, {remedy}"
            )


def listed_keys(keys: Sequence[str]) -> str:
    more = f" and {len(keys) - MOST_KEYS_LISTED} more" if len(keys) > MOST_KEYS_LISTED else ""
    return _listed(keys[:MOST_KEYS_LISTED]) + more


class Settings:
    """Families ask by transformers' key, in either format. A null is no value: the caller's `default` then applies.

    `defaults` are those that transformers gives a key that is absent. `names` are the whole names of keys that
    `prefix` does not lead to. `spellings` are the config's own names for the keys that families ask by.
    """

    def __init__(
        self,
        values: Mapping[str, Any],
        origin: str,
        *,
        prefix: str = "",
        defaults: Mapping[str, Any] | None = None,
        gguf_tensors: Mapping[str, TensorInfo] | None = None,
        names: Mapping[str, str] | None = None,
        reading: Reading | None = None,
        spellings: Mapping[str, str] | None = None,
    ) -> None:
        self.origin, self.prefix = origin, prefix
        self.gguf = gguf_tensors is not None
        self.tensors = gguf_tensors or {}
        self.reading = reading or Reading()
        self.note = self.reading.notes.append  # of what was assumed, or is not applied
        self._values, self._defaults, self._names = values, defaults or {}, names or {}
        own = {usual: key for usual, key in (spellings or {}).items() if key in values or usual not in values}
        self._spellings = GGUF_KEYS if self.gguf else own
        self.reading.used.update(prefix + usual for usual, key in own.items() if values.get(usual) == values.get(key))
        matter = (key for key, value in values.items() if _could_matter(key, value))
        self.reading.given += [self._names.get(key, prefix + key) for key in matter]

    def _own_key(self, key: str) -> str:
        return self._spellings.get(key, key)

    def raw(self, key: str) -> Any:
        self.reading.used.add(self.name(key))
        return self._values.get(self._own_key(key), self._defaults.get(key))

    @functools.cached_property
    def block_tensors(self) -> set[str]:
        """The names within a block, such as "attn_q.bias", that any block of a GGUF has."""
        return {name.split(".", 2)[-1] for name in self.tensors if name.startswith("blk.")}

    def keys(self) -> list[str]:
        return list(self._values)

    def given(self, key: str) -> bool:
        return self._values.get(self._own_key(key)) is not None

    def name(self, key: str) -> str:
        return self._names.get(self._own_key(key), self.prefix + self._own_key(key))

    def invalid(self, key: str, expected: str) -> CheckpointError:
        found = "missing" if (value := self.raw(key)) is None else reprlib.repr(value)
        return CheckpointError(f"{self.origin}: {self.name(key)} is {found}, but should be {expected}")

    def unsupported(self, key: str, handled: str) -> UnsupportedError:
        found = reprlib.repr(self.raw(key))
        return UnsupportedError(f"{self.origin}: {self.name(key)} is {found}, which is not handled; {handled}")

    def _checked(self, key: str, default: Value | None, valid: Callable[[Any], bool], expected: str) -> Value:
        value = default if (found := self.raw(key)) is None else found
        if value is None or not valid(value):
            raise self.invalid(key, expected)
        return value

    def whole(self, key: str, default: int | None = None, least: int = 1, most: int = LARGEST_SIZE) -> int:
        expected = f"a whole number from {least} to {most}"
        size = self._checked(key, default, lambda value: type(value) is int and least <= value <= most, expected)
        self.reading.sizes[self.name(key)] = size
        return size

    def optional_whole(self, key: str) -> int | None:
        """Null, absent and 0 all mean none."""
        return self.whole(key, 0, least=0) or None

    def number(self, key: str, default: float | None = None, *, zero: bool = False) -> float:
        expected = "a number from 0 up" if zero else "a positive number"
        return float(self._checked(key, default, lambda value: _is_number(value) and (zero or value > 0), expected))

    def optional_number(self, key: str) -> float | None:
        return self.number(key, 0.0, zero=True) or None

    def flag(self, key: str, default: bool = False) -> bool:
        """transformers takes a null for false, whatever the default."""
        default = default and self._own_key(key) not in self._values
        return bool(self._checked(key, default, _is_flag, "true or false"))

    def choice(self, key: str, options: Collection[Value], default: Value | None = None) -> Value:
        value = self._checked(key, default, lambda _: True, f"one of {_listed(options)}")
        if value not in list(options):
            raise self.unsupported(key, f"handled: {_listed(options)}")
        return value

    def expect(self, key: str, *allowed: Any) -> None:
        """The key may be absent, or have a value that changes nothing."""
        if self.raw(key) not in (None, *allowed) and not self._mends(key, allowed[0]):
            raise self.unsupported(key, f"handled: {_listed(allowed)}")

    def _mends(self, key: str, value: Any) -> bool:
        if self.reading.mended is not None:
            self.reading.mended[self.name(key)] = value
        return self.reading.mended is not None

    def numbers(self, key: str, count: int) -> tuple[float, ...]:
        def valid(values: Any) -> bool:
            return isinstance(values, list) and len(values) == count and all(_is_number(v) and v > 0 for v in values)

        values: list[float] = self._checked(key, None, valid, f"a list of {count} positive numbers")
        return tuple(map(float, values))

    def wholes(self, key: str) -> list[int] | None:
        values = self.raw(key)
        if values is not None and not (isinstance(values, list) and all(type(value) is int for value in values)):
            raise self.invalid(key, "a list of whole numbers")
        return values

    @property
    def draft_layers(self) -> int:
        """transformers saves this under a second name."""
        keys = ("num_mtp_layers", "num_nextn_predict_layers")
        given = [key for key in keys if self.given(key)] or keys[1:]
        return max(self.whole(key, 0, least=0, most=MOST_LAYERS) for key in given)

    @property
    def layers(self) -> range:
        """GGUF counts the draft layers among its blocks; a config does not."""
        drafts = self.draft_layers if self.gguf else 0
        return range(self.whole("num_hidden_layers", least=drafts + 1, most=MOST_LAYERS) - drafts)

    def of_layer(self, key: str, layer: int, gguf_tensor: str = "") -> int:
        """A size that is given once, or for each layer. Early GGUFs leave it to the columns of `gguf_tensor`."""
        if not isinstance(self.raw(key), list):
            tensor = self.tensors.get(f"blk.{layer}.{gguf_tensor}")
            return self.whole(key, tensor.shape[-1] if tensor else None)
        sizes = self.wholes(key) or []
        if len(sizes) < max(len(self.layers), layer + 1) or not 0 < sizes[layer] <= LARGEST_SIZE:
            raise self.invalid(key, "a size, or one for each layer")
        return sizes[layer]

    def layer_numbers(self, key: str, *, signed: bool = False) -> list[float] | None:
        """A number for each layer, or one for all. A null entry is 0, and entries for draft layers are left out."""
        if (given := self.raw(key)) is None:
            return None
        values = [each or 0 for each in given] if isinstance(given, list) else [given for _ in self.layers]
        sizes = (abs(each) if signed and type(each) in (int, float) else each for each in values)
        if len(values) < len(self.layers) or not all(map(_is_number, sizes)):
            raise self.invalid(key, f"a number{'' if signed else ' from 0 up'} for each layer")
        return [float(values[layer]) for layer in self.layers]

    def layer_flags(self, key: str) -> list[bool] | None:
        """GGUF's way to give layer types. Entries for draft layers are left out."""
        if (flags := self.raw(key)) is None:
            return None
        if not isinstance(flags, list) or len(flags) < len(self.layers) or not all(map(_is_flag, flags)):
            raise self.invalid(key, "a list with true or false for each layer")
        return [bool(flags[layer]) for layer in self.layers]

    def layer_types(
        self, options: Collection[str], default: Callable[[int], str], key: str = "layer_types"
    ) -> list[str]:
        if (types := self.raw(key)) is None:
            return [default(layer) for layer in self.layers]
        if isinstance(types, list) and len(types) == len(self.layers) + self.draft_layers:
            types = types[: len(self.layers)]
        if not isinstance(types, list) or len(types) != len(self.layers):
            raise self.invalid(key, f"a list of {len(self.layers)} layer types")
        for kind in types:
            if kind not in list(options):
                reason = f"it has {reprlib.repr(kind)}, and handled are {_listed(options)}"
                raise self.unsupported(key, reason)
        return types

    def section(self, key: str) -> dict[str, Any]:
        return dict(self._checked(key, {}, lambda value: isinstance(value, dict), "an object"))

    def within(self, key: str, defaults: Mapping[str, Any] | None = None) -> "Settings":
        """A section, whose keys must be accounted for too."""
        prefix = f"{self.name(key)}."
        return Settings(self.section(key), self.origin, prefix=prefix, defaults=defaults, reading=self.reading)

    def without(self, key: str) -> "Settings":
        """The same settings, as if they lacked one."""
        rest = copy.copy(self)
        rest._values = {name: value for name, value in self._values.items() if name != key}
        return rest

    def replacing(self, **values: Any) -> "Settings":
        """The same settings, as if they had these values."""
        changed = copy.copy(self)
        changed._values = {**self._values, **{self._own_key(key): value for key, value in values.items()}}
        return changed

    def for_layer(self, layer: int) -> "Settings | None":
        """A layer's section of `per_layer_config`, if the config has that key. Even a null one prevails."""
        if "per_layer_config" not in self._values:
            return None
        by_layer = self.within("per_layer_config")
        spelled = {key.lstrip("0") or "0": key for key in sorted(by_layer.keys())}  # transformers pads the numbers
        return by_layer.within(spelled.get(str(layer), str(layer)))

    def repeat_of(self, key: str, *repeats: str) -> None:
        """The `repeats` are other names for `key`, which transformers does not read."""
        for repeat in repeats:
            self.yields_to(repeat, self.name(key), self.raw(key), by_default=not self.given(key))

    def yields_to(self, key: str, name: str, value: Any, *, by_default: bool = False) -> None:
        """A key that repeats the setting `name`, and that transformers does not read. It yields to no mere default."""
        if (repeated := self.raw(key)) is None or repeated == value or self._mends(key, value):
            return
        if by_default and value is not None:
            self.dispute(key, f"takes {reprlib.repr(value)} in its place, for lack of {name}")
        self.note_precedence(name, value, self.name(key), repeated)

    def keep_up(self, key: str, value: Any) -> None:
        """A key that only other engines read. It may be wrong, but gets this `value` when a model is resized."""
        if self.raw(key) not in (None, value):
            self._mends(key, value)

    def dispute(self, key: str, instead: str = "ignores it") -> None:
        """For a setting that would change the model, and that transformers does not apply."""
        remedy = f"For transformers' result, leave it out with --ignore-key {self.name(key)}"
        self.reading.refuse(
            key, self.unsupported(key, f"it would change the model, but transformers {instead}. {remedy}")
        )

    def idle_up_to(self, key: str, tokens: int) -> None:
        """A setting that jaxref does not compute, and that changes only a run of more tokens than this."""
        self.reading.limits.append(Limit(tokens, self.name(key)))

    def note_precedence(self, name: str, value: Any, other_name: str, other_value: Any) -> None:
        self.reading.hidden_by[other_name] = name
        self.note(
            f"{name} is {reprlib.repr(value)} and {other_name} is {reprlib.repr(other_value)}; "
            "the first is applied, as in transformers"
        )

    def ignore(self, *keys: str) -> None:
        """Keys that are known not to change the result."""
        self.reading.ignored.update(map(self.name, keys))


def _could_matter(key: str, value: Any) -> bool:
    return not (value is None or HARMLESS.fullmatch(key) or (key in ONLY_IF_EMPTY and not value))


def _is_flag(value: Any) -> bool:
    return type(value) in (bool, int) and value in (0, 1)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < 1e30 and math.isfinite(value)


def _listed(options: Collection[Any]) -> str:
    return ", ".join(map(repr, options))
