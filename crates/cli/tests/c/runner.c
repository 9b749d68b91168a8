#include "runner.h"

#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <malloc.h>
#include <sched.h>
#include <signal.h>
#include <stdarg.h>
#include <stddef.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <time.h>

bool initiator = true;
pid_t target_pid;
int peer_socket = -1;

static struct {
    const char *name;
    void (*body)(void);
} cases[128];
static size_t case_count;
static char activity[200];

void add_case(const char *name, void (*body)(void))
{
    CHECK(case_count < COUNT(cases));
    cases[case_count].name = name;
    cases[case_count++].body = body;
}

void fail_at(const char *file, int line, const char *format, ...)
{
    int last_errno = errno;
    char message[500];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    dprintf(2, "FAILED in the %s at %s:%d: %s (errno %d) %s\n", initiator ? "initiator" : "target", basename(file),
            line, message, last_errno, activity);
    _exit(1);
}

/* The C library's takes the loader's lock, so any case that makes softfabric call it could deadlock in a constructor. */
int __cxa_thread_atexit_impl(void (*destructor)(void *), void *object, void *library)
{
    Dl_info caller;
    if (dladdr(library, &caller) && strstr(caller.dli_fname, "/libsoftfabric"))
        FAIL("softfabric has used a thread-local with a destructor");
    typeof(__cxa_thread_atexit_impl) *next = dlsym(RTLD_NEXT, "__cxa_thread_atexit_impl");
    return next(destructor, object, library);
}

double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static int entries(const char *path)
{
    int count = 0;
    DIR *directory = opendir(path);
    while (readdir(directory))
        count++;
    closedir(directory);
    return count;
}

int open_descriptors(void) { return entries("/proc/self/fd"); }

int running_threads(void) { return entries("/proc/self/task") - 2; }

long heap_bytes(void) { return mallinfo2().uordblks + mallinfo2().hblkhd; }

long status_bytes(const char *field)
{
    char line[256];
    long kibibytes = -1;
    FILE *file = fopen("/proc/self/status", "r");
    CHECK(file);
    while (kibibytes < 0 && fgets(line, sizeof line, file))
        if (!strncmp(line, field, strlen(field)))
            kibibytes = atol(line + strlen(field) + 1);
    fclose(file);
    CHECK(kibibytes >= 0);
    return kibibytes << 10;
}

/* Empty if the process has gone. */
static char *link_of(pid_t process, const char *name, char target[PATH_MAX])
{
    char link[64];
    snprintf(link, sizeof link, "/proc/%d/%s", process, name);
    ssize_t length = readlink(link, target, PATH_MAX - 1);
    target[length < 0 ? 0 : length] = 0;
    return target;
}

static pid_t agent_of(pid_t member)
{
    DIR *processes = opendir("/proc");
    char host[PATH_MAX], target[PATH_MAX];
    int found = 0;
    pid_t agent = 0;
    link_of(member, "ns/net", host);
    for (struct dirent *entry; (entry = readdir(processes));) {
        pid_t pid = atoi(entry->d_name);
        if (!strcmp(link_of(pid, "exe", target), getenv("SOFTFABRIC_AGENT")) && !strcmp(link_of(pid, "ns/net", target), host))
            found++, agent = pid;
    }
    closedir(processes);
    EQUAL(found, 1);
    return agent;
}

pid_t the_agent(void) { return agent_of(getpid()); }

int stop_the_agent_of(pid_t member)
{
    int ends[2];
    pid_t agent = agent_of(member);
    OK(pipe(ends));
    pid_t resumer = fork();
    if (!resumer) {
        close(ends[1]);
        _exit(read(ends[0], &(char){0}, 1) + kill(agent, SIGCONT));
    }
    /* The harness kills the case's process group when it ends, which could leave the agent stopped for good. */
    OK(setpgid(resumer, resumer));
    OK(kill(agent, SIGSTOP));
    return ends[1];
}

void doing(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(activity, sizeof activity, format, arguments);
    va_end(arguments);
}

void stderr_names(const char *format, ...)
{
    char text[200];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    dprintf(1, "stderr names: %s\n", text);
}

void split(void)
{
    int ends[2];
    OK(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends));
    CHECK((target_pid = fork()) >= 0);
    initiator = target_pid != 0;
    if (!initiator)
        OK(prctl(PR_SET_PDEATHSIG, SIGKILL));
    if (!initiator && getenv("TARGET_HOST"))
        OK(setns(open(getenv("TARGET_HOST"), O_RDONLY | O_CLOEXEC), CLONE_NEWNET));
    peer_socket = ends[initiator];
    close(ends[!initiator]);
}

void tell(const void *data, size_t size)
{
    EQUAL(send(peer_socket, data, size, MSG_NOSIGNAL), size);
}

void hear(void *data, size_t size)
{
    if (recv(peer_socket, data, size, MSG_WAITALL) != (ssize_t)size)
        FAIL("the other process has ended");
}

void meet(void)
{
    char token = 'm';
    tell(&token, 1);
    hear(&token, 1);
    EQUAL(token, 'm');
}

void deny_cross_memory(void)
{
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_userfaultfd, 3, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_process_vm_readv, 2, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_process_vm_writev, 1, 0),
        BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW),
        BPF_STMT(BPF_RET, SECCOMP_RET_ERRNO | EPERM),
    };
    OK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
    OK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){COUNT(rules), rules}));
    CHECK(process_vm_writev(getpid(), NULL, 0, NULL, 0, 0) == -1 && errno == EPERM);
}

int main(int argc, char **argv)
{
    if (getenv("DENY_CROSS_MEMORY"))
        deny_cross_memory();
    for (size_t i = 0; i < case_count; i++) {
        if (argc == 1) {
            puts(cases[i].name);
        } else if (!strcmp(argv[1], cases[i].name)) {
            cases[i].body();
            if (peer_socket >= 0)
                meet();
            int status = 0;
            if (target_pid)
                EQUAL(waitpid(target_pid, &status, 0), target_pid);
            EQUAL(status, 0);
            return 0;
        }
    }
    if (argc > 1)
        FAIL("no case is named %s", argv[1]);
    return 0;
}
