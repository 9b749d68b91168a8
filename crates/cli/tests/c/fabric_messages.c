/* libfabric's messages, with and without tags. */
#include "fabric_rig.h"

#include <malloc.h>
#include <netinet/in.h>
#include <signal.h>
#include <sys/mman.h>

#define LONG 100000

static void every_size(struct shape shape)
{
    static const size_t sizes[] = {0, 1, 8, 28, 29, 60, 61, 1000, 4096, 4097, 20000, (1 << 20) + 3};
    struct node node = pair(shape);
    for (unsigned variant = 0; variant < 4 * COUNT(sizes); variant++) {
        size_t size = sizes[variant / 4];
        bool is_tagged = variant & 1, is_expected = variant & 2;
        doing("with %zu bytes, tagged %d, expected %d", size, is_tagged, is_expected);
        uint8_t *buffer = initiator ? pattern(size, variant) : guards(size + 5);
        size_t cut = initiator ? size / 3 : size / 2, room = initiator ? size : size + 5;
        struct iovec pieces[] = {{buffer, cut}, {NULL, 0}, {buffer + cut, room - cut}};
        if (initiator && is_expected)
            meet();
        if (initiator)
            POST(is_tagged ? fi_tsendv(node.ep, pieces, NULL, 3, node.peer, variant, CONTEXT(1))
                           : fi_sendv(node.ep, pieces, NULL, 3, node.peer, CONTEXT(1)));
        if (!is_expected && initiator)
            POST(fi_tinject(node.ep, NULL, 0, node.peer, 1000));
        if (!is_expected && !initiator) {
            OK(fi_trecv(node.ep, NULL, 0, NULL, 0, 1000, 0, CONTEXT(2)));
            expect(&node, 2, FI_TAGGED | FI_RECV, 0);
        }
        if (!initiator)
            OK(is_tagged ? fi_trecvv(node.ep, pieces, NULL, 3, 0, variant, 0, CONTEXT(1))
                         : fi_recvv(node.ep, pieces, NULL, 3, 0, CONTEXT(1)));
        if (!initiator && is_expected)
            meet();
        uint64_t flags = (is_tagged ? FI_TAGGED : FI_MSG) | (initiator ? FI_SEND : FI_RECV);
        struct fi_cq_err_entry entry = expect(&node, 1, flags, 0);
        CHECK(initiator || (entry.len == size && entry.tag == (is_tagged ? variant : 0)));
        check_pattern(buffer, size, variant);
        check_guards(buffer + size, 16);
        free(buffer);
    }
    meet();
    close_node(&node);
}

CASE(every_size_arrives_whole_whether_expected_or_not)
{
    every_size((struct shape){0});
}

CASE(every_size_arrives_whole_on_a_connected_endpoint)
{
    every_size((struct shape){.connected = true});
}

CASE(tags_match_in_order_under_their_ignore_bits)
{
    static const uint64_t tags[] = {0x11, 0x21, 0x12, 0x11, UINT64_MAX};
    static const struct {
        uint64_t tag, ignore, gets;
    } receives[] = {{0x20, 0x0f, 1}, {UINT64_MAX, 0, 4}, {0x10, 0x03, 0}, {0x11, 0, 3}, {7, UINT64_MAX, 2}};
    struct node node = pair((struct shape){0});
    uint64_t got[COUNT(tags)];
    for (int is_expected = 0; is_expected < 2; is_expected++) {
        if (initiator && is_expected)
            meet();
        for (uint64_t i = 0; initiator && i < COUNT(tags); i++)
            OK(fi_tinjectdata(node.ep, &i, 8, 100 + i, node.peer, tags[i]));
        if (!is_expected)
            drain(&node);
        if (initiator)
            continue;
        for (size_t i = 0; i < COUNT(tags); i++)
            OK(fi_trecv(node.ep, &got[i], 8, NULL, 0, receives[i].tag, receives[i].ignore, CONTEXT(i)));
        if (is_expected)
            meet();
        for (size_t i = 0; i < COUNT(tags); i++) {
            struct fi_cq_err_entry entry = next_entry(&node);
            uint64_t message = receives[(uintptr_t)entry.op_context].gets;
            EQUAL(entry.flags, FI_TAGGED | FI_RECV | FI_REMOTE_CQ_DATA);
            CHECK(got[(uintptr_t)entry.op_context] == message && entry.tag == tags[message]);
            EQUAL(entry.data, 100 + message);
        }
    }
}

CASE(a_message_longer_than_its_receive_is_truncated)
{
    static const size_t sizes[][2] = {{100, 60}, {100, 0}, {LONG, 60}, {LONG, 0}, {LONG, LONG - 1}};
    struct node node = pair((struct shape){0});
    for (size_t i = 0; i < COUNT(sizes); i++) {
        size_t length = sizes[i][0], room = sizes[i][1];
        uint8_t *buffer = initiator ? pattern(length, i) : guards(length);
        if (initiator) {
            OK(fi_tsend(node.ep, buffer, length, NULL, node.peer, 9, CONTEXT(1)));
            expect(&node, 1, FI_TAGGED | FI_SEND, 0);
            continue;
        }
        OK(fi_trecv(node.ep, buffer, room, NULL, 0, 9, 0, CONTEXT(1)));
        struct fi_cq_err_entry entry = expect(&node, 1, FI_TAGGED | FI_RECV, FI_ETRUNC);
        CHECK(entry.len == room && entry.olen == length - room && entry.tag == 9);
        CHECK(strstr(fi_cq_strerror(node.cq, entry.prov_errno, NULL, NULL, 0), "longer than its receive"));
        check_pattern(buffer, room, i);
        check_guards(buffer + room, length - room);
    }
}

CASE(a_receive_without_a_buffer_fails_only_when_bytes_come)
{
    static const size_t lengths[] = {0, 1, LONG, 0};
    struct node node = pair((struct shape){0});
    for (size_t i = 0; i < COUNT(lengths); i++) {
        if (initiator) {
            OK(fi_tsend(node.ep, pattern(LONG, i), lengths[i], NULL, node.peer, 9, CONTEXT(1)));
            expect(&node, 1, FI_TAGGED | FI_SEND, 0);
            continue;
        }
        OK(i % 2 ? fi_trecv(node.ep, NULL, LONG, NULL, 0, 9, 0, CONTEXT(1))
                 : fi_trecvv(node.ep, &(struct iovec){NULL, LONG}, NULL, 1, 0, 9, 0, CONTEXT(1)));
        struct fi_cq_err_entry entry = expect(&node, 1, FI_TAGGED | FI_RECV, lengths[i] ? FI_EFAULT : 0);
        EQUAL(entry.len, 0);
        CHECK(!lengths[i] || strstr(fi_cq_strerror(node.cq, entry.prov_errno, NULL, NULL, 0), "buffer is NULL"));
    }
}

/* Enough messages for the buffer to get a cached region on any kernel. */
static void use_often(struct node *node, uint8_t *buffer)
{
    for (unsigned salt = 0; salt < 300; salt++) {
        uint8_t *bytes = pattern(LONG, salt);
        POST(initiator ? fi_send(node->ep, memcpy(buffer, bytes, LONG), LONG, NULL, node->peer, CONTEXT(1))
                       : fi_recv(node->ep, buffer, LONG, NULL, 0, CONTEXT(1)));
        expect(node, 1, FI_MSG | (initiator ? FI_SEND : FI_RECV), 0);
        OK(memcmp(buffer, bytes, LONG));
        free(bytes);
    }
}

CASE(a_buffer_in_steady_use_follows_its_address_to_new_pages)
{
    struct node node = pair((struct shape){0});
    uint8_t *buffer = mmap(NULL, LONG, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    use_often(&node, buffer);
    CHECK(mmap(buffer, LONG, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == buffer);
    use_often(&node, buffer);
    OK(madvise(buffer, LONG, MADV_REMOVE));
    use_often(&node, buffer);
    meet();
    close_node(&node);
}

CASE(a_buffer_in_steady_use_fails_its_receive_once_it_is_protected)
{
    struct node node = pair((struct shape){0});
    uint8_t *buffer = mmap(NULL, LONG, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    use_often(&node, buffer);
    if (initiator) {
        OK(fi_send(node.ep, buffer, LONG, NULL, node.peer, CONTEXT(1)));
        expect(&node, 1, FI_MSG | FI_SEND, FI_ECONNRESET);
    } else {
        OK(mprotect(buffer, LONG, PROT_NONE));
        OK(fi_recv(node.ep, buffer, LONG, NULL, 0, CONTEXT(1)));
        expect(&node, 1, FI_MSG | FI_RECV, FI_EFAULT);
        stderr_names("IBV_WC_LOC_PROT_ERR");
    }
    meet();
    close_node(&node);
}

static struct fi_cq_err_entry peek(struct node *node, uint64_t tag, void *context, uint64_t flags, int error)
{
    OK(fi_trecvmsg(node->ep, &(struct fi_msg_tagged){.tag = tag, .context = context}, flags));
    return expect(node, (uintptr_t)context, FI_TAGGED | FI_RECV, error);
}

CASE(a_message_can_be_peeked_claimed_and_discarded)
{
    struct node node = pair((struct shape){.bind_flags = FI_SELECTIVE_COMPLETION});
    struct fi_context one, other;
    for (size_t length = 10; length <= LONG; length *= LONG / 10) {
        for (int i = 0; initiator && i < 3; i++) {
            struct fi_msg_tagged message = {&(struct iovec){pattern(length, i), length}, NULL, 1, node.peer, 4};
            OK(fi_tsendmsg(node.ep, &message, FI_COMPLETION | FI_MATCH_COMPLETE));
        }
        drain(&node);
        if (initiator) {
            for (int i = 0; i < 3; i++)
                expect(&node, 0, FI_TAGGED | FI_SEND, 0);
            continue;
        }
        uint8_t *buffer = guards(length);
        peek(&node, 5, &one, FI_PEEK, FI_ENOMSG);
        EQUAL(peek(&node, 4, &one, FI_PEEK, 0).len, length);
        peek(&node, 4, &one, FI_PEEK | FI_CLAIM, 0);
        peek(&node, 4, &other, FI_PEEK | FI_CLAIM, 0);
        peek(&node, 4, NULL, FI_PEEK | FI_DISCARD, 0);
        peek(&node, 4, NULL, FI_PEEK, FI_ENOMSG);
        struct fi_msg_tagged claim = {&(struct iovec){buffer, length}, NULL, 1, .context = &other};
        OK(fi_trecvmsg(node.ep, &claim, FI_CLAIM | FI_COMPLETION));
        EQUAL(expect(&node, (uintptr_t)&other, FI_TAGGED | FI_RECV, 0).len, length);
        check_pattern(buffer, length, 1);
        peek(&node, 4, &one, FI_CLAIM | FI_DISCARD, 0);
        EQUAL(fi_trecvmsg(node.ep, &claim, FI_CLAIM), -FI_EINVAL);
        stderr_names("no message was claimed");
    }
}

CASE(a_directed_receive_takes_only_its_source)
{
    struct shape shape = {.more_caps = FI_DIRECTED_RECV | FI_SOURCE};
    struct node node = open_node(shape), known = open_node(shape), late = open_node(shape), *from[] = {&late, &known};
    fi_addr_t known_address = introduce(&node, &known), source;
    struct fi_cq_tagged_entry entry;
    char got;
    OK(fi_recv(node.ep, &got, 1, NULL, known_address, CONTEXT(1)));
    for (int i = 0; i < 2; i++) {
        fi_addr_t to = introduce(from[i], &node);
        OK(fi_inject(from[i]->ep, "lk" + i, 1, to));
        OK(fi_sendmsg(from[i]->ep, &(struct fi_msg){&(struct iovec){"LK" + i, 1}, NULL, 1, to}, FI_DELIVERY_COMPLETE));
        expect(from[i], 0, FI_MSG | FI_SEND, 0);
    }
#define COMES(letter, address) \
    EQUAL(fi_cq_readfrom(node.cq, &entry, 1, &source), 1); \
    CHECK(got == letter && source == address)
    COMES('k', known_address);
    OK(fi_recv(node.ep, &got, 1, NULL, FI_ADDR_UNSPEC, NULL));
    COMES('l', FI_ADDR_NOTAVAIL);
    fi_addr_t late_address = introduce(&node, &late);
    OK(fi_recv(node.ep, &got, 1, NULL, known_address, NULL));
    COMES('K', known_address);
    OK(fi_recv(node.ep, &got, 1, NULL, late_address, NULL));
    COMES('L', late_address);
}

CASE(one_buffer_takes_many_messages_and_is_released_last)
{
    static const size_t lengths[] = {10, 0, LONG, 300, 7};
    const size_t used = 10 + LONG + 300, least = 50;
    struct node node = pair((struct shape){.more_caps = FI_MULTI_RECV, .bind_flags = FI_SELECTIVE_COMPLETION});
    OK(fi_setopt(&node.ep->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &least, sizeof least));
    for (int is_expected = 0; is_expected < 2; is_expected++) {
        if (initiator && is_expected)
            meet();
        for (size_t i = 0; initiator && i < COUNT(lengths); i++)
            OK(fi_senddata(node.ep, pattern(lengths[i], i), lengths[i], NULL, i, node.peer, NULL));
        if (!is_expected)
            drain(&node);
        if (initiator)
            continue;
        uint8_t *buffer = guards(used + least), *places[] = {buffer, NULL, buffer + 10, buffer + 10 + LONG};
        struct fi_msg many = {&(struct iovec){buffer, used + least - 1}, NULL, 1, .context = CONTEXT(1)};
        OK(fi_recvmsg(node.ep, &many, FI_MULTI_RECV | FI_COMPLETION));
        if (is_expected)
            meet();
        for (int i = 0; i < 4; i++) {
            struct fi_cq_err_entry entry = next_entry(&node);
            EQUAL(entry.flags, FI_MSG | FI_RECV | FI_REMOTE_CQ_DATA | (i == 3 ? FI_MULTI_RECV : 0));
            CHECK(!entry.err && entry.data < 4 && entry.len == lengths[entry.data] && entry.buf == places[entry.data]);
            check_pattern(entry.buf, entry.len, entry.data);
        }
        check_guards(buffer + used, least);
        /* The release is reported even where messages are not. */
        many.msg_iov = &(struct iovec){buffer, least};
        OK(fi_recvmsg(node.ep, &many, FI_MULTI_RECV));
        EQUAL(expect(&node, 1, FI_MSG | FI_RECV | FI_REMOTE_CQ_DATA | FI_MULTI_RECV, 0).len, 7);
    }
}

static size_t heap_in_use(void)
{
    struct mallinfo2 heap = mallinfo2();
    return heap.uordblks + heap.hblkhd;
}

/* The receiver wants the last message first. Message `i` starts at word `i` of a sequence. */
static void flood(size_t size, uint32_t count, bool injects)
{
    struct node node = pair((struct shape){0});
    uint32_t *words = malloc(4 * count + size), *scratch = malloc(size);
    for (uint32_t i = 0; i < count + size / 4; i++)
        words[i] = i;
    size_t heap = heap_in_use();
    if (initiator) {
        for (uint32_t i = 0; i < count; i++)
            POST(injects ? fi_inject(node.ep, memcpy(scratch, words + i, size), size, node.peer)
                         : fi_send(node.ep, words + i, size, NULL, node.peer, NULL));
        POST(fi_tinject(node.ep, NULL, 0, node.peer, 1));
        for (uint32_t i = 0; !injects && i < count; i++)
            expect(&node, 0, FI_MSG | FI_SEND, 0);
        meet();
        return;
    }
    OK(fi_trecv(node.ep, NULL, 0, NULL, 0, 1, 0, CONTEXT(2)));
    expect(&node, 2, FI_TAGGED | FI_RECV, 0);
    CHECK(heap_in_use() < heap + node.info->rx_attr->total_buffered_recv + (12 << 20));
    enum { BATCH = 100 };
    char *in = malloc(BATCH * size);
    for (uint32_t first = 0; first < count; first += BATCH) {
        for (int i = 0; i < BATCH; i++)
            OK(fi_recv(node.ep, in + i * size, size, NULL, 0, CONTEXT(1)));
        for (int i = 0; i < BATCH; i++)
            EQUAL(expect(&node, 1, FI_MSG | FI_RECV, 0).len, size);
        for (int i = 0; i < BATCH; i++)
            OK(memcmp(in + i * size, words + first + i, size));
    }
    meet();
}

CASE(a_message_passes_a_flood_of_sends_and_the_receivers_memory_is_bounded)
{
    flood(4096, 30000, false);
}

CASE(a_message_passes_a_flood_of_injects)
{
    flood(4096, 15000, true);
}

CASE(a_message_passes_more_long_sends_than_the_transmit_queue_holds)
{
    flood(4100, 17000, false);
}

CASE(a_directed_receive_knows_its_source_by_any_of_its_addresses)
{
    struct shape shape = {.more_caps = FI_DIRECTED_RECV | FI_SOURCE, .every_address = true};
    struct node node = pair(shape);
    struct sockaddr_in name;
    fi_addr_t alias, source;
    struct fi_cq_tagged_entry entry;
    /* A second endpoint on this host calls itself by the host's address, and is known by the loopback address. */
    struct node near = open_node(shape);
    OK(fi_getname(&near.ep->fid, &name, &(size_t){sizeof name}));
    CHECK(name.sin_addr.s_addr != htonl(INADDR_LOOPBACK));
    name.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    EQUAL(fi_av_insert(node.av, &name, 1, &alias, 0, NULL), 1);
    near.peer = introduce(&near, &node);
    for (int round = 0; round < 2; round++) {
        OK(fi_recv(node.ep, NULL, 0, NULL, alias, CONTEXT(1)));
        OK(fi_inject(near.ep, NULL, 0, near.peer));
        WAIT_UNTIL(fi_cq_readfrom(node.cq, &entry, 1, &source) == 1);
        EQUAL(source, alias);
    }
    drain(&node);
}

CASE(datagrams_arrive_and_one_to_nobody_is_lost_quietly)
{
    struct node node = pair((struct shape){.datagram = true});
    size_t most = node.info->ep_attr->max_msg_size;
    uint8_t *in = guards(most);
    OK(fi_send(node.ep, pattern(most, 1), most, NULL, node.peer, CONTEXT(1)));
    expect(&node, 1, FI_MSG | FI_SEND, 0);
    OK(fi_recv(node.ep, in, most, NULL, 0, CONTEXT(2)));
    expect(&node, 2, FI_MSG | FI_RECV, 0);
    check_pattern(in, most, 1);
    REFUSES(fi_send(node.ep, in, most + 1, NULL, node.peer, NULL), FI_EMSGSIZE, "above the limit of 4096");
    struct node gone = open_node((struct shape){.datagram = true});
    fi_addr_t nobody = introduce(&node, &gone);
    close_node(&gone);
    OK(fi_send(node.ep, in, 1, NULL, nobody, CONTEXT(3)));
    expect(&node, 3, FI_MSG | FI_SEND, 0);
    meet();
}

CASE(streams_that_start_at_once_in_both_directions_keep_their_order)
{
    enum { MESSAGES = 3000, WORDS = 1500 };
    static uint32_t out[MESSAGES][WORDS], in[MESSAGES][WORDS];
    struct node node = pair((struct shape){0});
    meet();
    for (uint32_t i = 0; i < MESSAGES; i++) {
        out[i][0] = i + 1;
        POST(fi_send(node.ep, out[i], 4 * (i % 50 ? 1 + i % 40 : WORDS), NULL, node.peer, NULL));
        if (i % 2)
            OK(fi_recv(node.ep, in[i / 2], sizeof in[0], NULL, 0, NULL));
    }
    for (int i = MESSAGES / 2; i < MESSAGES; i++)
        OK(fi_recv(node.ep, in[i], sizeof in[0], NULL, 0, NULL));
    for (int i = 0; i < 2 * MESSAGES; i++)
        OK(next_entry(&node).err);
    for (int i = 0; i < MESSAGES; i++)
        EQUAL(in[i][0], i + 1);
}

CASE(a_peer_that_leaves_while_it_connects_is_no_fault_of_the_listeners)
{
    struct node node = pair((struct shape){0});
    if (initiator) {
        OK(kill(target_pid, SIGSTOP));
        OK(fi_send(node.ep, "", 1, NULL, node.peer, CONTEXT(1)));
        usleep(200000);
        close_node(&node);
        usleep(200000);
        OK(kill(target_pid, SIGCONT));
    }
    meet();
    for (int look = 0; !initiator && look < 20; look++, usleep(10000))
        expect_nothing(&node);
}

CASE(an_inject_arrives_though_its_endpoint_closes_at_once)
{
    struct node node = pair((struct shape){0});
    for (int i = 0; initiator && i < 200; i++)
        OK(fi_inject(node.ep, &i, sizeof i, node.peer));
    if (initiator)
        close_node(&node);
    meet();
    for (int i = 0, got; !initiator && i < 200; i++) {
        OK(fi_recv(node.ep, &got, sizeof got, NULL, 0, CONTEXT(1)));
        expect(&node, 1, FI_MSG | FI_RECV, 0);
        EQUAL(got, i);
    }
}

static void resume_the_target(int signal) { kill(target_pid, SIGCONT); }

/* The stop lasts as long as a lost packet would delay the handshake on a busy machine. */
CASE(an_inject_outlasts_a_slow_handshake_though_its_endpoint_closes)
{
    struct node node = pair((struct shape){0});
    int sent = 7, got = 0;
    if (initiator) {
        OK(kill(target_pid, SIGSTOP));
        signal(SIGALRM, resume_the_target);
        alarm(6);
        OK(fi_inject(node.ep, &sent, sizeof sent, node.peer));
        close_node(&node);
    }
    meet();
    if (!initiator) {
        OK(fi_recv(node.ep, &got, sizeof got, NULL, 0, CONTEXT(1)));
        expect(&node, 1, FI_MSG | FI_RECV, 0);
        EQUAL(got, sent);
    }
}

CASE(a_send_can_complete_on_delivery_or_on_the_match)
{
    struct node node = pair((struct shape){0});
    if (initiator) {
        OK(fi_sendmsg(node.ep, &(struct fi_msg){.addr = node.peer, .context = CONTEXT(1)}, FI_MATCH_COMPLETE));
        OK(fi_sendmsg(node.ep, &(struct fi_msg){.addr = node.peer, .context = CONTEXT(2)}, FI_DELIVERY_COMPLETE));
        expect(&node, 2, FI_MSG | FI_SEND, 0);
        expect_nothing(&node);
    }
    meet();
    if (!initiator)
        OK(fi_recv(node.ep, NULL, 0, NULL, 0, CONTEXT(1)));
    expect(&node, 1, FI_MSG | (initiator ? FI_SEND : FI_RECV), 0);
}
