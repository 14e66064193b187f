"""What it takes to describe a family's vision tower, and the parts that most of them read in the same way."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from jaxref.architectures import names, parts
from jaxref.architectures.family import Names, Stored
from jaxref.architectures.rope_settings import rope_parameters
from jaxref.architectures.settings import Settings
from jaxref.errors import CheckpointError
from jaxref.layers.rope_scaling import AxialScaling
from jaxref.layers.vision import COLUMN, ROW, VisionEnds
from jaxref.spec import VISION, Activation, Attention, Block, Rope, Spec, Tower

LARGEST_PATCH = 1 << 10


class Sections(NamedTuple):
    """Of a config. In GGUF, the first two are the model's own metadata, and the last is that of its mmproj."""

    outer: Settings
    text: Settings
    vision: Settings


@dataclass(frozen=True)
class TowerFamily:
    name: str
    describe: Callable[[Sections, Spec], Tower]
    # For the fields of `Vision` that say how the text model reads an image. It gets the text model's settings.
    in_text: Callable[[Settings, Spec], Mapping[str, Any]]
    model_types: Mapping[str, str]  # of the whole config, each with the start of the name of transformers' class
    gguf_architectures: tuple[str, ...]  # of the text model
    projector_type: str  # of an mmproj
    tokens: Mapping[str, tuple[int, str]]  # the placeholders of "image" and of other media: the usual id and text
    defaults: Mapping[str, Any]  # transformers', for `vision_config`
    names: Callable[[Block], Names]  # within a block
    end_names: Callable[[VisionEnds, bool], Names]  # in safetensors, or if the flag is set in GGUF
    # Where its tensors may begin, where the blocks then lie, and where the releases keep the text model's.
    roots: tuple[str, ...]
    layers: tuple[str, ...]
    text_root: str
    marks: Mapping[str, str]  # the texts of the tokens around an image, by their keys in a config
    processor: str  # transformers' class
    spellings: Mapping[str, str] = field(default_factory=dict)


def tower(width: int, blocks: Iterable[Block], ends: VisionEnds) -> Tower:
    return Tower(VISION, width, tuple(blocks), "", ends)


def epsilon(own: Settings, key: str | None = None, fixed: float = 1e-6) -> float:
    """An mmproj always states it. A config does under `key`, if the family has one."""
    key = "attention.layer_norm_epsilon" if own.gguf else key
    return own.number(key, zero=True) if key else fixed


def activation(own: Settings, in_gguf: Activation, key: str = "hidden_act") -> Activation:
    """An mmproj says only whether it is SiLU or some GELU. `in_gguf` is the family's GELU."""
    if not own.gguf:
        return parts.activation(own, key)
    own.flag("use_gelu")
    return "silu" if own.flag("use_silu") else in_gguf


def neurons(own: Settings) -> int:
    """An mmproj's own key is wrong for Qwen2-VL, and early files have the names of up and down exchanged."""
    if not own.gguf:
        return own.whole("intermediate_size")
    own.ignore("intermediate_size")
    return shape_of(own, f"v.blk.0.ffn_{'down' if has_exchanged_names(own) else 'up'}.weight")[0]


def has_exchanged_names(own: Settings) -> bool:
    return own.gguf and shape_of(own, "v.blk.0.ffn_up.weight")[-1] != own.whole("hidden_size")


def shape_of(own: Settings, tensor: str) -> tuple[int, ...]:
    if tensor not in own.tensors or len(own.tensors[tensor].shape) < 2:
        raise CheckpointError(f"{own.origin}: the matrix {tensor!r} is missing")
    return own.tensors[tensor].shape


def patch_size(own: Settings) -> int:
    return own.whole("patch_size", most=LARGEST_PATCH)


def attention(own: Settings, width: int, size: int | None = None, **features: Any) -> Attention:
    """A head is by default its share of the width."""
    heads = own.whole("num_attention_heads", most=parts.MOST_HEADS)
    if size is None and width % heads:
        raise own.invalid("num_attention_heads", f"a divisor of the width, {width}")
    size = size or width // heads
    return replace(Attention(heads, heads, size, size**-0.5, None), **features)


def with_rope(own: Settings, mixer: Attention, base: float = 1e4, *, staggered: bool = False, **rope: Any) -> Attention:
    """Half of the pairs turn by a patch's row, and half by its column."""
    if mixer.head_dim % 4:
        raise own.invalid("num_attention_heads", "such that a head's channels make pairs for each of two axes")
    if not own.gguf:
        parameters = rope_parameters(own)
        parameters.expect("rope_type", "axial", "default")
        base = parameters.number("rope_theta", base)
    return replace(mixer, rope=Rope(mixer.head_dim, base, scaling=AxialScaling(staggered), **rope))


def rope_axes(mixer: Attention, order: tuple[int, int] = (ROW, COLUMN)) -> tuple[int, ...]:
    return tuple(axis for axis in order for _ in range(mixer.head_dim // 4))


def kernel(name: str, ends: VisionEnds, *frames: int) -> list[Stored | str]:
    """The patches' matrix, stored as that of a convolution."""
    own = ends.patches
    return [Stored(name, shape=(own.width, own.channels, *frames, own.size, own.size))]


def gguf_names(block: Block) -> Names:
    return names.combined(
        names.weights(mixer_norm="ln1", ffn_norm="ln2", query_norm="attn_q_norm", key_norm="attn_k_norm"),
        names.weights(query="attn_q", key="attn_k", value="attn_v", output="attn_out"),
        names.weights(mixer_output_norm="attn_post_norm", ffn_output_norm="ffn_post_norm"),
        names.fused_qkv("attn_qkv.weight", block),
        names.feed_forward("ffn_{}.weight"),
    )
