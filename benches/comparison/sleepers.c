/*
 * Seconds for one request and its reply, between a server and a client that both sleep in epoll:
 * `sleepers rdma|tcp CONNECTIONS ITERATIONS SIZE CPU CPU`. Each connection has one request under way at a time and,
 * over RDMA, a completion queue and a channel of its own, as in Valkey.
 */
#include "pair.h"

#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/epoll.h>
#include <sys/resource.h>

enum { MOST_BYTES = 256, RECEIVES = 4, SIGNAL_EVERY = 16 };

struct connection {
    int descriptor;
    struct ibv_qp *qp;
    long sent;
    char out[MOST_BYTES], in[MOST_BYTES];
};

struct transport {
    void (*open)(struct connection *);
    void (*send)(struct connection *);
    /* Takes what has made the descriptor readable, and returns how many messages that was. */
    int (*receive)(struct connection *);
};

static const struct transport *transport;
static struct connection *connections;
static struct ibv_mr *mr;
static int count, size, epoll;

static void post_receive(struct connection *c)
{
    struct ibv_sge sge = {(uintptr_t)c->in, size, mr->lkey};
    struct ibv_recv_wr wr = {.sg_list = &sge, .num_sge = 1}, *bad;
    MUST(!ibv_post_recv(c->qp, &wr, &bad));
}

static void open_rdma(struct connection *c)
{
    if (!mr)
        MUST(mr = ibv_reg_mr(open_domain(), connections, count * sizeof *c, IBV_ACCESS_LOCAL_WRITE));
    struct ibv_comp_channel *channel = ibv_create_comp_channel(mr->context);
    MUST(channel);
    struct ibv_cq *cq = ibv_create_cq(mr->context, 4 * RECEIVES, NULL, channel, 0);
    struct ibv_qp_init_attr attr = {
        .send_cq = cq, .recv_cq = cq, .cap = {4 * SIGNAL_EVERY, RECEIVES, 1, 1}, .qp_type = IBV_QPT_RC};
    MUST(cq && (c->qp = ibv_create_qp(mr->pd, &attr)));
    connect_qp(c->qp);
    for (int i = 0; i < RECEIVES; i++)
        post_receive(c);
    MUST(!ibv_req_notify_cq(cq, 0));
    c->descriptor = channel->fd;
}

static void send_rdma(struct connection *c)
{
    struct ibv_sge sge = {(uintptr_t)c->out, size, mr->lkey};
    struct ibv_send_wr wr = {.sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_SEND,
                             .send_flags = ++c->sent % SIGNAL_EVERY ? 0 : IBV_SEND_SIGNALED}, *bad;
    MUST(!ibv_post_send(c->qp, &wr, &bad));
}

static int receive_rdma(struct connection *c)
{
    struct ibv_cq *cq;
    struct ibv_wc wc;
    void *context;
    int messages = 0;
    MUST(!ibv_get_cq_event(c->qp->recv_cq->channel, &cq, &context));
    ibv_ack_cq_events(cq, 1);
    MUST(!ibv_req_notify_cq(cq, 0));
    while (ibv_poll_cq(cq, 1, &wc) > 0) {
        MUST(wc.status == IBV_WC_SUCCESS);
        if (wc.opcode == IBV_WC_RECV) {
            messages++;
            post_receive(c);
        }
    }
    return messages;
}

static void open_tcp(struct connection *c)
{
    static struct sockaddr_in server;
    static int listener;
    socklen_t length = sizeof server;
    if (c == connections) {
        server = (struct sockaddr_in){.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
        if (!is_client) {
            listener = socket(AF_INET, SOCK_STREAM, 0);
            MUST(!bind(listener, &server, length) && !listen(listener, count) && !getsockname(listener, &server, &length));
        }
        swap(&server, sizeof server);
    }
    c->descriptor = is_client ? socket(AF_INET, SOCK_STREAM, 0) : accept(listener, NULL, NULL);
    MUST(c->descriptor >= 0 && (!is_client || !connect(c->descriptor, &server, length)));
    MUST(!setsockopt(c->descriptor, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)));
}

static void send_tcp(struct connection *c) { MUST(write(c->descriptor, c->out, size) == size); }

static int receive_tcp(struct connection *c)
{
    MUST(recv(c->descriptor, c->in, size, MSG_WAITALL) == size);
    return 1;
}

static double exchange(long requests)
{
    long sent = 0, received = 0;
    meet();
    double start = now();
    for (; is_client && sent < count && sent < requests; sent++)
        transport->send(&connections[sent]);
    while (received < requests) {
        struct epoll_event events[64];
        int ready = epoll_wait(epoll, events, 64, -1);
        MUST(ready > 0 || errno == EINTR);
        for (int i = 0; i < ready; i++) {
            struct connection *c = events[i].data.ptr;
            for (int messages = transport->receive(c); messages; messages--, received++)
                if (sent++ < requests)
                    transport->send(c);
        }
    }
    return now() - start;
}

int main(int argc, char **argv)
{
    static const struct transport rdma = {open_rdma, send_rdma, receive_rdma}, tcp = {open_tcp, send_tcp, receive_tcp};
    MUST(argc == 7);
    transport = strcmp(argv[1], "tcp") ? &rdma : &tcp;
    count = atoi(argv[2]), size = atoi(argv[4]);
    long iterations = atol(argv[3]);
    /* Servers raise this limit, and the usual 1,024 is too near to what 500 connections need. */
    struct rlimit descriptors;
    MUST(size <= MOST_BYTES && !getrlimit(RLIMIT_NOFILE, &descriptors));
    descriptors.rlim_cur = descriptors.rlim_max;
    MUST(!setrlimit(RLIMIT_NOFILE, &descriptors));

    split(atoi(argv[5]), atoi(argv[6]));
    MUST((connections = calloc(count, sizeof *connections)) && (epoll = epoll_create1(0)) >= 0);
    for (struct connection *c = connections; c < connections + count; c++) {
        transport->open(c);
        MUST(!epoll_ctl(epoll, EPOLL_CTL_ADD, c->descriptor, &(struct epoll_event){EPOLLIN, {.ptr = c}}));
    }
    /* The first messages of each connection pay for mappings and page faults. */
    exchange(4 * count);
    double seconds = exchange(iterations);
    meet();
    if (is_client)
        printf("%.6e\n", seconds / iterations);
}
