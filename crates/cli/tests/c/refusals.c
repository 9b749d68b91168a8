/* Calls that a card refuses at once, and what stderr says about each. */
#include <sys/mman.h>

#include "rig.h"

static struct end *end_in(enum ibv_qp_state state)
{
    struct end *e = open_end(WITH());
    for (enum ibv_qp_state next = IBV_QPS_INIT; next <= state; next++)
        move_to(e, next);
    return e;
}

CASE(roce_needs_a_grh)
{
    struct end *e = end_in(IBV_QPS_INIT);
    struct ibv_qp_attr attr = attributes(e, IBV_QPS_RTR);
    attr.ah_attr.is_global = 0;
    EQUAL(ibv_modify_qp(e->qp, &attr, RC_RTR_MASK), EINVAL);
    stderr_names("GRH");
    stderr_names("index");
}

CASE(a_source_gid_index_needs_an_entry)
{
    struct end *e = end_in(IBV_QPS_INIT);
    struct ibv_qp_attr attr = attributes(e, IBV_QPS_RTR);
    attr.ah_attr.grh.sgid_index = 213;
    EQUAL(ibv_modify_qp(e->qp, &attr, RC_RTR_MASK), ENODATA);
    stderr_names("213 has no entry: the valid indexes are 0 to");
}

CASE(a_missing_attribute_is_named_with_its_transition)
{
    struct end *e = end_in(IBV_QPS_INIT);
    struct ibv_qp_attr attr = attributes(e, IBV_QPS_RTR);
    EQUAL(ibv_modify_qp(e->qp, &attr, RC_RTR_MASK & ~IBV_QP_MIN_RNR_TIMER), EINVAL);
    stderr_names("ibv_modify_qp");
    stderr_names("IBV_QP_MIN_RNR_TIMER");
    stderr_names("INIT");
    stderr_names("RTR");
}

CASE(a_forbidden_attribute_is_named)
{
    struct end *e = end_in(IBV_QPS_INIT);
    struct ibv_qp_attr attr = attributes(e, IBV_QPS_RTR);
    EQUAL(ibv_modify_qp(e->qp, &attr, RC_RTR_MASK | IBV_QP_SQ_PSN), EINVAL);
    stderr_names("IBV_QP_SQ_PSN");
}

CASE(every_required_attribute_is_required_and_a_refusal_changes_nothing)
{
    static const int masks[] = {0, RC_INIT_MASK, RC_RTR_MASK, RC_RTS_MASK};
    struct end *e = end_in(IBV_QPS_RESET);
    for (enum ibv_qp_state next = IBV_QPS_INIT; next <= IBV_QPS_RTS; next++) {
        struct ibv_qp_attr attr = attributes(e, next);
        for (int bit = IBV_QP_STATE << 1; bit <= masks[next]; bit <<= 1) {
            doing("towards state %d without %#x", next, bit);
            if (masks[next] & bit)
                EQUAL(ibv_modify_qp(e->qp, &attr, masks[next] & ~bit), EINVAL);
            EQUAL(state_of(e), next - 1);
        }
        move_to(e, next);
        EQUAL(e->qp->state, next);
    }
    stderr_names("IBV_QP_");
}

CASE(a_state_cannot_be_skipped)
{
    struct end *e = end_in(IBV_QPS_INIT);
    struct ibv_qp_attr attr = attributes(e, IBV_QPS_RTS);
    EQUAL(ibv_modify_qp(e->qp, &attr, RC_RTS_MASK), EINVAL);
    stderr_names("RTS");
}

CASE(values_outside_an_enum_are_refused)
{
    struct end *e = end_in(IBV_QPS_INIT);
    struct ibv_qp_attr attr = attributes(e, 77);
    EQUAL(ibv_modify_qp(e->qp, &attr, IBV_QP_STATE), EINVAL);
    attr = attributes(e, IBV_QPS_RTR);
    attr.path_mtu = IBV_MTU_4096 + 1;
    EQUAL(ibv_modify_qp(e->qp, &attr, RC_RTR_MASK), EINVAL);
    bring_up(e);
    struct request r;
    prepare(&r, e, 99, 0, 8);
    CHECK(post(e, &r.wr));
    stderr_names("77");
    stderr_names("99");
}

CASE(sends_need_a_queue_pair_that_is_ready)
{
    struct end *e = end_in(IBV_QPS_INIT);
    struct request r;
    prepare(&r, e, IBV_WR_SEND, 0, 8);
    EQUAL(post(e, &r.wr), EINVAL);
    stderr_names("in INIT: move it to RTS");
}

/* The request before the bad one runs, and the one after it does not. */
static void refuse_in_a_chain(struct end *e, struct request *faulty)
{
    struct request before, after;
    struct ibv_send_wr *bad = NULL;
    prepare(&before, e, IBV_WR_RDMA_WRITE, 1000, 0);
    prepare(&after, e, IBV_WR_RDMA_WRITE, 2000, 0);
    before.wr.next = &faulty->wr;
    faulty->wr.next = &after.wr;
    EQUAL(ibv_post_send(e->qp, &before.wr, &bad), EINVAL);
    CHECK(bad == &faulty->wr);
    EQUAL(SENT(e, IBV_WC_SUCCESS).wr_id, 1000);
    perform(e, IBV_WR_RDMA_WRITE, 3000, 0);
}

CASE(too_much_inline_data_is_refused)
{
    struct end *e = end_in(IBV_QPS_RTS);
    struct request r;
    prepare(&r, e, IBV_WR_RDMA_WRITE, 0, e->cap.max_inline_data + 1);
    r.wr.send_flags |= IBV_SEND_INLINE;
    refuse_in_a_chain(e, &r);
    stderr_names("inline");
    stderr_names("%u", e->cap.max_inline_data);
}

CASE(too_many_scatter_entries_are_refused)
{
    struct end *e = end_in(IBV_QPS_RTS);
    struct request r;
    prepare(&r, e, IBV_WR_RDMA_WRITE, 0, 1);
    r.wr.num_sge = e->cap.max_send_sge + 1;
    r.wr.sg_list = calloc(r.wr.num_sge, sizeof(struct ibv_sge));
    refuse_in_a_chain(e, &r);
    struct ibv_recv_wr wr = {.num_sge = e->cap.max_recv_sge + 1}, *bad = NULL;
    wr.sg_list = calloc(wr.num_sge, sizeof(struct ibv_sge));
    CHECK(ibv_post_recv(e->qp, &wr, &bad) && bad == &wr);
    stderr_names("max_send_sge");
    stderr_names("max_recv_sge");
}

CASE(unsignalled_sends_fill_the_queue)
{
    struct end *e = end_in(IBV_QPS_RTS);
    struct request r;
    prepare(&r, e, IBV_WR_RDMA_WRITE, 0, 0);
    r.wr.send_flags = 0;
    for (uint32_t i = 0; i < e->cap.max_send_wr; i++)
        OK(post(e, &r.wr));
    CHECK(is_empty(e->send_cq));
    EQUAL(post(e, &r.wr), ENOMEM);
    stderr_names("signal");
}

CASE(slots_are_free_only_once_a_later_completion_is_polled)
{
    struct end *e = end_in(IBV_QPS_RTS);
    struct request r;
    prepare(&r, e, IBV_WR_RDMA_WRITE, 0, 0);
    for (int round = 0; round < 3; round++) {
        for (uint32_t left = e->cap.max_send_wr; left; left--) {
            r.wr.send_flags = left == 1 ? IBV_SEND_SIGNALED : 0;
            OK(post(e, &r.wr));
        }
        EQUAL(post(e, &r.wr), ENOMEM);
        SENT(e, IBV_WC_SUCCESS);
    }
    stderr_names("poll");
}

CASE(a_full_receive_queue_is_refused)
{
    struct end *e = end_in(IBV_QPS_INIT);
    for (uint32_t i = 0; i < e->cap.max_recv_wr; i++)
        receive(e, 0, 8);
    struct ibv_recv_wr wr = {0}, *bad = NULL;
    EQUAL(ibv_post_recv(e->qp, &wr, &bad), ENOMEM);
    CHECK(bad == &wr);
}

CASE(remote_write_and_atomic_access_need_local_write)
{
    struct end *e = end_in(IBV_QPS_RESET);
    REFUSED(ibv_reg_mr(e->pd, e->buffer, 64, IBV_ACCESS_REMOTE_WRITE), EINVAL);
    REFUSED(ibv_reg_mr(e->pd, e->buffer, 64, IBV_ACCESS_REMOTE_ATOMIC), EINVAL);
    CHECK(ibv_reg_mr(e->pd, e->buffer, 64, IBV_ACCESS_REMOTE_READ | IBV_ACCESS_RELAXED_ORDERING));
    stderr_names("LOCAL_WRITE");
}

CASE(a_region_needs_pages_that_allow_its_access)
{
    struct end *e = end_in(IBV_QPS_RESET);
    size_t page = getpagesize();
    uint8_t *pages = mmap(NULL, 3 * page, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(ibv_reg_mr(e->pd, pages, page, IBV_ACCESS_REMOTE_READ));
    REFUSED(ibv_reg_mr(e->pd, pages, page, IBV_ACCESS_LOCAL_WRITE), EFAULT);
    OK(munmap(pages + page, page));
    REFUSED(ibv_reg_mr(e->pd, pages, 3 * page, 0), EFAULT);
    stderr_names("ibv_reg_mr");
}

CASE(what_is_in_use_cannot_be_destroyed)
{
    struct end *e = open_end(WITH(.channel = true));
    EQUAL(ibv_destroy_cq(e->send_cq), EBUSY);
    EQUAL(ibv_dealloc_pd(e->pd), EBUSY);
    EQUAL(ibv_destroy_comp_channel(e->channel), EBUSY);
    bring_up(e);
    perform(e, IBV_WR_RDMA_WRITE, 0, 0);
    close_end(e);
}

static off_t stderr_size_after_refusals(int count)
{
    struct end *e = end_in(IBV_QPS_RESET);
    for (int i = 0; i < count; i++)
        EQUAL(ibv_resize_cq(e->send_cq, -1), EINVAL);
    return lseek(2, 0, SEEK_CUR);
}

CASE(a_repeated_refusal_does_not_flood_stderr)
{
    CHECK(stderr_size_after_refusals(100000) < 100000);
    stderr_names("ibv_resize_cq");
}

CASE(quiet_leaves_no_line)
{
    OK(setenv("SOFTFABRIC_QUIET", "1", 1));
    EQUAL(stderr_size_after_refusals(1), 0);
}
