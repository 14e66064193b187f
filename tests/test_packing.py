"""Block formats, bit for bit against `gguf.quants`."""

import gguf
import jax
import ml_dtypes
import numpy as np
import pytest

import jaxref
from jaxref.checkpoint.source import PLAIN_TYPES, can_decode
from jaxref.loading.checkpoint import Checkpoint
from jaxref.weights.packing import GGML_FORMATS, unpack
from tests.checkpoint.tiny import ABSENT, DATA, altered_gguf

pytestmark = pytest.mark.optimised

OTHER_TYPES = [kind.name for kind in gguf.GGMLQuantizationType if kind.name not in {*PLAIN_TYPES, *GGML_FORMATS}]
WIDTH = 256


def random_rows(kind, rows, columns):
    """Random bytes reach every kind of scale: negative, subnormal, infinite and NaN."""
    size, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    return np.random.default_rng(0).integers(0, 256, (rows, columns // size * block_bytes), np.uint8)


def dequantize(rows, kind):
    with np.errstate(all="ignore"):
        return gguf.quants.dequantize(rows, gguf.GGMLQuantizationType[kind])


def unpacked(rows, kind, columns):
    with jax.enable_x64(True):
        return np.asarray(jax.jit(unpack, static_argnums=(1, 2, 3))(rows, kind, columns, np.dtype(np.float64)))


def assert_same_bits(values, expected):
    np.testing.assert_array_equal(values, expected, strict=True)
    np.testing.assert_array_equal(*(np.signbit(each[~np.isnan(expected)]) for each in (values, expected)))


@pytest.mark.parametrize("kind", GGML_FORMATS)
def test_a_packed_type_has_ggmls_values(kind):
    rows = random_rows(kind, 512, 512)
    with np.errstate(invalid="ignore"):
        expected = dequantize(rows, kind).astype(np.float64)
    assert_same_bits(unpacked(rows.reshape(2, 256, -1), kind, 512).reshape(512, 512), expected)


def test_fp8_is_the_exact_product_of_code_and_scale():
    codes = np.tile(np.arange(256, dtype=np.uint8), (3, 1)).reshape(3, 2, 128)
    scales = np.float32([[0.1, 3e-7], [1, 2.0**-126], [12345.678, 3e38]])[..., None]
    rows = np.concatenate([scales.view(np.uint8), codes], axis=-1).reshape(3, -1)
    expected = codes.view(ml_dtypes.float8_e4m3fn).astype(np.float64) * scales.astype(np.float64)
    assert_same_bits(unpacked(rows, "FP8_128", 250), expected.reshape(3, 256)[:, :250])


@pytest.fixture(scope="module")
def wide_gguf(tmp_path_factory):
    """One file with the split model's settings and tensors, whose rows hold a block of any type."""
    parts = sorted((DATA / "llama_q4_k_m_split").glob("*.gguf"))
    tensors = [tensor for part in parts for tensor in gguf.GGUFReader(part).tensors]
    return altered_gguf(
        tmp_path_factory.mktemp("wide") / "model.gguf",
        parts[0],
        dict.fromkeys(("split.no", "split.count", "split.tensors.count"), ABSENT),
        {tensor.name: (np.array(tensor.data), tensor.tensor_type.name) for tensor in tensors},
    )


@pytest.mark.parametrize("kind", OTHER_TYPES)
def test_another_type_goes_through_gguf_or_is_refused_at_open(tmp_path, wide_gguf, kind):
    rows = random_rows(kind, jaxref.open(wide_gguf)[0].vocab, WIDTH)
    path = altered_gguf(tmp_path / "model.gguf", wide_gguf, tensors={"token_embd.weight": (rows, kind)})
    try:
        expected = dequantize(rows, kind)
    except NotImplementedError:
        with pytest.raises(jaxref.UnsupportedError, match=rf"token_embd\.weight.*{kind}"):
            jaxref.open(path)
        return
    spec, source = jaxref.open(path)
    embedding = Checkpoint.of(spec, source).layout.outer["embedding"]
    assert can_decode(kind) and embedding.held_bytes(source) == expected.nbytes
    assert_same_bits(embedding.read(source).data, expected)
    assert_same_bits(embedding.read(source, [1, 2, 9]).data, expected[[1, 2, 9]])
