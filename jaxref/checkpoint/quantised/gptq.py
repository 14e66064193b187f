"""GPTQ, as AutoGPTQ and GPTQModel write it. Matrices are stored transposed, with the codes packed along the inputs."""

from dataclasses import dataclass

import numpy as np

from jaxref.checkpoint.quantised.fields import Fields
from jaxref.checkpoint.quantised.module import ALL, Method, Module, Packed, word_fields, words_for
from jaxref.weights.matrix import FLOAT_KINDS
from jaxref.weights.scaled_rows import RowFormat

VERSIONS = ("gptq", "gptq_v2")
# How the codes were found, or which kernel should run them.
HARMLESS = (
    "sym", "lm_head", "meta", "damp_percent", "damp_auto_increment", "true_sequential", "static_groups", "mse",
    "act_group_aware", "model_name_or_path", "model_file_base_name", "dataset", "tokenizer", "batch_size",
    "model_seqlen", "block_name_to_quantize", "module_name_preceding_first_block", "modules_in_block_to_quantize",
    "modules_to_not_convert", "cache_block_outputs", "use_cuda_fp16", "use_exllama", "disable_exllama",
    "exllama_config", "pad_token_id", "max_input_length", "backend", "pack_impl",
)  # fmt: skip


@dataclass(frozen=True)
class PackedCodes:
    bits: int
    group: int | None
    regrouped: bool

    @classmethod
    def of(cls, fields: Fields, usual: "PackedCodes | None" = None) -> "PackedCodes":
        return cls(
            fields.choice("bits", (2, 3, 4, 8), usual and usual.bits),
            fields.group("group_size", (usual.group or -1) if usual else None),
            fields.flag("desc_act", usual.regrouped if usual else False),
        )


class Gptq(Method):
    def __init__(self, fields: Fields) -> None:
        version = fields.choice("checkpoint_format", VERSIONS, fields.choice("format", VERSIONS, "gptq"))
        if version != fields.get("format", version):
            raise fields.invalid("format", "the same as checkpoint_format")
        self._zeros_lack_one, self._usual = version == "gptq", PackedCodes.of(fields)
        self._special = {}
        for pattern, section in fields.sections("dynamic").items():
            if not pattern.startswith("-:"):  # such a module is stored plain
                self._special[fields.pattern(pattern.removeprefix("+:"))] = PackedCodes.of(section, self._usual)
                section.finish(*HARMLESS)
        fields.expect("method", "gptq")
        fields.expect("pack_dtype", "int32")
        fields.expect("is_marlin_format", False)
        fields.finish(*HARMLESS)

    def packed(self, module: Module) -> Packed | None:
        if not module.has("qweight"):
            return None
        codes = next((each for pattern, each in self._special.items() if pattern.match(module.name)), self._usual)
        (words, rows), bits = module.shape("qweight", 2), codes.bits
        columns = words * 32 // bits
        group = min(codes.group or columns, columns)
        groups = -(-columns // group)
        weight = module.take("qweight", ("I32",))
        scales = module.finite("scales", FLOAT_KINDS, (groups, rows))
        zeros = module.take("qzeros", ("I32",), (groups, words_for(rows, bits)))
        index = module.take("g_idx", ("I32", "I64"), (columns,)) if module.has("g_idx") else None
        if codes.regrouped:
            module.regroup("g_idx", columns, group)

        def read(chosen: slice) -> np.ndarray:
            # Some engines follow the index, and others the config.
            if index and not codes.regrouped and not np.array_equal(index(ALL), np.arange(columns) // group):
                raise module.wrong("g_idx", f"should count groups of {group} in order, since desc_act is false")
            return weight(ALL).T[chosen]

        module.reads(None)
        return Packed(
            (rows, columns),
            RowFormat(f"INT{bits}", group, scales.kind, "ZERO", indexed=codes.regrouped),
            read,
            lambda chosen: scales.read(ALL).T[chosen],
            lambda chosen: self._zero_points(zeros(ALL), bits, rows).T[chosen],
        )

    def _zero_points(self, words: np.ndarray, bits: int, rows: int) -> np.ndarray:
        if not self._zeros_lack_one:
            return word_fields(words, bits, rows)
        if 32 % bits:
            return (word_fields(words, bits, rows) + 1) % (1 << bits)
        # GPTQModel takes the ones from whole words, so a zero point of 0 has borrowed from its neighbour.
        return word_fields(words.view(np.uint32) + np.uint32(0xFFFFFFFF // ((1 << bits) - 1)), bits, rows)
