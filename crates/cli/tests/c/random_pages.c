/* Threads make random memory calls beside traffic. A model says which pages each region still has. $SEED replays a run. */
#include <pthread.h>
#include <sys/mman.h>

#include "rig.h"

enum { THREADS = 4, STEPS = 6000, PAGES = 8, BLOCKS = 8, LENGTH = 64 };
enum { READ_WRITE = PROT_READ | PROT_WRITE, PRIVATE = MAP_PRIVATE | MAP_ANONYMOUS };

/* Another thread may have been given the address of a page that is gone. */
enum page { INTACT, REPLACED, GONE };

struct worker {
    unsigned seed, first_seed;
    struct end *end;
    struct ibv_mr *mapping, *blocks[BLOCKS];
    enum page pages[PAGES];
};

static size_t page_size;

static size_t below(struct worker *w, size_t bound) { return rand_r(&w->seed) % bound; }

/* Moves bytes between the start of the worker's buffer and `there`. Returns whether that succeeded. */
static bool request(struct worker *w, enum ibv_wr_opcode opcode, struct ibv_mr *mr, void *there)
{
    struct request r;
    prepare(&r, w->end, opcode, 0, LENGTH);
    r.wr.wr.rdma.remote_addr = (uintptr_t)there, r.wr.wr.rdma.rkey = mr->rkey;
    OK(post(w->end, &r.wr));
    if (next_completion(w->end, w->end->send_cq).status == IBV_WC_SUCCESS)
        return true;
    move_to(w->end, IBV_QPS_RESET);
    bring_up(w->end);
    return false;
}

static void expect_intact(struct worker *w, struct ibv_mr *mr, uint8_t *there)
{
    uint32_t seed = rand_r(&w->seed);
    fill(w->end->buffer, LENGTH, seed);
    if (!request(w, IBV_WR_RDMA_WRITE, mr, there))
        FAIL("a write to an intact page failed, with the seed %u", w->first_seed);
    OK(mr == w->mapping && mprotect((void *)((uintptr_t)there & -page_size), page_size, PROT_READ));
    check_filled(there, LENGTH, seed);
}

static void renew_mapping(struct worker *w)
{
    for (size_t i = 0; i < PAGES && w->mapping; i++)
        OK(w->pages[i] != GONE && munmap(w->mapping->addr + i * page_size, page_size));
    OK(w->mapping && ibv_dereg_mr(w->mapping));
    void *memory = mmap(NULL, PAGES * page_size, READ_WRITE, PRIVATE, -1, 0);
    CHECK(w->mapping = ibv_reg_mr(w->end->pd, memory, PAGES * page_size, FULL_ACCESS));
    memset(w->pages, INTACT, sizeof w->pages);
}

static void change_page(struct worker *w, size_t index)
{
    uint8_t *page = w->mapping->addr + index * page_size;
    enum page *state = &w->pages[index];
    switch (*state == GONE ? -1 : below(w, 9)) {
    case 0:
        OK(munmap(page, page_size));
        *state = GONE;
        break;
    case 1:
        CHECK(mmap(page, page_size, READ_WRITE, PRIVATE | MAP_FIXED, -1, 0) == page);
        *state = REPLACED;
        break;
    case 2:
        OK(madvise(page, page_size, MADV_DONTNEED));
        *state = REPLACED;
        break;
    case 3: {
        void *to = mmap(NULL, page_size, PROT_NONE, PRIVATE, -1, 0);
        OK(munmap(mremap(page, page_size, page_size, MREMAP_MAYMOVE | MREMAP_FIXED, to), page_size));
        *state = GONE;
        break;
    }
    case 4:
        OK(madvise(page, page_size, MADV_FREE));
        break;
    case 5:
        CHECK(munmap(page + 1, page_size) && mmap(page, page_size, READ_WRITE, MAP_SHARED | MAP_FIXED, -1, 0) == MAP_FAILED);
        break;
    case 6 ... 8:
        OK(mprotect(page, page_size, (int[]){PROT_NONE, PROT_READ, READ_WRITE}[below(w, 3)]));
    }
}

static void use_page(struct worker *w, size_t index)
{
    uint8_t *there = w->mapping->addr + index * page_size + below(w, page_size - LENGTH);
    if (w->pages[index] == INTACT)
        expect_intact(w, w->mapping, there);
    else if (request(w, below(w, 2) ? IBV_WR_RDMA_WRITE : IBV_WR_RDMA_READ, w->mapping, there))
        FAIL("a request was served on a new page, with the seed %u", w->first_seed);
}

static size_t block_size(struct worker *w) { return (2 * LENGTH << below(w, 15)) + below(w, 1000); }

/* As under a registration cache, the region outlives its block. Only the allocator knows whether the pages do. */
static void renew_block(struct worker *w, struct ibv_mr **block)
{
    if (*block) {
        free((*block)->addr);
        request(w, IBV_WR_RDMA_READ, *block, (*block)->addr + (*block)->length / 2);
        OK(ibv_dereg_mr(*block));
    }
    size_t size = block_size(w);
    CHECK(*block = ibv_reg_mr(w->end->pd, malloc(size), size, FULL_ACCESS));
}

static void *work(void *worker)
{
    struct worker *w = worker;
    renew_mapping(w);
    for (size_t i = 0; i < BLOCKS; i++)
        renew_block(w, &w->blocks[i]);
    for (int step = 0; step < STEPS; step++) {
        struct ibv_mr **block = &w->blocks[below(w, BLOCKS)];
        switch (below(w, 20)) {
        case 0:
            renew_mapping(w);
            break;
        case 1 ... 4:
            change_page(w, below(w, PAGES));
            break;
        case 5 ... 10:
            use_page(w, below(w, PAGES));
            break;
        case 11 ... 12:
            renew_block(w, block);
            break;
        case 13 ... 15: {
            void *volatile other = malloc(block_size(w));
            free(realloc(other, block_size(w)));
            break;
        }
        default:
            expect_intact(w, *block, (*block)->addr + below(w, (*block)->length - LENGTH));
        }
    }
    return NULL;
}

CASE(no_request_fails_on_intact_pages_or_is_served_on_new_ones)
{
    static struct worker workers[THREADS];
    pthread_t threads[THREADS];
    unsigned seed = atoi(getenv("SEED") ?: "1");
    page_size = sysconf(_SC_PAGESIZE);
    for (int i = 0; i < THREADS; i++) {
        workers[i] = (struct worker){.seed = seed * THREADS + i, .first_seed = seed, .end = open_end(WITH())};
        bring_up(workers[i].end);
        OK(pthread_create(&threads[i], NULL, work, &workers[i]));
    }
    for (int i = 0; i < THREADS; i++)
        OK(pthread_join(threads[i], NULL));
    stderr_names("after it was registered");
}
