/* iWARP: the device, its connection manager, its rules, and peers that misbehave. Each case has a host to itself. */
#include <dlfcn.h>
#include <sys/resource.h>
#include <sys/socket.h>

#include "ids.h"

enum { LONG = 32 << 20, REMOTE = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC };

typedef struct {
    Id *client, *server;
} Pair;

static Pair connected(void)
{
    Id *listener = listening(RDMA_PS_TCP), *client = connecting(RDMA_PS_TCP), *server = accepted(listener);
    return (Pair){expect(client, EVENT(ESTABLISHED)), expect(server, EVENT(ESTABLISHED))};
}

static struct ibv_mr *region(Id *id, size_t size, int access)
{
    struct ibv_mr *mr = ibv_reg_mr(id->pd, calloc(1, size), size, IBV_ACCESS_LOCAL_WRITE | access);
    CHECK(mr);
    return mr;
}

static int post(Id *id, enum ibv_wr_opcode opcode, struct ibv_mr *local, struct ibv_mr *remote)
{
    struct ibv_sge sge = {(uintptr_t)local->addr, local->length, local->lkey};
    struct ibv_send_wr *bad, wr = {.sg_list = &sge, .num_sge = 1, .opcode = opcode, .imm_data = htonl(77)};
    wr.wr.rdma.remote_addr = (uintptr_t)remote->addr;
    wr.wr.rdma.rkey = remote->rkey;
    if (opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
        wr.wr.atomic.compare_add = 5;
        wr.wr.atomic.rkey = remote->rkey;
    }
    return ibv_post_send(id->qp, &wr, &bad);
}

static struct ibv_wc completed(struct ibv_cq *cq, enum ibv_wc_status status)
{
    struct ibv_wc wc;
    WAIT_UNTIL(ibv_poll_cq(cq, 1, &wc) == 1);
    EQUAL(wc.status, status);
    return wc;
}

static void both_are_disconnected(Pair pair)
{
    expect(pair.client, EVENT(DISCONNECTED));
    expect(pair.server, EVENT(DISCONNECTED));
}

static int tcp_client(void)
{
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    OK(connect(fd, address("127.0.0.1", PORT), sizeof(struct sockaddr_in)));
    return fd;
}

static int tcp_listener(void)
{
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    OK(bind(fd, address("127.0.0.1", PORT), sizeof(struct sockaddr_in)));
    OK(listen(fd, 8));
    return fd;
}

#define SAY(fd, literal) EQUAL(write(fd, literal, sizeof literal - 1), sizeof literal - 1)
#define HEAR(fd, literal) \
    do { \
        char heard_[sizeof literal - 1]; \
        EQUAL(recv(fd, heard_, sizeof heard_, MSG_WAITALL), sizeof heard_); \
        OK(memcmp(heard_, literal, sizeof heard_)); \
    } while (0)

static bool is_closed(int fd)
{
    ssize_t length = recv(fd, &(char){0}, 1, MSG_DONTWAIT);
    return length == 0 || (length < 0 && errno == ECONNRESET);
}

CASE(the_device_is_an_rnic_with_only_connections)
{
    Id *id = routed(RDMA_PS_TCP);
    struct ibv_device_attr device;
    OK(ibv_query_device(id->verbs, &device));
    EQUAL(id->verbs->device->node_type, IBV_NODE_RNIC);
    EQUAL(id->verbs->device->transport_type, IBV_TRANSPORT_IWARP);
    CHECK(device.max_sge_rd == 1 && !device.max_mcast_grp && !device.max_ah);
    CHECK(!(device.device_cap_flags & (IBV_DEVICE_XRC | IBV_DEVICE_RC_RNR_NAK_GEN)));
    struct ibv_qp_init_attr init = {.send_cq = with_qp(id)->send_cq, .recv_cq = id->recv_cq, .qp_type = IBV_QPT_UD};
    REFUSED(ibv_create_qp(id->pd, &init), EOPNOTSUPP);
    FAILS(rdma_bind_addr(new_id(RDMA_PS_UDP), address("127.0.0.1", 0)), EOPNOTSUPP);
    stderr_names("multicast on iWARP");
}

CASE(private_data_has_its_true_length)
{
    Id *listener = listening(RDMA_PS_TCP), *client = with_qp(routed(RDMA_PS_TCP));
    OK(rdma_connect(client, DATA(255)));
    Id *server = with_qp(expect_data(listener, EVENT(CONNECT_REQUEST), 0, 255, 255));
    OK(rdma_accept(server, DATA(3)));
    expect_data(client, EVENT(ESTABLISHED), 0, 3, 3);
    carry_a_message(expect(server, EVENT(ESTABLISHED)), client);
    EQUAL(rdma_get_dst_port(server), rdma_get_src_port(client));
    OK(rdma_disconnect(client));
    both_are_disconnected((Pair){client, server});
}

CASE(a_reject_is_a_negative_errno)
{
    expect_status(connecting(RDMA_PS_TCP), EVENT(REJECTED), -ECONNREFUSED);
    Id *listener = listening(RDMA_PS_TCP), *client = connecting(RDMA_PS_TCP);
    OK(rdma_reject(expect(listener, EVENT(CONNECT_REQUEST)), pattern(), 200));
    expect_data(client, EVENT(REJECTED), -ECONNREFUSED, 200, 200);
    const char *(*words)(Id *, int) = dlsym(RTLD_DEFAULT, "rdma_reject_msg");
    CHECK(strstr(words(client, -ECONNREFUSED), "refused"));
    stderr_names("nobody listens");
    stderr_names("the peer's program refused");
}

CASE(the_port_is_the_tcp_port)
{
    int fd = tcp_listener();
    Id *id = new_id(RDMA_PS_TCP);
    FAILS(rdma_bind_addr(id, address("127.0.0.1", PORT)), EADDRINUSE);
    close(fd);
    OK(rdma_destroy_id(listening(RDMA_PS_TCP)));
    tcp_listener();
    stderr_names("TCP port");
}

/* That of the connected TCP socket whose peer has this port. */
static int type_of_service_towards(in_port_t port)
{
    for (int fd = 3; fd < 256; fd++) {
        struct sockaddr_in peer;
        int value;
        if (getpeername(fd, (void *)&peer, &(socklen_t){sizeof peer}) || peer.sin_family != AF_INET || peer.sin_port != port)
            continue;
        OK(getsockopt(fd, IPPROTO_IP, IP_TOS, &value, &(socklen_t){sizeof value}));
        return value;
    }
    return -1;
}

CASE(the_type_of_service_marks_the_tcp_connection)
{
    Id *listener = new_id(RDMA_PS_TCP), *client = with_qp(routed(RDMA_PS_TCP));
    OK(rdma_set_option(listener, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &(uint8_t){0x28}, 1));
    OK(rdma_set_option(client, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &(uint8_t){0x68}, 1));
    OK(rdma_bind_addr(listener, address("127.0.0.1", PORT)));
    OK(rdma_listen(listener, 1));
    OK(rdma_connect(client, NULL));
    Id *server = expect(accepted(listener), EVENT(ESTABLISHED));
    expect(client, EVENT(ESTABLISHED));
    EQUAL(type_of_service_towards(rdma_get_dst_port(client)), 0x68);
    EQUAL(type_of_service_towards(rdma_get_dst_port(server)), 0x28);
}

CASE(long_transfers_and_atomics_move_every_byte)
{
    Pair pair = connected();
    struct ibv_mr *source = region(pair.client, LONG, 0), *sink = region(pair.client, LONG, REMOTE);
    struct ibv_mr *far = region(pair.server, LONG, REMOTE), *inbox = region(pair.server, LONG, 0);
    for (size_t i = 0; i < LONG / 4; i++)
        ((uint32_t *)source->addr)[i] = i * 2654435761u;
    for (int i = 0; i < 2; i++)
        OK(rdma_post_recv(pair.server, NULL, inbox->addr, LONG, inbox));
    OK(post(pair.client, IBV_WR_RDMA_WRITE_WITH_IMM, source, far));
    OK(post(pair.client, IBV_WR_RDMA_READ, sink, far));
    OK(post(pair.client, IBV_WR_SEND, source, far));
    struct ibv_wc wc = completed(pair.server->recv_cq, IBV_WC_SUCCESS);
    CHECK(wc.opcode == IBV_WC_RECV_RDMA_WITH_IMM && wc.byte_len == LONG && ntohl(wc.imm_data) == 77);
    EQUAL(completed(pair.server->recv_cq, IBV_WC_SUCCESS).byte_len, LONG);
    for (int i = 0; i < 3; i++)
        completed(pair.client->send_cq, IBV_WC_SUCCESS);
    OK(memcmp(source->addr, sink->addr, LONG));
    OK(memcmp(source->addr, inbox->addr, LONG));

    struct ibv_mr *result = region(pair.client, 8, 0);
    OK(post(pair.client, IBV_WR_ATOMIC_FETCH_AND_ADD, result, far));
    completed(pair.client->send_cq, IBV_WC_SUCCESS);
    EQUAL(*(uint64_t *)result->addr, *(uint64_t *)source->addr);
    EQUAL(*(uint64_t *)far->addr, *(uint64_t *)source->addr + 5);
}

CASE(a_read_needs_a_sink_that_the_peer_may_write)
{
    Pair pair = connected();
    struct ibv_mr *sink = region(pair.client, 64, 0), *far = region(pair.server, 64, REMOTE);
    OK(post(pair.client, IBV_WR_RDMA_READ, sink, far));
    completed(pair.client->send_cq, IBV_WC_LOC_PROT_ERR);
    both_are_disconnected(pair);
    stderr_names("on iWARP the peer writes a read's response");
    stderr_names("IBV_ACCESS_REMOTE_WRITE");
}

CASE(a_read_has_one_scatter_entry_and_a_send_no_immediate_data)
{
    Id *listener = listening(RDMA_PS_TCP), *client = routed(RDMA_PS_TCP);
    OK(rdma_create_qp(client, NULL, &(struct ibv_qp_init_attr){.cap = {4, 4, 2, 2}, .qp_type = IBV_QPT_RC}));
    OK(rdma_connect(client, NULL));
    accepted(listener);
    struct ibv_mr *mr = region(expect(client, EVENT(ESTABLISHED)), 64, REMOTE);
    struct ibv_sge list[2] = {{(uintptr_t)mr->addr, 8, mr->lkey}, {(uintptr_t)mr->addr + 8, 8, mr->lkey}};
    struct ibv_send_wr *bad, wr = {.sg_list = list, .num_sge = 2, .opcode = IBV_WR_RDMA_READ};
    EQUAL(ibv_post_send(client->qp, &wr, &bad), EINVAL);
    EQUAL(post(client, IBV_WR_SEND_WITH_IMM, mr, mr), EINVAL);
    stderr_names("on iWARP a read has one scatter entry");
    stderr_names("only a write can carry immediate data");
}

CASE(a_send_without_a_receive_ends_the_connection)
{
    Pair pair = connected();
    struct ibv_mr *mr = region(pair.client, 64, 0);
    OK(post(pair.client, IBV_WR_SEND, mr, mr));
    both_are_disconnected(pair);
    stderr_names("on iWARP that ends the connection");
    stderr_names("the peer terminated it: no receive was posted");
}

CASE(a_refused_read_fails_with_the_peers_reason)
{
    Pair pair = connected();
    OK(post(pair.client, IBV_WR_RDMA_READ, region(pair.client, 65, REMOTE), region(pair.server, 64, REMOTE)));
    completed(pair.client->send_cq, IBV_WC_REM_ACCESS_ERR);
    both_are_disconnected(pair);
    stderr_names("reaches outside its region");
    stderr_names("ends 1 B past");
}

CASE(without_ready_to_receive_the_passive_side_waits_for_the_active)
{
    setenv("SOFTFABRIC_MPA_REVISION", "1", 1);
    Pair pair = connected();
    struct ibv_mr *early = region(pair.server, 8, 0), *inbox = region(pair.client, 8, 0);
    OK(rdma_post_recv(pair.client, NULL, inbox->addr, 8, inbox));
    OK(post(pair.server, IBV_WR_SEND, early, early));
    /* A short send that is not held back completes within its post. */
    EQUAL(ibv_poll_cq(pair.server->send_cq, 1, &(struct ibv_wc){0}), 0);
    OK(post(pair.client, IBV_WR_RDMA_WRITE, inbox, region(pair.server, 8, REMOTE)));
    completed(pair.server->send_cq, IBV_WC_SUCCESS);
    completed(pair.client->recv_cq, IBV_WC_SUCCESS);
    stderr_names("on iWARP the active side sends first");
}

CASE(a_peer_that_closes_on_revision_2_is_asked_in_revision_1)
{
    int listener = tcp_listener();
    Id *client = connecting(RDMA_PS_TCP);
    int fd = accept(listener, NULL, NULL);
    HEAR(fd, "MPA ID Req Frame\x50\2\0\4\x80\x80\xc0\x80");
    close(fd);
    fd = accept(listener, NULL, NULL);
    HEAR(fd, "MPA ID Req Frame\x40\1\0\0");
    SAY(fd, "MPA ID Rep Frame\x40\1\0\2\1\2");
    expect_data(client, EVENT(ESTABLISHED), 0, 2, 2);
    close(fd);
    expect(client, EVENT(DISCONNECTED));
}

CASE(silent_and_rubbish_peers_are_dropped_and_block_nobody)
{
    setenv("SOFTFABRIC_MPA_TIMEOUT", "1500", 1);
    Id *listener = listening(RDMA_PS_TCP);
    int silent = tcp_client(), halting = tcp_client(), rubbish = tcp_client();
    SAY(halting, "MPA ID Req Frame\x40\1\0\x10" "half");
    SAY(rubbish, "GET /");
    Id *client = connecting(RDMA_PS_TCP), *server = accepted(listener);
    carry_a_message(expect(client, EVENT(ESTABLISHED)), expect(server, EVENT(ESTABLISHED)));
    WAIT_UNTIL(is_closed(rubbish) && is_closed(silent) && is_closed(halting));
    CHECK(!is_readable(listener->channel, 0));
    carry_a_message(server, client);
    stderr_names("does not speak iWARP");
    stderr_names("no MPA frame within 1.5s");
}

CASE(waiting_requests_take_at_most_half_of_the_descriptors)
{
    enum { LIMIT = 128, HELD = 1 + LIMIT / 2, SURPLUS = 2 * LIMIT };
    split();
    if (!initiator) {
        OK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){LIMIT, LIMIT}));
        Id *listener = listening_at(RDMA_PS_TCP, "127.0.0.1", 1);
        meet();
        meet();
        for (int i = 0; i < HELD; i++)
            expect(listener, EVENT(CONNECT_REQUEST));
        CHECK(!is_readable(listener->channel, 0));
        stderr_names("64 wait beyond the backlog");
        return;
    }
    meet();
    /* Frames on different connections are read in any order, so the one that is refused need not be the newest. */
    struct pollfd waiting[HELD + 1];
    for (int i = 0, vacant = 0; i < HELD + SURPLUS; i++) {
        waiting[vacant] = (struct pollfd){tcp_client(), POLLIN};
        SAY(waiting[vacant].fd, "MPA ID Req Frame\x40\1\0\0");
        if (i < HELD) {
            vacant++;
            continue;
        }
        EQUAL(poll(waiting, HELD + 1, 20000), 1);
        for (vacant = 0; !waiting[vacant].revents;)
            vacant++;
        HEAR(waiting[vacant].fd, "MPA ID Rep Frame\x60");
        OK(close(waiting[vacant].fd));
    }
    meet();
}

CASE(a_silent_server_is_unreachable)
{
    setenv("SOFTFABRIC_MPA_TIMEOUT", "100", 1);
    tcp_listener();
    expect_status(connecting(RDMA_PS_TCP), EVENT(UNREACHABLE), -ETIMEDOUT);
    stderr_names("no MPA frame within 100ms");
}

CASE(a_bad_crc_places_nothing_and_is_answered_with_a_terminate)
{
    Id *listener = listening(RDMA_PS_TCP);
    int fd = tcp_client();
    SAY(fd, "MPA ID Req Frame\x40\1\0\0");
    Id *server = expect(accepted(listener), EVENT(ESTABLISHED));
    struct ibv_mr *inbox = region(server, 8, 0);
    OK(rdma_post_recv(server, NULL, inbox->addr, 8, inbox));
    HEAR(fd, "MPA ID Rep Frame\x40\1\0\0");
    SAY(fd, "\0\x16\x41\x43\0\0\0\0\0\0\0\0\0\0\0\1\0\0\0\0text????");
    HEAR(fd, "\0\x16\x41\x47\0\0\0\0\0\0\0\2\0\0\0\1\0\0\0\0\x20\2\0\0");
    expect(server, EVENT(DISCONNECTED));
    completed(server->recv_cq, IBV_WC_WR_FLUSH_ERR);
    EQUAL(*(uint64_t *)inbox->addr, 0);
    stderr_names("CRC is wrong");
}

CASE(a_peer_that_leaves_with_data_on_the_way_gets_no_line)
{
    Id *listener = listening(RDMA_PS_TCP);
    for (int resets = 0; resets < 2; resets++) {
        int fd = tcp_client();
        SAY(fd, "MPA ID Req Frame\x40\1\0\0");
        Id *server = expect(accepted(listener), EVENT(ESTABLISHED));
        struct ibv_mr *inbox = region(server, 8, 0);
        OK(rdma_post_recv(server, NULL, inbox->addr, 8, inbox));
        HEAR(fd, "MPA ID Rep Frame\x40\1\0\0");
        SAY(fd, "\0\x16\x41\x43\0\0");
        OK(setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){.l_onoff = resets}, sizeof(struct linger)));
        OK(close(fd));
        expect(server, EVENT(DISCONNECTED));
        completed(server->recv_cq, IBV_WC_WR_FLUSH_ERR);
        rdma_destroy_ep(server);
    }
}
