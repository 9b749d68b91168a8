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

static struct end *looped(struct options options)
{
    struct end *e = open_end(options);
    bring_up(e);
    return e;
}

/* Its peer is another queue pair on the same buffer, as one that refuses its own request may flush it. */
static struct end *with_target(void)
{
    struct end *e = open_end(WITH()), *target = open_sibling(e);
    e->peer = target->self;
    target->peer = e->self;
    bring_up(target);
    bring_up(e);
    return e;
}

static void start_datagram(struct end *e, enum ibv_wr_opcode opcode, size_t length)
{
    struct request r;
    prepare(&r, e, opcode, 8192, length);
    aim_datagram(&r, handle_for(e, e->peer.gid), e->qp->qp_num);
    OK(post(e, &r.wr));
}

CASE(a_datagram_above_the_mtu_fails)
{
    struct end *e = looped(WITH(.type = IBV_QPT_UD));
    struct ibv_port_attr port;
    OK(ibv_query_port(e->context, 1, &port));
    size_t mtu = 128 << port.active_mtu;
    receive(e, 0, 8192);
    start_datagram(e, IBV_WR_SEND, mtu);
    start_datagram(e, IBV_WR_SEND, mtu + 1);
    SENT(e, IBV_WC_SUCCESS);
    SENT(e, IBV_WC_LOC_LEN_ERR);
    EQUAL(state_of(e), IBV_QPS_SQE);
    EQUAL(RECEIVED(e, IBV_WC_SUCCESS).byte_len, sizeof(struct ibv_grh) + mtu);
    stderr_names("active_mtu");
}

CASE(a_datagram_that_does_not_fit_is_dropped_and_leaves_the_receive)
{
    struct end *e = looped(WITH(.type = IBV_QPT_UD));
    receive(e, 0, 100);
    start_datagram(e, IBV_WR_SEND, 61);
    start_datagram(e, IBV_WR_SEND, 60);
    SENT(e, IBV_WC_SUCCESS);
    SENT(e, IBV_WC_SUCCESS);
    EQUAL(RECEIVED(e, IBV_WC_SUCCESS).byte_len, 100);
    EQUAL(state_of(e), IBV_QPS_RTS);
    stderr_names("needs 101 B, of which the GRH takes the first 40 B");
}

CASE(a_write_on_ud_is_posted_and_fails_in_its_turn)
{
    struct end *e = looped(WITH(.type = IBV_QPT_UD));
    receive(e, 0, 100);
    start_datagram(e, IBV_WR_SEND, 8);
    start_datagram(e, IBV_WR_RDMA_WRITE, 8);
    start_datagram(e, IBV_WR_SEND, 8);
    SENT(e, IBV_WC_SUCCESS);
    SENT(e, IBV_WC_LOC_QP_OP_ERR);
    SENT(e, IBV_WC_WR_FLUSH_ERR);
    stderr_names("type UD has no such operation");
}

/* Makes a request with a bad lkey, on a queue pair of its own. Returns the word that it names. */
static uint64_t with_bad_lkey(enum ibv_wr_opcode opcode, uint32_t rkey_flaw, enum ibv_wc_status status)
{
    struct end *e = with_target();
    memset(e->buffer, 0, 8);
    e->self.lkey ^= 1;
    e->peer.rkey ^= rkey_flaw;
    start(e, opcode, 0, 8);
    SENT(e, status);
    return *(uint64_t *)e->buffer;
}

CASE(the_lkey_of_a_read_or_atomic_counts_only_once_it_is_answered)
{
    EQUAL(with_bad_lkey(IBV_WR_RDMA_READ, 1, IBV_WC_REM_ACCESS_ERR), 0);
    EQUAL(with_bad_lkey(IBV_WR_RDMA_READ, 0, IBV_WC_LOC_PROT_ERR), 0);
    EQUAL(with_bad_lkey(IBV_WR_ATOMIC_FETCH_AND_ADD, 1, IBV_WC_REM_ACCESS_ERR), 0);
    EQUAL(with_bad_lkey(IBV_WR_ATOMIC_FETCH_AND_ADD, 0, IBV_WC_LOC_PROT_ERR), 1);
    EQUAL(with_bad_lkey(IBV_WR_RDMA_WRITE, 1, IBV_WC_LOC_PROT_ERR), 0);
    stderr_names("lkey");
}

CASE(an_lkey_serves_as_rkey)
{
    struct end *e = looped(WITH());
    EQUAL(e->mr->lkey, e->mr->rkey);
    e->peer.rkey = ibv_alloc_null_mr(e->pd)->lkey;
    perform(e, IBV_WR_RDMA_WRITE, 0, 3000);
    perform(e, IBV_WR_RDMA_READ, 0, 3000);
    OK(memcmp(e->buffer, (uint8_t[3000]){0}, 3000));
}

CASE(a_region_of_no_bytes_serves_only_requests_for_none)
{
    struct end *e = with_target();
    uint8_t *page = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    REFUSED(ibv_reg_mr(e->pd, page, 0, FULL_ACCESS), EINVAL);
    struct ibv_mr *empty = ibv_reg_mr(e->pd, page + 1, 0, FULL_ACCESS);
    CHECK(empty);
    e->peer.buffer = (uintptr_t)empty->addr;
    e->peer.rkey = empty->rkey;
    perform(e, IBV_WR_RDMA_WRITE, 0, 0);
    start(e, IBV_WR_RDMA_WRITE, 0, 1);
    SENT(e, IBV_WC_REM_ACCESS_ERR);
    OK(ibv_dereg_mr(empty));
    stderr_names("the region of 0 B");
}

CASE(a_window_of_type_2_shows_the_key_that_it_was_bound_with)
{
    struct end *e = looped(WITH(.mr_access = FULL_ACCESS | IBV_ACCESS_MW_BIND));
    struct ibv_mw *mw = ibv_alloc_mw(e->pd, IBV_MW_TYPE_2);
    struct ibv_mw_bind_info info = {e->mr, (uintptr_t)e->buffer, 8, IBV_ACCESS_REMOTE_WRITE};
    uint32_t expected = ibv_inc_rkey(mw->rkey);
    OK(post(e, &(struct ibv_send_wr){.opcode = IBV_WR_BIND_MW, .bind_mw = {mw, expected & 0xff, info}}));
    EQUAL(e->peer.rkey = mw->rkey, expected);
    perform(e, IBV_WR_RDMA_WRITE, 0, 8);
}

CASE(reregistration_tells_bad_input_from_a_refused_command)
{
    struct end *e = looped(WITH());
    EQUAL(ibv_rereg_mr(e->mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, e->buffer, 0, 0), IBV_REREG_MR_ERR_INPUT);
    EQUAL(ibv_rereg_mr(e->mr, IBV_REREG_MR_CHANGE_PD, e->pd, NULL, 0, FULL_ACCESS), IBV_REREG_MR_ERR_INPUT);
    errno = 0;
    EQUAL(ibv_rereg_mr(e->mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, IBV_ACCESS_REMOTE_WRITE), IBV_REREG_MR_ERR_CMD);
    EQUAL(errno, EINVAL);
    perform(e, IBV_WR_RDMA_READ, 0, 8);
    stderr_names("needs IBV_ACCESS_LOCAL_WRITE");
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
