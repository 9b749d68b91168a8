/* Requests that a card accepts and then fails: their statuses, the state that they leave, and what stderr says. */
#include <arpa/inet.h>

#include "rig.h"

/* Gives up on a silent peer within some tens of milliseconds. */
#define SHORT_TIMEOUT .timeout = 11, .retry_cnt = 2

/* The initiator posts `r`, which must fail. No byte of the target changes. */
static void fails(struct end *e, struct request *r, enum ibv_wc_status status)
{
    if (initiator) {
        fill(e->buffer, e->options.size, 1);
        /* A failure is reported even for an unsignalled request. */
        r->wr.send_flags = 0;
        OK(post(e, &r->wr));
        EQUAL(SENT(e, status).wr_id, r->wr.wr_id);
        EQUAL(state_of(e), IBV_QPS_ERR);
    }
    meet();
    if (!initiator)
        check_blank(e->buffer, e->options.size);
    /* Over a network the NAK can arrive before the target has printed its reason. Querying the state waits for that. */
    if (!initiator && (status == IBV_WC_REM_ACCESS_ERR || status == IBV_WC_REM_INV_REQ_ERR || status == IBV_WC_REM_OP_ERR))
        EQUAL(state_of(e), IBV_QPS_ERR);
}

static void operation_fails(struct end *e, enum ibv_wr_opcode opcode, size_t offset, size_t length, int status)
{
    struct request r;
    prepare(&r, e, opcode, offset, length);
    fails(e, &r, status);
}

static struct end *introduced_pair(struct options options)
{
    split();
    struct end *e = open_end(options);
    exchange_addresses(e);
    return e;
}

static void send_goes_unanswered(struct end *e)
{
    bring_up(e);
    receive(e, 0, 64);
    meet();
    operation_fails(e, IBV_WR_SEND, 0, 8, IBV_WC_RETRY_EXC_ERR);
}

CASE(a_wrong_queue_pair_number_exceeds_the_retries)
{
    struct end *e = introduced_pair(WITH(SHORT_TIMEOUT));
    if (initiator)
        e->peer.qpn = 0xabcde;
    send_goes_unanswered(e);
    stderr_names("%#x", 0xabcde);
    stderr_names("no such peer");
}

CASE(a_wrong_gid_exceeds_the_retries)
{
    struct end *e = introduced_pair(WITH(SHORT_TIMEOUT));
    if (initiator)
        EQUAL(inet_pton(AF_INET6, "::ffff:192.0.2.77", e->peer.gid.raw), 1);
    send_goes_unanswered(e);
    stderr_names("192.0.2.77");
    stderr_names("no such peer");
}

CASE(a_wrong_psn_exceeds_the_retries)
{
    send_goes_unanswered(introduced_pair(WITH(SHORT_TIMEOUT, .sq_psn = 0x54321, .rq_psn = 0x12345)));
    stderr_names("%#x", 0x54321);
    stderr_names("%#x", 0x12345);
}

CASE(a_peer_on_another_fabric_is_out_of_reach)
{
    split();
    char other[64];
    snprintf(other, sizeof other, "%s.other", getenv("SOFTFABRIC_FABRIC"));
    if (!initiator)
        OK(setenv("SOFTFABRIC_FABRIC", other, 1));
    struct end *e = open_end(WITH(SHORT_TIMEOUT));
    /* Both fabrics may hand out the same first number, and the initiator would then reach itself. */
    if (!initiator)
        e = open_sibling(e);
    exchange_addresses(e);
    send_goes_unanswered(e);
    if (initiator)
        stderr_names("%#x", e->peer.qpn);
}

CASE(a_peer_that_never_gets_ready_exceeds_the_retries)
{
    struct end *e = introduced_pair(WITH(SHORT_TIMEOUT));
    if (initiator)
        bring_up(e);
    else
        move_to(e, IBV_QPS_INIT);
    meet();
    operation_fails(e, IBV_WR_RDMA_WRITE, 0, 8, IBV_WC_RETRY_EXC_ERR);
    if (initiator)
        stderr_names("retries exhausted: QP %#x of pid %d is still in INIT", e->peer.qpn, target_pid);
}

CASE(a_destroyed_peer_exceeds_the_retries)
{
    struct end *e = connected_pair(WITH(SHORT_TIMEOUT));
    if (initiator)
        perform(e, IBV_WR_RDMA_READ, 0, 8);
    meet();
    if (!initiator)
        OK(ibv_destroy_qp(e->qp));
    meet();
    operation_fails(e, IBV_WR_RDMA_WRITE, 0, 8, IBV_WC_RETRY_EXC_ERR);
    stderr_names("IBV_WC_RETRY_EXC_ERR");
}

CASE(unlike_mtus_fail_a_message_longer_than_the_smaller)
{
    split();
    struct end *e = join(open_end(WITH(SHORT_TIMEOUT, .mtu = initiator ? IBV_MTU_1024 : IBV_MTU_512)));
    if (initiator) {
        perform(e, IBV_WR_RDMA_WRITE, 0, 500);
        start(e, IBV_WR_RDMA_WRITE, 0, 2000);
        SENT(e, IBV_WC_REM_INV_REQ_ERR);
    }
    stderr_names("1024");
    stderr_names("512");
}

CASE(a_send_without_a_receive_fails_when_rnr_retry_is_0)
{
    operation_fails(connected_pair(WITH(.rnr_retry = 0)), IBV_WR_SEND, 0, 8, IBV_WC_RNR_RETRY_EXC_ERR);
    stderr_names("is empty, and rnr_retry is 0");
    stderr_names("7, which means for ever");
}

CASE(rnr_retries_run_out_by_the_peers_timer)
{
    /* Timer 22 is 20.48 ms. */
    struct end *e = connected_pair(WITH(.rnr_retry = 3, .min_rnr_timer = 22));
    double began = now();
    operation_fails(e, IBV_WR_SEND, 0, 8, IBV_WC_RNR_RETRY_EXC_ERR);
    CHECK(!initiator || now() - began >= 3 * 0.02048);
    stderr_names("rnr_retry");
}

static void unknown_rkey(struct options options)
{
    struct end *e = connected_pair(options);
    e->peer.rkey ^= 0x5a5a00;
    operation_fails(e, IBV_WR_RDMA_READ, 0, 8, IBV_WC_REM_ACCESS_ERR);
    if (initiator) {
        stderr_names("%#x", e->peer.rkey);
    } else {
        CHECK(expect_event(e, IBV_EVENT_QP_ACCESS_ERR).element.qp == e->qp);
        EQUAL(state_of(e), IBV_QPS_ERR);
    }
}

CASE(an_unknown_rkey_fails_both_sides) { unknown_rkey(WITH()); }
CASE(an_unknown_rkey_fails_through_the_wr_calls) { unknown_rkey(WITH(.extended = true)); }

CASE(the_rkey_of_a_deregistered_region_stays_dead)
{
    struct end *e = connected_pair(WITH());
    OK(initiator ? 0 : ibv_dereg_mr(e->mr));
    CHECK(ibv_reg_mr(e->pd, e->buffer, e->options.size, FULL_ACCESS));
    meet();
    operation_fails(e, IBV_WR_RDMA_WRITE, 0, 8, IBV_WC_REM_ACCESS_ERR);
    stderr_names("rkey");
}

CASE(an_unknown_lkey_fails_locally)
{
    struct end *e = connected_pair(WITH());
    e->self.lkey ^= 0x5a5a00;
    operation_fails(e, IBV_WR_RDMA_WRITE, 0, 8, IBV_WC_LOC_PROT_ERR);
    if (initiator)
        stderr_names("%#x", e->self.lkey);
}

static void out_of_range(int64_t local_shift, int64_t remote_shift, enum ibv_wc_status status)
{
    struct end *e = connected_pair(WITH());
    struct request r;
    prepare(&r, e, IBV_WR_RDMA_WRITE, 0, e->options.size);
    r.sge->addr += local_shift;
    r.wr.wr.rdma.remote_addr += remote_shift;
    fails(e, &r, status);
    stderr_names("region");
}

CASE(a_scatter_entry_may_not_pass_the_end_of_its_region) { out_of_range(1, 0, IBV_WC_LOC_PROT_ERR); }
CASE(a_write_may_not_pass_the_end_of_the_region) { out_of_range(0, 1, IBV_WC_REM_ACCESS_ERR); }
CASE(a_write_may_not_start_before_the_region) { out_of_range(0, -1, IBV_WC_REM_ACCESS_ERR); }

CASE(a_refusal_is_explained_on_each_side_with_the_others_facts)
{
    struct end *e = connected_pair(WITH());
    struct request r;
    prepare(&r, e, IBV_WR_RDMA_WRITE, 0, 4096);
    r.wr.wr.rdma.remote_addr += e->options.size - 4088;
    fails(e, &r, IBV_WC_REM_ACCESS_ERR);
    if (initiator)
        stderr_names("QP %#x of pid %d refused it: rkey %#x: the range of 4096 B at %#lx ends 8 B past", e->peer.qpn,
                     target_pid, e->peer.rkey, r.wr.wr.rdma.remote_addr);
    else
        stderr_names("refused a request of QP %#x of pid %d: rkey %#x", e->peer.qpn, getppid(), e->self.rkey);
}

CASE(a_range_may_not_wrap_around_the_address_space)
{
    struct end *e = connected_pair(WITH());
    e->peer.buffer = -8;
    operation_fails(e, IBV_WR_RDMA_WRITE, 0, 16, IBV_WC_REM_ACCESS_ERR);
    stderr_names("region");
}

static void foreign_domain(bool at_initiator, enum ibv_wc_status status)
{
    split();
    struct end *e = open_end(WITH());
    if (initiator == at_initiator) {
        struct ibv_mr *mr = ibv_reg_mr(ibv_alloc_pd(e->context), e->buffer, 64, FULL_ACCESS);
        CHECK(mr);
        stderr_names("domain %u, the queue to protection domain %u", mr->pd->handle, e->pd->handle);
        e->self.lkey = mr->lkey;
        e->self.rkey = mr->rkey;
    }
    operation_fails(join(e), IBV_WR_RDMA_WRITE, 0, 8, status);
}

CASE(a_local_region_of_another_domain_fails) { foreign_domain(true, IBV_WC_LOC_PROT_ERR); }
CASE(a_remote_region_of_another_domain_fails) { foreign_domain(false, IBV_WC_REM_ACCESS_ERR); }

static void region_lacks(int flag, const char *name, enum ibv_wr_opcode opcode)
{
    operation_fails(connected_pair(WITH(.mr_access = FULL_ACCESS & ~flag)), opcode, 0, 8, IBV_WC_REM_ACCESS_ERR);
    stderr_names("%s", name);
}

CASE(a_write_needs_the_regions_flag) { region_lacks(IBV_ACCESS_REMOTE_WRITE, "REMOTE_WRITE", IBV_WR_RDMA_WRITE); }
CASE(a_read_needs_the_regions_flag) { region_lacks(IBV_ACCESS_REMOTE_READ, "REMOTE_READ", IBV_WR_RDMA_READ); }
CASE(an_atomic_needs_the_regions_flag)
{
    region_lacks(IBV_ACCESS_REMOTE_ATOMIC, "REMOTE_ATOMIC", IBV_WR_ATOMIC_FETCH_AND_ADD);
}

CASE(a_read_needs_local_write_access)
{
    struct end *e = connected_pair(WITH(.mr_access = IBV_ACCESS_REMOTE_READ));
    operation_fails(e, IBV_WR_RDMA_READ, 0, 8, IBV_WC_LOC_PROT_ERR);
    stderr_names("LOCAL_WRITE");
}

CASE(a_write_needs_the_queue_pairs_flag)
{
    struct end *e = connected_pair(WITH(.qp_access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ));
    operation_fails(e, IBV_WR_RDMA_WRITE, 0, 8, IBV_WC_REM_INV_REQ_ERR);
    stderr_names("qp_access_flags");
    stderr_names("REMOTE_WRITE");
}

CASE(an_atomic_must_be_aligned)
{
    struct end *e = connected_pair(WITH());
    e->peer.buffer += 4;
    operation_fails(e, IBV_WR_ATOMIC_FETCH_AND_ADD, 0, 8, IBV_WC_REM_INV_REQ_ERR);
    stderr_names("aligned to a multiple of 8");
}

static void short_receive(size_t length)
{
    struct end *e = connected_pair(WITH());
    if (initiator) {
        fill(e->buffer, length, 1);
        start(e, IBV_WR_SEND, 0, length);
        SENT(e, IBV_WC_REM_INV_REQ_ERR);
    } else {
        receive(e, 0, length - 1);
        RECEIVED(e, IBV_WC_LOC_LEN_ERR);
        check_blank(e->buffer + length - 1, 64);
    }
    EQUAL(state_of(e), IBV_QPS_ERR);
    stderr_names("%zu", length);
    stderr_names("%zu", length - 1);
}

CASE(a_receive_too_short_for_a_small_send_fails_both_sides) { short_receive(18); }
CASE(a_receive_too_short_for_a_large_send_fails_both_sides) { short_receive(20000); }

CASE(a_receive_with_an_unknown_lkey_fails_both_sides)
{
    struct end *e = connected_pair(WITH());
    if (!initiator) {
        e->self.lkey ^= 0x5a5a00;
        receive(e, 0, 64);
    }
    operation_fails(e, IBV_WR_SEND, 0, 8, IBV_WC_REM_OP_ERR);
    if (!initiator)
        RECEIVED(e, IBV_WC_LOC_PROT_ERR);
    stderr_names("lkey");
}

CASE(an_error_flushes_both_queues_in_order_and_a_reset_revives_them)
{
    struct end *e = connected_pair(WITH());
    if (initiator) {
        receive(e, 100, 8);
        receive(e, 200, 8);
        struct request r[3];
        for (int i = 0; i < 3; i++) {
            prepare(&r[i], e, IBV_WR_RDMA_WRITE, i * 8, 8);
            r[i].wr.next = i < 2 ? &r[i + 1].wr : NULL;
        }
        r[1].wr.wr.rdma.rkey ^= 1;
        OK(post(e, &r[0].wr));
        EQUAL(SENT(e, IBV_WC_SUCCESS).wr_id, 0);
        EQUAL(SENT(e, IBV_WC_REM_ACCESS_ERR).wr_id, 8);
        start(e, IBV_WR_SEND, 24, 8);
        receive(e, 300, 8);
        for (int id = 16; id <= 24; id += 8)
            EQUAL(SENT(e, IBV_WC_WR_FLUSH_ERR).wr_id, id);
        for (int id = 100; id <= 300; id += 100)
            EQUAL(RECEIVED(e, IBV_WC_WR_FLUSH_ERR).wr_id, id);
    }
    meet();
    move_to(e, IBV_QPS_RESET);
    join(e);
    receive(e, 400, 8);
    perform(e, IBV_WR_SEND, 0, 8);
    EQUAL(RECEIVED(e, IBV_WC_SUCCESS).wr_id, 400);
    stderr_names("IBV_WC_REM_ACCESS_ERR");
}

CASE(moving_to_the_error_state_flushes_without_a_line)
{
    struct end *e = connected_pair(WITH());
    if (initiator) {
        receive(e, 100, 8);
        start(e, IBV_WR_SEND, 200, 8);
        move_to(e, IBV_QPS_ERR);
        EQUAL(SENT(e, IBV_WC_WR_FLUSH_ERR).wr_id, 200);
        EQUAL(RECEIVED(e, IBV_WC_WR_FLUSH_ERR).wr_id, 100);
    }
}

static void overrun(bool at_initiator)
{
    split();
    struct end *e = join(open_end(WITH(.depth = 777, .cq_size = initiator == at_initiator ? 15 : 1000)));
    for (int i = 0; !initiator && i < 500; i++)
        receive(e, 0, 8);
    meet();
    struct request r;
    prepare(&r, e, IBV_WR_SEND, 0, 8);
    for (int i = 0; initiator && i < 500; i++)
        OK(post(e, &r.wr));
    if (initiator == at_initiator) {
        struct ibv_cq *cq = initiator ? e->send_cq : e->recv_cq;
        CHECK(expect_event(e, IBV_EVENT_CQ_ERR).element.cq == cq);
        stderr_names("%d", cq->cqe);
        stderr_names("%u", initiator ? e->cap.max_send_wr : e->cap.max_recv_wr);
    }
}

CASE(a_send_cq_that_overruns_raises_an_event) { overrun(true); }
CASE(a_receive_cq_that_overruns_raises_an_event) { overrun(false); }
