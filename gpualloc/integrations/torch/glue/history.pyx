# PyTorch's memory history, its trace trackers and its snapshots.
# The pool does not say when it maps or unmaps pages. So the history remembers the segments that it last told of, and
# tells the difference when a block falls outside them, after a trim, and at a snapshot. PyTorch's viewer depends on
# this: it undoes the events one by one from the snapshot's segments, and must find a segment under every block.


cdef extern from * nogil:
    """
    #include <memory>

    using SharedNote = std::shared_ptr<void>;
    """
    cppclass SharedNote:
        SharedNote()
        SharedNote(void* note, void (*drop)(void*) noexcept nogil)
        void* get()

ctypedef pair[Event, SharedNote] Kept
ctypedef deque[Kept] Ring

# Taken before any ledger's or pool's lock, and never held while waiting for the GIL. It guards all that follows.
cdef pthread_mutex_t history_mutex
cdef const Witness* the_witness = NULL
cdef HistorySettings history
cdef bint is_tracked = False
# Never destroyed, because PyTorch frees tensors from its static destructors.
cdef vector[Ring]* rings = new vector[Ring](MAX_DEVICES + 1)    # the last is for annotations
cdef vector[Segments]* told = new vector[Segments](MAX_DEVICES)
cdef ordered_map[uintptr_t, SharedNote]* live_notes = new ordered_map[uintptr_t, SharedNote]()


cdef void lock_history() noexcept nogil:
    pthread_mutex_lock(&history_mutex)


cdef void unlock_history() noexcept nogil:
    pthread_mutex_unlock(&history_mutex)


cdef public void ga_torch_record_history(const Witness* witness, HistorySettings settings) noexcept nogil:
    global history
    cdef size_t number
    lock_history()
    history = settings
    history.most_events = max(settings.most_events, <size_t>1)
    if not settings.is_on:
        history.stacks = NO_STACKS
    for number in range(rings.size()):
        shorten(&rings[0][number], history.most_events if settings.is_on and not settings.clears else 0)
    update_watcher(witness)
    unlock_history()


cdef public void ga_torch_start_tracking(const Witness* witness) noexcept nogil:
    global is_tracked
    lock_history()
    is_tracked = True
    update_watcher(witness)
    unlock_history()


cdef void update_watcher(const Witness* witness) noexcept nogil:
    global the_witness
    cdef Ledger* ledger = newest_ledger()
    cdef bint is_wanted = history.is_on or is_tracked, is_starting = is_wanted and not is_watched()
    cdef vector[Piece] pieces
    the_witness = witness
    store_pointer(&watcher, witness if is_wanted else NULL)
    while is_starting and ledger != NULL:
        pieces.clear()
        lay_out(ledger, 0, &pieces)
        told[0][ledger.device] = segments_of(pieces)
        ledger = ledger.older


cdef SharedNote take_note(Stacks least) noexcept nogil:
    """With a stack if the history keeps at least those."""
    lock_history()
    cdef bint with_stack = <int>history.stacks >= <int>least
    cdef const Witness* witness = the_witness
    unlock_history()
    return SharedNote(witness.take_note(with_stack), witness.drop_note)


cdef void note_allocation(Ledger* ledger, const Entry* entry) noexcept nogil:
    """This and the next two: only once it has been watched, and with no lock held. The block is in its ledger."""
    cdef SharedNote note = take_note(OF_LIVE_BLOCKS)
    cdef uintptr_t address = <uintptr_t>entry.block.ptr
    lock_history()
    if not covers(&told[0][ledger.device], address, address + entry.block.nbytes):
        refresh_segments(ledger, note)
    if history.stacks != NO_STACKS:
        live_notes[0][address] = note
    tell(ALLOC, ledger.device, address, entry.block.nbytes, entry, note)
    unlock_history()


cdef void note_free(Ledger* ledger, const Entry* entry) noexcept nogil:
    """It is complete at once, since the pool may hand the range to any stream that it orders after the last use."""
    cdef SharedNote note = take_note(OF_EVERYTHING)
    cdef uintptr_t address = <uintptr_t>entry.block.ptr
    lock_history()
    found = live_notes.find(address)
    if found != live_notes.end():
        if history.stacks != OF_EVERYTHING:     # PyTorch then shows where the block was allocated
            note = dereference(found).second
        live_notes.erase(found)
    tell(FREE_REQUESTED, ledger.device, address, entry.block.nbytes, entry, note)
    tell(FREE_COMPLETED, ledger.device, address, entry.block.nbytes, entry, note)
    unlock_history()


cdef void note_trim(Ledger* ledger) noexcept nogil:
    cdef SharedNote note = take_note(OF_EVERYTHING)
    lock_history()
    refresh_segments(ledger, note)
    unlock_history()


cdef public void ga_torch_note_failure(size_t nbytes, int device, void* stream, size_t free_bytes) noexcept nogil:
    if not is_watched() or not is_device(device):
        return
    cdef SharedNote note = take_note(OF_ALLOCATIONS)
    cdef Entry request
    request.stream, request.space = stream, 0
    lock_history()
    tell(OOM, device, free_bytes, nbytes, &request, note)
    unlock_history()


cdef public void ga_torch_annotate(int device, void* note) noexcept nogil:
    """Only after `record_history`."""
    lock_history()
    keep(&rings.back(), Event(ANNOTATION, device, 0, 0, NULL, 0, now(), note, False),
         SharedNote(note, the_witness.drop_note))
    unlock_history()


cdef public void ga_torch_annotate_block(void* ptr, void* note) noexcept nogil:
    cdef SharedNote shared = SharedNote(note, the_witness.drop_note)
    cdef Entry entry
    cdef Ledger* ledger = lock_owner(ptr, &entry)
    if ledger != NULL:
        unlock_ledger(ledger)
        lock_history()
        tell(ANNOTATE, ledger.device, <uintptr_t>ptr, entry.block.nbytes, &entry, shared)
        unlock_history()


cdef public void ga_torch_show_note(const void* inside, void* self,
                                    void (*show)(void* self, void* note) noexcept nogil) noexcept nogil:
    cdef Entry entry
    lock_history()
    found = live_notes.upper_bound(<uintptr_t>inside)
    if found != live_notes.begin() and find_entry(<void*>dereference(predecrement(found)).first, &entry):
        if <uintptr_t>inside - <uintptr_t>entry.block.ptr < entry.block.nbytes:
            show(self, dereference(found).second.get())
    unlock_history()


cdef public Outcome ga_torch_snapshot(uint64_t space, cbool with_events, Reader reader) noexcept nogil:
    cdef int status = OK
    cdef Ledger* ledger = newest_ledger()
    lock_history()
    while ledger != NULL and status == OK:
        status = show_device(ledger, space, with_events, reader)
        ledger = ledger.older
    if with_events:
        show_events(&rings.back(), vector[uintptr_t](), reader)
    unlock_history()
    return DONE if status == OK else fail_with_status(status)


cdef int show_device(Ledger* ledger, uint64_t space, bint with_events, Reader reader) noexcept nogil:
    cdef vector[Piece] pieces
    cdef Piece piece
    cdef vector[uintptr_t] starts
    cdef size_t live_bytes = 0
    cdef int status = lay_out(ledger, space, &pieces)
    if status != OK:
        return status
    if is_watched() and space == 0:
        tell_segments(ledger.device, pieces, SharedNote())
    for piece in pieces:
        found = live_notes.find(piece.address)
        if piece.requested != 0 and found != live_notes.end():
            piece.note = dereference(found).second.get()
        if piece.starts_segment:
            starts.push_back(piece.address)
        live_bytes += piece.requested
        reader.piece(reader.self, &piece)
    if with_events:
        show_events(&rings[0][ledger.device], starts, reader)
    if is_watched() and not pieces.empty():     # marks this moment in later snapshots
        tell(SNAPSHOT, ledger.device, 0, live_bytes, NULL, SharedNote())
    return OK


cdef void show_events(Ring* ring, vector[uintptr_t] starts, Reader reader) noexcept nogil:
    """A private pool cuts a segment with no event, and the viewer undoes a map within one: so maps are cut too."""
    cdef size_t position
    cdef Event event, part
    cdef vector[uintptr_t].iterator start
    for position in range(ring.size()):
        event = ring[0][position].first
        start = starts.end()
        if event.action == SEGMENT_MAP:
            start = upper_bound(starts.begin(), starts.end(), event.address)
        while start != starts.end() and dereference(start) < event.address + event.nbytes:
            part = event
            part.nbytes = dereference(start) - event.address
            reader.event(reader.self, &part)
            event.address += part.nbytes
            event.nbytes -= part.nbytes
            start += 1
        reader.event(reader.self, &event)


cdef long long now() noexcept nogil:
    cdef timespec time
    clock_gettime(CLOCK_REALTIME, &time)
    return <long long>time.tv_sec * 1_000_000 + time.tv_nsec // 1000


cdef void tell(Action action, int device, uintptr_t address, size_t nbytes, const Entry* entry,
               SharedNote note) noexcept nogil:
    cdef bint shows_stack = <int>history.stacks >= <int>OF_ALLOCATIONS
    cdef Event event = Event(action, device, address, nbytes, NULL, 0, now(), note.get(), shows_stack)
    if entry != NULL:
        event.stream, event.space = entry.stream, entry.space
    if is_tracked:
        the_witness.track(&event)
    keep(&rings[0][device], event, note)


cdef void keep(Ring* ring, Event event, SharedNote note) noexcept nogil:
    if history.is_on and not (history.skipped >> <int>event.action) & 1:
        ring.push_back(Kept(event, note))
        shorten(ring, history.most_events)


cdef void shorten(Ring* ring, size_t length) noexcept nogil:
    while ring.size() > length:
        ring.pop_front()


cdef void refresh_segments(Ledger* ledger, SharedNote note) noexcept nogil:
    cdef vector[Piece] pieces
    if lay_out(ledger, 0, &pieces) == OK:
        tell_segments(ledger.device, pieces, note)


cdef void tell_segments(int device, vector[Piece]& pieces, SharedNote note) noexcept nogil:
    cdef Segments present = segments_of(pieces)
    tell_difference(SEGMENT_UNMAP, device, &told[0][device], &present, note)
    tell_difference(SEGMENT_MAP, device, &present, &told[0][device], note)
    told[0][device].swap(present)


cdef void tell_difference(Action action, int device, Segments* these, Segments* without,
                          SharedNote note) noexcept nogil:
    cdef pair[uintptr_t, uintptr_t] segment
    cdef uintptr_t start, stop
    for segment in these[0]:
        start = segment.second
        while start < segment.first:
            other = without.upper_bound(start)
            stop = segment.first if other == without.end() else min(dereference(other).second, segment.first)
            if start < stop:
                tell(action, device, start, stop - start, NULL, note)
            start = segment.first if other == without.end() else dereference(other).first


cdef Segments segments_of(vector[Piece]& pieces) noexcept nogil:
    """Those that adjoin are one, whichever pools they are of."""
    cdef Segments segments
    cdef uintptr_t start = 0, end = 0
    cdef size_t position
    for position in range(pieces.size()):
        if pieces[position].address != end:
            start = pieces[position].address
        end = pieces[position].address + pieces[position].size
        if position + 1 == pieces.size() or pieces[position + 1].address != end:
            segments[end] = start
    return segments


cdef bint covers(Segments* segments, uintptr_t start, uintptr_t end) noexcept nogil:
    found = segments.upper_bound(start)
    return found != segments.end() and dereference(found).second <= start and end <= dereference(found).first


pthread_mutex_init(&history_mutex, NULL)
# After the ledgers' and the pools', so that a fork takes this lock first.
pthread_atfork(lock_history, unlock_history, unlock_history)

cdef const Witness* watcher         # NULL while there is neither a history nor a tracker


cdef inline bint is_watched() noexcept nogil:
    return load_pointer(&watcher) != NULL
