/* A card needs no descriptor, no address space and no daemon to connect a queue pair or to send. */
#include <signal.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include "rig.h"

enum { WINDOW = 16, LARGE = 200 << 10, ROOM = WINDOW * LARGE };

static void stream(struct end *e, bool sends, size_t length, int count)
{
    for (int n = 0; !sends && n < WINDOW; n++)
        receive(e, n * length, length);
    meet();
    for (int n = 0, posted = 0; n < count; n++) {
        for (; sends && posted < count && posted < n + WINDOW; posted++) {
            stamp(e->buffer + posted % WINDOW * length, length, posted);
            start(e, IBV_WR_SEND, posted % WINDOW * length, length);
        }
        struct ibv_wc wc = spin_for_completion(sends ? e->send_cq : e->recv_cq);
        EQUAL(wc.status, IBV_WC_SUCCESS);
        EQUAL(wc.wr_id, n % WINDOW * length);
        check_stamped(e->buffer + wc.wr_id, length, n);
        if (!sends && n + WINDOW < count)
            receive(e, wc.wr_id, length);
    }
}

static void write_read_and_add(struct end *e)
{
    stamp(e->buffer, LARGE, 7);
    perform(e, IBV_WR_RDMA_WRITE, 0, LARGE);
    memset(e->buffer, BLANK, LARGE);
    perform(e, IBV_WR_RDMA_READ, 0, LARGE);
    check_stamped(e->buffer, LARGE, 7);
    uint64_t *word = (uint64_t *)e->buffer, before = *word;
    for (int i = 0; i < 2; i++) {
        perform(e, IBV_WR_ATOMIC_FETCH_AND_ADD, 0, 8);
        EQUAL(*word, before + i);
    }
}

/* Each side in turn streams to the other while that polls, and then reaches its memory while it sleeps. */
static void carry_everything(struct end *e)
{
    for (int turn = 0; turn < 2; turn++) {
        bool sends = initiator == (turn == 0);
        stream(e, sends, 64, 2000);
        stream(e, sends, LARGE, 100);
        meet();
        if (sends)
            write_read_and_add(e);
        meet();
    }
}

static void limit(int resource, rlim_t most)
{
    struct rlimit limits;
    OK(getrlimit(resource, &limits));
    limits.rlim_cur = most < limits.rlim_max ? most : limits.rlim_max;
    OK(setrlimit(resource, &limits));
}

static void use_up_the_descriptors(void)
{
    limit(RLIMIT_NOFILE, 256);
    while (dup(STDERR_FILENO) >= 0)
        continue;
    EQUAL(errno, EMFILE);
}

/* The stack counts as address space too, and a program that cannot grow it ends whatever library it uses. */
__attribute__((noinline)) static void grow_the_stack(void)
{
    volatile char room[256 << 10];
    for (size_t i = 0; i < sizeof room; i += 1024)
        room[i] = 0;
}

static void use_up_the_address_space(void)
{
    static void *volatile kept;
    grow_the_stack();
    limit(RLIMIT_AS, status_bytes("VmSize") + (4 << 20));
    for (size_t size = 1 << 20; size >= (size_t)getpagesize(); size /= 2)
        while (mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) != MAP_FAILED)
            continue;
    /* The allocator keeps free blocks of each small size apart. */
    for (size_t size = 4096; size; size -= 8)
        while ((kept = malloc(size)))
            continue;
}

static struct end *connected_after(void (*use_up)(void), struct options options)
{
    split();
    struct end *e = open_end(options);
    use_up();
    return join(e);
}

CASE(connecting_and_sending_need_no_descriptor)
{
    carry_everything(connected_after(use_up_the_descriptors, WITH(.size = ROOM)));
}

CASE(a_completion_event_needs_no_descriptor)
{
    struct end *e = connected_after(use_up_the_descriptors, WITH(.channel = true));
    receive(e, 0, 8);
    OK(ibv_req_notify_cq(e->recv_cq, 0));
    meet();
    perform(e, IBV_WR_SEND, 8, 8);
    WAIT_UNTIL(is_readable(e->channel->fd));
    OK(ibv_get_cq_event(e->channel, &(struct ibv_cq *){0}, &(void *){0}));
    RECEIVED(e, IBV_WC_SUCCESS);
}

CASE(connecting_and_sending_need_no_address_space)
{
    carry_everything(connected_after(use_up_the_address_space, WITH(.size = ROOM)));
}

/* The library may have some memory in hand, so the first few calls may succeed. */
#define RUNS_OUT(make) \
    do { \
        for (int i = 0; (errno = 0, make); i++) \
            CHECK(i < 10000); \
        EQUAL(errno, ENOMEM); \
    } while (0)

CASE(creating_a_queue_without_memory_is_enomem_and_works_again_later)
{
    static const int depths[] = {4096, 64, 1};
    struct end *e = open_end(WITH());
    stderr_names("memory");
    use_up_the_address_space();
    for (size_t size = 0; size < COUNT(depths); size++) {
        int depth = depths[size];
        struct ibv_qp_init_attr attr = {
            .send_cq = e->send_cq, .recv_cq = e->recv_cq, .cap = {depth, depth, 1, 1}, .qp_type = IBV_QPT_RC};
        doing("with a depth of %d", depth);
        RUNS_OUT(ibv_create_cq(e->context, depth, NULL, NULL, 0));
        RUNS_OUT(ibv_create_qp(e->pd, &attr));
    }
    limit(RLIMIT_AS, RLIM_INFINITY);
    struct end *later = open_sibling(e);
    bring_up(later);
    receive(later, 0, 8);
    perform(later, IBV_WR_SEND, 8, 8);
    RECEIVED(later, IBV_WC_SUCCESS);
}

CASE(a_file_size_limit_of_100_mib_is_enough)
{
    OK(setrlimit(RLIMIT_FSIZE, &(struct rlimit){100 << 20, 100 << 20}));
    carry_everything(connected_pair(WITH(.size = ROOM)));
}

CASE(an_address_space_of_1_gib_is_enough)
{
    limit(RLIMIT_AS, 1 << 30);
    carry_everything(connected_pair(WITH(.size = ROOM)));
}

/* Goes on for over a second, so that a timer of the library's that watches the agent would fire. */
static void keep_carrying(struct end *e)
{
    double until = now() + 1.2;
    meet();
    for (bool goes_on = true; goes_on;) {
        carry_everything(e);
        goes_on = now() < until;
        initiator ? tell(&goes_on, sizeof goes_on) : hear(&goes_on, sizeof goes_on);
    }
}

CASE(a_connection_works_quietly_while_the_agent_is_stopped)
{
    struct end *e = connected_pair(WITH(.size = ROOM));
    int stop = initiator ? stop_the_agent_of(getpid()) : -1;
    keep_carrying(e);
    if (initiator)
        OK(close(stop));
}

CASE(a_connection_works_quietly_after_the_agent_is_killed)
{
    struct end *e = connected_pair(WITH(.size = ROOM));
    if (initiator)
        OK(kill(the_agent(), SIGKILL));
    keep_carrying(e);
}
