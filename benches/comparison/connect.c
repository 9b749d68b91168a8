/*
 * What connections cost between two processes: `connect MODE ITERATIONS COUNT SERVER_CPU CLIENT_CPU`.
 *
 *   tcp, rdma   seconds to make one connection and close it, until the client has heard that the server knows
 *   time        seconds for each of COUNT connections that share a CQ, are open at once and carry a message each
 *   memory      bytes that each of those adds to the client's resident set
 */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <rdma/rdma_cma.h>
#include <sched.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

#define MUST(condition) ((condition) ? (void)0 : (perror(#condition), exit(1)))

static struct sockaddr_in server = {.sin_family = AF_INET};
static struct rdma_event_channel *channel;
static struct ibv_cq *cq;
static int count;

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static double resident_bytes(void)
{
    long pages;
    FILE *file = fopen("/proc/self/statm", "r");
    MUST(file && fscanf(file, "%*d %ld", &pages) == 1 && !fclose(file));
    return (double)pages * getpagesize();
}

static void add_qp(struct rdma_cm_id *id)
{
    MUST(cq || (cq = ibv_create_cq(id->verbs, 2 * count, NULL, NULL, 0)));
    struct ibv_qp_init_attr init = {.send_cq = cq, .recv_cq = cq, .cap = {1, 1, 1, 1}, .qp_type = IBV_QPT_RC};
    MUST(!rdma_create_qp(id, NULL, &init));
}

static void end(struct rdma_cm_id *id)
{
    rdma_destroy_qp(id);
    MUST(!rdma_destroy_id(id));
}

static struct rdma_cm_event next_event(void)
{
    struct rdma_cm_event *event;
    MUST(!rdma_get_cm_event(channel, &event));
    struct rdma_cm_event copy = *event;
    MUST(!rdma_ack_cm_event(event) && !copy.status);
    return copy;
}

static void serve_rdma(int ready, bool receives)
{
    struct rdma_cm_id *listener;
    MUST((channel = rdma_create_event_channel()) && !rdma_create_id(channel, &listener, NULL, RDMA_PS_TCP));
    MUST(!rdma_bind_addr(listener, (void *)&server) && !rdma_listen(listener, 0));
    MUST(write(ready, &listener->route.addr.src_sin.sin_port, 2) == 2);
    for (;;) {
        struct rdma_cm_event event = next_event();
        if (event.event == RDMA_CM_EVENT_CONNECT_REQUEST) {
            add_qp(event.id);
            MUST(!receives || !ibv_post_recv(event.id->qp, &(struct ibv_recv_wr){}, &(struct ibv_recv_wr *){NULL}));
            MUST(!rdma_accept(event.id, NULL));
        } else if (event.event == RDMA_CM_EVENT_DISCONNECTED) {
            struct ibv_wc wc;
            while (receives && ibv_poll_cq(cq, 1, &wc) == 1)
                MUST(wc.status == IBV_WC_SUCCESS);
            end(event.id);
        }
    }
}

static void serve_tcp(int ready)
{
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    MUST(!bind(listener, (void *)&server, sizeof server) && !listen(listener, 1024));
    MUST(!getsockname(listener, (void *)&server, &(socklen_t){sizeof server}) && write(ready, &server.sin_port, 2) == 2);
    for (;;) {
        int peer = accept(listener, NULL, NULL);
        MUST(read(peer, &(char){0}, 1) == 0 && !close(peer));
    }
}

static void tcp_round(void)
{
    int peer = socket(AF_INET, SOCK_STREAM, 0);
    MUST(!connect(peer, (void *)&server, sizeof server) && !shutdown(peer, SHUT_WR));
    MUST(read(peer, &(char){0}, 1) == 0 && !close(peer));
}

static struct rdma_cm_id *open_connection(void)
{
    struct rdma_cm_id *id;
    MUST(!rdma_create_id(channel, &id, NULL, RDMA_PS_TCP) && !rdma_resolve_addr(id, NULL, (void *)&server, 1000));
    MUST(next_event().event == RDMA_CM_EVENT_ADDR_RESOLVED && !rdma_resolve_route(id, 1000));
    MUST(next_event().event == RDMA_CM_EVENT_ROUTE_RESOLVED);
    add_qp(id);
    MUST(!rdma_connect(id, NULL) && next_event().event == RDMA_CM_EVENT_ESTABLISHED);
    return id;
}

/* Returns the resident set while all were open. */
static double rdma_round(int connections, bool sends)
{
    struct rdma_cm_id *ids[connections];
    struct ibv_wc wc;
    for (int i = 0; i < connections; i++)
        ids[i] = open_connection();
    for (int i = 0; sends && i < connections; i++) {
        struct ibv_send_wr send = {.opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED}, *bad;
        MUST(!ibv_post_send(ids[i]->qp, &send, &bad));
        int polled;
        while (!(polled = ibv_poll_cq(cq, 1, &wc))) {}
        MUST(polled == 1 && wc.status == IBV_WC_SUCCESS);
    }
    double resident = sends ? resident_bytes() : 0;
    for (int i = 0; i < connections; i++) {
        MUST(!rdma_disconnect(ids[i]) && next_event().event == RDMA_CM_EVENT_DISCONNECTED);
        end(ids[i]);
    }
    return resident;
}

int main(int argc, char **argv)
{
    MUST(argc == 6 && !setrlimit(RLIMIT_NOFILE, &(struct rlimit){1024, 1024}));
    bool tcp = !strcmp(argv[1], "tcp"), memory = !strcmp(argv[1], "memory"), many = memory || !strcmp(argv[1], "time");
    int ready[2];
    count = atoi(argv[3]);
    server.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    MUST(!pipe(ready));
    pid_t child = fork();
    MUST(child >= 0);
    if (!child) {
        MUST(!prctl(PR_SET_PDEATHSIG, SIGKILL));
        tcp ? serve_tcp(ready[1]) : serve_rdma(ready[1], many);
    }
    MUST(!close(ready[1]) && read(ready[0], &server.sin_port, 2) == 2);
    MUST(tcp || (channel = rdma_create_event_channel()));
    /* The library's threads and the agent have started by now, and stay free to use both CPUs. */
    for (int side = 0; side < 2; side++) {
        cpu_set_t cpus = {};
        CPU_SET(atoi(argv[4 + side]), &cpus);
        MUST(!sched_setaffinity(side ? 0 : child, sizeof cpus, &cpus));
    }

    tcp ? tcp_round() : (void)rdma_round(1, many);
    double before = resident_bytes(), start = now();
    if (memory) {
        printf("%e\n", (rdma_round(count, true) - before) / count);
        return 0;
    }
    int done = 0;
    for (; done < atoi(argv[2]); done += count)
        tcp ? tcp_round() : (void)rdma_round(count, many);
    printf("%e\n", (now() - start) / done);
}
