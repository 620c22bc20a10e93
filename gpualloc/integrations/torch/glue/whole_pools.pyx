# What PyTorch asks of its pools as a whole.


cdef public Outcome ga_torch_trim() noexcept with gil:
    try:
        _pools.trim()
    except BaseException as error:
        return fail(error)
    cdef Ledger* ledger = newest_ledger()
    while ledger != NULL:
        catch_up(ledger)
        if is_watched():
            with nogil:
                note_trim(ledger)
        ledger = ledger.older
    return DONE


cdef public Outcome ga_torch_grant_peer(int device, int peer) noexcept with gil:
    try:
        _pools.grant_peer(device, peer)
    except BaseException as error:
        return fail(error)
    return DONE


cdef public Outcome ga_torch_set_caching(cbool is_on) noexcept with gil:
    try:
        _pools.set_caching(is_on)
    except BaseException as error:
        return fail(error)
    finally:
        forget_sources()
    return DONE
