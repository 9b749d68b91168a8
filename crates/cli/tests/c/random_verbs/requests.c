/* Posts one chain of requests between two queue pairs. One request may hold a mistake, and a valid one follows it. */
#include "trial.h"

/* Each request has a slot to itself in the source, in the target and among the receive buffers. */
enum { MOST_REQUESTS = 5, SLOT = 8192, BYTES = (MOST_REQUESTS + 1) * SLOT, MOST_SGE = 3, INLINE = 64, GRH = 40 };
enum { RC = 1 << IBV_QPT_RC, UC = 1 << IBV_QPT_UC, UD = 1 << IBV_QPT_UD };
/* Sets of opcodes. */
enum {
    SENDS = 1 << IBV_WR_SEND | 1 << IBV_WR_SEND_WITH_IMM,
    WRITES = 1 << IBV_WR_RDMA_WRITE | 1 << IBV_WR_RDMA_WRITE_WITH_IMM,
    READS = 1 << IBV_WR_RDMA_READ,
    ATOMICS = 1 << IBV_WR_ATOMIC_CMP_AND_SWP | 1 << IBV_WR_ATOMIC_FETCH_AND_ADD,
    INVALIDATING = 1 << IBV_WR_SEND_WITH_INV,
    REMOTE = WRITES | READS | ATOMICS,
    CONSUMING = SENDS | INVALIDATING | 1 << IBV_WR_RDMA_WRITE_WITH_IMM,
    ANY = SENDS | REMOTE,
};

/* Each variant of a request, with the types and opcodes that can have it. The first few are valid. */
#define VARIANTS(X) \
    X(plain, RC | UC | UD, ANY) \
    X(empty_with_unknown_rkey, RC | UC, WRITES | READS) \
    X(through_window_1, RC | UC, REMOTE) \
    X(through_window_2, RC | UC, REMOTE) \
    X(invalidates_window, RC, INVALIDATING) \
    X(unknown_lkey, RC | UC | UD, ANY) \
    X(past_local_region, RC | UC | UD, ANY) \
    X(local_region_of_other_pd, RC | UC | UD, ANY) \
    X(local_region_read_only, RC, READS | ATOMICS) \
    X(unknown_rkey, RC | UC, REMOTE) \
    X(past_remote_region, RC | UC, REMOTE) \
    X(remote_region_of_other_pd, RC | UC, REMOTE) \
    X(remote_region_lacks_access, RC | UC, REMOTE) \
    X(remote_qp_lacks_access, RC | UC, REMOTE) \
    X(remote_region_deregistered, RC | UC, REMOTE) \
    X(misaligned, RC, ATOMICS) \
    X(no_receive, RC | UC | UD, CONSUMING & ~INVALIDATING) \
    X(short_receive, RC | UC | UD, SENDS) \
    X(receive_with_unknown_lkey, RC | UC | UD, SENDS) \
    X(receive_read_only, RC | UC | UD, SENDS) \
    X(above_mtu, UD, SENDS) \
    X(wrong_qkey, UD, SENDS) \
    X(opcode_of_other_type, UC | UD, READS | ATOMICS) \
    X(too_many_entries, RC | UC | UD, SENDS | WRITES) \
    X(too_much_inline, RC | UC | UD, SENDS | WRITES) \
    X(invalidates_unknown_rkey, RC, INVALIDATING) \
    X(past_window, RC | UC, REMOTE) \
    X(window_lacks_access, RC | UC, REMOTE) \
    X(window_invalidated, RC | UC, REMOTE) \
    X(window_1_of_length_0, RC | UC, REMOTE) \
    X(window_2_of_length_0, RC | UC, WRITES) \
    X(window_bound_twice, RC | UC, WRITES) \
    X(window_past_region, RC | UC, WRITES) \
    X(window_on_region_without_bind, RC | UC, WRITES)

#define AS_CONSTANT(name, types, opcodes) name,
#define AS_ROW(name, types, opcodes) {#name, types, opcodes},
enum variant { VARIANTS(AS_CONSTANT) };
static const struct { const char *name; int types, opcodes; } variants[] = {VARIANTS(AS_ROW)};

static const char *const opcode_names[] = {"write", "write_imm", "send", "send_imm", "read", "cmp_swap", "fetch_add",
                                           [IBV_WR_SEND_WITH_INV] = "send_inv"};
static const char *const status_names[] = {
    "SUCCESS", "LOC_LEN_ERR", "LOC_QP_OP_ERR", "LOC_EEC_OP_ERR", "LOC_PROT_ERR", "WR_FLUSH_ERR", "MW_BIND_ERR", "BAD_RESP_ERR",
    "LOC_ACCESS_ERR", "REM_INV_REQ_ERR", "REM_ACCESS_ERR", "REM_OP_ERR", "RETRY_EXC_ERR", "RNR_RETRY_EXC_ERR"};

static const char *event_name(enum ibv_event_type type)
{
    switch (type) {
    case IBV_EVENT_QP_REQ_ERR: return "QP_REQ_ERR";
    case IBV_EVENT_QP_ACCESS_ERR: return "QP_ACCESS_ERR";
    case IBV_EVENT_QP_LAST_WQE_REACHED: return "QP_LAST_WQE_REACHED";
    default: return ibv_event_type_str(type);
    }
}

static _Alignas(4096) uint8_t source[BYTES], target[BYTES], buffers[BYTES];

static struct trial {
    enum ibv_qp_type type;
    struct ibv_pd *pd, *other_pd;
    /* For the requester's sends, the responder's receives, and the responder's binds. */
    struct ibv_cq *sent, *received, *bound;
    struct ibv_srq *srq;
    struct ibv_qp *requester, *responder;
    struct ibv_ah *ah;
    struct ibv_mr *source, *target, *buffers, *special;
    struct ibv_mw *window;
    struct ibv_qp_cap cap;
    int receives;
    /* How often to let the device settle before a completion counts as missing. */
    int patience;
    struct ibv_send_wr wr[MOST_REQUESTS];
    struct ibv_sge sge[MOST_REQUESTS][64];
} t;

static bool is_in(int set, int member) { return set >> member & 1; }

static int member_of(int set)
{
    for (;;) {
        int candidate = below(16);
        if (is_in(set, candidate))
            return candidate;
    }
}

static int opcodes_of_type(void) { return t.type == IBV_QPT_RC ? ANY : t.type == IBV_QPT_UC ? SENDS | WRITES : SENDS; }

static struct ibv_mr *region(struct ibv_pd *pd, void *start, size_t length, int access)
{
    struct ibv_mr *mr = ibv_reg_mr(pd, start, length, access);
    NEED(mr);
    return mr;
}

static struct ibv_qp *create_qp(struct ibv_cq *send_cq, struct ibv_srq *srq)
{
    struct ibv_qp_init_attr init = {.send_cq = send_cq, .recv_cq = t.received, .srq = srq, .qp_type = t.type,
                                    .cap = {8, 8, MOST_SGE, MOST_SGE, INLINE}};
    struct ibv_qp *qp = ibv_create_qp(t.pd, &init);
    NEED(qp);
    t.cap = init.cap;
    return qp;
}

static void bring_up(struct ibv_qp *qp, struct ibv_qp *peer, enum ibv_mtu mtu, int access)
{
    for (enum ibv_qp_state state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++) {
        struct ibv_qp_attr attr = attributes(state, peer->qp_num);
        attr.path_mtu = mtu;
        attr.qp_access_flags = access;
        NEED(!ibv_modify_qp(qp, &attr, mask_for(t.type, state)));
    }
}

static void set_up(enum variant variant)
{
    for (int i = 0; i < BYTES; i += 4)
        *(uint32_t *)(target + i) = ~(*(uint32_t *)(source + i) = i * 2654435761u);
    memset(buffers, 0, BYTES);
    NEED((t.pd = ibv_alloc_pd(context)) && (t.other_pd = ibv_alloc_pd(context)));
    for (struct ibv_cq ***cq = (struct ibv_cq **[]){&t.sent, &t.received, &t.bound, NULL}; *cq; cq++)
        NEED(**cq = ibv_create_cq(context, 16, NULL, NULL, 0));
    if (t.type != IBV_QPT_UC && !below(4))
        NEED(t.srq = ibv_create_srq(t.pd, &(struct ibv_srq_init_attr){.attr = {8, MOST_SGE}}));
    t.responder = create_qp(t.bound, t.srq);
    t.requester = create_qp(t.sent, NULL);
    enum ibv_mtu mtu = ONE_OF(IBV_MTU_256, IBV_MTU_512, IBV_MTU_1024);
    bring_up(t.requester, t.responder, mtu, REMOTE_ACCESS);
    bring_up(t.responder, t.requester, mtu, variant == remote_qp_lacks_access ? 0 : REMOTE_ACCESS);
    NEED(t.ah = ibv_create_ah(t.pd, &loopback));
    t.source = region(t.pd, source, BYTES, IBV_ACCESS_LOCAL_WRITE);
    t.target = region(t.pd, target, BYTES, FULL_ACCESS);
    t.buffers = region(t.pd, buffers, BYTES, IBV_ACCESS_LOCAL_WRITE);
    printf(" %s %s mtu=%d%s", type_name(t.type), variants[variant].name, 128 << mtu, t.srq ? " srq" : "");
}

static void tear_down(void)
{
    NEED(!t.window || !ibv_dealloc_mw(t.window));
    NEED(!ibv_destroy_qp(t.requester) && !ibv_destroy_qp(t.responder) && !ibv_destroy_ah(t.ah));
    NEED(!t.srq || !ibv_destroy_srq(t.srq));
    NEED(!ibv_destroy_cq(t.sent) && !ibv_destroy_cq(t.received) && !ibv_destroy_cq(t.bound));
    NEED(!ibv_dereg_mr(t.source) && !ibv_dereg_mr(t.target) && !ibv_dereg_mr(t.buffers));
    NEED(!t.special || !ibv_dereg_mr(t.special));
    NEED(!ibv_dealloc_pd(t.pd) && !ibv_dealloc_pd(t.other_pd));
}

/* Cuts a range into a scatter list, and returns how many entries that has. */
static int cut(struct ibv_sge *list, int count, uint8_t *start, uint32_t length, uint32_t lkey)
{
    count = length < (uint32_t)count ? (int)length : count;
    for (int i = 0; i < count; i++) {
        uint32_t piece = i == count - 1 ? length : 1 + below(length - (count - i - 1));
        list[i] = (struct ibv_sge){(uintptr_t)start, piece, lkey};
        start += piece, length -= piece;
    }
    return count;
}

static void post_receive(uint32_t length, uint32_t lkey)
{
    struct ibv_sge list[MOST_SGE];
    struct ibv_recv_wr wr = {.wr_id = t.receives, .sg_list = list}, *bad;
    wr.num_sge = cut(list, 1 + below(MOST_SGE), buffers + t.receives++ * SLOT, length, lkey);
    NEED(!(t.srq ? ibv_post_srq_recv(t.srq, &wr, &bad) : ibv_post_recv(t.responder, &wr, &bad)));
}

static bool await(struct ibv_cq *cq, struct ibv_wc *wc)
{
    for (int tries = 0; tries < t.patience; tries++, settle())
        if (ibv_poll_cq(cq, 1, wc) == 1)
            return true;
    printf(" none");
    return false;
}

/* The specification defines only the id and the status of a completion that has failed. */
static void show_completion(const struct ibv_wc *wc)
{
    printf(" %d=%s", (int)wc->wr_id, wc->status < COUNT(status_names) ? status_names[wc->status] : ibv_wc_status_str(wc->status));
    if (wc->status)
        return;
    printf(",op%d", wc->opcode);
    if (wc->opcode & IBV_WC_RECV || wc->opcode == IBV_WC_RDMA_READ)
        printf(",%uB", wc->byte_len);
    if (!(wc->opcode & IBV_WC_RECV))
        return;
    if (wc->wc_flags & IBV_WC_WITH_IMM)
        printf(",imm=%x", wc->imm_data);
    if (wc->wc_flags & IBV_WC_WITH_INV)
        printf(",inv=%d", t.window && wc->invalidated_rkey == t.window->rkey);
    if (t.type == IBV_QPT_UD)
        printf(",grh=%d,from=%d", !!(wc->wc_flags & IBV_WC_GRH), wc->src_qp == t.requester->qp_num);
}

static void on_responder(struct ibv_send_wr wr, struct ibv_mw_bind *type_1)
{
    struct ibv_send_wr *bad;
    struct ibv_wc wc;
    wr.send_flags = IBV_SEND_SIGNALED;
    int outcome = type_1 ? ibv_bind_mw(t.responder, t.window, type_1) : ibv_post_send(t.responder, &wr, &bad);
    if (outcome)
        show_errno(outcome);
    else if (await(t.bound, &wc))
        show_completion(&wc);
}

/* Binds the window, which it makes first if need be, and returns its new key. */
static uint32_t bind(enum ibv_mw_type type, struct ibv_mw_bind_info info)
{
    if (!t.window) {
        field("binds");
        NEED(t.window = ibv_alloc_mw(t.pd, type));
    }
    if (type == IBV_MW_TYPE_1) {
        on_responder((struct ibv_send_wr){0}, &(struct ibv_mw_bind){.send_flags = IBV_SEND_SIGNALED, .bind_info = info});
    } else {
        uint32_t rkey = ibv_inc_rkey(t.window->rkey);
        on_responder((struct ibv_send_wr){.opcode = IBV_WR_BIND_MW, .bind_mw = {t.window, rkey, info}}, NULL);
        t.window->rkey = rkey;
    }
    return t.window->rkey;
}

/* The key that a request gives for these bytes of the target. */
static uint32_t rkey_for(enum variant variant, uint8_t *start, uint32_t length)
{
    struct ibv_mw_bind_info info = {t.target, (uintptr_t)start, length, REMOTE_ACCESS};
    switch (variant) {
    case empty_with_unknown_rkey:
    case invalidates_unknown_rkey:
    case unknown_rkey: return t.target->rkey ^ 0x400000;
    case past_remote_region: return (t.special = region(t.pd, start, length - 1, FULL_ACCESS))->rkey;
    case remote_region_of_other_pd: return (t.special = region(t.other_pd, start, length, FULL_ACCESS))->rkey;
    case remote_region_lacks_access: return (t.special = region(t.pd, start, length, IBV_ACCESS_LOCAL_WRITE))->rkey;
    case remote_region_deregistered: {
        struct ibv_mr *mr = region(t.pd, start, length, FULL_ACCESS);
        uint32_t rkey = mr->rkey;
        NEED(!ibv_dereg_mr(mr));
        return rkey;
    }
    case through_window_1: return bind(IBV_MW_TYPE_1, info);
    case invalidates_window:
    case through_window_2: return bind(IBV_MW_TYPE_2, info);
    case past_window: info.length--; return bind(ONE_OF(IBV_MW_TYPE_1, IBV_MW_TYPE_2), info);
    case window_lacks_access: info.mw_access_flags = 0; return bind(ONE_OF(IBV_MW_TYPE_1, IBV_MW_TYPE_2), info);
    case window_1_of_length_0: info.length = 0; return bind(IBV_MW_TYPE_1, info);
    case window_2_of_length_0: info.length = 0; return bind(IBV_MW_TYPE_2, info);
    case window_invalidated:
        on_responder((struct ibv_send_wr){.opcode = IBV_WR_LOCAL_INV, .invalidate_rkey = bind(IBV_MW_TYPE_2, info)}, NULL);
        return t.window->rkey;
    case window_bound_twice: bind(IBV_MW_TYPE_2, info); return bind(IBV_MW_TYPE_2, info);
    case window_past_region: info.mr = t.special = region(t.pd, start, length - 1, FULL_ACCESS); return bind(IBV_MW_TYPE_2, info);
    case window_on_region_without_bind:
        info.mr = t.special = region(t.pd, start, length, FULL_ACCESS & ~IBV_ACCESS_MW_BIND);
        return bind(IBV_MW_TYPE_2, info);
    default: return t.target->rkey;
    }
}

static uint32_t lkey_for(enum variant variant, uint8_t *start, uint32_t length)
{
    switch (variant) {
    case unknown_lkey: return t.source->lkey ^ 0x400000;
    case past_local_region: return (t.special = region(t.pd, start, length - 1, IBV_ACCESS_LOCAL_WRITE))->lkey;
    case local_region_of_other_pd: return (t.special = region(t.other_pd, start, length, IBV_ACCESS_LOCAL_WRITE))->lkey;
    case local_region_read_only: return (t.special = region(t.pd, start, length, 0))->lkey;
    default: return t.source->lkey;
    }
}

static void receive_for(enum variant variant, uint32_t length)
{
    switch (variant) {
    case no_receive: return;
    case short_receive: return post_receive(length - 1 + (t.type == IBV_QPT_UD ? GRH : 0), t.buffers->lkey);
    case receive_with_unknown_lkey: return post_receive(SLOT, t.buffers->lkey ^ 0x400000);
    case receive_read_only: return post_receive(SLOT, (t.special = region(t.pd, buffers, BYTES, 0))->lkey);
    default: return post_receive(SLOT, t.buffers->lkey);
    }
}

static uint32_t length_for(enum variant variant, int opcode)
{
    uint32_t most = t.type == IBV_QPT_UD ? 1024 : ONE_OF(INLINE, 1024, 4096), least = variant == plain ? 0 : 2;
    uint32_t length = below(4) ? least + below(most - least + 1) : (uint32_t)ONE_OF(least, 256, 1024);
    return is_in(ATOMICS, opcode) ? 8 : variant == empty_with_unknown_rkey ? 0 : length;
}

static void build(int index, enum variant variant, int opcode, uint32_t length)
{
    uint8_t *local = source + index * SLOT + 8 * below(8), *remote = target + index * SLOT + 8 * below(8);
    struct ibv_send_wr *wr = &t.wr[index];
    bool is_inline = !below(3) && variant == plain && length <= INLINE && is_in(SENDS | WRITES, opcode);
    *wr = (struct ibv_send_wr){.wr_id = index, .opcode = opcode, .sg_list = t.sge[index], .imm_data = below(1 << 30)};
    wr->send_flags = is_inline ? IBV_SEND_INLINE : 0;
    wr->send_flags |= below(3) ? IBV_SEND_SIGNALED : 0;
    wr->send_flags |= below(4) ? 0 : IBV_SEND_SOLICITED;
    wr->num_sge = cut(wr->sg_list, is_in(ATOMICS, opcode) ? 1 : 1 + below(MOST_SGE), local, length, lkey_for(variant, local, length));
    if (variant == above_mtu || variant == too_much_inline) {
        length = 1 + (variant == above_mtu ? 128u << port.active_mtu : t.cap.max_inline_data);
        wr->num_sge = 1;
        wr->sg_list[0].length = length;
        wr->send_flags |= variant == too_much_inline ? IBV_SEND_INLINE : 0;
    }
    while (variant == too_many_entries && wr->num_sge <= (int)t.cap.max_send_sge)
        wr->sg_list[wr->num_sge++] = wr->sg_list[0];
    uint32_t rkey = rkey_for(variant, remote, length);
    if (t.type == IBV_QPT_UD) {
        wr->wr.ud.ah = t.ah, wr->wr.ud.remote_qpn = t.responder->qp_num, wr->wr.ud.remote_qkey = QKEY + (variant == wrong_qkey);
    } else if (is_in(ATOMICS, opcode)) {
        wr->wr.atomic.remote_addr = (uintptr_t)remote + (variant == misaligned ? 4 : 0), wr->wr.atomic.rkey = rkey;
        wr->wr.atomic.compare_add = *(uint64_t *)remote + below(2), wr->wr.atomic.swap = below(1 << 30);
    } else if (opcode == IBV_WR_SEND_WITH_INV) {
        wr->invalidate_rkey = rkey;
    } else {
        wr->wr.rdma.remote_addr = (uintptr_t)remote, wr->wr.rdma.rkey = rkey;
    }
    if (is_in(CONSUMING, opcode))
        receive_for(variant, length);
}

/* Posts the chain, and takes completions until the last request that was accepted has one. */
static void run(int count)
{
    struct ibv_send_wr *bad = NULL;
    struct ibv_wc wc;
    for (int i = 0; i < count - 1; i++)
        t.wr[i].next = &t.wr[i + 1];
    /* The one before the variant is the last to be accepted if that is refused. */
    for (int i = count - 1; i >= 0; i -= 2)
        t.wr[i].send_flags |= IBV_SEND_SIGNALED;
    field("post");
    int outcome = ibv_post_send(t.requester, t.wr, &bad), accepted = outcome ? bad - t.wr : count;
    show_errno(outcome);
    printf(" %d", accepted);
    field("sends");
    while (accepted && await(t.sent, &wc) && (show_completion(&wc), (int)wc.wr_id != accepted - 1)) {}
}

static uint32_t digest(const uint8_t *bytes)
{
    uint32_t hash = 2166136261;
    for (int i = 0; i < SLOT; i += 4)
        hash = (hash ^ *(const uint32_t *)(bytes + i)) * 16777619 + (hash >> 15);
    return hash;
}

static void show_outcome(int count)
{
    struct ibv_wc wc;
    struct ibv_async_event event;
    uint32_t filled = 0;
    /* Polling is what makes some devices look at their packets. */
    ibv_poll_cq(t.bound, 1, &wc);
    settle();
    field("states");
    printf(" %s", state_name(state_of(t.requester)));
    printf(" %s", state_name(state_of(t.responder)));
    field("receives");
    while (ibv_poll_cq(t.received, 1, &wc) == 1) {
        show_completion(&wc);
        filled |= !wc.status << wc.wr_id;
    }
    field("events");
    while (!ibv_get_async_event(context, &event)) {
        printf(" %s=%s", event.element.qp == t.requester ? "requester" : "responder", event_name(event.event_type));
        ibv_ack_async_event(&event);
    }
    field("source");
    for (int i = 0; i < count; i++)
        printf(" %08x", digest(source + i * SLOT));
    field("target");
    for (int i = 0; i < count; i++)
        printf(" %08x", digest(target + i * SLOT));
    /* A GRH holds the host's addresses, and a receive that has not succeeded may hold anything. */
    field("buffers");
    for (int i = 0; i < t.receives; i++) {
        memset(buffers + i * SLOT, 0, t.type == IBV_QPT_UD ? GRH : 0);
        if (is_in(filled, i))
            printf(" %08x", digest(buffers + i * SLOT));
    }
}

void try_requests(void)
{
    enum variant variant = below(5) ? below(COUNT(variants)) : plain;
    /* Soft-RoCE never answers the request after that one. */
    t = (struct trial){.patience = variant == invalidates_unknown_rkey ? 20 : 5000};
    do
        t.type = ONE_OF(IBV_QPT_RC, IBV_QPT_RC, IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD);
    while (!is_in(variants[variant].types, t.type));
    set_up(variant);

    int count = 2 + below(MOST_REQUESTS - 1), special = count - 2, opcodes[MOST_REQUESTS];
    uint32_t lengths[MOST_REQUESTS];
    for (int i = 0; i < count; i++) {
        int allowed = variant == remote_qp_lacks_access ? SENDS : opcodes_of_type();
        if (i == special)
            allowed = variants[variant].opcodes & (variant == opcode_of_other_type ? ANY : opcodes_of_type() | INVALIDATING);
        opcodes[i] = member_of(allowed);
        lengths[i] = length_for(i == special ? variant : plain, opcodes[i]);
        printf(" %s%s/%u", i == special ? "*" : "", opcode_names[opcodes[i]], lengths[i]);
    }
    /* These are to fail at the bind, and requests would then only wait for their retries to run out. */
    if (variant >= window_2_of_length_0) {
        post_receive(SLOT, t.buffers->lkey);
        rkey_for(variant, target, lengths[special]);
    } else {
        for (int i = 0; i < count; i++)
            build(i, i == special || (i > special && variant == no_receive) ? variant : plain, opcodes[i], lengths[i]);
        if (variant != no_receive)
            post_receive(SLOT, t.buffers->lkey);
        run(count);
    }
    show_outcome(count);
    tear_down();
}
