"""The pure functions on a caller's mesh. Tracing needs no devices, so most of these take an abstract mesh."""

import functools

import jax
import numpy as np
import pytest
from jax import P
from jax.sharding import AbstractMesh, AxisType

import jaxref
from jaxref.architectures.registry import FAMILIES
from jaxref.errors import InputError
from jaxref.weights.matrix import Matrix
from tests.architectures.variants import family_config
from tests.evaluation.fixtures import python  # noqa: F401
from tests.kernels.test_fused_forms import kernels  # noqa: F401
from tests.matrix.test_cells import IN_CI
from tests.running.on_a_mesh import AXES, SMALL, model_of, read, scored, with_gradient

pytestmark = pytest.mark.usefixtures("x64")

MESH = AbstractMesh((2, 2), AXES, (AxisType.Explicit,) * 2)


def traced(function, *arguments):
    with jax.sharding.use_abstract_mesh(MESH):
        return jax.jit(function).trace(*arguments)


def outline(model, **axes):
    def of(leaf, sharding):
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

    return jax.tree.map(of, model, jaxref.shardings(model, MESH, **axes))


def rows(*shape):
    return jax.ShapeDtypeStruct(shape, np.int32, sharding=jax.NamedSharding(MESH, P("data")))


def mapped(function, model=None, **settings):
    in_specs = P() if model is None else jax.tree.map(lambda leaf: leaf.sharding.spec, model), P("data"), P("data")
    return jax.shard_map(function, in_specs=in_specs, out_specs=P("data"), **settings)


@functools.cache
def small():
    return model_of(SMALL)


@pytest.mark.parametrize(
    "family",
    [
        pytest.param((), marks=pytest.mark.thorough),
        *(pytest.param((each,), marks=pytest.mark.matrix) for each in FAMILIES),
    ],
    ids=str,
)
def test_four_devices_give_the_values_and_gradients_of_one(family, python):  # noqa: F811
    process = python("-m", "tests.running.on_a_mesh", *family, XLA_FLAGS="--xla_force_host_platform_device_count=4")
    _, complaints = process.communicate()
    assert process.returncode == 0, complaints


@pytest.mark.thorough
@pytest.mark.parametrize("family", [family for family, _ in IN_CI])
def test_every_kind_of_layer_takes_both_kinds_of_mesh(family):
    model, batch = jaxref.init(family_config(family), jax.random.key(0)), (rows(4, 9), rows(4))
    for function, own in [(read, outline(model, weights=AXES, experts="experts")), (mapped(read), outline(model))]:
        assert {each.sharding.spec[0] for each in jax.tree.leaves(traced(function, own, *batch).out_info)} == {"data"}


@pytest.mark.thorough
def test_a_gpus_kernels_and_their_gradients_take_a_shard_map(kernels):  # noqa: F811
    model = model_of(SMALL | {"hidden_size": 128, "moe_intermediate_size": 128, "head_dim": 16})
    traced(with_gradient(mapped(scored)), outline(model), rows(2, 128), rows(2))
    assert {"attention", "key_gradients", "experts"} <= kernels


def test_a_shard_map_may_leave_axes_explicit_if_nothing_is_split_along_them():
    partly, batch = mapped(scored, axis_names={"data"}), (rows(4, 9), rows(4))
    assert traced(partly, outline(small()), *batch).out_info[1].sharding.spec == P("data", None)
    with pytest.raises(InputError, match="only some axes"):
        traced(partly, outline(small(), weights="experts"), *batch)


def test_a_backward_pass_keeps_no_gathered_weight_and_no_expert_moves():
    model = outline(small(), weights="data", experts="experts")
    kept = traced(lambda *arguments: jax.vjp(jaxref.loss, *arguments)[1], model, rows(4, 9)).out_info
    assert sum(each.size for each in jax.tree.leaves(kept)) < 1.5 * sum(each.size for each in jax.tree.leaves(model))
    program = str(traced(jaxref.loss, model, rows(4, 9)).jaxpr)
    assert "f64[2,8,16] = all_gather" in program and "f64[4,8,16] = all_gather" not in program


def test_a_packed_weight_that_is_split_can_be_decoded():
    packed = small()._with_weights({(0, "query"): Matrix(np.zeros((16, 17), np.uint8), "MXFP4", 32)})
    decoded = traced(lambda model: model.parameters("0.query"), outline(packed, weights="data")).out_info
    assert decoded["0.query"].sharding.spec == P("data", None)


def test_shardings_follow_the_declared_axes():
    def specs(model=None, **axes):
        found = jaxref.shardings(model or small(), MESH, **axes).blocks[0]
        return {role: getattr(each, "data", each).spec for role, each in found.items()}

    assert not any(any(spec) for spec in specs().values())
    assert (specs(weights="data")["query"], specs(weights="data")["expert_up"]) == (P("data"), P(None, "data"))
    dealt = {role for role, spec in specs(experts="experts").items() if any(spec)}
    assert dealt == {"expert_gate", "expert_up", "expert_down"}
    both = specs(weights=AXES, experts="experts")
    assert (both["query"], both["expert_up"], both["query_norm"]) == (P(AXES), P("experts", "data"), P())
    for data, spec in [(np.zeros((3, 32)), P(None, "data")), (np.zeros((3, 34), np.uint8), P())]:
        odd = small()._with_weights({(0, "query"): Matrix(data, "Q8_0", 32)})
        assert specs(odd, weights="data")["query"] == spec


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda: jaxref.shardings(small().parameters(), MESH), "needs a Model"),
        (lambda: jaxref.shardings(small(), jax.devices()), "needs a mesh"),
        (lambda: jaxref.shardings(small(), MESH, weights="model"), "which has .*'data'"),
        (lambda: jaxref.shardings(small(), MESH, experts=["data", "data"]), "different axes"),
        (lambda: jaxref.shardings(small(), AbstractMesh((3,), ("x",)), experts="x"), "4 experts .* 3 devices"),
    ],
)
def test_bad_arguments_of_shardings_are_refused(call, complaint):
    with pytest.raises(InputError, match=complaint):
        call()


def test_a_share_of_the_experts_is_not_taken_for_all_of_them():
    model = outline(small(), experts="data")
    with pytest.raises(InputError, match="must be whole"):
        traced(mapped(scored, model), model, rows(4, 9), rows(4))


def test_a_hook_may_not_vary_where_the_arguments_do_not():
    def hooked(model, tokens, _):
        return jaxref.log_probs(model, tokens, hooks={"0.out": lambda x: x * jax.lax.axis_index("experts")})

    with pytest.raises(InputError, match="pcast"):
        traced(mapped(hooked), outline(small()), rows(4, 9), rows(4))
