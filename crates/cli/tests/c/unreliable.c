/* UC, UD and multicast. */
#include <poll.h>
#include <pthread.h>

#include "rig.h"

enum { GRH = sizeof(struct ibv_grh), MULTICAST_QPN = 0xffffff };
static const union ibv_gid GROUP = {.raw = {[10] = 0xff, 0xff, 239, 1, 2, 3}};

static void send_datagram(struct end *e, struct ibv_ah *ah, uint32_t qpn, uint32_t qkey, uint32_t seed)
{
    struct request r;
    fill(e->buffer + 8192, 100, seed);
    prepare(&r, e, IBV_WR_SEND, 8192, 100);
    aim_datagram(&r, ah, qpn);
    r.wr.wr.ud.remote_qkey = qkey;
    OK(post(e, &r.wr));
    SENT(e, IBV_WC_SUCCESS);
}

static struct ibv_wc expect_datagram(struct end *e, uint32_t seed)
{
    struct ibv_wc wc = RECEIVED(e, IBV_WC_SUCCESS);
    EQUAL(wc.byte_len, GRH + 100);
    CHECK(wc.wc_flags & IBV_WC_GRH);
    check_filled(e->buffer + wc.wr_id + GRH, 100, seed);
    return wc;
}

CASE(uc_sends_and_writes_but_does_not_read)
{
    struct end *e = connected_pair(WITH(.type = IBV_QPT_UC));
    receive(e, 0, 5000);
    meet();
    if (initiator) {
        fill(e->buffer, 25000, 1);
        perform(e, IBV_WR_RDMA_WRITE, 5000, 20000);
        perform(e, IBV_WR_SEND, 0, 5000);
        start(e, IBV_WR_RDMA_READ, 0, 8);
        SENT(e, IBV_WC_LOC_QP_OP_ERR);
        stderr_names("UC");
    } else {
        EQUAL(RECEIVED(e, IBV_WC_SUCCESS).byte_len, 5000);
        check_filled(e->buffer, 25000, 1);
    }
}

CASE(uc_drops_a_send_without_a_receive_and_goes_on)
{
    struct end *e = connected_pair(WITH(.type = IBV_QPT_UC));
    if (initiator)
        perform(e, IBV_WR_SEND, 0, 10);
    stderr_names("no receive");
    meet();
    receive(e, 0, 100);
    meet();
    if (initiator)
        perform(e, IBV_WR_SEND, 0, 20);
    else
        EQUAL(RECEIVED(e, IBV_WC_SUCCESS).byte_len, 20);
}

CASE(a_datagram_can_be_answered_from_its_completion_and_grh)
{
    struct end *e = connected_pair(WITH(.type = IBV_QPT_UD));
    receive(e, 0, 1024);
    meet();
    if (initiator) {
        send_datagram(e, handle_for(e, e->peer.gid), e->peer.qpn, QKEY, 1);
        EQUAL(expect_datagram(e, 2).src_qp, e->peer.qpn);
    } else {
        struct ibv_wc wc = expect_datagram(e, 1);
        struct ibv_ah *back = ibv_create_ah_from_wc(e->pd, &wc, (struct ibv_grh *)e->buffer, 1);
        CHECK(back);
        send_datagram(e, back, wc.src_qp, QKEY, 2);
    }
}

CASE(a_wrong_qkey_is_dropped_and_the_high_bit_means_ones_own)
{
    struct end *e = connected_pair(WITH(.type = IBV_QPT_UD));
    receive(e, 0, 1024);
    meet();
    if (initiator) {
        struct ibv_ah *ah = handle_for(e, e->peer.gid);
        send_datagram(e, ah, e->peer.qpn, QKEY + 1, 1);
        send_datagram(e, ah, e->peer.qpn, 1u << 31, 2);
        stderr_names("Q_Key");
    } else {
        expect_datagram(e, 2);
        struct ibv_port_attr port;
        OK(ibv_query_port(e->context, 1, &port));
        EQUAL(port.qkey_viol_cntr, 1);
    }
}

/* A sender that waited for each receive would lose nothing, and so would run at the receiver's pace. */
CASE(a_slow_receiver_loses_datagrams_and_does_not_hold_their_sender)
{
    enum { DATAGRAMS = 30, RECEIVES = 4, PAUSE_MS = 300 };
    struct end *e = connected_pair(WITH(.type = IBV_QPT_UD));
    for (int i = 0; i < RECEIVES; i++)
        receive(e, i * 1024, 1024);
    meet();
    if (initiator) {
        struct ibv_ah *ah = handle_for(e, e->peer.gid);
        for (int n = 0; n < DATAGRAMS; n++)
            send_datagram(e, ah, e->peer.qpn, QKEY, n);
        stderr_names("no receive");
    } else {
        for (int taken = 0; !poll(&(struct pollfd){.fd = peer_socket, .events = POLLIN}, 1, PAUSE_MS);) {
            struct ibv_wc wc;
            if (ibv_poll_cq(e->recv_cq, 1, &wc) == 1) {
                CHECK(++taken < DATAGRAMS / 3);
                receive(e, wc.wr_id, 1024);
            }
        }
    }
}

CASE(senders_that_take_turns_complete_receives_in_order)
{
    enum { DATAGRAMS = 40, ROOM = 200 };
    struct end *e = connected_pair(WITH(.type = IBV_QPT_UD));
    struct address target = initiator ? e->peer : e->self;
    struct ibv_ah *ah = handle_for(e, target.gid);
    for (int n = 0; n < DATAGRAMS; n++)
        receive(e, n * ROOM, ROOM);
    for (int n = 0; n < DATAGRAMS; n++) {
        meet();
        if (n % 2 == initiator)
            send_datagram(e, ah, target.qpn, QKEY, n);
    }
    meet();
    for (int n = 0; n < DATAGRAMS && !initiator; n++)
        EQUAL(RECEIVED(e, IBV_WC_SUCCESS).wr_id, n * ROOM);
}

enum { RACING_THREADS = 2, EACH = 1000, RACE_ROOM = 160 };
static pthread_barrier_t start_line;

/* Sends from a queue pair of its own to the target's. */
static void *race(void *first)
{
    struct end *e = open_sibling(first), *known = first;
    struct address target = initiator ? known->peer : known->self;
    bring_up(e);
    struct ibv_ah *ah = handle_for(e, target.gid);
    /* So the threads also meet the target's process at the same moment. */
    pthread_barrier_wait(&start_line);
    for (int n = 0; n < EACH; n++)
        send_datagram(e, ah, target.qpn, QKEY, 0);
    return NULL;
}

CASE(senders_that_race_complete_receives_in_order)
{
    enum { DATAGRAMS = 2 * RACING_THREADS * EACH, FIRST = 16384 };
    struct end *e = connected_pair(
        WITH(.type = IBV_QPT_UD, .depth = DATAGRAMS, .cq_size = DATAGRAMS, .size = FIRST + DATAGRAMS * RACE_ROOM));
    pthread_t threads[RACING_THREADS];
    OK(pthread_barrier_init(&start_line, NULL, RACING_THREADS));
    for (int n = 0; n < DATAGRAMS; n++)
        receive(e, FIRST + n * RACE_ROOM, RACE_ROOM);
    meet();
    for (int i = 0; i < RACING_THREADS; i++)
        OK(pthread_create(&threads[i], NULL, race, e));
    for (int n = 0; n < DATAGRAMS && !initiator; n++) {
        struct ibv_wc wc = spin_for_completion(e->recv_cq);
        EQUAL(wc.status, IBV_WC_SUCCESS);
        EQUAL(wc.wr_id, FIRST + n * RACE_ROOM);
    }
    for (int i = 0; i < RACING_THREADS; i++)
        OK(pthread_join(threads[i], NULL));
}

CASE(multicast_reaches_each_member_once_until_it_detaches)
{
    struct end *e = connected_pair(WITH(.type = IBV_QPT_UD));
    struct ibv_ah *group = handle_for(e, GROUP);
    for (int i = 0; i < 2; i++) {
        OK(ibv_attach_mcast(e->qp, &GROUP, 0));
        receive(e, i * 1024, 1024);
    }
    meet();
    if (initiator)
        send_datagram(e, group, MULTICAST_QPN, QKEY, 1);
    expect_datagram(e, 1);
    if (!initiator)
        OK(ibv_detach_mcast(e->qp, &GROUP, 0));
    meet();
    if (initiator) {
        send_datagram(e, group, MULTICAST_QPN, QKEY, 2);
        send_datagram(e, handle_for(e, e->peer.gid), e->peer.qpn, QKEY, 3);
        EQUAL(ibv_destroy_qp(e->qp), EBUSY);
        stderr_names("ibv_detach_mcast");
    }
    expect_datagram(e, initiator ? 2 : 3);
}
