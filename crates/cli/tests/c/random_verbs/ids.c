/* One random call of rdma_cm on an id in a random state. The way to that state has random parameters and options. */
#include "ends.h"

#define EVENT(name) RDMA_CM_EVENT_##name
#define ANY(address) ((struct sockaddr *)(address))
#define SHOW(call) ({ errno = 0; int failed_ = (call); field("result"); show_errno(failed_ ? errno ?: EDOM : 0); !failed_; })

enum { TIMEOUT_MS = 2000 };

/* How far the two ends have got. Each stage before ACCEPTED follows from the one above it. */
enum stage {
    NEW, BOUND, ADDRESS_UNTAKEN, ADDRESS_RESOLVED, ROUTE_UNTAKEN, ROUTE_RESOLVED, REQUESTED,
    ACCEPTED, REPLIED, ESTABLISHED, CLIENT_DISCONNECTED, SERVER_DISCONNECTED, BOTH_DISCONNECTED, REJECTED, WITHDRAWN, LISTENING,
};
static const char *const stage_names[] = {
    "new", "bound", "address_untaken", "address_resolved", "route_untaken", "route_resolved", "requested", "accepted", "replied",
    "established", "client_disconnected", "server_disconnected", "both_disconnected", "rejected", "withdrawn", "listening",
};

static bool is_datagram(void) { return space == RDMA_PS_UDP; }
static enum ibv_qp_type qp_type(void) { return is_datagram() ? IBV_QPT_UD : IBV_QPT_RC; }
static int request_room(void) { return is_datagram() ? 180 : 56; }
static int reply_room(void) { return is_datagram() ? 136 : 196; }

static struct sockaddr_in listeners_address(void)
{
    struct sockaddr_in address = own_address();
    address.sin_port = rdma_get_src_port(listener.id);
    return address;
}

static int set_byte(struct end *end, int option, uint8_t value) { return rdma_set_option(end->id, RDMA_OPTION_ID, option, &value, 1); }

/* Now and then sets the options that reach a queue pair. */
static void maybe_set_options(struct end *end, const char *when)
{
    int tos = below(6) ? -1 : ONE_OF(32, 104), timeout = is_datagram() || below(6) ? -1 : ONE_OF(0, 11, 24);
    if (tos >= 0) {
        printf(" tos_%s=%d", when, tos);
        NEED(!set_byte(end, RDMA_OPTION_ID_TOS, tos));
    }
    if (timeout >= 0) {
        printf(" timeout_%s=%d", when, timeout);
        NEED(!set_byte(end, RDMA_OPTION_ID_ACK_TIMEOUT, timeout));
    }
}

/* An end with a queue pair may leave the parameters to the library. */
static int with_parameters(int (*call)(struct rdma_cm_id *, struct rdma_conn_param *), struct end *end, int room, bool may_be_wrong)
{
    /* librdmacm's rdma_accept crashes without both. */
    bool may_omit = end->id->qp || (may_be_wrong && call == rdma_connect);
    printf(" %s", call == rdma_connect ? "connect" : "accept");
    if (!below(4) && may_omit) {
        printf("(null)");
        return call(end->id, NULL);
    }
    struct rdma_conn_param given = any_parameters(end, room, may_be_wrong);
    return call(end->id, &given);
}

static void request(enum stage stage)
{
    struct sockaddr_in address = below(2) ? own_address() : (struct sockaddr_in){.sin_family = AF_INET};
    printf(" %s", address.sin_addr.s_addr ? "specific" : "wildcard");
    maybe_set_options(&listener, "of_listener");
    NEED(!rdma_bind_addr(listener.id, ANY(&address)) && !rdma_listen(listener.id, 4));
    if (stage == NEW || stage == LISTENING)
        return;
    if (stage == BOUND || below(2))
        NEED(!rdma_bind_addr(client.id, ANY(&address)));
    if (stage == BOUND)
        return;
    address = listeners_address();
    NEED(!rdma_resolve_addr(client.id, NULL, ANY(&address), TIMEOUT_MS));
    if (stage == ADDRESS_UNTAKEN)
        return await_event(&client);
    expect(&client, EVENT(ADDR_RESOLVED));
    NEED(!client.wants_qp || !create_qp_on(&client, qp_type()));
    if (stage == ADDRESS_RESOLVED)
        return;
    maybe_set_options(&client, "before_route");
    NEED(!rdma_resolve_route(client.id, TIMEOUT_MS));
    if (stage == ROUTE_UNTAKEN)
        return await_event(&client);
    expect(&client, EVENT(ROUTE_RESOLVED));
    maybe_set_options(&client, "after_route");
    if (stage == ROUTE_RESOLVED)
        return;
    NEED(!with_parameters(rdma_connect, &client, request_room(), false));
    expect(&server, EVENT(CONNECT_REQUEST));
    NEED(!server.wants_qp || !create_qp_on(&server, qp_type()));
    maybe_set_options(&server, "of_server");
}

static void destroy(struct end *end)
{
    if (end->id->qp)
        rdma_destroy_qp(end->id);
    NEED(!rdma_destroy_id(end->id));
    end->id = NULL;
}

static void answer(enum stage stage)
{
    if (stage == WITHDRAWN) {
        destroy(&client);
        return take_events();
    } else if (stage == REJECTED) {
        NEED(!rdma_reject(server.id, private_pattern(), 5));
        return expect(&client, is_datagram() ? EVENT(UNREACHABLE) : EVENT(REJECTED));
    }
    NEED(!with_parameters(rdma_accept, &server, reply_room(), false));
    if (stage == ACCEPTED)
        return await_event(&client);
    if (is_datagram())
        return expect(&client, EVENT(ESTABLISHED));
    expect(&client, client.id->qp ? EVENT(ESTABLISHED) : EVENT(CONNECT_RESPONSE));
    if (stage == REPLIED)
        return;
    NEED(client.id->qp || !rdma_establish(client.id));
    expect(&server, EVENT(ESTABLISHED));
    if (stage == ESTABLISHED)
        return;
    struct end *first = stage == SERVER_DISCONNECTED ? &server : &client;
    NEED(!rdma_disconnect(first->id));
    expect(other(first), EVENT(DISCONNECTED));
    if (stage == BOTH_DISCONNECTED) {
        NEED(!rdma_disconnect(server.id));
        expect(&client, EVENT(DISCONNECTED));
    }
}

static void bind_address(struct end *end)
{
    int choice = below(6);
    struct sockaddr_in address = choice < 2 ? own_address() : listeners_address();
    if (choice % 2)
        address.sin_addr.s_addr = INADDR_ANY;
    if (choice == 4)
        address.sin_addr.s_addr = inet_addr("192.0.2.77");
    if (choice == 5)
        address.sin_family = AF_UNIX;
    printf(" bind %s", (const char *[]){"own", "any", "taken", "any_taken", "foreign", "bad_family"}[choice]);
    SHOW(rdma_bind_addr(end->id, ANY(&address)));
}

static void listen_on(struct end *end)
{
    printf(" listen");
    SHOW(rdma_listen(end->id, ONE_OF(-1, 0, 4)));
}

static void resolve_address(struct end *end)
{
    int choice = below(5);
    struct sockaddr_in from = choice == 2 ? listeners_address() : own_address(), to = listeners_address();
    if (choice == 3)
        to.sin_family = AF_UNIX;
    if (choice == 4)
        from.sin_family = AF_UNSPEC;
    printf(" resolve_addr %s", (const char *[]){"no_source", "own", "taken", "bad_family", "zeroed_source"}[choice]);
    if (SHOW(rdma_resolve_addr(end->id, choice ? ANY(&from) : NULL, ANY(&to), TIMEOUT_MS)))
        printf(" port=%d", rdma_get_dst_port(end->id) == to.sin_port);
}

static void resolve_route(struct end *end)
{
    int timeout = below(4) ? TIMEOUT_MS : 0;
    printf(" resolve_route %d", timeout);
    SHOW(rdma_resolve_route(end->id, timeout));
}

static void create_queue(struct end *end)
{
    int choice = below(4);
    enum ibv_qp_type type = choice != 1 ? qp_type() : is_datagram() ? IBV_QPT_RC : IBV_QPT_UD;
    printf(choice ? " create_qp %s" : " create_srq", type == qp_type() ? "suited" : "unsuited");
    SHOW(choice ? create_qp_on(end, type) : rdma_create_srq(end->id, NULL, &(struct ibv_srq_init_attr){.attr = {2, 1, 0}}));
}

static void connect_from(struct end *end) { SHOW(with_parameters(rdma_connect, end, request_room(), true)); }

static void accept_on(struct end *end) { SHOW(with_parameters(rdma_accept, end, reply_room(), true)); }

static void reject(struct end *end)
{
    int room = is_datagram() ? 136 : 148, length = ONE_OF(0, 9, room, room + 1), is_about_options = !below(4);
    printf(" reject%s %s", is_about_options ? "_ece" : "", length > room ? "too_long" : "fits");
    SHOW((is_about_options ? rdma_reject_ece : rdma_reject)(end->id, private_pattern(), length));
}

static void establish(struct end *end)
{
    printf(" establish");
    SHOW(rdma_establish(end->id));
}

static void notify(struct end *end)
{
    int event = below(4) ? IBV_EVENT_COMM_EST : IBV_EVENT_SQ_DRAINED;
    printf(" notify %d", event);
    SHOW(rdma_notify(end->id, event));
}

static void disconnect(struct end *end)
{
    printf(" disconnect");
    SHOW(rdma_disconnect(end->id));
}

static void set_option(struct end *end)
{
    int option = below(5), value = below(2), is_byte = option == RDMA_OPTION_ID_TOS || option == RDMA_OPTION_ID_ACK_TIMEOUT;
    int size = below(8) ? (is_byte ? 1 : sizeof value) : 2;
    printf(" set_option %d=%d size=%d", option, value, size);
    SHOW(rdma_set_option(end->id, RDMA_OPTION_ID, option, &value, size));
}

static void init_qp_attr(struct end *end)
{
    struct ibv_qp_attr attr = {.qp_state = below(8) ? ONE_OF(IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS) : IBV_QPS_ERR};
    int mask = 0;
    printf(" init_qp_attr %s", state_name(attr.qp_state));
    if (SHOW(rdma_init_qp_attr(end->id, &attr, &mask))) {
        printf(" mask=%x", mask);
        show_attributes(end, &attr, mask);
    }
}

/* There and back, so that any event that the id has must follow it twice. */
static void migrate(struct end *end)
{
    printf(" migrate");
    SHOW(rdma_migrate_id(end->id, other(end)->channel) || rdma_migrate_id(end->id, end->channel));
}

static void use_group(struct end *end)
{
    struct sockaddr_in group = {.sin_family = AF_INET, .sin_addr.s_addr = inet_addr("239.1.2.3")};
    bool joins = below(4);
    printf(joins ? " join" : " leave");
    SHOW(joins ? rdma_join_multicast(end->id, ANY(&group), NULL) : rdma_leave_multicast(end->id, ANY(&group)));
}

static void use_vendor_options(struct end *end)
{
    struct ibv_ece ece = {.vendor_id = below(3), .options = 7};
    bool sets = below(2);
    printf(sets ? " set_local_ece %d" : " get_remote_ece", ece.vendor_id);
    if (SHOW((sets ? rdma_set_local_ece : rdma_get_remote_ece)(end->id, &ece)))
        printf(" %d,%d", ece.vendor_id, ece.options);
}

static void destroy_id(struct end *end)
{
    printf(" destroy_id");
    destroy(end);
}

static const struct {
    void (*make)(struct end *);
    /* librdmacm crashes if the id has none. */
    bool needs_device;
} calls[] = {
    {bind_address, false}, {listen_on, false}, {resolve_address, false}, {resolve_route, true}, {create_queue, true},
    {connect_from, true}, {accept_on, true}, {reject, false}, {establish, false}, {notify, false}, {disconnect, false},
    {set_option, false}, {init_qp_attr, false}, {migrate, false}, {use_group, false}, {use_vendor_options, false},
    {destroy_id, false},
};

/* A lookup has no connection to end, and its server does not hear of a client that leaves. */
static bool is_reachable(enum stage stage)
{
    return !is_datagram() || stage <= ACCEPTED || stage == ESTABLISHED || stage == REJECTED || stage == LISTENING;
}

void try_ids(void)
{
    enum stage stage;
    space = below(4) ? RDMA_PS_TCP : RDMA_PS_UDP;
    do
        stage = below(COUNT(stage_names));
    while (!is_reachable(stage));
    bool has_server = stage >= REQUESTED && stage != LISTENING;
    struct end *end = stage == LISTENING ? &listener : stage == WITHDRAWN || (has_server && below(2)) ? &server : &client;
    open_ends();
    client.wants_qp &= stage != REPLIED;
    printf(" %s %s %s qps=%d%d", is_datagram() ? "UDP" : "TCP", end->name, stage_names[stage], client.wants_qp, server.wants_qp);
    request(stage);
    if (has_server && stage != REQUESTED)
        answer(stage);

    int call;
    do
        call = below(COUNT(calls));
    while (calls[call].needs_device && !end->id->verbs);
    end_setup();
    printf(" then");
    calls[call].make(end);
    /* Taking a reply answers it, which must not race with what the call has sent. */
    if (stage == ACCEPTED)
        settle();
    take_events();
    show_events();
    show_end(&client);
    show_end(&server);
    show_end(&listener);
    close_ends();
}
