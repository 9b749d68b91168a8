/* The connection manager follows routes and neighbours. Each case is the administrator of the host that has 10.77.0.2. */
#include <net/if.h>

#include "ids.h"

#define RUN(script) OK(system("PATH=$PATH:/usr/sbin:/sbin; set -e; " script))
#define ADD_SECOND_INTERFACE "ip link add second type veth peer name far; ip link set far up; ip link set second up; "

static Id *resolved(struct sockaddr *destination)
{
    Id *id = new_id(RDMA_PS_TCP);
    OK(rdma_resolve_addr(id, NULL, destination, 20000));
    OK(rdma_resolve_route(expect(id, EVENT(ADDR_RESOLVED)), 1000));
    return expect(id, EVENT(ROUTE_RESOLVED));
}

CASE(an_absent_neighbour_fails_at_the_timeout)
{
    Id *id = new_id(RDMA_PS_TCP);
    OK(rdma_resolve_addr(id, NULL, address("10.77.0.9", PORT), 100));
    expect_status(id, EVENT(ADDR_ERROR), -ETIMEDOUT);
    OK(rdma_resolve_addr(id, NULL, address("10.77.0.1", PORT), 20000));
    expect(id, EVENT(ADDR_RESOLVED));
    stderr_names("10.77.0.9 did not answer");
}

CASE(resolving_returns_at_once_and_ends_when_the_neighbour_is_known)
{
    Id *id = new_id(RDMA_PS_TCP), *abandoned = new_id(RDMA_PS_TCP);
    OK(rdma_resolve_addr(id, NULL, address("10.77.0.9", PORT), 60000));
    OK(rdma_resolve_addr(abandoned, NULL, address("10.77.0.8", PORT), 60000));
    CHECK(!is_readable(id->channel, 0));
    OK(rdma_destroy_id(abandoned));
    RUN("ip neighbour replace 10.77.0.9 lladdr 02:00:00:00:00:09 dev eth0");
    CHECK(expect(id, EVENT(ADDR_RESOLVED))->verbs);
}

CASE(the_route_decides_the_source_and_the_path_mtu)
{
    RUN(ADD_SECOND_INTERFACE "ip address add 10.78.0.2/24 dev second; ip route add 10.90.0.0/16 via 10.78.0.1 mtu 700;"
                             "ip neighbour add 10.78.0.1 lladdr 02:00:00:00:00:01 dev second");
    Id *id = resolved(address("10.90.0.1", PORT));
    EQUAL(id->route.addr.src_sin.sin_addr.s_addr, inet_addr("10.78.0.2"));
    EQUAL(id->route.path_rec->mtu, IBV_MTU_512);
    EQUAL(resolved(address("10.77.0.1", PORT))->route.path_rec->mtu, IBV_MTU_1024);
}

CASE(a_link_local_destination_is_reached_through_its_scope)
{
    RUN("echo 1 >/proc/sys/net/ipv6/conf/default/addr_gen_mode; " ADD_SECOND_INTERFACE
        "ip address add fe80::2/64 dev second nodad; ip neighbour add fe80::9 lladdr 02:00:00:00:00:09 dev second");
    struct sockaddr_in6 *to = (void *)address("fe80::9", PORT), *own = (void *)address("fe80::2", 0);
    to->sin6_scope_id = if_nametoindex("second");
    struct sockaddr_in6 *source = &resolved((void *)to)->route.addr.src_sin6;
    CHECK(IN6_ARE_ADDR_EQUAL(&source->sin6_addr, &own->sin6_addr));
    EQUAL(source->sin6_scope_id, to->sin6_scope_id);
}

CASE(an_id_hears_that_its_interface_has_a_new_hardware_address)
{
    Id *id = listening_at(RDMA_PS_TCP, "10.77.0.2", 0);
    RUN("ip link set eth0 address 02:00:00:00:00:42");
    expect(id, EVENT(ADDR_CHANGE));
}
