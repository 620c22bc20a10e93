"""PyTorch's operators and autograd nodes in recorded stacks. Any build of PyTorch will do, and no GPU is needed."""

import importlib.util
import os
import subprocess
import sys

import pytest

from gpualloc._base.stacks import describe
from gpualloc.traces import load

pytestmark = [
    pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="PyTorch is not installed"),
    pytest.mark.usefixtures("in_empty_folder"),
]

# Tensors on the CPU never reach a pool, so the operator allocates by hand. Each size tells one case.
JOB = """\
import threading, torch, gpualloc
from gpualloc._core import watch_sites
from gpualloc.integrations.torch._operators import watch_operators

pool = gpualloc.Pool(gpualloc.SimulatedDevice())
library = torch.library.Library("toy", "DEF")
library.define("take(Tensor x, int nbytes, int depth) -> Tensor")
def take(x, nbytes, depth):
    if depth:
        return torch.ops.toy.take(x, nbytes, depth - 1)
    pool.allocate(nbytes)
    return x.clone()
library.impl("take", take, "CPU")

watch_sites(watch_operators)
x = torch.ones(2)
with pool.record("trace.csv", sites=True):
    torch.ops.toy.take(x, 1, 0)
    y = torch.ones(2, requires_grad=True) * 2
    y.register_hook(lambda grad: torch.ops.toy.take(grad, 2, 0))
    y.sum().backward()
    torch.ops.toy.take(x, 3, 100)
    try:
        torch.ops.toy.take(x, -1, 3)
    except ValueError:
        pool.allocate(4)
    thread = threading.Thread(target=torch.ops.toy.take, args=(x, 5, 0))
    thread.start()
    thread.join()
with pool.record("again.csv", sites=True):
    torch.ops.toy.take(x, 1, 0)
"""


def run_job(**variables):
    command = [sys.executable, "-W", "error::RuntimeWarning", "-c", JOB]
    result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stderr


def stacks_by_size(path):
    trace = load(path)
    return {nbytes: trace._stacks[stack] for nbytes, stack in trace._stored(0, None)[["nbytes", "stack"]].tolist()}


def test_stacks_end_in_the_node_and_the_operators():
    assert "gpualloc" not in run_job()
    stacks = stacks_by_size("trace.csv")
    for stack in (stacks[1], stacks[5], stacks_by_size("again.csv")[1]):
        assert stack[-2:] == ("<string>:11 (take)", "toy::take")
    assert describe(stacks[2]) == "MulBackward0 (backward pass), toy::take"
    assert stacks[3].count("toy::take") == 64  # deeper ones are left out
    assert stacks[4] == ("<string>:26 (<module>)",)


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_without_a_compiler_only_they_are_lost(tmp_path, compiler):
    assert run_job(CXX=compiler, XDG_CACHE_HOME=str(tmp_path)).count("will name no operator") == 1
    assert stacks_by_size("trace.csv")[1][-1] == "<string>:11 (take)"
