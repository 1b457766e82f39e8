"""An array is read as it is meant, or refused."""

import ctypes
import sys

import numpy as np
import pytest
from jobs import connect_all

import weftline


def refused(message):
    return pytest.raises(weftline.InvalidArgumentError, match=message)


def summed(x, out, **options):
    """Gives `out` the reduction of two ranks that both have `x`."""
    first, second = connect_all(2)
    with weftline.Group():
        first.all_reduce(x, out, **options)
        second.all_reduce(x, second.allocate(tuple(x.shape), x.dtype), **options)
    return out


def test_odd_numpy_arrays_are_refused(alone):
    grid = np.arange(12, dtype=np.float32).reshape(3, 4)
    for message, array in [
        ("not contiguous", grid[:, :2]),
        ("not contiguous", grid.ravel()[::-1]),
        ("not contiguous", np.asfortranarray(grid)),
        ("not contiguous", np.broadcast_to(grid[0], (3, 4))),
        ("not contiguous", np.lib.stride_tricks.sliding_window_view(grid[0], 2)),
        ("not contiguous", np.zeros(3, "f4,u1")["f0"]),
        ("byte order", grid.astype(grid.dtype.newbyteorder())),
        ("not aligned", np.zeros(17, np.uint8)[1:].view(np.float32)),
        ("mask", np.ma.masked_less(grid, 3)),
        ("unknown dtype", np.array([None, 1])),
        ("unknown dtype", np.array(["text"])),
        ("unknown dtype", np.zeros(2, "datetime64[s]")),
    ]:
        with refused(message):
            alone.broadcast(array, root=0)
    with refused("overlap"):
        alone.all_reduce(grid.ravel()[:8], grid.ravel()[4:])
    with refused("`x` .*is read-only"):
        alone.all_reduce(np.frombuffer(bytes(8)))
    with pytest.raises(TypeError, match="`x` must be an array"):
        alone.all_reduce([1.0])
    assert grid.ravel().tolist() == list(range(12))


def test_numpy_arrays_that_only_look_odd(tmp_path):
    mapped = np.memmap(tmp_path / "array", np.float32, "w+", shape=(2, 3))
    mapped[:] = [[1, 2, 3], [4, 5, 6]]
    read_only = np.memmap(tmp_path / "array", np.float32, "r", shape=(2, 3))
    grid = np.array(mapped)
    for x in read_only, grid[::2], grid[1:, None], grid[:0, ::2], np.array(7, np.float32):
        assert summed(x, np.zeros(x.shape, np.float32)).tolist() == (2 * x).tolist()
    assert summed(grid, mapped).tolist() == (2 * grid).tolist()
    with refused("read-only"):
        summed(grid, read_only)
    assert summed(np.array([True, False]), np.ones(2, bool), op="max").tolist() == [True, False]


def test_a_call_lets_go_of_its_arrays(alone):
    x = np.ones(3)
    references = sys.getrefcount(x)
    alone.all_reduce(x)
    with refused("float32"):
        alone.all_reduce(x, np.ones(3, np.float32))
    assert sys.getrefcount(x) == references


class Header(ctypes.Structure):
    """The start of DLPack's versioned structure."""

    _fields_ = [
        *[(name, ctypes.c_uint32) for name in ("major", "minor")],
        *[(name, ctypes.c_uint64) for name in ("context", "deleter", "flags", "data")],
        *[(name, ctypes.c_int32) for name in ("device", "index", "dimensions")],
        *[("code", ctypes.c_uint8), ("bits", ctypes.c_uint8), ("lanes", ctypes.c_uint16)],
        *[(name, ctypes.c_uint64) for name in ("shape", "strides", "byte_offset")],
    ]


class Edited:
    """Another framework's array, made by changing fields of NumPy's capsule."""

    def __init__(self, array, **fields):
        self.array, self.fields = array, fields

    def __dlpack_device__(self):
        return self.fields.get("device", 1), 0

    def __dlpack__(self, *, stream=None, max_version=None):
        capsule = self.array.__dlpack__(max_version=max_version)
        signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        header = Header.from_address(
            signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor_versioned")
        )
        for name, value in self.fields.items():
            setattr(header, name, value)
        return capsule


class Unversioned(Edited):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


@pytest.mark.skipif(np.lib.NumpyVersion(np.__version__) < "2.1.0", reason="this NumPy makes no versioned capsules")
def test_capsules(alone):
    x = np.arange(1.0, 5.0)
    for array, wanted in [
        (Edited(x[:2], byte_offset=16), [3, 4]),
        (Edited(x[:2], strides=0), [1, 2]),
        (Edited(x[:2], flags=3), [1, 2]),
        (Edited(x[:2], device=3, minor=9), [1, 2]),
        (Unversioned(x[2:]), [3, 4]),
    ]:
        out = np.zeros(2)
        alone.all_reduce(array, Edited(out))
        assert out.tolist() == wanted
    for message, array in {
        "read-only": Edited(x, flags=1),
        "only as a copy": Edited(x, flags=2),
        "may be immutable": Unversioned(x),
        "version 2": Edited(x, major=2),
        "on cuda:3, but this rank runs on cpu": Edited(x, device=2, index=3),
        "on cuda:0": Edited(x, device=13),
        "type 14": Edited(x, device=14),
        "2 lanes": Edited(x, lanes=2),
        "no memory": Edited(x, data=0),
    }.items():
        with refused(message):
            alone.all_reduce(array)


def test_torch(alone):
    torch = pytest.importorskip("torch")
    for dtype in torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2:
        x = torch.tensor([9, 1.5, -3]).to(dtype)[1:]
        assert summed(x, torch.empty_like(x)).float().tolist() == [3, -6]
        assert torch.from_dlpack(alone.allocate(2, dtype)).dtype == dtype

    parameter, numbers = torch.nn.Parameter(torch.ones(2)), torch.tensor([1 + 2j])
    for message, tensor in [
        ("requires a gradient", parameter),
        ("conjugate", numbers.conj()),
        ("negative", numbers.conj().imag),
        ("not contiguous", torch.ones(1).expand(4)),
        ("not contiguous", torch.ones(1, 2, 3, 4).to(memory_format=torch.channels_last)),
        ("sparse", torch.ones(2).to_sparse()),
        ("meta", torch.ones(2, device="meta")),
    ]:
        with refused(message):
            alone.all_reduce(tensor)

    loss = (parameter * parameter).sum()
    with torch.no_grad():
        alone.all_reduce(parameter, factor=3)
    assert parameter.tolist() == [3, 3]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():
        assert summed(parameter, torch.zeros(2)).tolist() == [6, 6]


def test_torch_storage_that_goes_away(alone):
    torch = pytest.importorskip("torch")
    for nbytes in 0, 28:
        x = torch.ones(8)[4:]
        x.untyped_storage().resize_(nbytes)
        with refused("freed or shrunk"):
            alone.all_reduce(x)

    x, out = torch.ones(8), torch.zeros(8)
    with refused("`x` was resized"), weftline.Group():
        alone.all_reduce(x, out)
        x.resize_(1 << 16)
    assert not out.any()

    # The call keeps the elements that it was given.
    x = torch.ones(8)
    with weftline.Group():
        alone.all_reduce(x, out)
        x.data = torch.zeros(8)
        _takes_freed_memory = [torch.zeros(8) for _ in range(16)]
    assert out.tolist() == [1] * 8


def test_jax(alone):
    jax = pytest.importorskip("jax")
    jnp = jax.numpy
    for dtype in jnp.bfloat16, jnp.float8_e4m3fn, jnp.float8_e5m2:
        x = jax.device_put(np.array([1.5, -3], dtype), jax.devices("cpu")[0])
        assert jnp.from_dlpack(summed(x, alone.allocate(2, dtype))).tolist() == [3, -6]
        # NumPy has these types from ml_dtypes, and does not export them itself.
        assert summed(np.asarray(x), np.zeros(2, dtype)).tolist() == [3, -6]
    with refused("immutable"):
        alone.all_reduce(x)
    assert x.tolist() == [1.5, -3]
