/* fi_cancel: the operation ends exactly once, and no message is lost or doubled. */
#include "fabric_rig.h"

#include <stdatomic.h>
#include <sys/mman.h>

CASE(a_cancelled_receive_leaves_its_buffer_and_the_message)
{
    struct node node = pair((struct shape){0});
    uint8_t *first = guards(100), *second = guards(100);
    char text[100];
    if (initiator) {
        OK(fi_trecv(node.ep, first, 100, NULL, 0, 5, 0, CONTEXT(1)));
        OK(fi_trecv(node.ep, second, 100, NULL, 0, 5, 0, CONTEXT(2)));
        OK(fi_recv(node.ep, first, 100, NULL, 0, CONTEXT(3)));
        OK(fi_cancel(&node.ep->fid, CONTEXT(3)));
        OK(fi_cancel(&node.ep->fid, CONTEXT(1)));
        OK(fi_cancel(&node.ep->fid, CONTEXT(1)));
        expect(&node, 3, FI_MSG | FI_RECV, FI_ECANCELED);
        struct fi_cq_err_entry entry = expect(&node, 1, FI_TAGGED | FI_RECV, FI_ECANCELED);
        CHECK(strstr(fi_cq_strerror(node.cq, entry.prov_errno, entry.err_data, text, sizeof text), "cancelled"));
        expect_nothing(&node);
        EQUAL(fi_cancel(&node.ep->fid, NULL), -FI_EINVAL);
        stderr_names("fi_cancel");
    }
    meet();
    if (!initiator) {
        OK(fi_tinject(node.ep, pattern(100, 1), 100, node.peer, 5));
        return;
    }
    expect(&node, 2, FI_TAGGED | FI_RECV, 0);
    check_pattern(second, 100, 1);
    check_guards(first, 100);
}

/* A long message has matched well before it has been read. */
CASE(a_cancel_after_the_match_changes_nothing)
{
    const size_t length = 1 << 20;
    struct node node = pair((struct shape){0});
    uint8_t *buffer = initiator ? guards(length) : pattern(length, 2);
    if (!initiator)
        OK(fi_send(node.ep, buffer, length, NULL, node.peer, CONTEXT(1)));
    drain(&node);
    if (initiator)
        OK(fi_recv(node.ep, buffer, length, NULL, 0, CONTEXT(1)));
    OK(fi_cancel(&node.ep->fid, CONTEXT(1)));
    expect(&node, 1, FI_MSG | (initiator ? FI_RECV : FI_SEND), 0);
    check_pattern(buffer, length, 2);
    OK(fi_cancel(&node.ep->fid, CONTEXT(1)));
    expect_nothing(&node);
}

/* The second send is fenced behind a long one that has no receive yet. */
CASE(a_send_that_has_not_begun_can_be_cancelled)
{
    struct node node = pair((struct shape){.more_caps = FI_FENCE});
    uint8_t *buffer = pattern(10000, 3);
    if (initiator) {
        struct fi_msg fenced = {&(struct iovec){buffer, 2}, NULL, 1, node.peer, CONTEXT(2)};
        OK(fi_send(node.ep, buffer, 10000, NULL, node.peer, CONTEXT(1)));
        OK(fi_sendmsg(node.ep, &fenced, FI_FENCE));
        OK(fi_inject(node.ep, buffer, 3, node.peer));
        OK(fi_cancel(&node.ep->fid, CONTEXT(2)));
        expect(&node, 2, FI_MSG | FI_SEND, FI_ECANCELED);
    }
    drain(&node);
    if (initiator) {
        expect(&node, 1, FI_MSG | FI_SEND, 0);
        return;
    }
    for (size_t i = 0, lengths[] = {10000, 3}; i < COUNT(lengths); i++) {
        OK(fi_recv(node.ep, buffer, 10000, NULL, 0, CONTEXT(4)));
        EQUAL(expect(&node, 4, FI_MSG | FI_RECV, 0).len, lengths[i]);
    }
}

#define RACES 100000
#define LANES 50

static void await(atomic_int *word, int value)
{
    for (double deadline = now() + 20; *word < value; sched_yield())
        CHECK(now() < deadline);
}

/*
 * In each round the target sends to 50 receives while the initiator cancels them. Now and then one side is given a head
 * start, so that both outcomes occur however the two are scheduled.
 */
CASE(each_of_100000_races_ends_exactly_once)
{
    atomic_int *shared = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    atomic_int *may_send = shared, *sent = shared + 64;
    struct node node = pair((struct shape){0});
    drain(&node);
    for (uint64_t number = 0; !initiator && number < RACES; number++) {
        await(may_send, number + 1);
        if (number % (100 * LANES) == LANES) {
            /* The head start: the first message of this round is there before any cancel. */
            struct fi_msg_tagged first = {&(struct iovec){&number, sizeof number}, NULL, 1, node.peer, number};
            POST(fi_tsendmsg(node.ep, &first, FI_DELIVERY_COMPLETE));
            expect(&node, 0, FI_TAGGED | FI_SEND, 0);
        } else {
            POST(fi_tinject(node.ep, &number, sizeof number, node.peer, number));
        }
        *sent = number + 1;
    }
    int cancelled = 0, received = 0;
    for (uint64_t base = 0; initiator && base < RACES; base += LANES) {
        uint64_t buffers[LANES], again[LANES];
        int endings[LANES] = {0}, round = base / LANES;
        memset(buffers, GUARD, sizeof buffers);
        for (int i = 0; i < LANES; i++)
            OK(fi_trecv(node.ep, &buffers[i], 8, NULL, 0, base + i, 0, &buffers[i]));
        *may_send = round % 100 == 0 ? base : base + LANES;
        if (round % 100 == 1)
            await(sent, base + 1);
        for (int i = 0; i < LANES; i++) {
            for (volatile int pause = random() % (1 << round % 12); pause; pause--) {}
            OK(fi_cancel(&node.ep->fid, &buffers[i]));
        }
        *may_send = base + LANES;

        bool was_cancelled[LANES];
        for (int ended = 0; ended < LANES; ended++) {
            struct fi_cq_err_entry entry = next_entry(&node);
            size_t i = (uint64_t *)entry.op_context - buffers;
            CHECK(i < LANES && endings[i]++ == 0 && (entry.err == 0 || entry.err == FI_ECANCELED));
            was_cancelled[i] = entry.err;
        }
        expect_nothing(&node);
        for (int i = 0; i < LANES; i++) {
            if (was_cancelled[i]) {
                OK(fi_trecv(node.ep, &again[i], 8, NULL, 0, base + i, 0, CONTEXT(1)));
                expect(&node, 1, FI_TAGGED | FI_RECV, 0);
                check_guards((uint8_t *)&buffers[i], 8);
            }
            EQUAL(was_cancelled[i] ? again[i] : buffers[i], base + i);
            ++*(was_cancelled[i] ? &cancelled : &received);
        }
    }
    drain(&node);
    if (initiator) {
        doing("with %d cancelled and %d received", cancelled, received);
        CHECK(cancelled > 0 && received > 0);
        OK(fi_trecvmsg(node.ep, &(struct fi_msg_tagged){.ignore = UINT64_MAX, .context = CONTEXT(2)}, FI_PEEK));
        expect(&node, 2, FI_TAGGED | FI_RECV, FI_ENOMSG);
    }
}
