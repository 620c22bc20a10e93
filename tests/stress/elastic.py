"""A worker whose blocks have tags, sleep, wake and spill, on a pool that gives idle memory back.

Pages also move under the other threads' work and beside their captures, with a driver call failing now and then.
"""

import contextlib
import threading
import warnings
from types import SimpleNamespace

from support import MIB

from gpualloc import DriverError, OutOfMemoryError, SimulatedDevice
from stress.steps import weighted
from stress.verdicts import require
from stress.worker import Worker

SHARED_TAGS = ("weights", "cache")
one_failure_at_a_time = threading.Lock()


def named(block):
    """One of Python's or of C's."""
    interface = {"data": (block.span.ptr, False), "shape": (block.span.nbytes,), "typestr": "|u1"}
    return SimpleNamespace(__cuda_array_interface__=interface)


class ElasticWorker(Worker):
    def __init__(self, run, number, seed):
        super().__init__(run, number, seed)
        warnings.filterwarnings("ignore", "gpualloc (has spilled|has allocated under|found nothing)")
        self.own_tag, self.tag = f"worker {number}", None
        for name in (*SHARED_TAGS, self.own_tag):
            run.pool.tag(name)

    def obtain(self, nbytes, lane, on_stack=False):
        name = self.tag or self.pick((None, *SHARED_TAGS))
        with self.run.pool.tag(name) if name else contextlib.nullcontext():
            return super().obtain(nbytes, lane, on_stack)

    def obtain_private(self, nbytes):
        """A stamped block of a tag that no other thread launches work on."""
        self.tag = self.own_tag
        block, self.tag = self.obtain(nbytes, self.lane), None
        if block:
            self.stamp(block)
        return block

    def wake(self, *tags):
        try:
            self.run.pool.wake(*tags)
        except OutOfMemoryError:
            self.counts["refused wakes"] += 1
            return False
        self.count("wakes")
        return True

    def sleep_shared(self):
        """Later steps then run kernels on sleeping memory, and allocate and free around it."""
        tags = self.pick(((), SHARED_TAGS[:1], SHARED_TAGS))
        with self.run.no_capture, self.run.gate.closed():
            self.count("sleeps")
            self.run.pool.sleep(*tags)
            for tag in tags or [None]:
                require(self.run.pool.stats(tag).reserved_bytes == 0, f"{tag} sleeps, but is on the card")

    def wake_shared(self):
        with self.run.no_capture, self.run.gate.closed():
            if self.wake():
                require(self.run.pool.stats().host_bytes == 0, "the pool is awake, but is on the host")

    def nap_beside_the_others(self):
        with self.run.no_capture, self.run.gate.passing(self.number):
            blocks = [block for _ in range(3) if (block := self.obtain_private(self.any_size()))]
            self.count("sleeps")
            self.run.pool.sleep(self.own_tag)
            self.wake(self.own_tag)
            for block in blocks:
                self.finish(block)

    @contextlib.contextmanager
    def amid_trouble(self):
        """Whatever refuses the call, no byte may be lost."""
        device = self.run.device
        with self.run.gate.passing(self.number), contextlib.ExitStack() as armed:
            if isinstance(device, SimulatedDevice) and self.chance(0.4):
                armed.enter_context(one_failure_at_a_time)
                device._fail_only_this_thread()
                device._fail_with(self.pick((2, 999)))
                device.fail_call(int(2 ** self.random.uniform(0, 7)))
                armed.callback(device.fail_call, None)
            try:
                yield
            except (DriverError, OutOfMemoryError):
                self.counts["failed moves"] += 1
            except RuntimeError as error:
                require("being captured" in str(error), error)

    def some_blocks(self):
        return [named(block) for block in self.blocks if self.chance(0.5)]

    def move_under_the_others(self):
        things = self.pick(((), SHARED_TAGS[:1], (self.some_blocks(),), (self.some_blocks(), SHARED_TAGS[1])))
        with self.amid_trouble():
            self.count("moves under work")
            self.run.pool.sleep(*things)
        with self.amid_trouble():
            self.run.pool.wake(*self.pick(((), things)))

    def drop_a_block(self):
        if self.blocks:
            with self.run.nothing_dropped:
                self.drop_the_largest()

    def drop_the_largest(self):
        """Its neighbours, which may be any thread's, keep their bytes."""
        block, is_awake = max(self.blocks, key=lambda block: block.span.nbytes), False
        self.blocks.remove(block)
        self.live_bytes -= block.span.nbytes
        with self.amid_trouble():
            self.counts["bytes dropped by name"] += self.run.pool.sleep(named(block), keep=False)
            if self.chance(0.7):
                self.run.pool.wake(named(block))
                is_awake = True
        with self.run.gate.passing(self.number):
            if is_awake:
                self.stamp(block)
                self.verify(block)
            self.free(block, may_forget=False)

    def park(self):
        """Not on a GPU, where a thread that is held may keep the GIL that this one needs to go on."""
        if not isinstance(self.run.device, SimulatedDevice):
            return
        with self.amid_trouble():
            try:
                self.counts["parkings"] += self.run.pool._park(0.05) is not None
                self.run.pool._unpark(self.chance(0.5))
            finally:
                with contextlib.suppress(DriverError):
                    self.run.pool._unpark(True)

    def drop(self):
        with self.run.no_capture, self.run.gate.closed():
            if dropped := self.obtain_private(self.any_size()):
                self.count("drops")
                self.run.pool.sleep(self.own_tag, keep=False)
                if newcomer := self.obtain_private(self.any_size()):
                    self.finish(newcomer)
                if self.chance(0.5) and self.wake(self.own_tag):
                    self.stamp(dropped)
                    self.verify(dropped)
                self.free(dropped, may_forget=False)

    def spike(self):
        with self.run.gate.passing(self.number):
            room = max(self.run.limit - self.run.pool.stats().live_bytes, 0)
            if block := self.obtain(room + self.random.randrange(MIB, 6 * MIB), self.lane):
                self.counts["spikes on the host"] += self.run.pool.stats().host_bytes > 0
                self.stamp(block)
                self.take_steps(8)
                self.finish(block)

    def release_unneeded(self):
        with self.run.gate.passing(self.number):
            self.count("releases")
            self.run.pool._release_unneeded(self.run.pool._sample()[1], self.chance(0.7))

    EVENTS = Worker.EVENTS + weighted(
        {sleep_shared: 4, wake_shared: 12, nap_beside_the_others: 8, drop: 5, spike: 8, release_unneeded: 8}
        | {move_under_the_others: 12, drop_a_block: 8, park: 8}
    )
