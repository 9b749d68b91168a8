/* A card serves requests whether or not the processes behind it run, so a stopped process holds up nobody. */
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include "rig.h"

enum {
    STOPS = 40,
    WINDOW = 16,
    RECEIVES = 2 * WINDOW,
    /* Enough requests for the library to see a steady stream before each stop. */
    RUN_UP = 100,
    SMALL = 64,
    MEDIUM = 16 << 10,
    LARGE = 200 << 10,
    GRH = sizeof(struct ibv_grh),
};

/* The processes talk through this, because one that waited on a socket would not be polling. */
static struct board {
    atomic_long receives_posted, requests_done;
    atomic_int rounds_ended, rounds_checked;
} *board;

static void share_the_board(void)
{
    board = mmap(NULL, sizeof *board, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(board != MAP_FAILED);
}

struct stop {
    pid_t process;
    unsigned seed;
    pthread_t thread;
};

static void *stop_soon(void *argument)
{
    struct stop *stop = argument;
    usleep(rand_r(&stop->seed) % 1000);
    OK(kill(stop->process, SIGSTOP));
    return NULL;
}

static bool has_stopped(pid_t process)
{
    int status;
    if (!waitpid(process, &status, WUNTRACED | WNOHANG))
        return false;
    CHECK(WIFSTOPPED(status));
    return true;
}

/* Request `n` uses slot `n % WINDOW` at the initiator. */
static struct stream {
    struct end *e;
    enum ibv_wr_opcode opcode;
    size_t length;
    struct ibv_ah *ah;
    long posted, completed, received;
} s;

static size_t slot(long index) { return index * (GRH + s.length); }

/* Reads go round one slot more than they land in, so that each brings other bytes than the last one did. */
static long source_of_read(long n) { return n % (WINDOW + 1); }

static void post_next(void)
{
    long n = s.posted++;
    size_t offset = slot(n % WINDOW);
    struct request r;
    prepare(&r, s.e, s.opcode, offset, s.length);
    r.wr.wr_id = n;
    if (s.opcode == IBV_WR_RDMA_READ)
        r.wr.wr.rdma.remote_addr = s.e->peer.buffer + slot(source_of_read(n));
    else if (s.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD)
        r.wr.wr.atomic.remote_addr = s.e->peer.buffer;
    else
        stamp(s.e->buffer + offset, s.length, n);
    if (s.ah)
        aim_datagram(&r, s.ah, s.e->peer.qpn);
    OK(post(s.e, &r.wr));
}

static void check_completion(struct ibv_wc wc)
{
    long n = s.completed++;
    uint8_t *local = s.e->buffer + slot(n % WINDOW);
    EQUAL(wc.status, IBV_WC_SUCCESS);
    EQUAL(wc.wr_id, n);
    if (s.opcode == IBV_WR_RDMA_READ)
        check_stamped(local, s.length, source_of_read(n));
    if (s.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD)
        EQUAL(*(uint64_t *)local, n);
}

static bool may_post(void)
{
    return s.posted - s.completed < WINDOW && (s.opcode != IBV_WR_SEND || s.posted < board->receives_posted);
}

static void advance(void)
{
    struct ibv_wc wc;
    while (may_post())
        post_next();
    for (int i = 0; i < WINDOW / 2 && ibv_poll_cq(s.e->send_cq, 1, &wc) == 1; i++)
        check_completion(wc);
}

static void complete_all(void)
{
    while (s.completed < s.posted)
        check_completion(spin_for_completion(s.e->send_cq));
}

static void stream_and_stop_the_target(int round)
{
    struct stop stop = {target_pid, round};
    for (long goal = s.completed + RUN_UP; s.completed < goal;)
        advance();
    OK(pthread_create(&stop.thread, NULL, stop_soon, &stop));
    while (!has_stopped(target_pid))
        advance();
    OK(pthread_join(stop.thread, NULL));
    complete_all();
    /* These replace whatever the target may have been copying when it stopped. */
    while (may_post())
        post_next();
    complete_all();

    /* The buffers are the program's again, so the target may neither read nor write them when it resumes. */
    memset(s.e->buffer, BLANK, slot(WINDOW));
    board->requests_done = s.completed;
    board->rounds_ended = round;
    OK(kill(target_pid, SIGCONT));
    WAIT_UNTIL(board->rounds_checked == round);
    check_blank(s.e->buffer, slot(WINDOW));
    CHECK(is_empty(s.e->send_cq));
}

static void post_receive(void)
{
    receive(s.e, slot(board->receives_posted % RECEIVES), GRH + s.length);
    board->receives_posted++;
}

static void take_message(struct ibv_wc wc)
{
    size_t header = s.e->options.type == IBV_QPT_UD ? GRH : 0;
    EQUAL(wc.status, IBV_WC_SUCCESS);
    EQUAL(wc.wr_id, slot(s.received % RECEIVES));
    EQUAL(wc.byte_len, header + s.length);
    check_stamped(s.e->buffer + wc.wr_id + header, s.length, s.received++);
    post_receive();
}

static void poll_and_check(int round)
{
    struct ibv_wc wc;
    while (board->rounds_ended < round)
        if (ibv_poll_cq(s.e->recv_cq, 1, &wc) == 1)
            take_message(wc);
    long done = board->requests_done;
    while (s.opcode == IBV_WR_SEND && s.received < done)
        take_message(spin_for_completion(s.e->recv_cq));
    /* These polls give the library a chance to repeat a request. */
    for (int i = 0; i < 100; i++)
        CHECK(is_empty(s.e->recv_cq));
    for (long n = done - WINDOW; s.opcode == IBV_WR_RDMA_WRITE && n < done; n++)
        check_stamped(s.e->buffer + slot(n % WINDOW), s.length, n);
    if (s.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD)
        EQUAL(*(uint64_t *)s.e->buffer, done);
    board->rounds_checked = round;
}

static void *in_a_file(size_t size)
{
    int file = open("/dev/shm", O_TMPFILE | O_RDWR, 0600);
    CHECK(file >= 0);
    OK(ftruncate(file, size));
    void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    CHECK(memory != MAP_FAILED);
    return memory;
}

/* Only the target uses `options.memory`, if there is any. */
static void stop_under(enum ibv_wr_opcode opcode, size_t length, struct options options)
{
    s = (struct stream){.opcode = opcode, .length = length};
    share_the_board();
    split();
    options.size = slot(RECEIVES);
    if (initiator)
        options.memory = NULL;
    s.e = join(open_end(options));
    if (options.type == IBV_QPT_UD)
        s.ah = handle_for(s.e, s.e->peer.gid);
    for (int i = 0; !initiator && i < RECEIVES; i++) {
        if (opcode == IBV_WR_SEND)
            post_receive();
        else if (opcode == IBV_WR_RDMA_READ)
            stamp(s.e->buffer + slot(i), length, i);
        else
            memset(s.e->buffer + slot(i), 0, length);
    }
    meet();
    for (int round = 1; round <= STOPS; round++) {
        doing("with seed %d", round);
        initiator ? stream_and_stop_the_target(round) : poll_and_check(round);
    }
}

CASE(small_writes_to_a_stopped_poller_succeed_and_none_lands_late) { stop_under(IBV_WR_RDMA_WRITE, SMALL, WITH()); }
CASE(medium_writes_to_a_stopped_poller_succeed_and_none_lands_late) { stop_under(IBV_WR_RDMA_WRITE, MEDIUM, WITH()); }
CASE(large_writes_to_a_stopped_poller_succeed_and_none_lands_late) { stop_under(IBV_WR_RDMA_WRITE, LARGE, WITH()); }

CASE(small_writes_to_a_stopped_pollers_file_succeed_and_none_lands_late)
{
    stop_under(IBV_WR_RDMA_WRITE, SMALL, WITH(.memory = in_a_file(RECEIVES * (GRH + SMALL))));
}

CASE(large_writes_to_a_stopped_pollers_file_succeed_and_none_lands_late)
{
    stop_under(IBV_WR_RDMA_WRITE, LARGE, WITH(.memory = in_a_file(RECEIVES * (GRH + LARGE))));
}

CASE(small_reads_from_a_stopped_poller_succeed_and_none_lands_late) { stop_under(IBV_WR_RDMA_READ, SMALL, WITH()); }
CASE(large_reads_from_a_stopped_poller_succeed_and_none_lands_late) { stop_under(IBV_WR_RDMA_READ, LARGE, WITH()); }
CASE(small_sends_to_a_stopped_poller_arrive_once_and_in_order) { stop_under(IBV_WR_SEND, SMALL, WITH()); }
CASE(large_sends_to_a_stopped_poller_arrive_once_and_in_order) { stop_under(IBV_WR_SEND, LARGE, WITH()); }

CASE(small_sends_to_a_stopped_pollers_shared_queue_arrive_once_and_in_order)
{
    stop_under(IBV_WR_SEND, SMALL, WITH(.srq_depth = RECEIVES));
}

CASE(large_sends_to_a_stopped_pollers_shared_queue_arrive_once_and_in_order)
{
    stop_under(IBV_WR_SEND, LARGE, WITH(.srq_depth = RECEIVES));
}

CASE(datagrams_to_a_stopped_poller_arrive_once_and_in_order) { stop_under(IBV_WR_SEND, SMALL, WITH(.type = IBV_QPT_UD)); }
CASE(atomics_on_a_stopped_poller_each_happen_once) { stop_under(IBV_WR_ATOMIC_FETCH_AND_ADD, 8, WITH()); }

CASE(a_stopped_target_takes_as_many_sends_as_it_has_posted_receives)
{
    enum { SENDS = 3000 };
    struct end *e = connected_pair(WITH(.size = SENDS * SMALL, .depth = SENDS, .cq_size = SENDS));
    for (int n = 0; !initiator && n < SENDS; n++)
        receive(e, n * SMALL, SMALL);
    meet();
    if (initiator) {
        OK(kill(target_pid, SIGSTOP));
        WAIT_UNTIL(has_stopped(target_pid));
        for (int n = 0; n < SENDS; n++) {
            stamp(e->buffer + n * SMALL, SMALL, n);
            start(e, IBV_WR_SEND, n * SMALL, SMALL);
        }
        for (int n = 0; n < SENDS; n++)
            EQUAL(SENT(e, IBV_WC_SUCCESS).wr_id, n * SMALL);
        OK(kill(target_pid, SIGCONT));
    } else {
        for (int n = 0; n < SENDS; n++) {
            struct ibv_wc wc = spin_for_completion(e->recv_cq);
            EQUAL(wc.status, IBV_WC_SUCCESS);
            EQUAL(wc.wr_id, n * SMALL);
            check_stamped(e->buffer + n * SMALL, SMALL, n);
        }
    }
}

enum word { SAME_WORD, OTHER_REGION };
enum server { SLEEPS, POLLS };
enum { ADDS_AT_EACH_STOP = 20 };

static void add_one(struct end *e)
{
    start(e, IBV_WR_ATOMIC_FETCH_AND_ADD, 0, 8);
    EQUAL(spin_for_completion(e->send_cq).status, IBV_WC_SUCCESS);
}

static void add_until_the_last_round(void)
{
    struct end *e = join(open_end(WITH()));
    meet();
    while (board->rounds_ended < STOPS) {
        add_one(e);
        board->requests_done++;
    }
}

static void serve_two_clients(int to_stopped, enum word word, enum server server)
{
    int to_initiator = peer_socket;
    /* Words at the same place in their pages are the likeliest to share a lock. */
    struct end *first = open_end(WITH(.memory = aligned_alloc(1 << 16, 1 << 16)));
    struct end *second =
        word == SAME_WORD ? open_sibling(first) : open_end(WITH(.memory = aligned_alloc(1 << 16, 1 << 16)));
    uint64_t *first_word = (uint64_t *)first->buffer, *second_word = (uint64_t *)second->buffer;
    *first_word = *second_word = 0;
    peer_socket = to_stopped;
    join(second);
    meet();
    peer_socket = to_initiator;
    join(first);
    while (server == POLLS && board->rounds_ended < STOPS)
        CHECK(is_empty(first->recv_cq) && is_empty(second->recv_cq));
    meet();
    long total = STOPS * ADDS_AT_EACH_STOP + board->requests_done;
    EQUAL(*first_word + (word == SAME_WORD ? 0 : *second_word), total);
}

/* The target is the server. The initiator is one client, and forks the other, which it stops. */
static void stop_the_other_client(enum word word, enum server server)
{
    int sockets[2], status;
    share_the_board();
    OK(socketpair(AF_UNIX, SOCK_STREAM, 0, sockets));
    split();
    if (!initiator)
        return serve_two_clients(sockets[0], word, server);
    pid_t other = fork();
    CHECK(other >= 0);
    if (!other) {
        OK(prctl(PR_SET_PDEATHSIG, SIGKILL));
        peer_socket = sockets[1];
        add_until_the_last_round();
        exit(0);
    }
    struct end *e = join(open_end(WITH()));
    for (int round = 1; round <= STOPS; round++) {
        doing("with seed %d", round);
        long goal = board->requests_done + RUN_UP;
        WAIT_UNTIL(board->requests_done >= goal);
        stop_soon(&(struct stop){other, round});
        WAIT_UNTIL(has_stopped(other));
        for (int i = 0; i < ADDS_AT_EACH_STOP; i++)
            add_one(e);
        OK(kill(other, SIGCONT));
        board->rounds_ended = round;
    }
    EQUAL(waitpid(other, &status, 0), other);
    EQUAL(status, 0);
    meet();
}

CASE(a_stopped_client_blocks_no_atomic_on_another_region_of_a_sleeper) { stop_the_other_client(OTHER_REGION, SLEEPS); }
CASE(a_stopped_client_blocks_no_atomic_on_another_region_of_a_poller) { stop_the_other_client(OTHER_REGION, POLLS); }
CASE(a_stopped_client_blocks_no_atomic_on_the_same_word_of_a_sleeper) { stop_the_other_client(SAME_WORD, SLEEPS); }
CASE(a_stopped_client_blocks_no_atomic_on_the_same_word_of_a_poller) { stop_the_other_client(SAME_WORD, POLLS); }

enum { BURST = 500, LONG_DATAGRAM = 1000, SHORT_DATAGRAM = 8, SHORT_AT_EACH_STOP = 20 };

static void send_datagram(size_t length, long n)
{
    struct request r;
    stamp(s.e->buffer, length, n);
    prepare(&r, s.e, IBV_WR_SEND, 0, length);
    aim_datagram(&r, s.ah, s.e->peer.qpn);
    OK(post(s.e, &r.wr));
    EQUAL(spin_for_completion(s.e->send_cq).status, IBV_WC_SUCCESS);
}

static void open_datagram_sender(struct address target)
{
    s.e = open_end(WITH(.type = IBV_QPT_UD));
    s.e->peer = target;
    bring_up(s.e);
    s.ah = handle_for(s.e, target.gid);
}

/* It polls only when asked, so its senders fill the receives themselves. */
static void take_two_senders_datagrams(void)
{
    enum { DEPTH = BURST + SHORT_AT_EACH_STOP, ROOM = GRH + LONG_DATAGRAM };
    struct end *e = open_end(WITH(.type = IBV_QPT_UD, .depth = DEPTH, .cq_size = DEPTH, .size = DEPTH * ROOM));
    long of_stopped = 0, of_running = 0;
    bring_up(e);
    for (int n = 0; n < DEPTH; n++)
        receive(e, n * ROOM, ROOM);
    tell(&e->self, sizeof e->self);
    for (int round = 1; round <= STOPS; round++) {
        meet();
        while (of_running < round * SHORT_AT_EACH_STOP || of_stopped < round * BURST) {
            struct ibv_wc wc = spin_for_completion(e->recv_cq);
            EQUAL(wc.status, IBV_WC_SUCCESS);
            long *count = wc.byte_len == ROOM ? &of_stopped : &of_running;
            check_stamped(e->buffer + wc.wr_id + GRH, wc.byte_len - GRH, (*count)++);
            receive(e, wc.wr_id, ROOM);
            if (of_running == round * SHORT_AT_EACH_STOP)
                board->rounds_checked = round;
        }
        board->rounds_ended = round;
    }
}

CASE(a_stopped_sender_holds_up_no_datagram_of_another)
{
    struct address target;
    int status;
    share_the_board();
    split();
    if (!initiator)
        return take_two_senders_datagrams();
    hear(&target, sizeof target);
    pid_t other = fork();
    CHECK(other >= 0);
    open_datagram_sender(target);
    if (!other) {
        OK(prctl(PR_SET_PDEATHSIG, SIGKILL));
        for (int round = 1; round <= STOPS; round++) {
            while (board->requests_done < round * BURST)
                send_datagram(LONG_DATAGRAM, board->requests_done++);
            WAIT_UNTIL(board->rounds_ended == round);
        }
        exit(0);
    }
    for (int round = 1; round <= STOPS; round++) {
        doing("with seed %d", round);
        WAIT_UNTIL(board->requests_done > (round - 1) * BURST + 1);
        stop_soon(&(struct stop){other, round});
        WAIT_UNTIL(has_stopped(other));
        for (int i = 0; i < SHORT_AT_EACH_STOP; i++)
            send_datagram(SHORT_DATAGRAM, s.posted++);
        meet();
        WAIT_UNTIL(board->rounds_checked == round);
        OK(kill(other, SIGCONT));
    }
    EQUAL(waitpid(other, &status, 0), other);
    EQUAL(status, 0);
}
