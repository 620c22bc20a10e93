"""Real libraries take an Array without a copy. Each runs in a process of its own, to keep its state out of this one."""

import importlib.util
import textwrap
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
from support import run_program

PRELUDE = """
import gc, os, numpy
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
pool, stream = gpualloc.Pool(device), device.stream()

def late(dtype="float32", value=0x40000000, itemsize=4):
    "An array that will hold twos, once its stream gets to it."
    array = pool.empty((4, 256), dtype, stream)
    gpualloc.memset_async(array, 0)
    kernels.delay(stream, 300)
    gpualloc.memset_async(array, value, itemsize=itemsize)
    return array

def host_copy(array):
    return array.buffer.copy_to(numpy.empty(array.shape, array.dtype))
"""

CHECKS = {
    "torch-dlpack": """
        import torch
        torch.ones(4, 256, device="cuda").sum().item()
        for consumer in (torch.cuda.default_stream(), torch.cuda.Stream()):
            with torch.cuda.stream(consumer):
                array = late()
                tensor = torch.from_dlpack(array)
                assert (tensor.data_ptr(), tensor.shape, tensor.dtype) == (array.ptr, (4, 256), torch.float32)
                del array
                assert tensor.sum().item() == 2048
                assert pool.stats().live_blocks == 1
                del tensor
                assert pool.stats().live_blocks == 0
        tensor = torch.from_dlpack(late(torch.bfloat16, 0x4000, 2))
        assert tensor.dtype == torch.bfloat16 and tensor.float().sum().item() == 2048
    """,
    "torch-copies": """
        import torch
        array = pool.empty(1024, "float32", stream)
        source = torch.zeros(1024, device="cuda").add_(1)
        kernels.delay(0, 300)
        array.buffer.copy_from(source.add_(2))
        assert (array.buffer.copy_to(torch.empty(1024)) == 3).all()
        assert torch.as_tensor(array, device="cuda").data_ptr() == array.ptr
        pinned = torch.zeros(1024).pin_memory()
        gpualloc.copy_async(pinned, array)
        stream.synchronize()
        assert (pinned == 3).all()
    """,
    "torch-host-visible": """
        import torch
        for kind, take in (("pinned", torch.from_dlpack), ("managed", lambda x: torch.as_tensor(x, device="cuda"))):
            array = gpualloc.Pool(device, kind=kind).empty(8, "int32")
            numpy.asarray(array)[:] = 3
            tensor = take(array)
            assert (tensor.data_ptr(), tensor.sum().item()) == (array.ptr, 24), kind
    """,
    "cupy": """
        import cupy
        cupy.ones((4, 256), "float32").sum().get()
        for take in (cupy.asarray, cupy.from_dlpack):
            with cupy.cuda.Stream(non_blocking=True):
                array = late()
                taken = take(array)
                assert (taken.data.ptr, taken.shape, taken.dtype) == (array.ptr, (4, 256), "float32")
                del array
                assert taken.sum().get() == 2048
                assert pool.stats().live_blocks == 1
                del taken
                assert pool.stats().live_blocks == 0
        managed = gpualloc.Pool(device, kind="managed").empty(8, "int32")
        numpy.asarray(managed)[:] = 3
        assert cupy.from_dlpack(managed).sum().get() == cupy.asarray(managed).sum().get() == 24
        assert late().buffer.copy_to(cupy.empty(1024, "float32")).sum().get() == 2048
    """,
    "numba": """
        from numba import cuda
        array = late()
        taken = cuda.as_cuda_array(array)
        assert taken.__cuda_array_interface__["data"][0] == array.ptr
        assert (taken.copy_to_host() == 2).all()
    """,
    "numba-kernel": """
        from numba import cuda

        @cuda.jit
        def increment(values):
            values[cuda.blockIdx.x, cuda.threadIdx.x] += 1

        array = late()
        increment[4, 256](array)
        cuda.synchronize()
        assert (host_copy(array) == 3).all()
    """,
    "jax": """
        import jax
        jax.numpy.ones((4, 256)).sum().block_until_ready()
        for array in (late(), late("bfloat16", 0x4000, 2)):
            taken = jax.dlpack.from_dlpack(array)
            assert (taken.unsafe_buffer_pointer(), taken.dtype.name) == (array.ptr, array.dtype.name)
            assert float(taken.astype("float32").sum()) == 2048
    """,
}


@pytest.mark.parametrize("name", CHECKS)
def test_a_library_takes_an_array(gpu, name):
    library = name.split("-")[0]
    if importlib.util.find_spec(library) is None:
        pytest.skip(f"{library} is not installed")
    if name == "numba-kernel" and not hasattr(np, "row_stack") and version("numba-cuda").startswith("0.30."):
        pytest.skip("numba-cuda 0.30 cannot compile kernels under NumPy 2.5, which has no np.row_stack")
    child = run_program(PRELUDE + textwrap.dedent(CHECKS[name]), gpu)
    assert child.returncode == 0, child.stderr


def test_the_upload_example_agrees_with_numpy(gpu):
    if importlib.util.find_spec("cupy") is None:
        pytest.skip("cupy is not installed")
    example = Path(__file__).parents[2] / "examples" / "overlapped_uploads.py"
    child = run_program(f"import runpy; runpy.run_path({str(example)!r}, run_name='__main__')", gpu)
    assert child.returncode == 0, child.stderr
    assert "agree with NumPy" in child.stdout
