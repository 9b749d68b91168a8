/* librdmacm: limits, errors and rejects; ports and channels; the death of a peer or of the agent. */
#include <arpa/inet.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <rdma/rdma_verbs.h>
#include <signal.h>
#include <sys/wait.h>

#include "ids.h"

CASE(a_connection_carries_56_bytes_out_and_196_back)
{
    Id *listener = listening(RDMA_PS_TCP), *client = with_qp(routed(RDMA_PS_TCP));
    FAILS(rdma_connect(client, DATA(57)), EINVAL);
    OK(rdma_connect(client, DATA(56)));
    Id *server = with_qp(expect_data(listener, EVENT(CONNECT_REQUEST), 0, 56, 56));
    FAILS(rdma_accept(server, DATA(197)), EINVAL);
    OK(rdma_accept(server, DATA(196)));
    expect_data(client, EVENT(ESTABLISHED), 0, 196, 196);
    carry_a_message(client, expect(server, EVENT(ESTABLISHED)));
    EQUAL(rdma_get_dst_port(server), rdma_get_src_port(client));
    stderr_names("limit of 56");
    stderr_names("limit of 196");
}

CASE(a_reject_carries_148_bytes_and_status_28)
{
    Id *listener = listening(RDMA_PS_TCP), *client = routed(RDMA_PS_TCP);
    OK(rdma_connect(client, DATA(3)));
    Id *server = expect_data(listener, EVENT(CONNECT_REQUEST), 0, 3, 56);
    FAILS(rdma_reject(server, pattern(), 149), EINVAL);
    OK(rdma_reject(server, pattern(), 148));
    expect_data(client, EVENT(REJECTED), 28, 148, 148);
    const char *(*reject_msg)(Id *, int) = dlsym(RTLD_DEFAULT, "rdma_reject_msg");
    CHECK(strstr(reject_msg(client, 28), "peer's program") && strstr(reject_msg(client, 999), "unknown"));
    stderr_names("limit of 148");
    stderr_names("peer's program");
    stderr_names("not an errno");
}

/* So libfabric's ofi_rxm settles two connects that cross. */
CASE(an_explained_reject_between_listeners_gets_no_line)
{
    Id *listener = listening(RDMA_PS_TCP), *own = new_id(RDMA_PS_TCP);
    OK(rdma_bind_addr(own, address("127.0.0.1", PORT + 1)));
    OK(rdma_listen(own, 0));
    Id *client = connecting(RDMA_PS_TCP), *server = expect(listener, EVENT(CONNECT_REQUEST));
    OK(rdma_reject(server, pattern(), 4));
    expect_status(client, EVENT(REJECTED), 28);
    FAILS(rdma_reject(server, NULL, 0), EINVAL);
}

CASE(a_datagram_lookup_carries_180_bytes_out_and_136_back)
{
    Id *listener = listening(RDMA_PS_UDP);
    for (int accepts = 0; accepts < 2; accepts++) {
        Id *client = with_qp(routed(RDMA_PS_UDP));
        FAILS(rdma_connect(client, DATA(181)), EINVAL);
        OK(rdma_connect(client, DATA(180)));
        Id *server = with_qp(expect_data(listener, EVENT(CONNECT_REQUEST), 0, 180, 180));
        FAILS(accepts ? rdma_accept(server, DATA(137)) : rdma_reject(server, pattern(), 137), EINVAL);
        OK(accepts ? rdma_accept(server, DATA(136)) : rdma_reject(server, pattern(), 136));
        expect_data(client, accepts ? EVENT(ESTABLISHED) : EVENT(UNREACHABLE), accepts ? 0 : 2, 136, 136);
    }
    stderr_names("limit of 180");
    stderr_names("limit of 136");
}

CASE(where_nobody_listens_the_status_is_8)
{
    listening_at(RDMA_PS_TCP, "::1", 0);
    expect_status(connecting(RDMA_PS_TCP), EVENT(REJECTED), 8);
    expect_status(connecting(RDMA_PS_UDP), EVENT(UNREACHABLE), 1);
    Id *synchronous = with_qp(routed(RDMA_PS_TCP));
    OK(rdma_migrate_id(synchronous, NULL));
    FAILS(rdma_connect(synchronous, NULL), ECONNREFUSED);
    stderr_names("nobody listens");
    stderr_names("127.0.0.1:%d", PORT);
}

CASE(depths_are_negotiated_and_retry_counts_have_three_bits)
{
    Id *listener = listening(RDMA_PS_TCP), *client = with_qp(routed(RDMA_PS_TCP));
    struct rdma_conn_param asked = {.responder_resources = 200, .initiator_depth = 5, .retry_count = 10, .rnr_retry_count = 2};
    FAILS(rdma_connect(client, &asked), EINVAL);
    asked.responder_resources = 3;
    OK(rdma_connect(client, &asked));
    struct rdma_cm_event *request = take(listener, EVENT(CONNECT_REQUEST));
    CHECK(request->param.conn.responder_resources == 5 && request->param.conn.initiator_depth == 3);
    Id *server = with_qp(acknowledged(request));
    OK(rdma_accept(server, &(struct rdma_conn_param){.responder_resources = 4, .initiator_depth = RDMA_MAX_INIT_DEPTH, .rnr_retry_count = 6}));
    struct ibv_qp_attr attr;
    struct ibv_qp_init_attr init;
    OK(ibv_query_qp(expect(client, EVENT(ESTABLISHED))->qp, &attr, ~0, &init));
    CHECK(attr.max_rd_atomic == 4 && attr.max_dest_rd_atomic == 3 && attr.retry_cnt == 7 && attr.rnr_retry == 6);
    OK(ibv_query_qp(server->qp, &attr, ~0, &init));
    CHECK(attr.max_rd_atomic == 3 && attr.max_dest_rd_atomic == 4 && attr.retry_cnt == 7 && attr.rnr_retry == 2);
    stderr_names("responder_resources");
}

static struct ibv_qp_attr attributes_of(Id *id)
{
    struct ibv_qp_attr attr;
    OK(ibv_query_qp(id->qp, &attr, ~0, &(struct ibv_qp_init_attr){0}));
    return attr;
}

static void set_options(Id *id, uint8_t type_of_service, uint8_t timeout)
{
    OK(rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &type_of_service, 1));
    OK(rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &timeout, 1));
}

CASE(options_reach_the_peer_only_if_set_before_the_route)
{
    Id *listener = listening(RDMA_PS_TCP);
    for (int is_set_early = 0; is_set_early < 2; is_set_early++) {
        Id *client = new_id(RDMA_PS_TCP);
        OK(rdma_resolve_addr(client, NULL, address("127.0.0.1", PORT), 1000));
        if (is_set_early)
            set_options(client, 32, 24);
        OK(rdma_resolve_route(expect(client, EVENT(ADDR_RESOLVED)), 1000));
        set_options(expect(client, EVENT(ROUTE_RESOLVED)), 104, 11);
        OK(rdma_connect(with_qp(client), NULL));
        Id *server = accepted(listener);
        struct ibv_qp_attr own = attributes_of(expect(client, EVENT(ESTABLISHED)));
        struct ibv_qp_attr peers = attributes_of(expect(server, EVENT(ESTABLISHED)));
        EQUAL(own.timeout, 11);
        EQUAL(peers.timeout, is_set_early ? 24 : 17);
        EQUAL(own.ah_attr.grh.traffic_class, is_set_early ? 32 : 0);
        EQUAL(peers.ah_attr.grh.traffic_class, is_set_early ? 32 : 0);
    }
}

CASE(the_destination_shows_before_it_is_resolved)
{
    Id *id = new_id(RDMA_PS_TCP);
    OK(rdma_bind_addr(id, address("::1", 0)));
    EQUAL(rdma_get_peer_addr(id)->sa_family, AF_INET6);
    OK(rdma_resolve_addr(id, NULL, address("::1", PORT), 1000));
    EQUAL(ntohs(rdma_get_dst_port(id)), PORT);
    FAILS(rdma_resolve_addr(id, NULL, address("::1", PORT + 1), 1000), EINVAL);
    EQUAL(ntohs(rdma_get_dst_port(id)), PORT);
    stderr_names("rdma_resolve_addr");
}

CASE(calls_that_linux_refuses_are_refused)
{
    Id *listener = listening(RDMA_PS_TCP), *client = new_id(RDMA_PS_TCP);
    struct ibv_qp_attr attr = {.qp_state = IBV_QPS_INIT};
    int mask;
    FAILS(rdma_listen(listener, 0), EINVAL);
    FAILS(rdma_bind_addr(listener, address("192.0.2.77", 0)), EINVAL);
    FAILS(rdma_init_qp_attr(client, &attr, &mask), EINVAL);
    FAILS(rdma_resolve_addr(client, &(struct sockaddr){0}, address("127.0.0.1", PORT), 1000), EINVAL);
    OK(rdma_resolve_addr(client, NULL, address("127.0.0.1", PORT), 1000));
    FAILS(rdma_resolve_route(expect(client, EVENT(ADDR_RESOLVED)), 0), EINVAL);
    OK(rdma_resolve_route(client, 1000));
    FAILS(rdma_connect(expect(client, EVENT(ROUTE_RESOLVED)), NULL), EINVAL);
    OK(rdma_connect(client, &(struct rdma_conn_param){.qp_num = 77}));
    Id *server = expect(listener, EVENT(CONNECT_REQUEST));
    FAILS(rdma_accept(server, NULL), EINVAL);
    OK(rdma_accept(server, &(struct rdma_conn_param){.qp_num = 78}));
    OK(rdma_establish(expect(client, EVENT(CONNECT_RESPONSE))));
    OK(rdma_disconnect(expect(server, EVENT(ESTABLISHED))));
    FAILS(rdma_establish(expect(client, EVENT(DISCONNECTED))), EINVAL);
    FAILS(rdma_init_qp_attr(client, &attr, &mask), EINVAL);
    stderr_names("conn_param must name one");
}

CASE(a_withdrawn_request_has_no_event_and_cannot_be_accepted)
{
    Id *listener = listening(RDMA_PS_TCP);
    for (int rejects = 0; rejects < 2; rejects++) {
        Id *client = routed(RDMA_PS_TCP);
        OK(rdma_connect(client, &(struct rdma_conn_param){.qp_num = 77 + rejects}));
        Id *server = with_qp(expect(listener, EVENT(CONNECT_REQUEST)));
        OK(rejects ? rdma_reject(client, NULL, 0) : rdma_destroy_id(client));
        /* The agent answers in order, so a finished bind shows that the withdrawal has arrived. */
        OK(rdma_bind_addr(new_id(RDMA_PS_UDP), address("127.0.0.1", PORT + rejects)));
        CHECK(!is_readable(listener->channel, 0));
        FAILS(rdma_accept(server, NULL), EINVAL);
    }
    stderr_names("its sender has given up");
}

CASE(the_handshake_carries_a_programs_vendor_options)
{
    Id *listener = listening(RDMA_PS_TCP), *client = routed(RDMA_PS_TCP);
    struct ibv_ece seen;
    FAILS(rdma_set_local_ece(client, &(struct ibv_ece){.options = 1}), EINVAL);
    OK(rdma_set_local_ece(client, &(struct ibv_ece){0x123456, 0x89abcdef}));
    OK(rdma_connect(client, &(struct rdma_conn_param){.qp_num = 77}));
    Id *server = expect(listener, EVENT(CONNECT_REQUEST));
    OK(rdma_get_remote_ece(server, &seen));
    CHECK(seen.vendor_id == 0x123456 && seen.options == 0x89abcdef);
    OK(rdma_set_local_ece(server, &(struct ibv_ece){0x654321, 5}));
    OK(rdma_accept(server, &(struct rdma_conn_param){.qp_num = 78}));
    OK(rdma_get_remote_ece(expect(client, EVENT(CONNECT_RESPONSE)), &seen));
    CHECK(seen.vendor_id == 0x123456 && seen.options == 5);
    FAILS(rdma_get_remote_ece(with_qp(routed(RDMA_PS_TCP)), &seen), EINVAL);
    stderr_names("vendor_id must not be zero");
}

CASE(queue_pairs_may_share_the_completion_queues_of_the_first)
{
    Id *first = routed(RDMA_PS_TCP), *second = routed(RDMA_PS_TCP);
    struct ibv_qp_init_attr init = shape(first);
    OK(rdma_create_qp(first, NULL, &init));
    OK(rdma_create_qp(second, NULL, &init));
    CHECK(second->qp->send_cq == first->send_cq);
    rdma_destroy_qp(first);
    EQUAL(ibv_poll_cq(second->qp->send_cq, 1, &(struct ibv_wc){0}), 0);
    rdma_destroy_qp(second);
}

CASE(making_a_queue_fails_with_the_errno_of_the_verb)
{
    Id *id = routed(RDMA_PS_TCP);
    struct ibv_qp_init_attr init = shape(id);
    init.cap.max_send_sge = 10000;
    FAILS(rdma_create_qp(id, NULL, &init), EINVAL);
    FAILS(rdma_create_qp_ex(id, &(struct ibv_qp_init_attr_ex){.cap = init.cap, .qp_type = IBV_QPT_RC}), EINVAL);
    init = shape(id);
    init.qp_type = IBV_QPT_RAW_PACKET;
    FAILS(rdma_create_qp(id, NULL, &init), EOPNOTSUPP);
    FAILS(rdma_create_qp_ex(id, &(struct ibv_qp_init_attr_ex){.cap = init.cap, .qp_type = init.qp_type}), EOPNOTSUPP);
    FAILS(rdma_create_srq(id, NULL, &(struct ibv_srq_init_attr){.attr = {4, 10000}}), EINVAL);
    CHECK(!id->qp && !id->send_cq && !id->recv_cq_channel);
    stderr_names("max_send_sge");
}

CASE(each_family_of_calls_replaces_a_stale_errno)
{
    Id *id = new_id(RDMA_PS_TCP), *other;
    struct rdma_cm_event *event;
    struct rdma_addrinfo *info;
    int mask;
    FAILS(rdma_create_id(id->channel, &other, NULL, 12345), EINVAL);
    OK(fcntl(id->channel->fd, F_SETFL, O_NONBLOCK));
    FAILS(rdma_get_cm_event(id->channel, &event), EAGAIN);
    FAILS(rdma_ack_cm_event(NULL), EINVAL);
    FAILS(rdma_bind_addr(id, address("192.0.2.77", 0)), EADDRNOTAVAIL);
    FAILS(rdma_bind_addr(id, &(struct sockaddr){AF_UNIX}), EINVAL);
    FAILS(rdma_resolve_route(id, 1000), EINVAL);
    FAILS(rdma_connect(id, NULL), EINVAL);
    FAILS(rdma_accept(id, NULL), EINVAL);
    FAILS(rdma_disconnect(id), EINVAL);
    FAILS(rdma_notify(id, IBV_EVENT_COMM_EST), EINVAL);
    FAILS(rdma_get_request(id, &other), EINVAL);
    FAILS(rdma_init_qp_attr(id, &(struct ibv_qp_attr){.qp_state = IBV_QPS_RTR}, &mask), EINVAL);
    FAILS(rdma_set_option(id, RDMA_OPTION_ID, 99, &mask, sizeof mask), ENOSYS);
    FAILS(rdma_leave_multicast(id, address("239.1.1.1", 0)), EADDRNOTAVAIL);
    FAILS(rdma_getaddrinfo(NULL, NULL, NULL, &info), EINVAL);
    stderr_names("rdma_resolve_route");
}

CASE(a_port_has_one_owner_unless_all_share_it)
{
    Id *first = listening(RDMA_PS_TCP), *second = new_id(RDMA_PS_TCP), *third = new_id(RDMA_PS_TCP);
    listening(RDMA_PS_UDP);
    FAILS(rdma_bind_addr(second, address("0.0.0.0", PORT)), EADDRNOTAVAIL);
    FAILS(rdma_bind_addr(second, address("127.0.0.1", PORT)), EADDRINUSE);
    listening_at(RDMA_PS_IB, "0.0.0.0", 0);
    FAILS(rdma_bind_addr(new_id(RDMA_PS_IB), address("127.0.0.1", PORT)), EADDRNOTAVAIL);
    FAILS(rdma_bind_addr(second, rdma_get_local_addr(routed(RDMA_PS_TCP))), EADDRINUSE);
    OK(rdma_destroy_id(first));
    for (Id **id = (Id *[]){second, third, NULL}; *id; id++) {
        OK(rdma_set_option(*id, RDMA_OPTION_ID, RDMA_OPTION_ID_REUSEADDR, &(int){1}, sizeof(int)));
        OK(rdma_bind_addr(*id, address("127.0.0.1", PORT)));
    }
    FAILS(rdma_listen(second, 0), EADDRINUSE);
    OK(rdma_destroy_id(third));
    OK(rdma_listen(second, 0));
    Id *any = new_id(RDMA_PS_TCP);
    OK(rdma_bind_addr(any, address("::1", 0)));
    CHECK(rdma_get_src_port(any) && any->verbs);
    stderr_names("in use");
}

CASE(requests_beyond_the_backlog_wait_and_end_with_their_listener)
{
    Id *listener = listening_at(RDMA_PS_TCP, "127.0.0.1", 1), *clients[4];
    for (int i = 0; i < 4; i++)
        clients[i] = connecting(RDMA_PS_TCP);
    /* The agent answers in order, so a finished bind shows that it has handled the requests before it. */
    listening(RDMA_PS_UDP);
    Id *servers[] = {accepted(listener), accepted(listener)};
    OK(rdma_destroy_id(listener));
    CHECK(!is_readable(servers[0]->channel, 0));
    for (int i = 0; i < 4; i++)
        expect_status(clients[i], i < 2 ? EVENT(ESTABLISHED) : EVENT(REJECTED), i < 2 ? 0 : 28);
    stderr_names("destroyed the id");
}

CASE(a_request_beyond_all_that_may_wait_is_rejected)
{
    enum { HELD = 1 + 16384 };
    Id *listener = listening_at(RDMA_PS_TCP, "127.0.0.1", 1), *client;
    struct rdma_event_channel *channel = rdma_create_event_channel();
    struct sockaddr *to = address("127.0.0.1", PORT);
    for (int i = 0; i <= HELD; i++) {
        OK(rdma_create_id(channel, &client, NULL, RDMA_PS_TCP));
        OK(rdma_resolve_addr(client, NULL, to, 1000));
        OK(rdma_resolve_route(expect(client, EVENT(ADDR_RESOLVED)), 1000));
        OK(rdma_connect(expect(client, EVENT(ROUTE_RESOLVED)), &(struct rdma_conn_param){.qp_num = 100 + i}));
    }
    struct rdma_cm_event *event = take(client, EVENT(REJECTED));
    CHECK(event->id == client && event->status == 3);
    for (int i = 0; i < HELD; i++)
        expect(listener, EVENT(CONNECT_REQUEST));
    CHECK(!is_readable(listener->channel, 0));
    stderr_names("16384 wait beyond the backlog");
}

CASE(an_event_moves_with_its_id_and_ends_with_it)
{
    Id *id = new_id(RDMA_PS_TCP);
    struct rdma_event_channel *old = id->channel, *new = rdma_create_event_channel();
    OK(rdma_resolve_addr(id, NULL, address("::1", PORT), 1000));
    CHECK(is_readable(old, 20000));
    OK(rdma_migrate_id(id, new));
    CHECK(!is_readable(old, 0) && is_readable(new, 0));
    OK(rdma_destroy_id(id));
    CHECK(!is_readable(new, 0));
}

CASE(both_sides_see_one_disconnect_and_then_the_end_of_timewait)
{
    Id *listener = listening(RDMA_PS_TCP), *client = connecting(RDMA_PS_TCP);
    Id *server = expect(listener, EVENT(CONNECT_REQUEST));
    OK(rdma_create_srq(server, NULL, &(struct ibv_srq_init_attr){.attr = {4, 1}}));
    OK(rdma_accept(with_qp(server), NULL));
    expect(client, EVENT(ESTABLISHED));
    carry_a_message(client, expect(server, EVENT(ESTABLISHED)));
    FAILS(rdma_notify(server, IBV_EVENT_COMM_EST), EISCONN);
    OK(rdma_disconnect(client));
    OK(rdma_disconnect(server));
    expect(expect(client, EVENT(DISCONNECTED)), EVENT(TIMEWAIT_EXIT));
    expect(expect(server, EVENT(DISCONNECTED)), EVENT(TIMEWAIT_EXIT));
}

static void *destroy(void *id)
{
    OK(rdma_destroy_id(id));
    return NULL;
}

CASE(destroying_an_id_waits_for_its_events_and_says_so)
{
    Id *id = new_id(RDMA_PS_TCP);
    OK(rdma_resolve_addr(id, NULL, address("127.0.0.1", PORT), 1000));
    struct rdma_cm_event *event = take(id, EVENT(ADDR_RESOLVED));
    pthread_t thread;
    OK(pthread_create(&thread, NULL, destroy, id));
    WAIT_UNTIL(lseek(2, 0, SEEK_CUR) > 0);
    EQUAL(pthread_tryjoin_np(thread, NULL), EBUSY);
    OK(rdma_ack_cm_event(event));
    OK(pthread_join(thread, NULL));
    stderr_names("rdma_ack_cm_event");
}

static void *wait_for_ever(void *channel)
{
    rdma_get_cm_event(channel, &(struct rdma_cm_event *){NULL});
    return NULL;
}

CASE(a_destroyed_channel_is_not_taken_for_an_inherited_one)
{
    struct rdma_event_channel *channel = rdma_create_event_channel();
    rdma_destroy_event_channel(channel);
    FAILS(rdma_get_cm_event(channel, &(struct rdma_cm_event *){0}), EINVAL);
    stderr_names("this channel has been destroyed");
}

/* The cancellation takes effect only if the call sleeps. */
static void *wait_though_cancelled(void *channel)
{
    OK(pthread_cancel(pthread_self()));
    return wait_for_ever(channel);
}

CASE(a_wait_that_comes_just_after_another_thread_destroyed_the_channel_sleeps)
{
    struct rdma_event_channel *channel = rdma_create_event_channel();
    pthread_t thread;
    void *result;
    rdma_destroy_event_channel(channel);
    OK(pthread_create(&thread, NULL, wait_though_cancelled, channel));
    OK(pthread_join(thread, &result));
    CHECK(result == PTHREAD_CANCELED);
}

CASE(a_thread_that_waits_for_an_event_can_be_cancelled)
{
    pthread_t thread;
    void *result;
    OK(pthread_create(&thread, NULL, wait_for_ever, rdma_create_event_channel()));
    OK(pthread_cancel(thread));
    OK(pthread_join(thread, &result));
    CHECK(result == PTHREAD_CANCELED);
}

static void kill_the_target(void)
{
    OK(kill(target_pid, SIGKILL));
    EQUAL(waitpid(target_pid, NULL, 0), target_pid);
    target_pid = 0;
    peer_socket = -1;
}

/* The target accepts one connection and leaves a second unanswered. It was forked from a user of the library. */
static void connect_to_the_target(Id **connected, Id **unanswered)
{
    new_id(RDMA_PS_TCP);
    split();
    if (!initiator) {
        Id *listener = listening(RDMA_PS_TCP);
        meet();
        expect(accepted(listener), EVENT(ESTABLISHED));
        meet();
        expect(listener, EVENT(CONNECT_REQUEST));
        meet();
        pause();
    }
    meet();
    *connected = expect(connecting(RDMA_PS_TCP), EVENT(ESTABLISHED));
    meet();
    *unanswered = connecting(RDMA_PS_TCP);
    meet();
}

CASE(a_death_disconnects_and_rejects_and_frees_the_port)
{
    Id *connected, *unanswered;
    connect_to_the_target(&connected, &unanswered);
    kill_the_target();
    expect(connected, EVENT(DISCONNECTED));
    expect_status(unanswered, EVENT(REJECTED), 28);
    listening(RDMA_PS_TCP);
    stderr_names("ended");
}

CASE(ports_and_connections_outlive_the_agent)
{
    Id *listener = listening(RDMA_PS_TCP), *client = connecting(RDMA_PS_TCP), *server = accepted(listener);
    expect(client, EVENT(ESTABLISHED));
    expect(server, EVENT(ESTABLISHED));
    OK(kill(the_agent(), SIGKILL));
    FAILS(rdma_bind_addr(new_id(RDMA_PS_TCP), address("127.0.0.1", PORT)), EADDRINUSE);
    FAILS(rdma_bind_addr(new_id(RDMA_PS_TCP), rdma_get_local_addr(client)), EADDRINUSE);
    carry_a_message(client, server);
    OK(rdma_disconnect(client));
    OK(rdma_disconnect(expect(server, EVENT(DISCONNECTED))));
    expect(client, EVENT(DISCONNECTED));
    expect(server, EVENT(TIMEWAIT_EXIT));
    Id *later = connecting(RDMA_PS_TCP);
    accepted(listener);
    expect(later, EVENT(ESTABLISHED));
    stderr_names("in use");
}

CASE(a_peer_that_dies_before_it_rejoins_is_disconnected)
{
    Id *connected, *unanswered;
    connect_to_the_target(&connected, &unanswered);
    OK(kill(target_pid, SIGSTOP));
    EQUAL(waitpid(target_pid, NULL, WUNTRACED), target_pid);
    OK(kill(the_agent(), SIGKILL));
    expect_status(unanswered, EVENT(UNREACHABLE), -ECONNRESET);
    kill_the_target();
    expect(connected, EVENT(DISCONNECTED));
    stderr_names("agent ended");
}
