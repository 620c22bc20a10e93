# A row is formatted by hand: snprintf alone would cost more than the rest of an allocation.

from libc.errno cimport EINTR, errno
from libc.stdint cimport int64_t, uint64_t, uintptr_t
from libc.stdlib cimport calloc, free
from libc.string cimport memcpy, strcspn, strlen
from libc.time cimport localtime_r, time_t, tm
from posix.time cimport CLOCK_REALTIME, clock_gettime, timespec
from posix.unistd cimport close, getpid, write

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
    FLUSH_BYTES = 131072
    FLUSH_AGE_NS = 50000000
    LONGEST_SITE = 4096
    LONGEST_ROW = 256 + 2 * LONGEST_SITE    # every character of a site may be a quote, which is doubled
    PREFIX_BYTES = 32                       # a thread id has at most 10 digits
    NS_PER_SECOND = 1000000000

cdef struct Recorder:
    int descriptor
    int error                       # of the first write that failed; nothing is written after it
    bint with_sites
    long process
    long thread                     # `prefix` is "thread,HH:MM:SS." for this thread and second
    time_t second
    tm clock                        # `second` in local time, as RMM writes it
    char prefix[PREFIX_BYTES]
    size_t prefix_length
    int64_t flushed_at              # in nanoseconds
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


cdef char* put_site(char* out, const char* site) noexcept nogil:
    cdef size_t length = strlen(site)
    if length > LONGEST_SITE:   # the end names the file and the line
        site += length - LONGEST_SITE
        length = LONGEST_SITE
    if strcspn(site, ",\"\r\n") == length:
        memcpy(out, site, length)
        return out + length
    cdef char letter
    cdef size_t index
    out = put_text(out, "\"")
    for index in range(length):
        letter = site[index]
        if letter == c'"':
            out = put_text(out, "\"")
        out[0] = c" " if letter == c"\r" or letter == c"\n" else letter     # a row is always one line
        out += 1
    return put_text(out, "\"")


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


cdef void flush(Recorder* recorder) noexcept nogil:
    cdef size_t done = 0
    cdef ssize_t written
    while done < recorder.length and not recorder.error:
        written = write(recorder.descriptor, recorder.text + done, recorder.length - done)
        if written >= 0:
            done += written
        elif errno != EINTR:
            recorder.error = errno
    recorder.length = 0


cdef Recorder* recorder_open(int descriptor, bint with_sites) noexcept nogil:
    cdef Recorder* recorder = <Recorder*>calloc(1, sizeof(Recorder))
    if recorder == NULL:
        return NULL
    recorder.descriptor = descriptor
    recorder.with_sites = with_sites
    recorder.process = getpid()
    cdef char* out = put_text(recorder.text, "Thread,Time,Action,Pointer,Size,Stream")
    if with_sites:
        out = put_text(out, ",Site")
    recorder.length = put_text(out, "\n") - recorder.text
    flush(recorder)
    return recorder


cdef void recorder_write(Recorder* recorder, Action action, uintptr_t address, size_t nbytes, void* stream,
                         const char* site) noexcept nogil:
    cdef long thread = cached_thread_id(recorder.process)
    cdef timespec now
    clock_gettime(CLOCK_REALTIME, &now)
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
        out = put_text(out, ",")
        if site != NULL:
            out = put_site(out, site)
    recorder.length = put_text(out, "\n") - recorder.text

    cdef int64_t moment = <int64_t>now.tv_sec * NS_PER_SECOND + now.tv_nsec
    cdef uint64_t age = moment - recorder.flushed_at    # unsigned: a clock that was set back also flushes
    if recorder.length >= FLUSH_BYTES or age >= FLUSH_AGE_NS or action == ACTION_FAILURE:
        flush(recorder)
        recorder.flushed_at = moment


cdef int recorder_close(Recorder* recorder) noexcept nogil:
    flush(recorder)
    cdef int error = recorder.error
    if close(recorder.descriptor) != 0 and errno != EINTR and not error:
        error = errno
    free(recorder)
    return error
