/* libfabric's scalable endpoints and shared contexts. */
#include "fabric_rig.h"

#include <netinet/in.h>

#define LONG 10000

static struct node open_domain(size_t contexts, uint64_t more_caps)
{
    struct node node = open_fabric((struct shape){0});
    struct fi_info *hints = hints_for((struct shape){.more_caps = more_caps});
    hints->ep_attr->tx_ctx_cnt = hints->ep_attr->rx_ctx_cnt = contexts;
    OK(fi_getinfo(VERSION, NULL, NULL, 0, hints, &node.info));
    OK(fi_domain(node.fabric, node.info, &node.domain, NULL));
    OK(fi_av_open(node.domain, &(struct fi_av_attr){.rx_ctx_bits = 2}, &node.av, NULL));
    return node;
}

static void enable_with_own_queue(struct node *node, uint64_t sides)
{
    OK(fi_cq_open(node->domain, &(struct fi_cq_attr){.format = FI_CQ_FORMAT_TAGGED}, &node->cq, NULL));
    OK(fi_ep_bind(node->ep, &node->cq->fid, sides));
    OK(fi_enable(node->ep));
}

CASE(each_transmit_context_reaches_each_receive_context)
{
    enum { CONTEXTS = 3 };
    struct sockaddr_in name;
    struct fid_ep *extra;
    split();
    struct node node = open_domain(CONTEXTS, FI_NAMED_RX_CTX | FI_DIRECTED_RECV), tx[CONTEXTS], rx[CONTEXTS];
    OK(fi_scalable_ep(node.domain, node.info, &node.ep, NULL));
    OK(fi_scalable_ep_bind(node.ep, &node.av->fid, 0));
    for (int i = 0; i < CONTEXTS; i++) {
        tx[i] = rx[i] = node;
        OK(fi_tx_context(node.ep, i, NULL, &tx[i].ep, NULL));
        OK(fi_rx_context(node.ep, i, node.info->rx_attr, &rx[i].ep, NULL));
        enable_with_own_queue(&tx[i], FI_TRANSMIT);
        enable_with_own_queue(&rx[i], FI_RECV);
    }
    OK(fi_enable(node.ep));
    REFUSES(fi_rx_context(node.ep, CONTEXTS, NULL, &extra, NULL), FI_EINVAL, "no context with that index");
    OK(fi_getname(&node.ep->fid, &name, &(size_t){sizeof name}));
    tell(&name, sizeof name);
    hear(&name, sizeof name);
    EQUAL(fi_av_insert(node.av, &name, 1, &node.peer, 0, NULL), 1);
    for (int i = 0; i < CONTEXTS * CONTEXTS; i++) {
        struct node *from = &tx[i / CONTEXTS], *to = &rx[i % CONTEXTS];
        uint8_t *in = guards(LONG);
        OK(fi_send(from->ep, pattern(LONG, i), LONG, NULL, fi_rx_addr(node.peer, i % CONTEXTS, 2), CONTEXT(1)));
        OK(fi_recv(to->ep, in, LONG, NULL, node.peer, CONTEXT(2)));
        expect(to, 2, FI_MSG | FI_RECV, 0);
        expect(from, 1, FI_MSG | FI_SEND, 0);
        check_pattern(in, LONG, i);
    }
    meet();
    REFUSES(fi_close(&node.ep->fid), FI_EBUSY, "scalable endpoint is still used");
    for (int i = 0; i < CONTEXTS; i++)
        OK(fi_close(&tx[i].ep->fid) | fi_close(&rx[i].ep->fid));
    OK(fi_close(&node.ep->fid));
    OK(fi_close(&node.av->fid));
}

CASE(endpoints_share_receives_and_report_on_their_own_queues)
{
    struct node node = open_domain(FI_SHARED_CONTEXT, 0), sharers[2], sender = open_node((struct shape){0});
    struct fid_ep *srx;
    struct fid_stx *stx;
    uint8_t *in = guards(LONG);
    OK(fi_srx_context(node.domain, node.info->rx_attr, &srx, NULL));
    OK(fi_stx_context(node.domain, node.info->tx_attr, &stx, NULL));
    for (int i = 0; i < 2; i++) {
        sharers[i] = node;
        OK(fi_endpoint(node.domain, node.info, &sharers[i].ep, NULL));
        OK(fi_ep_bind(sharers[i].ep, &srx->fid, 0) | fi_ep_bind(sharers[i].ep, &stx->fid, 0));
        OK(fi_ep_bind(sharers[i].ep, &node.av->fid, 0));
        enable_with_own_queue(&sharers[i], FI_TRANSMIT | FI_RECV);
        sharers[i].peer = introduce(&sender, &sharers[i]);
    }
    for (int i = 0; i < 4; i++) {
        struct node *to = &sharers[i % 2];
        size_t size = i < 2 ? LONG : 100;
        OK(fi_send(sender.ep, pattern(size, i), size, NULL, to->peer, CONTEXT(1)));
        /* A short send completes without its receive, and so is unexpected. */
        if (size != LONG)
            expect(&sender, 1, FI_MSG | FI_SEND, 0);
        OK(fi_recv(srx, in, LONG, NULL, FI_ADDR_UNSPEC, CONTEXT(2)));
        EQUAL(expect(to, 2, FI_MSG | FI_RECV, 0).len, size);
        check_pattern(in, size, i);
        if (size == LONG)
            expect(&sender, 1, FI_MSG | FI_SEND, 0);
    }
    OK(fi_recv(srx, in, LONG, NULL, FI_ADDR_UNSPEC, CONTEXT(3)));
    OK(fi_cancel(&srx->fid, CONTEXT(3)));
    expect(&sharers[0], 3, FI_MSG | FI_RECV, FI_ECANCELED);
    REFUSES(fi_recv(sharers[0].ep, in, 1, NULL, 0, NULL), FI_EINVAL, "post receives to the shared context");
    REFUSES(fi_close(&srx->fid), FI_EBUSY, "shared context is still used");
    OK(fi_close(&sharers[0].ep->fid) | fi_close(&sharers[1].ep->fid));
    OK(fi_close(&srx->fid) | fi_close(&stx->fid));
}
