/* How `rdma_cm` chooses between two devices, which have the addresses 127.0.0.1 and 127.0.0.2. */
#include "ids.h"

static void check_device(const Id *id, const char *name)
{
    CHECK(id->verbs);
    OK(strcmp(ibv_get_device_name(id->verbs->device), name));
}

static Id *connecting_from(const char *source, const char *destination)
{
    Id *id = new_id(RDMA_PS_TCP);
    OK(rdma_resolve_addr(id, source ? address(source, 0) : NULL, address(destination, PORT), 1000));
    OK(rdma_resolve_route(expect(id, EVENT(ADDR_RESOLVED)), 1000));
    OK(rdma_connect(with_qp(expect(id, EVENT(ROUTE_RESOLVED))), NULL));
    return id;
}

static Id *established(Id *listener, Id *client, const char *clients_device, const char *servers_device)
{
    Id *server = accepted(listener);
    expect(client, EVENT(ESTABLISHED));
    expect(server, EVENT(ESTABLISHED));
    check_device(client, clients_device);
    check_device(server, servers_device);
    carry_a_message(client, server);
    return server;
}

CASE(a_wildcard_listener_hears_every_device)
{
    int count;
    rdma_free_devices(rdma_get_devices(&count));
    EQUAL(count, 2);
    Id *listener = listening_at(RDMA_PS_TCP, "0.0.0.0", 0);
    CHECK(!listener->verbs);
    established(listener, connecting_from(NULL, "127.0.0.1"), "soft0", "soft0");
    established(listener, connecting_from("127.0.0.2", "127.0.0.2"), "soft1", "soft1");
    established(listener, connecting_from("127.0.0.1", "127.0.0.2"), "soft0", "soft1");
}

CASE(only_the_ids_of_a_removed_device_hear_of_it)
{
    Id *kept = listening_at(RDMA_PS_TCP, "127.0.0.1", 0), *lost = listening_at(RDMA_PS_TCP, "127.0.0.2", 0);
    check_device(kept, "soft0");
    check_device(lost, "soft1");
    INJECT("device-remove --device soft1");
    OK(rdma_destroy_id(expect(lost, EVENT(DEVICE_REMOVAL))));
    established(kept, connecting_from(NULL, "127.0.0.1"), "soft0", "soft0");
    INJECT("device-return --device soft1");
    Id *again = listening_at(RDMA_PS_TCP, "127.0.0.2", 0);
    established(again, connecting_from("127.0.0.2", "127.0.0.2"), "soft1", "soft1");
    stderr_names("has removed the device (soft1)");
}
