/* The device follows the host's network. Each case starts as the administrator of the host that has 10.77.0.2 on `eth0`. */
#include <arpa/inet.h>
#include <linux/if_ether.h>
#include <signal.h>
#include <sys/wait.h>

#include "rig.h"

#define RUN(script) OK(system("PATH=$PATH:/usr/sbin:/sbin; set -e; " script))
#define HW_COUNTERS "/sys/class/infiniband/soft0/ports/1/hw_counters/"

enum { IPV6_INDEX = 2, DSCP = 26 << 2, ECT_0 = 2, SEND_ONLY = 0x04, CNP = 0x81 };

static union ibv_gid gid_of(const char *ipv4)
{
    union ibv_gid gid = {.raw = {[10] = 0xff, 0xff}};
    EQUAL(inet_pton(AF_INET, ipv4, &gid.raw[12]), 1);
    return gid;
}

static struct ibv_port_attr port_of(struct end *e)
{
    struct ibv_port_attr port;
    OK(ibv_query_port(e->context, 1, &port));
    return port;
}

static int index_of_gid(struct end *e, union ibv_gid wanted)
{
    union ibv_gid gid;
    for (int i = 0, length = port_of(e).gid_tbl_len; i < length; i++) {
        OK(ibv_query_gid(e->context, 1, i, &gid));
        if (!memcmp(&gid, &wanted, sizeof gid))
            return i;
    }
    return -1;
}

static int index_of(struct end *e, const char *ipv4) { return index_of_gid(e, gid_of(ipv4)); }

/* An interface loses and regains its IPv6 addresses with its state, so changes to the table may come first. */
static void expect_port_event(struct end *e, enum ibv_event_type type)
{
    struct ibv_async_event event;
    do {
        WAIT_UNTIL(is_readable(e->context->async_fd));
        OK(ibv_get_async_event(e->context, &event));
        ibv_ack_async_event(&event);
    } while (event.event_type == IBV_EVENT_GID_CHANGE && type != IBV_EVENT_GID_CHANGE);
    EQUAL(event.event_type, type);
    EQUAL(event.element.port_num, 1);
}

CASE(addresses_come_and_go_and_no_entry_moves)
{
    struct end *e = open_end(WITH());
    RUN("ip address add 10.78.0.1/24 dev eth0");
    expect_port_event(e, IBV_EVENT_GID_CHANGE);
    EQUAL(index_of(e, "10.78.0.1"), 3);
    RUN("ip address add 10.79.0.1/24 dev eth0");
    expect_port_event(e, IBV_EVENT_GID_CHANGE);
    RUN("ip address del 10.78.0.1/24 dev eth0");
    expect_port_event(e, IBV_EVENT_GID_CHANGE);
    EQUAL(index_of(e, "10.78.0.1"), -1);
    EQUAL(index_of(e, "10.79.0.1"), 4);
    EQUAL(index_of(e, "10.77.0.2"), 1);
    struct ibv_gid_entry entries[4];
    EQUAL(ibv_query_gid_table(e->context, entries, COUNT(entries), 0), 4);
    EQUAL(entries[3].gid_index, 4);
}

CASE(the_table_holds_256_addresses)
{
    RUN("for n in $(seq 254); do echo address add 10.78.0.$n/24 dev eth0; done | ip -batch -");
    struct end *e = open_end(WITH());
    static struct ibv_gid_entry entries[300];
    EQUAL(port_of(e).gid_tbl_len, 256);
    EQUAL(ibv_query_gid_table(e->context, entries, COUNT(entries), 0), 256);
    EQUAL(index_of(e, "10.78.0.254"), 255);
}

CASE(only_a_host_without_other_addresses_has_loopback_gids)
{
    struct end *e = open_end(WITH());
    EQUAL(index_of(e, "127.0.0.1"), -1);
    EQUAL(index_of_gid(e, (union ibv_gid){.raw = {[15] = 1}}), -1);
    close_end(e);
    RUN("ip link del eth0");
    e = open_end(WITH());
    EQUAL(index_of(e, "127.0.0.1"), 1);
    EQUAL(port_of(e).state, IBV_PORT_ACTIVE);
}

CASE(the_port_follows_its_interfaces_state_and_mtu)
{
    struct end *e = open_end(WITH());
    RUN("ip link set eth0 down");
    expect_port_event(e, IBV_EVENT_PORT_ERR);
    EQUAL(port_of(e).state, IBV_PORT_DOWN);
    EQUAL(index_of(e, "10.77.0.2"), 1);
    RUN("ip link set eth0 up");
    expect_port_event(e, IBV_EVENT_PORT_ACTIVE);
    EQUAL(port_of(e).state, IBV_PORT_ACTIVE);
    EQUAL(port_of(e).active_mtu, IBV_MTU_1024);
    RUN("ip link set eth0 mtu 9000");
    WAIT_UNTIL(port_of(e).active_mtu == IBV_MTU_4096);
}

CASE(local_only_outlasts_the_network)
{
    struct end *e = open_end(WITH()), *later = open_sibling(e);
    bring_up(e);
    CHECK(index_of(e, "127.0.0.1") > 1);
    /* The new address shows when the library has seen the loss before it. */
    RUN("ip link del eth0; ip address add 10.78.0.1/32 dev lo");
    expect_port_event(e, IBV_EVENT_GID_CHANGE);
    CHECK(index_of(e, "10.78.0.1") > 1);
    EQUAL(index_of(e, "10.77.0.2"), 1);
    EQUAL(port_of(e).state, IBV_PORT_ACTIVE);
    perform(e, IBV_WR_RDMA_WRITE, 0, 8);
    bring_up(later);
    perform(later, IBV_WR_RDMA_WRITE, 0, 8);
}

CASE(rtr_without_a_route_fails)
{
    RUN("ip route del default");
    struct end *e = open_end(WITH());
    e->peer.gid = gid_of("10.98.0.1");
    move_to(e, IBV_QPS_INIT);
    struct ibv_qp_attr attr = attributes(e, IBV_QPS_RTR);
    EQUAL(ibv_modify_qp(e->qp, &attr, RC_RTR_MASK), ENETUNREACH);
    EQUAL(state_of(e), IBV_QPS_INIT);
    stderr_names("no route");
}

static int open_tap(void)
{
    int tap = socket(AF_PACKET, SOCK_DGRAM, htons(ETH_P_ALL));
    CHECK(tap >= 0);
    return tap;
}

/* Returns the IPv4 header of the next RoCE packet with this opcode. The BTH follows at byte 28. */
static const uint8_t *next_packet(int tap, uint8_t opcode)
{
    static uint8_t ip[64];
    WAIT_UNTIL(recv(tap, ip, sizeof ip, MSG_DONTWAIT) >= 40 && ip[0] == 0x45 && ip[9] == IPPROTO_UDP &&
               (ip[22] << 8 | ip[23]) == 4791 && ip[28] == opcode);
    return ip;
}

static void send_one(struct end *e)
{
    if (!initiator)
        receive(e, 0, 8);
    meet();
    if (initiator)
        perform(e, IBV_WR_SEND, 0, 8);
    else
        RECEIVED(e, IBV_WC_SUCCESS);
}

CASE(a_connections_packets_have_its_traffic_class_and_are_ecn_capable)
{
    split();
    int tap = open_tap();
    struct end *e = open_end(WITH());
    exchange_addresses(e);
    move_to(e, IBV_QPS_INIT);
    struct ibv_qp_attr attr = attributes(e, IBV_QPS_RTR);
    attr.ah_attr.grh.traffic_class = DSCP;
    OK(ibv_modify_qp(e->qp, &attr, RC_RTR_MASK));
    move_to(e, IBV_QPS_RTS);
    send_one(e);
    const uint8_t *ip = next_packet(tap, SEND_ONLY);
    EQUAL(ip[1], DSCP | ECT_0);
    /* As from Soft-RoCE: no MigReq, the default P_Key, no congestion bits, and AckReq alone beside the PSN. */
    OK(memcmp(ip + 29, "\x00\xff\xff\x00", 4));
    EQUAL(ip[36], 0x80);
}

CASE(a_datagram_has_its_handles_traffic_class_and_flow_label)
{
    split();
    struct end *e = open_end(WITH(.type = IBV_QPT_UD));
    OK(ibv_query_gid(e->context, 1, IPV6_INDEX, &e->self.gid));
    exchange_addresses(e);
    bring_up(e);
    receive(e, 0, 48);
    meet();
    struct ibv_ah_attr way = attributes(e, IBV_QPS_RTR).ah_attr;
    way.grh = (struct ibv_global_route){.dgid = e->peer.gid, .sgid_index = IPV6_INDEX, .traffic_class = DSCP, .flow_label = 0x12345};
    struct ibv_sge sge = span(e, 64, 8);
    struct ibv_send_wr wr = {.sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_SEND,
                             .wr.ud = {ibv_create_ah(e->pd, &way), e->peer.qpn, QKEY}};
    OK(post(e, &wr));
    RECEIVED(e, IBV_WC_SUCCESS);
    EQUAL(ntohl(((struct ibv_grh *)e->buffer)->version_tclass_flow), 6 << 28 | DSCP << 20 | 0x12345);
}

CASE(a_congestion_mark_is_answered_with_a_cnp)
{
    RUN("echo 'table ip router { chain out { type filter hook output priority 0; ip ecn ect0 ip ecn set ce; }; }' | nft -f -");
    struct end *e = connected_pair(WITH());
    int tap = open_tap();
    send_one(e);
    if (!initiator) {
        RUN("test $(cat " HW_COUNTERS "np_ecn_marked_roce_packets) -gt 0 -a $(cat " HW_COUNTERS "np_cnp_sent) -gt 0");
        return;
    }
    const uint8_t *bth = next_packet(tap, CNP) + 28;
    EQUAL(bth[4], 0x40);
    EQUAL(bth[5] << 16 | bth[6] << 8 | bth[7], e->self.qpn);
    for (int i = 0; i < 20; i++)
        perform(e, IBV_WR_RDMA_WRITE, 0, e->options.size);
    RUN("test $(cat " HW_COUNTERS "rp_cnp_handled) -gt 0");
}

static void kill_the_receiver_of_the_last_message(void)
{
    enum { ROUNDS = 500 };
    struct end *e = connected_pair(WITH());
    receive(e, 0, 8);
    meet();
    /* A target that answers at once keeps each ACK back for its answer to carry. */
    for (int round = 1; !initiator; round++) {
        struct ibv_wc wc;
        while (!ibv_poll_cq(e->recv_cq, 1, &wc))
            continue;
        if (round == ROUNDS)
            raise(SIGKILL);
        receive(e, 0, 8);
        perform(e, IBV_WR_SEND, 8, 8);
    }
    for (int round = 1; round < ROUNDS; round++) {
        perform(e, IBV_WR_SEND, 8, 8);
        RECEIVED(e, IBV_WC_SUCCESS);
        receive(e, 0, 8);
    }
    perform(e, IBV_WR_SEND, 8, 8);
    int status;
    EQUAL(waitpid(target_pid, &status, 0), target_pid);
    EQUAL(status, SIGKILL);
    exit(0);
}

CASE(a_message_that_was_seen_is_acknowledged_though_its_receiver_is_killed)
{
    kill_the_receiver_of_the_last_message();
}

CASE(a_message_that_was_seen_is_acknowledged_though_the_agent_dies_with_its_receiver)
{
    OK(unsetenv("SOFTFABRIC_AGENT"));
    kill_the_receiver_of_the_last_message();
}

/* The ACK of a write waits for the reply of a target that has been replying at once. */
static void reply_to_all_writes_but_the_last(struct end *e)
{
    enum { ROUNDS = 200 };
    volatile uint8_t *flag = (uint8_t *)e->buffer + !initiator, *own = (uint8_t *)e->buffer + initiator;
    for (int round = 1; round <= ROUNDS; round++) {
        while (!initiator && *flag != round)
            continue;
        *own = round;
        if (initiator || round < ROUNDS)
            perform(e, IBV_WR_RDMA_WRITE, initiator, 1);
        while (initiator && round < ROUNDS && *flag != round)
            continue;
    }
}

CASE(a_write_completes_though_its_target_has_stopped_replying)
{
    reply_to_all_writes_but_the_last(connected_pair(WITH()));
    meet();
}

/* The agent cannot send what the target owes, as when it ends with the container whose first process exits. */
CASE(a_write_completes_though_its_target_exits_at_once_and_the_agent_does_not_run)
{
    struct end *e = connected_pair(WITH());
    meet();
    if (initiator)
        stop_the_agent_of(target_pid);
    reply_to_all_writes_but_the_last(e);
    if (initiator)
        EQUAL(waitpid(target_pid, NULL, 0), target_pid);
    exit(0);
}

CASE(one_long_read_needs_one_responder_resource)
{
    split();
    struct end *e = open_end(WITH(.size = 1 << 20));
    exchange_addresses(e);
    move_to(e, IBV_QPS_INIT);
    struct ibv_qp_attr attr = attributes(e, IBV_QPS_RTR);
    attr.max_dest_rd_atomic = 1;
    OK(ibv_modify_qp(e->qp, &attr, RC_RTR_MASK));
    move_to(e, IBV_QPS_RTS);
    if (!initiator)
        fill(e->buffer, e->options.size, 1);
    meet();
    for (int i = 0; initiator && i < 20; i++)
        perform(e, IBV_WR_RDMA_READ, 0, e->options.size);
    check_filled(e->buffer, e->options.size, 1);
}

CASE(a_uc_send_invalidates_a_window)
{
    struct end *e = connected_pair(WITH(.type = IBV_QPT_UC, .qp_access = IBV_ACCESS_REMOTE_WRITE,
                                        .mr_access = FULL_ACCESS | IBV_ACCESS_MW_BIND));
    uint32_t rkey;
    if (initiator) {
        hear(&rkey, sizeof rkey);
        struct request request;
        prepare(&request, e, IBV_WR_SEND_WITH_INV, 0, 3000);
        request.wr.invalidate_rkey = rkey;
        OK(post(e, &request.wr));
        SENT(e, IBV_WC_SUCCESS);
        return;
    }
    struct ibv_mw *window = ibv_alloc_mw(e->pd, IBV_MW_TYPE_2);
    CHECK(window);
    rkey = ibv_inc_rkey(window->rkey);
    OK(post(e, &(struct ibv_send_wr){.opcode = IBV_WR_BIND_MW, .send_flags = IBV_SEND_SIGNALED,
                                     .bind_mw = {window, rkey, {e->mr, (uintptr_t)e->buffer, 8, IBV_ACCESS_REMOTE_WRITE}}}));
    SENT(e, IBV_WC_SUCCESS);
    receive(e, 0, 3000);
    tell(&rkey, sizeof rkey);
    struct ibv_wc wc = RECEIVED(e, IBV_WC_SUCCESS);
    CHECK(wc.wc_flags & IBV_WC_WITH_INV);
    EQUAL(wc.invalidated_rkey, rkey);
}
