/* The CUDA driver, which needs no headers of its own here. */
#pragma once

#include <dlfcn.h>

#include "runner.h"

/* Every argument of the driver's calls is passed in a register of its own. */
#define CUDA(name, ...) ((int (*)())dlsym(load_driver(), #name))(__VA_ARGS__)

static inline void *load_driver(void)
{
    static void *driver;
    CHECK(driver || (driver = dlopen("libcuda.so.1", RTLD_NOW)));
    return driver;
}

/* A driver that has started does not survive a fork, so this comes after `split`. */
static inline void start_driver(void)
{
    void *context;
    OK(CUDA(cuInit, 0));
    OK(CUDA(cuDevicePrimaryCtxRetain, &context, 0));
    OK(CUDA(cuCtxPushCurrent_v2, context));
}

static inline void copy_by_driver(void *to, const void *from, size_t length)
{
    OK(CUDA(cuMemcpy, to, from, length));
    OK(CUDA(cuCtxSynchronize));
}

static inline char *allocate(size_t size)
{
    char *memory;
    OK(CUDA(cuMemAlloc_v2, &memory, size));
    return memory;
}
