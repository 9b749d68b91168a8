/* Steady ping-pongs and streams between two ranks, with every word checked. A rank that finds all right names its host.
 * Both ranks poll without a pause, which the library serves in another way than occasional messages. */
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { WINDOW = 16, MOST_WORDS = (1 << 20) / sizeof(uint64_t) };

static int rank;
static uint64_t buffers[WINDOW][MOST_WORDS];
/* Both ranks count every message, so no two messages have the same words. */
static uint64_t messages;

static void fill(uint64_t *buffer, int words, uint64_t message)
{
    for (int i = 0; i < words; i++)
        buffer[i] = message << 32 | i;
}

static void check(const uint64_t *buffer, int words, uint64_t message, MPI_Status *status)
{
    int count, right = 0;
    MPI_Get_count(status, MPI_UINT64_T, &count);
    while (right < words && buffer[right] == (message << 32 | right))
        right++;
    if (count != words || right != words) {
        fprintf(stderr, "rank %d got %d of message %lu's %d words, and the first %d are right\n", rank, count, message,
                words, right);
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
}

static void ping_pong(int words, int count)
{
    for (int n = 0; n < count; n++) {
        MPI_Status status;
        messages++;
        if (n % 2 == rank) {
            fill(buffers[0], words, messages);
            MPI_Send(buffers[0], words, MPI_UINT64_T, !rank, 0, MPI_COMM_WORLD);
        } else {
            MPI_Recv(buffers[1], MOST_WORDS, MPI_UINT64_T, !rank, 0, MPI_COMM_WORLD, &status);
            check(buffers[1], words, messages, &status);
        }
    }
}

/* A buffer is used again as soon as its request has completed. */
static void stream(int sender, int words, int count)
{
    MPI_Request requests[WINDOW];
    for (int n = 0; n < count + WINDOW; n++) {
        MPI_Request *request = &requests[n % WINDOW];
        uint64_t *buffer = buffers[n % WINDOW];
        MPI_Status status;
        if (n >= WINDOW)
            MPI_Wait(request, &status);
        if (n >= WINDOW && rank != sender)
            check(buffer, words, messages + 1 + n - WINDOW, &status);
        if (n < count && rank == sender) {
            fill(buffer, words, messages + 1 + n);
            MPI_Isend(buffer, words, MPI_UINT64_T, !rank, 1, MPI_COMM_WORLD, request);
        } else if (n < count) {
            MPI_Irecv(buffer, words, MPI_UINT64_T, !rank, 1, MPI_COMM_WORLD, request);
        }
    }
    messages += count;
}

int main(int argc, char **argv)
{
    static const struct {
        int bytes, count;
    } runs[] = {{8, 4000}, {72, 2000}, {1000, 2000}, {8200, 1000}, {64 << 10, 400}, {200008, 200}, {1 << 20, 64}};
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    for (size_t i = 0; i < sizeof runs / sizeof *runs; i++) {
        int words = runs[i].bytes / sizeof(uint64_t);
        ping_pong(words, runs[i].count);
        stream(0, words, runs[i].count);
        stream(1, words, runs[i].count);
    }
    MPI_Barrier(MPI_COMM_WORLD);

    char host[64] = "";
    if (readlink("/proc/self/ns/net", host, sizeof host - 1) > 0)
        printf("rank %d is right on %s\n", rank, host);
    MPI_Finalize();
    return 0;
}
