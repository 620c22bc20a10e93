/* Preloaded beside a sanitizer, so that a process forks only while its other threads are blocked.
 *
 * Unlike glibc, the sanitizers of gcc 12 do not take their malloc's locks for a fork. A child that is forked while
 * another thread holds one hangs in its first malloc. Even a thread that Python has joined may still be exiting, and
 * takes those locks to give back its cache. Blocked threads keep whatever locks of gpualloc they hold, so the tests of
 * forking still meet those.
 */
#define _GNU_SOURCE
#include <dirent.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define QUIET_LOOKS 2   /* a thread can wake another that the same look has passed already */
#define MOST_LOOKS 5000 /* a thread that never blocks delays the fork by some seconds, and does not prevent it */

static int is_running(int thread) {
    char path[64], line[128] = "";
    snprintf(path, sizeof path, "/proc/self/task/%d/stat", thread);
    FILE* file = fopen(path, "r");
    if (file == NULL) return 0;
    const char* name_end = fgets(line, sizeof line, file) ? strrchr(line, ')') : NULL;
    fclose(file);
    return name_end != NULL && strchr("RD", name_end[2]) != NULL;
}

static int others_are_running(void) {
    int found = 0;
    DIR* threads = opendir("/proc/self/task");
    if (threads == NULL) return 0;
    for (struct dirent* entry; !found && (entry = readdir(threads)) != NULL;) {
        int thread = atoi(entry->d_name);
        found = thread != 0 && thread != gettid() && is_running(thread);
    }
    closedir(threads);
    return found;
}

static void await_quiet(void) {
    for (int looks = 0, quiet = 0; quiet < QUIET_LOOKS && looks < MOST_LOOKS; looks++) {
        quiet = others_are_running() ? 0 : quiet + 1;
        if (quiet == 0) usleep(1000);
    }
}

/* The first handler to be registered is the last to run, so this one sees the threads that the others have stopped. */
static __attribute__((constructor)) void install(void) { pthread_atfork(await_quiet, NULL, NULL); }
