"""Models named by a hub id or URL."""

import json
import socket
from operator import attrgetter

import huggingface_hub
import pytest
import tokenizers
from huggingface_hub import constants

import jaxref
from jaxref.checkpoint.locate import _tagged, at_revision, locate
from jaxref.loading.opening import open_checkpoint
from tests.checkpoint.mock_hub import LISTING, REPOSITORY, MockHub
from tests.checkpoint.tiny import DATA, LLAMA_GGUF, SPLIT, assert_same_model

CLUTTER = {"README.md": b"# A model", "pytorch_model.bin": b"pickle", "onnx/model.onnx": b"graph"}
TOKENIZER = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1}, "a")).to_str().encode()
OPTIONAL = {"tokenizer.json": TOKENIZER, "generation_config.json": json.dumps({"eos_token_id": [7, 9]}).encode()}


def files_of(case, prefix=""):
    return {prefix + path.name: path.read_bytes() for path in (DATA / case).iterdir()}


def point_at(monkeypatch, endpoint):
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}")


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    server = MockHub()
    point_at(monkeypatch, server.endpoint)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    for switch in ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "HF_HUB_DISABLE_TELEMETRY", "HF_HUB_DISABLE_XET"):
        monkeypatch.setattr(constants, switch, True)
    server.commit(files_of("llama") | CLUTTER | OPTIONAL)
    yield server
    server.close()


@pytest.fixture(autouse=True)
def waits(monkeypatch):
    """The seconds that the client would have slept."""
    monkeypatch.setattr("time.sleep", (asked := []).append)
    return asked


@pytest.fixture(scope="module", autouse=True)
def own_session():
    """The client keeps one session, with the proxies of the moment that it was made."""
    huggingface_hub.close_session()
    yield
    huggingface_hub.close_session()


@pytest.fixture(params=["closed port", "offline mode", "server error"])
def cut_off(request, hub, monkeypatch):
    """A function that takes the hub away."""
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        yield {
            "closed port": lambda: point_at(monkeypatch, f"http://127.0.0.1:{unheard.getsockname()[1]}"),
            "offline mode": lambda: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True),
            "server error": lambda: setattr(hub, "refusal", (503, "")),
        }[request.param]


def use_fully():
    checkpoint = open_checkpoint(REPOSITORY)
    return checkpoint.spec, checkpoint.origin.has_tokenizer, checkpoint.origin.end_tokens


def test_only_the_needed_files_are_fetched(hub):
    assert_same_model(REPOSITORY, DATA / "llama")
    assert hub.downloads() == ["config.json", "model.safetensors"]


def test_a_mirror_need_not_explain_that_an_optional_file_is_absent(hub):
    hub.explains_absence = False
    hub.commit(files_of("llama") | {"generation_config.json": OPTIONAL["generation_config.json"]})
    _, tokenizer, ends = use_fully()
    assert not tokenizer and ends >= {7, 9}


def test_a_tokenizer_is_fetched_alone(hub):
    assert jaxref.load_tokenizer(REPOSITORY).encode("b").tolist() == [1]
    assert hub.downloads() == ["tokenizer.json"]


@pytest.mark.parametrize(("case", "optional"), [("llama", OPTIONAL), ("llama_sharded", {})])
def test_a_cached_model_opens_with_no_request(hub, case, optional):
    hub.commit(files_of(case) | optional)
    first = use_fully()
    assert first[1:] == (bool(optional), {2, 7, 9} if optional else {2})
    hub.requests.clear()
    assert use_fully() == first
    assert hub.requests == []


def test_a_cached_model_opens_without_the_hub(cut_off):
    first = use_fully()
    cut_off()
    assert use_fully() == first


def test_in_offline_mode_the_cache_stands_for_the_repository(monkeypatch):
    spec, _ = jaxref.open(REPOSITORY)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert use_fully() == (spec, False, {2})
    with pytest.raises(jaxref.CheckpointError, match=r"cached part of owner/repo .*cannot be fetched.*tokenizer\.json"):
        _ = open_checkpoint(REPOSITORY).origin.tokenizer


@pytest.mark.parametrize("cut_off", ["closed port", "server error"], indirect=True)
@pytest.mark.parametrize("ask", [attrgetter("origin.has_tokenizer"), attrgetter("origin.end_tokens")])
def test_a_hub_that_fails_does_not_make_an_optional_file_absent(cut_off, ask):
    checkpoint = open_checkpoint(REPOSITORY)
    cut_off()
    with pytest.raises(jaxref.CheckpointError, match=r"cannot be fetched.*HF_HUB_OFFLINE=1"):
        ask(checkpoint)


@pytest.mark.parametrize(("method", "status"), [("HEAD", 401), ("HEAD", 403), ("GET", 404), ("GET", 503)])
def test_a_refusal_is_no_absence(hub, method, status):
    hub.mishaps[method, "generation_config.json"] = [status] * 9
    with pytest.raises(jaxref.CheckpointError):
        use_fully()


@pytest.mark.parametrize(("method", "status"), [("HEAD", 429), ("HEAD", 503), ("GET", 429)])
@pytest.mark.parametrize("file", ["config.json", "model.safetensors", *OPTIONAL])
def test_a_passing_failure_changes_nothing(hub, waits, status, method, file):
    hub.mishaps[method, file] = [status] * 3
    assert use_fully()[1:] == (True, {2, 7, 9})
    assert waits and not hub.mishaps[method, file]


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("asked", [("GET", LISTING), ("HEAD", "a-F16.gguf"), ("GET", "a-F16.gguf")], ids=str)
def test_listings_and_ranges_are_tried_again_and_then_fail(hub, waits, status, asked):
    hub.commit({"a-F16.gguf": LLAMA_GGUF.read_bytes()})
    hub.mishaps[asked] = [status] * 2
    assert open_checkpoint("owner/repo:F16", headers_only=True).spec.family == "llama"
    assert waits == [1, 2]
    hub.mishaps[asked] = [status] * 99
    with pytest.raises(jaxref.CheckpointError, match=f"cannot be fetched.*{status}"):
        open_checkpoint("owner/repo:F16", headers_only=True)


def test_weights_that_were_never_fetched_are_blamed_on_the_hub(cut_off):
    open_checkpoint(REPOSITORY, headers_only=True)
    cut_off()
    with pytest.raises(jaxref.CheckpointError, match="cannot be fetched"):
        jaxref.open(REPOSITORY)


@pytest.mark.parametrize("name", [REPOSITORY, f"{REPOSITORY}:Q4_K_M"])
def test_an_unreachable_hub_is_one_error(name, cut_off, waits, capfd):
    cut_off()
    with pytest.raises(jaxref.CheckpointError, match=r"^owner/repo cannot be fetched.*hub.*$"):
        jaxref.open(name)
    assert sum(waits) < 30
    assert capfd.readouterr() == ("", "")


QUANTS = [
    "m-Q4_K_M.gguf", "m-Q4_K.gguf", "m-IQ4_K.gguf", "m.q8_0.GGUF", "m-BF16.gguf", "m-F16.gguf", "mmproj-m-F16.gguf",
    "mtp-m-Q4_K_M.gguf", "m-Q4_K_M.md", "m-Q2_K.gguf", "m-UD-Q2_K.gguf", "MMPROJ-F32.gguf", "Q5_0/m.gguf",
    "big/m-Q6_K-00002-of-00002.gguf", "big/m-Q6_K-00001-of-00002.gguf",
]  # fmt: skip


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("owner/repo:Q4_K_M", "m-Q4_K_M.gguf"),
        ("hf.co/owner/repo:q4_k_m", "m-Q4_K_M.gguf"),
        ("hf.co/owner/repo:m-Q2_K.gguf", "m-Q2_K.gguf"),
        ("owner/repo:Q4_K", "m-Q4_K.gguf"),
        ("owner/repo:Q8_0", "m.q8_0.GGUF"),
        ("owner/repo:F16", "m-F16.gguf"),
        ("owner/repo:UD-Q2_K", "m-UD-Q2_K.gguf"),
        ("owner/repo:Q5_0", "m.gguf"),
        ("owner/repo:Q6_K", "m-Q6_K-00001-of-00002.gguf"),
    ],
)
def test_a_tag_names_a_quantisation(hub, name, file):
    hub.commit(dict.fromkeys(QUANTS, b""))
    location = locate(name)
    assert (location.file, location.is_gguf) == (file, True) and location.folder.has(file)


@pytest.mark.parametrize(
    ("tag", "message"),
    [
        ("Q2_K", "several GGUF models, .*: m-Q2_K.gguf, m-UD-Q2_K.gguf$"),
        ("F32", "no GGUF model, .*: Q5_0/m.gguf, big/m-Q6_K-00001-of-00002.gguf, m-BF16.gguf, .*, m.q8_0.GGUF$"),
        ("Q4.K", "no GGUF model"),
    ],
)
def test_a_tag_that_fits_no_one_model_lists_the_choices(hub, tag, message):
    hub.commit(dict.fromkeys(QUANTS, b""))
    with pytest.raises(jaxref.CheckpointError, match=message):
        locate(f"owner/repo:{tag}")


def test_a_split_model_opens_by_its_tag_and_then_offline(hub, monkeypatch):
    hub.commit(files_of("llama_q4_k_m_split", "Q4_K_M/Q4_K_M-") | {"other.gguf": LLAMA_GGUF.read_bytes()})
    assert_same_model("owner/repo:Q4_K_M", DATA / "llama_q4_k_m_split")
    assert hub.downloads() == [f"Q4_K_M/Q4_K_M-{part}" for part in SPLIT]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_same_model("owner/repo:Q4_K_M", DATA / "llama_q4_k_m_split")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("owner/other", "owner/other is neither a local path nor a model"),
        ("owner/other:Q4_K_M", "owner/other is neither a local path nor a model"),
        ("owner/repo:Q4_K_M", "fits no GGUF model, .*: model.gguf$"),
        ("owner/repo:absent.gguf", "absent.gguf is missing from owner/repo"),
        ("owner/repo:../model.gguf", "outside its repository"),
        ("owner/repo:pytorch_model.bin", "pickled"),
        ("hf.co/owner/repo/tree/absent", "no such revision"),
    ],
)
def test_a_wrong_name_is_explained(hub, name, message):
    with pytest.raises(jaxref.JaxrefError, match=message):
        jaxref.open(name)
    assert hub.downloads() == []


def test_a_gated_model_says_how_to_get_in(hub):
    hub.refusal = (403, "GatedRepo")
    with pytest.raises(jaxref.CheckpointError, match="gated"):
        jaxref.open(REPOSITORY)


def test_pickles_and_unknown_families_are_refused_before_weights_are_fetched(hub):
    hub.commit({"config.json": (DATA / "llama" / "config.json").read_bytes()} | CLUTTER)
    hub.commit(files_of("llama") | {"config.json": b'{"model_type": "bert"}'}, "bert")
    for name, message in ((REPOSITORY, "pickled"), ("hf.co/owner/repo/tree/bert", "bert")):
        with pytest.raises(jaxref.UnsupportedError, match=message):
            jaxref.open(name)
    assert set(hub.downloads()) == {"config.json"}


def test_a_gguf_is_named_after_a_colon(hub):
    hub.commit(files_of("llama_q4_k_m_split", "Q4_K_M/") | {"other.gguf": LLAMA_GGUF.read_bytes()})
    assert_same_model(f"owner/repo:Q4_K_M/{SPLIT[1]}", DATA / "llama_q4_k_m_split")
    assert hub.downloads() == [f"Q4_K_M/{part}" for part in SPLIT]
    with pytest.raises(jaxref.CheckpointError, match=r"owner/repo:file\.gguf"):
        jaxref.open(REPOSITORY)


@pytest.mark.parametrize(
    ("url", "model"),
    [
        ("https://huggingface.co/owner/repo", "llama"),
        ("hf.co/owner/repo/tree/main/", "llama"),
        ("https://huggingface.co/owner/repo/resolve/main/my%20model.gguf?download=true", "llama/model.gguf"),
        ("https://huggingface.co/owner/repo/tree/refs%2Fpr%2F1", "gemma2"),
        ("https://huggingface.co/owner/repo/tree/main/small", "mistral"),
        ("https://huggingface.co/owner/repo/blob/main/small/config.json", "mistral"),
        ("owner/repo:small/model.safetensors", "mistral"),
    ],
)
def test_a_url_names_its_revision_folder_and_file(hub, url, model):
    hub.commit(files_of("llama") | files_of("mistral", "small/") | {"my model.gguf": LLAMA_GGUF.read_bytes()})
    hub.commit(files_of("gemma2"), "refs/pr/1")
    assert_same_model(url, DATA / model)


@pytest.mark.parametrize("honours_ranges", [True, False])
@pytest.mark.parametrize("file", ["", "model.gguf"])
def test_headers_only_downloads_no_weights(hub, honours_ranges, file):
    hub.honours_ranges = honours_ranges
    remote = open_checkpoint(f"{REPOSITORY}:{file}".rstrip(":"), headers_only=True)
    spec, source = jaxref.open(DATA / "llama" / file)
    last = list(source.tensors)[-1]
    assert (remote.spec, remote.source.tensors) == (spec, source.tensors)
    assert remote.source.read(last).tobytes() == source.read(last).tobytes()
    assert hub.downloads() == ([] if file else ["config.json"])


def test_a_repository_that_moves_on_gives_no_mix(hub):
    open_checkpoint(REPOSITORY, headers_only=True)
    hub.commit(files_of("mistral"))
    assert_same_model(REPOSITORY, DATA / "llama")


def test_a_file_that_a_branch_gained_is_found(hub):
    with pytest.raises(jaxref.CheckpointError, match="missing"):
        jaxref.open("owner/repo:new.gguf")
    hub.commit({"new.gguf": LLAMA_GGUF.read_bytes()})
    assert_same_model("owner/repo:new.gguf", LLAMA_GGUF)


def test_a_local_path_wins_and_a_mistyped_file_is_not_asked_for(hub, tmp_path, monkeypatch):
    (tmp_path / "owner").mkdir()
    (tmp_path / REPOSITORY).symlink_to(DATA / "mistral")
    monkeypatch.chdir(tmp_path)
    assert jaxref.open(REPOSITORY)[0].family == "mistral"
    with pytest.raises(jaxref.CheckpointError, match="does not exist"):
        jaxref.open("models/absent.gguf")
    assert hub.requests == []


def test_a_draft_is_told_by_llama_cpps_own_letter_case():
    assert _tagged(REPOSITORY, "Q4_K_M", ["mtp-m-Q4_K_M.gguf", "m-MTP-Q4_K_M.gguf"]) == "m-MTP-Q4_K_M.gguf"


def test_a_tag_with_a_revision_is_refused():
    with pytest.raises(jaxref.InputError, match="name the file in full"):
        at_revision(f"{REPOSITORY}:Q4_K_M", "v2")
