/*
 * Seconds for one step beside many objects: `scale MODE ITERATIONS COUNT SIZE`.
 *
 *   poll       poll the empty CQ of COUNT queue pairs, each of which has carried a message and has a receive posted
 *   idle       sleep for a second beside such queue pairs, with their CQ armed; only CPU time counts
 *   register   register and deregister SIZE bytes, while COUNT other regions exist
 *   fresh      the same for bytes that have never been touched
 *   touch      write to each page of SIZE fresh bytes
 *   memfd      register and deregister a sealed memfd that was made after COUNT other descriptors
 *   malloc     allocate and free SIZE bytes in a second thread, beside COUNT regions and one whose block has been freed
 *   mmap       map and unmap SIZE bytes, in a gap among COUNT regions
 *
 * The last two run without softfabric too, and then only leave the registering out.
 */
#include "pair.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/resource.h>

static struct ibv_pd *pd;
static long iterations, count, size;

static double cpu_seconds(void) { return (double)clock() / CLOCKS_PER_SEC; }

static char *fresh(size_t length)
{
    char *memory = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    MUST(memory != MAP_FAILED);
    return memory;
}

/* A queue pair that is its own peer. */
static struct ibv_qp *looped(struct ibv_cq *cq)
{
    struct ibv_qp_init_attr init = {.send_cq = cq, .recv_cq = cq, .cap = {2, 2, 1, 1}, .qp_type = IBV_QPT_RC};
    struct ibv_qp *qp = ibv_create_qp(pd, &init);
    MUST(qp);
    bring_up(qp, qp->qp_num);
    return qp;
}

static struct ibv_cq *cq_of_used_queue_pairs(struct ibv_comp_channel *channel)
{
    struct ibv_cq *cq = ibv_create_cq(pd->context, 16, NULL, channel, 0);
    struct ibv_wc wc;
    MUST(cq);
    for (long i = 0; i < count; i++) {
        struct ibv_qp *qp = looped(cq);
        struct ibv_recv_wr second = {0}, first = {.next = &second}, *bad_receive;
        struct ibv_send_wr send = {.opcode = IBV_WR_SEND}, *bad_send;
        MUST(!ibv_post_recv(qp, &first, &bad_receive) && !ibv_post_send(qp, &send, &bad_send));
        int found;
        while (!(found = ibv_poll_cq(cq, 1, &wc)))
            ;
        MUST(found == 1 && wc.status == IBV_WC_SUCCESS);
    }
    return cq;
}

static double idling(void)
{
    struct ibv_comp_channel *channel = ibv_create_comp_channel(pd->context);
    MUST(channel && !ibv_req_notify_cq(cq_of_used_queue_pairs(channel), 0));
    double start = cpu_seconds();
    sleep(iterations);
    return cpu_seconds() - start;
}

static double polls(void)
{
    struct ibv_cq *cq = cq_of_used_queue_pairs(NULL);
    struct ibv_wc wc;
    double start = now();
    for (long i = 0; i < iterations; i++)
        MUST(!ibv_poll_cq(cq, 1, &wc));
    return now() - start;
}

static void keep_region(void *memory, size_t length) { MUST(!pd || ibv_reg_mr(pd, memory, length, IBV_ACCESS_LOCAL_WRITE)); }

static void register_once(char *memory)
{
    struct ibv_mr *mr = ibv_reg_mr(pd, memory, size, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
    MUST(mr && !ibv_dereg_mr(mr));
}

static double registering(char *memory)
{
    double start = now();
    for (long i = 0; i < iterations; i++)
        register_once(memory);
    return now() - start;
}

static double registrations(void)
{
    char *memory = fresh((count + 1) * size);
    for (long i = 1; i <= count; i++)
        keep_region(memory + i * size, size);
    return registering(memory);
}

static double registrations_of_a_memfd(void)
{
    struct rlimit limit;
    MUST(!getrlimit(RLIMIT_NOFILE, &limit) && !setrlimit(RLIMIT_NOFILE, &(struct rlimit){limit.rlim_max, limit.rlim_max}));
    for (long i = 0; i < count; i++)
        MUST(dup(0) >= 0);
    int file = memfd_create("region", MFD_ALLOW_SEALING);
    MUST(!ftruncate(file, size) && !fcntl(file, F_ADD_SEALS, F_SEAL_SHRINK));
    return registering(mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
}

static void touch(char *memory)
{
    for (long offset = 0, page = getpagesize(); offset < size; offset += page)
        ((volatile char *)memory)[offset] = 1;
}

static double on_fresh_memory(void (*step)(char *))
{
    double total = 0;
    for (long i = 0; i < iterations; i++) {
        char *memory = fresh(size);
        double start = now();
        step(memory);
        total += now() - start;
        MUST(!munmap(memory, size));
    }
    return total;
}

static void *allocate_and_free(void *seconds)
{
    void *stale = malloc(size);
    keep_region(stale, size);
    free(stale);
    for (long i = 0; i < count; i++)
        keep_region(malloc(size), size);
    double start = now();
    for (long i = 0; i < iterations; i++) {
        void *volatile block = malloc(size);
        free(block);
    }
    *(double *)seconds = now() - start;
    return NULL;
}

static double allocations(void)
{
    double seconds;
    pthread_t thread;
    MUST(!pthread_create(&thread, NULL, allocate_and_free, &seconds) && !pthread_join(thread, NULL));
    return seconds;
}

static double mappings(void)
{
    long page = getpagesize();
    char *memory = fresh(count * page + size), *gap = memory + count / 2 * page;
    memset(memory, 1, count * page + size);
    for (long i = 0; i < count; i++)
        keep_region(memory + i * page + (i < count / 2 ? 0 : size), page);
    double start = now();
    for (long i = 0; i < iterations; i++)
        MUST(!munmap(gap, size) && mmap(gap, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) == gap);
    return now() - start;
}

int main(int argc, char **argv)
{
    MUST(argc == 5);
    iterations = atol(argv[2]), count = atol(argv[3]), size = atol(argv[4]);
    int devices = 0;
    pd = ibv_get_device_list(&devices) && devices ? open_domain() : NULL;
    double seconds = !strcmp(argv[1], "poll")       ? polls()
                     : !strcmp(argv[1], "idle")     ? idling()
                     : !strcmp(argv[1], "register") ? registrations()
                     : !strcmp(argv[1], "fresh")    ? on_fresh_memory(register_once)
                     : !strcmp(argv[1], "memfd")    ? registrations_of_a_memfd()
                     : !strcmp(argv[1], "malloc")   ? allocations()
                     : !strcmp(argv[1], "mmap")     ? mappings()
                                                    : on_fresh_memory(touch);
    printf("%.12f\n", seconds / iterations);
}
