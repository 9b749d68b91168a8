/* Repeated and large requests, for which the library caches its lookups and both processes share the copying. */
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include "rig.h"

enum { LARGE = 5 << 20, MESSAGES = 20000, SLOT = 64, STOPS = 60 };

/* A target that polls helps from its poll. */
static void poll_until_told(struct end *e)
{
    while (!is_readable(peer_socket))
        for (int i = 0; i < 1000; i++)
            CHECK(is_empty(e->send_cq));
}

static void move_large_ranges(bool target_polls)
{
    static const size_t lengths[] = {
        256 << 10, (256 << 10) + 1, 512 << 10, (1 << 20) + 3, (2 << 20) + 8, (2 << 20) + (256 << 10) + 1, LARGE - 22,
    };
    static const enum ibv_wr_opcode opcodes[] = {IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ, IBV_WR_SEND};
    struct end *e = connected_pair(WITH(.size = LARGE));
    for (size_t turn = 0; turn < COUNT(lengths) * COUNT(opcodes); turn++) {
        size_t length = lengths[turn % COUNT(lengths)], offset = turn + 1;
        enum ibv_wr_opcode opcode = opcodes[turn % COUNT(opcodes)];
        doing("with opcode %d and %zu bytes", opcode, length);
        memset(e->buffer, BLANK, LARGE);
        if (initiator != (opcode == IBV_WR_RDMA_READ))
            fill(e->buffer + offset, length, turn);
        if (!initiator && opcode == IBV_WR_SEND)
            receive(e, offset, length);
        meet();
        if (initiator)
            perform(e, opcode, offset, length);
        else if (target_polls)
            poll_until_told(e);
        meet();
        if (!initiator && opcode == IBV_WR_SEND)
            EQUAL(RECEIVED(e, IBV_WC_SUCCESS).byte_len, length);
        check_blank(e->buffer, offset);
        check_filled(e->buffer + offset, length, turn);
        check_blank(e->buffer + offset + length, LARGE - offset - length);
    }
}

CASE(large_copies_are_whole_with_a_target_that_polls) { move_large_ranges(true); }
CASE(large_copies_are_whole_with_a_target_that_sleeps) { move_large_ranges(false); }

static void *stop_target_soon(void *seed)
{
    usleep(rand_r(seed) % 1000);
    OK(kill(target_pid, SIGSTOP));
    return NULL;
}

CASE(a_target_stopped_while_it_helps_neither_blocks_a_write_nor_copies_later)
{
    enum { LENGTH = 1 << 20 };
    struct end *e = connected_pair(WITH(.size = LENGTH));
    for (unsigned round = 1; round <= STOPS; round++) {
        doing("with seed %u", round);
        if (initiator) {
            unsigned seed = round;
            pthread_t stopper;
            fill(e->buffer, LENGTH, round);
            OK(pthread_create(&stopper, NULL, stop_target_soon, &seed));
            do
                perform(e, IBV_WR_RDMA_WRITE, 0, LENGTH);
            while (!waitpid(target_pid, NULL, WUNTRACED | WNOHANG));
            OK(pthread_join(stopper, NULL));
            memset(e->buffer, BLANK, LENGTH);
            OK(kill(target_pid, SIGCONT));
        } else {
            poll_until_told(e);
        }
        meet();
        if (!initiator)
            check_filled(e->buffer, LENGTH, round);
        meet();
    }
}

CASE(a_stream_of_small_sends_arrives_in_order_whatever_the_size_of_a_poll)
{
    struct end *e = connected_pair(WITH(.depth = 256, .cq_size = 256));
    for (int i = 0; !initiator && i < 256; i++)
        receive(e, i * SLOT, SLOT);
    for (uint32_t n = 0; initiator && n < MESSAGES; n++) {
        struct request r;
        fill(e->buffer, n % 41, n);
        prepare(&r, e, n % 3 ? IBV_WR_SEND : IBV_WR_SEND_WITH_IMM, 0, n % 41);
        r.wr.imm_data = n;
        OK(post(e, &r.wr));
        SENT(e, IBV_WC_SUCCESS);
    }
    for (uint32_t n = 0; !initiator && n < MESSAGES;) {
        struct ibv_wc wc[40];
        int count;
        WAIT_UNTIL((count = ibv_poll_cq(e->recv_cq, 1 + n % COUNT(wc), wc)) > 0);
        for (int i = 0; i < count; i++, n++) {
            EQUAL(wc[i].status, IBV_WC_SUCCESS);
            EQUAL(wc[i].wr_id, n % 256 * SLOT);
            EQUAL(wc[i].byte_len, n % 41);
            EQUAL(wc[i].wc_flags, n % 3 ? 0 : IBV_WC_WITH_IMM);
            CHECK(n % 3 || wc[i].imm_data == n);
            check_filled(e->buffer + wc[i].wr_id, n % 41, n);
            check_blank(e->buffer + wc[i].wr_id + n % 41, SLOT - n % 41);
            memset(e->buffer + wc[i].wr_id, BLANK, SLOT);
            receive(e, wc[i].wr_id, SLOT);
        }
    }
    meet();
}

/* A region that ends inside a page of shared memory, and has been written a few times. */
static struct end *written_shared_region(void)
{
    split();
    int fd = memfd_create("region", 0);
    OK(ftruncate(fd, 4096));
    uint8_t *page = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    memset(page, BLANK, 4096);
    struct end *e = join(open_end(WITH(.memory = page, .size = 100)));
    if (initiator)
        fill(e->buffer, 40, 1);
    for (int i = 0; initiator && i < 4; i++)
        perform(e, IBV_WR_RDMA_WRITE, 8 * i, 8);
    meet();
    check_filled(e->buffer, 32, 1);
    return e;
}

static void write_is_denied(struct end *e, size_t offset, enum ibv_wc_status status)
{
    meet();
    if (initiator) {
        struct request r;
        prepare(&r, e, IBV_WR_RDMA_WRITE, 32, 8);
        r.wr.wr.rdma.remote_addr = e->peer.buffer + offset;
        OK(post(e, &r.wr));
        SENT(e, status);
    }
    meet();
    if (!initiator)
        check_blank(e->buffer + 32, 4096 - 32);
    stderr_names("refused");
}

CASE(repeated_writes_to_shared_memory_stop_at_the_end_of_the_region)
{
    write_is_denied(written_shared_region(), 93, IBV_WC_REM_ACCESS_ERR);
}

CASE(repeated_writes_to_shared_memory_stop_at_deregistration)
{
    struct end *e = written_shared_region();
    if (!initiator)
        OK(ibv_dereg_mr(e->mr));
    write_is_denied(e, 32, IBV_WC_REM_ACCESS_ERR);
}

CASE(repeated_writes_to_shared_memory_stop_when_the_queue_pair_forbids_them)
{
    struct end *e = written_shared_region();
    if (!initiator)
        OK(ibv_modify_qp(e->qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_RTS}, IBV_QP_STATE | IBV_QP_ACCESS_FLAGS));
    write_is_denied(e, 32, IBV_WC_REM_INV_REQ_ERR);
}

/* A message has landed, and its buffer is unmapped before its completion is polled. The second page stays. */
static struct end *with_a_message_for_unmapped_memory(struct options options)
{
    split();
    options.size = 2 * getpagesize();
    options.memory = mmap(NULL, options.size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    struct end *e = join(open_end(options));
    if (initiator)
        perform(e, IBV_WR_SEND, 0, 100);
    else
        receive(e, 0, 100);
    meet();
    OK(munmap(e->buffer, getpagesize()));
    return e;
}

CASE(a_queue_pair_can_be_destroyed_after_an_unpolled_buffer_is_unmapped)
{
    OK(ibv_destroy_qp(with_a_message_for_unmapped_memory(WITH())->qp));
}

CASE(a_region_can_be_deregistered_after_an_unpolled_buffer_is_unmapped)
{
    OK(ibv_dereg_mr(with_a_message_for_unmapped_memory(WITH())->mr));
}

CASE(a_cq_can_be_resized_after_an_unpolled_buffer_is_unmapped)
{
    OK(ibv_resize_cq(with_a_message_for_unmapped_memory(WITH())->recv_cq, 500));
}

CASE(a_cq_can_be_armed_after_an_unpolled_buffer_is_unmapped)
{
    OK(ibv_req_notify_cq(with_a_message_for_unmapped_memory(WITH(.channel = true))->recv_cq, 0));
}

CASE(sends_can_fill_a_cq_after_an_unpolled_buffer_is_unmapped)
{
    struct end *e = with_a_message_for_unmapped_memory(WITH(.one_cq = true, .cq_size = 8));
    for (int i = 1; !initiator && i < e->send_cq->cqe; i++)
        start(e, IBV_WR_RDMA_WRITE, getpagesize(), 8);
    CHECK(!is_readable(e->context->async_fd));
    if (!initiator) {
        start(e, IBV_WR_RDMA_WRITE, getpagesize(), 8);
        expect_event(e, IBV_EVENT_CQ_ERR);
        stderr_names("overflowed");
    }
    meet();
}

CASE(a_peer_can_overrun_a_cq_after_an_unpolled_buffer_is_unmapped)
{
    struct end *e = with_a_message_for_unmapped_memory(WITH(.cq_size = 8));
    for (int i = 0; i < e->recv_cq->cqe; i++)
        initiator ? perform(e, IBV_WR_SEND, getpagesize(), 8) : receive(e, getpagesize(), 8);
    if (!initiator)
        expect_event(e, IBV_EVENT_CQ_ERR);
    meet();
    stderr_names("overflowed");
}
