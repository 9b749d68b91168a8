/* Point-to-point and collective calls, with every result checked. A rank that finds all right names its host.
 * With any argument, it also makes one-sided calls, floods its neighbour, and sends from buffers that it frees at once.
 * Further arguments leave things out. With `without-any-source` every receive names its sender, with `without-windows` no
 * call is one-sided. */
#include <malloc.h>
#include <mpi.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MOST (1 << 19)

static int rank, ranks, left, right;
static int *out, *in;

#define CHECK(condition) \
    do { \
        if (!(condition)) { \
            fprintf(stderr, "rank %d failed at line %d: %s\n", rank, __LINE__, #condition); \
            MPI_Abort(MPI_COMM_WORLD, 1); \
        } \
    } while (0)

static int value(int from, int salt, int index)
{
    return from * 1000003 + salt * 101 + index;
}

static void fill(int *to, int count, int from, int salt)
{
    for (int i = 0; i < count; i++)
        to[i] = value(from, salt, i);
}

static void check(const int *got, int count, int from, int salt)
{
    for (int i = 0; i < count; i++)
        CHECK(got[i] == value(from, salt, i));
}

static int count_of(MPI_Status *status)
{
    int count;
    MPI_Get_count(status, MPI_INT, &count);
    return count;
}

static int ring_source = MPI_ANY_SOURCE;

static void ring(int count)
{
    MPI_Status status;
    fill(out, count, rank, count);
    in[count] = -1;
    MPI_Sendrecv(out, count, MPI_INT, right, 1, in, MOST, MPI_INT, ring_source, 1, MPI_COMM_WORLD, &status);
    CHECK(status.MPI_SOURCE == left && count_of(&status) == count && in[count] == -1);
    check(in, count, left, count);
}

/* Sent before their receives, and received in the opposite order. */
static void unexpected(int count)
{
    enum { MESSAGES = 100 };
    MPI_Request requests[MESSAGES];
    for (int tag = 0; tag < MESSAGES; tag++) {
        fill(out + tag * count, count, rank, tag);
        MPI_Isend(out + tag * count, count, MPI_INT, right, tag, MPI_COMM_WORLD, &requests[tag]);
    }
    for (int tag = MESSAGES - 1; tag >= 0; tag--) {
        MPI_Recv(in, count, MPI_INT, left, tag, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        check(in, count, left, tag);
    }
    MPI_Waitall(MESSAGES, requests, MPI_STATUSES_IGNORE);
}

static void synchronous_and_probed(int count)
{
    MPI_Request request;
    MPI_Message message;
    MPI_Status status;
    fill(out, count, rank, 7);
    MPI_Issend(out, count, MPI_INT, right, 7, MPI_COMM_WORLD, &request);
    MPI_Probe(left, MPI_ANY_TAG, MPI_COMM_WORLD, &status);
    CHECK(status.MPI_TAG == 7 && count_of(&status) == count);
    MPI_Recv(in, count, MPI_INT, left, 7, MPI_COMM_WORLD, &status);
    check(in, count, left, 7);
    MPI_Wait(&request, MPI_STATUS_IGNORE);

    fill(out, count, rank, 8);
    MPI_Isend(out, count, MPI_INT, right, 8, MPI_COMM_WORLD, &request);
    MPI_Mprobe(left, 8, MPI_COMM_WORLD, &message, &status);
    MPI_Mrecv(in, count, MPI_INT, &message, &status);
    check(in, count, left, 8);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
}

static void cancelled(void)
{
    MPI_Request request;
    MPI_Status status;
    int was_cancelled;
    MPI_Irecv(in, 1, MPI_INT, left, 999, MPI_COMM_WORLD, &request);
    MPI_Cancel(&request);
    MPI_Wait(&request, &status);
    MPI_Test_cancelled(&status, &was_cancelled);
    CHECK(was_cancelled);
}

static void collectives(int count)
{
    int root = count % ranks;
    fill(in, count, rank, 1);
    MPI_Bcast(in, count, MPI_INT, root, MPI_COMM_WORLD);
    check(in, count, root, 1);

    fill(out, count, rank, 2);
    MPI_Allreduce(out, in, count, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    for (int i = 0; i < count; i++)
        CHECK(in[i] == ranks * (value(0, 2, i) + value(ranks - 1, 2, i)) / 2);

    MPI_Reduce(out, in, count, MPI_INT, MPI_MAX, root, MPI_COMM_WORLD);
    if (rank == root)
        check(in, count, ranks - 1, 2);

    MPI_Allgather(out, count, MPI_INT, in, count, MPI_INT, MPI_COMM_WORLD);
    for (int from = 0; from < ranks; from++)
        check(in + from * count, count, from, 2);

    for (int to = 0; to < ranks; to++)
        fill(out + to * count, count, rank, to);
    MPI_Alltoall(out, count, MPI_INT, in, count, MPI_INT, MPI_COMM_WORLD);
    for (int from = 0; from < ranks; from++)
        check(in + from * count, count, from, rank);
}

static void one_sided(int count)
{
    MPI_Win window;
    int *base = calloc(count + 1, sizeof *base), one = 1, ticket, sum;
    MPI_Win_create(base, (count + 1) * sizeof *base, sizeof *base, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    fill(out, count, rank, 3);
    MPI_Win_fence(0, window);
    MPI_Put(out, count, MPI_INT, right, 1, count, MPI_INT, window);
    MPI_Win_fence(0, window);
    check(base + 1, count, left, 3);
    MPI_Get(in, count, MPI_INT, right, 1, count, MPI_INT, window);
    MPI_Win_fence(0, window);
    check(in, count, rank, 3);
    MPI_Accumulate(out, count, MPI_INT, right, 1, count, MPI_INT, MPI_SUM, window);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
    for (int i = 0; i < count; i++)
        CHECK(base[1 + i] == 2 * value(left, 3, i));

    MPI_Win_lock(MPI_LOCK_SHARED, 0, 0, window);
    MPI_Fetch_and_op(&one, &ticket, MPI_INT, 0, 0, MPI_SUM, window);
    MPI_Win_unlock(0, window);
    ticket = 1 << ticket;
    MPI_Allreduce(&ticket, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    CHECK(sum == (1 << ranks) - 1);
    MPI_Win_free(&window);
    free(base);
}

/* 80 MB wait at rank 1, which wants the message behind them first. */
static void flood(void)
{
    enum { MESSAGES = 20000, COUNT = 1024 };
    static MPI_Request requests[MESSAGES];
    if (rank == 0) {
        fill(out, MESSAGES + COUNT, 0, 0);
        for (int i = 0; i < MESSAGES; i++)
            MPI_Isend(out + i, COUNT, MPI_INT, 1, 0, MPI_COMM_WORLD, &requests[i]);
        MPI_Send(out, 1, MPI_INT, 1, 1, MPI_COMM_WORLD);
        MPI_Waitall(MESSAGES, requests, MPI_STATUSES_IGNORE);
    } else if (rank == 1) {
        int *all = malloc(sizeof(int[MESSAGES][COUNT]));
        MPI_Recv(in, 1, MPI_INT, 0, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        for (int i = 0; i < MESSAGES; i++)
            MPI_Irecv(all + i * COUNT, COUNT, MPI_INT, 0, 0, MPI_COMM_WORLD, &requests[i]);
        MPI_Waitall(MESSAGES, requests, MPI_STATUSES_IGNORE);
        for (int i = 0; i < MESSAGES; i++)
            CHECK(all[i * COUNT] == i && all[i * COUNT + COUNT - 1] == i + COUNT - 1);
        free(all);
    }
    MPI_Barrier(MPI_COMM_WORLD);
}

/* Addresses recur with new pages behind them, which a registration cache must notice. */
static void from_fresh_buffers(void)
{
    static const int counts[] = {3000, 25000, 40000, 300000, 1100000};
    static int salt;
    for (size_t i = 0; i < sizeof counts / sizeof *counts; i++) {
        for (int round = 0, count = counts[i]; round < 8; round++, salt++) {
            int *sent = malloc(count * sizeof *sent), *received = malloc(count * sizeof *received);
            CHECK(sent && received);
            fill(sent, count, rank, salt);
            MPI_Sendrecv(sent, count, MPI_INT, right, 9, received, count, MPI_INT, left, 9, MPI_COMM_WORLD,
                         MPI_STATUS_IGNORE);
            check(received, count, left, salt);
            free(received);
            free(sent);
        }
    }
}

/* glibc raises its thresholds at the first large `free`, unless they are set. */
static void under_each_policy_of_malloc(void)
{
    from_fresh_buffers();
    /* Each large buffer is a mapping of its own. */
    CHECK(mallopt(M_MMAP_THRESHOLD, 128 << 10));
    CHECK(mallopt(M_TRIM_THRESHOLD, 128 << 10));
    malloc_trim(0);
    from_fresh_buffers();
    /* Each grows the heap, and its `free` may trim the heap again. */
    CHECK(mallopt(M_MMAP_THRESHOLD, 32 << 20));
    from_fresh_buffers();
}

static bool has(char **arguments, const char *wanted)
{
    while (*arguments && strcmp(*arguments, wanted))
        arguments++;
    return *arguments;
}

int main(int argc, char **argv)
{
    static const int counts[] = {0, 1, 7, 1000, 1024, 1025, 5000, 100000};
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    left = (rank + ranks - 1) % ranks;
    right = (rank + 1) % ranks;
    if (has(argv, "without-any-source"))
        ring_source = left;
    out = calloc(MOST + 1, sizeof *out);
    in = calloc(MOST + 1, sizeof *in);
    CHECK(out && in && ranks == 4);

    for (size_t i = 0; i < sizeof counts / sizeof *counts; i++) {
        ring(counts[i]);
        synchronous_and_probed(counts[i]);
        collectives(counts[i]);
        MPI_Barrier(MPI_COMM_WORLD);
    }
    ring(MOST);
    unexpected(2);
    unexpected(3000);
    cancelled();
    if (argc > 1) {
        under_each_policy_of_malloc();
        if (!has(argv, "without-windows")) {
            one_sided(1);
            one_sided(5000);
        }
        flood();
    }

    char host[64] = "";
    CHECK(readlink("/proc/self/ns/net", host, sizeof host - 1) > 0);
    printf("rank %d is right on %s\n", rank, host);
    MPI_Finalize();
    return 0;
}
