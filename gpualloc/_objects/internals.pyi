from typing import final

from gpualloc._objects.buffer import Internals

KINDS: tuple[str, ...]
BACKINGS: tuple[str, ...]

@final
class PoolInternals(Internals): ...

@final
class StackInternals(Internals): ...
