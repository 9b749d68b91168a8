/* Each limit of `ibv_query_device`, at the limit and one past it; and many objects and processes at once. */
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include "rig.h"

static struct end *e;
static struct ibv_device_attr_ex device;
#define MOST device.orig_attr

/* Opens an end, which takes a domain, a region, two CQs and a queue pair. */
static void begin(enum ibv_qp_type type)
{
    e = open_end(WITH(.type = type));
    OK(ibv_query_device_ex(e->context, NULL, &device));
}

/* `make` succeeds `room` times, then fails until one object is given back. */
#define EXHAUST(room, make, destroy) \
    do { \
        __typeof__(make) last = NULL; \
        for (int i = 0; i < (room); i++) \
            if (!(last = make)) \
                FAIL("only %d of %d: %s", i, room, #make); \
        REFUSED(make, ENOMEM); \
        OK(destroy(last)); \
        CHECK(make); \
        stderr_names("limit"); \
    } while (0)

/* `make` succeeds while `n` is `most`, and fails when it is one more. */
#define AT_MOST(most, make) \
    do { \
        size_t n = most; \
        CHECK(make); \
        n++; \
        REFUSED(make, EINVAL); \
        stderr_names("%zu", n); \
    } while (0)

static struct ibv_qp *qp_with(struct ibv_qp_cap cap)
{
    struct ibv_qp_init_attr attr = {.send_cq = e->send_cq, .recv_cq = e->recv_cq, .cap = cap, .qp_type = IBV_QPT_RC};
    return ibv_create_qp(e->pd, &attr);
}

static struct ibv_srq *srq_with(uint32_t depth, uint32_t entries)
{
    return ibv_create_srq(e->pd, &(struct ibv_srq_init_attr){.attr = {depth, entries}});
}

CASE(each_count_of_queues_can_be_reached_and_not_passed)
{
    begin(IBV_QPT_RC);
    EXHAUST(MOST.max_qp - 1, qp_with((struct ibv_qp_cap){1, 1, 1, 1}), ibv_destroy_qp);
    EXHAUST(MOST.max_srq, srq_with(1, 1), ibv_destroy_srq);
    EXHAUST(MOST.max_cq - 2, ibv_create_cq(e->context, 1, NULL, NULL, 0), ibv_destroy_cq);
}

CASE(each_other_count_can_be_reached_and_not_passed)
{
    begin(IBV_QPT_RC);
    struct ibv_ah_attr address = attributes(e, IBV_QPS_RTR).ah_attr;
    EXHAUST(MOST.max_pd - 1, ibv_alloc_pd(e->context), ibv_dealloc_pd);
    EXHAUST(MOST.max_mr - 1, ibv_reg_mr(e->pd, e->buffer, 8, IBV_ACCESS_ON_DEMAND), ibv_dereg_mr);
    EXHAUST(MOST.max_mw, ibv_alloc_mw(e->pd, IBV_MW_TYPE_1), ibv_dealloc_mw);
    EXHAUST(MOST.max_ah, ibv_create_ah(e->pd, &address), ibv_destroy_ah);
    EXHAUST(4, ibv_alloc_dm(e->context, &(struct ibv_alloc_dm_attr){device.max_dm_size / 4}), ibv_free_dm);
}

CASE(each_size_can_be_reached_and_not_passed)
{
    begin(IBV_QPT_RC);
    AT_MOST(MOST.max_qp_wr, qp_with((struct ibv_qp_cap){.max_send_wr = n}));
    AT_MOST(MOST.max_qp_wr, qp_with((struct ibv_qp_cap){.max_recv_wr = n}));
    AT_MOST(MOST.max_sge, qp_with((struct ibv_qp_cap){.max_send_sge = n}));
    AT_MOST(MOST.max_sge, qp_with((struct ibv_qp_cap){.max_recv_sge = n}));
    /* Libraries probe for this limit, so its refusal has no line. */
    CHECK(qp_with((struct ibv_qp_cap){.max_inline_data = 1024}));
    REFUSED(qp_with((struct ibv_qp_cap){.max_inline_data = 1025}), EINVAL);
    AT_MOST(MOST.max_srq_wr, srq_with(n, 1));
    AT_MOST(MOST.max_srq_sge, srq_with(1, n));
    AT_MOST(MOST.max_cqe, ibv_create_cq(e->context, n, NULL, NULL, 0));
    AT_MOST(e->context->num_comp_vectors - 1, ibv_create_cq(e->context, 1, NULL, NULL, n));
    AT_MOST(device.max_dm_size, ibv_alloc_dm(e->context, &(struct ibv_alloc_dm_attr){n}));
    AT_MOST(MOST.max_pkeys - 1, ibv_query_pkey(e->context, 1, n, &(__be16){0}) == 0);
    AT_MOST(MOST.phys_port_cnt, ibv_query_port(e->context, n, &(struct ibv_port_attr){0}) == 0);
}

CASE(the_depths_of_reads_can_be_reached_and_not_passed)
{
    begin(IBV_QPT_RC);
    move_to(e, IBV_QPS_INIT);
    for (enum ibv_qp_state state = IBV_QPS_RTR; state <= IBV_QPS_RTS; state++) {
        for (int excess = 1; excess >= 0; excess--) {
            struct ibv_qp_attr attr = attributes(e, state);
            attr.max_dest_rd_atomic = MOST.max_qp_rd_atom + excess;
            attr.max_rd_atomic = MOST.max_qp_init_rd_atom + excess;
            EQUAL(ibv_modify_qp(e->qp, &attr, state == IBV_QPS_RTR ? RC_RTR_MASK : RC_RTS_MASK), excess ? EINVAL : 0);
        }
    }
    stderr_names("max_rd_atomic");
}

CASE(a_read_scatters_over_max_sge_rd_entries_and_no_more)
{
    begin(IBV_QPT_RC);
    CHECK(e->qp = qp_with((struct ibv_qp_cap){.max_send_wr = 1, .max_send_sge = MOST.max_sge_rd}));
    e->peer.qpn = e->qp->qp_num;
    bring_up(e);
    struct ibv_sge list[MOST.max_sge_rd + 1];
    for (size_t i = 0; i < COUNT(list); i++)
        list[i] = span(e, 4096 + i * 8, 8);
    struct request r;
    fill(e->buffer, 4096, 1);
    prepare(&r, e, IBV_WR_RDMA_READ, 0, 8);
    r.wr.sg_list = list;
    r.wr.num_sge = COUNT(list);
    EQUAL(post(e, &r.wr), EINVAL);
    stderr_names("num_sge");
    r.wr.num_sge--;
    OK(post(e, &r.wr));
    SENT(e, IBV_WC_SUCCESS);
    check_filled(e->buffer + 4096, 8 * MOST.max_sge_rd, 1);
}

CASE(the_count_of_multicast_groups_can_be_reached_and_not_passed)
{
    begin(IBV_QPT_UD);
    for (int i = 0; i <= MOST.max_mcast_grp; i++) {
        union ibv_gid group = {.raw = {0xff, 0x0e, [14] = i >> 8, i}};
        EQUAL(ibv_attach_mcast(e->qp, &group, 0), i < MOST.max_total_mcast_qp_attach ? 0 : ENOMEM);
    }
    stderr_names("multicast");
}

CASE(the_count_of_a_groups_members_can_be_reached_and_not_passed)
{
    begin(IBV_QPT_UD);
    for (int i = 0; i <= MOST.max_mcast_qp_attach; i++) {
        struct ibv_qp_init_attr attr = {.send_cq = e->send_cq, .recv_cq = e->recv_cq, .qp_type = IBV_QPT_UD};
        struct ibv_qp *qp = ibv_create_qp(e->pd, &attr);
        CHECK(qp);
        EQUAL(ibv_attach_mcast(qp, &(union ibv_gid){.raw = {0xff, 0x0e}}, 0), i < MOST.max_mcast_qp_attach ? 0 : ENOMEM);
    }
    stderr_names("multicast");
}

static void allow_1024_descriptors(void)
{
    OK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){1024, 1024}));
}

/* Another queue pair on the domain and the CQs of `e`. */
static void add_qp(struct end *added)
{
    *added = *e;
    CHECK(added->qp = qp_with(e->cap));
    added->self.qpn = added->qp->qp_num;
}

static long resident_bytes_each(long before, long count)
{
    long each = (status_bytes("VmRSS") - before) / count;
    doing("with %ld bytes each", each);
    return each;
}

CASE(ten_thousand_queue_pairs_work_and_take_under_16_kib_each)
{
    static struct end ends[10000];
    allow_1024_descriptors();
    split();
    begin(IBV_QPT_RC);
    memset(ends, 1, sizeof ends);
    long before = status_bytes("VmRSS");
    for (size_t i = 0; i < COUNT(ends); i++) {
        add_qp(&ends[i]);
        exchange_addresses(&ends[i]);
        bring_up(&ends[i]);
        receive(&ends[i], 0, 8);
    }
    meet();
    for (size_t i = 0; i < COUNT(ends); i++) {
        fill(e->buffer + 8, 8, i);
        perform(&ends[i], IBV_WR_SEND, 8, 8);
        meet();
        RECEIVED(&ends[i], IBV_WC_SUCCESS);
        check_filled(e->buffer, 8, i);
        meet();
    }
    CHECK(resident_bytes_each(before, COUNT(ends)) < 16 << 10);
}

CASE(memory_returns_to_under_16_kib_each_after_a_burst_on_4000_queue_pairs)
{
    enum { BURST = 64, LENGTH = 256 };
    static struct end ends[4000];
    allow_1024_descriptors();
    split();
    begin(IBV_QPT_RC);
    memset(ends, 1, sizeof ends);
    long before = status_bytes("VmRSS");
    for (size_t i = 0; i < COUNT(ends); i++) {
        add_qp(&ends[i]);
        exchange_addresses(&ends[i]);
        bring_up(&ends[i]);
        for (int n = 0; !initiator && n < BURST; n++)
            receive(&ends[i], n * LENGTH, LENGTH);
    }
    meet();
    for (size_t i = 0; i < COUNT(ends); i++) {
        for (int n = 0; initiator && n < BURST; n++)
            start(&ends[i], IBV_WR_SEND, n * LENGTH, LENGTH);
        for (int n = 0; n < BURST; n++)
            EQUAL(spin_for_completion(initiator ? e->send_cq : e->recv_cq).status, IBV_WC_SUCCESS);
        /* The answer keeps the bursts from overrunning the target's CQ. */
        initiator ? hear(&(char){0}, 1) : tell("", 1);
    }
    WAIT_UNTIL(resident_bytes_each(before, COUNT(ends)) < 16 << 10);
}

CASE(a_hundred_thousand_regions_are_each_reached_by_their_key)
{
    enum { REGIONS = 100000 };
    static uint32_t keys[REGIONS];
    allow_1024_descriptors();
    e = connected_pair(WITH(.size = REGIONS * 8));
    if (initiator) {
        fill(e->buffer, REGIONS * 8, 1);
        hear(keys, sizeof keys);
        for (int i = 0; i < REGIONS; i++) {
            e->peer.rkey = keys[i];
            perform(e, IBV_WR_RDMA_WRITE, i * 8, 8);
        }
    } else {
        for (int i = 0; i < REGIONS; i++) {
            struct ibv_mr *mr = ibv_reg_mr(e->pd, e->buffer + i * 8, 8, FULL_ACCESS);
            CHECK(mr);
            keys[i] = mr->rkey;
        }
        tell(keys, sizeof keys);
    }
    meet();
    check_filled(e->buffer, REGIONS * 8, 1);
}

enum { RANKS = 64 };

struct meeting {
    pthread_barrier_t barrier;
    struct address addresses[RANKS][RANKS];
    /* What each rank's page tables grew by after it had opened the device. */
    long page_table_bytes[RANKS];
};

/* Sends to every rank and writes to every rank, itself included. */
static void play_rank(struct meeting *meeting, int rank)
{
    enum { WRITTEN = 4096, OUTGOING = 8192 };
    static struct end ends[RANKS];
    begin(IBV_QPT_RC);
    long page_tables_before = status_bytes("VmPTE");
    for (int other = 0; other < RANKS; other++) {
        add_qp(&ends[other]);
        meeting->addresses[rank][other] = ends[other].self;
    }
    pthread_barrier_wait(&meeting->barrier);
    for (int other = 0; other < RANKS; other++) {
        ends[other].peer = meeting->addresses[other][rank];
        bring_up(&ends[other]);
        receive(&ends[other], other * 8, 8);
    }
    fill(e->buffer + OUTGOING, 8, rank);
    fill(e->buffer + WRITTEN + rank * 8, 8, rank);
    pthread_barrier_wait(&meeting->barrier);
    for (int other = 0; other < RANKS; other++) {
        perform(&ends[other], IBV_WR_RDMA_WRITE, WRITTEN + rank * 8, 8);
        perform(&ends[other], IBV_WR_SEND, OUTGOING, 8);
    }
    pthread_barrier_wait(&meeting->barrier);
    for (int other = 0; other < RANKS; other++)
        EQUAL(next_completion(e, e->recv_cq).status, IBV_WC_SUCCESS);
    for (int other = 0; other < RANKS; other++) {
        check_filled(e->buffer + other * 8, 8, other);
        check_filled(e->buffer + WRITTEN + other * 8, 8, other);
    }
    meeting->page_table_bytes[rank] = status_bytes("VmPTE") - page_tables_before;
    /* A rank that ended now would let the others drop their mappings of it before they measure. */
    pthread_barrier_wait(&meeting->barrier);
}

static struct meeting *connect_all_to_all(void)
{
    struct meeting *meeting = mmap(NULL, sizeof *meeting, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    pthread_barrierattr_t shared;
    CHECK(meeting != MAP_FAILED);
    OK(pthread_barrierattr_init(&shared));
    OK(pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED));
    OK(pthread_barrier_init(&meeting->barrier, &shared, RANKS));
    allow_1024_descriptors();
    for (int rank = 0; rank < RANKS; rank++) {
        split();
        if (!initiator) {
            play_rank(meeting, rank);
            exit(0);
        }
        close(peer_socket);
    }
    target_pid = 0, peer_socket = -1;
    for (int rank = 0, status; rank < RANKS; rank++) {
        CHECK(wait(&status) > 0);
        EQUAL(status, 0);
    }
    return meeting;
}

CASE(sixty_four_processes_connect_all_to_all) { connect_all_to_all(); }

CASE(sixty_four_processes_take_under_7_kib_of_page_tables_for_each_peer)
{
    struct meeting *meeting = connect_all_to_all();
    long total = 0;
    for (int rank = 0; rank < RANKS; rank++)
        total += meeting->page_table_bytes[rank];
    long each = total / (RANKS * (RANKS - 1));
    doing("with %ld bytes each", each);
    CHECK(each < 7 << 10);
}
