/* The ids of one rdma_cm trial. Ports, addresses and queue pair numbers differ between machines, so each is printed by its role. */
#include <fcntl.h>
#include <ifaddrs.h>
#include <poll.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <time.h>
#include <unistd.h>

#include "ends.h"

enum { PATIENCE_MS = 10000 };

struct end client = {.name = "client"}, server = {.name = "server"}, listener = {.name = "listener"};
enum rdma_port_space space;
/* A request that came while the server had an id already. */
static struct rdma_cm_id *surplus;

struct sockaddr_in own_address(void)
{
    static struct sockaddr_in found;
    struct ifaddrs *all;
    if (found.sin_family)
        return found;
    NEED(!getifaddrs(&all));
    for (struct ifaddrs *entry = all; entry; entry = entry->ifa_next)
        if (entry->ifa_addr && entry->ifa_addr->sa_family == AF_INET && (!found.sin_family || strcmp(entry->ifa_name, "lo")))
            found = *(struct sockaddr_in *)entry->ifa_addr;
    freeifaddrs(all);
    return found;
}

struct end *other(const struct end *end) { return end == &client ? &server : &client; }

int create_qp_on(struct end *end, enum ibv_qp_type type)
{
    int outcome = rdma_create_qp(end->id, NULL, &(struct ibv_qp_init_attr){.cap = {2, 2, 1, 1}, .qp_type = type});
    if (!outcome)
        end->qpn = end->id->qp->qp_num;
    return outcome;
}

const uint8_t *private_pattern(void)
{
    static uint8_t bytes[255];
    for (size_t i = 0; i < sizeof bytes; i++)
        bytes[i] = i + 1;
    return bytes;
}

/* Soft-RoCE rounds a depth up to a power of two. */
static int any_depth(bool may_be_wrong) { return may_be_wrong && !below(12) ? 200 : ONE_OF(0, 1, 4, 16, RDMA_MAX_RESP_RES); }

struct rdma_conn_param any_parameters(const struct end *end, int room, bool may_be_wrong)
{
    struct rdma_conn_param given = {.private_data = private_pattern(), .qp_num = end->qpn};
    given.private_data_len = may_be_wrong && !below(6) ? room + 1 : ONE_OF(0, 9, room);
    given.responder_resources = any_depth(may_be_wrong);
    given.initiator_depth = any_depth(may_be_wrong);
    given.retry_count = ONE_OF(0, 3, 7, 9);
    given.rnr_retry_count = ONE_OF(0, 5, 7, 9);
    given.flow_control = below(2);
    given.srq = below(2);
    printf("(%s,%d,%d,%d,%d)", given.private_data_len > room ? "too_long" : "fits", given.responder_resources,
           given.initiator_depth, given.retry_count, given.rnr_retry_count);
    return given;
}

void open_ends(void)
{
    /* Linux refuses a queue pair number that a connection in timewait has, also one of an earlier run. */
    static uint32_t next_qpn;
    next_qpn = next_qpn ?: 0x400000 + time(NULL) % 256 * 0x8000;
    for (struct end **end = (struct end *[]){&client, &server, NULL}; *end; end++) {
        NEED(((*end)->channel = rdma_create_event_channel()));
        NEED(!fcntl((*end)->channel->fd, F_SETFL, O_NONBLOCK));
        (*end)->wants_qp = below(3);
        (*end)->qpn = next_qpn++;
    }
    listener.channel = server.channel;
    NEED(!rdma_create_id(client.channel, &client.id, NULL, space) && !rdma_create_id(listener.channel, &listener.id, NULL, space));
}

struct remains {
    struct rdma_cm_id *ids[4];
    struct rdma_event_channel *channels[2];
};

static atomic_int clearing;

static void *clear_away(void *argument)
{
    struct remains *remains = argument;
    for (size_t i = 0; i < COUNT(remains->ids); i++) {
        struct rdma_cm_id *id = remains->ids[i];
        if (id && id->qp)
            rdma_destroy_qp(id);
        if (id && id->srq)
            rdma_destroy_srq(id);
        NEED(!id || !rdma_destroy_id(id));
    }
    for (size_t i = 0; i < COUNT(remains->channels); i++)
        rdma_destroy_event_channel(remains->channels[i]);
    free(remains);
    clearing--;
    return NULL;
}

/* Now and then Linux 6.1 takes over a minute to destroy an id that has disconnected, so the next trial does not wait. */
void close_ends(void)
{
    pthread_t thread;
    struct remains *remains = malloc(sizeof *remains);
    NEED(remains);
    *remains = (struct remains){{client.id, server.id, surplus, listener.id}, {client.channel, server.channel}};
    client.id = server.id = surplus = listener.id = NULL;
    clearing++;
    NEED(!pthread_create(&thread, NULL, clear_away, remains) && !pthread_detach(thread));
}

void wait_for_clearing(void)
{
    while (clearing)
        usleep(1000);
}

__attribute__((format(printf, 2, 3))) static void add(struct end *end, const char *format, ...)
{
    size_t used = strlen(end->events);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(end->events + used, sizeof end->events - used, format, arguments);
    va_end(arguments);
}

static const char *role_of_qpn(const struct end *end, uint32_t qpn)
{
    return qpn == other(end)->qpn ? "peer" : !qpn ? "0" : qpn == 0xffffff ? "group" : "other";
}

/* Returns its type, or -1 if there is none. */
static int take_event(struct end *end)
{
    struct rdma_cm_event *event;
    if (rdma_get_cm_event(end->channel, &event)) {
        NEED(errno == EAGAIN);
        return -1;
    }
    int type = event->event;
    const struct rdma_conn_param *conn = &event->param.conn;
    /* When timewait ends is each implementation's choice. */
    if (type != RDMA_CM_EVENT_TIMEWAIT_EXIT) {
        size_t intact = 0;
        while (intact < conn->private_data_len && ((const uint8_t *)conn->private_data)[intact] == private_pattern()[intact])
            intact++;
        add(end, " %s(status=%d", rdma_event_str(type) + strlen("RDMA_CM_EVENT_"), event->status);
        if (conn->private_data_len)
            add(end, ",data=%zu/%d", intact, conn->private_data_len);
        if (space == RDMA_PS_UDP && event->param.ud.qp_num)
            add(end, ",qp=%s,qkey=%x", role_of_qpn(end, event->param.ud.qp_num), event->param.ud.qkey);
        if (space == RDMA_PS_TCP && conn->qp_num)
            add(end, ",qp=%s,depths=%d/%d,flow=%d,retry=%d,rnr=%d,srq=%d", role_of_qpn(end, conn->qp_num), conn->responder_resources,
                conn->initiator_depth, conn->flow_control, conn->retry_count, conn->rnr_retry_count, conn->srq);
        add(end, ")");
    }
    if (type == RDMA_CM_EVENT_CONNECT_REQUEST)
        *(server.id ? &surplus : &server.id) = event->id;
    NEED(!rdma_ack_cm_event(event));
    return type;
}

void await_event(const struct end *end) { NEED(poll(&(struct pollfd){end->channel->fd, POLLIN, 0}, 1, PATIENCE_MS) == 1); }

void expect(struct end *end, enum rdma_cm_event_type type)
{
    await_event(end);
    if (take_event(end) != (int)type)
        give_up(end->events);
}

void take_events(void)
{
    struct pollfd channels[] = {{client.channel->fd, POLLIN, 0}, {server.channel->fd, POLLIN, 0}};
    while (poll(channels, 2, settle_microseconds / 1000) > 0)
        take_event(channels[0].revents ? &client : &server);
}

void end_setup(void)
{
    for (struct end **end = (struct end *[]){&client, &server, NULL}; *end; end++) {
        strcpy((*end)->setup, (*end)->events);
        *(*end)->events = 0;
    }
}

void show_events(void)
{
    printf(" | setup: client%s server%s", client.setup, server.setup);
    printf(" | client events:%s | server events:%s", client.events, server.events);
    *client.events = *server.events = 0;
}

void show_attributes(const struct end *end, const struct ibv_qp_attr *attr, int mask)
{
#define SHOW(bit, member) (mask & IBV_QP_##bit ? printf(" " #member "=%d", attr->member) : 0)
    SHOW(ACCESS_FLAGS, qp_access_flags), SHOW(PKEY_INDEX, pkey_index), SHOW(PORT, port_num), SHOW(QKEY, qkey);
    SHOW(MAX_DEST_RD_ATOMIC, max_dest_rd_atomic), SHOW(MIN_RNR_TIMER, min_rnr_timer), SHOW(MAX_QP_RD_ATOMIC, max_rd_atomic);
    SHOW(TIMEOUT, timeout), SHOW(RETRY_CNT, retry_cnt), SHOW(RNR_RETRY, rnr_retry);
    if (mask & IBV_QP_DEST_QPN)
        printf(" dest=%s", role_of_qpn(end, attr->dest_qp_num));
    if (mask & IBV_QP_AV)
        printf(" path=%d,%d,%d,%d", attr->path_mtu, attr->ah_attr.is_global, attr->ah_attr.grh.hop_limit, attr->ah_attr.grh.traffic_class);
}

static void show_address(const char *name, const struct sockaddr_in *address)
{
    const char *ip = !address->sin_addr.s_addr ? "any" : address->sin_addr.s_addr == own_address().sin_addr.s_addr ? "own" : "other";
    printf(" %s=%s%s", name, address->sin_family ? ip : "none", address->sin_port ? "+port" : "");
}

void show_end(const struct end *end)
{
    const struct rdma_cm_id *id = end->id;
    if (!id)
        return;
    printf(" | %s id: device=%d pd=%d paths=%d", end->name, id->verbs ? id->port_num : 0, !!id->pd, id->route.num_paths);
    show_address("from", &id->route.addr.src_sin);
    show_address("to", &id->route.addr.dst_sin);
    if (!id->qp)
        return;
    struct ibv_qp_attr attr;
    int mask = 0;
    NEED(!ibv_query_qp(id->qp, &attr, (IBV_QP_DEST_QPN << 1) - 1, &(struct ibv_qp_init_attr){0}));
    for (enum ibv_qp_state state = IBV_QPS_INIT; state <= attr.qp_state && attr.qp_state <= IBV_QPS_RTS; state++)
        mask |= mask_for(id->qp->qp_type, state);
    printf(" | %s qp: %s", end->name, state_name(attr.qp_state));
    show_attributes(end, &attr, mask);
}
