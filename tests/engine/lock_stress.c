/* Threads that keep coming to own the pool's lock and taking it from each other. Prints what happened. */
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>

#include "engine/runtime/lock.h"

enum { THREADS = 3 };

static ga_lock lock;
static long rounds, filtered_round;
static volatile long total, as_owner, revocations; /* only the lock guards these */
static int was_owned;
static const struct timespec nap = {0, 1000}; /* so that threads take turns even on one core */

static void enter_once(int may_wait) {
    int* ticket = may_wait ? NULL : ga_lock_try(&lock);
    if (ticket == NULL) ticket = ga_lock_acquire(&lock);
    long before = total;
    int is_owned = __atomic_load_n(&lock.owner, __ATOMIC_RELAXED) != &lock.nobody;
    if (ticket != &lock.taken) {
        as_owner++;
    } else {
        revocations += was_owned && !is_owned;
        was_owned = is_owned;
        if (!is_owned && before % 8 == 0) lock.streak = GA_STREAK_TO_OWN - 1; /* as if it had been alone for long */
    }
    if (before % 5000 == 0) nanosleep(&nap, NULL);
    total = before + 1;
    ga_lock_release(ticket);
}

/* For this thread only, as a sandbox that starts late would. */
static void refuse_membarrier(void) {
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_membarrier, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog filter = {sizeof rules / sizeof rules[0], rules};
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) || prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter)) exit(77);
}

static void* compete(void* unused) {
    for (long round = 0; round < rounds; round++) {
        if (round == filtered_round) refuse_membarrier();
        for (int i = 0; i < 4000; i++) enter_once(i % 2);
        nanosleep(&nap, NULL);
    }
    return unused;
}

int main(int argc, char** argv) {
    pthread_t threads[THREADS];
    if (argc != 3) return 2;
    rounds = atol(argv[1]);
    filtered_round = atol(argv[2]);
    ga_lock_init(&lock);
    for (int i = 0; i < THREADS; i++) pthread_create(&threads[i], NULL, compete, NULL);
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
    printf("{\"can_be_owned\": %d, \"lost\": %ld, \"as_owner\": %ld, \"revocations\": %ld}\n", lock.can_be_owned,
           THREADS * rounds * 4000 - total, as_owner, revocations);
    return 0;
}
