/* Resizing and timestamps of completion queues, draining a send queue, and parent domains. */
#include "rig.h"

CASE(resizing_a_cq_keeps_its_completions_and_makes_room)
{
    struct end *e = connected_pair(WITH(.cq_size = 4));
    for (int i = 0; i < 60; i++) {
        receive(e, i * 8, 8);
        meet();
        start(e, IBV_WR_SEND, 4096 + i, 8);
        meet();
        if (i == 3) {
            EQUAL(ibv_resize_cq(e->send_cq, 1), EINVAL);
            stderr_names("ibv_resize_cq");
            OK(ibv_resize_cq(e->send_cq, 60));
            OK(ibv_resize_cq(e->recv_cq, 60));
            CHECK(e->recv_cq->cqe >= 60);
        }
    }
    for (int i = 0; i < 60; i++) {
        EQUAL(SENT(e, IBV_WC_SUCCESS).wr_id, 4096 + i);
        EQUAL(RECEIVED(e, IBV_WC_SUCCESS).wr_id, i * 8);
    }
}

static uint64_t raw_clock(struct end *e)
{
    struct ibv_values_ex values = {.comp_mask = IBV_VALUES_MASK_RAW_CLOCK};
    OK(ibv_query_rt_values_ex(e->context, &values));
    return values.raw_clock.tv_nsec;
}

static void replace_qp(struct end *e, struct ibv_pd *pd, struct ibv_cq *cq)
{
    OK(ibv_destroy_qp(e->qp));
    e->send_cq = e->recv_cq = cq;
    CHECK(e->qp = ibv_create_qp(pd, &(struct ibv_qp_init_attr){.send_cq = cq, .recv_cq = cq, .cap = e->cap,
                                                               .qp_type = IBV_QPT_RC}));
    e->self.qpn = e->qp->qp_num;
}

CASE(a_timestamp_tells_when_the_work_ended_not_when_it_was_polled)
{
    split();
    struct end *e = open_end(WITH());
    struct ibv_cq_init_attr_ex attr = {.cqe = 4, .wc_flags = IBV_WC_EX_WITH_COMPLETION_TIMESTAMP};
    struct ibv_cq_ex *cq = ibv_create_cq_ex(e->context, &attr);
    CHECK(cq);
    replace_qp(e, e->pd, ibv_cq_ex_to_cq(cq));
    join(e);
    receive(e, 0, 8);
    uint64_t before = raw_clock(e);
    meet();
    if (initiator)
        start(e, IBV_WR_SEND, 8, 8);
    meet();
    uint64_t after = raw_clock(e);
    WAIT_UNTIL(ibv_start_poll(cq, &(struct ibv_poll_cq_attr){0}) == 0);
    uint64_t stamp = ibv_wc_read_completion_ts(cq);
    ibv_end_poll(cq);
    CHECK(before <= stamp);
    CHECK(stamp <= after);
}

CASE(sqd_finishes_what_was_posted_and_holds_the_rest_until_rts)
{
    struct end *e = connected_pair(WITH());
    if (!initiator) {
        meet();
        receive(e, 0, 100);
        receive(e, 100, 100);
        EQUAL(RECEIVED(e, IBV_WC_SUCCESS).byte_len, 10);
        meet();
        CHECK(is_empty(e->recv_cq));
        meet();
        EQUAL(RECEIVED(e, IBV_WC_SUCCESS).byte_len, 20);
        return;
    }
    struct ibv_qp_attr attr = {.qp_state = IBV_QPS_SQD, .en_sqd_async_notify = 1};
    start(e, IBV_WR_SEND, 0, 10);
    OK(ibv_modify_qp(e->qp, &attr, IBV_QP_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY));
    start(e, IBV_WR_SEND, 1, 20);
    OK(ibv_query_qp(e->qp, &attr, IBV_QP_STATE, &(struct ibv_qp_init_attr){0}));
    CHECK(attr.sq_draining && !is_readable(e->context->async_fd));
    meet();
    expect_event(e, IBV_EVENT_SQ_DRAINED);
    EQUAL(SENT(e, IBV_WC_SUCCESS).wr_id, 0);
    CHECK(is_empty(e->send_cq));
    meet();
    meet();
    OK(ibv_modify_qp(e->qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_RTS}, IBV_QP_STATE));
    EQUAL(SENT(e, IBV_WC_SUCCESS).wr_id, 1);
}

CASE(a_waiting_send_is_flushed_once_its_queue_pair_has_refused_a_request)
{
    struct end *e = open_end(WITH()), *peer = open_sibling(e);
    e->peer = peer->self, peer->peer = e->self;
    bring_up(e);
    bring_up(peer);
    start(e, IBV_WR_SEND, 0, 8);
    peer->peer.rkey++;
    start(peer, IBV_WR_RDMA_WRITE, 0, 8);
    SENT(e, IBV_WC_WR_FLUSH_ERR);
    SENT(peer, IBV_WC_REM_ACCESS_ERR);
    stderr_names("refused");
}

CASE(a_parent_domain_shares_its_regions_and_holds_its_thread_domain)
{
    split();
    struct end *e = open_end(WITH());
    struct ibv_td *td = ibv_alloc_td(e->context, &(struct ibv_td_init_attr){0});
    struct ibv_pd *parent = ibv_alloc_parent_domain(e->context, &(struct ibv_parent_domain_init_attr){e->pd, td});
    CHECK(td && parent);
    replace_qp(e, parent, e->send_cq);
    fill(e->buffer + initiator * 100, 100, initiator);
    perform(join(e), IBV_WR_RDMA_READ, !initiator * 100, 100);
    check_filled(e->buffer + !initiator * 100, 100, !initiator);
    meet();
    EQUAL(ibv_dealloc_td(td), EBUSY);
    stderr_names("thread domain");
    OK(ibv_destroy_qp(e->qp));
    OK(ibv_dealloc_pd(parent));
    OK(ibv_dealloc_td(td));
}
