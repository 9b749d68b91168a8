/* Cases that break a cluster of three hosts. Each runs on host1, while `serve` runs on the others. */
#include <netdb.h>
#include <poll.h>
#include <rdma/rdma_verbs.h>

#include "rig.h"

enum { SIZE = 1 << 16 };
static uint8_t memory[2][SIZE];

struct offer {
    uint64_t address;
    uint32_t rkey;
};

struct client {
    struct rdma_cm_id *id;
    struct ibv_mr *mr;
    struct offer far;
};

static struct rdma_cm_id *endpoint(const char *host)
{
    struct rdma_addrinfo hints = {.ai_flags = host ? 0 : RAI_PASSIVE, .ai_port_space = RDMA_PS_TCP}, *found;
    struct ibv_qp_init_attr queues = {.cap = {4, 4, 1, 1}, .sq_sig_all = 1};
    struct rdma_cm_id *id;
    OK(rdma_getaddrinfo(host, "7471", &hints, &found));
    OK(rdma_create_ep(&id, found, NULL, &queues));
    return id;
}

static struct ibv_mr *region(struct rdma_cm_id *id)
{
    struct ibv_mr *mr = ibv_reg_mr(id->pd, memory, sizeof memory, FULL_ACCESS);
    CHECK(mr);
    return mr;
}

/* Offers its memory to each client. */
CASE(serve)
{
    struct rdma_cm_id *listener = endpoint(NULL), *id;
    struct rdma_event_channel *channel = rdma_create_event_channel();
    OK(rdma_listen(listener, 8));
    OK(system("touch $SOFTFABRIC_HOST.listens"));
    while (!rdma_get_request(listener, &id)) {
        struct offer own = {(uintptr_t)memory, region(id)->rkey};
        OK(rdma_accept(id, &(struct rdma_conn_param){&own, sizeof own, .responder_resources = 1}));
        OK(rdma_migrate_id(id, channel));
    }
}

/* As a power of two of 4.096 µs. */
static uint8_t ack_timeout = 15;

static struct client connect_to(const char *host)
{
    char file[32];
    snprintf(file, sizeof file, "%s.listens", host);
    WAIT_UNTIL(!access(file, F_OK));
    struct client c = {endpoint(host)};
    c.mr = region(c.id);
    OK(rdma_set_option(c.id, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &ack_timeout, 1));
    OK(rdma_connect(c.id, &(struct rdma_conn_param){.initiator_depth = 1, .retry_count = 7}));
    memcpy(&c.far, c.id->event->param.conn.private_data, sizeof c.far);
    return c;
}

static enum ibv_wc_status outcome(struct client *c)
{
    struct ibv_wc wc;
    WAIT_UNTIL(ibv_poll_cq(c->id->send_cq, 1, &wc) == 1);
    return wc.status;
}

static void post_write(struct client *c)
{
    static int seed;
    fill(memory[0], SIZE, ++seed);
    OK(rdma_post_write(c->id, NULL, memory[0], SIZE, c->mr, 0, c->far.address, c->far.rkey));
}

static void read_back(struct client *c)
{
    EQUAL(outcome(c), IBV_WC_SUCCESS);
    OK(rdma_post_read(c->id, NULL, memory[1], SIZE, c->mr, 0, c->far.address, c->far.rkey));
    EQUAL(outcome(c), IBV_WC_SUCCESS);
    OK(memcmp(memory[0], memory[1], SIZE));
}

/* Enough to be steady traffic. */
static void transfer(struct client *c)
{
    for (int i = 0; i < 50; i++)
        post_write(c), read_back(c);
}

/* Eight tries of 134 ms each, during which the peer says nothing. */
static void runs_out_of_retries(struct client *c)
{
    double start = now();
    post_write(c);
    EQUAL(outcome(c), IBV_WC_RETRY_EXC_ERR);
    CHECK(now() - start > 0.9);
    EQUAL(poll(&(struct pollfd){c->id->channel->fd, POLLIN}, 1, 0), 0);
}

/* Whether that host's kernel answers a TCP connection to a closed port. */
static bool answers_tcp(const char *host, int milliseconds)
{
    struct addrinfo *found;
    OK(getaddrinfo(host, "9", NULL, &found));
    int s = socket(found->ai_family, SOCK_STREAM | SOCK_NONBLOCK, 0);
    bool answers = (connect(s, found->ai_addr, found->ai_addrlen) && errno != EINPROGRESS) ||
                   poll(&(struct pollfd){s, POLLOUT}, 1, milliseconds);
    OK(close(s));
    return answers;
}

CASE(a_partition_fails_a_transfer_and_healing_allows_another)
{
    struct client second = connect_to("host2"), third = connect_to("host3");
    transfer(&second);
    INJECT("partition host1 host2");
    runs_out_of_retries(&second);
    stderr_names("`fault partition` has cut the way from host1 to host2");
    CHECK(!answers_tcp("host2", 200) && !answers_tcp("fd77::2", 200) && answers_tcp("host3", 20000));
    transfer(&third);
    INJECT("heal");
    second = connect_to("host2");
    transfer(&second);
    CHECK(answers_tcp("host2", 20000));
}

CASE(a_partition_of_the_way_back_loses_the_answers)
{
    struct client c = connect_to("host2");
    transfer(&c);
    INJECT("partition --one-way host2");
    runs_out_of_retries(&c);
    stderr_names("has cut the way from host2 to host1");
}

CASE(a_crashed_host_says_no_goodbye_and_comes_back_empty)
{
    struct client c = connect_to("host2");
    transfer(&c);
    INJECT("crash host2");
    runs_out_of_retries(&c);
    stderr_names("`fault crash` has crashed host2");
    CHECK(!answers_tcp("host2", 200) && system("ssh host2 true 2>/dev/null"));
    INJECT("resume host2");
    OK(system("softfabric status | grep -c ' on host2' | grep -qx 0 && ssh host2 true"));
}

CASE(a_request_outlasts_a_short_pause_or_partition)
{
    ack_timeout = 18;
    struct client c = connect_to("host2");
    const char *faults[][2] = {{"pause host2", "resume host2"}, {"partition host2", "heal host2"}};
    for (size_t i = 0; i < COUNT(faults); i++) {
        transfer(&c);
        INJECT("%s", faults[i][0]);
        post_write(&c);
        usleep(50000);
        EQUAL(ibv_poll_cq(c.id->send_cq, 1, &(struct ibv_wc){}), 0);
        INJECT("%s", faults[i][1]);
        read_back(&c);
    }
}
