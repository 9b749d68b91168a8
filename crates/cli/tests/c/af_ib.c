/* Ids that are addressed by GID and service ID. */
#include <endian.h>
#include <infiniband/ib.h>

#include "ids.h"

static union ibv_gid own_gid(void)
{
    struct ibv_context *context = rdma_get_devices(NULL)[0];
    struct ibv_port_attr port;
    union ibv_gid gid;
    OK(ibv_query_port(context, 1, &port));
    OK(ibv_query_gid(context, 1, port.link_layer == IBV_LINK_LAYER_ETHERNET, &gid));
    return gid;
}

static struct sockaddr *ib_address(union ibv_gid gid, uint64_t service_id)
{
    struct sockaddr_ib *made = calloc(1, sizeof *made);
    *made = (struct sockaddr_ib){AF_IB, 0xffff, .sib_sid = htobe64(service_id), .sib_sid_mask = ~0ULL};
    memcpy(&made->sib_addr, &gid, sizeof gid);
    return (void *)made;
}

static void check_address(struct sockaddr *address, union ibv_gid gid)
{
    EQUAL(address->sa_family, AF_IB);
    OK(memcmp(&((struct sockaddr_ib *)address)->sib_addr, &gid, sizeof gid));
}

static Id *routed_to(enum rdma_port_space space, struct sockaddr *to)
{
    Id *id = new_id(space);
    OK(rdma_resolve_addr(id, NULL, to, 20000));
    OK(rdma_resolve_route(expect(id, EVENT(ADDR_RESOLVED)), 1000));
    return expect(id, EVENT(ROUTE_RESOLVED));
}

static Id *listening_on(enum rdma_port_space space, struct sockaddr *at)
{
    Id *id = new_id(space);
    OK(rdma_bind_addr(id, at));
    OK(rdma_listen(id, 0));
    return id;
}

/* On InfiniBand the two processes become two nodes. */
static void split_and_swap(union ibv_gid *own, union ibv_gid *peer)
{
    split();
    if (getenv("SOFTFABRIC_LINK"))
        OK(setenv("SOFTFABRIC_NODE", initiator ? "alpha" : "beta", 1));
    *own = own_gid();
    tell(own, sizeof *own);
    hear(peer, sizeof *peer);
}

CASE(a_connection_by_gid_carries_92_bytes)
{
    union ibv_gid own, peer;
    split_and_swap(&own, &peer);
    char text[8] = "";
    struct ibv_wc wc;
    Id *id;
    if (initiator) {
        meet();
        id = with_qp(routed_to(RDMA_PS_IB, ib_address(peer, RDMA_IB_PS_IB + PORT)));
        FAILS(rdma_connect(id, DATA(93)), EINVAL);
        OK(rdma_connect(id, DATA(92)));
        expect(id, EVENT(ESTABLISHED));
        EQUAL(ntohs(rdma_get_dst_port(id)), PORT);
        OK(rdma_post_send(id, NULL, "message", 8, NULL, IBV_SEND_INLINE));
        CHECK(rdma_get_send_comp(id, &wc) == 1 && wc.status == IBV_WC_SUCCESS);
        stderr_names("limit of 92");
    } else {
        Id *listener = listening_on(RDMA_PS_IB, ib_address((union ibv_gid){}, RDMA_IB_PS_IB + PORT));
        meet();
        id = with_qp(expect_data(listener, EVENT(CONNECT_REQUEST), 0, 92, 92));
        OK(rdma_post_recv(id, NULL, text, 8, rdma_reg_msgs(id, text, 8)));
        OK(rdma_accept(id, NULL));
        CHECK(rdma_get_recv_comp(id, &wc) == 1 && wc.status == IBV_WC_SUCCESS);
        OK(strcmp(text, "message"));
        EQUAL(ntohs(rdma_get_src_port(id)), PORT);
    }
    check_address(rdma_get_local_addr(id), own);
    check_address(rdma_get_peer_addr(id), peer);
}

CASE(a_datagram_lookup_by_gid_carries_216_bytes)
{
    struct rdma_addrinfo hints = {RAI_NUMERICHOST | RAI_FAMILY, AF_IB, IBV_QPT_UD, RDMA_PS_UDP}, *found;
    union ibv_gid gid = own_gid();
    char text[INET6_ADDRSTRLEN];
    OK(rdma_getaddrinfo(inet_ntop(AF_INET6, &gid, text, sizeof text), "7471", &hints, &found));
    CHECK(found->ai_family == AF_IB && found->ai_dst_len == sizeof(struct sockaddr_ib));
    check_address(found->ai_dst_addr, gid);
    EQUAL(be64toh(((struct sockaddr_ib *)found->ai_dst_addr)->sib_sid), RDMA_IB_IP_PS_UDP + PORT);

    Id *listener = listening_on(RDMA_PS_UDP, found->ai_dst_addr);
    Id *client = with_qp(routed_to(RDMA_PS_UDP, found->ai_dst_addr));
    OK(rdma_connect(client, DATA(216)));
    Id *server = with_qp(expect_data(listener, EVENT(CONNECT_REQUEST), 0, 216, 216));
    OK(rdma_accept(server, NULL));
    EQUAL(take(client, EVENT(ESTABLISHED))->param.ud.qp_num, server->qp->qp_num);
}

CASE(a_service_id_names_the_port_space)
{
    union ibv_gid gid = own_gid();
    Id *listener = listening_on(RDMA_PS_IB, ib_address(gid, RDMA_IB_IP_PS_TCP + PORT)), *id = new_id(RDMA_PS_TCP);
    FAILS(rdma_bind_addr(id, ib_address(gid, RDMA_IB_IP_PS_TCP + PORT)), EADDRINUSE);
    FAILS(rdma_bind_addr(id, ib_address(gid, RDMA_IB_PS_IB + PORT)), EPROTONOSUPPORT);
    FAILS(rdma_bind_addr(id, ib_address((union ibv_gid){{0xfd, 1}}, RDMA_IB_IP_PS_TCP)), EADDRNOTAVAIL);
    OK(rdma_bind_addr(id, address("127.0.0.1", 0)));
    FAILS(rdma_resolve_addr(id, NULL, rdma_get_local_addr(listener), 1000), EINVAL);

    Id *client = with_qp(routed_to(RDMA_PS_IB, rdma_get_local_addr(listener)));
    OK(rdma_connect(client, NULL));
    Id *server = accepted(listener);
    carry_a_message(expect(client, EVENT(ESTABLISHED)), server);
    stderr_names("no port space");
}

CASE(each_node_has_its_own_service_ids)
{
    union ibv_gid own, peer;
    split_and_swap(&own, &peer);
    Id *listener = listening_on(RDMA_PS_IB, ib_address((union ibv_gid){}, RDMA_IB_PS_IB + PORT));
    meet();
    Id *client = with_qp(routed_to(RDMA_PS_IB, ib_address(peer, RDMA_IB_PS_IB + PORT)));
    OK(rdma_connect(client, NULL));
    check_address(rdma_get_peer_addr(accepted(listener)), peer);
    expect(client, EVENT(ESTABLISHED));

    Id *lost = new_id(RDMA_PS_IB);
    own.raw[8] ^= 0x40;
    OK(rdma_resolve_addr(lost, NULL, ib_address(own, RDMA_IB_PS_IB + PORT), 1000));
    OK(rdma_resolve_route(expect(lost, EVENT(ADDR_RESOLVED)), 1000));
    expect_status(lost, EVENT(ROUTE_ERROR), -EINVAL);
    stderr_names("no path leads to");
}
