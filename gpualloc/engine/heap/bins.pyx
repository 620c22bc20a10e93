cdef inline Block* bins_pop_any(Bins* bins) noexcept nogil:
    cdef size_t word, number
    while bins.summary != 0:
        word = lowest_bit(bins.summary)
        number = (word << 6) + lowest_bit(bins.words[word])
        if bins.heads[number] != NULL:
            return bins_pop(bins, number << ALIGNMENT_BITS)
        bins.words[word] &= ~bit(number)
        if bins.words[word] == 0:
            bins.summary &= ~bit(word)
    return NULL
