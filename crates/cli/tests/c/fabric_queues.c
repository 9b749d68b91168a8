/* libfabric's completion queues and counters, and the ways to wait for them. */
#include "fabric_rig.h"

#include <signal.h>
#include <sys/time.h>

#include <poll.h>
#include <pthread.h>

CASE(each_format_holds_its_fields_and_no_more)
{
    static const size_t words[] = {[FI_CQ_FORMAT_CONTEXT] = 1, [FI_CQ_FORMAT_MSG] = 3, [FI_CQ_FORMAT_DATA] = 5,
                                   [FI_CQ_FORMAT_TAGGED] = 6};
    for (int format = FI_CQ_FORMAT_CONTEXT; format <= FI_CQ_FORMAT_TAGGED; format++) {
        struct shape shape = {.format = format, .wait = FI_WAIT_UNSPEC, .condition = FI_CQ_COND_THRESHOLD};
        struct node node = open_node(shape);
        fi_addr_t self = introduce(&node, &node);
        uint64_t entries[3 * 6];
        char buffer[8];
        memset(entries, GUARD, sizeof entries);
        for (uint64_t i = 1; i <= 2; i++) {
            OK(fi_trecv(node.ep, buffer, 8, NULL, 0, 0, UINT64_MAX, CONTEXT(i)));
            OK(fi_tinjectdata(node.ep, "abc", i, 10 + i, self, 20 + i));
        }
        EQUAL(fi_cq_sread(node.cq, entries, 3, (void *)2, 20000), 2);
        for (uint64_t i = 1; i <= 2; i++) {
            uint64_t all[] = {i, FI_TAGGED | FI_RECV | FI_REMOTE_CQ_DATA, i, (uintptr_t)buffer, 10 + i, 20 + i};
            OK(memcmp(entries + (i - 1) * words[format], all, 8 * words[format]));
        }
        check_guards((uint8_t *)(entries + 2 * words[format]), 8);
        EQUAL(fi_cq_read(node.cq, entries, 1), -FI_EAGAIN);
        EQUAL(fi_cq_readerr(node.cq, &(struct fi_cq_err_entry){0}, 0), -FI_EAGAIN);
        close_node(&node);
    }
}

static struct fid_cntr *sends, *receives, *reads, *writes;

static void bind_counters(struct node *node)
{
    struct fid_cntr **counters[] = {&sends, &receives, &reads, &writes};
    const uint64_t flags[] = {FI_SEND, FI_RECV, FI_READ, FI_WRITE};
    for (int i = 0; i < 4; i++) {
        OK(fi_cntr_open(node->domain, &(struct fi_cntr_attr){.wait_obj = FI_WAIT_UNSPEC}, counters[i], NULL));
        OK(fi_ep_bind(node->ep, &(*counters[i])->fid, flags[i]));
    }
}

CASE(selective_completion_hides_successes_and_counters_see_all)
{
    static uint64_t word;
    struct node node = pair((struct shape){.bind_flags = FI_SELECTIVE_COMPLETION, .before_enable = bind_counters});
    struct remote to = expose(&node, &word, 8, FI_REMOTE_READ | FI_REMOTE_WRITE);
    if (initiator) {
        OK(fi_send(node.ep, "a", 1, NULL, node.peer, CONTEXT(1)));
        OK(fi_inject(node.ep, "b", 1, node.peer));
        OK(fi_write(node.ep, &word, 8, NULL, node.peer, to.address, to.key, CONTEXT(1)));
        OK(fi_inject_atomic(node.ep, &word, 1, node.peer, to.address, to.key, FI_UINT64, FI_SUM));
        OK(fi_read(node.ep, &word, 8, NULL, node.peer, to.address, to.key, CONTEXT(1)));
        OK(fi_cntr_wait(reads, 1, 20000) | fi_cntr_wait(writes, 2, 20000) | fi_cntr_wait(sends, 2, 20000));
        expect_nothing(&node);
        OK(fi_control(&node.ep->fid, FI_SETOPSFLAG, &(uint64_t){FI_TRANSMIT | FI_COMPLETION}));
        OK(fi_send(node.ep, "long", 4, NULL, node.peer, CONTEXT(2)));
        expect(&node, 2, FI_MSG | FI_SEND, 0);
        CHECK(fi_cntr_read(sends) == 3 && fi_cntr_read(writes) == 2 && fi_cntr_read(reads) == 1);
        EQUAL(fi_cntr_wait(sends, 4, 10), -FI_ETIMEDOUT);
        OK(fi_cntr_set(sends, 40) | fi_cntr_add(sends, 2) | fi_cntr_seterr(sends, 5) | fi_cntr_adderr(sends, 1));
        CHECK(fi_cntr_read(sends) == 42 && fi_cntr_readerr(sends) == 6);
        return;
    }
    char letters[3];
    for (int i = 0; i < 3; i++)
        OK(fi_recv(node.ep, &letters[i], 1, NULL, 0, CONTEXT(i)));
    EQUAL(fi_cntr_wait(receives, 3, 20000), -FI_EAVAIL);
    CHECK(fi_cntr_read(receives) == 2 && fi_cntr_readerr(receives) == 1);
    expect(&node, 2, FI_MSG | FI_RECV, FI_ETRUNC);
    expect_nothing(&node);
}

static void *read_for_ever(void *cq)
{
    struct fi_cq_tagged_entry entry;
    return (void *)fi_cq_sread(cq, &entry, 1, NULL, -1);
}

CASE(a_blocking_read_ends_by_an_entry_a_signal_or_its_timeout)
{
    struct node node = pair((struct shape){.wait = FI_WAIT_UNSPEC});
    struct fi_cq_tagged_entry entry;
    pthread_t reader;
    void *result;
    double start = now();
    EQUAL(fi_cq_sread(node.cq, &entry, 1, NULL, 30), -FI_EAGAIN);
    CHECK(now() - start >= 0.03);
    OK(pthread_create(&reader, NULL, read_for_ever, node.cq));
    OK(fi_cq_signal(node.cq));
    OK(pthread_join(reader, &result));
    EQUAL((ssize_t)result, -FI_EAGAIN);

    for (int round = 0; round < 500; round++) {
        OK(fi_recv(node.ep, NULL, 0, NULL, 0, NULL));
        if (initiator)
            OK(fi_inject(node.ep, NULL, 0, node.peer));
        EQUAL(fi_cq_sread(node.cq, &entry, 1, NULL, -1), 1);
        if (!initiator)
            OK(fi_inject(node.ep, NULL, 0, node.peer));
    }
}

CASE(the_descriptor_wakes_a_program_that_sleeps_on_it)
{
    struct node node = pair((struct shape){.wait = FI_WAIT_FD});
    struct pollfd waiting = {.events = POLLIN};
    struct fid *cq = &node.cq->fid;
    OK(fi_control(cq, FI_GETWAIT, &waiting.fd));
    for (int round = 0; round < 100; round++) {
        if (initiator) {
            meet();
            OK(fi_inject(node.ep, NULL, 0, node.peer));
            continue;
        }
        OK(fi_recv(node.ep, NULL, 0, NULL, 0, CONTEXT(1)));
        OK(fi_trywait(node.fabric, &cq, 1));
        EQUAL(poll(&waiting, 1, 0), 0);
        meet();
        EQUAL(poll(&waiting, 1, 20000), 1);
        EQUAL(fi_trywait(node.fabric, &cq, 1), -FI_EAGAIN);
        expect(&node, 1, FI_MSG | FI_RECV, 0);
    }
}

#define THREADS 3
#define EACH 3000

static struct node shared;
static _Atomic int arrivals[THREADS * EACH], numbers[THREADS * EACH];

static void *exchange(void *argument)
{
    for (int i = (intptr_t)argument * EACH, end = i + EACH; i < end; i++) {
        POST(fi_trecv(shared.ep, (void *)&numbers[i], sizeof i, NULL, 0, i, 0, CONTEXT(i)));
        POST(fi_tinject(shared.ep, &i, sizeof i, shared.peer, i));
    }
    for (int i = 0; i < EACH; i++)
        arrivals[(intptr_t)next_entry(&shared).op_context]++;
    return NULL;
}

CASE(threads_share_an_endpoint)
{
    pthread_t threads[THREADS];
    shared = pair((struct shape){0});
    for (intptr_t i = 0; i < THREADS; i++)
        OK(pthread_create(&threads[i], NULL, exchange, (void *)i));
    for (int i = 0; i < THREADS; i++)
        OK(pthread_join(threads[i], NULL));
    for (int i = 0; i < THREADS * EACH; i++)
        CHECK(arrivals[i] == 1 && numbers[i] == i);
}

static void ignore(int signal) {}

CASE(a_signal_handler_ends_every_blocking_call)
{
    struct node node = open_node((struct shape){.wait = FI_WAIT_UNSPEC});
    struct fid_cntr *counter;
    struct fi_cq_tagged_entry entry;
    OK(fi_cntr_open(node.domain, &(struct fi_cntr_attr){.wait_obj = FI_WAIT_UNSPEC}, &counter, NULL));
    for (int variant = 0; variant < 4; variant++) {
        int timeout = variant & 1 ? -1 : 10000;
        OK(sigaction(SIGALRM, &(struct sigaction){.sa_handler = ignore, .sa_flags = variant & 2 ? SA_RESTART : 0}, NULL));
        OK(setitimer(ITIMER_REAL, &(struct itimerval){{0, 20000}, {0, 20000}}, NULL));
        EQUAL(fi_cq_sread(node.cq, &entry, 1, NULL, timeout), -FI_EINTR);
        EQUAL(fi_eq_sread(node.eq, &(uint32_t){0}, &entry, sizeof entry, timeout, 0), -FI_EINTR);
        EQUAL(fi_cntr_wait(counter, 1, timeout), -FI_EINTR);
    }
    OK(setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL));
}
