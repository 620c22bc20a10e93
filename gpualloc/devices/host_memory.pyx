"""How much more of the host's memory may be pinned. Asking for too much does not fail: Linux kills the process."""

from libc.stdint cimport SIZE_MAX
from libc.stdio cimport FILE, fclose, fgets, fopen, snprintf, sscanf
from libc.string cimport strchr, strcspn, strlen, strncmp, strrchr, strstr

cdef enum:
    LONGEST_PATH = 4096             # PATH_MAX: no longer one can be opened
    SPARED_SHARE = 16               # a sixteenth of each bound is left for the rest of the program,
    MOST_SPARED = 1073741824        # but no more than this

cdef struct Controller:             # what one version of control groups calls things
    const char* mount
    const char* limit
    const char* usage
    const char* idle_cache          # these two in memory.stat: files that the kernel drops before it kills
    const char* active_cache

cdef Controller VERSION_1 = Controller(
    "/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file ",
    "total_active_file ",
)
cdef Controller VERSION_2 = Controller(
    "/sys/fs/cgroup", "memory.max", "memory.current", "inactive_file ", "active_file "
)


cdef FILE* open_in(const char* folder, const char* name) noexcept nogil:
    cdef char[LONGEST_PATH] path
    return fopen(path, "re") if snprintf(path, LONGEST_PATH, "%s/%s", folder, name) < LONGEST_PATH else NULL


cdef bint read_number(const char* folder, const char* name, const char* label, size_t* number) noexcept nogil:
    """The number that follows `label` at the start of a line."""
    cdef char[256] line
    cdef FILE* file = open_in(folder, name)
    cdef bint is_found = False
    if file == NULL:
        return False
    while not is_found and fgets(line, sizeof(line), file) != NULL:
        is_found = strncmp(line, label, strlen(label)) == 0 and sscanf(&line[strlen(label)], "%zu", number) == 1
    fclose(file)
    return is_found


cdef size_t room_within(size_t bound, size_t used) noexcept nogil:
    cdef size_t usable = bound - min(bound // SPARED_SHARE, <size_t>MOST_SPARED)
    return usable - min(usable, used)


cdef size_t room_in_group(const char* root, const Controller* controller, char* group) noexcept nogil:
    """Each group above has a limit of its own. A container may see only the top one, whatever its group is called."""
    cdef char[LONGEST_PATH] folder
    cdef size_t room = SIZE_MAX, limit, usage, cached
    cdef char* last_slash = group
    while last_slash != NULL:
        snprintf(folder, LONGEST_PATH, "%s%s%s", root, controller.mount, group)
        if read_number(folder, controller.limit, "", &limit) and read_number(folder, controller.usage, "", &usage):
            if read_number(folder, "memory.stat", controller.idle_cache, &cached):
                usage -= min(usage, cached)
            if read_number(folder, "memory.stat", controller.active_cache, &cached):
                usage -= min(usage, cached)
            room = min(room, room_within(limit, usage))
        last_slash = strrchr(group, c"/")
        if last_slash != NULL:
            last_slash[0] = 0
    return room


cdef size_t pinnable_bytes(const char* root) noexcept nogil:
    cdef char[LONGEST_PATH] line
    cdef size_t room = SIZE_MAX, total, available
    cdef char* group
    if read_number(root, "proc/meminfo", "MemTotal:", &total):
        if read_number(root, "proc/meminfo", "MemAvailable:", &available):
            room = room_within(1024 * total, 1024 * (total - min(total, available)))
    cdef FILE* groups = open_in(root, "proc/self/cgroup")
    if groups == NULL:
        return room
    while fgets(line, LONGEST_PATH, groups) != NULL:        # such as "0::/job" or "4:memory:/job"
        line[strcspn(line, "\n")] = 0
        group = strchr(line, c"/")
        if group != NULL and strncmp(line, "0::", 3) == 0:
            room = min(room, room_in_group(root, &VERSION_2, group))
        elif group != NULL and strstr(line, ":memory:") != NULL:
            room = min(room, room_in_group(root, &VERSION_1, group))
    fclose(groups)
    return room


def pinnable_under(bytes root not None):
    return pinnable_bytes(root)
