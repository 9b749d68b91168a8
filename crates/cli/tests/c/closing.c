/* Closing the last context, channel and id gives back every descriptor, thread and mapping that the library took. */
#include <glob.h>

#include "ids.h"

enum { CYCLES = 500, SMALL = 8, LARGE = 600 << 10 };

struct usage {
    long descriptors, threads, shared_bytes, private_bytes;
};

static struct usage usage(void)
{
    struct usage found = {.descriptors = open_descriptors()};
    glob_t threads;
    OK(glob("/proc/self/task/*", 0, NULL, &threads));
    found.threads = threads.gl_pathc;
    globfree(&threads);

    FILE *maps = fopen("/proc/self/maps", "r");
    CHECK(maps);
    for (char line[4400], permissions[5]; fgets(line, sizeof line, maps);) {
        unsigned long start, end;
        EQUAL(sscanf(line, "%lx-%lx %4s", &start, &end, permissions), 3);
        if (!strstr(line, "[heap]") && !strstr(line, "[stack]"))
            *(permissions[3] == 's' ? &found.shared_bytes : &found.private_bytes) += end - start;
    }
    fclose(maps);
    return found;
}

/* A thread stays in /proc for a moment after it has been joined. */
static void check_nothing_is_left(struct usage before)
{
    WAIT_UNTIL(usage().threads == before.threads);
    EQUAL(usage().descriptors, before.descriptors);
    EQUAL(usage().shared_bytes, before.shared_bytes);
}

static void destroy_with_channel(Id *id)
{
    struct rdma_event_channel *channel = id->channel;
    OK(rdma_destroy_id(id));
    rdma_destroy_event_channel(channel);
}

/* The target listens on a fresh port, as the last one may still be in TCP's TIME_WAIT. */
static Id *connect_through(Id **listener)
{
    struct sockaddr_in server = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    Id *id = new_id(RDMA_PS_TCP);
    if (!initiator) {
        OK(rdma_bind_addr(id, (void *)&server));
        OK(rdma_listen(id, 1));
        server.sin_port = rdma_get_src_port(id);
        tell(&server, sizeof server);
        return expect(accepted(*listener = id), EVENT(ESTABLISHED));
    }
    hear(&server, sizeof server);
    OK(rdma_resolve_addr(id, NULL, (void *)&server, 1000));
    OK(rdma_resolve_route(expect(id, EVENT(ADDR_RESOLVED)), 1000));
    OK(rdma_connect(with_qp(expect(id, EVENT(ROUTE_RESOLVED))), NULL));
    return expect(id, EVENT(ESTABLISHED));
}

/* Each side sends to the other, and sleeps on its completion channels. */
static void exchange(Id *id, size_t length, uint8_t value)
{
    static uint8_t buffers[2][LARGE];
    struct ibv_wc wc;
    struct ibv_mr *mr = rdma_reg_msgs(id, buffers, sizeof buffers);
    CHECK(mr);
    memset(buffers[0], value, length);
    memset(buffers[1], ~value, length);
    OK(rdma_post_recv(id, NULL, buffers[1], length, mr));
    meet();
    OK(rdma_post_send(id, NULL, buffers[0], length, mr, 0));
    CHECK(rdma_get_send_comp(id, &wc) == 1 && wc.status == IBV_WC_SUCCESS);
    CHECK(rdma_get_recv_comp(id, &wc) == 1 && wc.status == IBV_WC_SUCCESS);
    OK(memcmp(buffers[0], buffers[1], length));
    meet();
    OK(rdma_dereg_mr(mr));
}

/* In turn the last thing to be closed is a context, an event channel with an id, and one that never had an id. */
static void cycle(int number)
{
    struct ibv_context *context = open_device();
    struct rdma_event_channel *spare = rdma_create_event_channel();
    CHECK(spare);
    Id *listener = NULL, *id = connect_through(&listener);
    exchange(id, number % 10 ? SMALL : LARGE, number);
    OK(rdma_disconnect(id));
    rdma_destroy_qp(expect(id, EVENT(DISCONNECTED)));
    if (listener)
        OK(rdma_destroy_id(id));
    for (int turn = number; turn < number + 3; turn++) {
        if (turn % 3 == 0)
            OK(ibv_close_device(context));
        else if (turn % 3 == 1)
            destroy_with_channel(listener ?: id);
        else
            rdma_destroy_event_channel(spare);
    }
}

CASE(five_hundred_opens_and_closes_leave_nothing)
{
    split();
    /* The context that all ids share stays valid for good, as in librdmacm, and so do its two descriptors. */
    rdma_free_devices(rdma_get_devices(NULL));
    struct usage before = usage();
    long private_bytes = 0;
    for (int number = 0; number < CYCLES; number++) {
        cycle(number);
        doing("after cycle %d", number);
        check_nothing_is_left(before);
        /* The C library maps some memory at its first use, and keeps it. */
        if (number == 0)
            private_bytes = usage().private_bytes;
    }
    EQUAL(usage().private_bytes, private_bytes);
}
