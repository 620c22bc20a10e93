from typing import Any, final

@final
class StreamRef: ...

@final
class StreamCache: ...

any_stream: Any  # to give wherever a stream is asked for
