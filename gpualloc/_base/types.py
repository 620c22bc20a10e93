"""The kinds of argument that many calls share."""

from typing import Literal, Protocol, SupportsIndex, get_args


class HasCudaStream(Protocol):
    def __cuda_stream__(self) -> tuple[int, int]: ...


StreamLike = SupportsIndex | HasCudaStream
Kind = Literal["device", "pinned", "managed"]
Backing = Literal["paged", "slab", "exact"]
KINDS: tuple[str, ...] = get_args(Kind)  # in the order of the driver table's MemoryKind
BACKINGS: tuple[str, ...] = get_args(Backing)  # and of the engine's BackingKind
