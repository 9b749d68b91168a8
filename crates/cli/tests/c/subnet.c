/* Data and events on a subnet whose ports, partitions and cables change. The topology is DUAL_RAIL of `subnet.rs`. */
#include <arpa/inet.h>
#include <endian.h>
#include <fcntl.h>
#include <infiniband/umad.h>
#include <poll.h>
#include <rdma/rdma_cma.h>

#include "runner.h"

enum { GET = 1, SET = 2, REPORT = 6, PORT_INFO = 0x15, PKEY_TABLE = 0x16, QKEY = 0x01234567 };

static struct ibv_context *context;
static struct ibv_pd *pd;
static struct ibv_cq *cq;
static struct ibv_sge sge;
static struct end {
    uint32_t qpn, rkey;
    uint64_t address;
    uint16_t lids[3];
} own, far;
static uint8_t mad_buffer[64 + 256], *const mad = mad_buffer + 64, *const data = mad_buffer + 128;

static struct ibv_port_attr port_of(int number)
{
    struct ibv_port_attr port;
    OK(ibv_query_port(context, number, &port));
    return port;
}

static void open_node(const char *node, const char *pkeys)
{
    static char buffer[4096];
    OK(setenv("SOFTFABRIC_NODE", node, 1) || (pkeys && setenv("SOFTFABRIC_PKEYS", pkeys, 1)));
    CHECK(context = ibv_open_device(*ibv_get_device_list(NULL)));
    pd = ibv_alloc_pd(context), cq = ibv_create_cq(context, 64, NULL, NULL, 0);
    struct ibv_mr *mr = ibv_reg_mr(pd, buffer, sizeof buffer, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
    sge = (struct ibv_sge){(uintptr_t)buffer, 1000, mr->lkey};
    own = (struct end){0, mr->rkey, sge.addr, {0, port_of(1).lid, port_of(2).lid}};
}

/* A UD queue pair is ready afterwards, and a connected one is in INIT. */
static struct ibv_qp *new_qp(enum ibv_qp_type type, int port, int pkey_index)
{
    struct ibv_qp *qp = ibv_create_qp(pd, &(struct ibv_qp_init_attr){.send_cq = cq, .recv_cq = cq, .cap = {8, 8, 1, 1}, .qp_type = type});
    struct ibv_qp_attr attr = {IBV_QPS_INIT, .port_num = port, .pkey_index = pkey_index, .qkey = QKEY, .qp_access_flags = IBV_ACCESS_REMOTE_WRITE};
    OK(ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | (type == IBV_QPT_UD ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS)));
    if (type == IBV_QPT_UD) {
        OK(ibv_modify_qp(qp, &(struct ibv_qp_attr){IBV_QPS_RTR}, IBV_QP_STATE));
        OK(ibv_modify_qp(qp, &(struct ibv_qp_attr){IBV_QPS_RTS}, IBV_QP_STATE | IBV_QP_SQ_PSN));
    }
    own.qpn = qp->qp_num;
    tell(&own, sizeof own);
    hear(&far, sizeof far);
    return qp;
}

static struct ibv_qp *connect_on(int pkey_index)
{
    struct ibv_qp *qp = new_qp(IBV_QPT_RC, 1, pkey_index);
    struct ibv_qp_attr attr = {IBV_QPS_RTR, .path_mtu = IBV_MTU_1024, .dest_qp_num = far.qpn, .ah_attr = {.dlid = far.lids[1], .port_num = 1}, .timeout = 10, .retry_cnt = 2};
    OK(ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
    attr.qp_state = IBV_QPS_RTS;
    OK(ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC));
    meet();
    return qp;
}

static struct ibv_wc next_completion(void)
{
    struct ibv_wc wc;
    WAIT_UNTIL(ibv_poll_cq(cq, 1, &wc));
    return wc;
}

static int post(struct ibv_qp *qp, struct ibv_send_wr request)
{
    struct ibv_send_wr *bad;
    request.sg_list = &sge, request.num_sge = 1, request.send_flags = IBV_SEND_SIGNALED;
    OK(ibv_post_send(qp, &request, &bad));
    return next_completion().status;
}

static int write_to_peer(struct ibv_qp *qp)
{
    return post(qp, (struct ibv_send_wr){.opcode = IBV_WR_RDMA_WRITE, .wr.rdma = {far.address, far.rkey}});
}

static void send_datagram(struct ibv_qp *qp, struct ibv_ah_attr route, uint32_t qpn)
{
    OK(post(qp, (struct ibv_send_wr){.opcode = IBV_WR_SEND, .wr.ud = {ibv_create_ah(pd, &route), qpn, QKEY}}));
}

static void post_receive(struct ibv_qp *qp)
{
    struct ibv_recv_wr *bad;
    OK(ibv_post_recv(qp, &(struct ibv_recv_wr){.sg_list = &(struct ibv_sge){sge.addr, 2000, sge.lkey}, .num_sge = 1}, &bad));
}

static enum ibv_event_type next_event(void)
{
    struct ibv_async_event event;
    EQUAL(poll(&(struct pollfd){context->async_fd, POLLIN}, 1, 20000), 1);
    OK(ibv_get_async_event(context, &event));
    ibv_ack_async_event(&event);
    return event.event_type;
}

/* Sends `data` to the node's own first port, by a directed route. Returns the status, or -1 if nothing answers. */
static int manage(int method, int attribute, uint64_t key)
{
    static int port, agent, transaction;
    if (!port)
        CHECK((port = umad_open_port(NULL, 1)) >= 0 && (agent = umad_register(port, 0x81, 1, 0, NULL)) >= 0);
    memset(mad_buffer, 0, 128);
    memcpy(mad, (uint8_t[]){1, 0x81, 1, method, [15] = ++transaction, [17] = attribute}, 18);
    *(uint64_t *)(mad + 24) = htobe64(key);
    memset(mad + 32, 0xff, 4);
    umad_set_addr(mad_buffer, 0xffff, 0, 0, 0);
    OK(umad_send(port, agent, mad_buffer, 256, 300, 0));
    CHECK(umad_recv(port, mad_buffer, &(int){256}, -1) >= 0);
    return umad_status(mad_buffer) ? -1 : mad[5];
}

/* Reads PortInfo into `data`, with its two states set to ask for no change. */
static void get_port_info(uint64_t key)
{
    OK(manage(GET, PORT_INFO, key));
    data[32] &= 0xf0, data[33] &= 0x0f;
}

CASE(limited_members_reach_full_ones_and_not_each_other)
{
    uint16_t key;
    split();
    open_node(initiator ? "alpha" : "beta", initiator ? "0x0001,0x0002,0x8003,0xffff" : "0x8001,0x0002,0x8004");
    OK(ibv_query_pkey(context, 1, 3, &key));
    EQUAL(ntohs(key), initiator ? 0xffff : 0x7fff);
    EQUAL(ibv_get_pkey_index(context, 1, key), 3);
    for (int index = 0; index < 4; index++) {
        struct ibv_qp *qp = connect_on(index);
        if (initiator)
            EQUAL(write_to_peer(qp), index == 1 || index == 2 ? IBV_WC_RETRY_EXC_ERR : IBV_WC_SUCCESS);
        meet();
    }
    get_port_info(0);
    EQUAL(data[47], initiator ? 0 : 2);
    EQUAL(port_of(1).bad_pkey_cntr, initiator ? 0 : 2);
    stderr_names("has P_Key 0x0002 and was sent 0x0002: both are limited members");
    stderr_names("the two are in different partitions");
}

CASE(a_set_gives_programs_its_events)
{
    open_node("alpha", NULL);
    get_port_info(0);
    data[17] = 99, data[51] |= 0x80;
    OK(manage(SET, PORT_INFO, 0));
    EQUAL(port_of(1).lid, 99);
    EQUAL(next_event(), IBV_EVENT_LID_CHANGE);
    EQUAL(next_event(), IBV_EVENT_CLIENT_REREGISTER);

    OK(manage(GET, PKEY_TABLE, 0));
    data[2] = 0x80, data[3] = 7;
    OK(manage(SET, PKEY_TABLE, 0));
    EQUAL(next_event(), IBV_EVENT_PKEY_CHANGE);
    EQUAL(ibv_get_pkey_index(context, 1, htons(0x8007)), 1);

    doing("setting a state that does not follow from ACTIVE");
    get_port_info(0);
    data[17] = 98, data[32] |= 3;
    EQUAL(manage(SET, PORT_INFO, 0), 0x1c);
    EQUAL(port_of(1).lid, 99);

    doing("killing the switch that the built-in manager runs on");
    int old_manager = port_of(1).sm_lid;
    INJECT("switch-kill %d", old_manager);
    while (next_event() != IBV_EVENT_SM_CHANGE) {}
    CHECK(port_of(1).state == IBV_PORT_DOWN && port_of(2).state == IBV_PORT_ACTIVE && port_of(2).sm_lid != old_manager);
}

CASE(a_management_key_keeps_strangers_out_until_its_lease_ends)
{
    open_node("alpha", NULL);
    get_port_info(0);
    data[7] = 42, data[34] = 1 << 6;
    OK(manage(SET, PORT_INFO, 0));
    get_port_info(0);
    EQUAL(data[7], 0);
    EQUAL(manage(SET, PORT_INFO, 0), -1);
    get_port_info(42);
    CHECK(data[7] == 42 && data[45] == 1);

    data[27] = 1, data[34] = 2 << 6;
    OK(manage(SET, PORT_INFO, 42));
    EQUAL(manage(GET, PORT_INFO, 0), -1);
    WAIT_UNTIL(!manage(GET, PORT_INFO, 0));
    EQUAL(data[7], 42);
}

CASE(a_connection_moves_to_its_alternate_path)
{
    struct ibv_qp_attr attr;
    split();
    open_node(initiator ? "alpha" : "beta", NULL);
    struct ibv_qp *qp = connect_on(0);
    for (int from = 1, to = 2; from <= 2; from++, to--) {
        attr = (struct ibv_qp_attr){.alt_ah_attr = {.dlid = far.lids[to], .port_num = to}, .alt_port_num = to, .alt_timeout = 18, .path_mig_state = IBV_MIG_REARM};
        OK(ibv_modify_qp(qp, &attr, IBV_QP_ALT_PATH | IBV_QP_PATH_MIG_STATE));
        OK(ibv_query_qp(qp, &attr, IBV_QP_PATH_MIG_STATE, &(struct ibv_qp_init_attr){}));
        EQUAL(attr.path_mig_state, IBV_MIG_ARMED);
        meet();
        if (initiator && from == 1) {
            OK(write_to_peer(qp));
            INJECT("cable-pull left beta");
            OK(write_to_peer(qp));
            INJECT("cable-restore");
        } else if (initiator) {
            OK(ibv_modify_qp(qp, &(struct ibv_qp_attr){.path_mig_state = IBV_MIG_MIGRATED}, IBV_QP_PATH_MIG_STATE));
        }
        while (next_event() != IBV_EVENT_PATH_MIG) {}
        OK(ibv_query_qp(qp, &attr, IBV_QP_PATH_MIG_STATE, &(struct ibv_qp_init_attr){}));
        CHECK(attr.path_mig_state == IBV_MIG_MIGRATED && attr.port_num == to && attr.ah_attr.dlid == far.lids[to]);
        meet();
        OK(write_to_peer(qp));
        meet();
    }
}

CASE(a_request_with_no_route_fails_and_names_where_it_stops)
{
    split();
    open_node(initiator ? "alpha" : "beta", NULL);
    struct ibv_qp *qp = connect_on(0);
    if (initiator) {
        OK(write_to_peer(qp));
        INJECT("cable-pull beta:1");
        EQUAL(write_to_peer(qp), IBV_WC_RETRY_EXC_ERR);
        INJECT("cable-restore beta");
        stderr_names("stops at port 1 of switch \"left\", whose forwarding table has no route to LID %d", far.lids[1]);
        stderr_names("port 1 of \"beta\" is down, as `fault cable-pull` has pulled its cable");
    } else {
        EQUAL(next_event(), IBV_EVENT_PORT_ERR);
        EQUAL(next_event(), IBV_EVENT_PORT_ACTIVE);
    }
    qp = connect_on(0);
    OK(write_to_peer(qp));
    meet();
}

CASE(a_datagram_from_the_second_port_shows_that_ports_lid)
{
    split();
    open_node(initiator ? "alpha" : "beta", NULL);
    struct ibv_qp *qp = new_qp(IBV_QPT_UD, 2, 0);
    post_receive(qp);
    meet();
    if (initiator)
        send_datagram(qp, (struct ibv_ah_attr){.dlid = far.lids[2], .port_num = 2}, far.qpn);
    else
        EQUAL(next_completion().slid, far.lids[2]);
    meet();
}

CASE(multicast_reaches_a_port_only_while_it_has_joined)
{
    struct sockaddr_in address = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}}, group = {AF_INET, 0, {htonl(0xef010203)}};
    struct ibv_ah_attr route;
    struct rdma_cm_id *id;
    split();
    open_node(initiator ? "alpha" : "beta", NULL);
    struct ibv_qp *qp = new_qp(IBV_QPT_UD, 1, 0);
    OK(rdma_create_id(NULL, &id, NULL, RDMA_PS_UDP) || rdma_bind_addr(id, (void *)&address));
    if (initiator) {
        OK(rdma_join_multicast(id, (void *)&group, NULL));
        route = id->event->param.ud.ah_attr;
        tell(&route, sizeof route);
    } else {
        hear(&route, sizeof route);
        OK(ibv_attach_mcast(qp, &route.grh.dgid, route.dlid));
    }
    for (int round = 0; round < 3; round++) {
        if (!initiator) {
            post_receive(qp);
            OK(round == 1 ? rdma_join_multicast(id, (void *)&group, NULL) : round == 2 && rdma_leave_multicast(id, (void *)&group));
        }
        meet();
        if (initiator)
            send_datagram(qp, route, 0xffffff);
        meet();
        if (!initiator && round == 1)
            OK(next_completion().status);
        OK(ibv_poll_cq(cq, 1, &(struct ibv_wc){}));
    }
    stderr_names("no port has joined");
}

CASE(a_subscriber_hears_of_a_port_that_leaves_and_returns)
{
    long methods[16 / sizeof(long)] = {1 << REPORT};
    open_node("alpha", NULL);
    int port = umad_open_port(NULL, 1), agent = umad_register(port, 3, 2, 0, methods);
    /* InformInfo for every LID, kind, trap and producer. */
    memcpy(mad, (uint8_t[]){1, 3, 2, SET, [15] = 1, [17] = 3}, 18);
    memcpy(mad + 56 + 16, (uint8_t[]){0xff, 0xff, [6] = 1, 1, 0xff, 0xff, 0xff, 0xff, [17] = 0xff, 0xff, 0xff}, 20);
    umad_set_addr(mad_buffer, port_of(1).sm_lid, 1, 0, 0x80010000);
    OK(umad_send(port, agent, mad_buffer, 256, 20000, 0));
    CHECK(umad_recv(port, mad_buffer, &(int){256}, -1) >= 0 && mad[3] == 0x81 && !mad[4]);
    INJECT("cable-pull@0s..1ms beta:2");
    for (int index = 0; index < 4; index++) {
        CHECK(umad_recv(port, mad_buffer, &(int){256}, 20000) >= 0);
        EQUAL(mad[3], REPORT);
        EQUAL(mad[56 + 5], ((int[]){128, 65, 128, 64})[index]);
        mad[3] |= 0x80;
        OK(umad_send(port, agent, mad_buffer, 256, 0, 0));
    }
}

CASE(one_manager_at_a_time_holds_a_ports_issm_device)
{
    char path[256];
    open_node("alpha", NULL);
    OK(umad_get_issm_path(NULL, 2, path, sizeof path));
    int held = open(path, O_RDWR | O_NONBLOCK);
    CHECK(held >= 0 && port_of(2).port_cap_flags & IBV_PORT_SM && !(port_of(1).port_cap_flags & IBV_PORT_SM));
    stderr_names("another subnet manager");
    CHECK(open(path, O_RDWR | O_NONBLOCK) < 0 && errno == EAGAIN);
    close(held);
    WAIT_UNTIL(!(port_of(2).port_cap_flags & IBV_PORT_SM));
    CHECK(open(path, O_NONBLOCK) >= 0);
}
