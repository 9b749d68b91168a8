/* The ids of one rdma_cm trial, and how their events and queue pairs are printed. */
#pragma once

#include <arpa/inet.h>
#include <rdma/rdma_verbs.h>

#include "trial.h"

/* One end of a connection. The listener shares the server's channel. */
struct end {
    const char *name;
    struct rdma_event_channel *channel;
    struct rdma_cm_id *id;
    /* Whether rdma_create_qp gives it a queue pair on the way. If not, it names `qpn`, as a program with its own does. */
    bool wants_qp;
    uint32_t qpn;
    char setup[1024], events[1024];
};

extern struct end client, server, listener;
extern enum rdma_port_space space;

/* An address of the device. */
struct sockaddr_in own_address(void);
struct end *other(const struct end *);
int create_qp_on(struct end *, enum ibv_qp_type);
/* With `may_be_wrong`, a depth or the private data may exceed its limit. */
struct rdma_conn_param any_parameters(const struct end *, int room, bool may_be_wrong);
const uint8_t *private_pattern(void);

void open_ends(void);
void close_ends(void);
/* Waits until the end has an event, and leaves it there. */
void await_event(const struct end *);
/* Takes the end's next event, which must be of this type. */
void expect(struct end *, enum rdma_cm_event_type);
/* Takes events until none has come for a while. */
void take_events(void);
/* Sets the events so far apart from those of the call that is on trial. */
void end_setup(void);
void show_events(void);
void show_attributes(const struct end *, const struct ibv_qp_attr *, int mask);
void show_end(const struct end *);
