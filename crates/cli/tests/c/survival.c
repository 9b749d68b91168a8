/* Peers that die, regions that go away, threads and children. */
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/wait.h>
#include <time.h>

#include "rig.h"

/* A buffer under load is a row of slots. Each side reads only what never changes, so every message can be checked. */
enum { SLOT = 1 << 16, RECEIVES = 8, WINDOW = 8, KILLS = 1000 };
enum { SOURCE, WRITTEN, COUNTER, UNTOUCHED, FETCHED, INBOX = FETCHED + WINDOW, SLOTS = INBOX + RECEIVES };

struct load {
    struct end *e;
    uint64_t posted, completed, failed;
};

static struct load open_load(int timeout)
{
    struct end *e = open_end(WITH(.size = SLOTS * SLOT, .timeout = timeout, .retry_cnt = 1));
    fill(e->buffer + SOURCE * SLOT, SLOT, 1);
    join(e);
    for (int i = 0; i < RECEIVES; i++)
        receive(e, (INBOX + i) * SLOT, SLOT);
    return (struct load){e};
}

static void post_next(struct load *load)
{
    static const struct {
        enum ibv_wr_opcode opcode;
        size_t length, remote_slot;
    } mix[WINDOW] = {
        {IBV_WR_SEND, 8}, {IBV_WR_RDMA_WRITE, SLOT, WRITTEN}, {IBV_WR_SEND, 24}, {IBV_WR_RDMA_READ, SLOT, SOURCE},
        {IBV_WR_SEND, 9000}, {IBV_WR_ATOMIC_FETCH_AND_ADD, 8, COUNTER}, {IBV_WR_RDMA_WRITE, 8, WRITTEN}, {IBV_WR_SEND, 200},
    };
    size_t turn = load->posted % WINDOW;
    bool fetches = mix[turn].opcode == IBV_WR_RDMA_READ || mix[turn].opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
    struct request r;
    prepare(&r, load->e, mix[turn].opcode, mix[turn].remote_slot * SLOT, mix[turn].length);
    r.sge[0] = span(load->e, (fetches ? FETCHED + turn : SOURCE) * SLOT, mix[turn].length);
    r.wr.wr_id = load->posted++;
    OK(post(load->e, &r.wr));
}

/* Long reads are checked in full only now and then, so that most of the time passes inside the library. */
static void check_and_clear(uint8_t *message, size_t length, bool in_full)
{
    check_filled(message, in_full || length < 256 ? length : 256, 1);
    CHECK(message[length - 1] != BLANK);
    message[0] = message[length - 1] = BLANK;
}

static void step(struct load *load, bool posting)
{
    struct end *e = load->e;
    struct ibv_wc wc;
    if (posting && !load->failed && load->posted - load->completed < WINDOW)
        post_next(load);
    if (ibv_poll_cq(e->send_cq, 1, &wc)) {
        EQUAL(wc.wr_id, load->completed++);
        if (wc.status != IBV_WC_SUCCESS || load->failed)
            EQUAL(wc.status, load->failed++ ? IBV_WC_WR_FLUSH_ERR : IBV_WC_RETRY_EXC_ERR);
        else if (wc.opcode == IBV_WC_RDMA_READ)
            check_and_clear(e->buffer + (FETCHED + wc.wr_id % WINDOW) * SLOT, SLOT, wc.wr_id % 128 < WINDOW);
    }
    if (ibv_poll_cq(e->recv_cq, 1, &wc) && wc.status != IBV_WC_WR_FLUSH_ERR) {
        EQUAL(wc.status, IBV_WC_SUCCESS);
        check_and_clear(e->buffer + wc.wr_id, wc.byte_len, true);
        receive(e, wc.wr_id, SLOT);
    }
}

static void run_until_killed(unsigned seed, bool posting)
{
    struct load load = open_load(8);
    timer_t timer;
    srand(seed);
    OK(timer_create(CLOCK_MONOTONIC, &(struct sigevent){.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGKILL}, &timer));
    OK(timer_settime(timer, 0, &(struct itimerspec){.it_value.tv_nsec = 1 + rand() % 5000000}, NULL));
    for (;;)
        step(&load, posting);
}

static void outlive(bool posting)
{
    struct load load = open_load(8);
    for (double deadline = now() + 20; !load.failed || load.completed < load.posted;) {
        CHECK(now() < deadline);
        /* The socket turns readable when the victim is dead. */
        posting = posting || is_readable(peer_socket);
        step(&load, posting);
    }
    check_filled(load.e->buffer + SOURCE * SLOT, SLOT, 1);
    check_blank(load.e->buffer + COUNTER * SLOT + 8, (UNTOUCHED + 1 - COUNTER) * SLOT - 8);
    close_end(load.e);
}

/* The initiator outlives one victim after another. In turn the victim posts, the survivor does, or both do. */
CASE(a_peer_killed_at_any_moment_fails_the_survivors_requests_and_nothing_else)
{
    split();
    int descriptors = 0;
    /* An open device keeps the survivor's state alive from one victim to the next. */
    struct ibv_context *held = initiator ? open_device() : NULL;
    for (unsigned seed = 1; seed <= KILLS; seed++) {
        doing("with seed %u", seed);
        if (initiator) {
            outlive(seed % 3 != 0);
        } else {
            pid_t victim = fork();
            if (!victim)
                run_until_killed(seed, seed % 3 != 1);
            int status;
            EQUAL(waitpid(victim, &status, 0), victim);
            EQUAL(status, SIGKILL);
        }
        meet();
        if (seed == 10)
            descriptors = open_descriptors();
    }
    CHECK(open_descriptors() <= descriptors + 4);
    OK(held ? ibv_close_device(held) : 0);
    stderr_names("IBV_WC_RETRY_EXC_ERR");
}

/* Programs such as `ibv_srq_pingpong` send once more than their peer receives, and exit long before a card gives up. */
CASE(a_request_to_an_ended_peer_waits_for_its_timers_or_a_second)
{
    struct end *e = connected_pair(WITH(.timeout = 31));
    if (!initiator)
        exit(0);
    OK(waitid(P_PID, target_pid, &(siginfo_t){0}, WEXITED | WNOWAIT));
    peer_socket = -1;
    double began = now();
    start(e, IBV_WR_SEND, 0, 8);
    SENT(e, IBV_WC_RETRY_EXC_ERR);
    CHECK(now() - began > 0.9);
    stderr_names("IBV_WC_RETRY_EXC_ERR");
}

/* It has the lowest priority, so the thread that it wakes takes the core in the middle of its poll. */
static void *poll_and_give_way(void *cq)
{
    OK(sched_setscheduler(0, SCHED_IDLE, &(struct sched_param){0}));
    return poll_for_ever(cq);
}

static void keep_to_one_core(void)
{
    cpu_set_t allowed, chosen = {};
    OK(sched_getaffinity(0, sizeof allowed, &allowed));
    int core = initiator ? 0 : CPU_SETSIZE - 1;
    while (!CPU_ISSET(core, &allowed))
        core += initiator ? 1 : -1;
    CPU_SET(core, &chosen);
    OK(sched_setaffinity(0, sizeof chosen, &chosen));
}

static void end_at_the_event_of(enum ibv_wr_opcode opcode)
{
    enum { MESSAGES = 5000 };
    struct end *e = connected_pair(WITH(.channel = true, .depth = MESSAGES, .cq_size = MESSAGES));
    keep_to_one_core();
    if (!initiator) {
        for (int i = 0; i < MESSAGES; i++)
            receive(e, 0, 8);
        OK(ibv_req_notify_cq(e->recv_cq, true));
        OK(pthread_create(&(pthread_t){0}, NULL, poll_and_give_way, e->send_cq));
        meet();
        OK(ibv_get_cq_event(e->channel, &(struct ibv_cq *){NULL}, &(void *){NULL}));
        raise(SIGKILL);
    }
    meet();
    for (int i = 1; i <= MESSAGES; i++) {
        struct request r;
        prepare(&r, e, opcode, 0, 8);
        r.wr.send_flags |= i == MESSAGES ? IBV_SEND_SOLICITED : 0;
        OK(post(e, &r.wr));
        struct ibv_wc wc;
        while (!ibv_poll_cq(e->send_cq, 1, &wc))
            continue;
        EQUAL(wc.status, IBV_WC_SUCCESS);
    }
    int status;
    EQUAL(waitpid(target_pid, &status, 0), target_pid);
    EQUAL(status, SIGKILL);
    exit(0);
}

CASE(a_send_succeeds_though_its_receiver_ends_at_the_event) { end_at_the_event_of(IBV_WR_SEND); }
CASE(a_write_succeeds_though_its_receiver_ends_at_the_event) { end_at_the_event_of(IBV_WR_RDMA_WRITE_WITH_IMM); }

/* A call that a stopped peer held up would be ended by the alarm. Regions stay, as deregistration may wait. */
CASE(a_stopped_peer_holds_up_no_call)
{
    /* Whether the peer's requests have time to fail varies. */
    OK(setenv("SOFTFABRIC_QUIET", "1", 1));
    split();
    for (unsigned seed = 1; seed <= 100; seed++) {
        doing("with seed %u", seed);
        struct load load = open_load(12);
        struct end *e = load.e;
        if (!initiator) {
            while (!is_readable(peer_socket))
                step(&load, true);
        } else {
            for (double until = now() + seed * 20e-6; now() < until;)
                step(&load, seed % 2);
            OK(kill(target_pid, SIGSTOP));
            EQUAL(waitpid(target_pid, NULL, WUNTRACED), target_pid);
            alarm(20);
            for (int i = 0; i < 100; i++)
                step(&load, true);
            OK(ibv_req_notify_cq(e->recv_cq, 0));
            OK(ibv_resize_cq(e->recv_cq, 512));
            OK(ibv_dereg_mr(ibv_reg_mr(e->pd, e->buffer, SLOT, FULL_ACCESS)));
            move_to(e, IBV_QPS_ERR);
            move_to(e, IBV_QPS_RESET);
            alarm(0);
            OK(kill(target_pid, SIGCONT));
        }
        meet();
        close_end(e);
    }
}

CASE(a_peer_killed_while_it_reads_does_not_block_another_peers_messages)
{
    for (int round = 0; round < 40; round++) {
        split();
        struct end *reading = join(open_end(WITH(.depth = 256, .cq_size = 512)));
        if (!initiator)
            for (;;)
                perform(reading, IBV_WR_RDMA_READ, 0, 8);
        struct end *own = open_sibling(reading);
        bring_up(own);
        for (int batch = 0; batch < 4 + round % 5; batch++) {
            for (int i = 0; i < 100; i++) {
                receive(own, 0, 8);
                perform(own, IBV_WR_SEND, 1024, 8);
            }
            if (batch == 3 + round % 5) {
                usleep(round * 3);
                OK(kill(target_pid, SIGKILL));
            }
            for (int i = 0; i < 100; i++)
                RECEIVED(own, IBV_WC_SUCCESS);
        }
        EQUAL(waitpid(target_pid, NULL, 0), target_pid);
        close(peer_socket);
    }
    target_pid = 0, peer_socket = -1;
}

CASE(no_write_lands_after_deregistration_returns)
{
    enum { LENGTH = 1 << 20 };
    split();
    for (int round = 0; round < 50; round++) {
        struct end *e = join(open_end(WITH(.size = LENGTH)));
        if (initiator) {
            memset(e->buffer, 1, LENGTH);
            enum ibv_wc_status status;
            do
                start(e, IBV_WR_RDMA_WRITE, 0, LENGTH);
            while (!(status = next_completion(e, e->send_cq).status));
            EQUAL(status, IBV_WC_REM_ACCESS_ERR);
        } else {
            WAIT_UNTIL(*(volatile uint8_t *)e->buffer != BLANK);
            OK(ibv_dereg_mr(e->mr));
            e->mr = NULL;
            /* From the end, so as to cross a copy that is still under way. */
            for (size_t left = LENGTH; left; left -= 4096)
                memset(e->buffer + left - 4096, BLANK, 4096);
        }
        meet();
        if (!initiator)
            check_blank(e->buffer, LENGTH);
        close_end(e);
    }
    stderr_names("IBV_WC_REM_ACCESS_ERR");
}

CASE(a_peer_that_has_called_exec_is_gone)
{
    struct end *e = connected_pair(WITH(.timeout = 11, .retry_cnt = 1));
    if (initiator)
        perform(e, IBV_WR_RDMA_WRITE, 0, 8);
    meet();
    if (!initiator) {
        /* cat echoes, so it answers every `meet`, and ends when the initiator hangs up. */
        CHECK(dup2(peer_socket, 0) == 0 && dup2(peer_socket, 1) == 1);
        execlp("cat", "cat", NULL);
        FAIL("cannot run cat");
    }
    meet();
    start(e, IBV_WR_RDMA_WRITE, 0, 8);
    SENT(e, IBV_WC_RETRY_EXC_ERR);
    close(peer_socket);
    peer_socket = -1;
    stderr_names("IBV_WC_RETRY_EXC_ERR");
}

CASE(a_child_does_not_keep_its_dead_parent_alive)
{
    struct end *e = connected_pair(WITH(.timeout = 11, .retry_cnt = 1));
    if (!initiator) {
        if (fork())
            _exit(0);
        meet();
        _exit(0);
    }
    EQUAL(waitpid(target_pid, NULL, 0), target_pid);
    target_pid = 0;
    start(e, IBV_WR_SEND, 0, 8);
    SENT(e, IBV_WC_RETRY_EXC_ERR);
    stderr_names("IBV_WC_RETRY_EXC_ERR");
}

static void exchange_messages(struct end *e, uint32_t seed)
{
    fill(e->buffer, 5000, seed + initiator);
    receive(e, 8000, 5000);
    perform(e, IBV_WR_SEND, 0, 5000);
    RECEIVED(e, IBV_WC_SUCCESS);
    check_filled(e->buffer + 8000, 5000, seed + !initiator);
}

CASE(fork_and_system_leave_the_parent_working)
{
    OK(ibv_fork_init());
    struct end *e = connected_pair(WITH());
    exchange_messages(e, 10);
    EQUAL(system("exit 3"), 3 << 8);
    exchange_messages(e, 20);
    pid_t child = fork();
    if (!child) {
        memset(e->buffer, 0, e->options.size);
        exit(0);
    }
    exchange_messages(e, 30);
    int status;
    EQUAL(waitpid(child, &status, 0), child);
    EQUAL(status, 0);
    exchange_messages(e, 40);
}

CASE(a_child_can_open_the_device_for_itself_and_talk_to_its_parent)
{
    struct end *before = open_end(WITH());
    split();
    exchange_messages(join(initiator ? before : open_end(WITH())), 10);
}

enum { THREADS = 4, EACH = 5000, TOTAL = THREADS * EACH };
static uint8_t seen[TOTAL];
static uint64_t tickets, finished;

static void see_once(uint64_t number)
{
    CHECK(number < TOTAL);
    EQUAL(__atomic_fetch_add(&seen[number], 1, __ATOMIC_RELAXED), 0);
    __atomic_fetch_add(&finished, 1, __ATOMIC_RELAXED);
}

/* Sends numbers or receives them. Whichever thread polls a completion accounts for it. */
static void *share_queues(void *end)
{
    struct end *e = end;
    for (double deadline = now() + 60; __atomic_load_n(&finished, __ATOMIC_RELAXED) < TOTAL;) {
        CHECK(now() < deadline);
        uint64_t number = __atomic_load_n(&tickets, __ATOMIC_RELAXED);
        if (initiator && number < TOTAL && number < __atomic_load_n(&finished, __ATOMIC_RELAXED) + 32 &&
            __sync_bool_compare_and_swap(&tickets, number, number + 1)) {
            ((uint64_t *)e->buffer)[number] = number;
            start(e, IBV_WR_SEND, number * 8, 8);
        }
        struct ibv_wc wc[3];
        int count = ibv_poll_cq(initiator ? e->send_cq : e->recv_cq, COUNT(wc), wc);
        CHECK(count >= 0);
        if (!count)
            sched_yield();
        for (int i = 0; i < count; i++) {
            EQUAL(wc[i].status, IBV_WC_SUCCESS);
            see_once(*(uint64_t *)(e->buffer + wc[i].wr_id));
            if (!initiator)
                receive(e, wc[i].wr_id, 8);
        }
    }
    return NULL;
}

CASE(threads_may_share_a_queue_pair_and_a_cq)
{
    struct end *e = connected_pair(WITH(.size = TOTAL * 8));
    for (int i = 0; !initiator && i < 64; i++)
        receive(e, i * 8, 8);
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++)
        OK(pthread_create(&threads[i], NULL, share_queues, e));
    for (int i = 0; i < THREADS; i++)
        OK(pthread_join(threads[i], NULL));
}

CASE(atomics_from_two_processes_lose_no_update)
{
    struct end *e = connected_pair(WITH());
    uint64_t *counter = (uint64_t *)e->buffer;
    struct end *adder = e;
    if (!initiator) {
        *counter = 0;
        bring_up(adder = open_sibling(e));
    }
    meet();
    struct request r;
    prepare(&r, adder, IBV_WR_ATOMIC_FETCH_AND_ADD, 0, 8);
    r.sge[0] = span(e, 64, 8);
    for (int i = 0; i < TOTAL; i++) {
        OK(post(adder, &r.wr));
        SENT(adder, IBV_WC_SUCCESS);
    }
    meet();
    if (!initiator)
        EQUAL(*counter, 2 * TOTAL);
}
