#include "rig.h"

#include <poll.h>

struct ibv_context *open_device_at(int index)
{
    int count;
    struct ibv_device **devices = ibv_get_device_list(&count);
    CHECK(devices && index < count);
    struct ibv_context *context = ibv_open_device(devices[index]);
    CHECK(context);
    ibv_free_device_list(devices);
    return context;
}

struct ibv_context *open_device(void)
{
    return open_device_at(0);
}

static struct ibv_cq *create_cq(struct end *e)
{
    struct ibv_cq_init_attr_ex attr = {
        .cqe = e->options.cq_size, .cq_context = e, .channel = e->channel,
        .wc_flags = IBV_WC_EX_WITH_BYTE_LEN | IBV_WC_EX_WITH_IMM | IBV_WC_EX_WITH_QP_NUM};
    struct ibv_cq *cq = e->options.extended ? ibv_cq_ex_to_cq(ibv_create_cq_ex(e->context, &attr))
                                            : ibv_create_cq(e->context, attr.cqe, e, e->channel, 0);
    CHECK(cq);
    return cq;
}

static void create_queues(struct end *e)
{
    e->send_cq = create_cq(e);
    e->recv_cq = e->options.one_cq ? e->send_cq : create_cq(e);
    struct ibv_qp_init_attr_ex attr = {
        .send_cq = e->send_cq,
        .recv_cq = e->recv_cq,
        .srq = e->srq,
        .cap = {e->options.depth, e->options.depth, MAX_SGE, MAX_SGE, e->options.max_inline},
        .qp_type = e->options.type,
        .comp_mask = IBV_QP_INIT_ATTR_PD,
        .pd = e->pd,
    };
    if (e->options.extended) {
        attr.comp_mask |= IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
        attr.send_ops_flags = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM | IBV_QP_EX_WITH_RDMA_WRITE |
                              IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM | IBV_QP_EX_WITH_RDMA_READ |
                              IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD |
                              e->options.more_operations;
    }
    CHECK(e->qp = ibv_create_qp_ex(e->context, &attr));
    e->cap = attr.cap;
    e->self.qpn = e->qp->qp_num;
    e->peer = e->self;
}

struct end *open_end(struct options options)
{
    struct end *e = calloc(1, sizeof *e);
    e->options = options;
    e->context = open_device_at(options.device);
    CHECK(e->pd = ibv_alloc_pd(e->context));
    if (options.channel)
        CHECK(e->channel = ibv_create_comp_channel(e->context));
    CHECK(e->buffer = options.memory ?: malloc(options.size));
    memset(e->buffer, BLANK, options.size);
    CHECK(e->mr = ibv_reg_mr(e->pd, e->buffer, options.size, options.mr_access));
    e->self = (struct address){.buffer = (uintptr_t)e->buffer, .rkey = e->mr->rkey, .lkey = e->mr->lkey};
    struct ibv_port_attr port;
    OK(ibv_query_port(e->context, options.port, &port));
    e->self.lid = port.lid;
    OK(ibv_query_gid(e->context, options.port, port.lid ? 0 : GID_INDEX, &e->self.gid));
    if (options.srq_depth)
        CHECK(e->srq = ibv_create_srq(e->pd, &(struct ibv_srq_init_attr){.attr = {options.srq_depth, MAX_SGE}}));
    create_queues(e);
    return e;
}

struct end *open_sibling(const struct end *first)
{
    struct end *e = malloc(sizeof *e);
    *e = *first;
    create_queues(e);
    return e;
}

void close_end(struct end *e)
{
    OK(ibv_destroy_qp(e->qp));
    if (e->srq)
        OK(ibv_destroy_srq(e->srq));
    OK(ibv_destroy_cq(e->send_cq));
    if (!e->options.one_cq)
        OK(ibv_destroy_cq(e->recv_cq));
    if (e->channel)
        OK(ibv_destroy_comp_channel(e->channel));
    if (e->mr)
        OK(ibv_dereg_mr(e->mr));
    OK(ibv_dealloc_pd(e->pd));
    OK(ibv_close_device(e->context));
    if (!e->options.memory)
        free(e->buffer);
    free(e);
}

void exchange_addresses(struct end *e)
{
    tell(&e->self, sizeof e->self);
    hear(&e->peer, sizeof e->peer);
}

struct ibv_qp_attr attributes(const struct end *e, enum ibv_qp_state state)
{
    const struct options *o = &e->options;
    return (struct ibv_qp_attr){
        .qp_state = state, .port_num = o->port, .qp_access_flags = o->qp_access, .qkey = QKEY, .path_mtu = o->mtu,
        .ah_attr = {.is_global = 1, .port_num = o->port, .dlid = e->peer.lid,
                    .grh = {.dgid = e->peer.gid, .sgid_index = e->self.lid ? 0 : GID_INDEX, .hop_limit = 1}},
        .dest_qp_num = e->peer.qpn, .rq_psn = o->rq_psn, .sq_psn = o->sq_psn, .max_dest_rd_atomic = 4, .max_rd_atomic = 4,
        .min_rnr_timer = o->min_rnr_timer, .timeout = o->timeout, .retry_cnt = o->retry_cnt, .rnr_retry = o->rnr_retry};
}

void move_to(struct end *e, enum ibv_qp_state state)
{
    static const int rc[IBV_QPS_ERR + 1] = {0, RC_INIT_MASK, RC_RTR_MASK, RC_RTS_MASK};
    static const int ud[IBV_QPS_ERR + 1] = {0, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY, 0, IBV_QP_SQ_PSN};
    static const int uc[IBV_QPS_ERR + 1] = {
        0, RC_INIT_MASK, RC_RTR_MASK & ~(IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER), IBV_QP_SQ_PSN};
    static const int xrc_send[IBV_QPS_ERR + 1] = {
        0, RC_INIT_MASK, RC_RTR_MASK & ~(IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER), RC_RTS_MASK};
    static const int xrc_receive[IBV_QPS_ERR + 1] = {0, RC_INIT_MASK, RC_RTR_MASK, IBV_QP_TIMEOUT | IBV_QP_SQ_PSN};
    static const int *const masks[] = {[IBV_QPT_RC] = rc, [IBV_QPT_UC] = uc, [IBV_QPT_UD] = ud,
                                       [IBV_QPT_XRC_SEND] = xrc_send, [IBV_QPT_XRC_RECV] = xrc_receive};
    struct ibv_qp_attr attr = attributes(e, state);
    OK(ibv_modify_qp(e->qp, &attr, IBV_QP_STATE | masks[e->qp->qp_type][state]));
}

void bring_up(struct end *e)
{
    move_to(e, IBV_QPS_INIT);
    move_to(e, IBV_QPS_RTR);
    move_to(e, IBV_QPS_RTS);
}

struct end *join(struct end *e)
{
    exchange_addresses(e);
    bring_up(e);
    meet();
    return e;
}

struct end *connected_pair(struct options options)
{
    split();
    return join(open_end(options));
}

enum ibv_qp_state state_of(const struct end *e)
{
    struct ibv_qp_attr attr;
    struct ibv_qp_init_attr init;
    OK(ibv_query_qp(e->qp, &attr, IBV_QP_STATE, &init));
    return attr.qp_state;
}

struct ibv_sge span(const struct end *e, size_t offset, size_t length)
{
    return (struct ibv_sge){(uintptr_t)e->buffer + offset, length, e->self.lkey};
}

void prepare(struct request *r, const struct end *e, enum ibv_wr_opcode opcode, size_t offset, size_t length)
{
    r->sge[0] = span(e, offset, length);
    r->wr = (struct ibv_send_wr){
        .wr_id = offset, .sg_list = r->sge, .num_sge = length > 0, .opcode = opcode, .send_flags = IBV_SEND_SIGNALED};
    if (opcode == IBV_WR_ATOMIC_FETCH_AND_ADD || opcode == IBV_WR_ATOMIC_CMP_AND_SWP) {
        r->wr.wr.atomic.remote_addr = e->peer.buffer + offset;
        r->wr.wr.atomic.rkey = e->peer.rkey;
        r->wr.wr.atomic.compare_add = 1;
    } else {
        r->wr.wr.rdma.remote_addr = e->peer.buffer + offset;
        r->wr.wr.rdma.rkey = e->peer.rkey;
    }
}

static void build_operation(struct ibv_qp_ex *qp, const struct ibv_send_wr *wr)
{
    __auto_type rdma = wr->wr.rdma;
    __auto_type atomic = wr->wr.atomic;
    switch (wr->opcode) {
    case IBV_WR_SEND: return ibv_wr_send(qp);
    case IBV_WR_SEND_WITH_IMM: return ibv_wr_send_imm(qp, wr->imm_data);
    case IBV_WR_RDMA_WRITE: return ibv_wr_rdma_write(qp, rdma.rkey, rdma.remote_addr);
    case IBV_WR_RDMA_WRITE_WITH_IMM: return ibv_wr_rdma_write_imm(qp, rdma.rkey, rdma.remote_addr, wr->imm_data);
    case IBV_WR_RDMA_READ: return ibv_wr_rdma_read(qp, rdma.rkey, rdma.remote_addr);
    case IBV_WR_ATOMIC_FETCH_AND_ADD:
        return ibv_wr_atomic_fetch_add(qp, atomic.rkey, atomic.remote_addr, atomic.compare_add);
    case IBV_WR_ATOMIC_CMP_AND_SWP:
        return ibv_wr_atomic_cmp_swp(qp, atomic.rkey, atomic.remote_addr, atomic.compare_add, atomic.swap);
    default: FAIL("the rig cannot build opcode %d", wr->opcode);
    }
}

static void build_data(struct ibv_qp_ex *qp, const struct ibv_send_wr *wr)
{
    struct ibv_data_buf pieces[MAX_SGE];
    for (int i = 0; i < wr->num_sge; i++)
        pieces[i] = (struct ibv_data_buf){(void *)wr->sg_list[i].addr, wr->sg_list[i].length};
    bool is_inline = wr->send_flags & IBV_SEND_INLINE;
    if (is_inline && wr->num_sge == 1)
        ibv_wr_set_inline_data(qp, pieces[0].addr, pieces[0].length);
    else if (is_inline)
        ibv_wr_set_inline_data_list(qp, wr->num_sge, pieces);
    else if (wr->num_sge == 1)
        ibv_wr_set_sge(qp, wr->sg_list->lkey, wr->sg_list->addr, wr->sg_list->length);
    else
        ibv_wr_set_sge_list(qp, wr->num_sge, wr->sg_list);
}

struct ibv_ah *handle_for(const struct end *e, union ibv_gid gid)
{
    struct ibv_ah_attr attr = attributes(e, IBV_QPS_RTR).ah_attr;
    attr.grh.dgid = gid;
    return ibv_create_ah(e->pd, &attr) ?: (FAIL("no address handle"), NULL);
}

void aim_datagram(struct request *r, struct ibv_ah *ah, uint32_t qpn)
{
    r->wr.wr.ud = (typeof(r->wr.wr.ud)){ah, qpn, QKEY};
}

int post(struct end *e, struct ibv_send_wr *wr)
{
    struct ibv_send_wr *bad;
    if (!e->options.extended)
        return ibv_post_send(e->qp, wr, &bad);
    struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(e->qp);
    CHECK(qp);
    ibv_wr_start(qp);
    for (; wr; wr = wr->next) {
        qp->wr_id = wr->wr_id;
        qp->wr_flags = wr->send_flags & ~IBV_SEND_INLINE;
        build_operation(qp, wr);
        build_data(qp, wr);
    }
    return ibv_wr_complete(qp);
}

void start(struct end *e, enum ibv_wr_opcode opcode, size_t offset, size_t length)
{
    struct request r;
    prepare(&r, e, opcode, offset, length);
    OK(post(e, &r.wr));
}

void perform(struct end *e, enum ibv_wr_opcode opcode, size_t offset, size_t length)
{
    start(e, opcode, offset, length);
    EQUAL(SENT(e, IBV_WC_SUCCESS).wr_id, offset);
}

void receive_list(struct end *e, uint64_t id, struct ibv_sge *list, int count)
{
    struct ibv_recv_wr wr = {.wr_id = id, .sg_list = list, .num_sge = count}, *bad;
    OK(e->srq ? ibv_post_srq_recv(e->srq, &wr, &bad) : ibv_post_recv(e->qp, &wr, &bad));
}

void receive(struct end *e, size_t offset, size_t length)
{
    struct ibv_sge sge = span(e, offset, length);
    receive_list(e, offset, &sge, 1);
}

static int poll_extended(struct ibv_cq_ex *cq, struct ibv_wc *wc)
{
    int result = ibv_start_poll(cq, &(struct ibv_poll_cq_attr){0});
    if (result == ENOENT)
        return 0;
    OK(result);
    *wc = (struct ibv_wc){.wr_id = cq->wr_id, .status = cq->status, .opcode = ibv_wc_read_opcode(cq),
                          .byte_len = ibv_wc_read_byte_len(cq), .imm_data = ibv_wc_read_imm_data(cq),
                          .qp_num = ibv_wc_read_qp_num(cq), .wc_flags = ibv_wc_read_wc_flags(cq)};
    ibv_end_poll(cq);
    return 1;
}

struct ibv_wc next_completion(struct end *e, struct ibv_cq *cq)
{
    struct ibv_wc wc;
    int count;
    WAIT_UNTIL(count = e->options.extended ? poll_extended((struct ibv_cq_ex *)cq, &wc) : ibv_poll_cq(cq, 1, &wc));
    EQUAL(count, 1);
    return wc;
}

struct ibv_wc spin_for_completion(struct ibv_cq *cq)
{
    struct ibv_wc wc;
    int count;
    for (double deadline = now() + 20; !(count = ibv_poll_cq(cq, 1, &wc));)
        if (now() > deadline)
            FAIL("timed out waiting for a completion");
    EQUAL(count, 1);
    return wc;
}

bool is_empty(struct ibv_cq *cq)
{
    return ibv_poll_cq(cq, 1, &(struct ibv_wc){0}) == 0;
}

void *poll_for_ever(void *cq)
{
    for (;;)
        CHECK(is_empty(cq));
}

bool is_readable(int fd)
{
    return poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, 0) == 1;
}

struct ibv_async_event expect_event(struct end *e, enum ibv_event_type type)
{
    struct ibv_async_event event;
    WAIT_UNTIL(is_readable(e->context->async_fd));
    OK(ibv_get_async_event(e->context, &event));
    EQUAL(event.event_type, type);
    ibv_ack_async_event(&event);
    return event;
}

static uint8_t pattern(uint32_t seed, size_t position)
{
    uint64_t mixed = ((uint64_t)seed << 32 | position) * 0x9e3779b97f4a7c15;
    uint8_t byte = (mixed ^ mixed >> 29) * 0xbf58476d1ce4e5b9 >> 56;
    return byte == BLANK ? 0 : byte;
}

void fill(void *memory, size_t length, uint32_t seed)
{
    for (size_t i = 0; i < length; i++)
        ((uint8_t *)memory)[i] = pattern(seed, i);
}

void check_filled(const void *memory, size_t length, uint32_t seed)
{
    for (size_t i = 0; i < length; i++)
        if (((const uint8_t *)memory)[i] != pattern(seed, i))
            FAIL("byte %zu of %zu is %#x, not %#x", i, length, ((const uint8_t *)memory)[i], pattern(seed, i));
}

void check_blank(const void *memory, size_t length)
{
    for (size_t i = 0; i < length; i++)
        if (((const uint8_t *)memory)[i] != BLANK)
            FAIL("byte %zu of %zu was overwritten with %#x", i, length, ((const uint8_t *)memory)[i]);
}

void stamp(void *memory, size_t length, uint32_t seed)
{
    uint64_t *words = memory;
    for (size_t i = 0; i < length / sizeof *words; i++)
        words[i] = (uint64_t)seed << 32 | i;
}

void check_stamped(const void *memory, size_t length, uint32_t seed)
{
    const uint64_t *words = memory;
    for (size_t i = 0; i < length / sizeof *words; i++)
        if (words[i] != ((uint64_t)seed << 32 | i))
            FAIL("word %zu of message %u is word %u of message %lu", i, seed, (uint32_t)words[i], words[i] >> 32);
}
