/* Regions in GPU memory. The suite runs these on cuda_stand_in.c, and tests/gpu on a real driver. */
#include "gpu.h"

static struct place pinned(struct ibv_pd *pd, int access)
{
    char *memory;
    OK(CUDA(cuMemHostAlloc, &memory, (size_t)ROOM, 0));
    return at(memory, pd, access);
}

static struct place managed(struct ibv_pd *pd, int access)
{
    char *memory;
    OK(CUDA(cuMemAllocManaged, &memory, (size_t)ROOM, 1));
    return at(memory, pd, access);
}

static struct place by_dma_buf(struct ibv_pd *pd, int access)
{
    char *memory = allocate(ROOM);
    int fd;
    OK(CUDA(cuMemGetHandleForAddressRange, &fd, memory, (size_t)ROOM, 1, 0ULL));
    struct ibv_mr *mr = ibv_reg_dmabuf_mr(pd, 0, ROOM, (uintptr_t)memory, fd, access);
    OK(close(fd));
    return (struct place){mr, (uintptr_t)memory, ROOM, memory, copy_by_driver};
}

CASE(data_moves_between_all_kinds_of_memory)
{
    move_between(connect_with_drivers(), (Kind *[]){on_gpu, on_heap, pinned, managed}, 4);
}

CASE(data_moves_between_the_dma_bufs_of_gpu_memory) { move_between(connect_with_drivers(), (Kind *[]){by_dma_buf}, 1); }

CASE(a_scatter_list_may_mix_kinds_of_memory)
{
    Id *id = connect_with_drivers();
    struct ibv_qp_init_attr init = {.send_cq = id->send_cq, .recv_cq = id->recv_cq, .cap = {1, 1, 2, 2}, .qp_type = IBV_QPT_RC};
    struct ibv_qp *qp = ibv_create_qp(id->pd, &init);
    struct ibv_qp_attr attr;
    struct ibv_wc wc;
    int mask;
    uint32_t peer;
    tell(&qp->qp_num, sizeof peer);
    hear(&peer, sizeof peer);
    for (int state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++) {
        attr.qp_state = state;
        OK(rdma_init_qp_attr(id, &attr, &mask));
        attr.dest_qp_num = peer;
        OK(ibv_modify_qp(qp, &attr, mask));
    }
    /* The two sides cut the message at different places, and have the kinds in opposite orders. */
    struct place first = (initiator ? on_gpu : on_heap)(id->pd, ALL_ACCESS);
    struct place second = (initiator ? on_heap : on_gpu)(id->pd, ALL_ACCESS);
    size_t cut = initiator ? 3 : 7;
    char text[] = "0123456789", found[sizeof text];
    struct ibv_sge list[] = {{first.iova, cut, first.mr->lkey}, {second.iova, sizeof text - cut, second.mr->lkey}};
    if (initiator) {
        first.copy(first.memory, text, cut);
        second.copy(second.memory, text + cut, sizeof text - cut);
        meet();
        struct ibv_send_wr *bad, wr = {.sg_list = list, .num_sge = 2, .opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED};
        OK(ibv_post_send(qp, &wr, &bad));
    } else {
        struct ibv_recv_wr *bad, wr = {.sg_list = list, .num_sge = 2};
        OK(ibv_post_recv(qp, &wr, &bad));
        meet();
    }
    WAIT_UNTIL(ibv_poll_cq(initiator ? id->send_cq : id->recv_cq, 1, &wc) == 1);
    EQUAL(wc.status, IBV_WC_SUCCESS);
    first.copy(found, first.memory, cut);
    second.copy(found + cut, second.memory, sizeof text - cut);
    OK(strcmp(found, text));
    meet();
}

static void write_after_free(bool frees, enum ibv_wc_status expected)
{
    struct place peer, own;
    Id *id = connect_both();
    own = on_gpu(id->pd, ALL_ACCESS);
    visit(&own, 64, 1, false);
    if (frees) {
        OK(CUDA(cuMemFree_v2, own.memory));
        CHECK(allocate(ROOM) == own.memory);
        visit(&own, 64, 2, false);
    }
    uint32_t rkey = swap_places(&own, &peer);
    if (initiator)
        EQUAL(request(id, IBV_WR_RDMA_WRITE, &own, &peer, rkey, 64), expected);
    meet();
    visit(&own, 64, frees ? 2 : 1, true);
}

CASE(a_write_reaches_no_later_allocation_at_the_same_address)
{
    stderr_names("IBV_WC_REM_ACCESS_ERR");
    split();
    start_driver();
    write_after_free(!initiator, IBV_WC_REM_ACCESS_ERR);
}

CASE(a_write_takes_nothing_from_a_later_allocation)
{
    stderr_names("IBV_WC_LOC_PROT_ERR");
    split();
    start_driver();
    write_after_free(initiator, IBV_WC_LOC_PROT_ERR);
}

CASE(gpu_memory_is_claimed_once_the_driver_is_loaded)
{
    struct ibv_pd *pd = ibv_alloc_pd(open_device());
    REFUSED(ibv_reg_dmabuf_mr(pd, 0, 0, 0, -1, 0), EOPNOTSUPP);
    FAILS(access("/sys/module/nvidia_peermem/version", F_OK), ENOENT);
    start_driver();
    REFUSED(ibv_reg_dmabuf_mr(pd, 0, 0, 0, -1, 0), EBADF);
    OK(access("/sys/module/nvidia_peermem/version", R_OK));
    OK(access("/sys/kernel/mm/memory_peers/nv_mem/version", R_OK));
}
