/*
 * Makes random calls of verbs or of rdma_cm, valid and invalid, on the first device, and prints every result. A seed gives the
 * same calls on any device, and a trial starts from new objects, so the lines of two devices can be compared one by one.
 *
 *   random_verbs verbs|rdma_cm SETTLE_MICROSECONDS SEED[.TRIAL]...
 */
#include <fcntl.h>
#include <unistd.h>

#include "trial.h"

enum { TRIALS = 8 };

struct ibv_context *context;
struct ibv_device_attr device;
struct ibv_port_attr port;
struct ibv_ah_attr loopback;
static uint64_t generator;
unsigned settle_microseconds;

void give_up(const char *what)
{
    printf("\ncannot go on: %s: %s\n", what, strerror(errno));
    exit(1);
}

/* SplitMix64. */
uint32_t below(uint32_t limit)
{
    uint64_t z = generator += 0x9e3779b97f4a7c15;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
    z = (z ^ z >> 27) * 0x94d049bb133111eb;
    return (z ^ z >> 31) % limit;
}

void field(const char *name) { printf(" | %s:", name); }

void show_errno(int number) { printf(" %s", number ? strerrorname_np(abs(number)) : "ok"); }

const char *type_name(enum ibv_qp_type type) { return type == IBV_QPT_RC ? "RC" : type == IBV_QPT_UC ? "UC" : "UD"; }

const char *state_name(enum ibv_qp_state state)
{
    return (const char *[]){"RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR"}[state];
}

enum ibv_qp_state state_of(struct ibv_qp *qp)
{
    struct ibv_qp_attr attr;
    NEED(!ibv_query_qp(qp, &attr, IBV_QP_STATE, &(struct ibv_qp_init_attr){0}));
    return attr.qp_state;
}

struct ibv_qp_attr attributes(enum ibv_qp_state state, uint32_t peer)
{
    return (struct ibv_qp_attr){
        .qp_state = state, .port_num = 1, .qp_access_flags = REMOTE_ACCESS, .qkey = QKEY, .path_mtu = IBV_MTU_1024,
        .ah_attr = loopback, .dest_qp_num = peer, .rq_psn = 0xfffffd, .sq_psn = 0xfffffd, .max_dest_rd_atomic = 8,
        .max_rd_atomic = 8, .min_rnr_timer = 1, .timeout = 18, .retry_cnt = 7, .rnr_retry = 1};
}

int mask_for(enum ibv_qp_type type, enum ibv_qp_state state)
{
    int mask = IBV_QP_STATE;
    if (state == IBV_QPS_INIT)
        mask |= IBV_QP_PKEY_INDEX | IBV_QP_PORT | (type == IBV_QPT_UD ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS);
    if (state == IBV_QPS_RTR && type != IBV_QPT_UD)
        mask |= IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
    if (state == IBV_QPS_RTR && type == IBV_QPT_RC)
        mask |= IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
    if (state == IBV_QPS_RTS)
        mask |= IBV_QP_SQ_PSN;
    if (state == IBV_QPS_RTS && type == IBV_QPT_RC)
        mask |= IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
    return mask;
}

void settle(void) { usleep(settle_microseconds); }

static void open_device(void)
{
    struct ibv_device **devices = ibv_get_device_list(NULL);
    NEED(devices && devices[0] && (context = ibv_open_device(devices[0])));
    NEED(!ibv_query_device(context, &device) && !ibv_query_port(context, 1, &port));
    NEED(!fcntl(context->async_fd, F_SETFL, O_NONBLOCK));
    int index = port.link_layer == IBV_LINK_LAYER_ETHERNET;
    loopback = (struct ibv_ah_attr){.is_global = 1, .port_num = 1, .dlid = port.lid, .grh = {.sgid_index = index, .hop_limit = 1}};
    NEED(!ibv_query_gid(context, 1, index, &loopback.grh.dgid));
}

int main(int argc, char **argv)
{
    NEED(argc > 3);
    bool tries_ids = !strcmp(argv[1], "rdma_cm");
    settle_microseconds = atoi(argv[2]);
    open_device();
    for (char **word = argv + 3; *word; word++) {
        int seed, first = 0, count = sscanf(*word, "%d.%d", &seed, &first) == 2 ? 1 : TRIALS;
        for (int trial = first; trial < first + count; trial++) {
            generator = (uint64_t)seed << 32 | trial;
            printf("%d.%d", seed, trial);
            (tries_ids ? try_ids : trial % 2 ? try_calls : try_requests)();
            putchar('\n');
        }
        fflush(stdout);
    }
    wait_for_clearing();
    return 0;
}
