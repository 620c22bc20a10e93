"""Training that hands tensors between streams by PyTorch's rules, with the GPU kept well behind the host.

Each program trains twice in each of its two variants: in step with the GPU, and then ahead of it, while the cache is
emptied and a third stream allocates at random points. Both must end with the same bits.
"""

import collections
import functools
import gc
import hashlib
import random

import torch
from cuda.bindings import driver
from torch import distributed, nn

MIB = 1 << 20
MILLISECOND = 1_800_000  # GPU cycles
WIDTH, LAYERS, STEPS = 2048, 4, 6
ROWS = 300, 1500  # below WIDTH, which tells an activation from a weight


class InStep:
    def point(self, lag_ms=10, is_certain=False):
        torch.cuda.synchronize()


class Ahead:
    def __init__(self, seed):
        self.random = random.Random(seed)

    def point(self, lag_ms=10, is_certain=False):
        """Disturbs what was freed since the last point, and then delays the work that follows."""
        if is_certain or self.random.random() < 0.4:
            self.random.choice([torch.cuda.empty_cache, self.scribble, self.scribble])()
        torch.cuda._sleep(lag_ms * MILLISECOND)

    def scribble(self):
        with torch.cuda.stream(third_stream()):
            litter = [torch.full((self.random.randint(1, 8 * MIB),), 7.0, device="cuda") for _ in range(8)]
            litter.clear()


@functools.cache
def third_stream():
    """Not one of PyTorch's, which are handed out again in turn: on a program's own stream, scribbling is a fault."""
    torch.cuda.synchronize()  # makes the context current
    status, handle = driver.cuStreamCreate(int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
    assert not int(status), status
    return torch.cuda.ExternalStream(int(handle))


class Block(nn.Module):
    def __init__(self, pace):
        super().__init__()
        self.pace, self.linear = pace, nn.Linear(WIDTH, WIDTH, device="cuda")

    def forward(self, x):
        self.pace.point()
        hidden = self.linear(x)
        hidden.register_hook(lambda _: self.pace.point())
        return x + hidden.tanh()


def new_model(pace):
    return nn.Sequential(*(Block(pace) for _ in range(LAYERS)))


def batches(device):
    rows = random.Random(0)
    return (torch.randn(rows.randint(*ROWS), WIDTH, device=device) for _ in range(STEPS))


def train(model, inputs, pace):
    """Returns a digest of the losses and weights. Nothing here waits for the GPU before the end."""
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.5), []
    for batch in inputs:
        loss = model(batch).square().mean()
        del batch
        loss.backward()
        losses.append(loss.detach())
        pace.point(lag_ms=120)
        optimizer.step()
        optimizer.zero_grad()
        pace.point(is_certain=True)
    torch.cuda.synchronize()
    weights = [parameter.detach() for parameter in model.parameters()]
    digest = hashlib.sha256()
    for tensor in [*losses, *weights]:
        tensor = (tensor.to_local() if hasattr(tensor, "to_local") else tensor).cpu()
        assert tensor.isfinite().all(), "training diverged"  # every such run would have the same digest
        digest.update(tensor.numpy().tobytes())
    return digest.hexdigest()


def program(variant):
    """Makes a program of `variant(pace, choice)`, which returns a digest."""

    def run():
        third_stream()
        digests = []
        for choice in (False, True):
            for pace in (InStep(), Ahead(seed=len(digests))):  # the first also loads the kernels, which can wait
                gc.collect()  # or the last model would count towards the peak
                torch.manual_seed(0)
                digests.append(variant(pace, choice))
            assert digests[-1] == digests[-2], f"{variant.__name__}({choice}) gives other bits ahead of the GPU"
        return {"digests": digests, "peak_live_bytes": torch.cuda.max_memory_allocated()}

    return run


class MirrorRank:
    """A second rank, whose shards equal this one's. With only one, FSDP skips its sharding and its side streams.

    As NCCL's do, the collectives run on the current stream, and change no tensor's version.
    """

    def __init__(self):
        from torch.testing._internal.distributed import fake_pg

        if not distributed.is_initialized():
            distributed.init_process_group("fake", store=fake_pg.FakeStore(), rank=0, world_size=2)
        distributed.all_gather_into_tensor, distributed.reduce_scatter_tensor = self.gather, self.scatter
        self.gathered_on, self.scattered_on = set(), set()

    def gather(self, output_tensor, input_tensor, *_, **__):
        self.gathered_on.add(torch.cuda.current_stream())
        torch.cuda._sleep(MILLISECOND)
        for half in output_tensor.data.chunk(2):
            half.copy_(input_tensor.data)

    def scatter(self, output, input, *_, **__):
        self.scattered_on.add(torch.cuda.current_stream())
        torch.cuda._sleep(MILLISECOND)
        torch.add(*input.data.chunk(2), out=output.data)

    def check(self):
        default = {torch.cuda.default_stream()}
        assert self.gathered_on - default and self.scattered_on - default, "no collective ran on a side stream"


@program
def fsdp(pace, offloads):
    from torch.distributed.fsdp import BackwardPrefetch, CPUOffload, FullyShardedDataParallel
    from torch.distributed.fsdp.wrap import ModuleWrapPolicy

    mirror = MirrorRank()
    model = FullyShardedDataParallel(
        new_model(pace),
        auto_wrap_policy=ModuleWrapPolicy([Block]),
        cpu_offload=CPUOffload(offload_params=offloads),
        backward_prefetch=BackwardPrefetch.BACKWARD_PRE,
        forward_prefetch=True,
        limit_all_gathers=False,  # it would make the host wait
        device_id=torch.device("cuda", 0),
    )
    digest = train(model, batches("cuda"), pace)
    mirror.check()
    return digest


@program
def fsdp2(pace, offloads):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard

    mirror, model = MirrorRank(), new_model(pace)
    mesh, policy = init_device_mesh("cuda", (2,)), CPUOffloadPolicy() if offloads else OffloadPolicy()
    for module in [*model, model]:
        fully_shard(module, mesh=mesh, offload_policy=policy)
    for block, following in zip(model, list(model)[1:], strict=False):
        block.set_modules_to_forward_prefetch([following])
    digest = train(model, batches("cuda"), pace)
    mirror.check()
    return digest


class Uploader:
    """Copies to the card on a side stream, for use on the default one.

    PyTorch allows two ways to keep the side stream from reusing the memory too soon: to declare the use with
    `record_stream`, or to make the side stream wait before it next allocates.
    """

    def __init__(self, declares):
        self.declares, self.main, self.side = declares, torch.cuda.default_stream(), torch.cuda.Stream()

    def start(self, pinned):
        if not self.declares:
            self.side.wait_stream(self.main)
        with torch.cuda.stream(self.side):
            torch.cuda._sleep(2 * MILLISECOND)  # the pinned tensor is freed before it has been read
            return pinned.to("cuda", non_blocking=True), self.side.record_event()

    def finish(self, tensor, arrived):
        self.main.wait_event(arrived)
        if self.declares:
            tensor.record_stream(self.main)
        return tensor


@program
def offloaded_activations(pace, declares):
    uploader, leaving = Uploader(declares), collections.deque()
    main, side = uploader.main, uploader.side

    def pack(tensor):
        if len(tensor) == WIDTH:
            return tensor
        side.wait_stream(main)
        with torch.cuda.stream(side):
            torch.cuda._sleep(2 * MILLISECOND)
            pinned = torch.empty(tensor.shape, pin_memory=True).copy_(tensor.detach(), non_blocking=True)
        if declares:
            tensor.record_stream(side)
        else:
            leaving.append((tensor.detach(), side.record_event()))
            if len(leaving) > 2:
                main.wait_event(leaving.popleft()[1])
        return pinned

    def unpack(tensor):
        return tensor if len(tensor) == WIDTH else uploader.finish(*uploader.start(tensor))

    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        return train(new_model(pace), batches("cuda"), pace)


@program
def prefetching_loader(pace, declares):
    uploader, arriving = Uploader(declares), collections.deque()

    def prefetched(loader):
        for batch in loader:
            assert batch.is_pinned()
            arriving.append(uploader.start(batch))
            if len(arriving) > 1:
                yield uploader.finish(*arriving.popleft())
        yield uploader.finish(*arriving.popleft())

    loader = torch.utils.data.DataLoader(list(batches("cpu")), batch_size=None, pin_memory=True)
    return train(new_model(pace), prefetched(loader), pace)
