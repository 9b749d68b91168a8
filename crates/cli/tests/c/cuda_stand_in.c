/*
 * The few calls of libcuda.so.1 that softfabric and gpu.c make, for a machine with no GPU. As with the real driver, a
 * pointer faults when the processor touches it, a copy happens only when its stream is waited for, and freed addresses
 * are reused.
 */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/mman.h>

enum { INVALID_VALUE = 1, INVALID_CONTEXT = 201, BLOCKS = 64, BLOCK = 4 << 20, MOST_COPIES = 8, CONTEXT = 0x1000 };

static struct block {
    char *bytes;
    uint64_t size, id;
} blocks[BLOCKS];

struct stream {
    struct copy {
        void *to, *from;
        size_t length;
    } copies[MOST_COPIES];
    int count;
};

static char *base;
static uint64_t last_id;
static __thread int depth;

static struct block *block_at(uint64_t address)
{
    uint64_t index = (address - (uintptr_t)base) / BLOCK;
    return base && index < BLOCKS && blocks[index].bytes ? &blocks[index] : NULL;
}

/* NULL if the range leaves its allocation. */
static void *bytes_at(uint64_t address, size_t length)
{
    struct block *block = block_at(address);
    uint64_t offset = (address - (uintptr_t)base) % BLOCK;
    return !block ? (void *)address : offset + length <= block->size ? block->bytes + offset : NULL;
}

int cuInit(unsigned flags) { return !(base = mmap(NULL, BLOCKS * BLOCK, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)); }
int cuDevicePrimaryCtxRetain(void **context, int device) { return *context = (void *)CONTEXT, 0; }
int cuCtxGetId(void *context, uint64_t *id) { return *id = 1, context == (void *)CONTEXT ? 0 : INVALID_CONTEXT; }
int cuCtxPushCurrent_v2(void *context) { return context == (void *)CONTEXT ? depth++, 0 : INVALID_CONTEXT; }
int cuCtxPopCurrent_v2(void **context) { return *context = (void *)CONTEXT, depth ? depth--, 0 : INVALID_CONTEXT; }
int cuCtxSynchronize(void) { return depth ? 0 : INVALID_CONTEXT; }
int cuMemHostRegister_v2(void *address, size_t length, unsigned flags) { return depth ? 0 : INVALID_CONTEXT; }
int cuMemHostAlloc(void **address, size_t length, unsigned flags) { return !(*address = malloc(length)); }

/* Only a stream that does not wait for the program's kernels is offered. */
int cuStreamCreate(struct stream **stream, unsigned flags)
{
    *stream = calloc(1, sizeof **stream);
    return !depth ? INVALID_CONTEXT : flags == 1 ? 0 : INVALID_VALUE;
}

int cuMemAlloc_v2(uint64_t *address, size_t size)
{
    for (int i = 0; i < BLOCKS && size <= BLOCK; i++) {
        if (!blocks[i].bytes) {
            blocks[i] = (struct block){malloc(size), size, ++last_id};
            *address = (uintptr_t)base + (uint64_t)i * BLOCK;
            return 0;
        }
    }
    return INVALID_VALUE;
}

int cuMemAllocManaged(uint64_t *address, size_t size, unsigned flags) { return cuMemAlloc_v2(address, size); }

int cuMemFree_v2(uint64_t address)
{
    free(block_at(address)->bytes);
    block_at(address)->bytes = NULL;
    return 0;
}

/* Like a GPU's dma-buf, the descriptor is of an anonymous inode and cannot be mapped. */
int cuMemGetHandleForAddressRange(int *fd, uint64_t address, size_t size, int type, uint64_t flags)
{
    return (*fd = eventfd(0, 0)) < 0;
}

int cuPointerGetAttributes(unsigned count, const int *kinds, uint64_t **values, uint64_t address)
{
    struct block *block = block_at(address);
    uint64_t start = address - (address - (uintptr_t)base) % BLOCK;
    for (unsigned i = 0; block && address < start + block->size && i < count; i++) {
        uint64_t known[] = {[1] = CONTEXT, [2] = 2, [11] = start, [12] = block->size, [18] = block->size, [19] = start,
                            [20] = block->id};
        *values[i] = known[kinds[i]];
    }
    return 0;
}

int cuMemcpyAsync(uint64_t to, uint64_t from, size_t length, struct stream *stream)
{
    struct copy copy = {bytes_at(to, length), bytes_at(from, length), length};
    if (!depth || !copy.to || !copy.from || stream->count == MOST_COPIES)
        return depth ? INVALID_VALUE : INVALID_CONTEXT;
    stream->copies[stream->count++] = copy;
    return 0;
}

int cuStreamSynchronize(struct stream *stream)
{
    for (int i = 0; i < stream->count; i++)
        memcpy(stream->copies[i].to, stream->copies[i].from, stream->copies[i].length);
    return stream->count = 0;
}

int cuMemcpy(uint64_t to, uint64_t from, size_t length)
{
    struct stream stream = {};
    return cuMemcpyAsync(to, from, length, &stream) ?: cuStreamSynchronize(&stream);
}
