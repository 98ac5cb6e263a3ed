"""JAX's arrays, which may be sharded, and whose memory it reuses as soon as they are dropped."""

import os

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpuknn
from gpuknn._core.rows.interchange import _exportable
from tests.helpers.calls import check_call, every_call, from_cupy, from_numpy

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
os.environ["JAX_NUM_CPU_DEVICES"] = "2"


@pytest.fixture
def jax():
    return pytest.importorskip("jax")


@pytest.fixture
def cards(jax):
    if jax.default_backend() == "cpu":
        pytest.skip("this build of JAX has no CUDA")
    return jax.devices()


def spread(jax, array, devices, axis="rows"):
    """Shard the rows over at most two devices or, with no ``axis``, replicate them."""
    mesh = jax.sharding.Mesh(devices[:2], ["rows"])
    return jax.device_put(array, jax.NamedSharding(mesh, jax.sharding.PartitionSpec(axis)))


@every_call
@pytest.mark.parametrize("axis, dtype", [("rows", "bfloat16"), (None, "float32")])
def test_sharded_on_the_host(device, jax, call, axis, dtype):
    def put(array):
        return spread(jax, array.astype(dtype), jax.devices("cpu"), axis)

    check_call(call, put, from_numpy)


@pytest.mark.parametrize("axis", ["rows", None])
@pytest.mark.parametrize("dtype, exported", [("bfloat16", "bfloat16"), ("float8_e5m2", "float32")])
def test_shards_are_gathered_for_export(jax, axis, dtype, exported):
    X, devices = np.arange(8).reshape(4, 2), jax.devices("cpu")
    whole = _exportable(spread(jax, X.astype(dtype), devices, axis))
    assert whole.devices() == {devices[0]} and whole.dtype == exported
    assert_array_equal(np.asarray(whole, np.float32), X)


@pytest.mark.gpu
@every_call
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e4m3fn"])
def test_on_the_cards(device, jax, cards, call, dtype):
    check_call(call, lambda array: spread(jax, array.astype(dtype), cards), from_cupy)


@pytest.mark.gpu
def test_temporaries(gpu_device, jax, cards, rng):
    X = rng.random((6000, 2048), np.float32)
    expected, rows = gpuknn.pairwise_distances(2 * X, metric="manhattan"), jax.numpy.asarray(X)
    for _ in range(3):  # The first time, JAX is still compiling when the kernel ends.
        result = gpuknn.pairwise_distances(rows * 2.0, metric="manhattan")
        jax.block_until_ready([rows * 0.0 for _ in range(3)])
        assert np.array_equal(result.get(), expected)
