cdef extern from *:
    """
    #include <sys/syscall.h>
    #include <unistd.h>

    /* The system call is made once a thread. `process` tells a forked child that the id is its parent's. */
    static inline long cached_thread_id(long process) {
        static __thread struct { long process, id; } known;
        if (known.process != process) {
            known.process = process;
            known.id = syscall(SYS_gettid);
        }
        return known.id;
    }
    """
    long cached_thread_id(long process) noexcept nogil
    int __builtin_clzll(unsigned long long) noexcept nogil

cdef enum:
    FLUSH_BYTES = 65536
    FLUSH_AGE_NS = 50000000
    MEASURE_AGE_NS = 200000000
    LONGEST_BACKLOG = 4 << 20
    LONGEST_ROW = 256 + LONGEST_CELLS
    PREFIX_BYTES = 32                       # a thread id has at most 10 digits
    NS_PER_SECOND = 1000000000

cdef struct Recorder:
    Writer* writer
    bint is_regular_file            # unlike a pipe, it cannot be waiting for a thread of this process
    bint with_sites
    char* is_described              # by a stack's number: whether its frames are in the file
    size_t described_capacity
    const Context* context          # NULL if there is no Outside column
    const size_t* reserved_bytes
    size_t last_outside             # as last measured
    size_t most_outside             # as written so far
    long process
    long thread                     # `prefix` is "thread,HH:MM:SS." for this thread and second
    time_t second
    tm clock                        # `second` in local time, as RMM writes it
    char prefix[PREFIX_BYTES]
    size_t prefix_length
    int64_t written_at              # these three in nanoseconds
    int64_t flushed_at
    int64_t measured_at
    size_t length
    char text[FLUSH_BYTES + LONGEST_ROW]    # whole rows only

cdef char DECIMAL_PAIRS[200]
cdef char HEX_PAIRS[512]
cdef uint64_t POWERS_OF_TEN[20]


cdef void fill_pairs(char* pairs, int base) noexcept nogil:
    cdef const char* digits = "0123456789abcdef"
    cdef int value
    for value in range(base * base):
        pairs[2 * value] = digits[value // base]
        pairs[2 * value + 1] = digits[value % base]


fill_pairs(DECIMAL_PAIRS, 10)
fill_pairs(HEX_PAIRS, 16)
POWERS_OF_TEN[:] = [int("1" + "0" * zeros) for zeros in range(20)]


# Each `put_` function returns the position after what it wrote.
cdef inline char* put_text(char* out, const char* text) noexcept nogil:
    cdef size_t length = strlen(text)   # of a literal, so the compiler knows it
    memcpy(out, text, length)
    return out + length


cdef inline char* put_two_digits(char* out, uint64_t value) noexcept nogil:
    memcpy(out, &DECIMAL_PAIRS[2 * value], 2)
    return out + 2


cdef inline char* put_decimal(char* out, uint64_t value) noexcept nogil:
    cdef int estimate = (64 - __builtin_clzll(value | 1)) * 1233 >> 12  # 1233 / 4096 is log10(2); it may be one short
    cdef char* end = out + estimate + (value | 1 >= POWERS_OF_TEN[estimate])
    cdef char* first = end
    while value >= 100:
        first -= 2
        put_two_digits(first, value % 100)
        value //= 100
    if value >= 10:
        put_two_digits(out, value)
    else:
        out[0] = c"0" + value
    return end


cdef inline char* put_hex(char* out, uint64_t value, const char* zero) noexcept nogil:
    if value == 0:
        return put_text(out, zero)
    cdef char* end = out + 2 + (67 - __builtin_clzll(value)) // 4
    cdef char* first = end
    while value:
        first -= 2
        memcpy(first, &HEX_PAIRS[2 * (value & 255)], 2)
        value >>= 8
    put_text(out, "0x")     # last, as it covers the leading zero of an odd number of digits
    return end


cdef bint is_new_stack(Recorder* recorder, size_t number) noexcept nogil:
    cdef size_t capacity = recorder.described_capacity
    cdef char* grown
    if number >= capacity:
        grown = <char*>realloc(recorder.is_described, 2 * number + 1)
        if grown == NULL:           # frames that are written twice do no harm
            return True
        memset(grown + capacity, 0, 2 * number + 1 - capacity)
        recorder.is_described, recorder.described_capacity = grown, 2 * number + 1
    cdef bint is_new = not recorder.is_described[number]
    recorder.is_described[number] = True
    return is_new


cdef char* put_site(Recorder* recorder, char* out, const Site* site) noexcept nogil:
    cdef size_t length = site.length if is_new_stack(recorder, site.number) else site.length_without_frames
    memcpy(out, site.cells, length)
    return out + length


cdef size_t measure_outside(const Context* context, size_t reserved_bytes) noexcept nogil:
    cdef Scope scope
    cdef size_t available = 0, total = 0
    if not context.driver.is_alive(context) or context.driver.enter(context, &scope) != DRIVER_OK:
        return 0
    cdef int code = context.driver.memory_info(context, &available, &total)
    context.driver.leave(context, &scope)
    return total - available - reserved_bytes if code == DRIVER_OK and total - available > reserved_bytes else 0


cdef char* put_outside(Recorder* recorder, char* out) noexcept nogil:
    """Only a new high is written, once two measurements agree on it: one may count pages that are on their way back."""
    cdef size_t measured = measure_outside(recorder.context, recorder.reserved_bytes[0])
    cdef size_t outside = min(measured, recorder.last_outside)
    recorder.last_outside = measured
    if outside <= recorder.most_outside:
        return out
    recorder.most_outside = outside
    return put_decimal(out, outside)


cdef void refresh_prefix(Recorder* recorder, long thread, time_t second) noexcept nogil:
    if second != recorder.second:
        localtime_r(&second, &recorder.clock)
    cdef char* out = put_text(put_decimal(recorder.prefix, thread), ",")
    out = put_text(put_two_digits(out, recorder.clock.tm_hour), ":")
    out = put_text(put_two_digits(out, recorder.clock.tm_min), ":")
    out = put_text(put_two_digits(out, recorder.clock.tm_sec), ".")
    recorder.prefix_length = out - recorder.prefix
    recorder.thread = thread
    recorder.second = second


cdef void recorder_flush(Recorder* recorder) noexcept nogil:
    writer_send(recorder.writer, recorder.text, recorder.length)
    recorder.length = 0


cdef Recorder* recorder_open(int descriptor, bint with_sites, const Context* context,
                             const size_t* reserved_bytes) noexcept nogil:
    cdef struct_stat status
    cdef Recorder* recorder = <Recorder*>calloc(1, sizeof(Recorder))
    cdef Writer* writer = writer_open(descriptor) if recorder != NULL else NULL
    if writer == NULL:
        free(recorder)
        close(descriptor)
        return NULL
    recorder.writer = writer
    recorder.is_regular_file = fstat(descriptor, &status) == 0 and status.st_mode & S_IFMT == S_IFREG
    recorder.with_sites = with_sites
    recorder.process = getpid()
    cdef char* out = put_text(recorder.text, "Thread,Time,Action,Pointer,Size,Stream")
    if with_sites:
        out = put_text(out, ",Site,Stack,Frames")
    recorder.last_outside = measure_outside(context, reserved_bytes[0]) if context != NULL else 0
    if recorder.last_outside:       # a GPU always holds a context; a simulated card may hold nothing
        recorder.context, recorder.reserved_bytes = context, reserved_bytes
        out = put_text(out, ",Outside")
    recorder.length = put_text(out, "\n") - recorder.text
    recorder_flush(recorder)
    writer_wait_briefly(writer)
    return recorder


cdef bint recorder_write(Recorder* recorder, Action action, uintptr_t address, size_t nbytes, void* stream,
                         const char* site) noexcept nogil:
    cdef long thread = cached_thread_id(recorder.process)
    cdef timespec now
    clock_gettime(CLOCK_REALTIME, &now)
    cdef int64_t moment = <int64_t>now.tv_sec * NS_PER_SECOND + now.tv_nsec
    if thread != recorder.thread or now.tv_sec != recorder.second:
        refresh_prefix(recorder, thread, now.tv_sec)

    cdef char* out = recorder.text + recorder.length
    cdef unsigned microseconds = <unsigned>now.tv_nsec // 1000
    memcpy(out, recorder.prefix, PREFIX_BYTES)
    out = put_two_digits(out + recorder.prefix_length, microseconds // 10000)
    out = put_two_digits(out, microseconds // 100 % 100)
    out = put_two_digits(out, microseconds % 100)
    if action == ACTION_ALLOCATE:
        out = put_text(out, ",allocate,")
    elif action == ACTION_FREE:
        out = put_text(out, ",free,")
    else:
        out = put_text(out, ",allocate failure,")
    out = put_text(put_hex(out, address, "(nil)"), ",")
    out = put_text(put_decimal(out, nbytes), ",")
    out = put_hex(out, <uintptr_t>stream, "0")
    if recorder.with_sites:
        out = put_text(out, ",,,") if site == NULL else put_site(recorder, put_text(out, ","), <const Site*>site - 1)
    if recorder.context != NULL:
        out = put_text(out, ",")
        if is_older(recorder.measured_at, moment, MEASURE_AGE_NS):
            out = put_outside(recorder, out)
            recorder.measured_at = moment
    recorder.length = put_text(out, "\n") - recorder.text

    cdef bint is_due = action == ACTION_FAILURE or is_older(recorder.flushed_at, moment, FLUSH_AGE_NS)
    if is_due or recorder.length >= FLUSH_BYTES:
        flush_in_time(recorder, action, moment)
    recorder.written_at = moment
    return recorder_is_behind(recorder)


cdef inline bint is_older(int64_t then, int64_t moment, uint64_t age) noexcept nogil:
    return <uint64_t>(moment - then) >= age     # unsigned, so also true after the clock was set back


cdef void flush_in_time(Recorder* recorder, Action action, int64_t moment) noexcept nogil:
    """The short waits bound what a crash can lose. A file that keeps up with the rows makes nobody wait for long."""
    if recorder.is_regular_file:
        writer_wait_briefly(recorder.writer)
    recorder_flush(recorder)
    recorder.flushed_at = moment
    if action == ACTION_FAILURE or recorder.is_regular_file and is_older(recorder.written_at, moment, FLUSH_AGE_NS):
        writer_wait_briefly(recorder.writer)


cdef bint recorder_is_behind(Recorder* recorder) noexcept nogil:
    """True while megabytes wait for a slow reader. The caller should then pause, without the lock or the GIL."""
    return writer_backlog(recorder.writer) > LONGEST_BACKLOG


cdef int recorder_close(Recorder* recorder) noexcept nogil:
    recorder_flush(recorder)
    cdef int error = writer_close(recorder.writer)
    free(recorder.is_described)
    free(recorder)
    return error
