/* Seconds for one message between two ranks: `mpi latency|stream ITERATIONS SIZE`. A latency is half of a round trip. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { WINDOW = 64 };

static int rank, size;
static char *out, *in;

static double latency(long iterations)
{
    double start = MPI_Wtime();
    for (long i = 0; i < iterations; i++) {
        if (rank == 0)
            MPI_Send(out, size, MPI_BYTE, 1, 0, MPI_COMM_WORLD);
        MPI_Recv(in, size, MPI_BYTE, !rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        if (rank == 1)
            MPI_Send(out, size, MPI_BYTE, 0, 0, MPI_COMM_WORLD);
    }
    return (MPI_Wtime() - start) / 2;
}

/* As in OSU's osu_bw, the messages of a window share one buffer, and the receiver confirms each window. */
static double stream(long iterations)
{
    double start = MPI_Wtime();
    for (long left = iterations; left > 0; left -= WINDOW) {
        MPI_Request requests[WINDOW];
        int count = left < WINDOW ? left : WINDOW;
        for (int i = 0; i < count; i++) {
            if (rank == 0)
                MPI_Isend(out, size, MPI_BYTE, 1, 0, MPI_COMM_WORLD, &requests[i]);
            else
                MPI_Irecv(in, size, MPI_BYTE, 0, 0, MPI_COMM_WORLD, &requests[i]);
        }
        MPI_Waitall(count, requests, MPI_STATUSES_IGNORE);
        if (rank == 0)
            MPI_Recv(NULL, 0, MPI_BYTE, 1, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        else
            MPI_Send(NULL, 0, MPI_BYTE, 0, 1, MPI_COMM_WORLD);
    }
    return MPI_Wtime() - start;
}

int main(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    if (argc != 4)
        MPI_Abort(MPI_COMM_WORLD, 2);
    double (*measure)(long) = strcmp(argv[1], "latency") ? stream : latency;
    long iterations = atol(argv[2]);
    size = atoi(argv[3]);
    out = memset(malloc(size), 1, size);
    in = memset(malloc(size), 2, size);
    /* The first messages pay for the connection and for registration. */
    measure(iterations / 10 + 4 * WINDOW);
    double seconds = measure(iterations);
    if (rank == 0)
        printf("%.6e\n", seconds / iterations);
    MPI_Finalize();
}
