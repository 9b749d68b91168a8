/* What the library must not spend: system calls and allocations on small sends, and wake-ups when idle. */
#include <glob.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stddef.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/uio.h>

#include "rig.h"

static __thread volatile long allocations;
static volatile sig_atomic_t system_calls, last_system_call;

void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);
void *__libc_memalign(size_t, size_t);

void *malloc(size_t size) { return allocations++, __libc_malloc(size); }
void *calloc(size_t count, size_t size) { return allocations++, __libc_calloc(count, size); }
void *realloc(void *old, size_t size) { return allocations++, __libc_realloc(old, size); }

int posix_memalign(void **result, size_t alignment, size_t size)
{
    allocations++;
    return (*result = __libc_memalign(alignment, size)) ? 0 : ENOMEM;
}

static void count_system_call(int signal, siginfo_t *info, void *context)
{
    system_calls++;
    last_system_call = info->si_syscall;
}

/* From now on this thread's system calls are counted and not made, but for those that the case itself needs. */
static void trap_system_calls(void)
{
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_rt_sigreturn, 5, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_exit, 4, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_exit_group, 3, 0),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args[0])),
        BPF_JUMP(BPF_JMP | BPF_JEQ, STDERR_FILENO, 1, 0),
        BPF_STMT(BPF_RET, SECCOMP_RET_TRAP),
        BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW),
    };
    OK(sigaction(SIGSYS, &(struct sigaction){.sa_sigaction = count_system_call, .sa_flags = SA_SIGINFO}, NULL));
    OK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
    OK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){COUNT(rules), rules}));
    syscall(SYS_getppid, 0);
    EQUAL(system_calls, 1);
    system_calls = 0;
}

static void spin_for_success(struct ibv_cq *cq)
{
    struct ibv_wc wc;
    while (!ibv_poll_cq(cq, 1, &wc))
        continue;
    EQUAL(wc.status, IBV_WC_SUCCESS);
}

static void send_batches(struct end *e, int batches)
{
    enum { BATCH = 32 };
    for (int batch = 0; batch < batches; batch++) {
        for (int i = 0; i < BATCH; i++)
            receive(e, 64 + i * 8, 8);
        fill(e->buffer, 8, batch);
        for (int i = 0; i < BATCH; i++) {
            start(e, IBV_WR_SEND, 0, 8);
            spin_for_success(e->send_cq);
        }
        for (int i = 0; i < BATCH; i++) {
            spin_for_success(e->recv_cq);
            check_filled(e->buffer + 64 + i * 8, 8, batch);
        }
    }
}

static long counted_allocations = -1;

static void *send_while_counting(void *e)
{
    send_batches(e, 4);
    trap_system_calls();
    allocations = 0;
    send_batches(e, 100);
    counted_allocations = allocations;
    /* Returning would make the system calls of a thread's teardown. */
    return (void *)syscall(SYS_exit, 0);
}

/* Within one process no request needs the kernel, however the threads are scheduled. */
static void small_sends_are_free(struct options options)
{
    struct end *e = open_end(options);
    bring_up(e);
    allocations = 0;
    CHECK(ibv_alloc_pd(e->context) && allocations > 0);
    pthread_t thread;
    OK(pthread_create(&thread, NULL, send_while_counting, e));
    OK(pthread_join(thread, NULL));
    doing("and the last system call was number %d", last_system_call);
    EQUAL(system_calls, 0);
    EQUAL(counted_allocations, 0);
}

CASE(a_small_send_makes_no_system_call_and_no_allocation) { small_sends_are_free(WITH()); }
CASE(a_small_send_through_the_wr_calls_makes_none_either) { small_sends_are_free(WITH(.extended = true)); }

static long kernel_copies;

ssize_t process_vm_writev(pid_t pid, const struct iovec *local, unsigned long locals, const struct iovec *remote,
                          unsigned long remotes, unsigned long flags)
{
    return kernel_copies++, syscall(SYS_process_vm_writev, pid, local, locals, remote, remotes, flags);
}

/* That takes both processes on a core at once, so it may need many tries on a busy machine. */
CASE(steady_writes_come_to_need_no_kernel_copy_and_no_allocation)
{
    cpu_set_t cores;
    OK(sched_getaffinity(0, sizeof cores, &cores));
    struct end *e = connected_pair(WITH());
    while (!initiator && !is_readable(peer_socket))
        for (int i = 0; i < 1000; i++)
            CHECK(is_empty(e->recv_cq));
    double deadline = now() + 60;
    for (int streak = 0; initiator && streak < 200 && CPU_COUNT(&cores) > 1;) {
        long before = kernel_copies + allocations;
        start(e, IBV_WR_RDMA_WRITE, 0, 8);
        spin_for_success(e->send_cq);
        streak = kernel_copies + allocations == before ? streak + 1 : 0;
        CHECK(kernel_copies > 0 && now() < deadline);
    }
    meet();
}

static bool other_threads_sleep(void)
{
    glob_t files;
    size_t sleeping = 0;
    OK(glob("/proc/self/task/*/stat", 0, NULL, &files));
    for (size_t i = 0; i < files.gl_pathc; i++) {
        char line[200];
        FILE *file = fopen(files.gl_pathv[i], "r");
        CHECK(file && fgets(line, sizeof line, file));
        sleeping += strrchr(line, ')')[2] == 'S';
        fclose(file);
    }
    bool only_this_runs = sleeping == files.gl_pathc - 1;
    globfree(&files);
    return only_this_runs;
}

/* A thread that spins is never asleep, and one that wakes by a timer adds context switches to this thread's one. */
static bool stays_asleep_for_a_second(void)
{
    struct rusage before, after;
    if (!other_threads_sleep())
        return false;
    OK(getrusage(RUSAGE_SELF, &before));
    sleep(1);
    OK(getrusage(RUSAGE_SELF, &after));
    return after.ru_nvcsw - before.ru_nvcsw <= 1 && other_threads_sleep();
}

CASE(an_idle_programs_threads_stay_asleep)
{
    struct end *e = connected_pair(WITH(.channel = true));
    send_batches(e, 4);
    receive(e, 0, 8);
    OK(ibv_req_notify_cq(e->recv_cq, 0));
    meet();
    WAIT_UNTIL(stays_asleep_for_a_second());
}
