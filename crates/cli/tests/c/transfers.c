/* Every byte of every opcode arrives, and no byte beside it changes. */
#include <fcntl.h>
#include <signal.h>
#include <stddef.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/wait.h>

#include "rig.h"

enum { MARGIN = 256, LARGE = (4 << 20) + 2 * MARGIN, MEDIUM = 1 << 17 };

static const struct operation {
    enum ibv_wr_opcode opcode;
    enum ibv_wc_opcode completes_as;
    bool is_send, has_immediate;
} operations[] = {
    {IBV_WR_SEND, IBV_WC_SEND, true, false},
    {IBV_WR_SEND_WITH_IMM, IBV_WC_SEND, true, true},
    {IBV_WR_RDMA_WRITE, IBV_WC_RDMA_WRITE, false, false},
    {IBV_WR_RDMA_WRITE_WITH_IMM, IBV_WC_RDMA_WRITE, false, true},
    {IBV_WR_RDMA_READ, IBV_WC_RDMA_READ, false, false},
};

struct style {
    /* Scatter entries of the request and of the receive. */
    int pieces, receive_pieces;
    bool is_inline;
};

static const struct style PLAIN = {1, 1}, SCATTERED = {MAX_SGE, 3}, INLINE = {1, 1, true}, GATHERED_INLINE = {3, 2, true};

/* Cuts `length` bytes into at most `pieces` entries, with gaps between them. Returns how many there are. */
static int cut(const struct end *e, struct ibv_sge *list, int pieces, size_t offset, size_t length)
{
    int count = 0;
    for (; length; count++) {
        size_t piece = count == pieces - 1 ? length : length / 3 + 1;
        list[count] = span(e, offset, piece);
        offset += piece + 7;
        length -= piece;
    }
    return count;
}

/* Lays a message out along a list, in `image`: the buffer, or a copy of it. */
static void lay_out(const struct end *e, uint8_t *image, const struct ibv_sge *list, size_t length, uint32_t seed)
{
    uint8_t *message = malloc(length + 1);
    fill(message, length, seed);
    for (size_t done = 0; done < length; done += list++->length)
        memcpy(image + (list->addr - e->self.buffer), message + done, MIN(list->length, length - done));
    free(message);
}

static void transfer(struct end *e, const struct operation *op, struct style style, size_t length)
{
    static uint32_t seed;
    seed++;
    doing("with opcode %d, %zu bytes, %d pieces", op->opcode, length, style.pieces);
    size_t offset = 64 + seed % 16, window = length + MARGIN;
    bool is_read = op->opcode == IBV_WR_RDMA_READ;

    struct request r;
    prepare(&r, e, op->opcode, offset, length);
    int pieces = initiator ? style.pieces : op->is_send ? style.receive_pieces : 1;
    /* Every other receive is longer than its message. */
    size_t spare = !initiator && op->is_send ? seed % 2 * 19 : 0;
    r.wr.num_sge = cut(e, r.sge, pieces, offset, length + spare);

    uint8_t *expected = memset(malloc(window), BLANK, window);
    lay_out(e, expected, r.sge, length, seed);
    memset(e->buffer, BLANK, window);
    if (initiator != is_read)
        memcpy(e->buffer, expected, window);
    if (!initiator && (op->is_send || op->has_immediate))
        receive_list(e, seed, r.sge, op->is_send ? r.wr.num_sge : 0);
    meet();

    if (initiator) {
        r.wr.imm_data = htobe32(~seed);
        r.wr.send_flags |= style.is_inline ? IBV_SEND_INLINE : 0;
        for (int i = 0; style.is_inline && i < r.wr.num_sge; i++)
            r.sge[i].lkey = 0;
        OK(post(e, &r.wr));
        struct ibv_wc wc = SENT(e, IBV_WC_SUCCESS);
        EQUAL(wc.wr_id, offset);
        EQUAL(wc.opcode, op->completes_as);
        if (is_read)
            EQUAL(wc.byte_len, length);
    } else if (op->is_send || op->has_immediate) {
        struct ibv_wc wc = RECEIVED(e, IBV_WC_SUCCESS);
        EQUAL(wc.wr_id, seed);
        EQUAL(wc.opcode, op->is_send ? IBV_WC_RECV : IBV_WC_RECV_RDMA_WITH_IMM);
        EQUAL(wc.byte_len, length);
        EQUAL(!!(wc.wc_flags & IBV_WC_WITH_IMM), op->has_immediate);
        if (op->has_immediate)
            EQUAL(be32toh(wc.imm_data), ~seed);
    }
    meet();

    for (size_t i = 0; i < window; i++)
        if (e->buffer[i] != expected[i])
            FAIL("byte %zu is %#x, not %#x; the message starts at %zu", i, e->buffer[i], expected[i], offset);
    CHECK(is_empty(e->send_cq) && is_empty(e->recv_cq));
    free(expected);
}

static void atomics(struct end *e)
{
    static const struct {
        enum ibv_wr_opcode opcode;
        uint64_t before, operand, swap, after;
    } steps[] = {
        {IBV_WR_ATOMIC_FETCH_AND_ADD, 0x01020304ffffffff, 0x1000000000000001, 0, 0x1102030500000000},
        {IBV_WR_ATOMIC_FETCH_AND_ADD, 5, -7, 0, -2},
        {IBV_WR_ATOMIC_CMP_AND_SWP, 0x1122334455667788, 0x1122334455667788, 0xa1a2a3a4a5a6a7a8, 0xa1a2a3a4a5a6a7a8},
        {IBV_WR_ATOMIC_CMP_AND_SWP, 0x1122334455667788, 0x0122334455667788, 9, 0x1122334455667788},
    };
    for (size_t i = 0; i < COUNT(steps); i++) {
        doing("in atomic %zu", i);
        uint64_t *word = (uint64_t *)memset(e->buffer, BLANK, 24) + 1;
        if (!initiator)
            *word = steps[i].before;
        meet();
        if (initiator) {
            struct request r;
            prepare(&r, e, steps[i].opcode, 8, 8);
            r.wr.wr.atomic.compare_add = steps[i].operand;
            r.wr.wr.atomic.swap = steps[i].swap;
            OK(post(e, &r.wr));
            bool adds = steps[i].opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
            EQUAL(SENT(e, IBV_WC_SUCCESS).opcode, adds ? IBV_WC_FETCH_ADD : IBV_WC_COMP_SWAP);
        }
        meet();
        EQUAL(*word, initiator ? steps[i].before : steps[i].after);
        check_blank(word - 1, 8);
        check_blank(word + 1, 8);
    }
}

/* Every length up to 130, then each power of two and its neighbours. */
static void sweep(struct end *e, struct style style)
{
    size_t limit = style.is_inline ? MAX_INLINE : e->options.size - MARGIN;
    for (const struct operation *op = operations; op < operations + COUNT(operations); op++) {
        if (style.is_inline && op->opcode == IBV_WR_RDMA_READ)
            continue;
        for (size_t length = 0; length <= MIN(130, limit); length++)
            transfer(e, op, style, length);
        for (size_t power = 256; power < limit; power *= power < 1 << 14 ? 2 : 4)
            for (size_t length = power - 1; length <= power + 1; length++)
                transfer(e, op, style, length);
    }
    atomics(e);
    close_end(e);
}

CASE(every_opcode_moves_every_byte) { sweep(connected_pair(WITH(.size = LARGE)), PLAIN); }
CASE(scatter_lists_move_every_byte) { sweep(connected_pair(WITH(.size = LARGE)), SCATTERED); }
CASE(inline_requests_move_every_byte) { sweep(connected_pair(WITH()), INLINE); }
CASE(inline_lists_move_every_byte) { sweep(connected_pair(WITH()), GATHERED_INLINE); }
CASE(the_wr_calls_move_every_byte) { sweep(connected_pair(WITH(.size = LARGE, .extended = true)), PLAIN); }
CASE(the_wr_calls_move_scatter_lists) { sweep(connected_pair(WITH(.size = MEDIUM, .extended = true)), SCATTERED); }
CASE(the_wr_calls_move_inline_data) { sweep(connected_pair(WITH(.extended = true)), INLINE); }
CASE(the_wr_calls_move_inline_lists) { sweep(connected_pair(WITH(.extended = true)), GATHERED_INLINE); }

static void sweep_memory(void *memory)
{
    CHECK(memory != MAP_FAILED);
    sweep(join(open_end(WITH(.memory = memory, .size = MEDIUM))), SCATTERED);
}

/* The region starts in the middle of the mapping, and the mapping in the middle of the file. */
static uint8_t *map_file(int fd, int sharing)
{
    OK(ftruncate(fd, 3 * MEDIUM));
    uint8_t *mapping = mmap(NULL, 2 * MEDIUM, PROT_READ | PROT_WRITE, sharing, fd, MEDIUM);
    CHECK(mapping != MAP_FAILED);
    return mapping + 4096 + 8;
}

static const char *file_name(void) { return initiator ? "initiator.data" : "target.data"; }
static int create_file(void) { return open(file_name(), O_RDWR | O_CREAT | O_EXCL, 0600); }

CASE(a_region_may_lie_on_the_stack)
{
    uint64_t memory[MEDIUM / 8];
    split();
    sweep_memory(memory);
}

CASE(a_region_may_lie_in_static_memory)
{
    static uint64_t memory[MEDIUM / 8];
    split();
    sweep_memory(memory);
}

CASE(a_region_may_lie_in_shared_anonymous_memory)
{
    split();
    sweep_memory(mmap(NULL, MEDIUM, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
}

CASE(a_region_may_lie_in_a_memfd)
{
    split();
    sweep_memory(map_file(memfd_create("region", 0), MAP_SHARED));
}

CASE(a_region_may_lie_in_a_shared_file_mapping)
{
    split();
    int fd = create_file();
    uint8_t *memory = map_file(fd, MAP_SHARED);
    close(fd);
    sweep_memory(memory);
}

CASE(a_region_stays_with_its_file_when_another_takes_the_name)
{
    split();
    int fd = create_file();
    uint8_t *memory = map_file(fd, MAP_SHARED);
    close(fd);
    OK(unlink(file_name()));
    OK(ftruncate(create_file(), 3 * MEDIUM));
    sweep_memory(memory);
}

CASE(a_region_in_a_private_file_mapping_leaves_the_file_alone)
{
    static uint8_t contents[3 * MEDIUM], zeroes[3 * MEDIUM];
    split();
    int fd = create_file();
    sweep_memory(map_file(fd, MAP_PRIVATE));
    EQUAL(pread(fd, contents, sizeof contents, 0), sizeof contents);
    OK(memcmp(contents, zeroes, sizeof contents));
}

CASE(transfers_work_where_process_vm_calls_are_denied)
{
    deny_cross_memory();
    OK(system("\"$SOFTFABRIC_AGENT\" doctor | grep -q '^note  cross-memory attach: refused.*two copies'"));
    sweep(connected_pair(WITH(.size = MEDIUM)), SCATTERED);
}

CASE(transfers_work_through_proc_mem_when_chosen)
{
    OK(setenv("SOFTFABRIC_PEER_MEMORY", "proc-mem", 1));
    sweep(connected_pair(WITH(.size = MEDIUM)), SCATTERED);
}

static void reach_passive_target(bool stopped)
{
    struct end *e = connected_pair(WITH());
    fill(e->buffer + (initiator ? 0 : 20000), 20000, initiator ? 1 : 2);
    meet();
    if (initiator) {
        if (stopped) {
            OK(kill(target_pid, SIGSTOP));
            EQUAL(waitpid(target_pid, NULL, WUNTRACED), target_pid);
        }
        perform(e, IBV_WR_RDMA_WRITE, 0, 20000);
        perform(e, IBV_WR_RDMA_READ, 20000, 20000);
        perform(e, IBV_WR_ATOMIC_FETCH_AND_ADD, 40000, 8);
        OK(kill(target_pid, SIGCONT));
    }
    meet();
    check_filled(e->buffer, 20000, 1);
    check_filled(e->buffer + 20000, 20000, 2);
    EQUAL(*(uint64_t *)(e->buffer + 40000), 0x0101010101010101 * (uint64_t)BLANK + !initiator);
}

CASE(a_sleeping_target_is_written_and_read) { reach_passive_target(false); }
CASE(a_stopped_target_is_written_and_read) { reach_passive_target(true); }
