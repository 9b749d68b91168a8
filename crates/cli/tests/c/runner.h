/* Named cases, checks, and a second process to play the peer. Run a case as `PROGRAM CASE`; `PROGRAM` lists them. */
#pragma once

#include <errno.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))

void add_case(const char *name, void (*body)(void));

#define CASE(name) \
    static void name(void); \
    __attribute__((constructor)) static void add_##name(void) { add_case(#name, name); } \
    static void name(void)

__attribute__((noreturn, format(printf, 3, 4))) void fail_at(const char *file, int line, const char *format, ...);
#define FAIL(...) fail_at(__FILE__, __LINE__, __VA_ARGS__)

#define CHECK(condition) ((condition) ? (void)0 : FAIL("%s", #condition))

#define EQUAL(actual, expected) \
    do { \
        long long actual_ = (actual), expected_ = (expected); \
        if (actual_ != expected_) \
            FAIL("%s is %lld, not %s (%lld)", #actual, actual_, #expected, expected_); \
    } while (0)

#define OK(call) EQUAL(call, 0)

/* A call that returns NULL and sets errno. */
#define REFUSED(call, expected) \
    do { \
        errno = 0; \
        CHECK(!(call)); \
        EQUAL(errno, expected); \
    } while (0)

#define WAIT_UNTIL(condition) \
    for (double deadline_ = now() + 20; !(condition); usleep(20)) \
        if (now() > deadline_) \
            FAIL("timed out waiting for %s", #condition)

/* Runs `softfabric fault` on this fabric. */
#define INJECT(format, ...) \
    do { \
        char line_[200]; \
        snprintf(line_, sizeof line_, "\"$SOFTFABRIC_AGENT\" fault " format " >/dev/null", ##__VA_ARGS__); \
        OK(system(line_)); \
    } while (0)

double now(void);
int open_descriptors(void);
/* Has seccomp refuse `process_vm_readv`, `process_vm_writev` and `userfaultfd`. $DENY_CROSS_MEMORY does so for any case. */
void deny_cross_memory(void);
int running_threads(void);
long heap_bytes(void);
/* A size in `/proc/self/status`, such as VmRSS. */
long status_bytes(const char *field);
/* Each test has its own copy of the binary, so the one process that runs it on this host is the agent that this case started. */
pid_t the_agent(void);
/* Stops the agent on that process's host until the returned descriptor is closed, which the caller's end does too. */
int stop_the_agent_of(pid_t);

/* Says what the case is doing, for the message of a failed check. */
__attribute__((format(printf, 1, 2))) void doing(const char *format, ...);

/*
 * Has the harness check that the library's lines on stderr hold this text, in any letter case. In a case that
 * never calls it, stderr must stay empty.
 */
__attribute__((format(printf, 1, 2))) void stderr_names(const char *format, ...);

/* Forks. Both processes go on through the case: the parent as the initiator, the child as the target.
 * The target moves to the network namespace that $TARGET_HOST names, if it is set. */
void split(void);
extern bool initiator;
extern pid_t target_pid;
extern int peer_socket;

void tell(const void *data, size_t size);
void hear(void *data, size_t size);
/* Returns once the other process has called it too. */
void meet(void);
