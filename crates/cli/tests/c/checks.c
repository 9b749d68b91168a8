/* Programs with one bug each, which `--check` must find. All else is freed, so that there is no other finding. */
#include <sys/mman.h>

#include "rig.h"

/* A request that is posted in SQD waits for RTS, however the threads are scheduled. */
static struct end *held_end(struct options options)
{
    struct end *e = open_end(options);
    bring_up(e);
    move_to(e, IBV_QPS_SQD);
    return e;
}

static void resume(struct end *e)
{
    OK(ibv_modify_qp(e->qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_RTS}, IBV_QP_STATE));
}

CASE(a_correct_program_finds_its_work_deferred)
{
    struct end *e = open_end(WITH());
    bring_up(e);
    bool was_deferred = false;
    for (int i = 0; i < 200 && !was_deferred; i++) {
        struct request r;
        prepare(&r, e, IBV_WR_RDMA_WRITE, 0, 1);
        r.wr.wr.rdma.remote_addr += 1;
        e->buffer[0] = i;
        OK(post(e, &r.wr));
        was_deferred = ((volatile uint8_t *)e->buffer)[1] != i;
        SENT(e, IBV_WC_SUCCESS);
        EQUAL(e->buffer[1], i);
    }
    CHECK(was_deferred);
    close_end(e);
}

/* This works on the common cards, and so without `--check`. It gets a refusal, and no finding. */
CASE(an_lkey_is_no_rkey)
{
    struct end *e = open_end(WITH());
    bring_up(e);
    e->peer.rkey = e->peer.lkey;
    start(e, IBV_WR_RDMA_WRITE, 0, 8);
    SENT(e, IBV_WC_REM_ACCESS_ERR);
    stderr_names("that key is an lkey");
    close_end(e);
}

CASE(a_buffer_is_changed_before_its_completion)
{
    struct end *e = connected_pair(WITH());
    if (initiator) {
        start(e, IBV_WR_SEND, 0, 5000);
        e->buffer[4999]++;
    }
    meet();
    if (!initiator)
        receive(e, 0, 5000);
    next_completion(e, initiator ? e->send_cq : e->recv_cq);
    meet();
    close_end(e);
}

CASE(a_region_is_deregistered_under_a_read)
{
    struct end *e = held_end(WITH());
    struct ibv_mr *sink = ibv_reg_mr(e->pd, e->buffer, 8, IBV_ACCESS_LOCAL_WRITE);
    e->self.lkey = sink->lkey;
    start(e, IBV_WR_RDMA_READ, 0, 8);
    OK(ibv_dereg_mr(sink));
    resume(e);
    SENT(e, IBV_WC_LOC_PROT_ERR);
    close_end(e);
}

CASE(a_region_is_deregistered_under_a_receive)
{
    struct end *e = open_end(WITH());
    bring_up(e);
    receive(e, 0, 8);
    OK(ibv_dereg_mr(e->mr));
    e->mr = NULL;
    close_end(e);
}

static void *map(void) { return mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0); }

/* As `munmap`, but nothing else can come to lie there. */
static void unmap(void *page) { CHECK(mmap(page, 4096, PROT_NONE, MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) == page); }

CASE(a_region_is_unmapped_under_a_receive)
{
    struct end *e = connected_pair(WITH(.memory = map(), .size = 4096));
    if (!initiator) {
        receive(e, 0, 8);
        unmap(e->buffer);
    }
    meet();
    if (initiator) {
        start(e, IBV_WR_SEND, 0, 8);
        SENT(e, IBV_WC_REM_OP_ERR);
    } else {
        RECEIVED(e, IBV_WC_LOC_PROT_ERR);
    }
    meet();
    close_end(e);
}

CASE(a_region_is_unmapped_under_a_write)
{
    struct end *e = held_end(WITH(.memory = map(), .size = 4096));
    start(e, IBV_WR_RDMA_WRITE, 0, 8);
    unmap(e->buffer);
    resume(e);
    SENT(e, IBV_WC_LOC_PROT_ERR);
    close_end(e);
}

CASE(no_request_is_signalled)
{
    struct end *e = open_end(WITH());
    struct request r;
    bring_up(e);
    prepare(&r, e, IBV_WR_RDMA_WRITE, 0, 0);
    r.wr.send_flags = 0;
    while (post(e, &r.wr) == 0) {}
    close_end(e);
}

CASE(a_cq_is_smaller_than_its_send_queue)
{
    struct end *e = open_end(WITH(.cq_size = 63));
    bring_up(e);
    perform(e, IBV_WR_RDMA_WRITE, 0, 8);
    close_end(e);
}

CASE(a_cq_is_smaller_than_its_shared_receive_queue)
{
    struct end *e = open_end(WITH(.srq_depth = 257));
    receive(e, 0, 8);
    close_end(e);
}

CASE(an_event_is_never_acknowledged)
{
    struct end *e = open_end(WITH(.channel = true));
    bring_up(e);
    OK(ibv_req_notify_cq(e->send_cq, 0));
    perform(e, IBV_WR_RDMA_WRITE, 0, 8);
    OK(ibv_get_cq_event(e->channel, &(struct ibv_cq *){0}, &(void *){0}));
    close_end(e);
}

static struct end *freed_at_exit;
static void tidy_up(void) { close_end(freed_at_exit); }

CASE(a_domain_is_never_freed)
{
    atexit(tidy_up);
    freed_at_exit = open_end(WITH());
    CHECK(ibv_alloc_pd(freed_at_exit->context));
}
