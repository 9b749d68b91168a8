/* Completion channels and asynchronous events. */
#include <fcntl.h>
#include <pthread.h>
#include <sys/epoll.h>

#include "rig.h"

static void take_event(struct end *e, struct ibv_cq *expected)
{
    struct ibv_cq *cq;
    void *context;
    OK(ibv_get_cq_event(e->channel, &cq, &context));
    CHECK(cq == expected && context == e);
}

/* Returns once the initiator has seen its send complete. */
static void deliver(struct end *e, int flags)
{
    if (!initiator)
        receive(e, 0, 8);
    meet();
    if (initiator) {
        struct request r;
        prepare(&r, e, IBV_WR_SEND, 0, 8);
        r.wr.send_flags |= flags;
        OK(post(e, &r.wr));
        SENT(e, IBV_WC_SUCCESS);
    }
    meet();
}

/* The target must get exactly one event from `deliver`, or none. */
static void deliver_expecting(struct end *e, int flags, bool event)
{
    deliver(e, flags);
    if (initiator)
        return;
    if (event) {
        WAIT_UNTIL(is_readable(e->channel->fd));
        take_event(e, e->recv_cq);
        ibv_ack_cq_events(e->recv_cq, 1);
    }
    RECEIVED(e, IBV_WC_SUCCESS);
    CHECK(!is_readable(e->channel->fd));
}

CASE(each_arming_gives_one_event)
{
    struct end *e = connected_pair(WITH(.channel = true));
    for (int round = 0; round < 3; round++) {
        deliver_expecting(e, 0, false);
        OK(ibv_req_notify_cq(e->recv_cq, 0));
        deliver_expecting(e, 0, true);
    }
}

CASE(arming_for_solicited_events_ignores_other_messages)
{
    struct end *e = connected_pair(WITH(.channel = true));
    OK(ibv_req_notify_cq(e->recv_cq, 1));
    deliver_expecting(e, 0, false);
    deliver_expecting(e, IBV_SEND_SOLICITED, true);
}

CASE(a_failed_completion_counts_as_solicited)
{
    struct end *e = open_end(WITH(.channel = true));
    bring_up(e);
    receive(e, 0, 8);
    OK(ibv_req_notify_cq(e->recv_cq, 1));
    move_to(e, IBV_QPS_ERR);
    take_event(e, e->recv_cq);
    RECEIVED(e, IBV_WC_WR_FLUSH_ERR);
}

CASE(descriptors_can_be_made_non_blocking_and_close_on_exec)
{
    closefrom(3);
    struct end *e = open_end(WITH(.channel = true));
    OK(fcntl(e->channel->fd, F_SETFL, O_NONBLOCK));
    OK(fcntl(e->context->async_fd, F_SETFL, O_NONBLOCK));
    CHECK(ibv_get_cq_event(e->channel, &(struct ibv_cq *){0}, &(void *){0}) == -1 && errno == EAGAIN);
    CHECK(ibv_get_async_event(e->context, &(struct ibv_async_event){0}) == -1 && errno == EAGAIN);
    bring_up(e);
    perform(e, IBV_WR_RDMA_WRITE, 0, 0);
    for (int fd = 3; fd < 256; fd++)
        CHECK(fcntl(fd, F_GETFD) != 0);
}

CASE(edge_triggered_epoll_misses_no_message)
{
    struct end *e = connected_pair(WITH(.channel = true));
    OK(fcntl(e->channel->fd, F_SETFL, O_NONBLOCK));
    int epoll = epoll_create1(0);
    struct epoll_event event = {.events = EPOLLIN | EPOLLET};
    OK(epoll_ctl(epoll, EPOLL_CTL_ADD, e->channel->fd, &event));
    for (int round = 0; round < 5000; round++) {
        doing("in round %d", round);
        receive(e, 0, 8);
        if (initiator)
            perform(e, IBV_WR_SEND, 8, 8);
        /* The message races with the arming: either the poll finds it, or an event follows. */
        for (;;) {
            OK(ibv_req_notify_cq(e->recv_cq, 0));
            if (!is_empty(e->recv_cq))
                break;
            EQUAL(epoll_wait(epoll, &event, 1, 20000), 1);
            struct ibv_cq *cq;
            while (!ibv_get_cq_event(e->channel, &cq, &(void *){0}))
                ibv_ack_cq_events(cq, 1);
            EQUAL(errno, EAGAIN);
        }
        if (!initiator)
            perform(e, IBV_WR_SEND, 8, 8);
    }
}

CASE(one_channel_tells_its_queues_apart)
{
    struct end *e = open_end(WITH(.channel = true));
    bring_up(e);
    OK(ibv_req_notify_cq(e->send_cq, 0));
    OK(ibv_req_notify_cq(e->recv_cq, 0));
    perform(e, IBV_WR_RDMA_WRITE, 0, 0);
    take_event(e, e->send_cq);
    receive(e, 0, 8);
    perform(e, IBV_WR_SEND, 8, 8);
    take_event(e, e->recv_cq);
}

CASE(the_first_message_in_rtr_raises_an_event)
{
    split();
    struct end *e = open_end(WITH());
    exchange_addresses(e);
    for (enum ibv_qp_state state = IBV_QPS_INIT; state <= (initiator ? IBV_QPS_RTS : IBV_QPS_RTR); state++)
        move_to(e, state);
    deliver(e, 0);
    if (!initiator)
        CHECK(expect_event(e, IBV_EVENT_COMM_EST).element.qp == e->qp);
}

static void *destroy_cq(void *cq)
{
    OK(ibv_destroy_cq(cq));
    return NULL;
}

CASE(destroying_a_cq_waits_for_its_events_to_be_acknowledged)
{
    struct end *e = open_end(WITH(.channel = true));
    bring_up(e);
    OK(ibv_req_notify_cq(e->send_cq, 0));
    perform(e, IBV_WR_RDMA_WRITE, 0, 0);
    take_event(e, e->send_cq);
    OK(ibv_destroy_qp(e->qp));
    pthread_t thread;
    OK(pthread_create(&thread, NULL, destroy_cq, e->send_cq));
    WAIT_UNTIL(lseek(2, 0, SEEK_CUR) > 0);
    EQUAL(pthread_tryjoin_np(thread, NULL), EBUSY);
    ibv_ack_cq_events(e->send_cq, 1);
    OK(pthread_join(thread, NULL));
    stderr_names("ibv_ack_cq_events");
}

static void *await_cq_event(void *e)
{
    take_event(e, NULL);
    return NULL;
}

static void *await_async_event(void *e)
{
    ibv_get_async_event(((struct end *)e)->context, &(struct ibv_async_event){0});
    return NULL;
}

CASE(a_thread_that_waits_for_events_can_be_cancelled)
{
    struct end *e = open_end(WITH(.channel = true));
    for (int round = 0; round < 100; round++) {
        pthread_t thread;
        void *result;
        OK(pthread_create(&thread, NULL, round % 2 ? await_cq_event : await_async_event, e));
        /* Varies where the cancellation finds the thread. */
        usleep(round * 10);
        OK(pthread_cancel(thread));
        OK(pthread_join(thread, &result));
        CHECK(result == PTHREAD_CANCELED);
    }
    close_end(e);
}

static void *open_and_close_while_cancelled(void *finished)
{
    OK(pthread_cancel(pthread_self()));
    close_end(open_end(WITH(.channel = true)));
    *(bool *)finished = true;
    pthread_testcancel();
    return NULL;
}

CASE(a_pending_cancellation_waits_until_a_control_call_has_returned)
{
    pthread_t thread;
    void *result;
    bool finished = false;
    OK(pthread_create(&thread, NULL, open_and_close_while_cancelled, &finished));
    OK(pthread_join(thread, &result));
    CHECK(finished && result == PTHREAD_CANCELED);
}
