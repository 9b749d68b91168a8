/* The library follows the C library's memory calls, wherever and whenever a program makes them. */
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/wait.h>

#include "rig.h"

enum { SIZE = 1 << 20, LENGTH = 64, READ_WRITE = PROT_READ | PROT_WRITE, PRIVATE = MAP_PRIVATE | MAP_ANONYMOUS };

static uint8_t *mapped(size_t size) { return mmap(NULL, size, READ_WRITE, PRIVATE, -1, 0); }
static void map_over(void *memory, size_t size) { CHECK(mmap(memory, size, READ_WRITE, PRIVATE | MAP_FIXED, -1, 0) == memory); }

static struct end *looped(size_t size)
{
    struct end *e = open_end(WITH(.memory = mapped(size), .size = size));
    bring_up(e);
    return e;
}

/* Writes the first bytes of the region to its second half. */
static enum ibv_wc_status write_across(struct end *e, size_t length)
{
    struct request r;
    prepare(&r, e, IBV_WR_RDMA_WRITE, 0, length);
    r.wr.wr.rdma.remote_addr += e->options.size / 2;
    OK(post(e, &r.wr));
    return next_completion(e, e->send_cq).status;
}

static uint8_t *watched;
static atomic_int handled;

static void protect_and_replace(int signal)
{
    OK(mprotect(watched, SIZE / 4, PROT_READ) || mprotect(watched, SIZE / 4, READ_WRITE));
    map_over(watched + SIZE / 4, SIZE / 4);
    handled++;
}

CASE(a_signals_handler_may_change_a_region_whatever_it_interrupts)
{
    struct end *e = looped(SIZE);
    watched = e->buffer;
    signal(SIGALRM, protect_and_replace);
    while (handled < 500) {
        int before = handled;
        OK(setitimer(ITIMER_REAL, &(struct itimerval){.it_value.tv_usec = 1 + before % 97}, NULL));
        while (handled == before) {
            OK(ibv_dereg_mr(ibv_reg_mr(e->pd, watched, LENGTH, FULL_ACCESS)));
            EQUAL(write_across(e, LENGTH), IBV_WC_SUCCESS);
        }
    }
}

static int unmap_second_half(void *memory) { return munmap(memory + SIZE / 2, SIZE / 2); }

static void run_child(int flags, struct end *e)
{
    int status;
    pid_t child = clone(unmap_second_half, mapped(SIZE) + SIZE, flags | SIGCHLD, e->buffer);
    EQUAL(waitpid(child, &status, 0), child);
    OK(status);
}

/* Neither kind of child runs the handlers of `pthread_atfork`. */
CASE(a_childs_unmap_counts_only_if_it_shares_the_memory)
{
    struct end *e = looped(SIZE);
    run_child(0, e);
    EQUAL(write_across(e, LENGTH), IBV_WC_SUCCESS);
    run_child(CLONE_VM | CLONE_VFORK, e);
    CHECK(mmap(e->buffer + SIZE / 2, SIZE / 2, READ_WRITE, PRIVATE | MAP_FIXED_NOREPLACE, -1, 0) != MAP_FAILED);
    EQUAL(write_across(e, LENGTH), IBV_WC_REM_ACCESS_ERR);
    stderr_names("after it was registered");
}

static void *protect_for_ever(void *memory)
{
    OK(pthread_setcanceltype(PTHREAD_CANCEL_ASYNCHRONOUS, NULL));
    for (;; handled++)
        mprotect(memory, SIZE, READ_WRITE);
    return NULL;
}

CASE(a_thread_may_be_cancelled_in_a_call_on_a_region)
{
    struct end *e = looped(SIZE);
    for (int round = 0; round < 100; round++) {
        pthread_t thread;
        handled = 0;
        OK(pthread_create(&thread, NULL, protect_for_ever, e->buffer));
        WAIT_UNTIL(handled);
        OK(pthread_cancel(thread) || pthread_join(thread, NULL));
        EQUAL(write_across(e, LENGTH), IBV_WC_SUCCESS);
    }
}

CASE(the_calls_keep_their_results_and_errno)
{
    struct end *e = looped(SIZE);
    errno = EDOM;
    uint8_t *before = sbrk(0);
    CHECK(sbrk(SIZE) == before && sbrk(-SIZE) == before + SIZE && sbrk(0) == before);
    CHECK(!madvise(e->buffer, SIZE, MADV_FREE) && !pkey_mprotect(e->buffer, SIZE, READ_WRITE, -1));
    CHECK(mremap(e->buffer, SIZE, SIZE / 2, 0) == e->buffer);
    EQUAL(errno, EDOM);
    CHECK(sbrk(INTPTR_MAX) == (void *)-1 && errno == ENOMEM);
    CHECK(munmap(e->buffer + 1, 1) == -1 && errno == EINVAL);
    CHECK(syscall(SYS_mprotect, e->buffer, SIZE, PROT_READ) == -1 && errno == ENOMEM);
}

enum { LARGE = 128 << 20, OLD = 'o' };
static atomic_bool is_stalled;

static void stall(int signal)
{
    is_stalled = true;
    usleep(500000);
}

static void *copy_half(void *end)
{
    EQUAL(write_across(end, LARGE / 2), IBV_WC_SUCCESS);
    return NULL;
}

CASE(an_unmap_waits_for_a_copy_that_has_stalled)
{
    struct end *e = looped(LARGE);
    volatile uint8_t *to = e->buffer + LARGE / 2;
    pthread_t copier;
    memset(e->buffer, OLD, LARGE / 2);
    signal(SIGUSR1, stall);
    OK(pthread_create(&copier, NULL, copy_half, e));
    while (to[LARGE / 64] != OLD)
        sched_yield();
    OK(pthread_kill(copier, SIGUSR1));
    WAIT_UNTIL(is_stalled || to[LARGE / 2 - 1] == OLD);
    map_over((void *)to, LARGE / 2);
    OK(pthread_join(copier, NULL));
    CHECK(!memchr((void *)to, OLD, LARGE / 2));
}

/* The initiator reads until that fails, while the target replaces the page and fills the new one. */
CASE(a_peer_that_reads_during_a_replacement_never_gets_the_new_page)
{
    split();
    for (int round = 0; round < 100; round++) {
        struct end *e = join(open_end(WITH(.memory = mapped(SIZE), .size = SIZE)));
        size_t length = round % 2 ? SIZE : LENGTH;
        for (bool is_served = initiator; is_served;) {
            start(e, IBV_WR_RDMA_READ, 0, length);
            is_served = next_completion(e, e->send_cq).status == IBV_WC_SUCCESS;
            CHECK(!memchr(e->buffer, 'n', length) && !memchr(e->buffer, 0, length));
        }
        for (double until = now() + round * 1e-5; !initiator && now() < until;)
            CHECK(round % 4 < 2 || is_empty(e->recv_cq));
        if (!initiator)
            map_over(e->buffer, SIZE), memset(e->buffer, 'n', SIZE);
        meet();
        OK(munmap(e->buffer, SIZE));
        close_end(e);
    }
    stderr_names("after it was registered");
}
