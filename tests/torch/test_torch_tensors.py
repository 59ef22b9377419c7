"""What a torch tensor has beside its memory: a version, a negative bit, a wrapper, a current device."""

import contextlib
import functools

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import nvkern
import nvkern.torch
from nvkern.core.formats import DType
from nvkern.interop.torch_adapter import ADAPTER
from nvkern.interop.view import Layout
from tests.support.torchscript import jit


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def x(request):
    return torch.ones(16, 32, dtype=torch.bfloat16, device=request.param)


def test_every_write_raises_the_version(x):
    out = nvkern.quantize(x, "fp8_tensor")
    for _ in range(4):  # a first call, one found by its layouts, and ones found by their addresses
        before = [each._version for each in (x, *out)]
        nvkern.quantize(x, "fp8_tensor", out=out)
        assert [each._version > old for each, old in zip((x, *out), before, strict=True)] == [False, True, True]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("trace", [lambda f, x: make_fx(f)(x), lambda f, x: jit("trace")(f, x, check_trace=False)])
def test_a_trace_sees_a_call_that_was_made_before(x, trace):
    weight, seen = x.clone(), []

    def product(x):
        seen.append(bool(ADAPTER.is_watched()))
        return nvkern.linear(x, weight)

    for _ in range(3):
        product(x)
    assert trace(product, x)(2 * x).unique().tolist() == [64]
    assert seen == [False, False, False, True]


def test_a_write_into_a_saved_tensor_fails_the_backward_pass(x):
    (data, scale), total, recipe = nvkern.quantize(x, "fp8_tensor"), x.new_ones(16, 16), nvkern.ScalingType.TensorWise
    loss = (torch.ones_like(total, requires_grad=True) * total).sum()
    nvkern.scaled_addmm_(total, data, data.T, scale, recipe, scale, recipe)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_an_inference_tensor_can_be_written(x):
    with torch.inference_mode():
        out = x.new_zeros(16, 16)
        for _ in range(3):
            assert nvkern.tgv_gemm(x, x.clone().T, out=out).eq(32).all()


def freed(x, first):
    """As FSDP leaves a parameter between its uses."""
    view = x.new_ones(first + x.numel())[first:].view(x.shape)
    view.untyped_storage().resize_(0)
    return view


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: freed(x, 0), "x has no memory"),
        (lambda x: freed(x, 2048), "x has no memory"),
        (torch._neg_view, "x has the negative bit"),
        (lambda x: torch._efficientzerotensor(x.shape, dtype=x.dtype, device=x.device), "x has no memory"),
        (lambda x: torch.nested.nested_tensor([x, x]), "x is a nested tensor"),
        (lambda x: torch.nested.nested_tensor([x, x], layout=torch.jagged), "x is a nested tensor"),
    ],
)
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_tensor_that_is_not_its_memory_is_refused_after_a_plain_one(x, change, message):
    for _ in range(3):
        nvkern.quantize(x, "mxfp8")
    with pytest.raises(ValueError, match=message):
        nvkern.quantize(change(x), "mxfp8")


def test_the_key_sees_freed_memory(x):
    assert ADAPTER.read(x)[1] != ADAPTER.read(freed(x, 2048))[1]


def test_the_key_and_the_guard_see_the_negative_bit(x):
    assert ADAPTER.read(x) != ADAPTER.read(x._neg_view())
    assert [ADAPTER.guard([x])(each) for each in (x, x._neg_view())] == [True, False]


@pytest.mark.filterwarnings("ignore:(The PyTorch API of nested tensors|Sparse CSR)")
def test_the_guard_fails_on_a_tensor_with_no_strides(x):
    others = torch.nested.nested_tensor([x, x]), x.to_sparse(), x.to_sparse_csr()
    assert [ADAPTER.guard([x, x.clone()])(x, each) for each in (x.clone(), *others)] == [True, False, False, False]


@pytest.mark.parametrize("transform", [torch.vmap, torch.func.grad])
def test_transforms_are_refused(x, transform):
    with pytest.raises(ValueError, match="x is wrapped by vmap or another"):
        transform(lambda x: nvkern.fused_weighted_swiglu_act_quant(x)[1].sum())(x)


def test_results_go_to_the_arrays_gpu_whichever_torch_has_current(monkeypatch):
    current, made = [1], []

    def new(*_, dtype=None, device=None):
        made.append(device or "current")
        return torch.empty(1)

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: current[0], raising=False)
    monkeypatch.setattr(torch._C._dynamo.guards, "_empty_strided_cuda", new)
    monkeypatch.setattr(torch, "empty_strided", new)
    allocate = ADAPTER.allocator(Layout.dense((1,), DType.FP32), 1)
    allocate()
    current[0] = 0
    allocate()
    assert made == ["current", torch.device("cuda", 1)]


def test_a_stream_is_entered_and_left_on_its_own_gpu(monkeypatch):
    """Leaving `torch.cuda.stream` sets the device that was current on entry, and that opens the device's context."""
    steps = []

    @contextlib.contextmanager
    def step(name, value):
        steps.append((name, value))
        yield
        steps.append(f"leave {name}")

    monkeypatch.setattr(torch.cuda, "ExternalStream", lambda *arguments: arguments)
    for name in ("device", "stream"):
        monkeypatch.setattr(torch.cuda, name, functools.partial(step, name))
    with ADAPTER.using_stream(4096, 1):
        assert steps == [("device", 1), ("stream", (4096, 1))]
    assert steps[2:] == ["leave stream", "leave device"]
