/* The pool's lock: a spin lock that a thread which keeps taking it comes to own, and then takes with plain stores.
 *
 * An atomic exchange costs more than the rest of a cache hit. So the owner only raises its `inside` flag and checks
 * that it still is the owner; a guest clears `owner` and then reads that flag. Each could miss the other's store,
 * which may still sit in a core's buffer, unless both pass a memory barrier in between. The guest pays for the two: it
 * has the kernel run a barrier on every core. That costs microseconds, which GA_STREAK_TO_OWN spreads over enough
 * operations. Nobody ever owns the lock without membarrier(2), or if GPUALLOC_NO_SHORTCUTS names "ownership".
 *
 * Taking the lock returns a ticket: the flag whose clearing releases it.
 */
#ifndef GPUALLOC_LOCK_H
#define GPUALLOC_LOCK_H

#include <linux/membarrier.h>
#include <pthread.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define GA_STREAK_TO_OWN 2048
#define GA_SEATS 32 /* later threads stay guests, which costs only time */
#define GA_LONGEST_SPIN 1024
#define GA_CORE_WORDS 128 /* a mask of 8192 cores, the most that Linux is built for */

/* A seat never changes hands, so a former owner's late store cannot clear the flag of the present one. */
typedef struct {
    void* thread;
    int inside;
} ga_seat;

typedef struct {
    ga_seat* owner; /* &nobody while threads compete for `taken` */
    int taken;
    unsigned streak;
    void* last_thread;
    int can_be_owned;
    ga_seat nobody;
    ga_seat seats[GA_SEATS];
    ga_seat* awaited; /* a former owner who is asked to confirm that it is outside */
} ga_lock;

static inline void* ga_this_thread(void) {
#if defined(__x86_64__)
    void* self;
    __asm__("mov %%fs:0, %0" : "=r"(self));
    return self;
#else
    return (void*)pthread_self();
#endif
}

static inline void ga_back_off(unsigned* spins) {
    if (*spins > GA_LONGEST_SPIN) { /* the holder is in the driver, or off its core */
        struct timespec nap = {0, 20000};
        nanosleep(&nap, NULL);
        return;
    }
    for (unsigned i = 0; i < *spins; i++) {
#if defined(__x86_64__)
        __builtin_ia32_pause();
#elif defined(__aarch64__)
        __asm__ volatile("yield");
#endif
    }
    *spins *= 2;
}

static int ga_ownership_is_off;

/* On loading, which holds the GIL: later, another thread could be changing the environment. */
static __attribute__((constructor)) void ga_read_ownership_switch(void) {
    const char* off = getenv("GPUALLOC_NO_SHORTCUTS");
    ga_ownership_is_off = off != NULL && strstr(off, "ownership") != NULL;
}

/* `lock` starts zeroed. */
static inline void ga_lock_init(ga_lock* lock) {
    lock->owner = &lock->nobody;
    lock->can_be_owned =
        !ga_ownership_is_off && syscall(SYS_membarrier, MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED, 0, 0) == 0;
}

static inline void ga_lock_release(int* ticket) { __atomic_store_n(ticket, 0, __ATOMIC_RELEASE); }

static inline int* ga_lock_try_as_owner(ga_lock* lock) {
    ga_seat* seat = __atomic_load_n(&lock->owner, __ATOMIC_ACQUIRE);
    if (__builtin_expect(seat->thread != ga_this_thread(), 0)) return NULL;
    __atomic_store_n(&seat->inside, 1, __ATOMIC_RELAXED);
    __atomic_signal_fence(__ATOMIC_SEQ_CST);
    if (__builtin_expect(__atomic_load_n(&lock->owner, __ATOMIC_ACQUIRE) == seat, 1)) return &seat->inside;
    ga_lock_release(&seat->inside);
    return NULL;
}

static inline int ga_lock_take(ga_lock* lock) {
    return !__atomic_load_n(&lock->taken, __ATOMIC_RELAXED) && !__atomic_exchange_n(&lock->taken, 1, __ATOMIC_ACQUIRE);
}

static inline int* ga_lock_count_streak(ga_lock* lock) {
    void* self = ga_this_thread();
    lock->streak = lock->last_thread == self ? lock->streak + 1 : 0;
    lock->last_thread = self;
    if (lock->streak == GA_STREAK_TO_OWN && lock->can_be_owned) {
        for (ga_seat* seat = lock->seats; seat < lock->seats + GA_SEATS; seat++) {
            if (seat->thread == NULL) seat->thread = self;
            if (seat->thread != self) continue;
            __atomic_store_n(&lock->owner, seat, __ATOMIC_RELEASE);
            break;
        }
    }
    return &lock->taken;
}

static __attribute__((noinline, unused)) int* ga_lock_try_as_guest(ga_lock* lock) {
    if (!ga_lock_take(lock)) return NULL;
    if (__atomic_load_n(&lock->owner, __ATOMIC_RELAXED) == &lock->nobody) return ga_lock_count_streak(lock);
    ga_lock_release(&lock->taken);
    return NULL;
}

/* Runs this thread on each core that the process may use. To make room, a core switches out whatever ran there, and a
 * switch of threads is a full barrier. Returns 0 if the kernel refuses. */
static inline int ga_visit_every_core(void) {
    enum { BITS = 8 * sizeof(long) };
    unsigned long usual[GA_CORE_WORDS] = {0}, usable[GA_CORE_WORDS], one[GA_CORE_WORDS] = {0};
    if (syscall(SYS_sched_getaffinity, 0, sizeof usual, usual) < 0) return 0;
    memset(usable, 0xff, sizeof usable); /* the kernel cuts this down to the cores that exist and are allowed */
    int is_done = syscall(SYS_sched_setaffinity, 0, sizeof usable, usable) == 0;
    memset(usable, 0, sizeof usable);
    is_done = is_done && syscall(SYS_sched_getaffinity, 0, sizeof usable, usable) > 0;
    for (unsigned core = 0; is_done && core < GA_CORE_WORDS * BITS; core++) {
        one[core / BITS] = usable[core / BITS] & (1UL << core % BITS);
        if (one[core / BITS] != 0) is_done = syscall(SYS_sched_setaffinity, 0, sizeof one, one) == 0;
        one[core / BITS] = 0;
    }
    syscall(SYS_sched_setaffinity, 0, sizeof usual, usual);
    return is_done;
}

/* For a system call filter that was installed after the lock got its owner. This runs once in a lock's life. If the
 * kernel gives no barrier at all, only the owner can tell that it is outside, which it does on its next use. */
static __attribute__((noinline, cold, unused)) void ga_lock_do_without_membarrier(ga_lock* lock, ga_seat* owner) {
    lock->can_be_owned = 0;
    if (owner->thread == ga_this_thread() || ga_visit_every_core()) return;
    fputs("gpualloc: membarrier and sched_setaffinity are both refused, so this thread waits until the pool's "
          "last user uses it again. Allow either call, or install the filter before making a pool.\n", stderr);
    __atomic_store_n(&lock->awaited, owner, __ATOMIC_RELEASE);
    for (unsigned spins = 1; __atomic_load_n(&lock->awaited, __ATOMIC_ACQUIRE) != NULL;) ga_back_off(&spins);
}

static __attribute__((noinline, unused)) int* ga_lock_wait_as_guest(ga_lock* lock) {
    unsigned spins = 32;
    while (!ga_lock_take(lock)) {
        ga_seat* awaited = __atomic_load_n(&lock->awaited, __ATOMIC_ACQUIRE);
        if (awaited != NULL && awaited->thread == ga_this_thread())
            __atomic_store_n(&lock->awaited, NULL, __ATOMIC_RELEASE);
        ga_back_off(&spins);
    }
    ga_seat* owner = __atomic_load_n(&lock->owner, __ATOMIC_RELAXED);
    if (owner != &lock->nobody) {
        __atomic_store_n(&lock->owner, &lock->nobody, __ATOMIC_SEQ_CST);
        if (syscall(SYS_membarrier, MEMBARRIER_CMD_PRIVATE_EXPEDITED, 0, 0) != 0)
            ga_lock_do_without_membarrier(lock, owner);
        for (spins = 1; __atomic_load_n(&owner->inside, __ATOMIC_ACQUIRE);) ga_back_off(&spins);
    }
    return ga_lock_count_streak(lock);
}

/* Never waits, so it may be called with the GIL. NULL if another thread holds or owns the lock. */
static inline int* ga_lock_try(ga_lock* lock) {
    int* ticket = ga_lock_try_as_owner(lock);
    return ticket != NULL ? ticket : ga_lock_try_as_guest(lock);
}

static inline int* ga_lock_acquire(ga_lock* lock) {
    int* ticket = ga_lock_try_as_owner(lock);
    return ticket != NULL ? ticket : ga_lock_wait_as_guest(lock);
}

#endif
