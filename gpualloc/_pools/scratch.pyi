from typing import SupportsIndex

from gpualloc._base.types import StreamLike
from gpualloc._core import Pool
from gpualloc._objects.buffer import Buffer

def scratch(nbytes: SupportsIndex, stream: StreamLike | None = None, pool: Pool | None = None) -> Buffer: ...
