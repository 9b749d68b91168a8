/* Regions in the CUDA driver's memory. */
#pragma once

#include "cuda_driver.h"
#include "kinds.h"

static inline Id *connect_with_drivers(void)
{
    split();
    start_driver();
    return connect_both();
}

static inline struct place at(char *memory, struct ibv_pd *pd, int access)
{
    return (struct place){ibv_reg_mr(pd, memory, ROOM, access), (uintptr_t)memory, ROOM, memory, copy_by_driver};
}

static inline struct place on_gpu(struct ibv_pd *pd, int access) { return at(allocate(ROOM), pd, access); }
