/* Ids at each step of a connection, and the events that lead there. */
#pragma once

#include <arpa/inet.h>
#include <poll.h>
#include <rdma/rdma_cma.h>
#include <rdma/rdma_verbs.h>

#include "runner.h"

/* A call that returns -1 and replaces a stale errno. */
#define FAILS(call, expected) \
    do { \
        errno = EDOM; \
        EQUAL(call, -1); \
        EQUAL(errno, expected); \
    } while (0)
#define EVENT(name) RDMA_CM_EVENT_##name
#define DATA(length) (&(struct rdma_conn_param){.private_data = pattern(), .private_data_len = (length)})

enum { PORT = 7471 };
typedef struct rdma_cm_id Id;

/* In rig.c. */
struct ibv_context *open_device(void);

static inline const uint8_t *pattern(void)
{
    static uint8_t bytes[255];
    for (size_t i = 0; i < sizeof bytes; i++)
        bytes[i] = i + 1;
    return bytes;
}

static inline struct sockaddr *address(const char *ip, int port)
{
    struct sockaddr_in6 *six = calloc(1, sizeof *six);
    struct sockaddr_in *four = (void *)six;
    six->sin6_family = strchr(ip, ':') ? AF_INET6 : AF_INET;
    six->sin6_port = htons(port);
    EQUAL(inet_pton(six->sin6_family, ip, strchr(ip, ':') ? (void *)&six->sin6_addr : &four->sin_addr), 1);
    return (void *)six;
}

static inline bool is_readable(struct rdma_event_channel *channel, int milliseconds)
{
    return poll(&(struct pollfd){channel->fd, POLLIN}, 1, milliseconds) == 1;
}

static inline struct rdma_cm_event *take(Id *id, enum rdma_cm_event_type type)
{
    struct rdma_cm_event *event;
    doing("waiting for %s", rdma_event_str(type));
    CHECK(is_readable(id->channel, 20000));
    OK(rdma_get_cm_event(id->channel, &event));
    EQUAL(event->event, type);
    return event;
}

static inline Id *acknowledged(struct rdma_cm_event *event)
{
    Id *id = event->id;
    OK(rdma_ack_cm_event(event));
    return id;
}

static inline Id *expect(Id *id, enum rdma_cm_event_type type) { return acknowledged(take(id, type)); }

static inline void expect_status(Id *id, enum rdma_cm_event_type type, int status)
{
    struct rdma_cm_event *event = take(id, type);
    EQUAL(event->status, status);
    acknowledged(event);
}

/* The whole field arrives: what was sent, then zeros. */
static inline Id *expect_data(Id *id, enum rdma_cm_event_type type, int status, int sent, int field)
{
    struct rdma_cm_event *event = take(id, type);
    EQUAL(event->status, status);
    EQUAL(event->param.conn.private_data_len, field);
    for (int i = 0; i < field; i++)
        EQUAL(((const uint8_t *)event->param.conn.private_data)[i], i < sent ? pattern()[i] : 0);
    return acknowledged(event);
}

static inline Id *new_id(enum rdma_port_space space)
{
    Id *id;
    struct rdma_event_channel *channel = rdma_create_event_channel();
    CHECK(channel);
    OK(rdma_create_id(channel, &id, NULL, space));
    return id;
}

static inline Id *listening_at(enum rdma_port_space space, const char *ip, int backlog)
{
    Id *id = new_id(space);
    OK(rdma_bind_addr(id, address(ip, PORT)));
    OK(rdma_listen(id, backlog));
    return id;
}

static inline Id *listening(enum rdma_port_space space) { return listening_at(space, "127.0.0.1", 0); }

static inline struct ibv_qp_init_attr shape(const Id *id)
{
    return (struct ibv_qp_init_attr){.cap = {4, 4, 1, 1}, .qp_type = id->qp_type, .sq_sig_all = 1};
}

static inline Id *with_qp(Id *id)
{
    struct ibv_qp_init_attr init = shape(id);
    OK(rdma_create_qp(id, NULL, &init));
    return id;
}

static inline Id *routed(enum rdma_port_space space)
{
    Id *id = new_id(space);
    OK(rdma_resolve_addr(id, NULL, address("127.0.0.1", PORT), 1000));
    OK(rdma_resolve_route(expect(id, EVENT(ADDR_RESOLVED)), 1000));
    return expect(id, EVENT(ROUTE_RESOLVED));
}

static inline Id *connecting(enum rdma_port_space space)
{
    Id *id = with_qp(routed(space));
    OK(rdma_connect(id, NULL));
    return id;
}

static inline Id *accepted(Id *listener)
{
    Id *id = with_qp(expect(listener, EVENT(CONNECT_REQUEST)));
    OK(rdma_accept(id, NULL));
    return id;
}

/* After `split`. The target listens. Returns this process's end. */
static inline Id *connect_both(void)
{
    Id *listener = initiator ? NULL : listening(RDMA_PS_TCP);
    meet();
    return expect(initiator ? connecting(RDMA_PS_TCP) : accepted(listener), EVENT(ESTABLISHED));
}

static inline void carry_a_message(Id *from, Id *to)
{
    char sent[8] = "message", received[8] = "";
    struct ibv_mr *source = rdma_reg_msgs(from, sent, 8), *sink = rdma_reg_msgs(to, received, 8);
    struct ibv_wc wc;
    OK(rdma_post_recv(to, NULL, received, 8, sink));
    OK(rdma_post_send(from, NULL, sent, 8, source, 0));
    CHECK(rdma_get_send_comp(from, &wc) == 1 && wc.status == IBV_WC_SUCCESS);
    CHECK(rdma_get_recv_comp(to, &wc) == 1 && wc.status == IBV_WC_SUCCESS);
    OK(strcmp(sent, received));
}
