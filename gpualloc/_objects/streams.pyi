from typing import final

@final
class StreamRef: ...

@final
class StreamCache: ...
