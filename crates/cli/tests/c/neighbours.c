/* Other libraries hook the same memory calls. Each of them and softfabric must see a block go. */
#include <dlfcn.h>
#include <malloc.h>
#include <rdma/fi_domain.h>

#include "rig.h"

enum { SIZE = 4 << 20 };

static void *symbol(const char *library, const char *name)
{
    void *handle = dlopen(library, RTLD_NOW), *found = handle ? dlsym(handle, name) : NULL;
    if (!found)
        FAIL("%s", dlerror());
    return found;
}
#define FROM(library, name) ((typeof(&name))symbol(library, #name))

/* Frees a block that has a mapping of its own, or one that the heap then shrinks by, and takes its place again. */
static void expect_a_freed_block_to_be_lost(bool is_mapped)
{
    struct end *e = open_end(WITH());
    bring_up(e);
    CHECK(mallopt(M_MMAP_THRESHOLD, is_mapped ? SIZE / 2 : 2 * SIZE) && mallopt(M_TRIM_THRESHOLD, SIZE / 4));
    struct ibv_mr *mr = ibv_reg_mr(e->pd, malloc(SIZE), SIZE, FULL_ACCESS);
    struct request r;
    prepare(&r, e, IBV_WR_RDMA_READ, 0, 8);
    r.wr.wr.rdma.remote_addr = (uintptr_t)mr->addr + SIZE / 2, r.wr.wr.rdma.rkey = mr->rkey;
    OK(post(e, &r.wr));
    SENT(e, IBV_WC_SUCCESS);
    free(mr->addr);
    malloc_trim(0);
    void *volatile again = malloc(SIZE);
    OK(post(e, &r.wr));
    SENT(e, IBV_WC_REM_ACCESS_ERR);
    stderr_names("after it was registered");
    free(again);
}

static void expect_freed_blocks_to_be_lost(void)
{
    expect_a_freed_block_to_be_lost(true);
    expect_a_freed_block_to_be_lost(false);
}

static size_t unmapped_for_ucx;

static void count_unmapped(int type, const size_t event[2], void *argument) { unmapped_for_ucx += event[1]; }

CASE(beside_ucx)
{
    enum { UCM_EVENT_VM_UNMAPPED = 1 << 17 };
    int (*set_handler)(int, int, void *, void *) = symbol("libucs.so.0", "ucm_set_event_handler");
    OK((int8_t)set_handler(UCM_EVENT_VM_UNMAPPED, 0, count_unmapped, NULL));
    unmapped_for_ucx = 0;
    expect_a_freed_block_to_be_lost(true);
    CHECK(unmapped_for_ucx >= 2 * SIZE);
    expect_a_freed_block_to_be_lost(false);
}

static uint64_t cached_key(struct fid_domain *domain, void *memory)
{
    struct fid_mr *mr;
    OK(fi_mr_reg(domain, memory, SIZE, FI_READ | FI_REMOTE_READ, 0, 0, 0, &mr, NULL));
    uint64_t key = fi_mr_key(mr);
    OK(fi_close(&mr->fid));
    return key;
}

/* $FI_MR_CACHE_MONITOR chooses how libfabric watches. It takes its jumps out again when its domain closes. */
CASE(beside_libfabric)
{
    const char *library = "libfabric.so.1";
    struct fi_info *hints = FROM(library, fi_dupinfo)(NULL), *info;
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    hints->fabric_attr->prov_name = strdup("verbs"), hints->ep_attr->type = FI_EP_MSG, hints->mode = ~0ull;
    hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
    OK(FROM(library, fi_getinfo)(FI_VERSION(1, 17), NULL, NULL, 0, hints, &info));
    OK(FROM(library, fi_fabric)(info->fabric_attr, &fabric, NULL) || fi_domain(fabric, info, &domain, NULL));
    CHECK(mallopt(M_MMAP_THRESHOLD, SIZE / 2));
    void *block = malloc(SIZE);
    uint64_t before = cached_key(domain, block);
    free(block);
    CHECK(cached_key(domain, memset(malloc(SIZE), 1, SIZE)) != before);
    expect_freed_blocks_to_be_lost();
    OK(fi_close(&domain->fid));
    expect_freed_blocks_to_be_lost();
}
