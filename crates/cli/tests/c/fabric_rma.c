/* libfabric's reads and writes. */
#include "fabric_rig.h"

#define BOTH_WAYS (FI_REMOTE_READ | FI_REMOTE_WRITE)
#define ROOM (1 << 20)

CASE(reads_and_writes_reach_a_target_that_makes_no_call)
{
    static const size_t sizes[] = {0, 1, 64, 65, 4096, 20000, ROOM - 1};
    struct node node = pair((struct shape){0});
    uint8_t *region = guards(ROOM);
    struct remote to = expose(&node, region, ROOM, BOTH_WAYS);
    for (unsigned variant = 0; variant < 2 * COUNT(sizes); variant++) {
        size_t size = sizes[variant / 2];
        doing("with %zu bytes, variant %u", size, variant);
        if (initiator) {
            uint8_t *out = pattern(size, variant), *back = guards(size);
            if (variant % 2 && size <= node.info->tx_attr->inject_size) {
                OK(fi_inject_write(node.ep, out, size, node.peer, to.address + 1, to.key));
                memset(out, 0, size);
            } else {
                OK(fi_write(node.ep, out, size, NULL, node.peer, to.address + 1, to.key, CONTEXT(1)));
                expect(&node, 1, FI_RMA | FI_WRITE, 0);
            }
            OK(fi_read(node.ep, back, size, NULL, node.peer, to.address + 1, to.key, CONTEXT(2)));
            expect(&node, 2, FI_RMA | FI_READ, 0);
            check_pattern(back, size, variant);
            check_guards(back + size, 16);
        }
        meet();
        if (!initiator) {
            check_guards(region, 1);
            check_pattern(region + 1, size, variant);
            check_guards(region + 1 + size, 16);
        }
        meet();
    }
}

CASE(pieces_may_be_cut_differently_on_each_side)
{
    struct node node = pair((struct shape){0});
    uint8_t *first = guards(50000), *second = guards(50000);
    struct remote one = expose(&node, first, 50000, BOTH_WAYS), other = expose(&node, second, 50000, BOTH_WAYS);
    uint8_t *out = pattern(60000, 1), *back = guards(60000);
    if (initiator) {
        struct iovec from[] = {{out, 7}, {out + 7, 40000}, {out + 40007, 19993}}, into[] = {{back, 30}, {back + 30, 59970}};
        struct fi_rma_iov places[] = {{one.address, 25000, one.key}, {0, 0, 0}, {other.address + 9, 35000, other.key}};
        OK(fi_writemsg(node.ep, &(struct fi_msg_rma){from, NULL, 3, node.peer, places, 3, CONTEXT(1)}, 0));
        OK(fi_readmsg(node.ep, &(struct fi_msg_rma){into, NULL, 2, node.peer, places, 3, CONTEXT(2)}, 0));
        expect(&node, 1, FI_RMA | FI_WRITE, 0);
        expect(&node, 2, FI_RMA | FI_READ, 0);
        check_pattern(back, 60000, 1);
        EQUAL(fi_readmsg(node.ep, &(struct fi_msg_rma){into, NULL, 2, node.peer, places, 1}, 0), -FI_EINVAL);
        stderr_names("remote side, in bytes, has 25000");
    }
    meet();
    if (!initiator) {
        OK(memcmp(first, out, 25000) | memcmp(second + 9, out + 25000, 35000));
        check_guards(first + 25000, 25000);
        check_guards(second, 9);
        check_guards(second + 35009, 100);
    }
}

CASE(a_write_with_data_is_reported_once_it_has_landed)
{
    const uint64_t data = 0xfedcba9876543210, flags = FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA;
    struct node node = pair((struct shape){0});
    uint8_t *region = guards(ROOM + 8);
    struct remote to = expose(&node, region, ROOM + 8, FI_REMOTE_WRITE);
    if (initiator) {
        OK(fi_writedata(node.ep, pattern(ROOM, 1), ROOM, NULL, data, node.peer, to.address, to.key, CONTEXT(1)));
        OK(fi_inject_writedata(node.ep, pattern(8, 2), 8, 5, node.peer, to.address + ROOM, to.key));
        expect(&node, 1, FI_RMA | FI_WRITE, 0);
        struct fi_msg_rma empty = {.addr = node.peer, .context = CONTEXT(2), .data = 6};
        OK(fi_writemsg(node.ep, &empty, FI_REMOTE_CQ_DATA | FI_DELIVERY_COMPLETE));
        expect(&node, 2, FI_RMA | FI_WRITE, 0);
        return;
    }
    struct fi_cq_err_entry entry = expect(&node, 0, flags, 0);
    CHECK(entry.data == data && entry.len == ROOM);
    check_pattern(region, ROOM, 1);
    EQUAL(expect(&node, 0, flags, 0).data, 5);
    check_pattern(region + ROOM, 8, 2);
    EQUAL(expect(&node, 0, flags, 0).data, 6);
}

CASE(without_virtual_addresses_a_region_starts_at_zero)
{
    static uint32_t words[] = {1, 2, 3};
    struct node node = pair((struct shape){.offsets = true, .connected = true});
    struct remote to = expose(&node, words, sizeof words, BOTH_WAYS);
    EQUAL(to.address, 0);
    if (initiator) {
        OK(fi_inject_write(node.ep, &(uint32_t){20}, 4, 0, 4, to.key));
        OK(fi_atomic(node.ep, &(uint32_t){10}, 1, NULL, 0, 8, to.key, FI_UINT32, FI_PROD, CONTEXT(1)));
        expect(&node, 1, FI_ATOMIC | FI_WRITE, 0);
    }
    meet();
    CHECK(initiator || (words[0] == 1 && words[1] == 20 && words[2] == 30));
}

CASE(a_bad_key_fails_and_the_endpoint_goes_on)
{
    struct node node = pair((struct shape){0});
    uint8_t *region = guards(100), *out = pattern(100, 1);
    struct remote to = expose(&node, region, 100, FI_REMOTE_READ);
    struct remote bad[] = {to, {to.address, to.key ^ 0x100}};
    for (size_t i = 0; initiator && i < COUNT(bad); i++) {
        OK(fi_write(node.ep, out, 100, NULL, node.peer, bad[i].address, bad[i].key, CONTEXT(1)));
        expect(&node, 1, FI_RMA | FI_WRITE, FI_EACCES);
    }
    if (initiator) {
        OK(fi_read(node.ep, out, 100, NULL, node.peer, to.address, to.key, CONTEXT(2)));
        expect(&node, 2, FI_RMA | FI_READ, 0);
        check_guards(out, 100);
    }
    stderr_names("IBV_WC_REM_ACCESS_ERR");
}

CASE(a_key_that_the_program_chose_follows_its_newest_region)
{
    const uint64_t key = 0xfedcba9876543210;
    struct node node = pair((struct shape){.own_keys = true});
    struct fid_mr *mr, *second;
    for (unsigned round = 0; round < 3; round++) {
        uint8_t *region = guards(30000), *out = pattern(30000, round), *back = guards(30000);
        if (!initiator) {
            OK(fi_mr_reg(node.domain, region, 30000, BOTH_WAYS, 0, key, 0, &mr, NULL));
            CHECK(fi_mr_key(mr) == key);
            REFUSES(fi_mr_reg(node.domain, back, 1, BOTH_WAYS, 0, key, 0, &second, NULL), FI_ENOKEY, "already");
        }
        meet();
        if (initiator) {
            OK(fi_write(node.ep, out, 1, NULL, node.peer, 0, key + 1, CONTEXT(3)));
            OK(fi_inject_write(node.ep, out, 8, node.peer, 0, key));
            OK(fi_write(node.ep, out + 8, 29992, NULL, node.peer, 8, key, CONTEXT(1)));
            expect(&node, 3, FI_RMA | FI_WRITE, FI_EACCES);
            stderr_names("no region with that key");
            expect(&node, 1, FI_RMA | FI_WRITE, 0);
            OK(fi_read(node.ep, back, 30000, NULL, node.peer, 0, key, CONTEXT(2)));
            expect(&node, 2, FI_RMA | FI_READ, 0);
            check_pattern(back, 30000, round);
            OK(fi_atomic(node.ep, &(uint8_t){1}, 1, NULL, node.peer, 0, key, FI_UINT8, FI_SUM, CONTEXT(4)));
            expect(&node, 4, FI_ATOMIC | FI_WRITE, 0);
        }
        meet();
        if (!initiator) {
            region[0]--;
            check_pattern(region, 30000, round);
            OK(fi_close(&mr->fid));
        }
    }
}

static struct fid_cntr *remote_reads, *remote_writes;

static struct fid_cntr *open_counter(struct node *node)
{
    struct fid_cntr *counter;
    OK(fi_cntr_open(node->domain, &(struct fi_cntr_attr){.wait_obj = FI_WAIT_UNSPEC}, &counter, NULL));
    return counter;
}

static void bind_remote_counters(struct node *node)
{
    OK(fi_ep_bind(node->ep, &(remote_reads = open_counter(node))->fid, FI_REMOTE_READ));
    OK(fi_ep_bind(node->ep, &(remote_writes = open_counter(node))->fid, FI_REMOTE_WRITE));
}

CASE(a_target_counts_the_accesses_to_its_endpoint_and_to_a_region)
{
    static uint64_t words[2];
    struct node node = pair((struct shape){.more_caps = FI_RMA_EVENT, .own_keys = true, .before_enable = bind_remote_counters});
    struct remote plain = expose(&node, words, 8, BOTH_WAYS);
    struct fid_cntr *of_region = open_counter(&node);
    struct fid_mr *mr;
    OK(fi_mr_reg(node.domain, words + 1, 8, BOTH_WAYS, 0, 7, FI_RMA_EVENT, &mr, NULL));
    OK(fi_mr_bind(mr, &of_region->fid, FI_REMOTE_WRITE));
    OK(fi_mr_enable(mr));
    meet();
    for (uint64_t i = 1, got; initiator && i <= 100; i++) {
        OK(fi_inject_write(node.ep, &i, 8, node.peer, 0, plain.key));
        OK(fi_inject_atomic(node.ep, &i, 1, node.peer, 0, 7, FI_UINT64, FI_SUM));
        OK(fi_read(node.ep, &got, 8, NULL, node.peer, 0, 7, CONTEXT(1)));
        expect(&node, 1, FI_RMA | FI_READ, 0);
    }
    if (!initiator) {
        OK(fi_cntr_wait(remote_writes, 200, 20000));
        CHECK(words[0] == 100 && words[1] == 5050);
        OK(fi_cntr_wait(remote_reads, 100, 20000));
    }
    drain(&node);
    EQUAL(fi_cntr_read(remote_writes), initiator ? 0 : 200);
    EQUAL(fi_cntr_read(remote_reads), initiator ? 0 : 100);
    EQUAL(fi_cntr_read(of_region), initiator ? 0 : 100);
}

/* Two layers of one program may share a domain, which the first opens for messages alone. */
CASE(an_rma_endpoint_works_on_a_domain_that_was_opened_for_messages)
{
    static uint64_t word;
    struct node node = open_fabric((struct shape){0});
    struct fi_info *hints = hints_for((struct shape){.own_keys = true}), *tagged;
    struct fid_mr *mr;
    hints->caps = FI_TAGGED;
    OK(fi_getinfo(VERSION, NULL, NULL, 0, hints, &tagged));
    OK(fi_domain(node.fabric, tagged, &node.domain, NULL));
    OK(fi_cq_open(node.domain, &(struct fi_cq_attr){.format = FI_CQ_FORMAT_TAGGED}, &node.cq, NULL));
    OK(fi_av_open(node.domain, &(struct fi_av_attr){0}, &node.av, NULL));
    OK(fi_endpoint(node.domain, node.info, &node.ep, NULL));
    OK(fi_ep_bind(node.ep, &node.cq->fid, FI_TRANSMIT | FI_RECV) | fi_ep_bind(node.ep, &node.av->fid, 0));
    OK(fi_enable(node.ep));
    OK(fi_mr_reg(node.domain, &word, 8, BOTH_WAYS, 0, (uintptr_t)&word, 0, &mr, NULL));
    OK(fi_write(node.ep, &(uint64_t){42}, 8, NULL, introduce(&node, &node), (uintptr_t)&word, fi_mr_key(mr), CONTEXT(1)));
    expect(&node, 1, FI_RMA | FI_WRITE, 0);
    EQUAL(word, 42);
}
