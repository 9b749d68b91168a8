/* Control calls with random arguments. A size is given relative to the device's limit, as the limits differ. */
#include <sys/mman.h>

#include "trial.h"

#define SHOW(name, call) (field(name), show_errno(call))
/* For a call that returns NULL and sets errno. */
#define MAKE(name, call) ({ errno = 0; __auto_type made_ = (call); SHOW(name, made_ ? 0 : errno ?: EDOM); made_; })

static struct ibv_pd *pd;
static struct ibv_cq *cq;
static uint8_t memory[4096];

static enum ibv_qp_type any_type(void) { return ONE_OF(IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD); }

/* Mostly a small size, and now and then zero or one too many. */
static uint32_t size(const char *name, uint32_t limit)
{
    int choice = below(8), small = 1 + below(8);
    printf(" %s=%s", name, choice == 0 ? "0" : choice == 1 ? "above" : "some");
    return choice == 0 ? 0 : choice == 1 ? limit + 1 : (uint32_t)small;
}

/* A queue pair in `state`, which for SQD and ERR is reached through RTS. */
static struct ibv_qp *qp_in(enum ibv_qp_type type, enum ibv_qp_state state, struct ibv_srq *srq)
{
    struct ibv_qp_init_attr init = {.send_cq = cq, .recv_cq = cq, .srq = srq, .cap = {4, 4, 2, 2}, .qp_type = type};
    struct ibv_qp *qp = ibv_create_qp(pd, &init);
    NEED(qp);
    for (enum ibv_qp_state next = IBV_QPS_INIT; next <= state; next++) {
        struct ibv_qp_attr attr = attributes(next, qp->qp_num);
        if (next <= IBV_QPS_RTS || next == state)
            NEED(!ibv_modify_qp(qp, &attr, mask_for(type, next)));
    }
    /* It may have to drain first. */
    if (state == IBV_QPS_SQD)
        settle();
    return qp;
}

static enum ibv_qp_state any_state(void) { return ONE_OF(IBV_QPS_RESET, IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS, IBV_QPS_SQD, IBV_QPS_ERR); }

static void create_qp(void)
{
    struct ibv_qp_init_attr init = {.send_cq = cq, .recv_cq = cq, .qp_type = any_type()};
    printf(" create_qp %s", type_name(init.qp_type));
    init.cap.max_send_wr = size("send_wr", device.max_qp_wr);
    init.cap.max_recv_wr = size("recv_wr", device.max_qp_wr);
    init.cap.max_send_sge = size("send_sge", device.max_sge);
    init.cap.max_recv_sge = size("recv_sge", device.max_sge);
    init.cap.max_inline_data = size("inline", 1 << 20);
    struct ibv_qp_cap asked = init.cap;
    struct ibv_qp *qp = MAKE("create", ibv_create_qp(pd, &init));
    if (!qp)
        return;
    field("granted");
    printf(" %d%d%d%d%d", init.cap.max_send_wr >= asked.max_send_wr, init.cap.max_recv_wr >= asked.max_recv_wr,
           init.cap.max_send_sge >= asked.max_send_sge, init.cap.max_recv_sge >= asked.max_recv_sge,
           init.cap.max_inline_data >= asked.max_inline_data);
    SHOW("destroy its cq", ibv_destroy_cq(cq));
    SHOW("free its pd", ibv_dealloc_pd(pd));
    SHOW("destroy", ibv_destroy_qp(qp));
}

static void change_state(void)
{
    static const struct { int bit; const char *name; } bits[] = {
#define BIT(name) {IBV_QP_##name, #name}
        BIT(ACCESS_FLAGS), BIT(PKEY_INDEX), BIT(PORT), BIT(QKEY), BIT(AV), BIT(PATH_MTU), BIT(TIMEOUT), BIT(RETRY_CNT),
        BIT(RNR_RETRY), BIT(RQ_PSN), BIT(MAX_QP_RD_ATOMIC), BIT(MIN_RNR_TIMER), BIT(SQ_PSN), BIT(MAX_DEST_RD_ATOMIC),
        BIT(DEST_QPN), BIT(CUR_STATE), BIT(EN_SQD_ASYNC_NOTIFY)};
    enum ibv_qp_type type = any_type();
    enum ibv_qp_state from = any_state(), other = any_state(), to = below(2) && from < IBV_QPS_SQD ? from + 1 : other;
    struct ibv_qp *qp = qp_in(type, from, NULL);
    struct ibv_qp_attr attr = attributes(to, qp->qp_num);
    int mask = to == from + 1 ? mask_for(type, to) : IBV_QP_STATE;
    attr.cur_qp_state = from;
    printf(" change_state %s %s>%s", type_name(type), state_name(from), state_name(to));
    if (below(4)) {
        int flipped = below(COUNT(bits));
        mask ^= bits[flipped].bit;
        printf(" %c%s", mask & bits[flipped].bit ? '+' : '-', bits[flipped].name);
    }
    SHOW("modify", ibv_modify_qp(qp, &attr, mask));
    field("state");
    printf(" %s", state_name(state_of(qp)));
    NEED(!ibv_destroy_qp(qp));
}

static void give_attribute(void)
{
    struct ibv_qp_attr attr = attributes(0, 1);
    const char *what;
    switch (below(12)) {
#define WRONG(state, member, value) attr.qp_state = IBV_QPS_##state, attr.member = value, what = #member "=" #value; break
    case 0: WRONG(INIT, port_num, 0);
    case 1: WRONG(INIT, port_num, 2);
    case 2: WRONG(INIT, pkey_index, 999);
    case 3: WRONG(RTR, path_mtu, 0);
    case 4: WRONG(RTR, path_mtu, 6);
    case 5: WRONG(RTR, max_dest_rd_atomic, 255);
    case 6: WRONG(RTR, ah_attr.grh.sgid_index, 200);
    case 7: WRONG(RTR, ah_attr.port_num, 2);
    case 8: WRONG(RTR, rq_psn, 0x1000001);
    case 9: WRONG(RTS, timeout, 32);
    case 10: WRONG(RTS, max_rd_atomic, 255);
    default: WRONG(RTS, retry_cnt, 8);
    }
    struct ibv_qp *qp = qp_in(IBV_QPT_RC, attr.qp_state - 1, NULL);
    printf(" give_attribute %s", what);
    SHOW("modify", ibv_modify_qp(qp, &attr, mask_for(IBV_QPT_RC, attr.qp_state)));
    NEED(!ibv_destroy_qp(qp));
}

static void query_attributes(void)
{
    struct ibv_qp *qp = qp_in(IBV_QPT_RC, IBV_QPS_RESET, NULL);
    struct ibv_qp_attr attr = attributes(0, qp->qp_num), seen = {0};
    attr.path_mtu = 1 + below(3), attr.rq_psn = below(1 << 24), attr.sq_psn = below(1 << 24), attr.timeout = below(32);
    attr.retry_cnt = below(8), attr.rnr_retry = below(8), attr.min_rnr_timer = below(32), attr.qp_access_flags = below(8) << 1;
    attr.max_rd_atomic = 1 << below(5), attr.max_dest_rd_atomic = 1 << below(5);
    printf(" query_attributes");
    for (attr.qp_state = IBV_QPS_INIT; attr.qp_state <= IBV_QPS_RTS; attr.qp_state++)
        SHOW(state_name(attr.qp_state), ibv_modify_qp(qp, &attr, mask_for(IBV_QPT_RC, attr.qp_state)));
    SHOW("query", ibv_query_qp(qp, &seen, (IBV_QP_DEST_QPN << 1) - 1, &(struct ibv_qp_init_attr){0}));
    printf(" %d %x %x %d %d %d %d %x %d %d %d %d", seen.path_mtu, seen.rq_psn, seen.sq_psn, seen.timeout, seen.retry_cnt, seen.rnr_retry,
           seen.min_rnr_timer, seen.qp_access_flags, seen.max_rd_atomic, seen.max_dest_rd_atomic, seen.port_num,
           seen.dest_qp_num == qp->qp_num);
    NEED(!ibv_destroy_qp(qp));
}

static void show_flushed(void)
{
    struct ibv_wc wc;
    settle();
    field("completions");
    while (ibv_poll_cq(cq, 1, &wc) == 1)
        printf(" %d=%d", (int)wc.wr_id, wc.status);
}

static void post_in_state(void)
{
    enum ibv_qp_type type = ONE_OF(IBV_QPT_RC, IBV_QPT_UC);
    enum ibv_qp_state state = ONE_OF(IBV_QPS_RESET, IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_SQD, IBV_QPS_ERR);
    struct ibv_qp *qp = qp_in(type, state, NULL);
    bool is_send = below(2);
    printf(" post_in_state %s %s %s", type_name(type), state_name(state), is_send ? "send" : "receive");
    if (is_send)
        SHOW("post", ibv_post_send(qp, &(struct ibv_send_wr){.wr_id = 1, .opcode = IBV_WR_SEND}, &(struct ibv_send_wr *){0}));
    else
        SHOW("post", ibv_post_recv(qp, &(struct ibv_recv_wr){.wr_id = 2}, &(struct ibv_recv_wr *){0}));
    show_flushed();
    NEED(!ibv_destroy_qp(qp));
}

static void fill_and_flush(void)
{
    struct ibv_qp *qp = qp_in(any_type(), ONE_OF(IBV_QPS_INIT, IBV_QPS_RTS), NULL);
    struct ibv_qp_attr attr;
    struct ibv_qp_init_attr init;
    struct ibv_sge list[64] = {0};
    struct ibv_recv_wr *bad;
    enum ibv_qp_state to = ONE_OF(IBV_QPS_ERR, IBV_QPS_RESET);
    int count = below(5);
    NEED(!ibv_query_qp(qp, &attr, IBV_QP_CAP, &init));
    printf(" fill_and_flush %s %s>%s", type_name(qp->qp_type), state_name(state_of(qp)), state_name(to));
    SHOW("too many entries", ibv_post_recv(qp, &(struct ibv_recv_wr){.sg_list = list, .num_sge = init.cap.max_recv_sge + 1}, &bad));
    field("posts");
    for (int i = 0; i < count; i++)
        show_errno(ibv_post_recv(qp, &(struct ibv_recv_wr){.wr_id = i}, &bad));
    SHOW("modify", ibv_modify_qp(qp, &(struct ibv_qp_attr){.qp_state = to}, IBV_QP_STATE));
    show_flushed();
    NEED(!ibv_destroy_qp(qp));
}

static void register_memory(void)
{
    int access = below(32), protection = ONE_OF(PROT_READ | PROT_WRITE, PROT_READ | PROT_WRITE, PROT_READ, PROT_NONE);
    size_t offset = below(4096), length = below(8) ? 1 + below(4096) : 0;
    uint8_t *pages = mmap(NULL, 8192, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    NEED(pages != MAP_FAILED);
    printf(" register_memory access=%#x protection=%d length=%zu", access, protection, length);
    struct ibv_mr *mr = MAKE("register", ibv_reg_mr(pd, pages + offset, length, access));
    if (mr) {
        SHOW("free its pd", ibv_dealloc_pd(pd));
        SHOW("deregister", ibv_dereg_mr(mr));
    }
    munmap(pages, 8192);
}

static void create_cq(void)
{
    printf(" create_cq");
    int entries = size("entries", device.max_cqe), again = size("resized", device.max_cqe);
    int vector = below(6) ? 0 : context->num_comp_vectors;
    printf(" vector=%s", vector ? "above" : "0");
    struct ibv_comp_channel *channel = ibv_create_comp_channel(context);
    struct ibv_cq *made = MAKE("create", ibv_create_cq(context, entries, NULL, channel, vector));
    if (made) {
        printf(" %d", made->cqe >= entries);
        SHOW("resize", ibv_resize_cq(made, again));
        SHOW("arm", ibv_req_notify_cq(made, 0));
        SHOW("destroy its channel", ibv_destroy_comp_channel(channel));
        SHOW("destroy", ibv_destroy_cq(made));
    }
    NEED(!ibv_destroy_comp_channel(channel));
}

static void create_srq(void)
{
    struct ibv_srq_init_attr init = {0};
    printf(" create_srq");
    init.attr.max_wr = size("wr", device.max_srq_wr);
    init.attr.max_sge = size("sge", device.max_srq_sge);
    struct ibv_srq_attr change = {.srq_limit = below(2) ? 1 : 1000}, seen;
    printf(" limit=%d", change.srq_limit);
    struct ibv_srq *srq = MAKE("create", ibv_create_srq(pd, &init));
    if (!srq)
        return;
    SHOW("arm", ibv_modify_srq(srq, &change, IBV_SRQ_LIMIT));
    SHOW("query", ibv_query_srq(srq, &seen));
    printf(" %u", seen.srq_limit);
    struct ibv_qp *qp = qp_in(IBV_QPT_RC, IBV_QPS_INIT, srq);
    SHOW("post to its qp", ibv_post_recv(qp, &(struct ibv_recv_wr){0}, &(struct ibv_recv_wr *){0}));
    SHOW("destroy in use", ibv_destroy_srq(srq));
    NEED(!ibv_destroy_qp(qp));
    SHOW("destroy", ibv_destroy_srq(srq));
}

static void create_ah(void)
{
    struct ibv_ah_attr attr = loopback;
    int choice = below(5);
    attr.grh.sgid_index = choice == 1 ? 200 : attr.grh.sgid_index;
    attr.port_num = choice == 2 ? 2 : choice == 3 ? 0 : 1;
    attr.is_global = choice != 4;
    printf(" create_ah %s", (const char *[]){"plain", "empty_gid_entry", "port=2", "port=0", "no_grh"}[choice]);
    struct ibv_ah *ah = MAKE("create", ibv_create_ah(pd, &attr));
    if (ah) {
        SHOW("free its pd", ibv_dealloc_pd(pd));
        SHOW("destroy", ibv_destroy_ah(ah));
    }
}

static void query_tables(void)
{
    int number = ONE_OF(1, 1, 0, 2), choice = below(3), index = choice == 0 ? 0 : choice == 1 ? 200 : port.gid_tbl_len;
    union ibv_gid gid = {0};
    struct ibv_gid_entry entry;
    __be16 pkey = 0;
    printf(" query_tables port=%d index=%s", number, (const char *[]){"0", "empty", "above"}[choice]);
    SHOW("port", ibv_query_port(context, number, &(struct ibv_port_attr){0}));
    field("gid");
    printf(" %d", ibv_query_gid(context, number, index, &gid));
    printf(" %d", gid.global.interface_id != 0);
    SHOW("gid_ex", ibv_query_gid_ex(context, number, index, &entry, 0));
    field("pkey");
    printf(" %d", ibv_query_pkey(context, number, index, &pkey));
    printf(" %x", pkey);
}

static void attach_to_group(void)
{
    union ibv_gid gid = {.raw = {below(4) ? 0xff : 0xfe, 0x0e, [15] = 1}};
    struct ibv_qp *qp = qp_in(below(4) ? IBV_QPT_UD : IBV_QPT_RC, IBV_QPS_INIT, NULL);
    printf(" attach_to_group %s %s", type_name(qp->qp_type), gid.raw[0] == 0xff ? "multicast" : "unicast");
    SHOW("detach first", ibv_detach_mcast(qp, &gid, 0xc001));
    int outcome = ibv_attach_mcast(qp, &gid, 0xc001);
    SHOW("attach", outcome);
    if (!outcome) {
        SHOW("attach again", ibv_attach_mcast(qp, &gid, 0xc001));
        SHOW("destroy attached", ibv_destroy_qp(qp));
        SHOW("detach", ibv_detach_mcast(qp, &gid, 0xc001));
    }
    SHOW("destroy", ibv_destroy_qp(qp));
}

static void deregister_under_window(void)
{
    struct ibv_qp *qp = qp_in(IBV_QPT_RC, IBV_QPS_RTS, NULL);
    struct ibv_mr *mr = ibv_reg_mr(pd, memory, sizeof memory, FULL_ACCESS);
    struct ibv_mw *window = ibv_alloc_mw(pd, IBV_MW_TYPE_1);
    NEED(mr && window);
    printf(" deregister_under_window");
    SHOW("bind", ibv_bind_mw(qp, window, &(struct ibv_mw_bind){3, IBV_SEND_SIGNALED, {mr, (uintptr_t)memory, 1 + below(4096), REMOTE_ACCESS}}));
    show_flushed();
    int outcome = ibv_dereg_mr(mr);
    SHOW("deregister", outcome);
    SHOW("free the window", ibv_dealloc_mw(window));
    NEED(!(outcome && ibv_dereg_mr(mr)) && !ibv_destroy_qp(qp));
}

void try_calls(void)
{
    static void (*const trials[])(void) = {
        create_qp, change_state, change_state, change_state, change_state, change_state, give_attribute, query_attributes,
        post_in_state, fill_and_flush, register_memory, create_cq, create_srq, create_ah, query_tables, attach_to_group,
        deregister_under_window};
    NEED((pd = ibv_alloc_pd(context)) && (cq = ibv_create_cq(context, 16, NULL, NULL, 0)));
    trials[below(COUNT(trials))]();
    NEED(!ibv_destroy_cq(cq) && !ibv_dealloc_pd(pd));
}
