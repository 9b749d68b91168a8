/* libfabric's atomics, against C's own arithmetic. */
#include "fabric_rig.h"

#include <complex.h>
#include <math.h>
#include <netinet/in.h>
#include <sys/wait.h>

#define BOTH_WAYS (FI_REMOTE_READ | FI_REMOTE_WRITE)
#define ROOM 2048
#define EDGE 32

enum form { BASE, FETCH, COMPARE };

/* The operations as fi_atomic(3) writes them. */
#define FOR_ALL \
    case FI_SUM: a = a + b; break; \
    case FI_PROD: a = a * b; break; \
    case FI_LOR: a = a || b; break; \
    case FI_LAND: a = a && b; break; \
    case FI_LXOR: a = (a && !b) || (!a && b); break; \
    case FI_ATOMIC_READ: break; \
    case FI_ATOMIC_WRITE: a = b; break; \
    case FI_CSWAP: if (c == a) a = b; break; \
    case FI_CSWAP_NE: if (c != a) a = b; break;
#define FOR_REALS FOR_ALL \
    case FI_MIN: if (b < a) a = b; break; \
    case FI_MAX: if (b > a) a = b; break; \
    case FI_CSWAP_LE: if (c <= a) a = b; break; \
    case FI_CSWAP_LT: if (c < a) a = b; break; \
    case FI_CSWAP_GE: if (c >= a) a = b; break; \
    case FI_CSWAP_GT: if (c > a) a = b; break;
#define FOR_INTEGERS FOR_REALS \
    case FI_BOR: a = a | b; break; \
    case FI_BAND: a = a & b; break; \
    case FI_BXOR: a = a ^ b; break; \
    case FI_MSWAP: a = (b & c) | (a & ~c); break;

static unsigned __int128 any_integer(void)
{
    unsigned __int128 bits = 0;
    for (int i = 0; i < 8; i++)
        bits = bits << 16 ^ random();
    return random() % 2 ? bits : (unsigned __int128)(random() % 5 - 2);
}

static double any_real(void)
{
    static const double few[] = {0.0, -0.0, 1, -1};
    return random() % 2 ? (random() - RAND_MAX / 2) / 1e4 : few[random() % COUNT(few)];
}

#define DATATYPES(X) \
    X(FI_INT8, int8_t, FOR_INTEGERS, any_integer()) \
    X(FI_UINT8, uint8_t, FOR_INTEGERS, any_integer()) \
    X(FI_INT16, int16_t, FOR_INTEGERS, any_integer()) \
    X(FI_UINT16, uint16_t, FOR_INTEGERS, any_integer()) \
    X(FI_INT32, int32_t, FOR_INTEGERS, any_integer()) \
    X(FI_UINT32, uint32_t, FOR_INTEGERS, any_integer()) \
    X(FI_INT64, int64_t, FOR_INTEGERS, any_integer()) \
    X(FI_UINT64, uint64_t, FOR_INTEGERS, any_integer()) \
    X(FI_INT128, __int128, FOR_INTEGERS, any_integer()) \
    X(FI_UINT128, unsigned __int128, FOR_INTEGERS, any_integer()) \
    X(FI_FLOAT, float, FOR_REALS, random() % 16 ? any_real() : NAN) \
    X(FI_DOUBLE, double, FOR_REALS, random() % 16 ? any_real() : NAN) \
    X(FI_FLOAT_COMPLEX, float complex, FOR_ALL, CMPLXF(any_real(), any_real())) \
    X(FI_DOUBLE_COMPLEX, double complex, FOR_ALL, CMPLX(any_real(), any_real()))

/* Signed numbers wrap, and a product is rounded before it is added to. */
#define DEFINE(name, type, operations, any) \
    __attribute__((optimize("wrapv", "fp-contract=off"))) \
    static bool apply_##name(int op, void *target, const void *operand, const void *compare) \
    { \
        type a, b, c; \
        memcpy(&a, target, sizeof a), memcpy(&b, operand, sizeof b), memcpy(&c, compare, sizeof c); \
        switch (op) { operations default: return false; } \
        memcpy(target, &a, sizeof a); \
        return true; \
    } \
    static void draw_##name(void *to) { memcpy(to, &(type){any}, sizeof(type)); }
DATATYPES(DEFINE)

#define DESCRIBE(name, type, operations, any) [name] = {sizeof(type), apply_##name, draw_##name},
static const struct {
    size_t size;
    bool (*apply)(int op, void *target, const void *operand, const void *compare);
    void (*draw)(void *to);
} datatypes[FI_UINT128 + 2] = {DATATYPES(DESCRIBE)};

static bool is_defined(enum form form, int datatype, int op)
{
    char scrap[16] = {0};
    bool compares = op >= FI_CSWAP && op <= FI_MSWAP;
    bool suits = op == FI_ATOMIC_READ ? form == FETCH : compares == (form == COMPARE);
    return suits && datatypes[datatype].size && datatypes[datatype].apply(op, scrap, scrap, scrap);
}

/* Returns the most elements, or 0 if the combination is not offered. Both ways of asking must agree. */
static size_t most_elements(struct node *node, enum form form, int datatype, int op)
{
    static const uint64_t flags[] = {0, FI_FETCH_ATOMIC, FI_COMPARE_ATOMIC};
    struct fi_atomic_attr attributes = {0};
    size_t most = 0;
    int result = (form == BASE ? fi_atomicvalid : form == FETCH ? fi_fetch_atomicvalid : fi_compare_atomicvalid)(
        node->ep, datatype, op, &most);
    EQUAL(result, is_defined(form, datatype, op) ? 0 : -FI_EOPNOTSUPP);
    EQUAL(fi_query_atomic(node->domain, datatype, op, &attributes, flags[form]), result);
    EQUAL(attributes.count, most);
    EQUAL(attributes.size, result ? 0 : datatypes[datatype].size);
    return most;
}

static uint8_t target[ROOM] __attribute__((aligned(16))), operands[ROOM], compares[ROOM], results[ROOM];

static ssize_t start(struct node *node, enum form form, struct remote to, int datatype, int op, size_t count)
{
    void *from = op == FI_ATOMIC_READ ? NULL : operands;
    if (form == BASE)
        return fi_atomic(node->ep, from, count, NULL, node->peer, to.address, to.key, datatype, op, CONTEXT(1));
    if (form == FETCH)
        return fi_fetch_atomic(node->ep, from, count, NULL, results + EDGE, NULL, node->peer, to.address, to.key,
                               datatype, op, CONTEXT(1));
    return fi_compare_atomic(node->ep, from, count, NULL, compares, NULL, results + EDGE, NULL, node->peer, to.address,
                             to.key, datatype, op, CONTEXT(1));
}

static uint64_t flags_of(enum form form)
{
    return FI_ATOMIC | (form == BASE ? FI_WRITE : FI_READ);
}

/* Both processes draw the same values, so each checks its own memory against C. */
static void try_one(struct node *node, struct remote remote, enum form form, int datatype, int op, size_t count)
{
    size_t size = datatypes[datatype].size, skew = random() % 4 ? 0 : 1;
    uint8_t before[ROOM], after[ROOM], *first = before + EDGE + skew;
    doing("with form %d, datatype %d, operation %d, count %zu, skew %zu", form, datatype, op, count, skew);
    memset(before, GUARD, ROOM);
    for (size_t at = 0; at < count * size; at += size) {
        datatypes[datatype].draw(first + at);
        datatypes[datatype].draw(operands + at);
        datatypes[datatype].draw(compares + at);
        if (random() % 3 == 0)
            memcpy(compares + at, first + at, size);
    }
    memcpy(after, before, ROOM);
    for (size_t at = 0; at < count * size; at += size)
        datatypes[datatype].apply(op, after + EDGE + skew + at, operands + at, compares + at);
    memcpy(target, before, ROOM);
    memset(results, GUARD, ROOM);
    meet();
    if (initiator) {
        OK(start(node, form, (struct remote){remote.address + EDGE + skew, remote.key}, datatype, op, count));
        expect(node, 1, flags_of(form), 0);
        size_t fetched = form == BASE ? 0 : count * size;
        check_guards(results, EDGE);
        OK(memcmp(results + EDGE, first, fetched));
        check_guards(results + EDGE + fetched, ROOM - EDGE - fetched);
    }
    meet();
    if (!initiator)
        OK(memcmp(target, after, ROOM));
}

CASE(every_operation_on_every_datatype_agrees_with_c)
{
    struct node node = pair((struct shape){0});
    struct remote remote = expose(&node, target, ROOM, BOTH_WAYS);
    int combinations = 0;
    srandom(8);
    for (enum form form = BASE; form <= COMPARE; form++)
        for (int datatype = 0; datatype < COUNT(datatypes); datatype++)
            for (int op = 0; op <= FI_MSWAP; op++) {
                doing("with form %d, datatype %d, operation %d", form, datatype, op);
                size_t most = most_elements(&node, form, datatype, op);
                EQUAL(most != 0, is_defined(form, datatype, op));
                if (!most)
                    continue;
                CHECK(most > 3 && most * datatypes[datatype].size <= ROOM - 2 * EDGE);
                combinations++;
                try_one(&node, remote, form, datatype, op, 1);
                try_one(&node, remote, form, datatype, op, 3);
                try_one(&node, remote, form, datatype, op, most);
            }
    EQUAL(combinations, 10 * (11 + 12 + 7) + 2 * (8 + 9 + 6) + 2 * (6 + 7 + 2));
}

CASE(the_vector_and_message_forms_count_in_elements)
{
    static uint32_t words[12] = {10, 20, 30, 40, 50, 60, 70, 80, 90, 100, 110, 120};
    struct node node = pair((struct shape){0});
    struct remote to = expose(&node, words, sizeof words, BOTH_WAYS);
    if (!initiator) {
        EQUAL(expect(&node, 0, FI_ATOMIC | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA, 0).data, 77);
        meet();
        OK(memcmp(words, (uint32_t[]){16, 2, 39, 40, 50, 60, 70, 80, 2, 106, 110, 120}, sizeof words));
        return;
    }
    uint32_t in[] = {1, 9, 2, 3}, like[3], out[6] = {0};
    struct fi_ioc operand[] = {{in, 1}, {in + 2, 2}}, compare[] = {{like, 2}, {like + 2, 1}};
    struct fi_ioc result[] = {{out, 2}, {out + 3, 0}, {out + 4, 1}};
    struct fi_rma_ioc places[] = {{to.address, 1, to.key}, {to.address + 8 * 4, 2, to.key}};
    struct fi_msg_atomic message = {operand, NULL, 2, node.peer, places, 2, FI_UINT32, FI_SUM, CONTEXT(1), 77};
#define FETCHED(a, b, c) \
    expect(&node, 1, FI_ATOMIC | FI_READ, 0); \
    OK(memcmp(out, (uint32_t[]){a, b, 0, 0, c, 0}, sizeof out))

    OK(fi_atomicv(node.ep, operand, NULL, 2, node.peer, to.address, to.key, FI_UINT32, FI_SUM, CONTEXT(1)));
    expect(&node, 1, FI_ATOMIC | FI_WRITE, 0);
    OK(fi_inject_atomic(node.ep, (uint32_t[]){1, 2, 3}, 3, node.peer, to.address, to.key, FI_UINT32, FI_SUM));
    OK(fi_fetch_atomicv(node.ep, operand, NULL, 2, result, NULL, 3, node.peer, to.address, to.key, FI_UINT32, FI_SUM,
                        CONTEXT(1)));
    FETCHED(12, 24, 36);
    memcpy(like, (uint32_t[]){0, 26, 0}, sizeof like);
    OK(fi_compare_atomicv(node.ep, operand, NULL, 2, compare, NULL, 2, result, NULL, 3, node.peer, to.address, to.key,
                          FI_UINT32, FI_CSWAP, CONTEXT(1)));
    FETCHED(13, 26, 39);

    OK(fi_atomicmsg(node.ep, &message, FI_REMOTE_CQ_DATA));
    expect(&node, 1, FI_ATOMIC | FI_WRITE, 0);
    OK(fi_fetch_atomicmsg(node.ep, &message, result, NULL, 3, 0));
    FETCHED(14, 92, 103);
    message.op = FI_CSWAP;
    memcpy(like, (uint32_t[]){0, 94, 0}, sizeof like);
    OK(fi_compare_atomicmsg(node.ep, &message, compare, NULL, 2, result, NULL, 3, 0));
    FETCHED(15, 94, 106);
    OK(fi_atomic(node.ep, in, 1, NULL, node.peer, to.address, to.key, FI_UINT32, FI_SUM, CONTEXT(1)));
    expect(&node, 1, FI_ATOMIC | FI_WRITE, 0);

    EQUAL(fi_compare_atomicmsg(node.ep, &message, compare, NULL, 1, result, NULL, 3, 0), -FI_EINVAL);
    stderr_names("compare buffer, in elements, has 2");
    places[1].count = 8;
    EQUAL(fi_compare_atomicmsg(node.ep, &message, compare, NULL, 2, result, NULL, 3, 0), -FI_EINVAL);
    stderr_names("remote side, in elements, has 9");
    meet();
}

CASE(one_element_too_many_is_refused_and_changes_nothing)
{
    memset(target, GUARD, ROOM);
    memset(results, GUARD, ROOM);
    struct node node = pair((struct shape){0});
    struct remote remote = expose(&node, target, ROOM, BOTH_WAYS);
    for (enum form form = BASE; initiator && form <= COMPARE; form++)
        for (int datatype = 0; datatype < COUNT(datatypes); datatype++) {
            int op = form == COMPARE ? FI_CSWAP_NE : FI_ATOMIC_WRITE;
            size_t most = most_elements(&node, form, datatype, op);
            EQUAL(start(&node, form, remote, datatype, op, most + 1), most ? -FI_EMSGSIZE : -FI_EOPNOTSUPP);
            if (most) {
                EQUAL(start(&node, form, remote, datatype, op, 0), -FI_EINVAL);
                EQUAL(start(&node, form, remote, datatype, op, ((size_t)1 << 63) + 1), -FI_EMSGSIZE);
            }
        }
    stderr_names("elements, above the limit");
    drain(&node);
    expect_nothing(&node);
    check_guards(target, ROOM);
    check_guards(results, ROOM);
}

CASE(a_bad_key_range_or_access_fails_and_changes_nothing)
{
    memset(target, GUARD, ROOM);
    struct node node = pair((struct shape){0});
    struct remote open = expose(&node, target + 64, 64, BOTH_WAYS);
    struct remote readable = expose(&node, target, 64, FI_REMOTE_READ);
    struct remote writable = expose(&node, target, 64, FI_REMOTE_WRITE);
    struct remote bad[] = {
        {open.address, open.key ^ 1}, {open.address - 8, open.key}, {open.address + 56, open.key},
        {UINT64_MAX - 7, open.key}, readable, writable,
    };
    for (size_t i = 0; initiator && i < COUNT(bad); i++) {
        OK(start(&node, FETCH, bad[i], FI_UINT64, FI_ATOMIC_WRITE, 2));
        expect(&node, 1, FI_ATOMIC | FI_READ, FI_EACCES);
    }
    if (initiator) {
        struct fi_rma_ioc places[] = {{open.address, 1, open.key}, {open.address + 64, 1, open.key}};
        struct fi_msg_atomic half_bad = {
            &(struct fi_ioc){operands, 2}, NULL, 1, node.peer, places, 2, FI_UINT8, FI_ATOMIC_WRITE, CONTEXT(2),
        };
        OK(fi_atomicmsg(node.ep, &half_bad, 0));
        expect(&node, 2, FI_ATOMIC | FI_WRITE, FI_EACCES);
        OK(start(&node, FETCH, readable, FI_UINT64, FI_ATOMIC_READ, 8));
        expect(&node, 1, FI_ATOMIC | FI_READ, 0);
        check_guards(results + EDGE, 64);
    }
    stderr_names("no region with that key");
    meet();
    check_guards(target, ROOM);
}

#define ADDERS 4
#define ADDITIONS 2000

static struct sums {
    unsigned __int128 wide[3];
    double complex pairs[3];
    uint64_t words[3];
    float reals[3];
    uint16_t shorts[3];
} sums;

struct owner {
    struct sockaddr_in name;
    struct remote remote;
};

/* Writes to `tickets` the sum of the values that it fetched, which over all adders shows that none came twice. */
static void add(int names, int tickets)
{
    struct owner owner;
    EQUAL(read(names, &owner, sizeof owner), sizeof owner);
    struct node node = open_node((struct shape){0});
    EQUAL(fi_av_insert(node.av, &owner.name, 1, &node.peer, 0, NULL), 1);
    struct sums step = {{UINT64_MAX, UINT64_MAX, UINT64_MAX}, {1 + I, 1 + I, 1 + I}, {1, 1, 1}, {1, 1, 1}, {1, 1, 1}};
    uint64_t fetched[ADDITIONS][3], total = 0;
#define PLACE(field) node.peer, owner.remote.address + offsetof(struct sums, field), owner.remote.key
    for (int i = 0; i < ADDITIONS; i++) {
        POST(fi_inject_atomic(node.ep, step.wide, 3, PLACE(wide), FI_UINT128, FI_SUM));
        POST(fi_inject_atomic(node.ep, step.pairs, 3, PLACE(pairs), FI_DOUBLE_COMPLEX, FI_SUM));
        POST(fi_inject_atomic(node.ep, step.reals, 3, PLACE(reals), FI_FLOAT, FI_SUM));
        POST(fi_inject_atomic(node.ep, step.shorts, 3, PLACE(shorts), FI_UINT16, FI_SUM));
        POST(fi_fetch_atomic(node.ep, step.words, 3, NULL, fetched[i], NULL, PLACE(words), FI_UINT64, FI_SUM, NULL));
    }
    for (int i = 0; i < ADDITIONS; i++) {
        expect(&node, 0, FI_ATOMIC | FI_READ, 0);
        total += fetched[i][1];
    }
    EQUAL(write(tickets, &total, sizeof total), sizeof total);
    close_node(&node);
}

/* The owner serves the elements through two domains, whose threads work on them at the same time. */
CASE(four_processes_that_add_to_the_same_elements_lose_nothing)
{
    const uint64_t all = ADDERS * ADDITIONS;
    int names[2], tickets[2], status;
    OK(pipe(names) | pipe(tickets));
    split();
    if (initiator) {
        pid_t adders[ADDERS];
        uint64_t total = 0, part;
        for (int i = 0; i < ADDERS; i++)
            if (!(adders[i] = fork()))
                add(names[0], tickets[1]), _exit(0);
        for (int i = 0; i < ADDERS; i++) {
            CHECK(waitpid(adders[i], &status, 0) == adders[i] && status == 0);
            EQUAL(read(tickets[0], &part, sizeof part), sizeof part);
            total += part;
        }
        EQUAL(total, all * (all - 1) / 2);
        meet();
        return;
    }
    struct node nodes[] = {open_node((struct shape){0}), open_node((struct shape){0})};
    for (int i = 0; i < ADDERS; i++) {
        struct owner owner;
        struct fid_mr *mr;
        OK(fi_mr_reg(nodes[i % 2].domain, &sums, sizeof sums, BOTH_WAYS, 0, 0, 0, &mr, NULL));
        OK(fi_getname(&nodes[i % 2].ep->fid, &owner.name, &(size_t){sizeof owner.name}));
        owner.remote = (struct remote){(uintptr_t)&sums, fi_mr_key(mr)};
        EQUAL(write(names[1], &owner, sizeof owner), sizeof owner);
    }
    meet();
    for (int i = 0; i < 3; i++) {
        CHECK(sums.wide[i] == (unsigned __int128)UINT64_MAX * all && sums.pairs[i] == all * (1 + I));
        CHECK(sums.words[i] == all && sums.reals[i] == all && sums.shorts[i] == all);
    }
}

CASE(a_read_does_not_overtake_an_atomic)
{
    struct node node = pair((struct shape){0});
    struct remote to = expose(&node, target, 8, BOTH_WAYS);
    for (uint64_t round = 1, seen; initiator && round <= 100; round++) {
        OK(fi_inject_atomic(node.ep, &(uint64_t){1}, 1, node.peer, to.address, to.key, FI_UINT64, FI_SUM));
        OK(fi_read(node.ep, &seen, 8, NULL, node.peer, to.address, to.key, CONTEXT(round)));
        expect(&node, round, FI_RMA | FI_READ, 0);
        EQUAL(seen, round);
    }
}
