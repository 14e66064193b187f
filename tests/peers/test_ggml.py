"""The `ggml` mode against ggml itself."""

import ctypes
import os
from pathlib import Path

import gguf
import jax
import numpy as np
import pytest

import jaxref
from jaxref.hooks import grids, roundings
from tests.cases import cases_of, expected_of, for_each

Type = gguf.GGMLQuantizationType
QUANTISED = [case for case in cases_of("conformance") if "quantised" in case["features"]]


@pytest.fixture(scope="module")
def quantise(llama_cpp):
    """The functions that ggml's CPU backend rounds activations with."""
    ctypes.CDLL(str(Path(llama_cpp.install, "lib", "libggml-base.so")), os.RTLD_GLOBAL)
    library = ctypes.CDLL(str(Path(llama_cpp.install, "lib", "libggml-cpu.so")))

    def run(name, row, layout, size):
        blocks = np.zeros(len(row) // size, layout)
        pointers = (ctypes.c_void_p(array.ctypes.data) for array in (row, blocks))
        getattr(library, f"quantize_row_{name}")(*pointers, ctypes.c_int64(len(row)))
        return blocks

    run.has_vector_code = bool(library.ggml_cpu_has_avx())
    return run


def where_scalar_code_differs(row):
    """ggml's two Q8 kernels disagree at halves: a * (127 / amax) to even, against a * (1 / d) away from zero."""
    blocks = row.reshape(-1, 32)
    largest = np.abs(blocks).max(axis=1, keepdims=True)
    largest[largest == 0] = 1
    scalar = (blocks * (np.float32(1) / (largest / np.float32(127)))).astype(np.float64)
    return (np.round(blocks * (np.float32(127) / largest)) != np.trunc(scalar + np.copysign(0.5, scalar))).ravel()


def test_codes_and_scales_equal_ggmls_bit_for_bit(quantise, x64):
    random = np.random.default_rng(0)
    rows = random.normal(size=(2000, 256)) * 10.0 ** random.integers(-7, 3, (2000, 1))
    rows[0], rows[1:50] = 0, random.integers(-254, 255, (49, 256))
    rows[1:50, ::32] = 254  # so that odd values lie exactly half way
    row = rows.astype(np.float32).ravel()
    wide = row.astype(np.float64)

    # We follow the vector kernel. Against a build that has only the scalar one, flip just where the two disagree.
    flipped = where_scalar_code_differs(row) & (not quantise.has_vector_code)
    print(f"{flipped.sum()} of {row.size} codes flipped, {flipped[50 * 256 :].sum()} outside the rows of halves")

    codes, scales, margins = jax.jit(roundings.q8_0_codes)(wide, flipped)
    assert (margins[flipped] < 1e-4).all()
    theirs = quantise("q8_0", row, [("scale", "f2"), ("codes", "i1", 32)], 32)
    np.testing.assert_array_equal(codes, theirs["codes"])
    np.testing.assert_array_equal(grids.float16(scales)[:, 0], theirs["scale"])

    rounded = roundings.q8_1(wide, lambda word: flipped)
    theirs = quantise("q8_1", row, [("scale", "f2"), ("sum", "f2"), ("codes", "i1", 32)], 32)
    np.testing.assert_array_equal(
        rounded.values.reshape(-1, 32), theirs["codes"] * theirs["scale"].astype(float)[:, None]
    )
    np.testing.assert_array_equal(rounded.values.reshape(-1, 32).sum(axis=1) + rounded.sum_error, theirs["sum"])

    codes, scales, _ = jax.jit(roundings.q8_k_codes)(wide)
    theirs = quantise("q8_K", row, [("scale", "f4"), ("codes", "i1", 256), ("sums", "i2", 16)], 256)
    np.testing.assert_array_equal(codes, theirs["codes"])
    np.testing.assert_array_equal(scales[:, 0], theirs["scale"])


def distances(reference, tokens, theirs):
    reference.reset()
    return np.abs(reference.step_every(tokens) - theirs).max(axis=1)


@for_each(QUANTISED)
def test_ggml_mode_is_1000_times_closer_to_llama_cpp_at_position_0(llama_cpp, case):
    exact, tokens = jaxref.Reference.load(case["checkpoint"]), expected_of(case)["tokens"]
    theirs = llama_cpp.logits(case["checkpoint"], tokens, "f32-ub16")
    plain, rounded = (distances(each, tokens, theirs)[0] for each in (exact, exact.with_activations("ggml")))
    print(f"{case['case']}: {plain:.1e} exact, {rounded:.1e} with ggml")
    assert 1000 * rounded <= plain


def test_flipping_a_near_call_brings_back_the_position_where_the_two_part_ways(llama_cpp):
    case = next(case for case in QUANTISED if case["case"] == "llama_q8_0")
    reference, tokens = jaxref.Reference.load(case["checkpoint"]).with_activations("ggml"), expected_of(case)["tokens"]
    theirs = llama_cpp.logits(case["checkpoint"], tokens, "f32-ub16")
    before = distances(reference, tokens, theirs)
    position = int(np.flatnonzero(before > 1e-4)[0])

    def after_flipping(call):
        flipped = reference.with_activations("ggml")
        flipped.flip(call)
        return distances(flipped, tokens, theirs)

    after = {call: after_flipping(call) for call in reference.near_calls() if call.position == position}
    call = min(after, key=lambda call: after[call][position])
    print(f"{call}: {before[position : position + 2]} became {after[call][position : position + 2]}")
    assert after[call][position] < 1e-5
