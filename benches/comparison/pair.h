/* Two pinned processes that connect RC queue pairs to each other. */
#pragma once

#define _GNU_SOURCE
#include <infiniband/verbs.h>
#include <sched.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define MUST(condition) ((condition) ? (void)0 : (perror(#condition), exit(1)))

static bool is_client;
static int other_process;

static inline double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static inline void end_if_the_server_failed(int signal)
{
    int status;
    if (waitpid(-1, &status, WNOHANG) > 0 && status)
        _exit(1);
}

/* Both processes return, the parent as the client. Neither goes on spinning when the other has failed. */
static inline void split(int server_cpu, int client_cpu)
{
    int ends[2];
    MUST(!socketpair(AF_UNIX, SOCK_STREAM, 0, ends));
    signal(SIGCHLD, end_if_the_server_failed);
    pid_t server = fork();
    MUST(server >= 0);
    is_client = server != 0;
    if (!is_client) {
        signal(SIGCHLD, SIG_DFL);
        prctl(PR_SET_PDEATHSIG, SIGKILL);
    }
    other_process = ends[is_client];
    close(ends[!is_client]);
    cpu_set_t set;
    CPU_ZERO(&set);
    CPU_SET(is_client ? client_cpu : server_cpu, &set);
    MUST(!sched_setaffinity(0, sizeof set, &set));
}

/* Replaces `data` with what the other process passes. */
static inline void swap(void *data, ssize_t size)
{
    MUST(write(other_process, data, size) == size && recv(other_process, data, size, MSG_WAITALL) == size);
}

static inline void meet(void) { swap(&(char){0}, 1); }

static inline struct ibv_pd *open_domain(void)
{
    struct ibv_device **devices = ibv_get_device_list(NULL);
    MUST(devices && devices[0]);
    struct ibv_context *context = ibv_open_device(devices[0]);
    MUST(context);
    struct ibv_pd *pd = ibv_alloc_pd(context);
    MUST(pd);
    return pd;
}

/* Brings a new queue pair to RTS. */
static inline void bring_up(struct ibv_qp *qp, uint32_t peer)
{
    struct ibv_qp_attr attr = {
        .port_num = 1, .qp_access_flags = IBV_ACCESS_REMOTE_WRITE, .path_mtu = IBV_MTU_1024, .dest_qp_num = peer,
        .ah_attr = {.is_global = 1, .port_num = 1, .grh.sgid_index = 1},
        .min_rnr_timer = 12, .timeout = 14, .retry_cnt = 7, .rnr_retry = 7};
    MUST(!ibv_query_gid(qp->context, 1, 1, &attr.ah_attr.grh.dgid));
    static const int masks[] = {
        [IBV_QPS_INIT] = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
        [IBV_QPS_RTR] = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
                        IBV_QP_MIN_RNR_TIMER,
        [IBV_QPS_RTS] = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC};
    for (attr.qp_state = IBV_QPS_INIT; attr.qp_state <= IBV_QPS_RTS; attr.qp_state++)
        MUST(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | masks[attr.qp_state]));
}

/* Its peer is the one that the other process passes. */
static inline void connect_qp(struct ibv_qp *qp)
{
    uint32_t peer = qp->qp_num;
    swap(&peer, sizeof peer);
    bring_up(qp, peer);
}
