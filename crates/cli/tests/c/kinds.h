/* Moves data between two kinds of memory, of which a program may reach either only by copying. */
#pragma once

#include "ids.h"

enum { ROOM = 1 << 21, ALL_ACCESS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ };

/* A region of `size` bytes, which requests name from `iova` on. */
struct place {
    struct ibv_mr *mr;
    uint64_t iova;
    size_t size;
    char *memory;
    void (*copy)(void *to, const void *from, size_t length);
};

typedef struct place Kind(struct ibv_pd *, int access);

static inline void copy_on_host(void *to, const void *from, size_t length) { memcpy(to, from, length); }

static inline struct place on_heap(struct ibv_pd *pd, int access)
{
    char *memory = malloc(ROOM);
    return (struct place){ibv_reg_mr(pd, memory, ROOM, access), (uintptr_t)memory, ROOM, memory, copy_on_host};
}

static inline char byte_at(size_t index, int seed) { return index * 131 + index / 251 + seed; }

/* Writes, or compares, the bytes from offset 8 on, and one blank byte on either side. */
static inline void visit(struct place *place, size_t length, int seed, bool compares)
{
    char *expected = calloc(length + 2, 2), *found = expected + length + 2;
    for (size_t i = 0; seed && i < length; i++)
        expected[i + 1] = byte_at(i, seed);
    if (compares) {
        place->copy(found, place->memory + 7, length + 2);
        OK(memcmp(expected, found, length + 2));
    } else {
        place->copy(place->memory + 7, expected, length + 2);
    }
    free(expected);
}

static inline enum ibv_wc_status request(Id *id, enum ibv_wr_opcode opcode, struct place *own, struct place *peer,
                                         uint32_t rkey, size_t length)
{
    struct ibv_sge sge = {own->iova + 8, length, own->mr->lkey};
    struct ibv_send_wr *bad, wr = {.sg_list = &sge, .num_sge = 1, .opcode = opcode, .wr.rdma = {peer->iova + 8, rkey}};
    struct ibv_wc wc;
    if (opcode == IBV_WR_ATOMIC_FETCH_AND_ADD)
        wr.wr.atomic = (__typeof__(wr.wr.atomic)){peer->iova + 8, 1, 0, rkey};
    OK(ibv_post_send(id->qp, &wr, &bad));
    WAIT_UNTIL(ibv_poll_cq(id->send_cq, 1, &wc) == 1);
    return wc.status;
}

/* Returns the rkey of the peer's place. */
static inline uint32_t swap_places(struct place *own, struct place *peer)
{
    uint32_t rkey;
    CHECK(own->mr);
    tell(own, sizeof *own);
    tell(&own->mr->rkey, sizeof rkey);
    hear(peer, sizeof *peer);
    hear(&rkey, sizeof rkey);
    return rkey;
}

static inline void move_data(Id *id, struct place *own, struct place *peer, uint32_t rkey, size_t length, int seed)
{
    static const enum ibv_wr_opcode opcodes[] = {IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ, IBV_WR_SEND};
    for (size_t i = 0; i < COUNT(opcodes); i++, seed++) {
        bool is_source = initiator != (opcodes[i] == IBV_WR_RDMA_READ), receives = !initiator && i == 2;
        struct ibv_sge sge = {own->iova + 8, length, own->mr->lkey};
        struct ibv_recv_wr *bad, wr = {.sg_list = &sge, .num_sge = 1};
        struct ibv_wc wc;
        doing("with opcode %d and %zu bytes", opcodes[i], length);
        visit(own, length, is_source ? seed : 0, false);
        if (receives)
            OK(ibv_post_recv(id->qp, &wr, &bad));
        meet();
        if (initiator)
            EQUAL(request(id, opcodes[i], own, peer, rkey, length), IBV_WC_SUCCESS);
        /* On iWARP a write completes once it has left, and only a read shows that it has arrived. */
        if (initiator && opcodes[i] == IBV_WR_RDMA_WRITE)
            EQUAL(request(id, IBV_WR_RDMA_READ, own, peer, rkey, 1), IBV_WC_SUCCESS);
        if (receives) {
            WAIT_UNTIL(ibv_poll_cq(id->recv_cq, 1, &wc) == 1);
            EQUAL(wc.status, IBV_WC_SUCCESS);
        }
        meet();
        visit(own, length, seed, true);
    }
}

static inline void count_up(Id *id, struct place *own, struct place *peer, uint32_t rkey)
{
    uint64_t word = 0;
    own->copy(own->memory + 8, &word, 8);
    meet();
    for (int i = 0; initiator && i < 20; i++) {
        EQUAL(request(id, IBV_WR_ATOMIC_FETCH_AND_ADD, own, peer, rkey, 8), IBV_WC_SUCCESS);
        own->copy(&word, own->memory + 8, 8);
        EQUAL(word, i);
    }
    meet();
    own->copy(&word, own->memory + 8, 8);
    EQUAL(word, initiator ? 19 : 20);
}

/* Sends, writes, reads and atomics, from each of the kinds to each. */
static inline void move_between(Id *id, Kind *const *kinds, size_t count)
{
    static const size_t lengths[] = {1, 8, 33, 4096, 70001, (1 << 20) + 5};
    bool has_atomics = id->verbs->device->transport_type != IBV_TRANSPORT_IWARP;
    for (size_t pair = 0; pair < count * count; pair++) {
        int access = ALL_ACCESS | (has_atomics ? IBV_ACCESS_REMOTE_ATOMIC : 0);
        struct place peer, own = kinds[initiator ? pair / count : pair % count](id->pd, access);
        uint32_t rkey = swap_places(&own, &peer);
        for (size_t i = 0; i < COUNT(lengths); i++)
            if (lengths[i] + 16 <= own.size && lengths[i] + 16 <= peer.size)
                move_data(id, &own, &peer, rkey, lengths[i], 1 + 3 * i);
        if (has_atomics)
            count_up(id, &own, &peer, rkey);
        OK(ibv_dereg_mr(own.mr));
    }
}
