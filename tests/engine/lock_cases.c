/* The pool's lock, one situation at a time, on a kernel that this file can make refuse a call. Prints one number.
 *
 * A store that lingers in a core's buffer cannot be had on demand, so it is acted out: the owner is inside, but its
 * flag reads 0 until the guest has made the kernel run a barrier on the owner's core.
 */
#define _GNU_SOURCE
#include <limits.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

static long watched_syscall(long number, long first, long second, long third);
#define syscall(number, first, second, third) watched_syscall(number, first, second, (long)(third))
#include "engine/runtime/lock.h"
#undef syscall

static ga_lock lock;
static int refuses_membarrier, refuses_affinity, skips_barrier, owners_core, has_entered;
static int* buffered_flag;

static long watched_syscall(long number, long first, long second, long third) {
    if (number == SYS_membarrier ? refuses_membarrier : refuses_affinity) return -1;
    long result = syscall(number, first, second, third);
    int is_barrier = number == SYS_membarrier ? first == MEMBARRIER_CMD_PRIVATE_EXPEDITED
                                              : number == SYS_sched_setaffinity && CPU_COUNT((cpu_set_t*)third) == 1 &&
                                                    CPU_ISSET(owners_core, (cpu_set_t*)third);
    int* flag = is_barrier && !skips_barrier ? __atomic_exchange_n(&buffered_flag, NULL, __ATOMIC_SEQ_CST) : NULL;
    if (flag != NULL) __atomic_store_n(flag, 1, __ATOMIC_SEQ_CST);
    return result;
}

static int comes_to_own(void) {
    for (int i = 0; i <= GA_STREAK_TO_OWN; i++) ga_lock_release(ga_lock_acquire(&lock));
    int* ticket = ga_lock_acquire(&lock);
    ga_lock_release(ticket);
    return ticket != &lock.taken;
}

static void* enter_as_guest(void* unused) {
    cpu_set_t before, after;
    sched_getaffinity(0, sizeof before, &before);
    int* ticket = ga_lock_acquire(&lock);
    __atomic_store_n(&has_entered, 1, __ATOMIC_SEQ_CST);
    ga_lock_release(ticket);
    sched_getaffinity(0, sizeof after, &after);
    if (!CPU_EQUAL(&before, &after)) abort();
    return unused;
}

static int guest_intrudes(const char* kernel) {
    pthread_t guest;
    if (!comes_to_own()) abort();
    refuses_membarrier = strstr(kernel, "no-membarrier") != NULL;
    refuses_affinity = strstr(kernel, "no-affinity") != NULL;
    skips_barrier = strstr(kernel, "no-effect") != NULL;
    owners_core = sched_getcpu();
    int* ticket = buffered_flag = ga_lock_acquire(&lock);
    *ticket = 0;
    pthread_create(&guest, NULL, enter_as_guest, NULL);
    if (skips_barrier) pthread_join(guest, NULL);
    while (__atomic_load_n(&lock.owner, __ATOMIC_ACQUIRE) != &lock.nobody) usleep(100);
    while (!refuses_affinity && __atomic_load_n(ticket, __ATOMIC_SEQ_CST) == 0 &&
           !__atomic_load_n(&has_entered, __ATOMIC_SEQ_CST))
        usleep(100);
    usleep(50000); /* time for a wrong guest to come in; a right one never does */
    int intruded = __atomic_load_n(&has_entered, __ATOMIC_SEQ_CST);
    ga_lock_release(ticket);
    if (refuses_affinity) ga_lock_release(ga_lock_acquire(&lock)); /* otherwise the guest needs no more of the owner */
    if (!skips_barrier) pthread_join(guest, NULL);
    if (comes_to_own() == refuses_membarrier) abort();
    return intruded;
}

static int owners;

/* Each thread outlives those after it, or they would reuse its identity and its seat. */
static void* own_then_start_next(void* remaining) {
    pthread_t next;
    owners += comes_to_own();
    if ((long)remaining > 1) {
        pthread_create(&next, NULL, own_then_start_next, (void*)((long)remaining - 1));
        pthread_join(next, NULL);
    }
    return NULL;
}

int main(int argc, char** argv) {
    if (argc != 3) return 2;
    ga_lock_init(&lock);
    if (strcmp(argv[1], "intrusions") == 0) return printf("%d\n", guest_intrudes(argv[2])) < 0;
    if (strcmp(argv[1], "owners-after-wrap") == 0) {
        ga_lock_release(ga_lock_acquire(&lock));
        lock.streak = UINT_MAX;
    }
    own_then_start_next((void*)atol(argv[2]));
    return printf("%d\n", owners) < 0;
}
