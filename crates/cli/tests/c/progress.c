/* Under steady traffic, every completion and every event comes out, and in an order that a card could give. */
#include <poll.h>
#include <sys/epoll.h>

#include "rig.h"

enum { SLOT = 64 };

static struct ibv_wc next_success(struct ibv_cq *cq)
{
    struct ibv_wc wc = spin_for_completion(cq);
    EQUAL(wc.status, IBV_WC_SUCCESS);
    return wc;
}

CASE(a_receive_is_not_starved_by_later_send_completions)
{
    enum { ROUNDS = 200, MOST_OVERTAKERS = 100 };
    struct end *e = connected_pair(WITH(.one_cq = true));
    for (int round = 0; round < ROUNDS; round++) {
        doing("in round %d", round);
        if (initiator)
            receive(e, 0, SLOT);
        meet();
        if (!initiator)
            perform(e, IBV_WR_SEND, 0, SLOT);
        meet();
        if (!initiator)
            continue;
        /* A send completion is ready for each poll, and each poll has room for one entry. */
        int overtakers = 0;
        do {
            CHECK(overtakers++ < MOST_OVERTAKERS);
            start(e, IBV_WR_RDMA_WRITE, SLOT, 8);
        } while (next_success(e->send_cq).opcode != IBV_WC_RECV);
        EQUAL(next_success(e->send_cq).opcode, IBV_WC_RDMA_WRITE);
    }
}

CASE(a_send_completes_before_the_reply_to_it)
{
    enum { ROUND_TRIPS = 20000 };
    struct end *e = connected_pair(WITH(.one_cq = true));
    receive(e, 0, 8);
    meet();
    for (int n = 0; n < 2 * ROUND_TRIPS; n++) {
        if (initiator == (n % 2 == 0)) {
            stamp(e->buffer + SLOT, 8, n);
            start(e, IBV_WR_SEND, SLOT, 8);
            EQUAL(next_success(e->send_cq).opcode, IBV_WC_SEND);
        } else {
            EQUAL(next_success(e->recv_cq).opcode, IBV_WC_RECV);
            check_stamped(e->buffer, 8, n);
            receive(e, 0, 8);
        }
    }
}

CASE(a_send_that_waited_for_a_receive_completes_before_the_reply)
{
    enum { ROUND_TRIPS = 2000 };
    struct end *e = connected_pair(WITH(.one_cq = true));
    meet();
    for (int n = 0; n < 2 * ROUND_TRIPS; n++) {
        if (initiator == (n % 2 == 0)) {
            if (initiator) receive(e, 0, 8);
            stamp(e->buffer + SLOT, 8, n);
            start(e, IBV_WR_SEND, SLOT, 8);
            EQUAL(next_success(e->send_cq).opcode, IBV_WC_SEND);
        } else {
            if (!initiator) {
                for (double until = now() + (n % 50) * 2e-6; now() < until;) {}
                receive(e, 0, 8);
            }
            EQUAL(next_success(e->recv_cq).opcode, IBV_WC_RECV);
            check_stamped(e->buffer, 8, n);
        }
    }
}

static void take_event(struct end *e, struct ibv_cq *expected)
{
    struct ibv_cq *cq;
    OK(ibv_get_cq_event(e->channel, &cq, &(void *){0}));
    CHECK(cq == expected);
    ibv_ack_cq_events(cq, 1);
}

static void repost_receives_until_told(struct end *e)
{
    struct ibv_wc wc;
    for (int i = 0; i < e->options.depth; i++)
        receive(e, SLOT, SLOT);
    meet();
    while (!is_readable(peer_socket)) {
        for (int i = 0; i < 1000; i++) {
            if (ibv_poll_cq(e->recv_cq, 1, &wc) == 1) {
                EQUAL(wc.status, IBV_WC_SUCCESS);
                receive(e, SLOT, SLOT);
            }
        }
    }
}

enum sleep { IN_POLL, IN_GET_CQ_EVENT };

static void sleep_after_each_stream(enum sleep sleep)
{
    enum { ROUNDS = 400, RUN_UP = 32 };
    static const enum ibv_wr_opcode opcodes[] = {
        IBV_WR_SEND, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ, IBV_WR_ATOMIC_FETCH_AND_ADD};
    struct end *e = connected_pair(WITH(.channel = true, .depth = 256));
    if (!initiator)
        return repost_receives_until_told(e);
    meet();
    for (int round = 0; round < ROUNDS; round++) {
        struct request r;
        doing("in round %d", round);
        prepare(&r, e, opcodes[round % COUNT(opcodes)], 0, 8);
        for (int i = 0; i < RUN_UP; i++)
            OK(post(e, &r.wr));
        for (int i = 0; i < RUN_UP; i++)
            next_success(e->send_cq);
        r.wr.send_flags = 0;
        for (int i = 0; i < round % 31; i++)
            OK(post(e, &r.wr));
        CHECK(!is_readable(e->channel->fd));
        OK(ibv_req_notify_cq(e->send_cq, 0));
        r.wr.send_flags = IBV_SEND_SIGNALED;
        OK(post(e, &r.wr));
        if (sleep == IN_POLL)
            EQUAL(poll(&(struct pollfd){.fd = e->channel->fd, .events = POLLIN}, 1, 20000), 1);
        take_event(e, e->send_cq);
        struct ibv_wc wc[2];
        EQUAL(ibv_poll_cq(e->send_cq, COUNT(wc), wc), 1);
        EQUAL(wc[0].status, IBV_WC_SUCCESS);
    }
    CHECK(!is_readable(e->channel->fd));
}

CASE(a_sender_that_sleeps_in_poll_after_a_stream_gets_one_event) { sleep_after_each_stream(IN_POLL); }
CASE(a_sender_that_sleeps_in_get_cq_event_after_a_stream_gets_one_event) { sleep_after_each_stream(IN_GET_CQ_EVENT); }

enum { CHANNELS = 200, EXCHANGES = 40 };

struct connection {
    struct end *e;
    int index, sent, received;
};

static size_t inbox(const struct connection *c) { return c->index * 2 * SLOT; }

static void send_next(struct connection *c)
{
    if (c->sent)
        next_success(c->e->send_cq);
    stamp(c->e->buffer + inbox(c) + SLOT, SLOT, c->sent++ * CHANNELS + c->index);
    start(c->e, IBV_WR_SEND, inbox(c) + SLOT, SLOT);
}

/* Only one message is under way on a connection, so each must raise an event of its own. */
static void answer_event(struct connection *c)
{
    struct ibv_wc wc;
    take_event(c->e, c->e->recv_cq);
    OK(ibv_req_notify_cq(c->e->recv_cq, 0));
    EQUAL(ibv_poll_cq(c->e->recv_cq, 1, &wc), 1);
    EQUAL(wc.status, IBV_WC_SUCCESS);
    check_stamped(c->e->buffer + inbox(c), SLOT, c->received++ * CHANNELS + c->index);
    receive(c->e, inbox(c), SLOT);
    if (c->sent < EXCHANGES)
        send_next(c);
}

CASE(an_epoll_server_on_200_channels_loses_no_event)
{
    static struct connection connections[CHANNELS];
    split();
    struct end *model = open_end(WITH(.depth = 4, .cq_size = 4));
    int epoll = epoll_create1(0);
    for (int i = 0; i < CHANNELS; i++) {
        struct connection *c = &connections[i];
        CHECK(model->channel = ibv_create_comp_channel(model->context));
        *c = (struct connection){join(open_sibling(model)), i};
        receive(c->e, inbox(c), SLOT);
        OK(ibv_req_notify_cq(c->e->recv_cq, 0));
        OK(epoll_ctl(epoll, EPOLL_CTL_ADD, c->e->channel->fd, &(struct epoll_event){EPOLLIN, {.ptr = c}}));
    }
    meet();
    for (int i = 0; initiator && i < CHANNELS; i++)
        send_next(&connections[i]);
    for (int left = CHANNELS * EXCHANGES; left;) {
        struct epoll_event events[32];
        doing("with %d messages to come", left);
        int ready = epoll_wait(epoll, events, COUNT(events), 20000);
        CHECK(ready > 0);
        for (int i = 0; i < ready; i++, left--)
            answer_event(events[i].data.ptr);
    }
    meet();
    CHECK(!is_readable(epoll));
}
