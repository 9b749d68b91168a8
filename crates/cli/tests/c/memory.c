/* Windows, the less usual kinds of region, and the atomic write and the flush. */
#include <sys/mman.h>

#include "rig.h"

enum { BLOCK = 4096, WINDOWED = FULL_ACCESS | IBV_ACCESS_MW_BIND, ON_DEMAND = FULL_ACCESS | IBV_ACCESS_ON_DEMAND };

/* Each side offers a key, and the address by which it names the buffer's first byte. */
static void offer(struct end *e, uint32_t rkey, uint64_t start)
{
    e->self.rkey = rkey;
    e->self.buffer = start;
    exchange_addresses(e);
}

static void initiator_is_denied(struct end *e, size_t offset, size_t length)
{
    meet();
    if (initiator) {
        start(e, IBV_WR_RDMA_WRITE, offset, length);
        SENT(e, IBV_WC_REM_ACCESS_ERR);
        stderr_names("REM_ACCESS_ERR");
    }
    meet();
}

/* The initiator writes at `offset`, and the target finds the bytes at `landing`. */
static void write_lands(struct end *e, size_t offset, size_t length, const void *landing)
{
    static uint32_t seed;
    seed++;
    if (initiator) {
        fill(e->buffer + offset, length, seed);
        perform(e, IBV_WR_RDMA_WRITE, offset, length);
    }
    meet();
    if (!initiator)
        check_filled(landing, length, seed);
    meet();
}

static struct ibv_mw *bind_second_page(struct end *e, enum ibv_mw_type type)
{
    struct ibv_mw *mw = ibv_alloc_mw(e->pd, type);
    struct ibv_mw_bind_info info = {e->mr, (uintptr_t)e->buffer + BLOCK, BLOCK, IBV_ACCESS_REMOTE_WRITE};
    CHECK(mw);
    if (type == IBV_MW_TYPE_1) {
        OK(ibv_bind_mw(e->qp, mw, &(struct ibv_mw_bind){.send_flags = IBV_SEND_SIGNALED, .bind_info = info}));
    } else {
        mw->rkey = ibv_inc_rkey(mw->rkey);
        OK(post(e, &(struct ibv_send_wr){.opcode = IBV_WR_BIND_MW, .send_flags = IBV_SEND_SIGNALED,
                                         .bind_mw = {mw, mw->rkey, info}}));
    }
    EQUAL(SENT(e, IBV_WC_SUCCESS).opcode, IBV_WC_BIND_MW);
    offer(e, mw->rkey, (uintptr_t)e->buffer);
    write_lands(e, BLOCK, BLOCK, e->buffer + BLOCK);
    return mw;
}

CASE(a_window_opens_its_range_alone_and_holds_its_region)
{
    struct end *e = connected_pair(WITH(.mr_access = WINDOWED));
    struct ibv_mw *mw = bind_second_page(e, IBV_MW_TYPE_1);
    initiator_is_denied(e, BLOCK + 1, BLOCK);
    check_blank(e->buffer + 2 * BLOCK, 1);
    EQUAL(ibv_dereg_mr(e->mr), EBUSY);
    OK(ibv_dealloc_mw(mw));
    OK(ibv_dereg_mr(e->mr));
}

CASE(a_type_1_window_serves_its_whole_domain_until_it_is_bound_to_nothing)
{
    struct end *e = connected_pair(WITH(.mr_access = WINDOWED));
    struct ibv_mw *mw = bind_second_page(e, IBV_MW_TYPE_1);
    write_lands(join(open_sibling(e)), BLOCK, 8, e->buffer + BLOCK);
    OK(ibv_bind_mw(e->qp, mw, &(struct ibv_mw_bind){.send_flags = IBV_SEND_SIGNALED, .bind_info.mr = e->mr}));
    SENT(e, IBV_WC_SUCCESS);
    initiator_is_denied(e, BLOCK, 8);
}

CASE(a_type_2_window_serves_one_queue_pair)
{
    struct end *e = connected_pair(WITH(.mr_access = WINDOWED));
    bind_second_page(e, IBV_MW_TYPE_2);
    initiator_is_denied(join(open_sibling(e)), BLOCK, 8);
}

CASE(a_local_invalidate_closes_a_window)
{
    struct end *e = connected_pair(WITH(.mr_access = WINDOWED));
    uint32_t rkey = bind_second_page(e, IBV_MW_TYPE_2)->rkey;
    OK(post(e, &(struct ibv_send_wr){.opcode = IBV_WR_LOCAL_INV, .send_flags = IBV_SEND_SIGNALED,
                                     .invalidate_rkey = rkey}));
    EQUAL(SENT(e, IBV_WC_SUCCESS).opcode, IBV_WC_LOCAL_INV);
    initiator_is_denied(e, BLOCK, 8);
}

CASE(a_send_with_invalidate_closes_a_window_and_names_it)
{
    struct end *e = connected_pair(WITH(.mr_access = WINDOWED));
    uint32_t rkey = bind_second_page(e, IBV_MW_TYPE_2)->rkey;
    if (!initiator)
        receive(e, 0, 8);
    meet();
    if (initiator) {
        struct request r;
        prepare(&r, e, IBV_WR_SEND_WITH_INV, 0, 8);
        r.wr.invalidate_rkey = e->peer.rkey;
        OK(post(e, &r.wr));
        SENT(e, IBV_WC_SUCCESS);
    } else {
        struct ibv_wc wc = RECEIVED(e, IBV_WC_SUCCESS);
        CHECK(wc.wc_flags & IBV_WC_WITH_INV);
        EQUAL(wc.invalidated_rkey, rkey);
    }
    initiator_is_denied(e, BLOCK, 8);
}

CASE(reregistration_moves_a_region_and_changes_its_access)
{
    struct end *e = connected_pair(WITH());
    uint8_t *moved = malloc(BLOCK);
    write_lands(e, 0, 100, e->buffer);
    if (!initiator)
        OK(ibv_rereg_mr(e->mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, moved, BLOCK, 0));
    offer(e, e->mr->rkey, (uintptr_t)moved);
    write_lands(e, 0, 100, moved);
    OK(ibv_rereg_mr(e->mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, IBV_ACCESS_LOCAL_WRITE));
    initiator_is_denied(e, 0, 100);
}

CASE(reregistration_moves_a_region_to_another_domain)
{
    struct end *e = connected_pair(WITH());
    write_lands(e, 0, 100, e->buffer);
    if (!initiator)
        OK(ibv_rereg_mr(e->mr, IBV_REREG_MR_CHANGE_PD, ibv_alloc_pd(e->context), NULL, 0, 0));
    initiator_is_denied(e, 0, 100);
}

CASE(a_region_is_named_by_its_iova_and_not_by_its_address)
{
    struct end *e = connected_pair(WITH());
    struct ibv_mr *mr = ibv_reg_mr_iova(e->pd, e->buffer, BLOCK, 0x7000, FULL_ACCESS);
    CHECK(mr);
    offer(e, mr->rkey, 0x7000);
    write_lands(e, 24, 1000, e->buffer + 24);
    offer(e, mr->rkey, (uintptr_t)e->buffer);
    initiator_is_denied(e, 24, 8);
}

static uint8_t *untouched_pages(int count)
{
    uint8_t *pages = mmap(NULL, count * BLOCK, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(pages != MAP_FAILED);
    return pages;
}

CASE(an_implicit_region_covers_memory_mapped_later)
{
    struct end *e = connected_pair(WITH());
    struct ibv_mr *mr = ibv_reg_mr(e->pd, NULL, SIZE_MAX, ON_DEMAND);
    CHECK(mr);
    uint8_t *pages = untouched_pages(4);
    offer(e, mr->rkey, (uintptr_t)pages);
    write_lands(e, 0, 4 * BLOCK, pages);
}

/* An on-demand region whose page may not be touched. Protecting it, unlike unmapping, keeps other mappings away. */
static struct ibv_sge absent_page(struct end *e)
{
    uint8_t *page = untouched_pages(1);
    struct ibv_mr *mr = ibv_reg_mr(e->pd, page, BLOCK, ON_DEMAND);
    CHECK(mr);
    OK(mprotect(page, BLOCK, PROT_NONE));
    offer(e, mr->rkey, (uintptr_t)page);
    return (struct ibv_sge){(uintptr_t)page, 16, mr->lkey};
}

CASE(a_write_to_an_unmapped_page_fails)
{
    struct end *e = connected_pair(WITH());
    struct ibv_mr *mr = ibv_reg_mr(e->pd, NULL, SIZE_MAX, ON_DEMAND);
    CHECK(mr);
    offer(e, mr->rkey, BLOCK);
    initiator_is_denied(e, 0, 16);
}

CASE(a_send_from_an_absent_page_fails)
{
    struct end *e = connected_pair(WITH());
    struct ibv_sge sge = absent_page(e);
    receive(e, 0, 16);
    meet();
    if (initiator) {
        OK(post(e, &(struct ibv_send_wr){.opcode = IBV_WR_SEND, .sg_list = &sge, .num_sge = 1}));
        SENT(e, IBV_WC_LOC_PROT_ERR);
        stderr_names("LOC_PROT_ERR");
    }
}

CASE(a_receive_into_an_absent_page_fails)
{
    struct end *e = connected_pair(WITH());
    struct ibv_sge sge = absent_page(e);
    receive_list(e, 0, &sge, 1);
    if (initiator) {
        start(e, IBV_WR_SEND, 0, 16);
        SENT(e, IBV_WC_REM_OP_ERR);
    } else {
        RECEIVED(e, IBV_WC_LOC_PROT_ERR);
        stderr_names("LOC_PROT_ERR");
    }
}

CASE(an_atomic_on_an_absent_page_fails)
{
    struct end *e = connected_pair(WITH());
    absent_page(e);
    if (initiator) {
        start(e, IBV_WR_ATOMIC_FETCH_AND_ADD, 0, 8);
        SENT(e, IBV_WC_REM_ACCESS_ERR);
        stderr_names("REM_ACCESS_ERR");
    }
}

CASE(advice_faults_pages_in_and_refuses_unmapped_ones)
{
    struct end *e = open_end(WITH());
    uint8_t *page = untouched_pages(1), resident;
    struct ibv_mr *mr = ibv_reg_mr(e->pd, page, BLOCK, ON_DEMAND);
    CHECK(mr);
    struct ibv_sge sge = {(uintptr_t)page, BLOCK, mr->lkey};
    for (int advised = 0; advised < 2; advised++) {
        OK(mincore(page, BLOCK, &resident));
        EQUAL(resident & 1, advised);
        OK(ibv_advise_mr(e->pd, IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE, IBV_ADVISE_MR_FLAG_FLUSH, &sge, 1));
    }
    OK(munmap(page, BLOCK));
    EQUAL(ibv_advise_mr(e->pd, IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE, IBV_ADVISE_MR_FLAG_FLUSH, &sge, 1), EFAULT);
    stderr_names("ibv_advise_mr");
}

CASE(device_memory_is_reached_by_copies_and_by_a_zero_based_region)
{
    struct end *e = connected_pair(WITH());
    struct ibv_dm *dm = ibv_alloc_dm(e->context, &(struct ibv_alloc_dm_attr){.length = BLOCK});
    CHECK(dm);
    struct ibv_mr *mr = ibv_reg_dm_mr(e->pd, dm, 1024, 1024, FULL_ACCESS | IBV_ACCESS_ZERO_BASED);
    CHECK(mr);
    fill(e->buffer, 512, initiator);
    OK(ibv_memcpy_to_dm(dm, 1024 + 512, e->buffer, 512));
    offer(e, mr->rkey, 0);
    perform(e, IBV_WR_RDMA_READ, 512, 512);
    check_filled(e->buffer + 512, 512, !initiator);
    perform(e, IBV_WR_RDMA_WRITE, 0, 512);
    meet();
    OK(ibv_memcpy_from_dm(e->buffer, dm, 1024, 512));
    check_filled(e->buffer, 512, !initiator);
    EQUAL(ibv_free_dm(dm), EBUSY);
    stderr_names("device memory");
    OK(ibv_dereg_mr(mr));
    OK(ibv_free_dm(dm));
}

CASE(a_null_region_swallows_writes_and_reads_as_zeroes)
{
    static const uint8_t zeroes[BLOCK];
    struct end *e = connected_pair(WITH());
    struct ibv_mr *null = ibv_alloc_null_mr(e->pd);
    CHECK(null);
    e->self.lkey = null->lkey;
    if (!initiator)
        fill(e->buffer, BLOCK, 1);
    meet();
    if (initiator) {
        perform(e, IBV_WR_RDMA_READ, 0, BLOCK);
        check_blank(e->buffer, BLOCK);
        perform(e, IBV_WR_RDMA_WRITE, 0, BLOCK);
    }
    meet();
    if (!initiator)
        OK(memcmp(e->buffer, zeroes, BLOCK));
}

CASE(an_atomic_write_stores_eight_aligned_bytes)
{
    struct end *e = connected_pair(WITH(.extended = true, .more_operations = IBV_QP_EX_WITH_ATOMIC_WRITE));
    struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(e->qp);
    uint8_t word[8];
    fill(word, 8, 1);
    for (int offset = 8; initiator && offset <= 20; offset += 12) {
        ibv_wr_start(qp);
        qp->wr_flags = IBV_SEND_SIGNALED;
        ibv_wr_atomic_write(qp, e->peer.rkey, e->peer.buffer + offset, word);
        OK(ibv_wr_complete(qp));
        SENT(e, offset == 8 ? IBV_WC_SUCCESS : IBV_WC_REM_INV_REQ_ERR);
    }
    stderr_names("aligned to a multiple of 8");
    meet();
    if (!initiator)
        check_filled(e->buffer + 8, 8, 1);
    check_blank(e->buffer + 16, 16);
}

/* Debian 12's headers predate the flush, whose entry follows the atomic write's. */
enum { WITH_FLUSH = 1 << 11, ACCESS_FLUSH_GLOBAL = 1 << 8, FLUSH_GLOBAL = 1, FLUSH_RANGE = 0, WC_FLUSH = 8 };
typedef void flush_call(struct ibv_qp_ex *, uint32_t rkey, uint64_t address, size_t length, uint8_t type, uint8_t level);

static void start_flush(struct end *e)
{
    struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(e->qp);
    flush_call *flush;
    memcpy(&flush, (char *)qp + offsetof(struct ibv_qp_ex, wr_atomic_write) + sizeof flush, sizeof flush);
    ibv_wr_start(qp);
    qp->wr_flags = IBV_SEND_SIGNALED;
    flush(qp, e->peer.rkey, e->peer.buffer, BLOCK, FLUSH_GLOBAL, FLUSH_RANGE);
    OK(ibv_wr_complete(qp));
}

CASE(a_flush_needs_the_regions_flag)
{
    struct end *e = connected_pair(WITH(.extended = true, .more_operations = WITH_FLUSH,
                                        .qp_access = REMOTE_ACCESS | ACCESS_FLUSH_GLOBAL));
    struct ibv_mr *mr = ibv_reg_mr(e->pd, e->buffer, BLOCK, FULL_ACCESS | ACCESS_FLUSH_GLOBAL);
    CHECK(mr);
    offer(e, mr->rkey, (uintptr_t)e->buffer);
    start_flush(e);
    EQUAL(SENT(e, IBV_WC_SUCCESS).opcode, WC_FLUSH);
    offer(e, e->mr->rkey, (uintptr_t)e->buffer);
    if (initiator) {
        start_flush(e);
        SENT(e, IBV_WC_REM_ACCESS_ERR);
        stderr_names("FLUSH_GLOBAL");
    }
}
