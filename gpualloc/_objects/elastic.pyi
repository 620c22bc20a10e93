from typing import final

@final
class Tag:
    def __init__(self, *args: object, **kwargs: object) -> None: ...  # always raises
    def __enter__(self) -> None: ...
    def __exit__(self, *exception: object) -> None: ...
