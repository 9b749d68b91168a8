/* Management datagrams through libibumad, on a subnet. Offsets are written out, so that they check the library's tables. */
#include <arpa/inet.h>
#include <infiniband/umad.h>
#include <infiniband/umad_sa.h>
#include <infiniband/umad_str.h>
#include <poll.h>
#include <rdma/rdma_cma.h>
#include <sys/wait.h>

#include "runner.h"

enum { SM_LID = 1, OWN_LID = 2, ROOM = 1 << 18, GET = 1, SET = 2, TABLE = 0x12, TRACE = 0x13, MULTI = 0x14, DELETE = 0x15 };
enum { NODE = 0x11, SERVICE = 0x31, PATH = 0x35, MEMBER = 0x38, MULTIPATH = 0x3a };
/* The components of an MCMemberRecord that a join needs, and those that creating a group does. */
enum { JOIN = 1 | 1 << 1 | 1 << 16, CREATE = JOIN | 1 << 2 | 1 << 6 | 1 << 7 | 1 << 12 | 1 << 13 };

static int port, agent, length;
static uint8_t out[64 + ROOM], in[64 + ROOM], own_gid[16];
static uint8_t *const request = out + 64, *const answer = in + 64, *const query = out + 120, *const records = in + 120;

static uint64_t get(const uint8_t *at, int bytes)
{
    return bytes ? get(at, bytes - 1) << 8 | at[bytes - 1] : 0;
}

static void put(uint8_t *at, int bytes, uint64_t value)
{
    for (; bytes--; value >>= 8)
        at[bytes] = value;
}

static void open_port(int rmpp)
{
    umad_port_t info;
    CHECK((port = umad_open_port(NULL, 0)) >= 0);
    CHECK((agent = umad_register(port, UMAD_CLASS_SUBN_ADM, 2, rmpp, NULL)) >= 0);
    OK(umad_get_port("soft0", 1, &info));
    memcpy(own_gid, &info.gid_prefix, 8);
    memcpy(own_gid + 8, &info.port_guid, 8);
    OK(umad_release_port(&info));
}

/* Fills in the headers and leaves the query alone. */
static void prepare(int method, int attribute, uint64_t mask)
{
    static uint32_t transaction;
    memset(out, 0, 120);
    memcpy(request, (uint8_t[]){1, UMAD_CLASS_SUBN_ADM, 2, method}, 4);
    put(request + 8, 8, ++transaction);
    put(request + 16, 2, attribute);
    put(request + 48, 8, mask);
    umad_set_addr(out, SM_LID, 1, 0, UMAD_QKEY);
}

static int receive(void)
{
    length = ROOM;
    CHECK(umad_recv(port, in, &length, 20000) >= 0);
    return umad_status(in);
}

static int exchange(void)
{
    OK(umad_send(port, agent, out, 256, 20000, 0));
    OK(receive());
    EQUAL(get(answer + 12, 4), get(request + 12, 4));
    return get(answer + 4, 2);
}

static int ask(int method, int attribute, uint64_t mask)
{
    prepare(method, attribute, mask);
    return exchange();
}

static void name_group(uint32_t number)
{
    memset(query, 0, 200);
    put(query, 2, 0xff12);
    put(query + 12, 4, number);
    memcpy(query + 16, own_gid, 16);
    put(query + 40, 2, 0xffff);
    query[48] = 1;
}

static void move_to_node(int number)
{
    char name[16];
    sprintf(name, "n%d", number);
    setenv("SOFTFABRIC_NODE", name, 1);
}

static void add_nodes(int count)
{
    for (int number = 0, status; number < count; number++) {
        pid_t child = fork();
        if (!child) {
            move_to_node(number);
            _exit(umad_open_port(NULL, 0) < 0);
        }
        EQUAL(waitpid(child, &status, 0), child);
        OK(status);
    }
}

CASE(each_status_arises_from_its_cause)
{
    open_port(1);
    put(query, 2, OWN_LID);
    EQUAL(ask(GET, NODE, 1), 0x0000);
    OK(memcmp(records + 24, own_gid + 8, 8));
    EQUAL(ask(GET, NODE, 0), 0x0400);
    put(query, 2, 99);
    EQUAL(ask(GET, NODE, 1), 0x0300);
    CHECK(!strcmp(umad_sa_mad_status_str(htons(0x0300)), "No Records"));
    EQUAL(ask(TABLE, NODE, 1), 0x0000);
    EQUAL(length, 56);

    memcpy(query + 24, own_gid, 16);
    query[39] ^= 1;
    EQUAL(ask(GET, PATH, 1 << 3), 0x0300);
    query[24] = 0x20;
    EQUAL(ask(GET, PATH, 1 << 3), 0x0500);

    name_group(1);
    EQUAL(ask(SET, MEMBER, JOIN), 0x0600);
    EQUAL(ask(DELETE, MEMBER, JOIN), 0x0200);
    OK(ask(SET, MEMBER, CREATE));
    put(query + 32, 4, 77);
    EQUAL(ask(SET, MEMBER, CREATE), 0x0200);
    for (int number = 2; number < 1024; number++) {
        name_group(number);
        OK(ask(SET, MEMBER, CREATE));
    }
    name_group(1024);
    EQUAL(ask(SET, MEMBER, CREATE), 0x0100);
    name_group(1);
    OK(ask(DELETE, MEMBER, JOIN));
    name_group(1024);
    OK(ask(SET, MEMBER, CREATE));

    memset(query, 0, 200);
    memcpy(query + 8, own_gid, 16);
    query[32] = 'k';
    OK(ask(SET, SERVICE, 0x23));
    query[32] = 'x';
    EQUAL(ask(DELETE, SERVICE, 0x23), 0x0700);
    query[32] = 'k';
    OK(ask(DELETE, SERVICE, 0x23));
    EQUAL(ask(GET, SERVICE, 0x03), 0x0300);
}

CASE(a_service_is_registered)
{
    open_port(1);
    put(query, 8, 0x1234);
    memcpy(query + 8, own_gid, 16);
    strcpy((char *)query + 48, "printer");
    OK(ask(SET, SERVICE, 0x43));
}

CASE(a_table_of_a_thousand_nodes_arrives_whole_and_in_segments)
{
    enum { SWITCHES = 5, BYTES = (1000 + SWITCHES) * 112 };
    static uint8_t whole[BYTES], joined[BYTES + 200];
    open_port(1);
    add_nodes(999);
    prepare(TABLE, NODE, 0);
    OK(umad_send(port, agent, out, 256, 20000, 0));
    length = 256;
    EQUAL(umad_recv(port, in, &length, 20000), -ENOSPC);
    EQUAL(length, 56 + BYTES);
    OK(receive());
    memcpy(whole, records, BYTES);
    for (int number = 0; number < 999; number++) {
        char name[32];
        sprintf(name, "n%d soft0", number);
        EQUAL(get(whole + (number + 2) * 112, 2), number + 3);
        CHECK(!strcmp((char *)whole + (number + 2) * 112 + 44, name));
    }

    doing("tracing a path across three switches");
    put(query + 40, 4, 1000 << 16 | 300);
    OK(ask(TRACE, PATH, 3 << 4));
    EQUAL(length, 56 + 5 * 48);
    EQUAL(get(records + 2 * 48 + 44, 2), 201 << 8 | 204);

    doing("acknowledging segments, in windows of eight");
    open_port(0);
    OK(ask(TABLE, NODE, 0));
    for (int segment = 1, is_last = 0; !is_last; segment++) {
        OK(segment > 1 && receive());
        EQUAL(get(answer + 28, 4), segment);
        memcpy(joined + (segment - 1) * 200, records, 200);
        if ((is_last = answer[26] & 4))
            EQUAL((segment - 1) * 200 + get(answer + 32, 4) - 20, BYTES);
        if (is_last || segment % 8 == 1) {
            memcpy(request + 24, (uint8_t[]){1, 2, 1, 0}, 4);
            put(request + 28, 8, (uint64_t)segment << 32 | (segment + 8));
            OK(umad_send(port, agent, out, 256, 0, 0));
        }
    }
    OK(memcmp(whole, joined, BYTES));
}

CASE(paths_obey_selectors_and_come_in_sets)
{
    open_port(1);
    add_nodes(1);
    put(query + 40, 4, 3 << 16 | OWN_LID);
    query[54] = 0 << 6 | IBV_MTU_2048;
    OK(ask(GET, PATH, 3 << 4 | 3 << 16));
    EQUAL(records[54], 2 << 6 | IBV_MTU_4096);
    query[54] = 0 << 6 | IBV_MTU_4096;
    uint8_t other[16];
    memcpy(other, records + 8, 16);
    EQUAL(ask(GET, PATH, 3 << 4 | 3 << 16), 0x0300);

    memset(query, 0, 200);
    query[15] = 1, query[16] = 2;
    memcpy(query + 24, own_gid, 16);
    memcpy(query + 40, own_gid, 16);
    memcpy(query + 56, other, 16);
    OK(ask(MULTI, MULTIPATH, 3 << 19));
    EQUAL(length, 56 + 2 * 64);
    EQUAL(get(records + 64 + 40, 4), 3 << 16 | OWN_LID);
}

static int discards(void)
{
    prepare(GET, 0x12, 0);
    memset(query, 0, 200);
    request[1] = UMAD_CLASS_PERF_MGMT, request[2] = 1, request[65] = 1;
    umad_set_addr(out, OWN_LID, 1, 0, UMAD_QKEY);
    OK(exchange());
    return get(answer + 64 + 14, 2);
}

CASE(a_malformed_mad_gets_a_status_or_is_counted)
{
    open_port(1);
    EQUAL(ask(0x33, NODE, 0), 0x0008);
    EQUAL(ask(SET, NODE, 0), 0x000c);
    EQUAL(ask(GET, 0x7777, 0), 0x000c);
    prepare(GET, NODE, 0);
    request[2] = 9;
    EQUAL(exchange(), 0x0004);
    stderr_names("24 B header");
    EQUAL(umad_send(port, agent, out, 10, 0, 0), -EINVAL);

    OK(discards());
    prepare(GET, NODE, 0);
    request[0] = 7;
    OK(umad_send(port, agent, out, 256, 1, 2));
    EQUAL(receive(), ETIMEDOUT);
    EQUAL(discards(), 3);

    /* A new agent would have forgotten this group. */
    name_group(1);
    OK(ask(SET, MEMBER, CREATE));
    const uint8_t classes[] = {1, 0x81, 3, 3, 4, 0x32}, methods[] = {GET, SET, TABLE, TRACE, MULTI, DELETE, 0x81};
    const uint8_t attributes[] = {1, 0x11, 0x12, 0x14, 0x15, 0x19, 0x1d, 0x20, 0x31, 0x33, 0x35, 0x38, 0x3a};
    int noisy = umad_open_port(NULL, 0);
    int senders[] = {umad_register(noisy, 3, 2, 0, NULL), umad_register(noisy, 3, 2, 1, NULL)};
    for (int round = 0; round < 5000; round++) {
        int class = classes[rand() % COUNT(classes)];
        for (int index = 0; index < 256; index++)
            request[index] = round % 2 ? rand() : rand() % 8 ? 0 : rand() % 4;
        memcpy(request, (uint8_t[]){1, class, 1 + (class == 3), methods[rand() % COUNT(methods)]}, 4);
        /* A Set of subnet management would rightly cut the node off. */
        if ((class & 0x7f) == 1 && request[3] == SET)
            request[3] = GET;
        put(request + 16, 2, attributes[rand() % COUNT(attributes)]);
        umad_set_addr(out, 1 + rand() % 2, (class & 0x7f) != 1, 0, UMAD_QKEY);
        OK(umad_send(noisy, senders[rand() % 2], out, 24 + rand() % 233, 0, 0));
    }
    name_group(1);
    OK(ask(GET, MEMBER, 1));
}

CASE(a_long_message_reaches_a_program_on_another_node)
{
    enum { CLASS = 0x33, BYTES = 100000 };
    uint8_t oui[] = {2, 3, 4};
    long methods[16 / sizeof(long)] = {1 << 3};
    open_port(1);
    split();
    if (!initiator) {
        move_to_node(0);
        open_port(1);
    }
    CHECK((agent = umad_register_oui(port, CLASS, 1, oui, methods)) >= 0);
    meet();
    prepare(3, 0, 0);
    request[1] = CLASS, request[2] = 1, request[26] = 1;
    memcpy(request + 37, oui, 3);
    for (int index = 40; index < BYTES; index++)
        request[index] = index % 251;
    umad_set_addr(out, initiator ? 3 : OWN_LID, 1, 0, UMAD_QKEY);
    OK(umad_send(port, agent, out, BYTES, 0, 0));
    EQUAL(poll(&(struct pollfd){umad_get_fd(port), POLLIN}, 1, 20000), 1);
    OK(receive());
    EQUAL(length, BYTES);
    EQUAL(ntohs(umad_get_mad_addr(in)->lid), initiator ? 3 : OWN_LID);
    OK(memcmp(answer + 37, request + 37, BYTES - 37));
    EQUAL(umad_poll(port, 0), -ETIMEDOUT);
    stderr_names("another agent on this node");
    EQUAL(umad_register_oui(port, CLASS, 1, oui, methods), -EADDRINUSE);
}

CASE(the_connection_manager_asks_the_sa)
{
    struct sockaddr_in address = {AF_INET, htons(7000), {htonl(INADDR_LOOPBACK)}};
    struct sockaddr_in group = {AF_INET, 0, {htonl(0xef010203)}};
    struct rdma_cm_id *id;
    open_port(1);
    split();
    if (!initiator)
        move_to_node(0);
    OK(rdma_create_id(NULL, &id, NULL, RDMA_PS_TCP));
    OK(!initiator && (rdma_bind_addr(id, (void *)&address) || rdma_listen(id, 1)));
    meet();
    if (!initiator)
        return;
    OK(rdma_resolve_addr(id, NULL, (void *)&address, 1000));
    OK(rdma_resolve_route(id, 1000));
    EQUAL(ntohs(id->route.path_rec->slid), OWN_LID);
    EQUAL(ntohs(id->route.path_rec->dlid), 3);
    put(query + 40, 4, 3 << 16 | OWN_LID);
    OK(ask(GET, PATH, 3 << 4));
    EQUAL(id->route.path_rec->packet_life_time, records[56] & 63);
    OK(memcmp(id->route.path_rec, records + 8, 32));

    OK(rdma_create_id(NULL, &id, NULL, RDMA_PS_UDP));
    OK(rdma_bind_addr(id, (void *)&address));
    OK(rdma_join_multicast(id, (void *)&group, NULL));
    memcpy(query + 16, own_gid, 16);
    OK(ask(GET, MEMBER, 1 << 1));
    OK(memcmp(records, id->event->param.ud.ah_attr.grh.dgid.raw, 16));
    EQUAL(get(records + 36, 2), id->event->param.ud.ah_attr.dlid);
    OK(rdma_leave_multicast(id, (void *)&group));
    EQUAL(ask(GET, MEMBER, 1 << 1), 0x0300);
}

CASE(a_datagram_shows_its_source_lid_and_needs_the_right_destination)
{
    static char buffer[128];
    struct ibv_context *context = ibv_open_device(*ibv_get_device_list(NULL));
    struct ibv_pd *pd = ibv_alloc_pd(context);
    struct ibv_cq *cq = ibv_create_cq(context, 8, NULL, NULL, 0);
    struct ibv_qp_init_attr shape = {.send_cq = cq, .recv_cq = cq, .cap = {8, 8, 1, 1}, .qp_type = IBV_QPT_UD};
    struct ibv_qp *qp = ibv_create_qp(pd, &shape);
    const int masks[] = {IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY, 0, IBV_QP_SQ_PSN};
    for (int step = 0; step < 3; step++)
        OK(ibv_modify_qp(qp, &(struct ibv_qp_attr){.qp_state = step + 1, .port_num = 1}, IBV_QP_STATE | masks[step]));
    struct ibv_sge sge = {(uintptr_t)buffer, 128, ibv_reg_mr(pd, buffer, 128, IBV_ACCESS_LOCAL_WRITE)->lkey};
    struct ibv_ah_attr route = {.port_num = 1};
    OK(ibv_query_gid(context, 1, 0, &route.grh.dgid));
    stderr_names("dlid is zero");
    REFUSED(ibv_create_ah(pd, &route), EINVAL);
    stderr_names("is not at LID 9");
    for (int round = 0; round < 3; round++) {
        route.is_global = round == 1, route.dlid = round < 2 ? OWN_LID : 9;
        struct ibv_send_wr send = {.opcode = IBV_WR_SEND, .wr.ud = {ibv_create_ah(pd, &route), qp->qp_num}}, *bad_send;
        struct ibv_recv_wr post = {.sg_list = &sge, .num_sge = 1}, *bad_post;
        struct ibv_wc wc;
        OK(ibv_post_recv(qp, &post, &bad_post));
        OK(ibv_post_send(qp, &send, &bad_send));
        EQUAL(ibv_poll_cq(cq, 1, &wc), round < 2);
        if (round < 2) {
            CHECK(wc.slid == OWN_LID && wc.byte_len == 40);
            EQUAL(wc.wc_flags, route.is_global ? IBV_WC_GRH : 0);
            OK(ibv_init_ah_from_wc(context, 1, &wc, (void *)buffer, &route));
            CHECK(route.dlid == OWN_LID && route.is_global == round);
            OK(ibv_query_gid(context, 1, 0, &route.grh.dgid));
        }
    }
}
