"""A worker whose blocks have tags, sleep, wake and spill, on a pool that gives idle memory back."""

import contextlib
import warnings

from support import MIB

from gpualloc import OutOfMemoryError
from stress.steps import weighted
from stress.verdicts import require
from stress.worker import Worker

SHARED_TAGS = ("weights", "cache")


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
    )
