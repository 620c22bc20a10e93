from collections.abc import Callable
from typing import Any, final

from gpualloc import OutOfMemoryError, Pool

@final
class Allocator:
    def __init__(
        self, cuda: Any, translate: Callable[[OutOfMemoryError], BaseException], pool_of: Callable[[int], Pool]
    ) -> None: ...
    @property
    def fills_fields(self) -> bool: ...
    def malloc(self, size: int) -> Any: ...
