# The list of simulated cards, and which of them may use each other's memory.
# Work on one simulated card that touches another's memory. Call these with no card's mutex held.

cdef pthread_mutex_t cards_mutex    # taken before any card's
cdef Card* cards


cdef void start_afresh() noexcept nogil:
    """Also in a forked child, which cannot use its parent's cards."""
    global cards
    cards = NULL
    pthread_mutex_init(&cards_mutex, NULL)


cdef void cards_add(Card* card) noexcept nogil:
    global cards
    pthread_mutex_lock(&cards_mutex)
    card.next_card, cards = cards, card
    pthread_mutex_unlock(&cards_mutex)


cdef void cards_remove(Card* card) noexcept nogil:
    pthread_mutex_lock(&cards_mutex)
    cdef Card** link = &cards
    while link[0] != card:
        link = &link[0].next_card
    link[0] = card.next_card
    pthread_mutex_unlock(&cards_mutex)


cdef bint span_is_reachable(Card* user, Span span) noexcept nogil:
    """On whichever card it lies."""
    cdef bint found = False
    pthread_mutex_lock(&cards_mutex)
    cdef Card* card = cards
    while card != NULL and not found:
        pthread_mutex_lock(&card.mutex)
        found = span_is_open_to(card, span, user)
        pthread_mutex_unlock(&card.mutex)
        card = card.next_card
    pthread_mutex_unlock(&cards_mutex)
    return found


cdef bint can_reach(const Context* context, const Context* owner) noexcept nogil:
    return True


cdef int enable_peer(const Context* context, const Context* owner) noexcept nogil:
    cdef Sim* sim = sim_of(context)
    cdef int code = begin_call(sim, "enable_peer", 0) or end_call(sim, DRIVER_OK)
    if code == DRIVER_OK and lock_card(sim_of(owner).card):
        numbers_add(&sim_of(owner).card.peers, sim.card.serial)
        end_call(sim_of(owner), DRIVER_OK)
    return code


start_afresh()
pthread_atfork(NULL, NULL, start_afresh)
