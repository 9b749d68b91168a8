/* What a program sees of injected faults. The harness gives each case its `--fault`. */
#include <sys/prctl.h>

#include "rig.h"

CASE(the_nth_call_fails_with_its_errno)
{
    struct end *e = open_end(WITH());
    bring_up(e);
    CHECK(ibv_reg_mr(e->pd, e->buffer, 8, 0));
    REFUSED(ibv_reg_mr_iova2(e->pd, e->buffer, 8, 0, 0), ENOMEM);
    CHECK(ibv_reg_mr(e->pd, e->buffer, 8, 0));

    struct request r;
    struct ibv_send_wr *bad = NULL;
    perform(e, IBV_WR_RDMA_WRITE, 0, 8);
    prepare(&r, e, IBV_WR_RDMA_WRITE, 0, 8);
    for (int i = 0; i < 2; i++)
        EQUAL(ibv_post_send(e->qp, &r.wr, &bad), EBUSY);
    CHECK(bad == &r.wr && is_empty(e->send_cq));
    stderr_names("ibv_reg_mr_iova2: call 3 fails as --fault asked");
}

CASE(the_nth_request_ends_with_its_status)
{
    struct end *e = connected_pair(WITH());
    if (initiator) {
        fill(e->buffer, 400, 1);
        for (int i = 0; i < 4; i++)
            start(e, IBV_WR_RDMA_WRITE, 100 * i, 100);
        SENT(e, IBV_WC_SUCCESS);
        SENT(e, IBV_WC_SUCCESS);
        EQUAL(SENT(e, IBV_WC_REM_ACCESS_ERR).wr_id, 200);
        SENT(e, IBV_WC_WR_FLUSH_ERR);
        EQUAL(state_of(e), IBV_QPS_ERR);
    }
    meet();
    if (!initiator) {
        check_filled(e->buffer, 200, 1);
        check_blank(e->buffer + 200, 200);
    }
    stderr_names("request 3 fails as --fault asked");
}

/* The initiator sleeps, so the library's own thread must complete the requests. */
CASE(five_writes_of_50_kb_take_at_least_100_ms)
{
    struct end *e = connected_pair(WITH(.size = 250000));
    double began = now();
    meet();
    if (initiator) {
        fill(e->buffer, 250000, 1);
        for (int i = 0; i < 5; i++)
            start(e, IBV_WR_RDMA_WRITE, 50000 * i, 50000);
    } else {
        WAIT_UNTIL(((volatile uint8_t *)e->buffer)[249999] != BLANK);
        CHECK(now() - began >= 0.1);
        check_filled(e->buffer, 250000, 1);
    }
}

CASE(losing_every_packet_exceeds_the_retries)
{
    struct end *e = connected_pair(WITH(.timeout = 11, .retry_cnt = 2));
    if (initiator) {
        start(e, IBV_WR_RDMA_WRITE, 0, 8);
        SENT(e, IBV_WC_RETRY_EXC_ERR);
    }
    stderr_names("retries exhausted");
}

CASE(a_reliable_connection_hides_a_bad_network)
{
    struct end *e = connected_pair(WITH(.size = 50 * 3000, .timeout = 16));
    for (int i = 0; i < 50 && !initiator; i++)
        receive(e, 3000 * i, 3000);
    meet();
    for (int i = 0; i < 50 && initiator; i++) {
        fill(e->buffer + 3000 * i, 3000, i);
        start(e, IBV_WR_SEND, 3000 * i, 3000);
    }
    for (int i = 0; i < 50; i++) {
        EQUAL((initiator ? SENT(e, IBV_WC_SUCCESS) : RECEIVED(e, IBV_WC_SUCCESS)).wr_id, 3000 * i);
        check_filled(e->buffer + 3000 * i, 3000, i);
    }
}

/* Sends the numbers below 100, and prints those that arrive. */
static void count_to_100(enum ibv_qp_type type)
{
    enum { MESSAGES = 100, DEPTH = 400 };
    struct end *e = connected_pair(WITH(.type = type, .depth = DEPTH, .cq_size = DEPTH));
    for (int i = 0; i < DEPTH && !initiator; i++)
        receive(e, 0, 64);
    meet();
    if (!initiator) {
        for (uint32_t number; (number = RECEIVED(e, IBV_WC_SUCCESS).imm_data) != MESSAGES;)
            dprintf(1, "%u ", number);
        return;
    }
    struct ibv_ah *ah = handle_for(e, e->peer.gid);
    static struct request chain[MESSAGES + 1];
    for (int i = 0; i <= MESSAGES; i++) {
        prepare(&chain[i], e, IBV_WR_SEND_WITH_IMM, 0, 8);
        chain[i].wr.imm_data = i;
        aim_datagram(&chain[i], ah, e->peer.qpn);
        chain[i].wr.next = i < MESSAGES ? &chain[i + 1].wr : NULL;
    }
    OK(post(e, &chain[0].wr));
    for (int i = 0; i <= MESSAGES; i++)
        SENT(e, IBV_WC_SUCCESS);
    /* The last may be lost too. */
    while (!is_readable(peer_socket)) {
        OK(post(e, &chain[MESSAGES].wr));
        SENT(e, IBV_WC_SUCCESS);
        usleep(10000);
    }
}

CASE(datagrams_count_to_100) { count_to_100(IBV_QPT_UD); }
CASE(an_unreliable_connection_counts_to_100) { count_to_100(IBV_QPT_UC); }

static void expect_port(struct end *e, enum ibv_event_type event, enum ibv_port_state state)
{
    struct ibv_port_attr port;
    EQUAL(expect_event(e, event).element.port_num, 1);
    OK(ibv_query_port(e->context, 1, &port));
    EQUAL(port.state, state);
}

/* Enough requests for the library to use a ring from now on. */
static void warm_up(struct end *e)
{
    for (int i = 0; i < 3 && initiator; i++)
        perform(e, IBV_WR_RDMA_WRITE, 0, 8);
    meet();
}

CASE(nothing_gets_through_a_port_that_is_down)
{
    struct end *e = connected_pair(WITH());
    warm_up(e);
    if (initiator)
        INJECT("port-down");
    expect_port(e, IBV_EVENT_PORT_ERR, IBV_PORT_DOWN);
    if (initiator) {
        OK(system("ibv_devinfo | grep -q PORT_DOWN"));
        start(e, IBV_WR_RDMA_WRITE, 0, 8);
        SENT(e, IBV_WC_RETRY_EXC_ERR);
    }
    meet();
    if (initiator)
        INJECT("port-up");
    expect_port(e, IBV_EVENT_PORT_ACTIVE, IBV_PORT_ACTIVE);
    warm_up(join(open_end(WITH())));
    stderr_names("is out of reach: the port of pid");
}

CASE(a_patient_request_outlasts_its_peers_outage)
{
    struct end *e = connected_pair(WITH(.timeout = 19));
    warm_up(e);
    if (initiator) {
        INJECT("port-down --pid %d", target_pid);
        fill(e->buffer, 8, 1);
        start(e, IBV_WR_RDMA_WRITE, 0, 8);
    }
    meet();
    if (!initiator) {
        expect_port(e, IBV_EVENT_PORT_ERR, IBV_PORT_DOWN);
        check_blank(e->buffer, 8);
        INJECT("port-up");
        WAIT_UNTIL(((volatile uint8_t *)e->buffer)[7] != BLANK);
    } else {
        SENT(e, IBV_WC_SUCCESS);
        CHECK(!is_readable(e->context->async_fd));
    }
    stderr_names("IBV_EVENT_PORT_ERR");
}

CASE(a_queue_pair_is_made_to_fail)
{
    struct end *e = open_end(WITH()), *other = open_sibling(e);
    bring_up(e);
    bring_up(other);
    receive(e, 0, 8);
    INJECT("qp-error %#x", e->qp->qp_num);
    CHECK(expect_event(e, IBV_EVENT_QP_FATAL).element.qp == e->qp);
    RECEIVED(e, IBV_WC_WR_FLUSH_ERR);
    EQUAL(state_of(e), IBV_QPS_ERR);
    perform(other, IBV_WR_RDMA_WRITE, 0, 8);
    stderr_names("has made QP %#x fail", e->qp->qp_num);
}

CASE(a_device_that_has_failed_works_when_opened_again)
{
    struct end *e = open_end(WITH());
    bring_up(e);
    receive(e, 0, 8);
    INJECT("device-fatal");
    expect_event(e, IBV_EVENT_DEVICE_FATAL);
    RECEIVED(e, IBV_WC_WR_FLUSH_ERR);
    REFUSED(ibv_alloc_pd(e->context), EIO);
    REFUSED(ibv_reg_mr(e->pd, e->buffer, 8, 0), EIO);
    close_end(e);
    bring_up(e = open_end(WITH()));
    perform(e, IBV_WR_RDMA_WRITE, 0, 8);
    stderr_names("close it and open it again");
}

/* For `status`: three writes, a refused call, and then a send that waits for a receive. */
CASE(a_pair_stands_still)
{
    OK(prctl(PR_SET_NAME, "a\033[2Jb\xc2\x9b"));
    struct end *e = connected_pair(WITH());
    warm_up(e);
    if (initiator) {
        REFUSED(ibv_reg_mr(e->pd, e->buffer, 8, IBV_ACCESS_REMOTE_WRITE), EINVAL);
        receive(e, 0, 8);
        start(e, IBV_WR_SEND, 0, 8);
        dprintf(1, "%u %u %u %d\n", e->self.qpn, e->peer.qpn, e->self.rkey, target_pid);
    }
    pause();
}
