"""Packed weights as pytrees."""

import copy
import pickle

import numpy as np
import pytest

import nvkern
from nvkern import PackedWeight
from tests.support.op_calls import assert_same_bits, flat
from tests.support.processes import python
from tests.support.quantizing import BF16, normal

X, STACK = normal((8, 256)), (normal((3, 256, 256), seed=1) / 16).astype(BF16)
ORDER = np.random.default_rng(0).permutation(256).astype(np.int32)


def pack(weight, format="int4", **more):
    return PackedWeight(*nvkern.quantize(weight, format), format, **more)


def assert_same(got, expected):
    assert_same_bits([np.asarray(each) for each in flat(got)], [np.asarray(each) for each in flat(expected)])


def test_a_weight_goes_into_jit_and_comes_out(jax, platform):
    x, dense = jax.numpy.asarray(X), jax.numpy.asarray(STACK[0])
    weight = pack(dense, order=ORDER)
    expected = nvkern.linear(x, weight)
    traced = jax.jit(lambda dense: pack(dense, order=ORDER))(dense)
    assert jax.tree.structure(traced) == jax.tree.structure(weight) and repr(traced) == repr(weight)
    for each in weight, traced, pack(STACK[0], order=ORDER), pickle.loads(pickle.dumps(traced)), copy.deepcopy(weight):
        assert_same(jax.jit(nvkern.linear)(x, each), expected)
    assert_same(jax.jit(lambda x: nvkern.linear(x, weight))(x), expected)
    assert_same([traced.unpack(), jax.jit(PackedWeight.unpack)(weight)], [nvkern.quantize(STACK[0], "int4")] * 2)


@pytest.mark.parametrize("order", [None, ORDER])
def test_a_weight_keeps_its_structure_when_its_leaves_are_none(jax, order):
    weight = pack(jax.numpy.asarray(STACK[0]), order=order)
    axes = jax.tree.map(lambda _: None, weight)
    assert jax.tree.structure(axes, is_leaf=lambda leaf: leaf is None) == jax.tree.structure(weight)


def test_a_weight_on_several_devices_is_pickled():
    code = """
import pickle, jax, numpy as np, nvkern, nvkern.jax
jax.config.update("jax_num_cpu_devices", 2)
plain = nvkern.quantize(jax.numpy.arange(2048.0).reshape(16, 128), "int4")
everywhere = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.sharding.PartitionSpec())
weight = pickle.loads(pickle.dumps(jax.device_put(nvkern.PackedWeight(*plain, "int4"), everywhere)))
print(*map(np.array_equal, weight.unpack(), plain))
"""
    done = python("-c", code, JAX_PLATFORMS="cpu")
    assert done.stdout == "True True\n", done.stderr


def test_its_buffer_is_jaxs_own_and_is_never_copied(jax, platform):
    weight = pack(jax.numpy.asarray(STACK[0]))
    (first,), (second,) = jax.tree.leaves(weight), jax.tree.leaves(weight)
    assert isinstance(first, jax.Array) and first is second and first.nbytes == weight.nbytes
    assert jax.eval_shape(pack, STACK[0]).shape == (256, 256)


def test_a_pytree_keeps_every_attribute(jax):
    for weight in pack(STACK[0]), nvkern.MxFp8MarlinLinear(32, 16):
        assert vars(jax.tree.map(lambda leaf: leaf, weight)).keys() == vars(weight).keys()


def test_a_stack_of_layers_is_made_by_vmap_and_run_by_scan(jax, platform):
    """XLA slices each weight just before the product, which would load a packed weight early."""
    x, stack = jax.numpy.asarray(X), jax.numpy.asarray(STACK)
    scanned, _ = jax.lax.scan(lambda x, weight: (nvkern.linear(x, weight), None), x, jax.vmap(pack)(stack))
    for dense in stack:
        x = nvkern.linear(x, pack(dense))
    assert_same(scanned, x)


def test_copy_changes_the_weight_but_no_array_that_jax_holds(jax, platform):
    x, (old, new, _) = jax.numpy.asarray(X), jax.numpy.asarray(STACK)
    weight, product = pack(old), jax.jit(nvkern.linear)
    earlier = jax.tree.map(lambda leaf: leaf, weight)
    assert weight.copy_(*nvkern.quantize(new, "int4")) is weight
    assert_same([product(x, weight), product(x, earlier)], [product(x, pack(new)), product(x, pack(old))])


def test_a_joined_weight_moves_into_jaxs_memory(jax, platform):
    x, stack = jax.numpy.asarray(X), jax.numpy.asarray(STACK)
    joined, whole = PackedWeight.concatenate([pack(each) for each in stack]), pack(stack.reshape(-1, 256))
    expected = nvkern.linear(x, whole)
    assert_same(jax.jit(lambda x: nvkern.linear(x, joined))(x), expected)
    assert_same(jax.jit(lambda x: jax.jit(nvkern.linear)(x, joined))(x), expected)
    assert_same([nvkern.linear(x, joined), joined.unpack()], [expected, whole.unpack()])
    assert isinstance(joined._buffer, jax.Array) and not isinstance(joined._buffer, jax.core.Tracer)


def test_the_mxfp8_layer_is_a_pytree_too(jax, platform):
    def loaded(dense):
        layer = nvkern.MxFp8MarlinLinear(256, len(dense))
        layer.set_weight(*nvkern.quantize(dense, "mxfp8"), bias=dense[:, 0])
        return layer

    x, (old, new, _) = jax.numpy.asarray(X), jax.numpy.asarray(STACK)
    forward, layer = jax.jit(nvkern.MxFp8MarlinLinear.forward), jax.jit(loaded)(old)
    fused = nvkern.MxFp8MarlinLinear.fuse(loaded(old[:128]), loaded(old[128:]))
    for each in layer, fused, pickle.loads(pickle.dumps(layer)):
        assert_same(forward(each, x), loaded(old)(x))
    layer.set_weight(*nvkern.quantize(new, "mxfp8"), bias=new[:, 0])
    assert_same(forward(layer, x), loaded(new)(x))


def test_what_needs_values_refuses_a_tracer(jax):
    with pytest.raises(TypeError, match=r"^order is a JAX tracer; pass a concrete array"):
        jax.eval_shape(lambda dense, order: pack(dense, order=order), STACK[0], ORDER)
    with pytest.raises(TypeError, match=r"^parts\[0\] is a JAX tracer; pass a concrete array"):
        jax.eval_shape(lambda dense: PackedWeight.concatenate([pack(dense)]), STACK[0])
    with pytest.raises(ValueError, match=r"^weight has shape \(3, \d+\)"):
        nvkern.linear(jax.numpy.asarray(X), jax.vmap(pack)(STACK))
