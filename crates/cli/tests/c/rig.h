/* One end of a connection, and short ways to post to it and to check its completions. */
#pragma once

#include <infiniband/verbs.h>

#include "runner.h"

enum {
    REMOTE_ACCESS = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC,
    FULL_ACCESS = IBV_ACCESS_LOCAL_WRITE | REMOTE_ACCESS,
    RC_INIT_MASK = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
    RC_RTR_MASK = IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                  IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
    RC_RTS_MASK = IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
                  IBV_QP_MAX_QP_RD_ATOMIC,
    GID_INDEX = 1,
    QKEY = 0x1234,
    MAX_SGE = 4,
    MAX_INLINE = 128,
    /* What a buffer holds where nothing was written. */
    BLANK = 0xee,
};

struct options {
    /* The device's place in the list, and its port. */
    int device, port;
    enum ibv_qp_type type;
    /* The buffer, or NULL to take it from the heap. */
    void *memory;
    size_t size;
    int mr_access, qp_access;
    int depth, cq_size, max_inline;
    enum ibv_mtu mtu;
    int timeout, retry_cnt, rnr_retry, min_rnr_timer;
    uint32_t sq_psn, rq_psn;
    /* Post through `ibv_wr_*` and poll through the extended CQ. */
    bool extended;
    bool channel;
    /* Sends and receives complete on the same queue. */
    bool one_cq;
    /* Take receives from a shared queue of this depth, which siblings share. */
    int srq_depth;
    /* `send_ops_flags` beyond the usual ones. */
    uint64_t more_operations;
};

/* Options that work, with the given ones replaced. The PSNs wrap after a few packets. */
#define WITH(...) \
    ((struct options){.type = IBV_QPT_RC, .size = 1 << 16, .mr_access = FULL_ACCESS, .qp_access = REMOTE_ACCESS, \
                      .depth = 64, .cq_size = 256, .mtu = IBV_MTU_1024, .timeout = 14, .retry_cnt = 7, .rnr_retry = 7, \
                      .min_rnr_timer = 12, .sq_psn = 0xfffff0, .rq_psn = 0xfffff0, .port = 1, \
                      .max_inline = MAX_INLINE, __VA_ARGS__})

struct address {
    union ibv_gid gid;
    uint64_t buffer;
    uint32_t qpn, rkey, lkey;
    /* Zero except on InfiniBand, where the only GID has index 0. */
    uint16_t lid;
};

struct end {
    struct options options;
    struct ibv_context *context;
    struct ibv_pd *pd;
    struct ibv_comp_channel *channel;
    struct ibv_cq *send_cq, *recv_cq;
    struct ibv_srq *srq;
    struct ibv_qp *qp;
    /* As granted. */
    struct ibv_qp_cap cap;
    struct ibv_mr *mr;
    uint8_t *buffer;
    struct address self, peer;
};

struct ibv_context *open_device(void);
struct ibv_context *open_device_at(int index);
/* An end in RESET, whose peer is itself. */
struct end *open_end(struct options);
/* An end in RESET that shares the domain and the buffer of `first`. */
struct end *open_sibling(const struct end *first);
void close_end(struct end *);
void exchange_addresses(struct end *);
/* Every attribute that any transition towards `state` may need. */
struct ibv_qp_attr attributes(const struct end *, enum ibv_qp_state state);
void move_to(struct end *, enum ibv_qp_state state);
void bring_up(struct end *);
/* Exchanges addresses with the other process, and returns when both ends are in RTS. */
struct end *join(struct end *);
/* Splits, then opens and joins an end in each process. */
struct end *connected_pair(struct options);
enum ibv_qp_state state_of(const struct end *);

/* A request with its scatter list. */
struct request {
    struct ibv_send_wr wr;
    struct ibv_sge sge[MAX_SGE];
};

struct ibv_sge span(const struct end *, size_t offset, size_t length);
/* Makes a signalled request between the same offset of both buffers. Its id is the offset; an atomic's operand is 1. */
void prepare(struct request *, const struct end *, enum ibv_wr_opcode, size_t offset, size_t length);
struct ibv_ah *handle_for(const struct end *, union ibv_gid);
/* Makes a prepared request a datagram to that queue pair, with the usual Q_Key. */
void aim_datagram(struct request *, struct ibv_ah *, uint32_t qpn);
int post(struct end *, struct ibv_send_wr *);
void start(struct end *, enum ibv_wr_opcode, size_t offset, size_t length);
/* Starts a request and waits for it to succeed. */
void perform(struct end *, enum ibv_wr_opcode, size_t offset, size_t length);
void receive_list(struct end *, uint64_t id, struct ibv_sge *, int count);
/* Posts a receive whose id is its offset, to the shared queue if there is one. */
void receive(struct end *, size_t offset, size_t length);

struct ibv_wc next_completion(struct end *, struct ibv_cq *);
#define COMPLETION(end, cq, expected) \
    ({ \
        struct ibv_wc wc_ = next_completion(end, (end)->cq); \
        EQUAL(wc_.status, expected); \
        EQUAL(wc_.qp_num, (end)->qp->qp_num); \
        wc_; \
    })
#define SENT(end, expected) COMPLETION(end, send_cq, expected)
#define RECEIVED(end, expected) COMPLETION(end, recv_cq, expected)
/* Polls with no pause, so that the library sees a thread that is always there. */
struct ibv_wc spin_for_completion(struct ibv_cq *);
bool is_empty(struct ibv_cq *);
/* A thread's body, which polls a CQ that must stay empty. */
void *poll_for_ever(void *cq);
bool is_readable(int fd);
/* Waits for an asynchronous event of this type, and acknowledges it. */
struct ibv_async_event expect_event(struct end *, enum ibv_event_type);

/* Bytes that depend on the seed and on their position. */
void fill(void *memory, size_t length, uint32_t seed);
void check_filled(const void *memory, size_t length, uint32_t seed);
void check_blank(const void *memory, size_t length);
/* As `fill` and `check_filled`, for aligned words, and quick enough to keep up with a stream. */
void stamp(void *memory, size_t length, uint32_t seed);
void check_stamped(const void *memory, size_t length, uint32_t seed);
