"""`patch` is held to hooks on `forward`, which rerun everything."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxref
from jaxref.circuits import patching
from jaxref.circuits.metric import positions_read
from jaxref.hooks.patches import Traced
from jaxref.running.executor import Executor
from tests.cases import assert_close, random_tokens
from tests.circuits.families import FOLDER, every_family, stored_model

pytestmark = pytest.mark.usefixtures("x64")

TIME, ROWS = 9, np.arange(2)
MASK = np.array([[0, 0, 1, 1, 1, 1, 1, 1, 1], [1, 1, 1, 1, 1, 1, 1, 1, 0]])


def difference(logits):
    return (logits[ROWS, -2, np.array([3, 5])] - logits[:, -2, 7]).mean()


def everywhere(logits):
    return jnp.sin(logits * np.arange(1, TIME + 1)[:, None]).mean()


def pair(model):
    """The second differs at three tokens. `difference` reads the last, since a window may hide the others."""
    tokens = random_tokens(2, TIME) % model.spec.vocab
    return tokens, (tokens + np.isin(range(TIME), [5, 6, 7])) % model.spec.vocab


def by_hooks(model, metric, site, over, method, **padding):
    """The metric with each entry patched. For the gradient, a small step towards the patch is scaled up."""
    (tokens, source), state = pair(model), jaxref.init_state(model.spec, 2, TIME)
    donor = np.asarray(jaxref.forward(model, state, source, capture=site, **padding).captured[site])
    axis = jaxref.sites(model)[site].axes.index(over.replace("positions", "time"))

    def moved(entry, step):
        chosen = np.indices(donor.shape)[axis] == entry
        hooks = {site: lambda x: jnp.where(chosen, x + step * (donor - x), x)}
        return np.asarray(metric(jaxref.forward(model, state, tokens, hooks=hooks, **padding).logits))

    def estimate(entry):
        return moved(entry, 0.0) + (moved(entry, 1e-5) - moved(entry, -1e-5)) / 2e-5

    return np.array([moved(entry, 1.0) if method == "exact" else estimate(entry) for entry in range(donor.shape[axis])])


def assert_as_by_hooks(model, metric, sites, over, method, **padding):
    found = jaxref.patch(model, *pair(model), metric, sites, over, method, **padding)
    assert list(found) == sites
    for site in sites:
        expected = by_hooks(model, metric, site, over, method, **padding)
        assert np.ptp(expected) > 1e-5
        assert_close(found[site], expected, 1e-10 if method == "exact" else 1e-7)


@pytest.mark.parametrize("method", ["exact", "gradient"])
@pytest.mark.parametrize("family", every_family("gpt2"))
def test_the_first_heads_of_every_family(family, method):
    model = stored_model(family)
    first = next(name for name in jaxref.sites(model) if name.endswith(".heads"))
    assert_as_by_hooks(model, difference, [first], "heads", method)


@pytest.mark.parametrize("method", ["exact", "gradient"])
@pytest.mark.parametrize(
    ("family", "metric", "sites", "over"),
    [
        ("gpt2", everywhere, ["embedding", "0.out"], "positions"),
        pytest.param("gpt2", difference, ["0.mixer.pattern"], "keys", marks=pytest.mark.matrix),
        pytest.param("gpt2", difference, ["1.out", "head.in"], "positions", marks=pytest.mark.matrix),
        pytest.param("gemma4", difference, ["embedding", "0.mixer.in"], "positions", marks=pytest.mark.matrix),
        pytest.param("mamba2", difference, ["0.mixer.memory"], "positions", marks=pytest.mark.matrix),
        pytest.param("mamba2", difference, ["0.mixer.memory"], "heads", marks=pytest.mark.matrix),
    ],
)
def test_padded_rows_keep_the_callers_columns(family, metric, sites, over, method):
    assert_as_by_hooks(stored_model(family), metric, sites, over, method, attention_mask=MASK)


@pytest.mark.thorough
@pytest.mark.parametrize("method", ["exact", "gradient"])
def test_streamed_weights_give_the_same_sweep(method):
    model, streamed = stored_model("qwen3_moe"), jaxref.Reference.load(FOLDER / "qwen3_moe").with_cache_budget(0)
    found = (jaxref.patch(each, *pair(model), difference, "0.mixer.heads", method=method) for each in (streamed, model))
    jax.tree.map(assert_close, *found)


def test_two_axes_in_uneven_passes_and_a_metric_that_jax_cannot_trace(monkeypatch):
    model = stored_model("gpt2")
    (tokens, source), site = pair(model), "0.mixer.heads"
    monkeypatch.setattr(patching, "rows_that_fit", lambda *_: 6)
    found = jaxref.patch(model, tokens, source, lambda x: np.asarray(x)[:, -1, 3], site, ("heads", "positions"))[site]
    state = jaxref.init_state(model.spec, 2, TIME)
    donor = jaxref.forward(model, state, source, capture=site).captured[site]
    assert found.shape == (donor.shape[2], TIME, 2)
    for head, position in np.ndindex(found.shape[:2]):
        hooks = {site: lambda x, at=(slice(None), position, head): x.at[at].set(donor[at])}
        assert_close(found[head, position], jaxref.forward(model, state, tokens, hooks=hooks).logits[:, -1, 3])


@pytest.mark.matrix
def test_it_works_under_jit():
    model = stored_model("gpt2")

    def sweep(tokens, source, mask):
        return jaxref.patch(model, tokens, source, difference, "0.out", "positions", attention_mask=mask)

    jax.tree.map(assert_close, jax.jit(sweep)(*pair(model), MASK), sweep(*pair(model), MASK))


def test_a_patch_reruns_no_lower_layer_no_shared_token_and_no_unread_logit(monkeypatch):
    model, blocks, heads = stored_model("gpt2"), set(), set()
    through, logits = Executor._through, Executor.logits

    def counted(self, group, weights, current, options):
        blocks.add((*group, *current.stream.shape[:2]))
        return through(self, group, weights, current, options)

    monkeypatch.setattr(Executor, "_through", counted)
    monkeypatch.setattr(Executor, "logits", lambda self, x, *rest: heads.add(x.shape[1]) or logits(self, x, *rest))
    jaxref.patch(model, *pair(model), difference, f"{model.spec.layers - 1}.mixer.heads")
    assert {(layer, time) for layer, rows, time in blocks if rows > 2} == {(model.spec.layers - 1, TIME - 5)}
    assert heads == {1}


@pytest.mark.parametrize(
    ("metric", "positions"),
    [
        (difference, [7]),
        (lambda x: jax.nn.log_softmax(x[:, -1])[0, 2] + x[1, 2:4].argmax(), [2, 3, 8]),
        (lambda x: x[ROWS, np.array([4, 6])].max(), [4, 6]),
        (lambda x: jnp.take_along_axis(x, np.array([1, 3])[:, None, None], axis=1).sum(), [1, 3]),
        (lambda x: x.reshape(-1)[45], [4]),
        (lambda x: jax.nn.log_softmax(x)[:, -1].sum(), range(TIME)),
        (lambda x: x[0, x[0, 0].argmax(), 0], range(TIME)),
        (lambda x: jax.lax.cond(x[0, 0, 0] > 0, lambda: x[0, 1, 0], lambda: x[0, 2, 0]), range(TIME)),
        (lambda x: jnp.zeros(()), [0]),
    ],
)
def test_every_position_that_a_metric_can_read_is_found(metric, positions):
    logits = jax.ShapeDtypeStruct((2, TIME, 10), np.float64)
    assert positions_read(Traced.of(metric, logits), logits.shape, logits.dtype).tolist() == list(positions)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"sites": "0.out"}, "'0.out' cannot be patched over 'heads': its axes are positions, width"),
        ({"sites": "0.mixer.head"}, "nearest are 0.mixer.heads"),
        ({"sites": []}, "needs a site"),
        ({"method": "linear"}, "method must be"),
        ({"source_tokens": [1, 2]}, "must have that of tokens"),
        ({"metric": 3}, "must be a function"),
        ({"metric": lambda x: None}, "must return a number"),
        ({"metric": lambda x: x[:, -1, 0], "method": "gradient"}, "returns one float"),
        ({"metric": lambda x: float(x[0, 0, 0]), "method": "gradient"}, "must be a JAX function"),
        ({"sites": "0.ffn.merit", "over": "experts", "method": "gradient"}, "'0.ffn.merit' only decides a choice"),
    ],
)
def test_mistakes_are_named(changes, message):
    given = {"tokens": [1, 2, 3], "source_tokens": [1, 4, 3], "metric": jnp.sum, "sites": "0.mixer.heads"}
    with pytest.raises(jaxref.JaxrefError, match=message):
        jaxref.patch(stored_model("qwen3_moe"), **given | changes)
