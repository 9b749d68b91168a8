/* What daemons and sandboxes do to their own process. rdma-core minds none of it. */
#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <infiniband/umad.h>
#include <limits.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/wait.h>

#include "ids.h"

enum { NOBODY = 65534, FILES = 40, LENGTH = 4096 };

static void connect_and_send(void)
{
    Id *listener = listening(RDMA_PS_TCP), *client = connecting(RDMA_PS_TCP), *server = accepted(listener);
    expect(client, EVENT(ESTABLISHED));
    carry_a_message(client, expect(server, EVENT(ESTABLISHED)));
    OK(rdma_destroy_id(listener));
}

/* The initiator writes LENGTH bytes into the target's `memory`. */
static void write_to_target(Id *id, char *memory)
{
    static char bytes[LENGTH];
    memset(bytes, 'w', LENGTH);
    struct ibv_mr peer, *mr = rdma_reg_write(id, initiator ? bytes : memory, LENGTH);
    struct ibv_wc wc;
    CHECK(mr);
    if (initiator) {
        hear(&peer, sizeof peer);
        OK(rdma_post_write(id, NULL, bytes, LENGTH, mr, 0, (uintptr_t)peer.addr, peer.rkey));
        CHECK(rdma_get_send_comp(id, &wc) == 1 && wc.status == IBV_WC_SUCCESS);
    } else {
        tell(mr, sizeof *mr);
        WAIT_UNTIL(!memcmp(memory, bytes, LENGTH));
    }
    meet();
}

static int status_of(pid_t child)
{
    int status;
    pid_t ended;
    for (double deadline = now() + 20; !(ended = waitpid(child, &status, WNOHANG)); usleep(1000))
        if (now() > deadline && !kill(child, SIGKILL))
            FAIL("the child does not end");
    EQUAL(ended, child);
    return status;
}

static int threads(pid_t *ids)
{
    int count = 0;
    DIR *directory = opendir("/proc/self/task");
    for (struct dirent *entry; (entry = readdir(directory));)
        if (atoi(entry->d_name))
            ids[count++] = atoi(entry->d_name);
    closedir(directory);
    return count;
}

static void use_up_descriptors(void)
{
    OK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){64, 64}));
    while (dup(0) >= 0)
        continue;
}

CASE(closed_standard_streams_stay_closed)
{
    int errors = dup(2);
    close_range(0, 2, 0);
    connect_and_send();
    bool is_taken = fcntl(0, F_GETFD) >= 0 || fcntl(1, F_GETFD) >= 0 || fcntl(2, F_GETFD) >= 0;
    dup2(errors, 2);
    CHECK(!is_taken);
}

static void check_untouched(const int *files)
{
    for (int i = 0; i < FILES; i++)
        EQUAL(lseek(files[i], 0, SEEK_END), 0);
}

CASE(files_that_take_our_numbers_are_left_alone)
{
    umad_port_t port;
    OK(umad_get_port(NULL, 0, &port));
    struct ibv_context *probe = open_device();
    closefrom(3);
    int files[FILES];
    for (int i = 0; i < FILES; i++)
        files[i] = memfd_create("mine", 0);
    pid_t child = fork();
    check_untouched(files);
    if (!child)
        _exit(0);
    EQUAL(status_of(child), 0);
    OK(ibv_close_device(probe));
    OK(umad_get_port(NULL, 0, &port));
    connect_and_send();
    check_untouched(files);
}

CASE(a_write_to_a_mapped_file_keeps_the_writers_lock)
{
    int file = open("locked", O_RDWR | O_CREAT, 0600);
    OK(ftruncate(file, LENGTH));
    OK(fcntl(file, F_SETLK, &(struct flock){.l_type = F_WRLCK}));
    split();
    write_to_target(connect_both(), mmap(NULL, LENGTH, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
    struct flock lock = {.l_type = F_WRLCK};
    OK(fcntl(file, F_GETLK, &lock));
    EQUAL(lock.l_type, initiator ? F_UNLCK : F_WRLCK);
}

CASE(registering_and_a_first_write_need_no_descriptor)
{
    static char memory[LENGTH];
    split();
    Id *id = connect_both();
    use_up_descriptors();
    write_to_target(id, memory);
    char *pages = mmap(NULL, 3 * getpagesize(), PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    OK(munmap(pages + 2 * getpagesize(), getpagesize()));
    CHECK(ibv_reg_mr(id->pd, pages, 2 * getpagesize(), 0));
    REFUSED(ibv_reg_mr(id->pd, pages, getpagesize(), IBV_ACCESS_LOCAL_WRITE), EFAULT);
    stderr_names("the page at %p is read-only", pages);
    REFUSED(ibv_reg_mr(id->pd, pages, 3 * getpagesize(), 0), EFAULT);
    stderr_names("nothing is mapped at %p", pages + 2 * getpagesize());
}

static void *outlive_the_main_thread(void *main_thread)
{
    OK(pthread_join((pthread_t)main_thread, NULL));
    connect_and_send();
    OK(close(creat("finished", 0600)));
    return NULL;
}

CASE(the_process_ends_with_its_last_thread_and_no_sooner)
{
    pid_t child = fork();
    if (!child) {
        pthread_t last;
        open_device();
        OK(pthread_create(&last, NULL, outlive_the_main_thread, (void *)pthread_self()));
        pthread_exit(NULL);
    }
    EQUAL(status_of(child), 0);
    OK(access("finished", F_OK));
}

static void check_ordinary(pid_t thread, const cpu_set_t *all)
{
    cpu_set_t its;
    OK(sched_getaffinity(thread, sizeof its, &its));
    CHECK(CPU_EQUAL(&its, all));
    EQUAL(sched_getscheduler(thread), SCHED_OTHER);
}

/* A real-time policy needs a privilege, so only pinning is tested without it. */
CASE(our_threads_and_the_agent_inherit_no_pinning_or_policy)
{
    cpu_set_t all, one = {};
    OK(sched_getaffinity(0, sizeof all, &all));
    CPU_SET(sched_getcpu(), &one);
    OK(sched_setaffinity(0, sizeof one, &one));
    sched_setscheduler(0, SCHED_FIFO, &(struct sched_param){1});
    connect_and_send();
    pid_t ids[32];
    int count = threads(ids);
    CHECK(count > 1);
    for (int i = 1; i < count; i++)
        check_ordinary(ids[i], &all);
    check_ordinary(the_agent(), &all);
}

static void *make_many_calls(void *unused)
{
    umad_port_t port;
    OK(umad_get_port(NULL, 0, &port));
    OK(close(open("/sys/class/infiniband/soft0/node_guid", O_RDONLY)));
    struct ibv_context *context = open_device();
    REFUSED(ibv_create_cq(context, INT_MAX, NULL, NULL, 0), EINVAL);
    OK(ibv_close_device(context));
    static char memory[LENGTH];
    write_to_target(connect_both(), memory);
    return unused;
}

CASE(calls_fit_the_smallest_stack)
{
    pthread_attr_t small;
    pthread_t thread;
    stderr_names("ibv_create_cq");
    split();
    OK(pthread_attr_init(&small));
    OK(pthread_attr_setstacksize(&small, PTHREAD_STACK_MIN));
    OK(pthread_create(&thread, &small, make_many_calls, NULL));
    OK(pthread_join(thread, NULL));
}

static void exit_now(int signal) { exit(0); }

static void exchange_until_the_alarm(int microseconds)
{
    Id *listener = listening(RDMA_PS_TCP), *ends[2] = {connecting(RDMA_PS_TCP)};
    ends[1] = accepted(listener);
    expect(ends[0], EVENT(ESTABLISHED));
    expect(ends[1], EVENT(ESTABLISHED));
    signal(SIGALRM, exit_now);
    OK(setitimer(ITIMER_REAL, &(struct itimerval){.it_value.tv_usec = microseconds}, NULL));
    for (struct ibv_wc wc;;) {
        for (int i = 0; i < 2; i++) {
            OK(rdma_post_recvv(ends[i], NULL, NULL, 0));
            OK(rdma_post_sendv(ends[!i], NULL, NULL, 0, 0));
            while (!ibv_poll_cq(ends[i]->recv_cq, 1, &wc))
                continue;
        }
        for (int i = 0; i < 2; i++)
            while (!ibv_poll_cq(ends[i]->send_cq, 1, &wc))
                continue;
    }
}

CASE(exit_from_a_signals_handler_ends_the_process)
{
    open_device();
    for (int round = 0; round < 100; round++) {
        pid_t child = fork();
        if (!child)
            exchange_until_the_alarm(5000 + 37 * round);
        EQUAL(status_of(child), 0);
    }
}

static void visit_a_new_fabric(void)
{
    static int visits;
    char home[100], name[120];
    snprintf(home, sizeof home, "%s", getenv("SOFTFABRIC_FABRIC"));
    snprintf(name, sizeof name, "%s-%d", home, visits++);
    int before = running_threads();
    OK(setenv("SOFTFABRIC_FABRIC", name, 1));
    OK(ibv_close_device(open_device()));
    OK(setenv("SOFTFABRIC_FABRIC", home, 1));
    WAIT_UNTIL(running_threads() <= before);
}

static void churn(int rounds)
{
    for (int round = 0; round < rounds; round++) {
        Id *id = routed(RDMA_PS_TCP), *synchronous;
        struct rdma_event_channel *channel = id->channel;
        OK(rdma_create_id(NULL, &synchronous, NULL, RDMA_PS_TCP));
        OK(rdma_destroy_id(synchronous));
        OK(rdma_destroy_id(id));
        rdma_destroy_event_channel(channel);
        OK(ibv_close_device(open_device()));
        /* Each new fabric starts an agent, which takes too long to do in every round. */
        if (round % 200 == 0)
            visit_a_new_fabric();
    }
}

CASE(ten_thousand_channels_ids_and_contexts_leave_nothing)
{
    /* `routed` leaks the address that it makes. */
    enum { ROUNDS = 10000, ADDRESS = 48, SLACK = 32 << 10 };
    open_device();
    churn(200);
    long descriptors = open_descriptors(), count = running_threads(), bytes = heap_bytes();
    churn(ROUNDS);
    EQUAL(open_descriptors(), descriptors);
    EQUAL(running_threads(), count);
    CHECK(heap_bytes() - bytes < ROUNDS * ADDRESS + SLACK);
}

/* The remaining cases need root. */

static void drop_privileges(void)
{
    OK(setgid(NOBODY));
    OK(setuid(NOBODY));
}

static void open_everything(void)
{
    OK(close(open("/sys/class/infiniband/soft0/node_guid", O_RDONLY)));
    char provider[PATH_MAX];
    snprintf(provider, sizeof provider, "%s/libsoftfabric-fi.so", strtok(strdup(getenv("FI_PROVIDER_PATH")), ":"));
    CHECK(dlopen(provider, RTLD_NOW));
    OK(system("test -d /sys/class/infiniband/soft0"));
}

CASE(everything_opens_after_setuid)
{
    drop_privileges();
    open_everything();
    connect_and_send();
}

CASE(a_server_that_drops_privileges_keeps_its_fabric)
{
    static char memory[LENGTH];
    split();
    open_device();
    if (!initiator) {
        drop_privileges();
        open_everything();
    }
    write_to_target(connect_both(), memory);
}

CASE(registering_works_in_a_chroot)
{
    static char memory[LENGTH];
    split();
    open_device();
    OK(chroot("."));
    write_to_target(connect_both(), memory);
}

/* It takes root: an ordinary user may lock 8 MiB, which is less than the program's libraries and our threads' stacks. */
CASE(mlockall_makes_little_of_our_memory_resident)
{
    OK(mlockall(MCL_CURRENT | MCL_FUTURE));
    long locked = status_bytes("VmLck");
    connect_and_send();
    CHECK(locked > 0 && status_bytes("VmLck") > locked);
    CHECK(status_bytes("VmHWM") < 256 << 20);
}

/* As a container's process 1 does, it adopts every orphan. */
CASE(a_subreaper_can_wait_for_all_its_children)
{
    OK(prctl(PR_SET_CHILD_SUBREAPER, 1));
    alarm(30);
    Id *listener = listening(RDMA_PS_TCP);
    FAILS(wait(NULL), ECHILD);
    Id *client = connecting(RDMA_PS_TCP), *server = accepted(listener);
    expect(client, EVENT(ESTABLISHED));
    carry_a_message(client, expect(server, EVENT(ESTABLISHED)));
}

/* Returns the child that has started the agent. It is about to exit with 42. */
static pid_t adopt_the_agent(void)
{
    int opened[2], joined[2];
    OK(prctl(PR_SET_CHILD_SUBREAPER, 1) || pipe(opened) || pipe(joined));
    alarm(30);
    pid_t child = fork();
    if (!child) {
        open_device();
        EQUAL(write(opened[1], "", 1), 1);
        _exit(read(joined[0], &(char){0}, 1) + 41);
    }
    EQUAL(read(opened[0], &(char){0}, 1), 1);
    open_device();
    siginfo_t details;
    OK(waitid(P_PID, the_agent(), &details, WEXITED | WNOHANG));
    EQUAL(waitpid(-1, NULL, WNOHANG), 0);
    EQUAL(write(joined[1], "", 1), 1);
    return child;
}

CASE(a_subreaper_does_not_wait_for_the_agent_that_its_child_started)
{
    int status;
    siginfo_t details;
    pid_t child = adopt_the_agent();
    EQUAL(wait(&status), child);
    EQUAL(WEXITSTATUS(status), 42);
    FAILS(wait(NULL), ECHILD);
    FAILS(wait3(NULL, 0, NULL), ECHILD);
    FAILS(wait4(-1, NULL, 0, NULL), ECHILD);
    FAILS(waitpid(-1, NULL, WNOHANG), ECHILD);
    FAILS(waitid(P_ALL, 0, &details, WEXITED), ECHILD);
    connect_and_send();
}

CASE(an_adopted_agent_ends_when_a_system_call_waits_for_it)
{
    adopt_the_agent();
    while (syscall(SYS_wait4, -1, NULL, 0, NULL) > 0)
        continue;
    EQUAL(errno, ECHILD);
    connect_and_send();
}

CASE(an_adopted_agent_ends_when_its_parent_waits_with_sigchld_ignored)
{
    signal(SIGCHLD, SIG_IGN);
    adopt_the_agent();
    FAILS(wait(NULL), ECHILD);
    connect_and_send();
}
