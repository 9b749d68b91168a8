/* libfabric's transfers on GPU memory. */
#include "cuda_driver.h"
#include "fabric_rig.h"

enum { ROOM = 1 << 21 };

static void check_on_gpu(const char *memory, size_t length, unsigned salt)
{
    uint8_t *copy = guards(length);
    copy_by_driver(copy, memory, length);
    check_pattern(copy, length, salt);
    free(copy);
}

CASE(messages_rma_and_atomics_reach_gpu_memory)
{
    static const size_t sizes[] = {1, 64, 4096, 4097, 70000, 1 << 20};
    load_driver();
    struct node node = pair((struct shape){.more_caps = FI_HMEM});
    CHECK(node.info->caps & FI_HMEM);
    start_driver();
    char *buffer = allocate(ROOM), *back = allocate(ROOM);
    struct remote to = expose(&node, back, ROOM, FI_REMOTE_READ | FI_REMOTE_WRITE);
    for (unsigned i = 0; i < COUNT(sizes); i++) {
        doing("with %zu bytes", sizes[i]);
        if (initiator) {
            copy_by_driver(buffer, pattern(sizes[i], i), sizes[i]);
            POST(fi_write(node.ep, buffer, sizes[i], NULL, node.peer, to.address, to.key, CONTEXT(1)));
            expect(&node, 1, FI_RMA | FI_WRITE, 0);
            POST(fi_read(node.ep, back, sizes[i], NULL, node.peer, to.address, to.key, CONTEXT(2)));
            expect(&node, 2, FI_RMA | FI_READ, 0);
            POST(fi_send(node.ep, buffer, sizes[i], NULL, node.peer, CONTEXT(3)));
            expect(&node, 3, FI_MSG | FI_SEND, 0);
        } else {
            POST(fi_recv(node.ep, buffer, sizes[i], NULL, FI_ADDR_UNSPEC, CONTEXT(3)));
            expect(&node, 3, FI_MSG | FI_RECV, 0);
        }
        check_on_gpu(buffer, sizes[i], i);
        check_on_gpu(back, sizes[i], i);
        meet();
    }
    uint64_t word = initiator ? 5 : 37;
    copy_by_driver(initiator ? buffer : back, &word, 8);
    meet();
    if (initiator) {
        POST(fi_fetch_atomic(node.ep, buffer, 1, NULL, back, NULL, node.peer, to.address, to.key, FI_UINT64, FI_SUM, CONTEXT(4)));
        expect(&node, 4, FI_ATOMIC | FI_READ, 0);
    }
    meet();
    copy_by_driver(&word, back, 8);
    EQUAL(word, initiator ? 37 : 42);
}
