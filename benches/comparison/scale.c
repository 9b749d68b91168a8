/*
 * Seconds for one step beside many objects: `scale MODE ITERATIONS COUNT SIZE`.
 *
 *   poll       poll the empty CQ of COUNT queue pairs, each of which has carried a message and has a receive posted
 *   idle       sleep for a second beside such queue pairs, with their CQ armed; only CPU time counts
 *   register   register and deregister SIZE untouched bytes, while COUNT other regions exist
 *   touch      write to each page of SIZE fresh bytes
 */
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#define MUST(condition) ((condition) ? (void)0 : (perror(#condition), exit(1)))

static struct ibv_pd *pd;
static long iterations, count, size;

static double seconds_on(clockid_t clock)
{
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static double now(void) { return seconds_on(CLOCK_MONOTONIC); }

static char *fresh(size_t length)
{
    char *memory = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    MUST(memory != MAP_FAILED);
    return memory;
}

/* A queue pair that is its own peer. */
static struct ibv_qp *looped(struct ibv_cq *cq)
{
    struct ibv_qp_init_attr init = {.send_cq = cq, .recv_cq = cq, .cap = {2, 2, 1, 1}, .qp_type = IBV_QPT_RC};
    struct ibv_qp *qp = ibv_create_qp(pd, &init);
    MUST(qp);
    struct ibv_qp_attr attr = {.port_num = 1, .path_mtu = IBV_MTU_1024, .dest_qp_num = qp->qp_num,
                               .ah_attr = {.is_global = 1, .port_num = 1, .grh.sgid_index = 1}};
    MUST(!ibv_query_gid(pd->context, 1, 1, &attr.ah_attr.grh.dgid));
    static const int masks[] = {
        [IBV_QPS_INIT] = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
        [IBV_QPS_RTR] = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
                        IBV_QP_MIN_RNR_TIMER,
        [IBV_QPS_RTS] = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC};
    for (attr.qp_state = IBV_QPS_INIT; attr.qp_state <= IBV_QPS_RTS; attr.qp_state++)
        MUST(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | masks[attr.qp_state]));
    return qp;
}

static struct ibv_cq *cq_of_used_queue_pairs(struct ibv_comp_channel *channel)
{
    struct ibv_cq *cq = ibv_create_cq(pd->context, 16, NULL, channel, 0);
    struct ibv_wc wc;
    MUST(cq);
    for (long i = 0; i < count; i++) {
        struct ibv_qp *qp = looped(cq);
        struct ibv_recv_wr second = {0}, first = {.next = &second}, *bad_receive;
        struct ibv_send_wr send = {.opcode = IBV_WR_SEND}, *bad_send;
        MUST(!ibv_post_recv(qp, &first, &bad_receive) && !ibv_post_send(qp, &send, &bad_send));
        int found;
        while (!(found = ibv_poll_cq(cq, 1, &wc)))
            ;
        MUST(found == 1 && wc.status == IBV_WC_SUCCESS);
    }
    return cq;
}

static double idling(void)
{
    struct ibv_comp_channel *channel = ibv_create_comp_channel(pd->context);
    MUST(channel && !ibv_req_notify_cq(cq_of_used_queue_pairs(channel), 0));
    double start = seconds_on(CLOCK_PROCESS_CPUTIME_ID);
    sleep(iterations);
    return seconds_on(CLOCK_PROCESS_CPUTIME_ID) - start;
}

static double polls(void)
{
    struct ibv_cq *cq = cq_of_used_queue_pairs(NULL);
    struct ibv_wc wc;
    double start = now();
    for (long i = 0; i < iterations; i++)
        MUST(!ibv_poll_cq(cq, 1, &wc));
    return now() - start;
}

static double registrations(void)
{
    char *memory = fresh((count + 1) * size);
    for (long i = 1; i <= count; i++)
        MUST(ibv_reg_mr(pd, memory + i * size, size, IBV_ACCESS_LOCAL_WRITE));
    double start = now();
    for (long i = 0; i < iterations; i++) {
        struct ibv_mr *mr = ibv_reg_mr(pd, memory, size, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
        MUST(mr && !ibv_dereg_mr(mr));
    }
    return now() - start;
}

static double touches(void)
{
    double total = 0;
    for (long i = 0, page = getpagesize(); i < iterations; i++) {
        volatile char *memory = fresh(size);
        double start = now();
        for (long offset = 0; offset < size; offset += page)
            memory[offset] = 1;
        total += now() - start;
        MUST(!munmap((void *)memory, size));
    }
    return total;
}

int main(int argc, char **argv)
{
    MUST(argc == 5);
    iterations = atol(argv[2]), count = atol(argv[3]), size = atol(argv[4]);
    struct ibv_device **devices = ibv_get_device_list(NULL);
    MUST(devices && devices[0]);
    struct ibv_context *context = ibv_open_device(devices[0]);
    MUST(context && (pd = ibv_alloc_pd(context)));
    double seconds = !strcmp(argv[1], "poll")       ? polls()
                     : !strcmp(argv[1], "idle")     ? idling()
                     : !strcmp(argv[1], "register") ? registrations()
                                                    : touches();
    printf("%.12f\n", seconds / iterations);
}
