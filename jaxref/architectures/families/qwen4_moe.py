"""Qwen4's mixtures of experts: Qwen4-Exp under its later name, with defaults for the indexer."""

from functools import partial

from jaxref.architectures import Family
from jaxref.architectures.families import qwen4, qwen4_exp

describe = partial(qwen4_exp.decoder, family="qwen4_moe")
DEFAULTS = qwen4.DEFAULTS | qwen4_exp.DEFAULTS | {"indexer_n_heads": 4}
FAMILY = Family(
    "qwen4_moe",
    describe,
    ("qwen4_moe_text", "qwen4_moe"),
    defaults=DEFAULTS,
    names=qwen4_exp.tensor_names,
    new_constants=qwen4_exp.new_constants,
)
