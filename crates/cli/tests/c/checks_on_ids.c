/* As `checks.c`, on a connection that the connection manager made, which iWARP needs. */
#include "ids.h"

/* The library may finish one request before this thread goes on, but not all of them. */
CASE(buffers_are_changed_right_after_their_posts)
{
    Id *listener = listening(RDMA_PS_TCP), *client = connecting(RDMA_PS_TCP), *server = accepted(listener);
    expect(client, EVENT(ESTABLISHED));
    expect(server, EVENT(ESTABLISHED));
    static volatile char bytes[2];
    struct ibv_mr *mr = rdma_reg_write(client, (void *)bytes, 2);
    for (int i = 0; i < 50; i++) {
        struct ibv_wc wc;
        OK(rdma_post_write(client, NULL, (void *)bytes, 1, mr, 0, (uintptr_t)bytes + 1, mr->rkey));
        bytes[0]++;
        CHECK(rdma_get_send_comp(client, &wc) == 1 && wc.status == IBV_WC_SUCCESS);
    }
}
