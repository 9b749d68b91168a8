/*
 * The machine's limits. `limits KIND ITERATIONS SIZE CPU CPU` prints the seconds that one step takes:
 *
 *   cache-line          a store on one CPU until the other sees it
 *   placement           the same, as the median of short batches, which a busy machine disturbs less
 *   process_vm_writev   one call that copies SIZE bytes to the heap of a sleeping process
 *   memcpy              one copy of SIZE bytes within a process
 */
#define _GNU_SOURCE
#include <err.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

static long iterations;
static size_t size;
static int peer_cpu;

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static void pin(pid_t pid, int cpu)
{
    cpu_set_t set;
    CPU_ZERO(&set);
    CPU_SET(cpu, &set);
    if (sched_setaffinity(pid, sizeof set, &set))
        err(1, "cannot use CPU %d", cpu);
}

/* Forks a peer that runs on the other CPU and ends with this process. */
static pid_t fork_peer(void)
{
    pid_t peer = fork();
    if (peer < 0)
        err(1, "fork");
    if (peer)
        pin(peer, peer_cpu);
    else
        prctl(PR_SET_PDEATHSIG, SIGKILL);
    return peer;
}

static char *buffer(void)
{
    void *memory;
    if (posix_memalign(&memory, 4096, size))
        errx(1, "out of memory");
    return memory;
}

static int ascending(const void *left, const void *right)
{
    return (*(double *)left > *(double *)right) - (*(double *)left < *(double *)right);
}

/* Each direction has a line of its own, as the two buffers of a ping-pong do. */
static double median_of_batches(int batches)
{
    struct { _Alignas(128) atomic_long value; } *lines =
        mmap(NULL, 2 * sizeof *lines, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (lines == MAP_FAILED)
        err(1, "mmap");
    int leads = fork_peer() != 0;
    double seconds[batches];
    for (long batch = 0, turn = 1; batch < batches; batch++) {
        double start = 0;
        /* The first turn of a batch waits for the other side, and is not timed. */
        for (long i = 0; i <= iterations; i++, turn++) {
            if (i == 1)
                start = now();
            if (leads)
                atomic_store_explicit(&lines[0].value, turn, memory_order_release);
            while (atomic_load_explicit(&lines[leads].value, memory_order_acquire) != turn)
                continue;
            if (!leads)
                atomic_store_explicit(&lines[1].value, turn, memory_order_release);
        }
        seconds[batch] = (now() - start) / 2;
    }
    if (!leads)
        _exit(0);
    qsort(seconds, batches, sizeof *seconds, ascending);
    return seconds[batches / 2];
}

static double cache_line(void) { return median_of_batches(1); }

static double placement(void) { return median_of_batches(15); }

static double vm_write(void)
{
    struct iovec from = {buffer(), size}, to = {buffer(), size};
    pid_t peer = fork_peer();
    if (!peer) {
        memset(to.iov_base, 2, size);
        raise(SIGSTOP);
        _exit(0);
    }
    memset(from.iov_base, 1, size);
    waitpid(peer, NULL, WUNTRACED);
    double start = now();
    for (long i = 0; i < iterations; i++)
        if (process_vm_writev(peer, &from, 1, &to, 1, 0) != (ssize_t)size)
            err(1, "process_vm_writev");
    return now() - start;
}

static double copy(void)
{
    char *from = memset(buffer(), 1, size), *to = memset(buffer(), 2, size);
    double start = now();
    for (long i = 0; i < iterations; i++) {
        memcpy(to, from, size);
        /* Keeps the compiler from dropping or merging the copies. */
        __asm__ volatile("" : : "r"(to), "r"(from) : "memory");
    }
    return now() - start;
}

int main(int argc, char **argv)
{
    if (argc != 6)
        errx(2, "usage: limits KIND ITERATIONS SIZE CPU CPU");
    double (*measure)(void) = !strcmp(argv[1], "cache-line")          ? cache_line
                              : !strcmp(argv[1], "placement")         ? placement
                              : !strcmp(argv[1], "process_vm_writev") ? vm_write
                              : !strcmp(argv[1], "memcpy")            ? copy
                                                                      : NULL;
    if (!measure)
        errx(2, "unknown kind %s", argv[1]);
    iterations = atol(argv[2]);
    size = atol(argv[3]);
    peer_cpu = atoi(argv[4]);
    pin(0, atoi(argv[5]));
    printf("%.6e\n", measure() / iterations);
}
