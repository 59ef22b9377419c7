"""A user's kernel under torch.compile. With no GPU, CPU tensors stand on the fake driver."""

import dataclasses

import numpy as np
import pytest

import nvkern
from nvkern.tuning import tuning_file
from tests.support import fake_driver
from tests.support.processes import own_tuning  # noqa: F401
from tests.support.user_kernels import SCALE_ADD, SOURCE, emulate


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    import torch

    import nvkern.torch  # noqa: F401
    from nvkern.interop.torch_adapter import ADAPTER

    torch.compiler.reset()
    if request.param == "cuda":
        yield request.param
        return
    view = ADAPTER.view
    monkeypatch.setitem(vars(ADAPTER), "view", lambda array: dataclasses.replace(view(array), device=0))
    monkeypatch.setitem(vars(ADAPTER), "current_stream", lambda device: 0)
    with fake_driver.installed() as fake:
        fake.set_context(fake.primary())
        emulate(fake)
        yield request.param


def compiled(function, backend="aot_eager", **options):
    import torch

    return torch.compile(function, fullgraph=True, backend=backend, **options)


def test_writes_and_sizes_are_followed_with_one_compile(device):
    import torch
    from torch._dynamo.testing import CompileCounterWithBackend

    def twice(y, x):
        out = torch.empty_like(x)
        SCALE_ADD(out, y, x, 2.0, x.shape[0], grid=1, block=(x.shape[0], 1), pdl=True)
        SCALE_ADD(None, y, out, -0.5, len(x), grid=[1], block=64)
        return out

    counter = CompileCounterWithBackend("inductor")
    function = compiled(twice, counter, dynamic=True)
    for size in 5, 9, 40:
        x, y = torch.arange(size, dtype=torch.float32, device=device), torch.ones(size, device=device)
        assert torch.equal(function(y, x), 2 * x) and torch.equal(y, 1 + x)
    assert counter.frame_count == 1


def test_the_value_before_a_write_stays_apart_from_the_one_after(device):
    import torch

    def function(x):
        y = x + 1
        before = y * 2
        SCALE_ADD(None, y[4:], x, True, 4, grid=1, block=32)
        return before, y

    x = torch.arange(8.0, device=device)
    assert [each.tolist() for each in compiled(function)(x)] == [each.tolist() for each in function(x)]


def test_each_kernel_and_kind_of_value_arrives(device):
    import torch

    wrapped = nvkern.Kernel(
        SOURCE.replace("float a,", "A a,").replace("a *", "a.a *").replace("//", "struct A { float a; }; //"),
        "scale_add",
    )
    three, four = np.float32(3).tobytes(), np.float32(4).tobytes()

    @compiled
    def function(kernel, y, x, a):
        kernel(None, y, x, a, 4, grid=1, block=32)

    x, y = torch.ones(4, device=device), torch.zeros(4, device=device)
    for kernel, a in (SCALE_ADD, 1.0), (SCALE_ADD, 2.0), (SCALE_ADD, 0.5), (wrapped, three), (wrapped, four):
        function(kernel, y, x, a)
    assert y.tolist() == [10.5] * 4


@pytest.mark.usefixtures("own_tuning")
def test_the_tuned_launch_is_a_constant(device):
    import torch

    def launches(x):
        return {"short": {"grid": 1, "block": 2}, "whole": {"grid": 1, "block": len(x)}}

    def function(y, x):
        SCALE_ADD(None, y, x, 1.0, len(x), **SCALE_ADD.tuned(len(x), launches(x)))

    x, y = torch.nn.Parameter(torch.ones(8, device=device)), torch.zeros(8, device=device)
    SCALE_ADD.tune(None, y, x, 1.0, 8, key=8, candidates=launches(x), check=np.all)
    tuning_file.forget()
    function = compiled(function, dynamic=True)
    function(y, x)
    function(y[:6], torch.ones(6, device=device))
    function(y, torch.ones(8, device=device))
    assert y.tolist() == [3, 3] + [2] * 6


@pytest.mark.parametrize(
    ("a", "launch", "message"),
    [
        (1.0, {"stream": 0}, "stream was given"),
        (np.float32(1), {}, "as in torch.compile, pass a tensor, None, a Python number or bytes"),
        (None, {}, "argument 3 of scale_add is None"),
        (1.0, {"block": 2048}, "block is 2048"),
    ],
)
def test_a_bad_call_is_refused(device, a, launch, message):
    import torch

    x, launch = torch.ones(4, device=device), {"grid": 1, "block": 32} | launch
    with pytest.raises(Exception, match=message):
        compiled(lambda y: SCALE_ADD(None, y, x, a, 4, **launch))(x.clone())


def test_an_exported_program_names_its_kernel(device, monkeypatch):
    import torch

    class Model(torch.nn.Module):
        def forward(self, x):
            SCALE_ADD(None, y := x.clone(), x, 2.0, 4, grid=1, block=32)
            return y

    x = torch.ones(4, device=device)
    for strict in True, False:
        program = torch.export.export(Model(), (x,), strict=strict).module()
        assert program(x).tolist() == [3] * 4
    monkeypatch.delitem(nvkern.runtime.kernel.KERNELS, SCALE_ADD._digest)
    with pytest.raises(ValueError, match="define that Kernel first"):
        program(x)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_nested_tensor_is_refused_after_a_plain_one(device):
    import torch

    x, y = torch.ones(4, device=device), torch.zeros(4, device=device)
    for _ in range(3):
        SCALE_ADD(None, y, x, 1.0, 4, grid=1, block=32)
    with pytest.raises(ValueError, match="is a nested tensor"):
        SCALE_ADD(None, y, torch.nested.nested_tensor([x, x]), 1.0, 4, grid=1, block=32)
    assert y.tolist() == [3] * 4


def added(x):
    y = x.new_zeros(4)
    SCALE_ADD(None, y, x, 3.0, 4, grid=1, block=32)
    return y


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_trace_records_or_refuses_a_call_that_was_made_before(device):
    import torch
    from torch.fx.experimental.proxy_tensor import make_fx
    from torch.utils.flop_counter import FlopCounterMode

    from tests.support import torchscript

    x = torch.ones(4, device=device)
    with FlopCounterMode(display=False):
        assert added(x).tolist() == [3] * 4
    for _ in range(3):
        assert make_fx(added)(x)(2 * x).tolist() == [6] * 4
    with pytest.raises(RuntimeError, match=r"torch\.jit\.trace cannot record"):
        torchscript.jit("trace")(added, x)


def test_a_tangent_is_refused_after_a_plain_tensor(device):
    import torch
    from torch.autograd import forward_ad

    added(x := torch.ones(4, device=device))
    with forward_ad.dual_level(), pytest.raises(ValueError, match="has a tangent"):
        added(forward_ad.make_dual(x, x))


@pytest.mark.parametrize("first", [0, 64])
def test_freed_memory_is_refused_after_a_plain_tensor(device, first):
    import torch

    for _ in range(3):
        added(x := torch.ones(128, device=device)[first:][:4])
    x.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="has no memory"):
        SCALE_ADD(None, torch.ones(4, device=device), x, 3.0, 4, grid=1, block=32)
