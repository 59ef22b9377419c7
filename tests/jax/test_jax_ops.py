"""Every op under JAX's transformations."""

import dataclasses
import re

import numpy as np
import pytest

import nvkern
from nvkern import ScalingType
from nvkern.core.plan import OPS
from nvkern.tuning import samples
from tests.support.backends import bits
from tests.support.fake_driver import FakeBackend
from tests.support.op_calls import EVERY_CALL, assert_same_bits, call_of, flat, sampled
from tests.support.processes import python
from tests.support.quantizing import BF16, normal

X, W = normal((8, 256)), normal((64, 256), seed=1)
ALWAYS_CAPTURE = {"xla_gpu_graph_min_graph_size": 1}


def on_host(results):
    return [np.asarray(each) for each in flat(results)]


@pytest.mark.parametrize("name", EVERY_CALL)
def test_every_call_under_jit_has_the_references_bits(jax, name):
    from tests.support.jax_calls import jitted

    function, arrays = jitted(call := call_of(name))
    expected = call()
    assert_same_bits(on_host(function(arrays)), expected)
    assert [(x.shape, x.dtype) for x in function.eval_shape(arrays)] == [(x.shape, x.dtype) for x in expected]


@pytest.mark.gpu
@pytest.mark.parametrize("name", EVERY_CALL)
def test_every_call_is_right_in_a_command_buffer_whose_addresses_change(jax, name):
    from tests.support.jax_calls import jitted

    with jax.default_device(jax.devices("gpu")[0]):
        function, _ = jitted(call := call_of(name), lambda plain: jax.jit(plain, compiler_options=ALWAYS_CAPTURE))
        inputs = [jitted(call)[1] for _ in range(3)]
        first, *others = [on_host(each) for each in [function(arrays) for arrays in inputs]]
    call.judge(first, True)
    for results in others:
        assert_same_bits(results, first)


@pytest.mark.parametrize("name", samples.names())
def test_every_format_of_every_op_traces(jax, name):
    from tests.support.jax_calls import jitted

    for format in samples.sample_of(name).formats:
        function, arrays = jitted(call := sampled(name, 3, format))
        assert [each.shape for each in function.eval_shape(arrays)] == [each.shape for each in call.blanks()]


@pytest.mark.parametrize("name", EVERY_CALL)
def test_xla_gets_the_launches_of_an_eager_call(jax, fake, stream, name):
    """Addresses aside. A call that reads a weight starts with no PDL, as XLA may have only just written that."""
    from tests.support.jax_calls import jitted

    def launches(function):
        fake.launches.clear()
        function()
        made = [(each.name, each.grid, each.block, each.cluster, each.shared_bytes) for each in fake.launches]
        return made, [each.pdl for each in fake.launches], {each.stream for each in fake.launches}

    function, arrays = jitted(call := call_of(name))
    dense = {label: x if x.mT.flags.c_contiguous else x.copy() for label, x in call.arrays.items() if x.ndim > 1}
    placed = {label: FakeBackend().put(x) for label, x in (call.arrays | dense).items()}
    eager, eager_pdl, _ = launches(call.having(placed))
    traced, traced_pdl, streams = launches(lambda: jax.block_until_ready(function(arrays)))
    assert traced == eager and streams == {stream}
    assert all(ours <= theirs for ours, theirs in zip(traced_pdl, eager_pdl, strict=True))
    if name.startswith(("tgv", "layer", "linear", "packed", "scaled", "grouped")):
        assert not traced_pdl[0]


def test_a_launch_has_xlas_buffers_and_scratch_on_the_gpu_that_runs_it(jax, fake):
    from tests.support.jax_calls import on_fake_gpu

    x = jax.numpy.asarray(X)
    with on_fake_gpu(stream := fake.new_stream(fake.primary(1))):
        function = jax.jit(lambda x: nvkern.quantize(nvkern.transposed(x), "nvfp4"))
        results = jax.block_until_ready(flat(function(x)))
        scratch_bytes = int(re.findall(r"tensor<(\d+)xui8>\)", function.lower(x).as_text())[0])
    assert {(each.stream, each.context) for each in fake.launches} == {(stream, fake.primary(1))}
    numbers = {value for each in fake.launches for value in each.params.values() if isinstance(value, int)}
    assert {each.unsafe_buffer_pointer() for each in (x, *results)} <= numbers and scratch_bytes > 0


def test_calls_that_differ_in_one_thing_each_equal_the_eager_call(jax, platform):
    def calls(x, w, scale):
        data = nvkern.quantize(x, "fp8_tensor")[0], nvkern.quantize(w, "fp8_tensor")[0]
        scaling = scale, ScalingType.TensorWise, scale, ScalingType.TensorWise
        y = nvkern.linear(x, w)
        return [
            *(nvkern.linear(x, w, activation=name) for name in ("swiglu", "geglu")),
            *(nvkern.linear(x, w, activation="swiglu", clamp_limit=limit) for limit in (0.5, 1.5)),
            *(nvkern.scaled_addmm(y, data[0], nvkern.transposed(data[1]), *scaling, alpha=a) for a in (0.0, 2.0, 3.0)),
            nvkern.linear(x[:3], w),
            nvkern.linear(y.T, w[:, :8]),
            *nvkern.quantize(y.T, "fp8_row"),
        ]

    arrays = jax.tree.map(jax.numpy.asarray, (X, W, np.float32(2**-8)))
    traced = on_host(jax.jit(calls)(*arrays))
    assert_same_bits(traced, on_host(calls(*arrays)))
    assert len({bits(each).tobytes() for each in traced}) == len(traced)
    if platform == "cpu":
        assert_same_bits(traced, calls(X, W, np.array(2**-8, np.float32)))


def test_each_option_of_a_router_and_of_experts_tells_calls_apart(jax):
    routers = [{}, {"scoring": "sigmoid"}, {"renormalize": True}, {"scale": 2.5}, {"groups": 4, "top_groups": 1}]
    layers = [{}, {"activation": "geglu"}, {"clamp_limit": 0.5}, {"first_expert": 1}]

    def calls(x, gate_up, down):
        routed = [nvkern.moe_route(x[:, :8], 2, **options) for options in routers]
        return [weights for _, weights in routed] + [
            nvkern.moe(x, *routed[0], gate_up, down, **each) for each in layers
        ]

    arrays = X, normal((8, 64, 256), seed=2), normal((8, 256, 32), seed=3)
    traced = on_host(jax.jit(calls)(*arrays))
    assert_same_bits(traced, calls(*arrays))
    assert len({bits(each).tobytes() for each in traced}) == len(traced)


def test_a_weights_transpose_costs_no_copy(jax, platform):
    def product(x, w):
        return nvkern.tgv_gemm(x, w.T)

    x, w = jax.numpy.asarray(X), jax.numpy.asarray(W)
    expected = on_host(nvkern.tgv_gemm(x, nvkern.transposed(w)))
    for function, weight in [
        (product, w),
        (lambda x, w: jax.jit(nvkern.tgv_gemm)(x, w.T), w),
        (lambda x, w: nvkern.tgv_gemm(x, nvkern.transposed(w)), w),
        (nvkern.tgv_gemm, nvkern.transposed(w)),
    ]:
        compiled = jax.jit(function).lower(x, weight).compile()
        assert not re.search(r" (transpose|copy|fusion)\(", compiled.as_text())
        assert_same_bits(on_host(compiled(x, weight)), expected)
    assert_same_bits(on_host(jax.jit(nvkern.tgv_gemm)(x, w.T)), expected)
    with pytest.raises(ValueError, match="must be column-major"):  # at once, that `.T` has made a row-major copy
        product(x, w)


def test_scan_and_vmap_equal_a_loop(jax, platform):
    """XLA slices each weight just before the call that reads it, whatever `constant_b` says."""

    def layer(x, w):
        return nvkern.tgv_gemm(x, nvkern.transposed(w), constant_b=True)

    x, stack = jax.numpy.asarray(X), jax.numpy.asarray((normal((6, 256, 256)) / 16).astype(BF16))
    steps = [x]
    for w in stack:
        steps.append(layer(steps[-1], w))
    _, scanned = jax.lax.scan(lambda x, w: (layer(x, w),) * 2, x, stack)
    assert_same_bits(np.asarray(scanned), on_host(steps[1:]))
    mapped = jax.vmap(layer, (None, 1))(x, stack.swapaxes(0, 1))
    assert_same_bits(np.asarray(mapped), on_host([layer(x, w) for w in stack]))


SHARDED = """
import jax, jax.numpy as jnp, numpy as np
from jax.sharding import NamedSharding, PartitionSpec as P
import nvkern.jax

def mlp(x, up, down):
    hidden = nvkern.linear(x, nvkern.PackedWeight(*nvkern.quantize(up, "int4"), "int4"))
    return hidden, jax.lax.psum(nvkern.tgv_gemm(hidden, down.T).astype(float), "model"), nvkern.linear(x, x)

def steps(x):
    return jax.lax.scan(lambda x, _: (nvkern.linear(x, jnp.eye(128, dtype=x.dtype)), None), x, length=2)[0]

devices = jax.devices()
random = np.random.default_rng(0)
arrays = [random.integers(-2, 3, shape).astype(np.float16) for shape in ((8, 128), (64, 128), (16, 64))]
hidden = nvkern.linear(arrays[0], nvkern.PackedWeight(*nvkern.quantize(arrays[1], "int4"), "int4"))
expected = hidden, nvkern.linear(hidden, arrays[2]), nvkern.linear(arrays[0], arrays[0])
specs = P(), P("model"), P(None, "model")
for kind in jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit:
    mesh = jax.make_mesh((len(devices),), ("model",), (kind,))
    placed = [jax.device_put(x, NamedSharding(mesh, spec)) for x, spec in zip(arrays, specs)]
    function = jax.shard_map(mlp, mesh=mesh, in_specs=specs, out_specs=(P(None, "model"), P(), P()))
    with jax.set_mesh(mesh):
        for run in jax.jit(function), function, jax.jit(nvkern.jax.overlap(function)):
            for got, wanted in zip(run(*placed), expected):
                np.testing.assert_allclose(got, wanted, atol=0.5)
        np.testing.assert_array_equal(jax.jit(nvkern.linear)(*placed[:2]), arrays[0] @ arrays[1].T)
        empty = jax.shard_map(steps, mesh=mesh, in_specs=P("model"), out_specs=P("model"))
        assert jax.jit(empty)(jax.device_put(arrays[0][:0], NamedSharding(mesh, P("model")))).shape == (0, 128)
        assert nvkern.linear(placed[0][:0], placed[1]).shape == (0, 64)
assert nvkern.linear(*jax.device_put([arrays[0][:0], arrays[1]], devices[1])).devices() == {devices[1]}
print(len(devices))
"""


def test_shard_map_on_two_devices():
    done = python("-c", SHARDED, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2")
    assert done.stdout == "2\n", done.stderr


@pytest.mark.gpu
def test_shard_map_on_the_gpu(jax):
    spec = jax.sharding.PartitionSpec("tokens")
    mesh = jax.make_mesh((1,), ("tokens",), (jax.sharding.AxisType.Auto,), devices=jax.devices("gpu")[:1])
    x = jax.device_put(X, jax.sharding.NamedSharding(mesh, spec))
    function = jax.shard_map(lambda x: nvkern.quantize(x, "fp8_row"), mesh=mesh, in_specs=spec, out_specs=spec)
    assert_same_bits(on_host(jax.jit(function)(x)), nvkern.quantize(X, "fp8_row"))


def test_a_gradient_raises_unless_it_is_stopped_or_given(jax):
    def loss(x, product):
        return (product(x).astype(float) * x[0, 0]).sum()

    def product(x):
        return nvkern.linear(x, W)

    x = jax.numpy.asarray(X)
    for function in product, jax.jit(product):
        with pytest.raises(NotImplementedError, match=r"have no gradient.*stop_gradient.*custom_vjp"):
            jax.grad(loss)(x, function)
    assert np.count_nonzero(jax.grad(loss)(x, lambda x: product(jax.lax.stop_gradient(x)))) == 1
    given = jax.custom_vjp(product)
    given.defvjp(lambda x: (product(x), None), lambda _, gradient: (nvkern.linear(gradient, W.T.copy()),))
    assert np.count_nonzero(jax.jit(jax.grad(loss), static_argnums=1)(x, given)) == x.size


def test_a_weight_gradient_over_any_count_of_tokens(jax, platform):
    def gradient(total, x, dy):
        (a, scale_a), (b, scale_b) = (nvkern.quantize(nvkern.transposed(each), "fp8_tensor") for each in (dy, x))
        return nvkern.scaled_addmm(total, a, b.T, scale_a, ScalingType.TensorWise, scale_b, ScalingType.TensorWise)

    values = np.random.default_rng(0).choice([-7, 0, 1, 2], (250, 48)).astype(BF16)  # their sums are exact
    arrays = np.ones((16, 32), np.float32), values[:, :32].copy(), values[:, 32:].copy()
    np.testing.assert_array_equal(jax.jit(gradient)(*arrays), gradient(*arrays))


def test_fp4_with_a_value_an_element(jax, platform):
    jnp = jax.numpy
    values = np.tile([1, -1.5, 6, 0.5], (3, 8)).astype(jnp.float4_e2m1fn)
    scale = np.full((3, 1), 128, np.uint8)
    result = jax.jit(lambda x, scale: nvkern.dequantize(x, scale, "mxfp4"))(jnp.asarray(values), scale)
    np.testing.assert_array_equal(np.asarray(result).astype(float), 2 * values.astype(float))


def test_no_tokens_give_empty_results(jax, platform):
    assert jax.jit(nvkern.linear)(X[:0], W).shape == (0, 64)


def test_an_int64_constant_is_right_with_x64_and_refused_without(jax):
    """JAX would narrow it behind the call's back. Each expert gives its own number, by its bias."""
    ids, bias = np.random.default_rng(0).integers(0, 4, (8, 1)), np.arange(4, dtype=np.float32).repeat(256)
    stacks = np.zeros((4, 32, 256), BF16), np.zeros((4, 256, 16), BF16)

    def layer(x):
        return nvkern.moe(x, ids, np.ones((8, 1), np.float32), *stacks, down_bias=bias.reshape(4, 256))

    with jax.enable_x64(True):
        assert (np.asarray(jax.jit(layer)(X)) == ids).all()
    with pytest.raises(ValueError, match=r"^expert_ids has dtype int64, which JAX would narrow; cast it to int32"):
        jax.jit(layer)(X)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: nvkern.linear(x, W[:, :128].copy()), ValueError, r"x has shape \(8, 256\); its last"),
        (lambda x: nvkern.linear(x, W, W[0]), ValueError, r"bias has shape \(256,\)"),
        (lambda x: nvkern.linear(x, W.astype(np.float64)), ValueError, "weight has dtype float64"),
        (lambda x: nvkern.linear(x.astype(np.complex64), W), ValueError, "x has dtype complex64"),
        (lambda x: nvkern.linear(x, [[1.0]]), TypeError, "weight is a list; in a JAX program"),
        (lambda x: nvkern.linear(x, W, out=x[:, :64]), ValueError, "out is read-only"),
        (lambda x: nvkern.quantize(x[:, :250], "fp8_row", align_rows=True), ValueError, "align_rows needs"),
        (lambda x: nvkern.linear(x, W, stream=0), ValueError, "stream was given"),
        (lambda x: nvkern.linear(x, W, pdl="yes"), ValueError, "pdl is 'yes'"),
        (
            lambda x: nvkern.linear(x, W, activation="swiglu", clamp_limit=x[0, 0]),
            ValueError,
            "clamp_limit is .*Tracer",
        ),
    ],
)
def test_a_bad_call_is_refused_as_it_is_traced(jax, call, error, message):
    with pytest.raises(error, match=f"^{message}"):
        jax.eval_shape(call, X)


def test_a_failure_while_it_runs_reaches_the_caller(jax, monkeypatch):
    monkeypatch.setitem(vars(OPS["swizzle_scales"]), "reference", lambda a: 1 / 0)
    with pytest.raises(jax.errors.JaxRuntimeError, match="nvkern: ZeroDivisionError"):
        jax.block_until_ready(jax.jit(nvkern.swizzle_scales)(np.ones((4, 4), np.uint8)))


def test_calls_are_recorded_with_their_gpu_and_take_tuned_plans(jax, fake, stream, tmp_path, monkeypatch):
    from nvkern.core import plan
    from nvkern.tuning import calls, tuning_file

    monkeypatch.setenv("NVKERN_RECORD", str(tmp_path / "calls.jsonl"))
    monkeypatch.setenv("NVKERN_TUNING", str(tmp_path / "tuning.json"))
    jax.block_until_ready(jax.jit(lambda x, w: nvkern.tgv_gemm(x, w.T))(X, W))
    (call,) = calls.read(tmp_path / "calls.jsonl")
    default, *others = call.signature.op.choose(plan.check(call.signature).arguments, call.gpu)
    other = next(each for each in others if each.launches[0].variant != default.launches[0].variant)
    tuning_file.save([tuning_file.Entry(dataclasses.replace(call), other.config, None)])
    jax.block_until_ready(jax.jit(lambda x, w: nvkern.tgv_gemm(x, w.T))(X, W))
    assert [each.name for each in fake.launches] == [x.variant.name for x in (*default.launches, *other.launches)]


def test_the_program_is_the_same_in_every_process_so_jax_can_cache_it():
    code = """
import hashlib, jax, numpy as np, nvkern.jax
from tests.support import fake_driver, jax_calls, op_calls
fake = fake_driver.install()
with jax_calls.on_fake_gpu(fake.new_stream()):
    for name in "moe", "mhc_pre", "packed-uint4":
        function, arrays = jax_calls.jitted(op_calls.call_of(name))
        print(hashlib.sha256(function.lower(arrays).as_text().encode()).hexdigest())
"""
    first, second = (python("-c", code, JAX_PLATFORMS="cpu", PYTHONHASHSEED=seed) for seed in "12")
    assert first.stdout == second.stdout != "", first.stderr
