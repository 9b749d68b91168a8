/* A region names pages, not addresses: no request reaches memory that came after them, or kills a process. */
#include <malloc.h>
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/shm.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include "rig.h"

/* A block of this size has a mapping of its own. Requests aim at its middle. */
enum { SIZE = 1 << 20, MIDDLE = SIZE / 2, LENGTH = 64, SECRET = 's', WARM_UP = 300 };
enum { READ_WRITE = PROT_READ | PROT_WRITE, PRIVATE = MAP_PRIVATE | MAP_ANONYMOUS };

static size_t page_size(void) { return sysconf(_SC_PAGESIZE); }
static uint8_t *middle_page(uint8_t *memory) { return (uint8_t *)((uintptr_t)(memory + MIDDLE) & -page_size()); }

static void *mapped(void) { return mmap(NULL, SIZE, READ_WRITE, PRIVATE, -1, 0); }

static void *allocated(void)
{
    CHECK(mallopt(M_MMAP_THRESHOLD, SIZE / 2));
    return malloc(SIZE);
}

static void *attached(void)
{
    int id = shmget(IPC_PRIVATE, SIZE, 0600);
    void *memory = shmat(id, NULL, 0);
    OK(shmctl(id, IPC_RMID, NULL));
    return memory;
}

/* A block at the top of the main heap. */
static void *on_the_heap(void)
{
    CHECK(mallopt(M_MMAP_THRESHOLD, 2 * SIZE) && mallopt(M_TRIM_THRESHOLD, 0) && mallopt(M_TOP_PAD, 0));
    return malloc(SIZE);
}

/* The C library keeps no stack of this size for the next thread. */
enum { LARGE_STACK = 64 << 20 };
static pthread_t lender;
static pthread_barrier_t turn;

static void *lend_stack(void *place)
{
    uint8_t memory[SIZE];
    *(void **)place = memory;
    pthread_barrier_wait(&turn);
    pthread_barrier_wait(&turn);
    return NULL;
}

static void *on_a_stack(void)
{
    void *memory;
    pthread_attr_t large;
    OK(pthread_attr_init(&large) || pthread_attr_setstacksize(&large, LARGE_STACK) || pthread_barrier_init(&turn, NULL, 2));
    OK(pthread_create(&lender, &large, lend_stack, &memory));
    pthread_barrier_wait(&turn);
    return memory;
}

static int file;

static void *of_a_file(void)
{
    file = memfd_create("region", 0);
    OK(ftruncate(file, SIZE));
    return mmap(NULL, SIZE, READ_WRITE, MAP_SHARED, file, 0);
}

static void map_over(uint8_t *memory)
{
    CHECK(mmap(middle_page(memory), page_size(), READ_WRITE, PRIVATE | MAP_FIXED, -1, 0) != MAP_FAILED);
}

/* This tells the library nothing, so it must have seen how the old page went. */
static void map_again(uint8_t *memory)
{
    uint8_t *page = middle_page(memory);
    CHECK(mmap(page, page_size(), READ_WRITE, PRIVATE | MAP_FIXED_NOREPLACE, -1, 0) == page);
}

static void unmap(uint8_t *memory) { OK(munmap(middle_page(memory), page_size())); }
static void unmap_by_number(uint8_t *memory) { OK(syscall(SYS_munmap, middle_page(memory), page_size())); }
static void discard(uint8_t *memory) { OK(madvise(middle_page(memory), page_size(), MADV_DONTNEED)); }
static void shrink(uint8_t *memory) { CHECK(mremap(memory, SIZE, page_size(), 0) == memory); }
static void move(uint8_t *memory) { CHECK(mremap(memory, SIZE, SIZE, MREMAP_MAYMOVE | MREMAP_FIXED, mapped()) != MAP_FAILED); }
static void release(uint8_t *memory) { free(memory); }
static void reallocate(uint8_t *memory) { CHECK(realloc(memory, 1)); }
static void detach(uint8_t *memory) { OK(shmdt(memory)); }
static void end_thread(uint8_t *memory) { OK(pthread_barrier_wait(&turn) > 0 || pthread_join(lender, NULL)); }

/* Blocks that came later may lie above it, and then only this gives its pages back. */
static void trim(uint8_t *memory)
{
    free(memory);
    malloc_trim(0);
}

/* It fails, and discards what is mapped all the same. */
static void discard_across_a_hole(uint8_t *memory)
{
    uint8_t *hole = middle_page(memory) - page_size();
    OK(munmap(hole, page_size()));
    CHECK(madvise(hole, 2 * page_size(), MADV_DONTNEED) && errno == ENOMEM);
}

static void discard_up_to_a_locked_page(uint8_t *memory)
{
    OK(mlock(middle_page(memory) + page_size(), 1));
    CHECK(madvise(middle_page(memory), 3 * page_size(), MADV_DONTNEED) && errno == EINVAL);
}

static void map_another_part_of_the_file(uint8_t *memory)
{
    CHECK(mmap(middle_page(memory), page_size(), READ_WRITE, MAP_SHARED | MAP_FIXED, file, 0) != MAP_FAILED);
}

static void truncate_file(uint8_t *memory) { OK(ftruncate(file, 0) || close(file) || !memory); }

static const struct loss {
    const char *name;
    void *(*make)(void);
    void (*lose)(uint8_t *), (*replace)(uint8_t *);
    bool is_readable_after;
} losses[] = {
    {"munmap", mapped, unmap},
    {"munmap, then mmap", mapped, unmap, map_again, true},
    {"syscall(SYS_munmap)", mapped, unmap_by_number, map_again, true},
    {"a mapping over it", mapped, map_over, NULL, true},
    {"madvise", mapped, discard, NULL, true},
    {"mremap that shrinks", mapped, shrink, map_again, true},
    {"mremap that moves", mapped, move, map_again, true},
    {"free", allocated, release, map_again, true},
    {"realloc", allocated, reallocate, map_again, true},
    {"shmdt", attached, detach, map_again, true},
    {"a thread's end", on_a_stack, end_thread, map_again, true},
    {"malloc_trim", on_the_heap, trim},
    {"madvise across a hole", mapped, discard_across_a_hole, NULL, true},
    {"madvise that stops halfway", mapped, discard_up_to_a_locked_page, NULL, true},
    {"a mapping of another part of its file", of_a_file, map_another_part_of_the_file, NULL, true},
    {"ftruncate", of_a_file, truncate_file},
};

static void transfer(struct end *e, enum ibv_wr_opcode opcode, enum ibv_wc_status status)
{
    start(e, opcode, MIDDLE, opcode == IBV_WR_ATOMIC_FETCH_AND_ADD ? 8 : LENGTH);
    SENT(e, status);
}

/* Steady traffic to a target that polls, which takes the fastest paths. */
static void warm_up(struct end *e, enum ibv_wr_opcode opcode)
{
    for (int i = 0; i < WARM_UP && initiator; i++)
        transfer(e, opcode == IBV_WR_SEND ? IBV_WR_RDMA_WRITE : opcode, IBV_WC_SUCCESS);
    while (!initiator && !is_readable(peer_socket))
        CHECK(is_empty(e->recv_cq));
    meet();
}

/* One side loses a page of its region in each way, and then a request names that page. */
static void lose_pages(bool at_initiator, enum ibv_wr_opcode opcode, enum ibv_wc_status status)
{
    split();
    bool loses = initiator == at_initiator;
    for (size_t round = 0; round < 2 * COUNT(losses); round++) {
        const struct loss *loss = &losses[round / 2];
        doing("after %s%s", loss->name, round % 2 ? ", under steady traffic" : "");
        uint8_t *memory = loses ? loss->make() : mapped();
        struct end *e = join(open_end(WITH(.memory = memory, .size = SIZE)));
        if (round % 2)
            warm_up(e, opcode);
        if (!initiator)
            receive(e, MIDDLE, LENGTH);
        if (loses) {
            loss->lose(memory);
            if (loss->replace)
                loss->replace(memory);
        }
        bool is_readable_after = !loses || loss->is_readable_after;
        if (is_readable_after)
            memset(memory + MIDDLE, loses ? SECRET : BLANK, LENGTH);
        meet();
        if (initiator)
            transfer(e, opcode, status);
        while (!initiator && !is_readable(peer_socket))
            ibv_poll_cq(e->send_cq, 1, &(struct ibv_wc){0});
        meet();
        for (int i = 0; i < LENGTH && is_readable_after; i++)
            EQUAL(memory[MIDDLE + i], loses ? SECRET : BLANK);
        close_end(e);
    }
    stderr_names("freed, unmapped or replaced after it was registered");
}

CASE(a_write_reaches_no_lost_page) { lose_pages(false, IBV_WR_RDMA_WRITE, IBV_WC_REM_ACCESS_ERR); }
CASE(a_read_reaches_no_lost_page) { lose_pages(false, IBV_WR_RDMA_READ, IBV_WC_REM_ACCESS_ERR); }
CASE(an_atomic_reaches_no_lost_page) { lose_pages(false, IBV_WR_ATOMIC_FETCH_AND_ADD, IBV_WC_REM_ACCESS_ERR); }
CASE(a_receive_reaches_no_lost_page) { lose_pages(false, IBV_WR_SEND, IBV_WC_REM_OP_ERR); }
CASE(a_send_takes_nothing_from_a_lost_page) { lose_pages(true, IBV_WR_SEND, IBV_WC_LOC_PROT_ERR); }
CASE(a_read_puts_nothing_in_a_lost_page) { lose_pages(true, IBV_WR_RDMA_READ, IBV_WC_LOC_PROT_ERR); }

static void set_access(uint8_t *memory, int access) { OK(mprotect(memory, SIZE, access)); }
static void make_read_only(uint8_t *memory) { set_access(memory, PROT_READ); }
static void forbid(uint8_t *memory) { set_access(memory, PROT_NONE); }
static void forbid_and_allow(uint8_t *memory) { forbid(memory), set_access(memory, READ_WRITE); }
static void advise_free(uint8_t *memory) { OK(madvise(memory, SIZE, MADV_FREE) || madvise(memory, SIZE, MADV_PAGEOUT)); }
static void grow(uint8_t *memory) { CHECK(mremap(memory, SIZE, 2 * SIZE, 0) == memory || errno == ENOMEM); }
static void map_the_file_over(uint8_t *memory) { CHECK(mmap(memory, SIZE, READ_WRITE, MAP_SHARED | MAP_FIXED, file, 0) == memory); }

static void map_the_file_again(uint8_t *memory)
{
    OK(munmap(memory, SIZE));
    CHECK(mmap(memory, SIZE, READ_WRITE, MAP_SHARED | MAP_FIXED_NOREPLACE, file, 0) == memory);
}

static void make_refused_calls(uint8_t *memory)
{
    uint8_t *page = middle_page(memory);
    OK(mlock(page, 1));
    CHECK(madvise(page, page_size(), MADV_DONTNEED) && madvise(page, page_size(), MADV_REMOVE));
    CHECK(munmap(page + 1, page_size()) && munmap(page, SIZE_MAX / 2) && shmdt(memory));
    CHECK(mmap(page, page_size(), READ_WRITE, MAP_SHARED | MAP_FIXED, 9999, 0) == MAP_FAILED);
    CHECK(mmap(page, page_size(), READ_WRITE, PRIVATE | MAP_FIXED_NOREPLACE, -1, 0) == MAP_FAILED);
    CHECK(mremap(NULL, page_size(), page_size(), MREMAP_FIXED, page) == MAP_FAILED);
}

static void *write_only(void) { return mmap(NULL, SIZE, PROT_WRITE, PRIVATE, -1, 0); }

struct keep {
    const char *name;
    void *(*make)(void);
    void (*change)(uint8_t *);
};

static const struct keep protections[] = {
    {"PROT_READ", mapped, make_read_only},
    {"PROT_NONE", mapped, forbid},
    {"mprotect and back", mapped, forbid_and_allow},
    {"mprotect of memory that was only writable", write_only, make_read_only},
};

static const struct keep other_keeps[] = {
    {"MADV_FREE", mapped, advise_free},
    {"calls that were refused", mapped, make_refused_calls},
    {"mremap that grows", mapped, grow},
    {"madvise on shared memory", attached, discard},
    {"the same mapping over it", of_a_file, map_the_file_over},
    {"munmap and the same mapping", of_a_file, map_the_file_again},
};

enum { WRITTEN = MIDDLE, READ = MIDDLE + 128, DELIVERED = MIDDLE + 256, WORD = MIDDLE + 384 };

/* Both sides make each change, and then bytes move by every kind of request. */
static void keep_pages(const struct keep *keeps, size_t count)
{
    split();
    for (size_t round = 0; round < 2 * count; round++) {
        const struct keep *keep = &keeps[round / 2];
        doing("after %s%s", keep->name, round % 2 ? ", under steady traffic" : "");
        uint8_t *memory = keep->make();
        struct end *e = join(open_end(WITH(.memory = memory, .size = SIZE)));
        if (round % 2)
            warm_up(e, IBV_WR_RDMA_WRITE);
        fill(memory + (initiator ? WRITTEN : READ), LENGTH, 1);
        fill(memory + DELIVERED, initiator ? LENGTH : 0, 1);
        *(uint64_t *)(memory + WORD) = initiator ? 0 : 41;
        if (!initiator)
            receive(e, DELIVERED, LENGTH);
        keep->change(memory);
        meet();
        if (initiator) {
            perform(e, IBV_WR_RDMA_WRITE, WRITTEN, LENGTH);
            perform(e, IBV_WR_RDMA_READ, READ, LENGTH);
            perform(e, IBV_WR_ATOMIC_FETCH_AND_ADD, WORD, 8);
            perform(e, IBV_WR_SEND, DELIVERED, LENGTH);
        } else {
            RECEIVED(e, IBV_WC_SUCCESS);
        }
        meet();
        set_access(memory, READ_WRITE);
        for (size_t offset = WRITTEN; offset < WORD; offset += 128)
            check_filled(memory + offset, LENGTH, 1);
        EQUAL(*(uint64_t *)(memory + WORD), initiator ? 41 : 42);
        close_end(e);
    }
}

CASE(protecting_private_pages_leaves_a_region_working) { keep_pages(protections, COUNT(protections)); }
CASE(calls_that_take_no_page_leave_a_region_working) { keep_pages(other_keeps, COUNT(other_keeps)); }

static size_t present_pages(void *memory)
{
    unsigned char states[SIZE / 4096];
    size_t count = 0;
    OK(mincore(memory, SIZE, states));
    for (size_t i = 0; i < SIZE / page_size(); i++)
        count += states[i] & 1;
    return count;
}

CASE(registering_faults_pages_in_unless_it_is_on_demand)
{
    struct ibv_pd *pd = ibv_alloc_pd(open_device());
    void *memory = mapped();
    CHECK(ibv_reg_mr(pd, memory, SIZE, FULL_ACCESS | IBV_ACCESS_ON_DEMAND));
    EQUAL(present_pages(memory), 0);
    CHECK(ibv_reg_mr(pd, memory, SIZE, FULL_ACCESS));
    EQUAL(present_pages(memory), SIZE / page_size());
}

CASE(registering_fails_where_pages_cannot_be_had)
{
    struct ibv_pd *pd = ibv_alloc_pd(open_device());
    void *memory = of_a_file();
    OK(ftruncate(file, MIDDLE));
    REFUSED(ibv_reg_mr(pd, memory, SIZE, FULL_ACCESS), EFAULT);
    stderr_names("no page can be had at %p", memory + MIDDLE);
    size_t too_much = 2 * sysconf(_SC_PHYS_PAGES) * page_size();
    memory = mmap(NULL, too_much, READ_WRITE, PRIVATE | MAP_NORESERVE, -1, 0);
    REFUSED(ibv_reg_mr(pd, memory, too_much, FULL_ACCESS), ENOMEM);
    stderr_names("register a sparse range with IBV_ACCESS_ON_DEMAND");
}

CASE(the_other_pages_of_a_region_go_on_working_and_new_ones_can_be_registered)
{
    struct end *e = open_end(WITH(.memory = mapped(), .size = SIZE));
    bring_up(e);
    map_over(e->buffer);
    struct ibv_mr *again = ibv_reg_mr(e->pd, e->buffer + MIDDLE, LENGTH, FULL_ACCESS);
    fill(e->buffer, LENGTH, 1);
    size_t offsets[] = {MIDDLE - LENGTH, MIDDLE + page_size(), MIDDLE};
    for (size_t i = 0; i < COUNT(offsets); i++) {
        struct request r;
        prepare(&r, e, IBV_WR_RDMA_WRITE, 0, LENGTH);
        r.wr.wr.rdma.remote_addr += offsets[i];
        r.wr.wr.rdma.rkey = offsets[i] == MIDDLE ? again->rkey : e->mr->rkey;
        OK(post(e, &r.wr));
        SENT(e, IBV_WC_SUCCESS);
        check_filled(e->buffer + offsets[i], LENGTH, 1);
    }
}

CASE(a_completed_send_is_in_place_and_never_lands_again)
{
    struct end *e = connected_pair(WITH());
    fill(e->buffer, initiator ? LENGTH : 0, 1);
    if (!initiator)
        receive(e, 0, LENGTH);
    meet();
    if (initiator)
        perform(e, IBV_WR_SEND, 0, LENGTH);
    meet();
    check_filled(e->buffer, LENGTH, 1);
    memset(e->buffer, BLANK, LENGTH);
    if (!initiator)
        RECEIVED(e, IBV_WC_SUCCESS);
    check_blank(e->buffer, LENGTH);
}

/* The kernel keeps peers out of an undumpable process, so long requests reach it in fragments. */
CASE(a_write_that_loses_its_later_pages_fails_in_its_turn_at_an_undumpable_target)
{
    enum { KEPT = 1 << 16, NOBODY = 65534 };
    /* Root would not be kept out. */
    OK(!geteuid() && setuid(NOBODY));
    split();
    OK(prctl(PR_SET_DUMPABLE, initiator));
    struct end *e = join(open_end(WITH(.memory = of_a_file(), .size = SIZE)));
    if (initiator) {
        fill(e->buffer, SIZE, 1);
        perform(e, IBV_WR_RDMA_WRITE, 0, MIDDLE);
        OK(ftruncate(file, MIDDLE + KEPT));
        OK(kill(target_pid, SIGSTOP));
        EQUAL(waitpid(target_pid, NULL, WUNTRACED), target_pid);
        start(e, IBV_WR_RDMA_WRITE, 0, LENGTH);
        start(e, IBV_WR_RDMA_WRITE, MIDDLE, 2 * KEPT);
        start(e, IBV_WR_RDMA_WRITE, LENGTH, LENGTH);
        CHECK(is_empty(e->send_cq));
        OK(kill(target_pid, SIGCONT));
        SENT(e, IBV_WC_SUCCESS);
        EQUAL(SENT(e, IBV_WC_LOC_PROT_ERR).wr_id, MIDDLE);
        SENT(e, IBV_WC_WR_FLUSH_ERR);
        stderr_names("IBV_WC_LOC_PROT_ERR");
    }
    meet();
    if (!initiator)
        check_filled(e->buffer, MIDDLE, 1);
}
