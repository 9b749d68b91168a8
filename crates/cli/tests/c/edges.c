/* Corners of verbs where the specification is easy to misread. Each case holds on every link that needs no rdma_cm. */
#include <sys/mman.h>
#include <sys/prctl.h>
#include <time.h>

#include "rig.h"

/* The target has two receives posted when a write with immediate data comes with a wrong key. */
static void refuse_immediate(size_t length, enum ibv_wc_status first)
{
    struct end *e = connected_pair(WITH());
    receive(e, 0, 8);
    receive(e, 8, 8);
    meet();
    if (initiator) {
        e->peer.rkey ^= 0x5a5a00;
        start(e, IBV_WR_RDMA_WRITE_WITH_IMM, 0, length);
        SENT(e, IBV_WC_REM_ACCESS_ERR);
        stderr_names("REM_ACCESS_ERR");
    } else {
        EQUAL(RECEIVED(e, first).wr_id, 0);
        EQUAL(RECEIVED(e, IBV_WC_WR_FLUSH_ERR).wr_id, 8);
        check_blank(e->buffer, e->options.size);
    }
}

CASE(a_write_with_immediate_data_and_a_bad_rkey_fails_its_receive) { refuse_immediate(1024, IBV_WC_LOC_ACCESS_ERR); }

CASE(a_target_that_serves_its_own_requests_fails_that_receive_too)
{
    OK(prctl(PR_SET_DUMPABLE, 0));
    struct end *e = connected_pair(WITH());
    for (int i = 0; i < 2; i++)
        receive(e, 8 * i, 8);
    meet();
    if (initiator) {
        /* The second joins the first in the ring, unchecked. */
        start(e, IBV_WR_RDMA_WRITE_WITH_IMM, 0, 8);
        e->peer.rkey ^= 0x5a5a00;
        start(e, IBV_WR_RDMA_WRITE_WITH_IMM, 8, 8);
        SENT(e, IBV_WC_SUCCESS);
        SENT(e, IBV_WC_REM_ACCESS_ERR);
        stderr_names("REM_ACCESS_ERR");
    } else {
        RECEIVED(e, IBV_WC_SUCCESS);
        RECEIVED(e, IBV_WC_LOC_ACCESS_ERR);
    }
}

CASE(a_longer_one_is_refused_before_it_takes_a_receive) { refuse_immediate(1025, IBV_WC_WR_FLUSH_ERR); }

CASE(a_window_of_type_2_cannot_be_bound_to_no_bytes)
{
    struct end *e = open_end(WITH(.mr_access = FULL_ACCESS | IBV_ACCESS_MW_BIND));
    struct ibv_mw *mw = ibv_alloc_mw(e->pd, IBV_MW_TYPE_2);
    struct ibv_mw_bind_info info = {e->mr, (uintptr_t)e->buffer, 0, IBV_ACCESS_REMOTE_WRITE};
    bring_up(e);
    OK(post(e, &(struct ibv_send_wr){.opcode = IBV_WR_BIND_MW, .bind_mw = {mw, ibv_inc_rkey(mw->rkey), info}}));
    SENT(e, IBV_WC_MW_BIND_ERR);
    stderr_names("length of 0");
}

CASE(a_region_for_windows_must_be_writable)
{
    struct end *e = open_end(WITH());
    void *page = mmap(NULL, 4096, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(ibv_reg_mr(e->pd, page, 4096, IBV_ACCESS_REMOTE_READ));
    REFUSED(ibv_reg_mr(e->pd, page, 4096, IBV_ACCESS_REMOTE_READ | IBV_ACCESS_MW_BIND), EFAULT);
    stderr_names("read-only");
}

CASE(a_datagram_above_the_mtu_completes_and_is_not_sent)
{
    struct end *e = open_end(WITH(.type = IBV_QPT_UD));
    struct ibv_port_attr port;
    struct ibv_ah_attr to = attributes(e, IBV_QPS_RTR).ah_attr;
    OK(ibv_query_port(e->context, 1, &port));
    bring_up(e);
    receive(e, 0, 8192);
    size_t mtu = 128 << port.active_mtu;
    for (size_t length = mtu + 1; length >= mtu; length--) {
        struct request r;
        prepare(&r, e, IBV_WR_SEND, 8192, length);
        r.wr.wr.ud.ah = ibv_create_ah(e->pd, &to);
        r.wr.wr.ud.remote_qpn = e->qp->qp_num;
        r.wr.wr.ud.remote_qkey = QKEY;
        OK(post(e, &r.wr));
        SENT(e, IBV_WC_SUCCESS);
    }
    EQUAL(RECEIVED(e, IBV_WC_SUCCESS).byte_len, sizeof(struct ibv_grh) + mtu);
    stderr_names("active_mtu");
}

CASE(wall_clock_timestamps_keep_step_with_the_devices_clock)
{
    struct end *e = open_end(WITH());
    struct ibv_cq_init_attr_ex attr = {
        .cqe = 4, .wc_flags = IBV_WC_EX_WITH_COMPLETION_TIMESTAMP | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK};
    struct ibv_cq_ex *cq = ibv_create_cq_ex(e->context, &attr);
    struct ibv_qp_init_attr init = {.send_cq = ibv_cq_ex_to_cq(cq), .recv_cq = e->recv_cq, .cap = e->cap, .qp_type = IBV_QPT_RC};
    CHECK(e->qp = ibv_create_qp(e->pd, &init));
    e->peer.qpn = e->qp->qp_num;
    bring_up(e);
    uint64_t ahead = 0;
    int changes = 0;
    for (int i = 0; i < 100; i++) {
        start(e, IBV_WR_RDMA_WRITE, 0, 0);
        WAIT_UNTIL(ibv_start_poll(cq, &(struct ibv_poll_cq_attr){0}) == 0);
        uint64_t time_of_day = ibv_wc_read_completion_wallclock_ns(cq), stamp = ibv_wc_read_completion_ts(cq);
        ibv_end_poll(cq);
        CHECK(llabs((long long)(time_of_day / 1000000000) - time(NULL)) < 3600);
        changes += time_of_day - stamp != ahead;
        ahead = time_of_day - stamp;
    }
    /* The first round counts, and so would the setting of the machine's clock. */
    CHECK(changes < 5);
}

CASE(a_failed_completion_still_says_what_kind_of_request_it_was)
{
    struct end *e = open_end(WITH());
    bring_up(e);
    receive(e, 0, 8);
    e->peer.rkey ^= 0x5a5a00;
    start(e, IBV_WR_RDMA_READ, 0, 8);
    start(e, IBV_WR_ATOMIC_FETCH_AND_ADD, 8, 8);
    EQUAL(next_completion(e, e->send_cq).opcode, IBV_WC_RDMA_READ);
    EQUAL(SENT(e, IBV_WC_WR_FLUSH_ERR).opcode, IBV_WC_FETCH_ADD);
    EQUAL(RECEIVED(e, IBV_WC_WR_FLUSH_ERR).opcode, IBV_WC_RECV);
    stderr_names("rkey");
}

CASE(the_refusal_of_ucxs_invalid_key_names_the_setting)
{
    struct end *e = connected_pair(WITH());
    if (!initiator)
        return;
    e->peer.rkey = 0xff;
    start(e, IBV_WR_RDMA_READ, 0, 8);
    SENT(e, IBV_WC_REM_ACCESS_ERR);
    stderr_names("UCX_FENCE_MODE=weak");
}

CASE(an_empty_gid_entry_is_no_source_for_an_address_handle)
{
    struct end *e = open_end(WITH());
    struct ibv_ah_attr to = attributes(e, IBV_QPS_RTR).ah_attr;
    to.grh.sgid_index = 200;
    REFUSED(ibv_create_ah(e->pd, &to), ENODATA);
    stderr_names("GID index 200");
}
