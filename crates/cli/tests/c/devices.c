/* Several devices and ports. The harness gives each case its `--devices` or `--device`. */
#include "rig.h"

static int count_devices(void)
{
    int count;
    ibv_free_device_list(ibv_get_device_list(&count));
    return count;
}

static void connect_ends(struct end *one, struct end *other)
{
    one->peer = other->self;
    other->peer = one->self;
    bring_up(one);
    bring_up(other);
}

static void carry(struct end *from, struct end *to)
{
    static int seed;
    fill(from->buffer, 6000, ++seed);
    receive(to, 0, 3000);
    perform(from, IBV_WR_SEND, 0, 3000);
    RECEIVED(to, IBV_WC_SUCCESS);
    perform(from, IBV_WR_RDMA_WRITE, 3000, 3000);
    check_filled(to->buffer, 6000, seed);
}

static enum ibv_port_state port_state(struct ibv_context *context, int port)
{
    struct ibv_port_attr attr;
    OK(ibv_query_port(context, port, &attr));
    return attr.state;
}

CASE(two_devices_differ_and_reach_each_other)
{
    EQUAL(count_devices(), 2);
    struct end *one = open_end(WITH()), *other = open_end(WITH(.device = 1));
    CHECK(ibv_get_device_guid(one->context->device) != ibv_get_device_guid(other->context->device));
    CHECK(memcmp(&one->self.gid, &other->self.gid, sizeof one->self.gid));
    connect_ends(one, other);
    carry(one, other);
    carry(other, one);
    close_end(one);
    close_end(other);
}

CASE(the_objects_of_one_device_fail_on_another)
{
    struct end *one = open_end(WITH()), *other = open_end(WITH(.device = 1));
    struct ibv_qp_init_attr init = {.send_cq = other->send_cq, .recv_cq = one->recv_cq, .qp_type = IBV_QPT_RC};
    REFUSED(ibv_create_qp(one->pd, &init), EINVAL);
    stderr_names("belongs to the device soft1, and cannot be used on soft0");

    bring_up(one);
    struct request r;
    prepare(&r, one, IBV_WR_RDMA_WRITE, 0, 8);
    r.sge[0] = span(other, 0, 8);
    OK(post(one, &r.wr));
    SENT(one, IBV_WC_LOC_PROT_ERR);

    struct end *third = open_end(WITH());
    third->peer.rkey = other->self.rkey;
    third->peer.buffer = other->self.buffer;
    bring_up(third);
    fill(third->buffer, 8, 1);
    start(third, IBV_WR_RDMA_WRITE, 0, 8);
    SENT(third, IBV_WC_REM_ACCESS_ERR);
    check_blank(other->buffer, 8);
    stderr_names("the key belongs to the device soft1, and the queue pair to soft0");
}

CASE(a_queue_pair_is_not_at_another_devices_gid)
{
    struct end *one = open_end(WITH(.timeout = 8)), *other = open_end(WITH(.device = 1));
    other->self.gid = one->self.gid;
    connect_ends(one, other);
    start(one, IBV_WR_RDMA_WRITE, 0, 8);
    SENT(one, IBV_WC_RETRY_EXC_ERR);
    stderr_names("belongs to another device or port");
}

/* Takes down the port of `failing`, and checks that only it suffers. */
static void lose_one(struct options failing, struct options spared, const char *which)
{
    failing.timeout = 8;
    struct end *lost = open_end(failing), *kept = open_end(spared);
    bring_up(lost);
    bring_up(kept);
    INJECT("port-down %s", which);
    EQUAL(expect_event(lost, IBV_EVENT_PORT_ERR).element.port_num, failing.port);
    EQUAL(port_state(lost->context, failing.port), IBV_PORT_DOWN);
    EQUAL(port_state(kept->context, spared.port), IBV_PORT_ACTIVE);
    CHECK(!is_readable(lost->context->async_fd));
    EQUAL(is_readable(kept->context->async_fd), failing.device == spared.device);
    start(lost, IBV_WR_RDMA_WRITE, 0, 8);
    SENT(lost, IBV_WC_RETRY_EXC_ERR);
    carry(kept, kept);
    INJECT("port-up %s", which);
    expect_event(lost, IBV_EVENT_PORT_ACTIVE);
    connect_ends(lost = open_end(failing), kept = open_end(spared));
    carry(lost, kept);
    stderr_names("has taken the port down");
}

CASE(one_device_of_two_loses_its_port)
{
    lose_one(WITH(.device = 1), WITH(), "--device soft1");
}

CASE(one_port_of_two_goes_down)
{
    lose_one(WITH(.port = 2), WITH(), "--port 2");
}

CASE(a_device_is_removed_and_returns)
{
    struct end *kept = open_end(WITH()), *lost = open_end(WITH(.device = 1));
    bring_up(kept);
    bring_up(lost);
    receive(lost, 0, 8);
    INJECT("device-remove --device soft1");
    expect_event(lost, IBV_EVENT_DEVICE_FATAL);
    RECEIVED(lost, IBV_WC_WR_FLUSH_ERR);
    EQUAL(count_devices(), 1);
    CHECK(access("/sys/class/infiniband/soft1", F_OK) && !access("/sys/class/infiniband/soft0", F_OK));
    OK(system("test $(ibv_devinfo -l | grep -c soft) = 1"));
    REFUSED(ibv_open_device(lost->context->device), ENODEV);
    close_end(lost);
    carry(kept, kept);
    INJECT("device-return --device soft1");
    EQUAL(count_devices(), 2);
    bring_up(lost = open_end(WITH(.device = 1)));
    carry(lost, lost);
    stderr_names("has removed the device (soft1)");
}

/* Under `--fault soft1/port-down@2s..3s`. */
CASE(a_port_follows_its_schedule)
{
    double began = now();
    struct end *lost = open_end(WITH(.device = 1)), *kept = open_end(WITH());
    expect_event(lost, IBV_EVENT_PORT_ERR);
    CHECK(now() - began >= 2);
    expect_event(lost, IBV_EVENT_PORT_ACTIVE);
    CHECK(now() - began >= 3);
    CHECK(!is_readable(kept->context->async_fd));
    stderr_names("--fault has brought the port up (soft1:1)");
}
