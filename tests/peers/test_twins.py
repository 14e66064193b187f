"""Twins in transformers and in llama.cpp. With JAXREF_CONFIGS, they are also those of released configs."""

import copy
import json
import subprocess
import sys
from pathlib import Path

import jax
import pytest
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import jaxref
from jaxref.architectures.registry import FAMILIES, spec_from_config
from jaxref.architectures.settings import HARMLESS
from jaxref.loading.byte_tokenizer import byte_vocabulary
from jaxref.loading.shrinking import shrunk
from jaxref.loading.twin import write_twin
from tests.architectures.as_released import CLASSES, WRAPPERS
from tests.architectures.test_field import configs, reason_to_refuse
from tests.architectures.variants import family_config
from tests.cases import assert_close, random_tokens
from tests.evaluation.tiny import result
from tests.peers import true_float64

BYTES = byte_vocabulary()
TEXT = "Déjà vu: two  spaces,\n3 boats and a 🦙"
# The converter reads these families' tokenizers as SentencePiece's. For the others it knows only released ones.
TAKE_BYTES = (
    "llama", "mistral", "mixtral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3", "gemma4", "phi3", "granite",
    "granitemoe", "smollm3", "ministral3", "granitemoehybrid",
)  # fmt: skip
TAKE_GPT2S = ("qwen3_moe", "qwen3_next", "deepseek_v3", "minimax_m2", "llama4", "olmo2")
AS_LLAMA_CPP_ASSUMES = {
    "smollm3": {"num_hidden_layers": 4, "no_rope_layers": [1, 1, 1, 0]},
    "granitemoehybrid": {"mamba_d_state": 16},
    "qwen3_next": {"num_hidden_layers": 4, "full_attention_interval": 4},
}
# For these the converter does not say that a text begins with no space.
GET_A_SPACE = ("qwen2", "qwen3", "phi3", "granitemoehybrid")


def own_config(family):
    config = family_config(family, AS_LLAMA_CPP_ASSUMES.get(family))
    named = CLASSES.get(family) or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config["model_type"])
    return config | {"architectures": [named]}


def distinct_twins():
    """For each twin, a name and the first config that has it."""
    released = {path.stem: json.loads(path.read_text()) for path in configs()}
    every = {name: each for name, each in released.items() if not reason_to_refuse(each)}
    found = {}
    for name, config in (every | {family: own_config(family) for family in FAMILIES}).items():
        twin = shrunk(config, BYTES.size, BYTES.tokens).settings
        telling = {key: value for key, value in twin.items() if not HARMLESS.fullmatch(key)}
        found.setdefault(json.dumps([twin["model_type"], telling], sort_keys=True), (name, config))
    return dict(found.values())


CONFIGS = distinct_twins()


def in_transformers(folder, spec):
    """Some families have a head only in their wrapper. That gets a small tower, which stays as it was initialised."""
    text = transformers.AutoConfig.from_pretrained(folder)
    if spec.family == "youtu":
        text.pad_token_id = None  # or transformers would zero that row of the embedding as it loads
    # It knows the names of MiniMax-M3's release only in the wrapper.
    if text.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and spec.family != "minimax_m3_vl":
        return true_float64.load(folder, text)
    kind, settings = copy.deepcopy(WRAPPERS[spec.family])
    settings = {key: each for key, each in settings.items() if key != "image_token_id"}
    settings.get("audio_config", {})["out_hidden_size"] = spec.width
    config = transformers.AutoConfig.for_model(kind, text_config=text.to_dict(), **settings)
    inside = {r"^model\.(?=embed_tokens|layers|norm)": "model.language_model."}
    model, problems = transformers.AutoModelForImageTextToText.from_pretrained(
        folder, config=config, dtype="float64", key_mapping=inside, output_loading_info=True
    )
    assert not problems["unexpected_keys"] and not any(
        "language" in key or "lm_head" in key for key in problems["missing_keys"]
    )
    return true_float64.build(type(model), config, model.state_dict())


@pytest.mark.parametrize("name", CONFIGS)
def test_a_twin_has_transformers_logits(name, tmp_path, quick_compiling):
    spec = write_twin(tmp_path, CONFIGS[name], BYTES)
    tokens = random_tokens(140 if spec.family == "deepseek_v4" else 70)  # its larger groups are of 128
    expected = true_float64.logits(in_transformers(tmp_path, spec), tokens)
    assert expected.std() > 0.3
    assert_close(jaxref.Reference.load(tmp_path).step_every(tokens), expected, 1e-9)


def test_each_reader_of_the_byte_tokenizer_gives_the_same_ids(tmp_path):
    import sentencepiece

    write_twin(tmp_path, own_config("llama"), BYTES)
    ids = jaxref.load_tokenizer(tmp_path).encode(TEXT).tolist()
    assert sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model")).encode(TEXT) == ids
    assert transformers.AutoTokenizer.from_pretrained(tmp_path).encode(TEXT) == [BYTES.tokens["bos_token_id"], *ids]


@pytest.fixture(scope="module")
def converted(llama_cpp_source, tmp_path_factory):
    scratch, commands = tmp_path_factory.mktemp("twins"), []
    # llama.cpp tells some small releases, such as DeepSeek's without a rank for queries, by their number of layers.
    by_depth = sorted(CONFIGS.values(), key=lambda config: spec_from_config(config).layers)
    by_family = {spec_from_config(config).family: config for config in by_depth}
    for family in (*TAKE_BYTES, *TAKE_GPT2S):
        (config := scratch / f"{family}.json").write_text(json.dumps(by_family[family]))
        tokenizer = ["--tokenizer", "openai-community/gpt2"] * (family in TAKE_GPT2S)
        result("tiny", config, "--out", scratch / family, *tokenizer)
        commands.append([str(scratch / family), "--outfile", str(scratch / f"{family}.gguf"), "--with-tokenizer"])
    script = Path(__file__).with_name("run_converter.py")
    run = subprocess.run([sys.executable, script, llama_cpp_source, json.dumps(commands)], capture_output=True)
    assert run.returncode == 0, run.stderr[-3000:].decode(errors="replace")
    return scratch


@pytest.mark.parametrize("family", [*TAKE_BYTES, *TAKE_GPT2S])
def test_llama_cpp_passes_on_a_converted_twin(family, converted, llama_cpp, quick_compiling):
    path, tokens = converted / f"{family}.gguf", random_tokens(40)
    expected = jaxref.load_tokenizer(converted / family).encode(" " * (family in GET_A_SPACE) + TEXT)
    assert llama_cpp.tokenize(path, TEXT) == expected.tolist()
    jaxref.testing.assert_matches(
        jaxref.load(path), tokens, llama_cpp.logits(path, tokens, "default"), precision="llama.cpp"
    )


@pytest.mark.parametrize("family", ["llama", "qwen3_next", "gpt_oss", "qwen4_exp"])
@pytest.mark.parametrize("fresh", [True, False], ids=["fresh", "edited"])
def test_transformers_computes_a_saved_model_with_its_default_settings(family, fresh, tmp_path, x64, quick_compiling):
    write_twin(tmp_path, own_config(family), BYTES)
    model = jaxref.init(tmp_path, jax.random.key(0)) if fresh else jaxref.load(tmp_path)
    if not fresh:
        model = model.with_parameters({name: each * 1.1 for name, each in model.parameters("1.*").items()})
    jaxref.save(model, tmp_path / "saved")
    tokens = transformers.AutoTokenizer.from_pretrained(tmp_path / "saved")(TEXT, return_tensors="pt").input_ids
    found = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved")(tokens).logits[0].detach().numpy()
    assert_close(found, jaxref.Reference.load(model).step_every(tokens[0].numpy()), 1e-3)  # it computes in float32
