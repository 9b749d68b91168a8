/* Streams writes of 1 MiB from one process's GPU memory to another's. `gpu`, beside this file, builds it on the tests' rig. */
#include "gpu.h"

enum { LENGTH = 1 << 20, ROUNDS = 2000, DEPTH = 4 };

static void print_rate(const char *name, double began) { printf("%s: %.1f GB/s\n", name, 1e-9 * ROUNDS * LENGTH / (now() - began)); }

CASE(writes)
{
    Id *id = connect_with_drivers();
    struct place peer, own = on_gpu(id->pd, ALL_ACCESS);
    uint32_t rkey = swap_places(&own, &peer);
    if (initiator) {
        struct ibv_sge sge = {own.iova, LENGTH, own.mr->lkey};
        struct ibv_send_wr *bad, wr = {.sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_RDMA_WRITE, .wr.rdma = {peer.iova, rkey}};
        struct ibv_wc wc;
        double began = now();
        for (int posted = 0, completed = 0; completed < ROUNDS;) {
            if (posted < ROUNDS && posted - completed < DEPTH) {
                OK(ibv_post_send(id->qp, &wr, &bad));
                posted++;
            } else if (ibv_poll_cq(id->send_cq, 1, &wc) == 1) {
                EQUAL(wc.status, IBV_WC_SUCCESS);
                completed++;
            }
        }
        print_rate("1 MiB writes from GPU to GPU", began);
        void *pinned;
        OK(CUDA(cuMemHostAlloc, &pinned, (size_t)LENGTH, 0));
        began = now();
        for (int i = 0; i < ROUNDS; i++)
            OK(CUDA(cuMemcpy, pinned, own.memory, (size_t)LENGTH));
        print_rate("1 MiB copies from the GPU to pinned memory", began);
        fflush(stdout);
    }
    meet();
}
