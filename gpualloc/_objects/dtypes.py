"""The types of an Array's items."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import numpy

_DLPACK_CODES = {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}
_DLPACK_BFLOAT = 4


class BFloat16:
    """Stands in for the dtype that NumPy lacks. Equal to "bfloat16", and to the dtype of ml_dtypes."""

    name = "bfloat16"
    itemsize = alignment = 2

    def __eq__(self, other: object) -> bool:
        return _name_of(other) == self.name

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return self.name


def _name_of(dtype: object) -> str:
    return getattr(dtype, "__name__", None) or str(dtype).removeprefix("torch.")


def parse_dtype(dtype: Any) -> "numpy.dtype[Any] | BFloat16":
    import numpy

    if dtype is None:
        raise TypeError("dtype cannot be None")
    if not isinstance(dtype, numpy.dtype) or dtype.kind == "V":  # naming a NumPy dtype is slow
        if _name_of(dtype) == BFloat16.name:
            return BFloat16()
        if type(dtype).__module__ == "torch":
            dtype = _name_of(dtype)
    parsed: numpy.dtype[Any] = numpy.dtype(dtype)
    if parsed.hasobject or parsed.itemsize == 0 or parsed.subdtype is not None:
        raise TypeError(f"an Array's items are plain bytes of a fixed size, which {parsed!r} is not")
    return parsed


def dlpack_type(dtype: "numpy.dtype[Any] | BFloat16") -> tuple[int, int]:
    """The type code and the bits."""
    if isinstance(dtype, BFloat16):
        return _DLPACK_BFLOAT, 16
    if dtype.kind not in _DLPACK_CODES or not dtype.isnative or dtype.char in "gG":  # long doubles are not IEEE's
        raise BufferError(f"DLPack cannot describe {dtype!r}")
    return _DLPACK_CODES[dtype.kind], 8 * dtype.itemsize
