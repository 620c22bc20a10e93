"""How a run fails, and what must hold when it ends."""

from support import eventually


class StressError(AssertionError):
    pass


def require(condition, message):
    if not condition:
        raise StressError(message)


def require_right_bytes(work):
    wrong = work.mismatches()
    require(wrong == 0, f"{wrong} wrong bytes")


def require_sound(pool, limit):
    pool.check()
    stats = pool.stats()
    unused = stats.idle_bytes + stats.pending_bytes + stats.graph_bytes
    require(stats.live_bytes + unused - stats.host_bytes <= stats.reserved_bytes <= limit, f"impossible: {stats}")
    return stats


def require_all_returned(pool, limit):
    pool.check()
    eventually(lambda: pool.stats().graph_bytes == 0)
    pool.trim()
    stats = pool.stats()
    require(
        stats.live_blocks == stats.live_bytes == stats.reserved_bytes == stats.host_bytes == 0,
        f"memory was leaked: {stats}",
    )
    require(stats.peak_reserved_bytes <= limit, f"the limit of {limit} was passed: {stats}")
