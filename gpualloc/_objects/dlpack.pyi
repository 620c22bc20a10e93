def export(
    owner: object,
    address: int,
    shape: tuple[int, ...],
    item_type: tuple[int, int],
    device: tuple[int, int],
    *,
    versioned: bool,
    copied: bool,
) -> object: ...
