# The bytes that this process can still pin. `root` stands before /proc and /sys, and is "" except in tests.
cdef size_t pinnable_bytes(const char* root) noexcept nogil
