/* Requests take effect in order, however late the receiver polls. */
#include <pthread.h>
#include <stdatomic.h>

#include "rig.h"

static void chain(struct options options)
{
    enum { LINKS = 48, SLOT = 1024 };
    static const enum ibv_wr_opcode opcodes[] = {IBV_WR_RDMA_WRITE, IBV_WR_RDMA_WRITE, IBV_WR_SEND, IBV_WR_RDMA_READ};
    struct end *e = connected_pair(options);
    struct request r[LINKS];
    for (int i = 0; i < LINKS; i++) {
        prepare(&r[i], e, opcodes[i % 4], i * SLOT, 1 + i * i / 3);
        r[i].wr.next = i + 1 < LINKS ? &r[i + 1].wr : NULL;
        r[i].wr.send_flags = i % 6 == 5 ? IBV_SEND_SIGNALED : 0;
        if (initiator != (opcodes[i % 4] == IBV_WR_RDMA_READ))
            fill(e->buffer + i * SLOT, r[i].sge->length, i);
        if (!initiator && opcodes[i % 4] == IBV_WR_SEND)
            receive(e, i * SLOT, SLOT);
    }
    meet();
    if (initiator) {
        OK(post(e, &r[0].wr));
        for (int i = 5; i < LINKS; i += 6)
            EQUAL(SENT(e, IBV_WC_SUCCESS).wr_id, i * SLOT);
    } else {
        for (int i = 2; i < LINKS; i += 4) {
            EQUAL(RECEIVED(e, IBV_WC_SUCCESS).wr_id, i * SLOT);
            /* The write before the send is visible by now. */
            check_filled(e->buffer + (i - 1) * SLOT, r[i - 1].sge->length, i - 1);
        }
    }
    meet();
    CHECK(is_empty(e->send_cq) && is_empty(e->recv_cq));
    for (int i = 0; i < LINKS; i++) {
        doing("in link %d", i);
        check_filled(e->buffer + i * SLOT, r[i].sge->length, i);
        check_blank(e->buffer + i * SLOT + r[i].sge->length, SLOT - r[i].sge->length);
    }
}

CASE(a_chain_runs_in_order_and_reports_only_signalled_requests) { chain(WITH()); }
/* Each write overlaps the one before, and the last has a bad key. */
CASE(chained_writes_land_in_order_up_to_a_bad_one)
{
    enum { WRITES = 40, STEP = 61, LENGTH = 100 };
    struct end *e = connected_pair(WITH());
    if (initiator) {
        perform(e, IBV_WR_RDMA_WRITE, 0, 1);
        static struct request chain[WRITES + 1];
        for (int i = WRITES; i >= 0; i--) {
            prepare(&chain[i], e, IBV_WR_RDMA_WRITE, i * LENGTH, LENGTH);
            fill(e->buffer + i * LENGTH, LENGTH, i);
            chain[i].wr.wr.rdma.remote_addr = e->peer.buffer + i * STEP;
            chain[i].wr.wr.rdma.rkey ^= i == WRITES;
            chain[i].wr.next = i < WRITES ? &chain[i + 1].wr : NULL;
        }
        OK(post(e, &chain[0].wr));
        for (int i = 0; i < WRITES; i++)
            EQUAL(SENT(e, IBV_WC_SUCCESS).wr_id, i * LENGTH);
        SENT(e, IBV_WC_REM_ACCESS_ERR);
        stderr_names("rkey");
    }
    meet();
    for (int i = 0; !initiator && i < WRITES; i++)
        check_filled(e->buffer + i * STEP, i < WRITES - 1 ? STEP : LENGTH, i);
    if (!initiator)
        check_blank(e->buffer + (WRITES - 1) * STEP + LENGTH, LENGTH);
}

CASE(a_batch_of_wr_calls_runs_in_order) { chain(WITH(.extended = true)); }

CASE(an_aborted_batch_posts_nothing)
{
    struct end *e = connected_pair(WITH(.extended = true));
    if (initiator) {
        struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(e->qp);
        fill(e->buffer, 200, 1);
        ibv_wr_start(qp);
        qp->wr_flags = IBV_SEND_SIGNALED;
        ibv_wr_rdma_write(qp, e->peer.rkey, e->peer.buffer);
        ibv_wr_set_sge(qp, e->self.lkey, e->self.buffer, 100);
        ibv_wr_abort(qp);
        perform(e, IBV_WR_RDMA_WRITE, 100, 100);
    }
    meet();
    if (!initiator)
        check_blank(e->buffer, 100);
}

CASE(a_fenced_send_carries_what_the_read_before_it_fetched)
{
    struct end *e = connected_pair(WITH());
    if (!initiator) {
        fill(e->buffer, 5000, 1);
        receive(e, 8000, 5000);
    }
    meet();
    if (initiator) {
        struct request read, send;
        prepare(&read, e, IBV_WR_RDMA_READ, 0, 5000);
        prepare(&send, e, IBV_WR_SEND, 0, 5000);
        read.wr.next = &send.wr;
        send.wr.send_flags |= IBV_SEND_FENCE;
        OK(post(e, &read.wr));
        EQUAL(SENT(e, IBV_WC_SUCCESS).opcode, IBV_WC_RDMA_READ);
        EQUAL(SENT(e, IBV_WC_SUCCESS).opcode, IBV_WC_SEND);
    } else {
        RECEIVED(e, IBV_WC_SUCCESS);
        check_filled(e->buffer + 8000, 5000, 1);
    }
}

CASE(inline_data_is_copied_at_the_post_though_the_send_waits)
{
    struct end *e = connected_pair(WITH());
    if (initiator) {
        struct request r;
        prepare(&r, e, IBV_WR_SEND, 0, 100);
        r.wr.send_flags |= IBV_SEND_INLINE;
        fill(e->buffer, 100, 1);
        OK(post(e, &r.wr));
        fill(e->buffer, 100, 2);
    }
    meet();
    if (!initiator) {
        receive(e, 0, 100);
        RECEIVED(e, IBV_WC_SUCCESS);
        check_filled(e->buffer, 100, 1);
    }
}

CASE(a_send_without_a_receive_resumes_with_no_further_call_and_holds_back_what_follows)
{
    struct end *e = connected_pair(WITH());
    if (initiator) {
        fill(e->buffer, 3000, 1);
        fill(e->buffer + 4000, 8, 2);
        start(e, IBV_WR_SEND, 0, 3000);
        start(e, IBV_WR_RDMA_WRITE, 4000, 8);
        CHECK(is_empty(e->send_cq));
    }
    meet();
    if (!initiator) {
        check_blank(e->buffer, 5000);
        receive(e, 0, 3000);
        RECEIVED(e, IBV_WC_SUCCESS);
        check_filled(e->buffer, 3000, 1);
        WAIT_UNTIL(((volatile uint8_t *)e->buffer)[4007] != BLANK);
        check_filled(e->buffer + 4000, 8, 2);
    }
    meet();
    if (initiator) {
        EQUAL(SENT(e, IBV_WC_SUCCESS).wr_id, 0);
        EQUAL(SENT(e, IBV_WC_SUCCESS).wr_id, 4000);
    }
}

CASE(a_send_to_a_peer_not_yet_ready_is_retried_with_no_further_call)
{
    split();
    struct end *e = open_end(WITH(.timeout = 17));
    exchange_addresses(e);
    if (initiator) {
        bring_up(e);
        fill(e->buffer, 16, 1);
        start(e, IBV_WR_SEND, 0, 16);
    }
    meet();
    if (!initiator) {
        move_to(e, IBV_QPS_INIT);
        receive(e, 0, 16);
        move_to(e, IBV_QPS_RTR);
        RECEIVED(e, IBV_WC_SUCCESS);
        check_filled(e->buffer, 16, 1);
    }
    meet();
    if (initiator)
        SENT(e, IBV_WC_SUCCESS);
}

CASE(the_last_byte_of_a_write_lands_last)
{
    enum { LENGTH = 1 << 20 };
    struct end *e = connected_pair(WITH(.size = LENGTH));
    volatile uint8_t *bytes = e->buffer;
    for (int round = 1; round <= 100; round++) {
        if (initiator) {
            memset(e->buffer, round, LENGTH);
            perform(e, IBV_WR_RDMA_WRITE, 0, LENGTH);
        } else {
            for (double deadline = now() + 20; bytes[LENGTH - 1] != round;)
                CHECK(now() < deadline);
            __atomic_thread_fence(__ATOMIC_ACQUIRE);
            for (int i = LENGTH - 2; i >= 0; i -= 61)
                EQUAL(bytes[i], round);
        }
        meet();
    }
}

/* Another thread of the target's polls, and so serves the requests. The pause lets both of its threads run at once. */
CASE(a_send_can_be_polled_once_the_write_after_it_has_landed)
{
    enum { ROUNDS = 1000, PAIRS = 8, SENDS = ROUNDS * PAIRS, MESSAGE = 1024, LENGTH = 2048 };
    struct end *e = connected_pair(WITH(.depth = SENDS, .cq_size = SENDS));
    volatile uint64_t *counts = (uint64_t *)e->buffer;
    counts[0] = 0;
    for (int i = 0; !initiator && i < SENDS; i++)
        receive(e, MESSAGE, LENGTH);
    if (!initiator)
        OK(pthread_create(&(pthread_t){0}, NULL, poll_for_ever, e->send_cq));
    meet();
    for (int sent = 0; initiator && sent < SENDS;) {
        for (int i = 0; i < PAIRS; i++) {
            struct request write;
            start(e, IBV_WR_SEND, MESSAGE, LENGTH);
            counts[i] = ++sent;
            prepare(&write, e, IBV_WR_RDMA_WRITE, i * 8, 8);
            write.wr.wr.rdma.remote_addr = e->peer.buffer;
            OK(post(e, &write.wr));
        }
        usleep(20);
        for (int i = 0; i < 2 * PAIRS; i++)
            SENT(e, IBV_WC_SUCCESS);
    }
    for (uint64_t received = 0; !initiator && received < SENDS; received++) {
        while (counts[0] <= received)
            continue;
        atomic_thread_fence(memory_order_acquire);
        EQUAL(ibv_poll_cq(e->recv_cq, 1, &(struct ibv_wc){}), 1);
    }
    meet();
}

CASE(a_queue_pair_may_be_its_own_peer)
{
    struct end *e = open_end(WITH());
    bring_up(e);
    for (size_t length = 8; length <= 8192; length *= 32) {
        fill(e->buffer, length, length);
        receive(e, 10000, length);
        perform(e, IBV_WR_SEND, 0, length);
        RECEIVED(e, IBV_WC_SUCCESS);
        check_filled(e->buffer + 10000, length, length);
    }
}

/*
 * A small send has completed at the initiator, and the target has not polled. On a card its bytes are in the buffer by
 * now, so `later` must find them there, and what it writes must survive the poll.
 */
static void after_an_unpolled_send(enum ibv_wr_opcode later, size_t length, bool through_another_qp)
{
    const uint64_t sent = 0x1020304050607080;
    struct end *e = connected_pair(WITH());
    struct end *second = through_another_qp ? join(open_sibling(e)) : e;
    uint64_t *word = (uint64_t *)e->buffer;
    doing("with opcode %d of %zu bytes", later, length);
    if (!initiator) {
        receive(e, 0, 8);
        receive(second, 0, length);
    }
    meet();
    if (initiator) {
        *word = sent;
        perform(e, IBV_WR_SEND, 0, 8);
        fill(e->buffer, length, 1);
        perform(second, later, 0, length);
    }
    meet();
    if (!initiator && later == IBV_WR_SEND)
        RECEIVED(second, IBV_WC_SUCCESS);
    if (!initiator)
        RECEIVED(e, IBV_WC_SUCCESS);

    if (later == IBV_WR_SEND || later == IBV_WR_RDMA_WRITE)
        check_filled(e->buffer, length, 1);
    else
        EQUAL(*word, sent + (!initiator && later == IBV_WR_ATOMIC_FETCH_AND_ADD));
}

CASE(a_read_sees_an_unpolled_send) { after_an_unpolled_send(IBV_WR_RDMA_READ, 8, false); }
CASE(an_atomic_sees_an_unpolled_send) { after_an_unpolled_send(IBV_WR_ATOMIC_FETCH_AND_ADD, 8, false); }
CASE(a_write_replaces_an_unpolled_send) { after_an_unpolled_send(IBV_WR_RDMA_WRITE, 8, false); }
CASE(a_large_send_replaces_an_unpolled_send) { after_an_unpolled_send(IBV_WR_SEND, 30000, false); }
CASE(a_read_on_another_qp_sees_an_unpolled_send) { after_an_unpolled_send(IBV_WR_RDMA_READ, 8, true); }
CASE(an_atomic_on_another_qp_sees_an_unpolled_send) { after_an_unpolled_send(IBV_WR_ATOMIC_FETCH_AND_ADD, 8, true); }
CASE(a_write_on_another_qp_replaces_an_unpolled_send) { after_an_unpolled_send(IBV_WR_RDMA_WRITE, 8, true); }
CASE(a_large_send_on_another_qp_replaces_an_unpolled_send) { after_an_unpolled_send(IBV_WR_SEND, 30000, true); }

CASE(a_write_replaces_an_unpolled_send_that_is_second_in_its_queue)
{
    struct end *e = connected_pair(WITH());
    for (int offset = 0; !initiator && offset <= 64; offset += 64)
        receive(e, offset, 8);
    meet();
    if (initiator) {
        perform(e, IBV_WR_SEND, 0, 8);
        perform(e, IBV_WR_SEND, 64, 8);
        fill(e->buffer + 64, 8, 1);
        perform(e, IBV_WR_RDMA_WRITE, 64, 8);
    }
    meet();
    if (!initiator) {
        RECEIVED(e, IBV_WC_SUCCESS);
        RECEIVED(e, IBV_WC_SUCCESS);
        check_filled(e->buffer + 64, 8, 1);
    }
}

static struct end *with_an_unpolled_send(void)
{
    struct end *e = connected_pair(WITH());
    if (initiator) {
        fill(e->buffer, 8, 1);
        perform(e, IBV_WR_SEND, 0, 8);
    } else {
        receive(e, 0, 8);
    }
    meet();
    return e;
}

CASE(deregistration_leaves_an_unpolled_send_in_its_buffer)
{
    struct end *e = with_an_unpolled_send();
    if (initiator)
        return;
    OK(ibv_dereg_mr(e->mr));
    check_filled(e->buffer, 8, 1);
    memset(e->buffer, BLANK, 8);
    EQUAL(RECEIVED(e, IBV_WC_SUCCESS).byte_len, 8);
    check_blank(e->buffer, 8);
}

CASE(an_unpolled_send_outlives_the_senders_queue_pair)
{
    struct end *e = with_an_unpolled_send();
    if (initiator)
        close_end(e);
    meet();
    if (!initiator) {
        RECEIVED(e, IBV_WC_SUCCESS);
        check_filled(e->buffer, 8, 1);
    }
}
