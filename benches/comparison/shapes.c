/*
 * Seconds for one message, posted and polled as one library or another does it:
 * `shapes SHAPE latency|stream ITERATIONS SIZE CPU CPU`. A latency is half of a round trip.
 */
#include "pair.h"

#include <fcntl.h>
#include <sys/mman.h>

enum {
    REGION = 1 << 20,
    INBOX = 4096,
    SECOND_PIECE = 512,
    RECEIVES = 512,
    /* For each queue pair: how many sends may be unconfirmed, and how many one completion confirms. */
    WINDOW = 64,
    SIGNAL_EVERY = 16,
    MOST_BUSY = 16,
};

static struct shape {
    bool is_armed, has_two_pieces, writes, uses_wr_calls, has_two_cqs, is_in_a_file;
    int send_flags, access, busy_qps, idle_qps;
    double work_seconds;
} shape;

static const struct {
    const char *name;
    struct shape shape;
} shapes[] = {
    {"plain", {}},
    {"armed_but_polled", {.is_armed = true}},
    {"solicited", {.send_flags = IBV_SEND_SOLICITED}},
    {"header_and_body_inline", {.has_two_pieces = true, .send_flags = IBV_SEND_INLINE}},
    {"header_and_body", {.has_two_pieces = true}},
    {"write_with_immediate", {.writes = true}},
    {"ibv_wr_calls", {.uses_wr_calls = true}},
    {"two_cqs", {.has_two_cqs = true}},
    {"sixteen_qps_in_turn", {.busy_qps = MOST_BUSY}},
    {"beside_256_idle_qps", {.idle_qps = 256}},
    {"on_demand_region", {.access = IBV_ACCESS_ON_DEMAND}},
    {"region_in_a_file", {.is_in_a_file = true}},
    {"work_between_messages", {.work_seconds = 100e-6}},
};

static struct lane {
    struct ibv_qp *qp;
    long posted, confirmed;
} lanes[MOST_BUSY];

static struct {
    uint64_t address;
    uint32_t rkey;
} peer_inbox;

static struct ibv_cq *send_cq, *recv_cq;
static struct ibv_mr *mr;
static uint32_t size;
static long unread;

static void post_receive(struct ibv_qp *qp, uint64_t id)
{
    struct ibv_sge sge = {(uintptr_t)mr->addr + INBOX, size, mr->lkey};
    struct ibv_recv_wr wr = {.wr_id = id, .sg_list = &sge, .num_sge = 1}, *bad;
    MUST(!ibv_post_recv(qp, &wr, &bad));
}

static void poll_one(struct ibv_cq *cq)
{
    struct ibv_wc batch[16];
    int count = ibv_poll_cq(cq, 16, batch);
    for (struct ibv_wc *wc = batch; wc < batch + count; wc++) {
        MUST(wc->status == IBV_WC_SUCCESS);
        if (wc->opcode & IBV_WC_RECV) {
            unread++;
            post_receive(lanes[wc->wr_id].qp, wc->wr_id);
        } else {
            lanes[wc->wr_id].confirmed += SIGNAL_EVERY;
        }
    }
}

static void poll_all(void)
{
    poll_one(recv_cq);
    if (shape.has_two_cqs)
        poll_one(send_cq);
}

static void take_messages(long count)
{
    while (unread < count)
        poll_all();
    unread -= count;
}

static void send_message(void)
{
    static int turn;
    if (++turn == shape.busy_qps)
        turn = 0;
    struct lane *lane = &lanes[turn];
    while (lane->posted - lane->confirmed == WINDOW)
        poll_all();
    int flags = shape.send_flags | (++lane->posted % SIGNAL_EVERY ? 0 : IBV_SEND_SIGNALED);
    uint32_t second = shape.has_two_pieces ? size / 2 : 0;
    struct ibv_sge list[] = {{(uintptr_t)mr->addr, size - second, mr->lkey},
                             {(uintptr_t)mr->addr + SECOND_PIECE, second, mr->lkey}};
    if (shape.uses_wr_calls) {
        struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(lane->qp);
        ibv_wr_start(qp);
        qp->wr_id = turn;
        qp->wr_flags = flags;
        ibv_wr_send(qp);
        ibv_wr_set_sge_list(qp, 1, list);
        MUST(!ibv_wr_complete(qp));
    } else {
        struct ibv_send_wr wr = {.wr_id = turn, .sg_list = list, .num_sge = second ? 2 : 1, .send_flags = flags,
                                 .opcode = shape.writes ? IBV_WR_RDMA_WRITE_WITH_IMM : IBV_WR_SEND,
                                 .wr.rdma = {peer_inbox.address, peer_inbox.rkey}}, *bad;
        MUST(!ibv_post_send(lane->qp, &wr, &bad));
    }
}

static void *region(void)
{
    if (!shape.is_in_a_file)
        return aligned_alloc(4096, REGION);
    int file = open("/dev/shm", O_TMPFILE | O_RDWR, 0600);
    MUST(file >= 0 && !ftruncate(file, REGION));
    void *memory = mmap(NULL, REGION, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    return memory == MAP_FAILED ? NULL : memory;
}

static struct ibv_qp *connected_qp(struct ibv_pd *pd, uint64_t id, int receives)
{
    struct ibv_qp_init_attr_ex attr = {.send_cq = send_cq, .recv_cq = recv_cq, .cap = {2 * WINDOW, RECEIVES, 2, 1, 64},
                                       .qp_type = IBV_QPT_RC, .comp_mask = IBV_QP_INIT_ATTR_PD, .pd = pd};
    if (shape.uses_wr_calls) {
        attr.comp_mask |= IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
        attr.send_ops_flags = IBV_QP_EX_WITH_SEND;
    }
    struct ibv_qp *qp = ibv_create_qp_ex(pd->context, &attr);
    MUST(qp);
    connect_qp(qp);
    while (receives--)
        post_receive(qp, id);
    return qp;
}

static void set_up(void)
{
    enum { ENTRIES = 2 * MOST_BUSY * RECEIVES };
    struct ibv_pd *pd = open_domain();
    struct ibv_comp_channel *channel = ibv_create_comp_channel(pd->context);
    MUST(channel && (recv_cq = ibv_create_cq(pd->context, ENTRIES, NULL, channel, 0)));
    MUST(send_cq = shape.has_two_cqs ? ibv_create_cq(pd->context, ENTRIES, NULL, NULL, 0) : recv_cq);
    void *memory = region();
    MUST(memory);
    memset(memory, 1, REGION);
    MUST(mr = ibv_reg_mr(pd, memory, REGION, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | shape.access));
    peer_inbox.address = (uintptr_t)memory + INBOX;
    peer_inbox.rkey = mr->rkey;
    swap(&peer_inbox, sizeof peer_inbox);
    for (int i = 0; i < shape.busy_qps; i++)
        lanes[i].qp = connected_qp(pd, i, RECEIVES);
    for (int i = 0; i < shape.idle_qps; i++)
        connected_qp(pd, 0, 1);
    /* No message is solicited, so the queue stays armed for the whole run. */
    if (shape.is_armed)
        MUST(!ibv_req_notify_cq(recv_cq, 1));
    meet();
}

/* The client's work between two round trips is not counted. */
static double latency(long iterations)
{
    double start = now(), worked = 0;
    for (long i = 0; i < iterations; i++) {
        if (is_client && shape.work_seconds) {
            double from = now(), until;
            while ((until = now()) < from + shape.work_seconds)
                continue;
            worked += until - from;
        }
        if (is_client)
            send_message();
        take_messages(1);
        if (!is_client)
            send_message();
    }
    return (now() - start - worked) / 2;
}

/* The clock stops at the server's word that it has every message. */
static double stream(long iterations)
{
    double start = now();
    if (!is_client)
        take_messages(iterations);
    for (long i = 0; i < (is_client ? iterations : 1); i++)
        send_message();
    if (is_client)
        take_messages(1);
    return now() - start;
}

int main(int argc, char **argv)
{
    MUST(argc == 7);
    size_t index = 0;
    while (strcmp(shapes[index].name, argv[1]))
        MUST(++index < sizeof shapes / sizeof *shapes);
    shape = shapes[index].shape;
    shape.busy_qps = shape.busy_qps ?: 1;
    double (*measure)(long) = strcmp(argv[2], "latency") ? stream : latency;
    long iterations = atol(argv[3]);
    size = atoi(argv[4]);
    split(atoi(argv[5]), atoi(argv[6]));
    set_up();
    /* The first messages pay for mappings and page faults. */
    measure(iterations / 10 + RECEIVES);
    double seconds = measure(iterations);
    meet();
    if (is_client)
        printf("%.6e\n", seconds / iterations);
}
