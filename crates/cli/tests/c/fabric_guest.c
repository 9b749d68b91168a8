/* The provider in a thread with the smallest stack. */
#include <limits.h>
#include <pthread.h>

#include "fabric_rig.h"

static void *send_to_another_endpoint(void *unused)
{
    static char sent[1 << 20], received[sizeof sent];
    struct node from = open_node((struct shape){}), to = open_node((struct shape){});
    fi_addr_t peer = introduce(&from, &to);
    memset(sent, 's', sizeof sent);
    for (size_t length = 1; length <= sizeof sent; length *= 32) {
        struct fi_cq_tagged_entry entry;
        POST(fi_trecv(to.ep, received, length, NULL, FI_ADDR_UNSPEC, 7, 0, NULL));
        POST(fi_tsend(from.ep, sent, length, NULL, peer, 7, NULL));
        int done = 0;
        WAIT_UNTIL((done += (fi_cq_read(from.cq, &entry, 1) == 1) + (fi_cq_read(to.cq, &entry, 1) == 1)) == 2);
        OK(memcmp(sent, received, length));
    }
    close_node(&from);
    close_node(&to);
    return unused;
}

CASE(calls_fit_the_smallest_stack)
{
    pthread_attr_t small;
    pthread_t thread;
    /* libfabric itself needs more to load its providers. */
    struct node first = open_node((struct shape){});
    close_node(&first);
    OK(pthread_attr_init(&small));
    OK(pthread_attr_setstacksize(&small, PTHREAD_STACK_MIN));
    OK(pthread_create(&thread, &small, send_to_another_endpoint, NULL));
    OK(pthread_join(thread, NULL));
}
