/* Any call may come from a library's constructor or destructor, and our threads must run meanwhile. */
#include <fcntl.h>
#include <infiniband/umad.h>
#include <infiniband/umad_types.h>
#include <pthread.h>
#include <rdma/rsocket.h>
#include <sys/mman.h>

#include "ids.h"
#include "plugin.h"

enum { LENGTH = 300000, ACCESS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ };

/* A thread stays in /proc for a moment after it has been joined. */
static void expect_no_thread_of_ours(void) { WAIT_UNTIL(running_threads() == 1); }

static void open_or_close(void)
{
    static struct ibv_context *context;
    if (context) {
        OK(ibv_close_device(context));
        expect_no_thread_of_ours();
    }
    context = context ? NULL : open_device();
}

CASE(a_constructor_opens_the_device_and_a_destructor_closes_it) { at_each_moment(open_or_close); }

static void destroy(Id *id)
{
    struct rdma_event_channel *channel = id->channel;
    OK(rdma_destroy_id(id));
    rdma_destroy_event_channel(channel);
}

static void succeeds(int (*next)(Id *, struct ibv_wc *), Id *id)
{
    struct ibv_wc wc;
    EQUAL(next(id, &wc), 1);
    EQUAL(wc.status, IBV_WC_SUCCESS);
}

/* The target makes no call during the read, and sleeps on its channel until the send. So its threads serve both. */
static void read_and_send_back(Id *id, struct ibv_mr *mr, char *halves[2])
{
    struct ibv_mr peer;
    if (initiator) {
        hear(&peer, sizeof peer);
        OK(rdma_post_read(id, NULL, halves[0], LENGTH, mr, 0, (uintptr_t)peer.addr, peer.rkey));
        succeeds(rdma_get_send_comp, id);
        meet();
        OK(rdma_post_send(id, NULL, halves[0], LENGTH, mr, 0));
        succeeds(rdma_get_send_comp, id);
    } else {
        memset(halves[0], 'a' + moment, LENGTH);
        OK(rdma_post_recv(id, NULL, halves[1], LENGTH, mr));
        OK(ibv_req_notify_cq(id->recv_cq, 0));
        tell(mr, sizeof *mr);
        meet();
        OK(ibv_get_cq_event(id->recv_cq_channel, &(struct ibv_cq *){0}, &(void *){0}));
        ibv_ack_cq_events(id->recv_cq, 1);
        succeeds(rdma_get_recv_comp, id);
        OK(memcmp(halves[0], halves[1], LENGTH));
    }
    meet();
}

static void connect_transfer_and_close(void)
{
    Id *listener = initiator ? NULL : listening(RDMA_PS_TCP);
    meet();
    Id *id = expect(initiator ? connecting(RDMA_PS_TCP) : accepted(listener), EVENT(ESTABLISHED));
    /* A mapped file is registered on a thread of its own. */
    int file = open(initiator ? "initiator" : "target", O_RDWR | O_CREAT, 0600);
    OK(ftruncate(file, 2 * LENGTH));
    char *memory = mmap(NULL, 2 * LENGTH, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    struct ibv_mr *mr = ibv_reg_mr(id->pd, memory, 2 * LENGTH, ACCESS);
    CHECK(mr);
    read_and_send_back(id, mr, (char *[]){memory, memory + LENGTH});
    if (initiator)
        OK(rdma_disconnect(id));
    expect(id, EVENT(DISCONNECTED));
    OK(rdma_dereg_mr(mr));
    rdma_destroy_qp(id);
    if (listener)
        OK(rdma_destroy_id(id));
    destroy(listener ?: id);
    expect_no_thread_of_ours();
    meet();
}

CASE(two_processes_connect_read_send_and_close)
{
    split();
    at_each_moment(connect_transfer_and_close);
}

/* The first `rpoll` finds nothing, so that the thread goes to sleep. */
static void stream_over_rsockets(void)
{
    struct sockaddr *place = address("127.0.0.1", PORT + moment);
    int listener = rsocket(AF_INET, SOCK_STREAM, 0), client = rsocket(AF_INET, SOCK_STREAM, 0), server;
    char received[8] = "";
    OK(rbind(listener, place, sizeof(struct sockaddr_in)));
    OK(rlisten(listener, 1));
    OK(rconnect(client, place, sizeof(struct sockaddr_in)));
    CHECK((server = raccept(listener, NULL, NULL)) >= 0);
    EQUAL(rpoll(&(struct pollfd){server, POLLIN}, 1, 5), 0);
    EQUAL(rsend(client, "message", 8, 0), 8);
    EQUAL(rpoll(&(struct pollfd){server, POLLIN}, 1, 20000), 1);
    EQUAL(rrecv(server, received, 8, MSG_WAITALL), 8);
    OK(strcmp(received, "message"));
    OK(rclose(client) | rclose(server) | rclose(listener));
    expect_no_thread_of_ours();
}

CASE(rsockets_connect_sleep_and_close) { at_each_moment(stream_over_rsockets); }

static void read_the_ports_state(void)
{
    char state[16] = "";
    FILE *file = fopen("/sys/class/infiniband/soft0/ports/1/state", "r");
    CHECK(file && fgets(state, sizeof state, file));
    OK(strcmp(state, "4: ACTIVE\n"));
    OK(fclose(file));
}

CASE(sysfs_is_read) { at_each_moment(read_the_ports_state); }

static void ask_the_subnet_administrator(void)
{
    enum { SM_LID = 1, MAD_SIZE = 256 };
    struct ib_user_mad *umad = calloc(1, umad_size() + MAD_SIZE);
    struct umad_hdr *header = umad_get_mad(umad);
    int port = umad_open_port(NULL, 0), agent = umad_register(port, UMAD_CLASS_SUBN_ADM, 2, 0, NULL);
    CHECK(port >= 0 && agent >= 0);
    *header = (struct umad_hdr){1, UMAD_CLASS_SUBN_ADM, 2, UMAD_METHOD_GET, .attr_id = htons(UMAD_ATTR_CLASS_PORT_INFO)};
    umad_set_addr(umad, SM_LID, 1, 0, UMAD_QKEY);
    OK(umad_send(port, agent, umad, MAD_SIZE, 20000, 0));
    EQUAL(umad_recv(port, umad, &(int){MAD_SIZE}, 20000), agent);
    CHECK(!umad_status(umad) && header->method == UMAD_METHOD_GET_RESP && !header->status);
    OK(umad_close_port(port));
}

CASE(a_mad_is_answered) { at_each_moment(ask_the_subnet_administrator); }

static Id *client, *server;

static void connect_once(void)
{
    if (client)
        return;
    Id *listener = listening(RDMA_PS_TCP);
    client = connecting(RDMA_PS_TCP);
    server = accepted(listener);
    expect(client, EVENT(ESTABLISHED));
    expect(server, EVENT(ESTABLISHED));
}

/* Under `--check` a thread of ours finds this mistake, and wakes the program once it has written a backtrace. */
static void sleep_without_polling(void)
{
    connect_once();
    OK(rdma_post_recvv(server, NULL, NULL, 0));
    OK(rdma_post_sendv(client, NULL, NULL, 0, 0));
    succeeds(rdma_get_send_comp, client);
    OK(ibv_req_notify_cq(server->recv_cq, 0));
    OK(ibv_get_cq_event(server->recv_cq_channel, &(struct ibv_cq *){0}, &(void *){0}));
    succeeds(rdma_get_recv_comp, server);
}

CASE(a_missing_poll_is_found) { at_each_moment(sleep_without_polling); }

static void *carry(void *unused)
{
    carry_a_message(client, server);
    return NULL;
}

/* A thread's first post must not wait for the loader, least of all while it holds a queue's lock. */
static void send_from_a_new_thread(void)
{
    pthread_t thread;
    connect_once();
    OK(pthread_create(&thread, NULL, carry, NULL));
    OK(pthread_join(thread, NULL));
}

CASE(another_thread_registers_and_sends_meanwhile) { at_each_moment(send_from_a_new_thread); }
