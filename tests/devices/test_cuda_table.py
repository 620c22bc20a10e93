"""What only the CUDA table has to get right: the legacy stream's handle, and green contexts."""

import pytest
from kernels import cuda_call, kernels_for
from stand_in import build_stand_in, words_printed
from support import MIB, read_slowly, run_program

from gpualloc import Pool

PER_THREAD_DEFAULT = "CUDA_PYTHON_CUDA_PER_THREAD_DEFAULT_STREAM"


@pytest.fixture
def with_stand_in(tmp_path):
    """Runs source in which `call` reaches the CUDA table, over a driver that only prints the streams that it gets."""
    build_stand_in(tmp_path)
    prelude = "import functools, gpualloc; from compiled import probe\n"
    prelude += "call = functools.partial(probe.call, gpualloc.Device(0))\n"
    return lambda source: words_printed(prelude + source, tmp_path, **{PER_THREAD_DEFAULT: "1"})


def test_the_driver_is_never_given_a_null_stream(with_stand_in):
    calls = ["stream_capture_status", "stream_id", "stream_query", "stream_synchronize", "stream_wait_event"]
    calls = [f"call({name!r}, s)" for name in calls]
    calls += ["call('event_record', 8, s)", "call('copy_async', 8, 8, 8, s)", "call('fill_async', 8, 0, 1, 8, s)"]
    seen = with_stand_in(f"for s in (0, 1, 2, 4): {'; '.join(calls)}")
    assert seen == [stream for stream in "1124" for _ in calls]


def test_a_stream_is_accepted_if_its_primary_context_is_ours(with_stand_in):
    assert with_stand_in("for s in (4, 5, 7): print(call('stream_check_context', s)[0])") == ["0", "0", "201"]


def test_stream_0_is_the_legacy_stream_when_the_bindings_default_to_per_thread(gpu, monkeypatch):
    monkeypatch.setenv(PER_THREAD_DEFAULT, "1")
    result = run_program(
        """
        from compiled import probe

        null, legacy, per_thread = (probe.call(device, "stream_id", stream)[1] for stream in range(3))
        assert null == legacy != per_thread
        kernels.delay(1, 500)
        assert probe.call(device, "stream_query", 0)[0] == 600
        device.synchronize()
        """,
        gpu,
    )
    assert result.returncode == 0, result.stderr


@pytest.fixture
def green_stream(gpu):
    from cuda.bindings import driver

    with gpu:
        processors = cuda_call("cuDeviceGetDevResource", 0, driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM)
        share = cuda_call("cuDevSmResourceSplitByCount", 1, processors, 0, 16)[0]
        description = cuda_call("cuDevResourceGenerateDesc", [share], 1)
        green = cuda_call("cuGreenCtxCreate", description, 0, 1)  # CU_GREEN_CTX_DEFAULT_STREAM
        stream = cuda_call("cuGreenCtxStreamCreate", green, 1, 0)  # CU_STREAM_NON_BLOCKING
    yield int(stream)
    with gpu:
        cuda_call("cuStreamSynchronize", stream)
        cuda_call("cuStreamDestroy", stream)
        cuda_call("cuGreenCtxDestroy", green)


def test_reuse_waits_for_a_green_contexts_stream(gpu, green_stream):
    kernels, pool, other = kernels_for(gpu), Pool(gpu, limit=16 * MIB), gpu.stream()
    with pool.allocate(16 * MIB, green_stream) as buffer:
        read_slowly(kernels, green_stream, buffer)
    with pool.allocate(16 * MIB, other) as buffer:
        kernels.fill(other, buffer, 2)
        kernels.synchronize(green_stream)
        assert kernels.mismatches() == 0
    pool.check()
    pool.trim()
