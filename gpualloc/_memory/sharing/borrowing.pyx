# The receiver's side: opening and closing, and a thread for each lender that hears of recalled pages and of its end.

cdef extern from "<sys/socket.h>" nogil:
    enum:
        SHUT_RDWR
    int shutdown(int descriptor, int how)

cdef struct Asker:                  # one opening that is under way
    Lender* lender
    uint64_t loan
    double patience                 # in seconds, for each answer
    bint is_legacy                  # or else it is Python's, which a signal interrupts

cdef double PATIENCE = 60
cdef Lender* lenders = NULL         # these two are under `mirrors_mutex`
cdef uint64_t openings_made = <uint64_t>1 << 60     # far from the serials of offers


cdef struct Visit:                  # a change to the mirrors
    Scope scope
    bint has_entered
    const Gate* gate


cdef void mirrors_enter(Lender* lender, Visit* visit) noexcept nogil:
    """It cannot fail: pages outlive their context, and are then given back without it."""
    visit.gate = lender.context.driver.gate(&lender.context)
    if visit.gate != NULL:          # a process that has been put to sleep still lets go of recalled pages
        visit.gate.exempt(1)
    pthread_mutex_lock(&mirrors_mutex)
    visit.has_entered = lender.context.driver.enter(&lender.context, &visit.scope) == DRIVER_OK


cdef void mirrors_leave(Lender* lender, Visit* visit) noexcept nogil:
    if visit.has_entered:
        lender.context.driver.leave(&lender.context, &visit.scope)
    pthread_mutex_unlock(&mirrors_mutex)
    if visit.gate != NULL:
        visit.gate.exempt(-1)


cdef bint visit_to_sweep(Lender* lender, Sweep asked) noexcept nogil:
    """False if the driver has refused something."""
    cdef Visit visit
    mirrors_enter(lender, &visit)
    sweep(lender, asked)
    cdef bint is_done = not lender.needs_sweep
    mirrors_leave(lender, &visit)
    return is_done


cdef Outcome ask(Asker* asker, Message* message, int* descriptor) noexcept nogil:
    cdef Channel* channel = &asker.lender.questions
    channel.asked += 1
    message.number = channel.asked
    cdef Outcome outcome = channel_send(channel, message)
    if outcome.refusal == ACCEPTED:
        outcome.refusal = await_answer(channel, message, descriptor, asker.patience, not asker.is_legacy)
    return outcome if outcome.refusal != ACCEPTED else refused(message.outcome.refusal, message.outcome.code)


cdef Outcome ask_about(Asker* asker, Kind kind, uintptr_t address, Message* message, int* descriptor) noexcept nogil:
    message_start(message, kind, asker.loan)
    message.address = address
    return ask(asker, message, descriptor)


cdef Outcome fetch(Asker* asker, Mirror* mirror, ExportedPage* page, uintptr_t address) noexcept nogil:
    """Unless the mirror has it. `address` is in the page and in the loan."""
    cdef Message message
    cdef Visit visit
    cdef int descriptor
    pthread_mutex_lock(&mirrors_mutex)
    cdef bint has_it = mirror_has(mirror, page)
    pthread_mutex_unlock(&mirrors_mutex)
    cdef Outcome outcome = FINE if has_it else ask_about(asker, FETCH, address, &message, &descriptor)
    if has_it or outcome.refusal != ACCEPTED:
        return outcome
    if descriptor < 0:
        return refused(NO_RESOURCES, errno.EMFILE)
    mirrors_enter(asker.lender, &visit)
    outcome = mirror_add(asker.lender, mirror, page, descriptor)
    mirrors_leave(asker.lender, &visit)
    close(descriptor)
    return outcome


cdef Outcome place(Opening* opening, Message* opened, Mirror** mirror) noexcept nogil:
    global openings_made
    cdef Lender* lender = opening.lender
    cdef Visit visit
    mirrors_enter(lender, &visit)
    cdef Outcome outcome = mirror_for(lender, opened.pages[0].address, opened.pages_end, mirror)
    if outcome.refusal == ACCEPTED:
        opening.address, opening.nbytes = mirrored(mirror[0], opened.address), opened.nbytes
        openings_made += 1
        opening.serial = openings_made
        opening_list(opening, mirror[0])
    mirrors_leave(lender, &visit)
    return outcome


cdef Outcome map_loan(Asker* asker, Handle* handle, Opening* opening) noexcept nogil:
    cdef Message message
    cdef Mirror* mirror = NULL
    cdef int none
    message_start(&message, OPEN, asker.loan)
    message.handle, message.is_brief = handle[0], asker.is_legacy
    cdef Outcome outcome = ask(asker, &message, &none)
    if outcome.refusal == ACCEPTED:
        outcome = place(opening, &message, &mirror)
    cdef uintptr_t address = message.address, end = message.pages_end
    cdef bint is_brief = message.is_brief
    cdef size_t position = 0
    while outcome.refusal == ACCEPTED and address < end:
        if position == message.count:
            outcome, position = ask_about(asker, LIST, address, &message, &none), 0
        else:
            outcome = fetch(asker, mirror, &message.pages[position], address)
            address = message.pages[position].address + message.pages[position].size
            position += 1
    opening.is_usable = outcome.refusal == ACCEPTED
    if opening.is_usable and is_brief and channel_tell(&asker.lender.questions, CLOSE, asker.loan, False):
        opening.loan = 0
    return outcome


cdef bint await_work(Context* context) noexcept nogil:
    """For all that is queued in the context. False during a capture, which that would break."""
    cdef const Driver* driver = context.driver
    cdef void* event = NULL
    cdef Scope scope
    cdef int code = driver.enter(context, &scope) and driver.enter(context, &scope)  # or one failure defers the close
    if code != DRIVER_OK:
        return not driver.is_alive(context)
    if not watch_enter(context):
        driver.leave(context, &scope)
        return False
    code = driver.event_create(context, &event) or driver.event_record_context(context, event)
    watch_leave()
    code = code or driver.event_synchronize(context, event)
    if code != DRIVER_OK and not is_for_a_capture(code):    # a driver before CUDA 12.5 has no such event
        code = driver.synchronize(context)
    if event != NULL and driver.event_destroy(context, event) != DRIVER_OK:
        driver.event_destroy(context, event)
    driver.leave(context, &scope)
    return not is_for_a_capture(code)       # after any other failure, nothing more will run


cdef inline bint is_for_a_capture(int code) noexcept nogil:
    return DRIVER_CAPTURE_UNSUPPORTED <= code <= DRIVER_CAPTURE_IMPLICIT


cdef bint is_known_stale(Opening* opening) noexcept nogil:
    cdef Asker asker = Asker(opening.lender, 0, ACKNOWLEDGED_WITHIN, True)
    cdef Message message
    cdef int none
    message_start(&message, CHECK, 0)
    message.handle.key = opening.key
    pthread_mutex_lock(&opening.lender.asking)
    cdef bint is_stale = not opening.lender.questions.is_behind and ask(&asker, &message, &none).refusal == STALE
    pthread_mutex_unlock(&opening.lender.asking)
    return is_stale


cdef bint try_close(Opening* opening) noexcept nogil:
    """Waits for the work that may still use the memory, as the driver does. But not if the lender has taken that of a
    brief loan back already: MPI closes one for each new array, and would stall."""
    cdef Lender* lender = opening.lender
    if opening.is_usable and (opening.loan != 0 or not is_known_stale(opening)) and not await_work(&lender.context):
        return False
    pthread_mutex_lock(&mirrors_mutex)
    opening_unlist(opening)
    lender.needs_sweep |= lender.is_gone or not opening.is_usable
    opening.is_usable = False
    pthread_mutex_unlock(&mirrors_mutex)
    cdef Sweep own_pages = Sweep(opening.address, opening.address + opening.nbytes, 0, True)
    if opening.unmaps and not visit_to_sweep(lender, own_pages):
        visit_to_sweep(lender, own_pages)
    pthread_mutex_lock(&lender.asking)
    cdef bint is_told = opening.loan == 0 or channel_tell(&lender.questions, CLOSE, opening.loan, True)
    pthread_mutex_unlock(&lender.asking)
    return is_told


cdef void opening_close(Opening* opening) noexcept nogil:
    """If that cannot be done now, the lender's thread sees to it."""
    cdef Lender* lender = opening.lender
    if lender.forks != fork_count():
        return
    cdef bint is_closed = try_close(opening)
    pthread_mutex_lock(&mirrors_mutex)
    if is_closed:
        lender.users -= 1
        free(opening)
    else:
        opening.next_closing, lender.closing = lender.closing, opening
    pthread_mutex_unlock(&mirrors_mutex)


cdef bint tend(Lender* lender, uint64_t recalled, bint has_gone) noexcept nogil:
    """False once nothing is left of the lender, which has then been unlisted."""
    cdef Lender** link = &lenders
    cdef Opening* opening
    pthread_mutex_lock(&mirrors_mutex)
    lender.needs_sweep |= recalled != 0 or has_gone != lender.is_gone
    lender.is_gone = has_gone
    cdef bint is_due = lender.needs_sweep
    cdef Opening* closing = lender.closing
    lender.closing = NULL
    pthread_mutex_unlock(&mirrors_mutex)
    if is_due:
        visit_to_sweep(lender, Sweep(0, SIZE_MAX, recalled, has_gone or lender.may_miss_recalls))
    while closing != NULL:
        opening, closing = closing, closing.next_closing
        opening_close(opening)
    pthread_mutex_lock(&mirrors_mutex)
    cdef bint is_needed = lender.users > 0 or lender.mirrors != NULL
    if not is_needed:
        while link[0] != lender:
            link = &link[0].next
        link[0] = lender.next
    pthread_mutex_unlock(&mirrors_mutex)
    return is_needed


cdef void* hear_recalls(void* heard) noexcept nogil:
    cdef Lender* lender = <Lender*>heard
    cdef Message message
    cdef Refusal refusal = ACCEPTED
    cdef bint is_needed = True
    cdef int none
    while is_needed:
        if refusal == GONE:
            usleep(1000 * TICK_MILLISECONDS)
        else:
            refusal = channel_receive(&lender.recalls, &message, &none, TICK_MILLISECONDS)
        if not work_begin():
            return NULL
        if not lender.context.driver.is_alive(&lender.context):     # which closes its handles, as with the driver's
            shutdown(lender.questions.socket, SHUT_RDWR)
        lender.may_miss_recalls = refusal == ACCEPTED and message.number == 0
        is_needed = tend(lender, message.loan if refusal == ACCEPTED else 0, refusal == GONE)
        work_end()
        if refusal == ACCEPTED and message.number != 0:
            channel_send(&lender.recalls, &message)
    lender_destroy(lender)
    return NULL


cdef void lender_destroy(Lender* lender) noexcept nogil:
    channel_close(&lender.questions)
    channel_close(&lender.recalls)
    lender.context.driver.release(&lender.context)
    free(lender)


cdef Outcome lender_connect(Lender* lender) noexcept nogil:
    cdef char[32] name
    cdef int[2] pair
    cdef Message greeting
    cdef int socket = socket_connect(socket_name(lender.name, name))
    if socket < 0:
        return refused(GONE if errno.errno == errno.ECONNREFUSED else NO_RESOURCES, errno.errno)
    channel_open(&lender.questions, socket)
    if not socket_pair(pair):
        return refused(NO_RESOURCES, errno.errno)
    channel_open(&lender.recalls, pair[0])
    message_start(&greeting, GREETING, 0)
    cdef Outcome outcome = channel_send(&lender.questions, &greeting, pair[1])
    close(pair[1])
    if outcome.refusal == ACCEPTED and not worker_start(hear_recalls, lender):
        return refused(NO_RESOURCES, errno.EAGAIN)
    return outcome


cdef Outcome lender_find(uint64_t name, const Context* context, Lender** out) noexcept nogil:
    """Or connects to it. Under `mirrors_mutex`."""
    global lenders
    out[0] = lenders
    while out[0] != NULL and (out[0].name != name or out[0].context.id != context.id):
        out[0] = out[0].next
    if out[0] != NULL:
        return FINE
    cdef Lender* lender = <Lender*>calloc(1, sizeof(Lender))
    if lender == NULL:
        return refused(NO_RESOURCES, errno.ENOMEM)
    lender.name, lender.context, lender.forks, lender.next = name, context[0], fork_count(), lenders
    context.driver.retain(context)
    pthread_mutex_init(&lender.asking, NULL)
    cdef Outcome outcome = lender_connect(lender)
    if outcome.refusal == ACCEPTED:
        lenders = out[0] = lender
    else:
        lender_destroy(lender)
    return outcome


cdef Outcome opening_open(const char* given, const Context* context, double patience, bint is_legacy,
                          Opening** out) noexcept nogil:
    cdef Handle handle
    memcpy(&handle, given, sizeof(handle))
    if context.granularity == 0:
        return outcome_of(DRIVER_NOT_SUPPORTED, "cuMemAddressReserve")
    cdef Opening* opening = <Opening*>calloc(1, sizeof(Opening))
    if opening == NULL:
        return refused(NO_RESOURCES, errno.ENOMEM)
    pthread_mutex_lock(&mirrors_mutex)
    cdef Outcome outcome = lender_find(handle.lender, context, &opening.lender)
    if outcome.refusal == ACCEPTED:
        opening.lender.users += 1
    pthread_mutex_unlock(&mirrors_mutex)
    if outcome.refusal != ACCEPTED:
        free(opening)
        return outcome
    pthread_mutex_lock(&opening.lender.asking)
    opening.lender.loans += 1
    opening.loan, opening.key = opening.lender.loans, handle.key
    cdef Asker asker = Asker(opening.lender, opening.loan, patience, is_legacy)
    outcome = map_loan(&asker, &handle, opening)
    pthread_mutex_unlock(&opening.lender.asking)
    if outcome.refusal == ACCEPTED:
        out[0] = opening
    else:
        opening_close(opening)
    return outcome


cdef Opening* opening_at(uintptr_t address, bint is_to_close) noexcept nogil:
    """Under `mirrors_mutex`."""
    cdef Lender* lender = lenders
    cdef Mirror* mirror = NULL
    while lender != NULL and mirror == NULL:
        mirror, lender = lender.mirrors, lender.next
        while mirror != NULL and address - mirror.base >= mirror.size:
            mirror = mirror.next
    return opening_in(mirror, address, is_to_close) if mirror != NULL else NULL


cdef void borrow_nothing() noexcept nogil:
    global lenders
    lenders = NULL
    pthread_mutex_init(&mirrors_mutex, NULL)


borrow_nothing()
pthread_atfork(NULL, NULL, borrow_nothing)
