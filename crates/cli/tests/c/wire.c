/* Cases for two hosts: long seeded runs that a lossy cable must not spoil, and packets that no peer should send. */
#include <arpa/inet.h>
#include <netinet/udp.h>
#include <rdma/rdma_cma.h>

#include "rig.h"

enum { SLOT = 40000, SLOTS = 12, ROUNDS = 12, COUNTER = SLOT * SLOTS };

static size_t length_of(int round, int slot)
{
    return 1 + (round * 7919u + slot * 104729u) * 2654435761u % SLOT;
}

/* Each round has sends, writes, reads and atomics under way at once, each in a slot of its own. */
CASE(seeded_transfers_arrive_whole_and_once)
{
    static const enum ibv_wr_opcode opcodes[] = {IBV_WR_SEND, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ, IBV_WR_RDMA_WRITE_WITH_IMM};
    struct end *e = connected_pair(WITH(.size = COUNTER + 8));
    memset(e->buffer + COUNTER, 0, 8);
    for (int round = 0; round < ROUNDS; round++) {
        memset(e->buffer, BLANK, COUNTER);
        for (int slot = 0; slot < SLOTS; slot++) {
            enum ibv_wr_opcode opcode = opcodes[(round + slot) % COUNT(opcodes)];
            if (initiator != (opcode == IBV_WR_RDMA_READ))
                fill(e->buffer + slot * SLOT, length_of(round, slot), round * SLOTS + slot);
            if (!initiator && (opcode == IBV_WR_SEND || opcode == IBV_WR_RDMA_WRITE_WITH_IMM))
                receive(e, slot * SLOT, SLOT);
        }
        meet();
        for (int slot = 0; initiator && slot < SLOTS; slot++) {
            start(e, opcodes[(round + slot) % COUNT(opcodes)], slot * SLOT, length_of(round, slot));
            start(e, IBV_WR_ATOMIC_FETCH_AND_ADD, COUNTER, 8);
        }
        for (int slot = 0; slot < SLOTS; slot++) {
            enum ibv_wr_opcode opcode = opcodes[(round + slot) % COUNT(opcodes)];
            if (initiator) {
                EQUAL(SENT(e, IBV_WC_SUCCESS).wr_id, slot * SLOT);
                EQUAL(SENT(e, IBV_WC_SUCCESS).wr_id, COUNTER);
            } else if (opcode == IBV_WR_SEND || opcode == IBV_WR_RDMA_WRITE_WITH_IMM) {
                struct ibv_wc wc = RECEIVED(e, IBV_WC_SUCCESS);
                EQUAL(wc.wr_id, slot * SLOT);
                EQUAL(wc.byte_len, length_of(round, slot));
            }
        }
        meet();
        for (int slot = 0; slot < SLOTS; slot++) {
            doing("round %d, slot %d", round, slot);
            size_t length = length_of(round, slot);
            check_filled(e->buffer + slot * SLOT, length, round * SLOTS + slot);
            check_blank(e->buffer + slot * SLOT + length, SLOT - length);
        }
        EQUAL(*(uint64_t *)(e->buffer + COUNTER), (round + 1) * SLOTS - initiator);
        CHECK(is_empty(e->recv_cq));
    }
}

static void put(uint8_t *at, uint64_t value, int bytes)
{
    while (bytes--)
        at[bytes] = value, value >>= 8;
}

/* Sends the packet twice in one batch, which spares it the ICRC check and so takes it as far as any packet gets. */
static void send_doubled(int fd, const struct end *e, uint8_t *packet, int length)
{
    struct sockaddr_in to = {.sin_family = AF_INET, .sin_port = htons(4791)};
    memcpy(&to.sin_addr, e->peer.gid.raw + 12, 4);
    memcpy(packet + length, packet, length);
    OK(setsockopt(fd, IPPROTO_UDP, UDP_SEGMENT, &(int){length <= 1400 ? length : 0}, sizeof(int)));
    EQUAL(sendto(fd, packet, 2 * length, 0, (struct sockaddr *)&to, sizeof(to)), 2 * length);
}

CASE(random_packets_touch_nothing_outside_the_region)
{
    enum { GUARD = 1 << 16, SIZE = 8192 };
    static uint8_t memory[GUARD + SIZE + GUARD], packet[2 * 9000];
    memset(memory, BLANK, sizeof(memory));
    struct end *e = connected_pair(WITH(.memory = memory + GUARD, .size = SIZE));
    int fd = socket(AF_INET, SOCK_DGRAM, 0);
    srandom(4791);
    for (int round = 0; round < 400; round++) {
        /* No further than RTR, from where a late packet of the last round can put the queue pair in error. */
        move_to(e, IBV_QPS_RESET);
        move_to(e, IBV_QPS_INIT);
        move_to(e, IBV_QPS_RTR);
        if (!initiator)
            receive(e, 0, 2000);
        meet();
        for (int i = 0; initiator && i < 8; i++) {
            static const int lengths[] = {1, 11, 15, 16, 20, 32, 36, 40, 44, 96, 1040, 1056, 9000};
            int length = random() % 4 ? lengths[random() % COUNT(lengths)] : 1 + random() % 1400;
            for (int at = 0; at < length; at++)
                packet[at] = random();
            put(packet + 4, e->peer.qpn, 4);
            if (random() % 8) {
                put(packet, (random() % 32) << 24 | 0xffff, 4);
                put(packet + 8, (e->options.rq_psn + random() % 2) & 0xffffff, 4);
                put(packet + 12, e->peer.buffer + random() % (SIZE + 4096) - 2048, 8);
                put(packet + 20, e->peer.rkey, 4);
                put(packet + 24, random() % 2 ? length - 32 : random() >> (random() % 31), 4);
            }
            send_doubled(fd, e, packet, length);
        }
        meet();
    }
    bool reached_the_region = false;
    for (int at = 2000; at < SIZE; at++)
        reached_the_region |= e->buffer[at] != BLANK;
    CHECK(initiator || reached_the_region);
    check_blank(memory, GUARD);
    check_blank(memory + GUARD + SIZE, GUARD);
    stderr_names("dropped so far");
}

CASE(a_queue_pair_takes_packets_only_from_its_peers_address)
{
    split();
    struct end *e = open_end(WITH(.timeout = 1, .retry_cnt = 1));
    exchange_addresses(e);
    if (!initiator)
        e->peer.gid.raw[15] = 77;
    bring_up(e);
    meet();
    if (initiator) {
        fill(e->buffer, 64, 1);
        start(e, IBV_WR_RDMA_WRITE, 0, 64);
        SENT(e, IBV_WC_RETRY_EXC_ERR);
        stderr_names("takes packets only from 10.77.0.77");
    }
    meet();
    if (!initiator)
        check_blank(e->buffer, 64);
}

static bool port_is_open(void)
{
    return system("grep -q ':12B7 ' /proc/net/udp /proc/net/udp6") == 0;
}

CASE(the_port_opens_only_for_another_host_or_datagrams)
{
    split();
    struct end *e = open_end(WITH());
    bring_up(e);
    perform(e, IBV_WR_RDMA_WRITE, 0, 8);
    CHECK(!port_is_open());
    struct end *other = open_end(WITH(.type = initiator ? IBV_QPT_UD : IBV_QPT_RC));
    exchange_addresses(other);
    bring_up(other);
    EQUAL(port_is_open(), !getenv("SOFTFABRIC_LOCAL_ONLY"));
    if (getenv("SOFTFABRIC_LOCAL_ONLY") && !initiator)
        stderr_names("--local-only");
}

CASE(traffic_resumes_after_the_agents_are_killed)
{
    struct end *e = connected_pair(WITH(.timeout = 18));
    for (int round = 0; round < 3; round++) {
        perform(e, IBV_WR_RDMA_WRITE, 0, 5000);
        meet();
        /* Only this host's processes show its sockets, and the agent is the one that is not this program.
         * Traffic may have gone on through the last one's socket, before the next has opened the port. */
        WAIT_UNTIL(!system("kill -9 2>/dev/null $(ss -uanp 'sport = :4791' | grep -o -- '-agen\",pid=[0-9]*' | cut -d= -f2 | sort -u)"));
        meet();
        perform(e, IBV_WR_RDMA_READ, 0, 5000);
    }
    meet();
}

CASE(a_path_mtu_above_the_ports_fails_a_longer_message)
{
    struct end *e = connected_pair(WITH(.mtu = IBV_MTU_4096));
    if (initiator) {
        perform(e, IBV_WR_RDMA_WRITE, 0, 1024);
        start(e, IBV_WR_RDMA_WRITE, 0, 1025);
        SENT(e, IBV_WC_RETRY_EXC_ERR);
    }
    stderr_names("the path MTU is 4096 but the port's is 1024");
}

/* Libraries bind such an id to learn whether they must look further for an address to give their peers. */
CASE(a_synchronous_id_on_loopback_has_a_device_once_it_has_a_use)
{
    struct sockaddr_in loopback = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    struct rdma_cm_id *id;
    OK(rdma_create_id(NULL, &id, NULL, RDMA_PS_TCP));
    OK(rdma_bind_addr(id, (struct sockaddr *)&loopback));
    EQUAL(id->verbs != NULL, getenv("SOFTFABRIC_LOCAL_ONLY") != NULL);
    OK(rdma_listen(id, 1));
    CHECK(id->verbs);
}
