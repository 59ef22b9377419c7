import pytest


@pytest.fixture
def jax():
    """With the CPU as its default device."""
    import jax

    import nvkern.jax  # noqa: F401

    with jax.default_device(jax.devices("cpu")[0]):
        yield jax


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def platform(request, jax):
    with jax.default_device(jax.devices(request.param)[0]):
        yield request.param


@pytest.fixture
def stream(jax, fake):
    """That of a fake GPU, on which programs for the CPU then launch."""
    from tests.support.jax_calls import on_fake_gpu

    with on_fake_gpu(made := fake.new_stream()):
        yield made
