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
