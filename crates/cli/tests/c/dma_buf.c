/* Regions of memory that a descriptor stands for. */
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>

#include "kinds.h"

enum { OFFSET = 3 * 4096 + 64, DEVICE_BYTES = 1 << 17 };
static const uint64_t IOVA = 0x7700000000 + 64;

/* These are newer than the system's headers. */
#define NEWER(result, name, ...) ((result (*)(__VA_ARGS__))dlsym(RTLD_DEFAULT, #name))
#define alloc_buf NEWER(char *, ibv_alloc_buf, struct ibv_pd *, size_t, void **)
#define free_buf NEWER(void, ibv_free_buf, void *)
#define reg_buf_mr NEWER(struct ibv_mr *, ibv_reg_buf_mr, struct ibv_pd *, void *, void *, size_t, int)
#define export_buf NEWER(int, ibv_export_buf_dmabuf_fd, void *)
#define export_dm NEWER(int, ibv_dm_export_dmabuf_fd, struct ibv_dm *)

/* The region outlives the descriptor. */
static struct place behind(int fd, struct ibv_pd *pd, int access, char *mapping, size_t size)
{
    struct ibv_mr *mr = ibv_reg_dmabuf_mr(pd, OFFSET, size - OFFSET, IOVA, fd, access);
    OK(close(fd));
    return (struct place){mr, IOVA, size - OFFSET, mapping + OFFSET, copy_on_host};
}

static int file_of(size_t size)
{
    int fd = memfd_create("dma-buf", 0);
    OK(ftruncate(fd, size));
    return fd;
}

static struct place in_a_file(struct ibv_pd *pd, int access)
{
    int fd = file_of(ROOM);
    return behind(fd, pd, access, mmap(NULL, ROOM, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0), ROOM);
}

static struct place in_a_buffer(struct ibv_pd *pd, int access)
{
    void *buffer;
    char *memory = alloc_buf(pd, ROOM, &buffer);
    CHECK(memory);
    return behind(export_buf(buffer), pd, access, memory, ROOM);
}

CASE(data_moves_between_dma_bufs_and_the_heap)
{
    split();
    move_between(connect_both(), (Kind *[]){in_a_file, in_a_buffer, on_heap}, 3);
}

CASE(a_write_reaches_device_memory_through_its_dma_buf)
{
    split();
    Id *id = connect_both();
    struct ibv_dm *dm = ibv_alloc_dm(id->verbs, &(struct ibv_alloc_dm_attr){.length = DEVICE_BYTES});
    CHECK(dm);
    int fd = export_dm(dm);
    EQUAL(fcntl(fd, F_GETFD), FD_CLOEXEC);
    struct place peer, own = behind(fd, id->pd, ALL_ACCESS, NULL, DEVICE_BYTES);
    char text[8] = "unseen";
    OK(ibv_memcpy_to_dm(dm, OFFSET + 8, initiator ? "written" : text, 8));
    uint32_t rkey = swap_places(&own, &peer);
    if (initiator) {
        EQUAL(request(id, IBV_WR_RDMA_WRITE, &own, &peer, rkey, 8), IBV_WC_SUCCESS);
        EQUAL(request(id, IBV_WR_RDMA_READ, &own, &peer, rkey, 8), IBV_WC_SUCCESS);
    }
    meet();
    OK(ibv_memcpy_from_dm(text, dm, OFFSET + 8, 8));
    OK(strcmp(text, "written"));
}

CASE(what_is_no_dma_buf_or_lies_outside_one_is_refused)
{
    struct ibv_pd *pd = ibv_alloc_pd(open_device()), *other = ibv_alloc_pd(pd->context);
    int fd = file_of(8192), ends[2];
    void *buffer;
    stderr_names("neither a dma-buf nor a file");
    stderr_names("as far into its page");
    stderr_names("the dma-buf's size");
    OK(pipe(ends));
    REFUSED(ibv_reg_dmabuf_mr(pd, 0, 4096, 0, ends[0], 0), EINVAL);
    REFUSED(ibv_reg_dmabuf_mr(pd, 0, 4096, 0, 999, 0), EBADF);
    REFUSED(ibv_reg_dmabuf_mr(pd, 0, 4096, 8, fd, 0), EINVAL);
    REFUSED(ibv_reg_dmabuf_mr(pd, 4096, 4097, 0, fd, 0), EINVAL);
    REFUSED(ibv_reg_dmabuf_mr(pd, 0, 0, 0, fd, 0), EINVAL);
    char *memory = alloc_buf(pd, 100, &buffer);
    REFUSED(reg_buf_mr(other, buffer, memory, 100, 0), EINVAL);
    REFUSED(reg_buf_mr(pd, buffer, memory + 1, 100, 0), EINVAL);
    struct ibv_mr *mr = reg_buf_mr(pd, buffer, memory + 1, 99, ALL_ACCESS);
    CHECK(mr);
    OK(ibv_dereg_mr(mr));
    free_buf(buffer);
}

CASE(a_process_without_a_gpu_driver_is_told_that_gpu_memory_does_not_work)
{
    struct ibv_pd *pd = ibv_alloc_pd(open_device());
    stderr_names("nor is it GPU memory");
    REFUSED(ibv_reg_dmabuf_mr(pd, 0, 0, 0, -1, 0), EOPNOTSUPP);
    FAILS(access("/sys/module/nvidia_peermem/version", F_OK), ENOENT);
    FAILS(access("/sys/kernel/mm/memory_peers/nv_mem/version", F_OK), ENOENT);
    REFUSED(ibv_reg_mr(pd, mmap(NULL, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), 4096, 0), EFAULT);
}
