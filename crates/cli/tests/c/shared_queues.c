/* Shared receive queues and XRC. */
#include <fcntl.h>
#include <signal.h>
#include <sys/wait.h>

#include "rig.h"

enum { SLOT = 8192 };

static void receive_slots(struct end *e, int first, int count)
{
    for (int i = first; i < first + count; i++)
        receive(e, i * SLOT, SLOT);
}

CASE(the_limit_raises_one_event_and_disarms)
{
    struct end *e = connected_pair(WITH(.srq_depth = 8));
    struct ibv_srq_attr attr = {.srq_limit = 3};
    receive_slots(e, 0, 4);
    OK(ibv_modify_srq(e->srq, &attr, IBV_SRQ_LIMIT));
    for (int left = 3; left >= 0; left--) {
        meet();
        perform(e, IBV_WR_SEND, 7 * SLOT, 8);
        RECEIVED(e, IBV_WC_SUCCESS);
        if (left == 2)
            CHECK(expect_event(e, IBV_EVENT_SRQ_LIMIT_REACHED).element.srq == e->srq);
        OK(ibv_query_srq(e->srq, &attr));
        EQUAL(attr.srq_limit, left == 3 ? 3 : 0);
        CHECK(!is_readable(e->context->async_fd));
    }
}

CASE(a_failed_queue_pair_reports_its_last_wqe_and_leaves_the_receives)
{
    struct end *e = connected_pair(WITH(.srq_depth = 8)), *other = join(open_sibling(e));
    receive_slots(e, 0, 1);
    move_to(e, IBV_QPS_ERR);
    CHECK(expect_event(e, IBV_EVENT_QP_LAST_WQE_REACHED).element.qp == e->qp);
    CHECK(is_empty(e->recv_cq));
    perform(other, IBV_WR_SEND, SLOT, 8);
    EQUAL(RECEIVED(other, IBV_WC_SUCCESS).wr_id, 0);
}

CASE(resizing_keeps_the_receives_in_order)
{
    struct end *e = connected_pair(WITH(.srq_depth = 2));
    receive_slots(e, 0, 2);
    EQUAL(ibv_modify_srq(e->srq, &(struct ibv_srq_attr){.max_wr = 1}, IBV_SRQ_MAX_WR), EINVAL);
    stderr_names("ibv_modify_srq");
    OK(ibv_modify_srq(e->srq, &(struct ibv_srq_attr){.max_wr = 7}, IBV_SRQ_MAX_WR));
    receive_slots(e, 2, 5);
    meet();
    for (int i = 0; i < 7; i++) {
        perform(e, IBV_WR_SEND, 7 * SLOT, 8);
        EQUAL(RECEIVED(e, IBV_WC_SUCCESS).wr_id, i * SLOT);
    }
}

CASE(an_unpolled_cq_holds_up_no_receive_of_another)
{
    struct end *e = connected_pair(WITH(.srq_depth = 2)), *other = join(open_sibling(e));
    if (initiator) {
        fill(e->buffer, 50, 1);
        perform(e, IBV_WR_SEND, 0, 50);
        for (int i = 0; i < 100; i++) {
            fill(e->buffer, 60, i);
            perform(other, IBV_WR_SEND, 0, 60);
        }
        return;
    }
    receive_slots(e, 0, 2);
    for (int i = 0; i < 100; i++) {
        EQUAL(RECEIVED(other, IBV_WC_SUCCESS).wr_id, SLOT);
        check_filled(e->buffer + SLOT, 60, i);
        receive_slots(e, 1, 1);
    }
    EQUAL(RECEIVED(e, IBV_WC_SUCCESS).wr_id, 0);
    check_filled(e->buffer, 50, 1);
}

static void flood(void)
{
    struct end *e = join(open_end(WITH()));
    for (unsigned i = 0;; i++) {
        start(e, IBV_WR_SEND, 0, i % 4 ? SLOT : 16);
        while (is_empty(e->send_cq))
            ;
    }
}

/* Marks a receive as having come back, which each may do once. */
static void mark_completed(unsigned *seen, uint64_t id)
{
    CHECK(!(*seen & 1 << id / SLOT));
    *seen |= 1 << id / SLOT;
}

CASE(a_sender_killed_under_load_loses_no_receive)
{
    enum { DEPTH = 7 };
    struct end *own = open_end(WITH(.srq_depth = DEPTH));
    bring_up(own);
    for (int round = 0; round < 20; round++) {
        doing("in round %d", round);
        split();
        if (!initiator)
            flood();
        struct end *e = join(open_sibling(own));
        receive_slots(e, 0, DEPTH);
        for (int i = 0; i < 20 + round; i++)
            receive(e, RECEIVED(e, IBV_WC_SUCCESS).wr_id, SLOT);
        OK(kill(target_pid, SIGKILL));
        EQUAL(waitpid(target_pid, NULL, 0), target_pid);
        close(peer_socket);
        target_pid = 0, peer_socket = -1;
        move_to(e, IBV_QPS_ERR);
        expect_event(e, IBV_EVENT_QP_LAST_WQE_REACHED);

        unsigned seen = 0;
        for (struct ibv_wc wc; ibv_poll_cq(e->recv_cq, 1, &wc) == 1;)
            mark_completed(&seen, wc.wr_id);
        while (seen != (1 << DEPTH) - 1) {
            perform(own, IBV_WR_SEND, DEPTH * SLOT, 8);
            mark_completed(&seen, RECEIVED(own, IBV_WC_SUCCESS).wr_id);
        }
    }
}

static struct ibv_xrcd *open_domain(struct end *e, int fd)
{
    struct ibv_xrcd_init_attr attr = {IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, fd, O_CREAT};
    return ibv_open_xrcd(e->context, &attr) ?: (FAIL("no XRC domain"), NULL);
}

static uint32_t add_xrc_srq(struct end *e, struct ibv_xrcd *xrcd)
{
    struct ibv_srq_init_attr_ex attr = {
        .attr = {4, 1}, .srq_type = IBV_SRQT_XRC, .pd = e->pd, .xrcd = xrcd, .cq = e->recv_cq,
        .comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD | IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ};
    uint32_t number;
    CHECK(e->srq = ibv_create_srq_ex(e->context, &attr));
    OK(ibv_get_srq_num(e->srq, &number));
    receive_slots(e, 0, 2);
    return number;
}

/* Connects `sender` to a new XRC receiver in this process. */
static struct end *add_receiver(struct end *sender, struct ibv_xrcd *xrcd)
{
    struct end *e = malloc(sizeof *e);
    struct ibv_qp_init_attr_ex attr = {.qp_type = IBV_QPT_XRC_RECV, .comp_mask = IBV_QP_INIT_ATTR_XRCD, .xrcd = xrcd};
    *e = *sender;
    CHECK(e->qp = ibv_create_qp_ex(e->context, &attr));
    sender->peer.qpn = e->qp->qp_num;
    bring_up(e);
    bring_up(sender);
    return e;
}

static enum ibv_wc_status send_to_srq(struct end *e, uint32_t number, size_t length)
{
    struct request r;
    fill(e->buffer + 4 * SLOT, length, length);
    prepare(&r, e, IBV_WR_SEND, 4 * SLOT, length);
    r.wr.qp_type.xrc.remote_srqn = number;
    OK(post(e, &r.wr));
    return next_completion(e, e->send_cq).status;
}

static void expect_from_srq(struct end *e, size_t length)
{
    struct ibv_wc wc = next_completion(e, e->recv_cq);
    EQUAL(wc.status, IBV_WC_SUCCESS);
    EQUAL(wc.byte_len, length);
    check_filled(e->buffer + wc.wr_id, length, length);
}

CASE(one_xrc_receiver_serves_the_queues_of_two_processes)
{
    int file = fileno(tmpfile());
    split();
    struct end *e = open_end(WITH(.type = initiator ? IBV_QPT_XRC_SEND : IBV_QPT_RC));
    struct ibv_xrcd *xrcd = open_domain(e, file);
    uint32_t numbers[2] = {add_xrc_srq(e, xrcd)};
    tell(&numbers[0], 4);
    hear(&numbers[1], 4);
    if (initiator) {
        add_receiver(e, xrcd);
        for (int i = 0; i < 4; i++)
            EQUAL(send_to_srq(e, numbers[i % 2], i < 2 ? 30 : SLOT), IBV_WC_SUCCESS);
    }
    expect_from_srq(e, 30);
    expect_from_srq(e, SLOT);
}

CASE(a_message_is_refused_as_soon_as_it_outgrows_a_forwarded_receive)
{
    enum { LONG = 64 << 20 };
    int file = fileno(tmpfile());
    split();
    struct end *e = open_end(WITH(.type = initiator ? IBV_QPT_XRC_SEND : IBV_QPT_RC, .size = 4 * SLOT + LONG));
    struct ibv_xrcd *xrcd = open_domain(e, file);
    uint32_t number = add_xrc_srq(e, xrcd);
    tell(&number, 4);
    hear(&number, 4);
    if (initiator) {
        add_receiver(e, xrcd);
        long before = status_bytes("VmHWM");
        EQUAL(send_to_srq(e, number, LONG), IBV_WC_REM_INV_REQ_ERR);
        CHECK(status_bytes("VmHWM") - before < LONG / 4);
    } else {
        EQUAL(next_completion(e, e->recv_cq).status, IBV_WC_LOC_LEN_ERR);
    }
    meet();
    stderr_names("room for");
}

CASE(an_xrc_request_reaches_the_memory_and_the_receives_of_the_queues_process)
{
    int file = fileno(tmpfile());
    split();
    struct end *e = open_end(WITH(.type = initiator ? IBV_QPT_XRC_SEND : IBV_QPT_RC));
    struct ibv_xrcd *xrcd = open_domain(e, file);
    uint32_t number;
    exchange_addresses(e);
    if (initiator) {
        hear(&number, 4);
        e->peer.qpn = e->self.qpn;
        add_receiver(e, xrcd);
        fill(e->buffer + 3 * SLOT, SLOT, 1);
        fill(e->buffer + 4 * SLOT, SLOT, 2);
        const struct { enum ibv_wr_opcode opcode; size_t slot, length; } steps[] = {
            {IBV_WR_RDMA_WRITE_WITH_IMM, 3, SLOT}, {IBV_WR_SEND_WITH_IMM, 4, 0}, {IBV_WR_RDMA_READ, 5, SLOT},
            {IBV_WR_ATOMIC_FETCH_AND_ADD, 6, 8}, {IBV_WR_SEND, 4, SLOT}};
        for (size_t i = 0; i < COUNT(steps); i++) {
            struct request r;
            prepare(&r, e, steps[i].opcode, steps[i].slot * SLOT, steps[i].length);
            r.wr.qp_type.xrc.remote_srqn = number;
            r.wr.imm_data = 77;
            OK(post(e, &r.wr));
            /* The last finds no receive at first. */
            if (i == COUNT(steps) - 1)
                meet();
            SENT(e, IBV_WC_SUCCESS);
        }
        check_filled(e->buffer + 5 * SLOT, SLOT, 3);
        EQUAL(*(uint64_t *)(e->buffer + 6 * SLOT), 41);
        EQUAL(send_to_srq(e, number, 30), IBV_WC_REM_INV_REQ_ERR);
        stderr_names("room for 20 B");
        return;
    }
    fill(e->buffer + 5 * SLOT, SLOT, 3);
    *(uint64_t *)(e->buffer + 6 * SLOT) = 41;
    number = add_xrc_srq(e, xrcd);
    tell(&number, 4);
    meet();
    struct ibv_wc wc = next_completion(e, e->recv_cq);
    CHECK(wc.status == IBV_WC_SUCCESS && wc.opcode == IBV_WC_RECV_RDMA_WITH_IMM && wc.byte_len == SLOT && wc.imm_data == 77);
    check_filled(e->buffer + 3 * SLOT, SLOT, 1);
    wc = next_completion(e, e->recv_cq);
    CHECK(wc.status == IBV_WC_SUCCESS && wc.opcode == IBV_WC_RECV && wc.byte_len == 0 && wc.imm_data == 77);
    EQUAL(*(uint64_t *)(e->buffer + 6 * SLOT), 42);
    receive(e, 0, SLOT);
    receive(e, SLOT, 20);
    EQUAL(next_completion(e, e->recv_cq).byte_len, SLOT);
    check_filled(e->buffer, SLOT, 2);
    EQUAL(next_completion(e, e->recv_cq).status, IBV_WC_LOC_LEN_ERR);
}

static struct ibv_qp *open_receiver(struct end *e, struct ibv_xrcd *xrcd, uint32_t qpn)
{
    struct ibv_qp_open_attr attr = {.comp_mask = IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE,
                                    .qp_num = qpn, .xrcd = xrcd, .qp_type = IBV_QPT_XRC_RECV};
    return ibv_open_qp(e->context, &attr);
}

CASE(another_process_opens_an_xrc_receiver_connects_it_and_keeps_it_alive)
{
    int file = fileno(tmpfile());
    split();
    struct end *e = open_end(WITH(.type = IBV_QPT_XRC_SEND)), receiver = *e;
    struct ibv_xrcd *xrcd = open_domain(e, file);
    if (!initiator) {
        struct ibv_qp_init_attr_ex attr = {.qp_type = IBV_QPT_XRC_RECV, .comp_mask = IBV_QP_INIT_ATTR_XRCD, .xrcd = xrcd};
        CHECK(receiver.qp = ibv_create_qp_ex(e->context, &attr));
        tell(&receiver.qp->qp_num, 4);
        meet();
        EQUAL(state_of(&receiver), IBV_QPS_RTS);
        OK(ibv_destroy_qp(receiver.qp));
        meet();
        meet();
        OK(ibv_close_xrcd(xrcd));
        return;
    }
    hear(&e->peer.qpn, 4);
    REFUSED(open_receiver(e, open_domain(e, -1), e->peer.qpn), EINVAL);
    CHECK(receiver.qp = open_receiver(e, xrcd, e->peer.qpn));
    EQUAL(receiver.qp->qp_num, e->peer.qpn);
    EQUAL(ibv_modify_qp(receiver.qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_RTS}, IBV_QP_STATE), EINVAL);
    bring_up(&receiver);
    bring_up(e);
    meet();
    meet();
    EQUAL(state_of(&receiver), IBV_QPS_RTS);
    EQUAL(send_to_srq(e, add_xrc_srq(e, xrcd), SLOT), IBV_WC_SUCCESS);
    expect_from_srq(e, SLOT);
    OK(ibv_destroy_qp(receiver.qp));
    REFUSED(open_receiver(e, xrcd, e->peer.qpn), EINVAL);
    meet();
    stderr_names("own process, pid %d", target_pid);
}

CASE(a_queue_of_another_xrc_domain_is_out_of_reach)
{
    struct end *e = open_end(WITH(.type = IBV_QPT_XRC_SEND));
    add_receiver(e, open_domain(e, -1));
    EQUAL(send_to_srq(e, add_xrc_srq(e, open_domain(e, -1)), 30), IBV_WC_REM_INV_REQ_ERR);
    CHECK(is_empty(e->recv_cq));
    stderr_names("XRC");
}

CASE(an_xrc_receiver_lasts_until_its_last_handle_is_closed)
{
    struct end *e = open_end(WITH(.type = IBV_QPT_XRC_SEND));
    struct ibv_xrcd *xrcd = open_domain(e, -1);
    struct ibv_qp *first = add_receiver(e, xrcd)->qp;
    struct ibv_qp *second = open_receiver(e, xrcd, first->qp_num);
    CHECK(second);
    OK(ibv_destroy_qp(first));
    EQUAL(send_to_srq(e, add_xrc_srq(e, xrcd), 30), IBV_WC_SUCCESS);
    expect_from_srq(e, 30);
    OK(ibv_destroy_qp(second));
    REFUSED(open_receiver(e, xrcd, e->peer.qpn), EINVAL);
    stderr_names("qp_num");
}
