import json
import struct

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.evaluation import tiny
from tests.evaluation.tiny import BOS, CONFORMANCE, TEXT, WINDOW, in_windows, refusal, result

TOKENS = list(TEXT.encode())
SCORED = WINDOW - 1 - WINDOW // 2
DOWN = "model.layers.1.mlp.down_proj.weight"


def altered(folder, name, change):
    tensors = load_file(tiny.with_tokenizer(folder) / "model.safetensors")
    tensors[name] = change(tensors[name].astype(np.float64)).astype(ml_dtypes.bfloat16)
    save_file(tensors, folder / "model.safetensors")
    return folder


def log_probabilities(model, windows):
    return np.concatenate([tiny.log_softmax(tiny.oracle_logits(window[:-1], model)) for window in windows])


def write_base(model, text, path):
    return result("eval", model, text, "--window", WINDOW, "--protocol", "llama.cpp", "--kl-divergence-base", path)


def test_a_model_against_itself_has_a_kl_of_exactly_zero(model, text, tmp_path):
    found = result("compare", model, tiny.with_tokenizer(tmp_path / "copy"), text, "--window", WINDOW)
    assert [found[key] for key in ("kl", "kl_median", "kl_p99", "kl_max", "kl_stderr")] == [0] * 5
    assert (found["top1"], found["perplexity_ratio"], found["worst"]) == (1, 1, [])


@pytest.mark.parametrize("flags", [(), ("--cache-budget", "200kB")])
def test_every_figure_is_that_of_the_whole_distributions(model, text, tmp_path, flags):
    other = altered(tmp_path / "other", DOWN, lambda weight: weight * 0.75)
    found = result("compare", model, other, text, "--window", WINDOW, "--worst", 3, *flags)
    a, b = (log_probabilities(each, in_windows(TOKENS)) for each in (model, other))
    kl, places = (np.exp(a) * (a - b)).sum(axis=1), np.flatnonzero(np.arange(len(TOKENS)) % WINDOW)
    expected = {
        "tokens": len(kl),
        "kl": kl.mean(),
        "kl_median": np.median(kl),
        "kl_p99": np.quantile(kl, 0.99),
        "top1": (a.argmax(axis=1) == b.argmax(axis=1)).mean(),
        "perplexity_ratio": np.exp((a - b)[np.arange(len(kl)), np.array(TOKENS)[places]].mean()),
    }
    assert {key: found[key] for key in expected} == pytest.approx(expected, rel=1e-10)
    assert all(found[f"{key}_stderr"] > 0 for key in expected if key != "tokens")
    assert [each["position"] for each in found["worst"]] == places[np.argsort(-kl)[:3]].tolist()
    worst = found["worst"][0]
    assert (worst["token"], worst["top_b"]) == (TOKENS[worst["position"]], b[kl.argmax()].argmax())
    given = [np.exp(side[kl.argmax(), worst["token"]]) for side in (a, b)]
    assert [worst["probability_a"], worst["probability_b"]] == pytest.approx(given, rel=1e-10)
    assert bytes(TOKENS[: worst["position"]]).decode().endswith(worst["context"])
    assert repr(worst["context"]) in tiny.run("compare", model, other, text, "--window", WINDOW).out


def test_either_side_takes_roundings(model, text):
    command = "compare", model, model, text, "--window", WINDOW
    on_a, on_b = result(*command, "--a-kv", "f16"), result(*command, "--kv", "f16")
    assert on_a["kl"] > 0 and on_b["kl"] > 0
    assert (on_a["a"], on_a["b"]) == (on_b["b"], on_b["a"])
    assert result(*command, "--a-kv", "f16", "--kv", "f16")["kl"] == 0


def test_a_base_file_has_llama_cpps_layout(model_with_bos, text, tmp_path):
    written = write_base(model_with_bos, text, tmp_path / "base")
    data = (tmp_path / "base").read_bytes()
    assert struct.unpack_from("<8s3i", data) == (b"_logits_", WINDOW, 256, 4)
    tokens = np.frombuffer(data, "<i4", 4 * WINDOW, 20)
    assert tokens.tolist() == [BOS, *TOKENS][: 4 * WINDOW]
    rows = np.frombuffer(data, [("scale", "<f4"), ("least", "<f4"), ("codes", "<u2", 256)], offset=20 + tokens.nbytes)
    exact = log_probabilities(model_with_bos, [[BOS, *window[1:]] for window in in_windows(tokens)])
    exact = exact.reshape(4, WINDOW - 1, 256)[:, -SCORED:].reshape(-1, 256)
    stored = rows["scale"][:, None] * rows["codes"].astype(np.float64) + rows["least"][:, None]
    np.testing.assert_allclose(stored, np.maximum(exact, exact.max(axis=1)[:, None] - 16), rtol=0, atol=8.1 / 65535)

    found = result("compare", tmp_path / "base", model_with_bos)
    assert found["b"]["nll"] == pytest.approx(written["nll"], rel=0, abs=1e-12)
    assert abs(found["kl"]) < 1e-5 and (found["tokens"], found["protocol"]) == (4 * SCORED, "llama.cpp")
    assert result("compare", tmp_path / "base", model_with_bos, text)["kl"] == found["kl"]


def test_reading_a_base_file_reports_the_targets_that_it_clipped(text, tmp_path):
    sharp = altered(tmp_path / "sharp", "model.norm.weight", lambda gain: gain * 4)
    write_base(sharp, text, tmp_path / "base")
    windows = np.array(in_windows(TOKENS)[:4])
    exact = log_probabilities(sharp, windows).reshape(4, WINDOW - 1, 256)
    below = np.take_along_axis(exact, windows[:, 1:, None], axis=2)[..., 0] < exact.max(axis=2) - 16
    assert result("compare", tmp_path / "base", sharp)["clipped_targets"] == below[:, -SCORED:].sum() > 0


def test_what_cannot_be_compared_is_refused(model, text, tmp_path):
    write_base(model, text, base := tmp_path / "base")
    assert "other tokens than the text" in refusal("compare", base, model, "-", stdin=TEXT[1:].encode())
    assert "--window 40" in refusal("compare", base, model, "--window", 64)
    assert "can only be A" in refusal("compare", model, base)
    assert "cannot take roundings" in refusal("compare", base, model, "--a-kv", "f16")
    assert "holds no weights" in refusal("compare", base, model, "--weights")
    assert "give a TEXT" in refusal("compare", model, model)
    assert "--protocol llama.cpp" in refusal("eval", model, text, "--kl-divergence-base", base)
    data = base.read_bytes()
    for damaged in (data[:-1], data[:12], data[:8] + struct.pack("<3i", *[2**31 - 1] * 3) + data[20:]):
        base.write_bytes(damaged)
        assert "cut short or damaged" in refusal("compare", base, model)

    file = tiny.with_tokenizer(tmp_path / "other") / "tokenizer.json"
    tokenizer = json.loads(file.read_bytes())
    tokenizer["model"]["vocab"] |= {"a": 98, "b": 97}
    file.write_text(json.dumps(tokenizer))
    assert "the token 97 is 'a'" in refusal("compare", model, file.parent, text)


@pytest.mark.parametrize(
    "twin",
    sorted(
        path.parent.name for path in CONFORMANCE.glob("*/model.gguf") if (path.parent / "model.safetensors").exists()
    ),
)
def test_a_faithful_conversion_has_the_same_weights(twin):
    found = result("compare", CONFORMANCE / twin, CONFORMANCE / twin / "model.gguf", "--weights")
    assert found["compared"] > 10 and found["unmatched"] == found["settings"] == []
    assert found["max_error"] < 1e-6  # GGUF holds -exp(A_log), and gains plus one, as float32


def test_a_faulty_conversion_has_its_tensor_and_its_setting_named(tmp_path):
    faulty, gguf = altered(tmp_path / "faulty", DOWN, lambda weight: weight * 2), CONFORMANCE / "llama" / "model.gguf"
    (faulty / "config.json").write_text((faulty / "config.json").read_text().replace("10000.0", "20000.0"))
    found = result("compare", gguf, faulty, "--weights")
    (differing,) = [each for each in found["weights"] if each["max_error"]]
    assert (differing["a"]["tensors"], differing["b"]["tensors"]) == (["blk.1.ffn_down.weight"], [DOWN])
    assert differing["relative_error"] == 1
    assert [each["name"] for each in found["settings"]] == [f"spec.blocks[{layer}].mixer.rope.base" for layer in (0, 1)]
    assert DOWN in tiny.run("compare", gguf, faulty, "--weights").out
    assert result("compare", gguf, CONFORMANCE / "qwen3_moe", "--weights")["unmatched"]
