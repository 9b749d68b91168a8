/* What a card and its Linux refuse. The harness gives each case its `--card`, or none where $PLAIN is set. */
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include "rig.h"

#define IS_PLAIN (getenv("PLAIN") != NULL)

/* A call that returns an object by default, and fails under the card with this errno and these words. */
#define ONLY_BY_DEFAULT(call, expected, words) \
    do { \
        if (IS_PLAIN) { \
            CHECK(call); \
        } else { \
            REFUSED(call, expected); \
            stderr_names(words); \
        } \
    } while (0)

static struct ibv_qp *qp_with(struct end *e, struct ibv_qp_cap cap)
{
    struct ibv_qp_init_attr init = {.send_cq = e->send_cq, .recv_cq = e->recv_cq, .cap = cap, .qp_type = IBV_QPT_RC};
    return ibv_create_qp(e->pd, &init);
}

CASE(queues_keep_to_the_limits)
{
    struct end *e = open_end(WITH(.max_inline = 101));
    CHECK(qp_with(e, (struct ibv_qp_cap){8127, 1, 6, 6}));
    ONLY_BY_DEFAULT(qp_with(e, (struct ibv_qp_cap){8128, 1, 1, 1}), EINVAL, "8127 (max_qp_wr), under --card e810");
    ONLY_BY_DEFAULT(qp_with(e, (struct ibv_qp_cap){1, 1, 7, 1}), EINVAL, "6 (max_sge), under --card e810");
    ONLY_BY_DEFAULT(qp_with(e, (struct ibv_qp_cap){1, 1, 1, 1, 102}), EINVAL, "max_inline_data is 102");
    ONLY_BY_DEFAULT(ibv_create_srq(e->pd, &(struct ibv_srq_init_attr){.attr = {1, 1}}), EOPNOTSUPP, "shared receive");
    ONLY_BY_DEFAULT(ibv_alloc_mw(e->pd, IBV_MW_TYPE_2), EOPNOTSUPP, "window");
    ONLY_BY_DEFAULT(ibv_reg_mr(e->pd, e->buffer, 8, IBV_ACCESS_ON_DEMAND), EOPNOTSUPP, "on-demand");

    move_to(e, IBV_QPS_INIT);
    struct ibv_qp_attr attr = attributes(e, IBV_QPS_RTR);
    attr.max_dest_rd_atomic = 9;
    EQUAL(ibv_modify_qp(e->qp, &attr, RC_RTR_MASK), IS_PLAIN ? 0 : EINVAL);
}

CASE(there_are_no_atomics)
{
    struct end *e = open_end(WITH(.max_inline = 0));
    struct request r;
    bring_up(e);
    prepare(&r, e, IBV_WR_ATOMIC_FETCH_AND_ADD, 0, 8);
    EQUAL(post(e, &r.wr), IS_PLAIN ? 0 : EINVAL);
    if (!IS_PLAIN)
        stderr_names("cannot fetch and add");
}

CASE(regions_count_against_the_limit_of_locked_memory)
{
    size_t page = getpagesize();
    OK(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){8 * page, 8 * page}));
    struct ibv_pd *pd = ibv_alloc_pd(open_device());
    char *memory = mmap(NULL, 8 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    struct ibv_mr *first = ibv_reg_mr(pd, memory, 7 * page, 0);
    CHECK(first);
    ONLY_BY_DEFAULT(ibv_reg_mr(pd, memory + page - 1, 2, 0), ENOMEM, "needs a higher `ulimit -l`, or CAP_IPC_LOCK");
    OK(ibv_dereg_mr(first));
    CHECK(ibv_reg_mr(pd, memory, 8 * page, 0));
}

CASE(a_file_on_a_disk_cannot_be_registered_for_writing)
{
    struct ibv_pd *pd = ibv_alloc_pd(open_device());
    int file = open("/var/tmp", O_TMPFILE | O_RDWR, 0600);
    OK(ftruncate(file, 1));
    void *memory = mmap(NULL, 1, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    CHECK(ibv_reg_mr(pd, memory, 1, IBV_ACCESS_REMOTE_READ));
    ONLY_BY_DEFAULT(ibv_reg_mr(pd, memory, 1, IBV_ACCESS_LOCAL_WRITE), EFAULT, "put the file in /dev/shm");
}

CASE(a_controlled_qkey_needs_privilege)
{
    struct end *e = open_end(WITH(.type = IBV_QPT_UD, .max_inline = 0));
    struct ibv_qp_attr attr = attributes(e, IBV_QPS_INIT);
    attr.qkey = 0x80000001;
    EQUAL(ibv_modify_qp(e->qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY), IS_PLAIN ? 0 : EPERM);
    if (!IS_PLAIN)
        stderr_names("needs CAP_NET_RAW");
}

/* The cases from here on are for a ConnectX. */

CASE(max_qp_wr_counts_blocks)
{
    struct end *e = open_end(WITH());
    CHECK(qp_with(e, (struct ibv_qp_cap){8192, 32768, 4, 1, 60}));
    ONLY_BY_DEFAULT(qp_with(e, (struct ibv_qp_cap){8193, 1, 1, 1}), EINVAL, "limit of 8192 (max_qp_wr counts blocks");
    ONLY_BY_DEFAULT(qp_with(e, (struct ibv_qp_cap){8192, 1, 1, 1, 61}), EINVAL, "limit of 6553");
    struct ibv_qp_init_attr_ex lean = {
        .send_cq = e->send_cq, .recv_cq = e->recv_cq, .cap = {32768, 1, 1, 1}, .qp_type = IBV_QPT_RC, .pd = e->pd,
        .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS, .send_ops_flags = IBV_QP_EX_WITH_RDMA_WRITE};
    CHECK(ibv_create_qp_ex(e->context, &lean));
}

CASE(a_receive_that_is_posted_in_reset_is_kept)
{
    struct end *e = open_end(WITH());
    struct ibv_recv_wr wr = {.wr_id = 7}, *bad = NULL;
    EQUAL(ibv_post_recv(e->qp, &wr, &bad), IS_PLAIN ? EINVAL : 0);
    if (IS_PLAIN) {
        CHECK(bad == &wr);
        stderr_names("in RESET: move it to INIT");
        return;
    }
    bring_up(e);
    perform(e, IBV_WR_SEND, 0, 0);
    EQUAL(RECEIVED(e, IBV_WC_SUCCESS).wr_id, 7);
}

CASE(a_bind_leaves_the_windows_key_to_the_program)
{
    struct end *e = open_end(WITH(.mr_access = FULL_ACCESS | IBV_ACCESS_MW_BIND));
    struct ibv_mw *mw = ibv_alloc_mw(e->pd, IBV_MW_TYPE_2);
    uint32_t old = mw->rkey, new = ibv_inc_rkey(old);
    bring_up(e);
    OK(post(e, &(struct ibv_send_wr){.opcode = IBV_WR_BIND_MW, .bind_mw = {mw, new, {e->mr, (uintptr_t)e->buffer, 8}}}));
    EQUAL(mw->rkey, IS_PLAIN ? new : old);
}

/* It runs over RoCE. */
CASE(a_datagram_keeps_its_hop_limit)
{
    struct end *e = open_end(WITH(.type = IBV_QPT_UD));
    struct ibv_ah_attr to = attributes(e, IBV_QPS_RTR).ah_attr;
    to.grh.hop_limit = 7;
    to.grh.sgid_index = IS_PLAIN ? 1 : 3;
    OK(ibv_query_gid(e->context, 1, to.grh.sgid_index, &to.grh.dgid));
    bring_up(e);
    receive(e, 0, 100);
    struct request r;
    prepare(&r, e, IBV_WR_SEND, 100, 8);
    aim_datagram(&r, ibv_create_ah(e->pd, &to), e->qp->qp_num);
    OK(post(e, &r.wr));
    RECEIVED(e, IBV_WC_SUCCESS);
    EQUAL(e->buffer[20 + 8], IS_PLAIN ? 64 : 7);
}

/* It runs under a card whose max_res_rd_atom is 6. */
CASE(responder_resources_are_a_budget_for_the_device)
{
    struct end *first = open_end(WITH()), *second = open_sibling(first);
    bring_up(first);
    move_to(second, IBV_QPS_INIT);
    struct ibv_qp_attr attr = attributes(second, IBV_QPS_RTR);
    EQUAL(ibv_modify_qp(second->qp, &attr, RC_RTR_MASK), ENOMEM);
    stderr_names("max_res_rd_atom");
    OK(ibv_destroy_qp(first->qp));
    OK(ibv_modify_qp(second->qp, &attr, RC_RTR_MASK));
}
