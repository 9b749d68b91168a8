/*
 * Programs that rely on an order which no card promises. Each has a corrected twin, which runs where $CORRECTED is set.
 * All else is freed, so that there is no other finding.
 */
#include "rig.h"

#define IS_CORRECTED (getenv("CORRECTED") != NULL)

enum { REMOTE = 4096 };

static struct end *looped(struct end *e)
{
    bring_up(e);
    return e;
}

static void close_sibling(struct end *e)
{
    OK(ibv_destroy_qp(e->qp));
    OK(ibv_destroy_cq(e->send_cq));
    OK(ibv_destroy_cq(e->recv_cq));
    free(e);
}

/* Moves 64 bytes between two offsets of the one buffer. */
static void move(struct end *e, enum ibv_wr_opcode opcode, size_t local, size_t remote, int flags)
{
    struct request r;
    prepare(&r, e, opcode, local, 64);
    r.wr.wr.rdma.remote_addr = e->peer.buffer + remote;
    r.wr.send_flags |= flags;
    OK(post(e, &r.wr));
}

/* Returns whether the read got what was there before the write. */
static bool read_and_overwrite(struct end *e, int flags)
{
    fill(e->buffer + REMOTE, 64, 1);
    fill(e->buffer + 64, 64, 2);
    uint8_t before[64];
    memcpy(before, e->buffer + REMOTE, 64);
    move(e, IBV_WR_RDMA_READ, 0, REMOTE, 0);
    move(e, IBV_WR_RDMA_WRITE, 64, REMOTE, flags);
    EQUAL(SENT(e, IBV_WC_SUCCESS).opcode, IBV_WC_RDMA_READ);
    EQUAL(SENT(e, IBV_WC_SUCCESS).opcode, IBV_WC_RDMA_WRITE);
    check_filled(e->buffer + REMOTE, 64, 2);
    return !memcmp(before, e->buffer, 64);
}

CASE(a_write_follows_a_read_of_its_target)
{
    struct end *e = looped(open_end(WITH()));
    CHECK(read_and_overwrite(e, IS_CORRECTED ? IBV_SEND_FENCE : 0) || !IS_CORRECTED);
    close_end(e);
}

CASE(a_write_forwards_what_a_read_fetches)
{
    struct end *e = looped(open_end(WITH()));
    fill(e->buffer + REMOTE, 64, 1);
    move(e, IBV_WR_RDMA_READ, 0, REMOTE, 0);
    move(e, IBV_WR_RDMA_WRITE, 0, 2 * REMOTE, IS_CORRECTED ? IBV_SEND_FENCE : 0);
    SENT(e, IBV_WC_SUCCESS);
    SENT(e, IBV_WC_SUCCESS);
    if (IS_CORRECTED)
        check_filled(e->buffer + 2 * REMOTE, 64, 1);
    close_end(e);
}

CASE(two_reads_fill_one_buffer)
{
    struct end *e = looped(open_end(WITH()));
    move(e, IBV_WR_RDMA_READ, 0, REMOTE, 0);
    move(e, IBV_WR_RDMA_READ, IS_CORRECTED ? 64 : 63, 2 * REMOTE, 0);
    SENT(e, IBV_WC_SUCCESS);
    SENT(e, IBV_WC_SUCCESS);
    close_end(e);
}

CASE(one_queue_pair_writes_what_another_reads)
{
    struct end *reader = looped(open_end(WITH())), *writer = looped(open_sibling(reader));
    move(reader, IBV_WR_RDMA_READ, 0, REMOTE, 0);
    if (IS_CORRECTED)
        SENT(reader, IBV_WC_SUCCESS);
    move(writer, IBV_WR_RDMA_WRITE, 64, REMOTE, 0);
    if (!IS_CORRECTED)
        SENT(reader, IBV_WC_SUCCESS);
    SENT(writer, IBV_WC_SUCCESS);
    close_sibling(writer);
    close_end(reader);
}

/* Each write takes at least half as long as any request is deferred, and the last one's packet follows the send's. */
static void wait_for_refusal(struct end *e)
{
    struct end *clock = looped(open_sibling(e));
    for (int i = 0; i < 5; i++) {
        CHECK(is_empty(e->send_cq));
        perform(clock, IBV_WR_RDMA_WRITE, 0, 0);
    }
    close_sibling(clock);
}

CASE(a_receive_is_posted_after_its_message_came)
{
    struct end *e = looped(open_end(WITH()));
    if (IS_CORRECTED)
        receive(e, REMOTE, 64);
    start(e, IBV_WR_SEND, 0, 64);
    if (!IS_CORRECTED) {
        wait_for_refusal(e);
        receive(e, REMOTE, 64);
    }
    RECEIVED(e, IBV_WC_SUCCESS);
    SENT(e, IBV_WC_SUCCESS);
    close_end(e);
}

CASE(a_program_sleeps_without_polling_after_arming)
{
    struct end *e = looped(open_end(WITH(.channel = true)));
    receive(e, REMOTE, 64);
    perform(e, IBV_WR_SEND, 0, 64);
    OK(ibv_req_notify_cq(e->recv_cq, 0));
    if (!IS_CORRECTED) {
        OK(ibv_get_cq_event(e->channel, &(struct ibv_cq *){0}, &(void *){0}));
        ibv_ack_cq_events(e->recv_cq, 1);
    }
    RECEIVED(e, IBV_WC_SUCCESS);
    close_end(e);
}

CASE(a_program_sleeps_without_polling_after_arming_for_solicited_events)
{
    struct end *e = looped(open_end(WITH(.channel = true)));
    receive(e, REMOTE, 64);
    move(e, IBV_WR_SEND, 0, 0, IBV_SEND_SOLICITED);
    SENT(e, IBV_WC_SUCCESS);
    OK(ibv_req_notify_cq(e->recv_cq, 1));
    if (!IS_CORRECTED) {
        OK(ibv_get_cq_event(e->channel, &(struct ibv_cq *){0}, &(void *){0}));
        ibv_ack_cq_events(e->recv_cq, 1);
    }
    EQUAL(RECEIVED(e, IBV_WC_SUCCESS).wc_flags, 0);
    close_end(e);
}

CASE(more_reads_are_in_flight_than_the_responder_takes)
{
    struct end *e = open_end(WITH());
    move_to(e, IBV_QPS_INIT);
    struct ibv_qp_attr attr = attributes(e, IBV_QPS_RTR);
    attr.max_dest_rd_atomic = 2;
    OK(ibv_modify_qp(e->qp, &attr, RC_RTR_MASK));
    attr.qp_state = IBV_QPS_RTS;
    attr.max_rd_atomic = IS_CORRECTED ? 2 : 3;
    OK(ibv_modify_qp(e->qp, &attr, RC_RTS_MASK));
    struct request r[3];
    for (int i = 0; i < 3; i++) {
        prepare(r + i, e, IBV_WR_RDMA_READ, 64 * i, 64);
        r[i].wr.next = i < 2 ? &r[i + 1].wr : NULL;
    }
    OK(post(e, &r[0].wr));
    for (int i = 0; i < 3; i++)
        CHECK(next_completion(e, e->send_cq).status == IBV_WC_SUCCESS || !IS_CORRECTED);
    close_end(e);
}

CASE(a_queue_pair_goes_with_completions_of_shared_receives)
{
    struct end *stays = looped(open_end(WITH(.srq_depth = 4))), *goes = looped(open_sibling(stays));
    receive(stays, REMOTE, 64);
    perform(goes, IBV_WR_SEND, 0, 64);
    if (IS_CORRECTED) {
        move_to(goes, IBV_QPS_ERR);
        expect_event(goes, IBV_EVENT_QP_LAST_WQE_REACHED);
        RECEIVED(goes, IBV_WC_SUCCESS);
    }
    close_sibling(goes);
    receive(stays, 2 * REMOTE, 64);
    /* This completion is discarded too, but its queue goes next. */
    perform(stays, IBV_WR_SEND, 0, 64);
    close_end(stays);
}

/* The flag follows its data in a write of its own, or ends the same write. The twin's region keeps the order. */
static void trust_a_flag(bool is_in_one_write)
{
    struct end *e = looped(open_end(WITH(.mr_access = FULL_ACCESS | (IS_CORRECTED ? 0 : IBV_ACCESS_RELAXED_ORDERING))));
    volatile uint8_t *data = e->buffer + REMOTE, *flag = data + (is_in_one_write ? 63 : 127);
    for (int round = 1; round < 100; round++) {
        memset(e->buffer, round, 128);
        move(e, IBV_WR_RDMA_WRITE, 0, REMOTE, 0);
        if (!is_in_one_write)
            move(e, IBV_WR_RDMA_WRITE, 64, REMOTE + 64, 0);
        WAIT_UNTIL(*flag == round);
        bool is_stale = *data != round;
        for (int i = is_in_one_write; i < 2; i++)
            EQUAL(SENT(e, IBV_WC_SUCCESS).wr_id, is_in_one_write ? 0 : 64 * i);
        OK(memcmp(e->buffer, e->buffer + REMOTE, flag - data + 1));
        if (is_stale)
            FAIL("the flag came before its data");
    }
    close_end(e);
}

CASE(a_flag_is_trusted_that_follows_its_data) { trust_a_flag(false); }
CASE(a_flag_is_trusted_that_ends_its_data) { trust_a_flag(true); }

/* The cases from here on are no mistakes: they watch for the liberties that `--check` takes. */

CASE(an_unfenced_write_overtakes_a_read_and_a_fenced_one_never)
{
    struct end *e = looped(open_end(WITH()));
    WAIT_UNTIL(!read_and_overwrite(e, 0));
    for (int i = 0; i < 20; i++)
        CHECK(read_and_overwrite(e, IBV_SEND_FENCE));
    close_end(e);
}

static bool second_lands_first(struct end *one, struct end *other)
{
    memset(one->buffer, 1, 64);
    memset(one->buffer + 64, 2, 64);
    move(one, IBV_WR_RDMA_WRITE, 0, REMOTE, 0);
    move(other, IBV_WR_RDMA_WRITE, 64, REMOTE, 0);
    SENT(one, IBV_WC_SUCCESS);
    SENT(other, IBV_WC_SUCCESS);
    return one->buffer[REMOTE] == 1;
}

CASE(queue_pairs_run_in_either_order)
{
    struct end *one = looped(open_end(WITH())), *other = looped(open_sibling(one));
    WAIT_UNTIL(second_lands_first(one, other));
    WAIT_UNTIL(!second_lands_first(one, other));
    close_sibling(other);
    close_end(one);
}

/* Returns whether the last byte was seen before the first. */
static bool ends_first(struct end *e)
{
    volatile uint8_t *sink = memset(e->buffer + REMOTE, 0, 64);
    memset(e->buffer, 1, 64);
    receive(e, REMOTE, 64);
    start(e, IBV_WR_SEND, 0, 64);
    WAIT_UNTIL(sink[63]);
    bool is_torn = !sink[0];
    RECEIVED(e, IBV_WC_SUCCESS);
    SENT(e, IBV_WC_SUCCESS);
    OK(memcmp(e->buffer, e->buffer + REMOTE, 64));
    return is_torn;
}

CASE(a_receive_is_whole_only_once_it_has_completed)
{
    struct end *e = looped(open_end(WITH()));
    WAIT_UNTIL(ends_first(e));
    close_end(e);
}

CASE(a_failed_completion_keeps_only_its_defined_fields)
{
    struct end *e = looped(open_end(WITH()));
    receive(e, REMOTE, 64);
    move_to(e, IBV_QPS_ERR);
    struct ibv_wc wc = RECEIVED(e, IBV_WC_WR_FLUSH_ERR);
    EQUAL(wc.wr_id, REMOTE);
    CHECK(wc.opcode != IBV_WC_RECV && wc.byte_len != 0);
    close_end(e);
}

CASE(a_program_hangs_on_an_armed_queue)
{
    struct end *e = looped(open_end(WITH(.channel = true)));
    perform(e, IBV_WR_RDMA_WRITE, 0, 8);
    receive(e, REMOTE, 64);
    perform(e, IBV_WR_SEND, 0, 64);
    OK(ibv_req_notify_cq(e->recv_cq, 0));
    ibv_get_cq_event(e->channel, &(struct ibv_cq *){0}, &(void *){0});
    FAIL("an event came for a completion from before the queue was armed");
}

CASE(three_queue_pairs_wait)
{
    struct end *reset = looped(open_end(WITH())), *drained = looped(open_sibling(reset));
    receive(reset, REMOTE, 64);
    receive(reset, REMOTE, 64);
    move_to(reset, IBV_QPS_RESET);
    start(looped(reset), IBV_WR_SEND, 0, 64);

    move_to(drained, IBV_QPS_SQD);
    start(drained, IBV_WR_SEND, 0, 64);

    struct end *patient = open_end(WITH(.timeout = 0)), *late = open_sibling(patient);
    move_to(late, IBV_QPS_INIT);
    patient->peer = late->self;
    start(looped(patient), IBV_WR_SEND, 0, 64);
    pause();
}
