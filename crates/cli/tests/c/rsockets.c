/* rsockets, held to what the same calls do on the kernel's sockets or, where that differs, in librdmacm. */
#include <arpa/inet.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <infiniband/sa.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <rdma/rsocket.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/time.h>

#include "runner.h"

#define FAILS(call, expected) \
    do { \
        EQUAL(call, -1); \
        EQUAL(errno, expected); \
    } while (0)

#define ANY(address) ((struct sockaddr *)(address))

static void set(int fd, int level, int name, int value) { OK(rsetsockopt(fd, level, name, &value, sizeof value)); }

static int get(int fd, int level, int name)
{
    int value = -1;
    OK(rgetsockopt(fd, level, name, &value, &(socklen_t){sizeof value}));
    return value;
}

static int bound(int type, struct sockaddr_in *address)
{
    int fd = rsocket(AF_INET, type, 0);
    *address = (struct sockaddr_in){.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    OK(rbind(fd, ANY(address), sizeof *address));
    OK(rgetsockname(fd, ANY(address), &(socklen_t){sizeof *address}));
    return fd;
}

static int client, server;

/* One thread makes both ends, so rconnect must not wait for raccept. The smallest queues and buffers wrap most often. */
static void connect_pair(void)
{
    struct sockaddr_in address, peer, own;
    int listener = bound(SOCK_STREAM, &address), both[] = {listener, client = rsocket(AF_INET, SOCK_STREAM, 0)};
    for (int i = 0; i < 2; i++) {
        set(both[i], SOL_SOCKET, SO_RCVBUF, 3001);
        set(both[i], SOL_SOCKET, SO_SNDBUF, 2503);
        set(both[i], SOL_RDMA, RDMA_SQSIZE, 16);
        set(both[i], SOL_RDMA, RDMA_RQSIZE, 16);
        set(both[i], SOL_RDMA, RDMA_IOMAPSIZE, 1);
    }
    OK(rlisten(listener, 1));
    OK(rconnect(client, ANY(&address), sizeof address));
    CHECK((server = raccept(listener, ANY(&peer), &(socklen_t){sizeof peer})) >= 0);
    OK(rgetsockname(client, ANY(&own), &(socklen_t){sizeof own}));
    EQUAL(peer.sin_port, own.sin_port);
    OK(rclose(listener));
}

static int await(int fd, short events)
{
    struct pollfd entry = {fd, events};
    EQUAL(rpoll(&entry, 1, -1), 1);
    return entry.revents;
}

enum { STREAM_BYTES = 600000 };

/* The lengths run from single bytes, which use up the credits, to more than the buffers hold. */
static int next_length(unsigned *seed, int done)
{
    int length = 1 + rand_r(seed) % (rand_r(seed) % 64 ? 8 : 9000);
    return length < STREAM_BYTES - done ? length : STREAM_BYTES - done;
}

static void *write_pattern(void *fd)
{
    unsigned char bytes[9000];
    for (unsigned done = 0, seed = 1, length; done < STREAM_BYTES; done += length) {
        length = next_length(&seed, done);
        for (int i = 0; i < length; i++)
            bytes[i] = (done + i) % 251;
        struct iovec halves[] = {{bytes, length / 2}, {NULL, 0}, {bytes + length / 2, length - length / 2}};
        EQUAL(rwritev(*(int *)fd, halves, 3), length);
    }
    OK(rshutdown(*(int *)fd, SHUT_WR));
    return NULL;
}

static void *read_pattern(void *fd)
{
    unsigned char bytes[9000];
    for (unsigned done = 0, seed = 2, length; done < STREAM_BYTES; done += length) {
        length = next_length(&seed, done);
        if (length % 2)
            CHECK(await(*(int *)fd, POLLIN) & POLLIN);
        EQUAL(rrecv(*(int *)fd, bytes, length, MSG_WAITALL), length);
        for (int i = 0; i < length; i++)
            EQUAL(bytes[i], (done + i) % 251);
    }
    EQUAL(rread(*(int *)fd, bytes, 1), 0);
    return NULL;
}

CASE(four_threads_stream_both_ways_and_closing_frees_every_descriptor)
{
    int before = open_descriptors();
    pthread_t threads[4];
    connect_pair();
    for (int i = 0; i < 4; i++)
        OK(pthread_create(&threads[i], NULL, i < 2 ? write_pattern : read_pattern, i % 2 ? &client : &server));
    for (int i = 0; i < 4; i++)
        OK(pthread_join(threads[i], NULL));
    OK(rclose(client));
    OK(rclose(server));
    FAILS(rclose(server), EBADF);
    WAIT_UNTIL(open_descriptors() == before);
}

CASE(data_outlasts_a_shutdown_and_a_close)
{
    char bytes[8] = "";
    connect_pair();
    FAILS(rrecv(server, bytes, 8, MSG_DONTWAIT), EAGAIN);
    EQUAL(rwrite(client, "abc", 3), 3);
    OK(rshutdown(client, SHUT_WR));
    FAILS(rwrite(client, "d", 1), EPIPE);
    EQUAL(rrecv(server, bytes, 2, MSG_PEEK), 2);
    EQUAL(rrecv(server, bytes, 8, MSG_WAITALL), 3);
    EQUAL(rwrite(server, bytes, 3), 3);
    OK(rclose(server));
    EQUAL(rreadv(client, (struct iovec[]){{bytes + 3, 1}, {bytes + 4, 3}}, 2), 3);
    CHECK(!strcmp(bytes, "abcabc"));
    EQUAL(rread(client, bytes, 8), 0);
    EQUAL(await(client, POLLIN), POLLIN | POLLHUP);
}

CASE(a_socket_that_does_not_block_reports_by_poll)
{
    struct sockaddr_in address;
    int listener = bound(SOCK_STREAM | SOCK_NONBLOCK, &address), refused = rsocket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0);
    FAILS(rconnect(refused, ANY(&address), sizeof address), EINPROGRESS);
    CHECK(await(refused, POLLOUT) & POLLERR);
    EQUAL(get(refused, SOL_SOCKET, SO_ERROR), ECONNREFUSED);
    EQUAL(get(refused, SOL_SOCKET, SO_ERROR), 0);
    FAILS(rconnect(refused, ANY(&address), sizeof address), ENOTCONN);
    if (getenv("SOFTFABRIC_LINK") && !strcmp(getenv("SOFTFABRIC_LINK"), "iwarp"))
        stderr_names("nobody listens");

    OK(rlisten(listener, 1));
    FAILS(raccept(listener, NULL, NULL), EAGAIN);
    client = rsocket(AF_INET, SOCK_STREAM, 0);
    OK(rfcntl(client, F_SETFL, O_NONBLOCK));
    CHECK(rfcntl(client, F_GETFL) & O_NONBLOCK);
    FAILS(rconnect(client, ANY(&address), sizeof address), EINPROGRESS);
    EQUAL(await(client, POLLOUT), POLLOUT);
    OK(rconnect(client, ANY(&address), sizeof address));
    FAILS(rconnect(listener, ANY(&address), sizeof address), EINVAL);
    EQUAL(await(listener, POLLIN), POLLIN);
    server = raccept(listener, NULL, NULL);
    FAILS(rread(server, &(char){0}, 1), EAGAIN);
    OK(rfcntl(server, F_SETFL, 0));

    static char bytes[1 << 20];
    ssize_t sent = rwrite(client, bytes, sizeof bytes);
    CHECK(sent > 0 && sent < sizeof bytes);
    EQUAL(rrecv(server, bytes, sent, MSG_WAITALL), sent);
    EQUAL(await(client, POLLOUT), POLLOUT);
}

/* Debian's header lacks these. */
#define repoll_create ((int (*)(int))dlsym(RTLD_DEFAULT, "repoll_create"))
#define repoll_ctl ((int (*)(int, int, int, struct epoll_event *))dlsym(RTLD_DEFAULT, "repoll_ctl"))
#define repoll_wait ((int (*)(int, struct epoll_event *, int, int))dlsym(RTLD_DEFAULT, "repoll_wait"))

CASE(select_and_epoll_mix_rsockets_with_other_descriptors)
{
    int ends[2], epoll = repoll_create(0);
    struct epoll_event events[2];
    fd_set readable;
    connect_pair();
    OK(pipe(ends));
    OK(repoll_ctl(epoll, EPOLL_CTL_ADD, server, &(struct epoll_event){EPOLLIN | EPOLLONESHOT, {.u64 = 7}}));
    OK(repoll_ctl(epoll, EPOLL_CTL_ADD, ends[0], &(struct epoll_event){EPOLLIN, {.u64 = 8}}));
    FAILS(repoll_ctl(epoll, EPOLL_CTL_ADD, server, events), EEXIST);
    EQUAL(repoll_wait(epoll, events, 2, 5), 0);

    EQUAL(rwrite(client, "a", 1), 1);
    FD_ZERO(&readable);
    FD_SET(server, &readable);
    FD_SET(ends[0], &readable);
    EQUAL(rselect(FD_SETSIZE, &readable, NULL, NULL, NULL), 1);
    CHECK(FD_ISSET(server, &readable) && !FD_ISSET(ends[0], &readable));
    EQUAL(repoll_wait(epoll, events, 2, -1), 1);
    EQUAL(events[0].data.u64, 7);

    EQUAL(write(ends[1], "b", 1), 1);
    FD_SET(ends[0], &readable);
    EQUAL(rselect(FD_SETSIZE, &readable, NULL, NULL, NULL), 2);
    EQUAL(repoll_wait(epoll, events, 2, -1), 1);
    EQUAL(events[0].data.u64, 8);
    OK(rclose(epoll));
}

CASE(an_edge_triggered_member_is_reported_once_for_each_arrival)
{
    int ends[2], epoll = repoll_create(0);
    struct epoll_event event;
    connect_pair();
    OK(pipe(ends));
    for (int is_pipe = 0; is_pipe < 2; is_pipe++) {
        int reader = is_pipe ? ends[0] : server;
        struct epoll_event wanted = {EPOLLIN | EPOLLET, {.fd = reader}};
        OK(repoll_ctl(epoll, EPOLL_CTL_ADD, reader, &wanted));
        /* The data stays unread. Modifying the member counts as an arrival. */
        for (int round = 0; round < 3; round++) {
            if (round < 2)
                EQUAL(is_pipe ? write(ends[1], "a", 1) : rwrite(client, "a", 1), 1);
            else
                OK(repoll_ctl(epoll, EPOLL_CTL_MOD, reader, &wanted));
            EQUAL(repoll_wait(epoll, &event, 1, -1), 1);
            CHECK(event.data.fd == reader && event.events == EPOLLIN);
            EQUAL(repoll_wait(epoll, &event, 1, 5), 0);
        }
    }
    /* Closing a descriptor takes it out, so its number can be added again. */
    int number = ends[0];
    EQUAL(dup2(ends[1], number), number);
    OK(repoll_ctl(epoll, EPOLL_CTL_ADD, number, &(struct epoll_event){0}));
}

static volatile int alarms;
static void count_alarm(int signal) { alarms++; }

static void *write_after_alarms(void *unused)
{
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, NULL);
    WAIT_UNTIL(alarms > 3);
    EQUAL(rwrite(client, "a", 1), 1);
    return NULL;
}

static void *read_one(void *unused) { return (void *)rread(server, &(char){0}, 1); }

CASE(a_blocked_read_obeys_signals_timeouts_and_cancellation)
{
    pthread_t thread;
    void *result;
    connect_pair();
    OK(pthread_create(&thread, NULL, read_one, NULL));
    OK(pthread_cancel(thread));
    OK(pthread_join(thread, &result));
    CHECK(result == PTHREAD_CANCELED);

    OK(sigaction(SIGALRM, &(struct sigaction){.sa_handler = count_alarm}, NULL));
    ualarm(2000, 2000);
    FAILS((long)read_one(NULL), EINTR);
    OK(sigaction(SIGALRM, &(struct sigaction){.sa_handler = count_alarm, .sa_flags = SA_RESTART}, NULL));
    alarms = 0;
    OK(pthread_create(&thread, NULL, write_after_alarms, NULL));
    EQUAL((long)read_one(NULL), 1);
    ualarm(0, 0);

    OK(rsetsockopt(server, SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){.tv_usec = 3000}, sizeof(struct timeval)));
    FAILS((long)read_one(NULL), EAGAIN);
}

CASE(a_direct_write_lands_before_the_next_message)
{
    static char mapped[20000], source[20000], note;
    memset(source, 'x', sizeof source);
    connect_pair();
    EQUAL(riomap(server, mapped, sizeof mapped, PROT_WRITE, 0, 100), 100);
    FAILS(riomap(server, source, 1, PROT_WRITE, 0, -1), ENOMEM);
    EQUAL(rwrite(server, "m", 1), 1);
    EQUAL(rread(client, &note, 1), 1);
    FAILS((ssize_t)riowrite(client, source, 1, 99, 0), EINVAL);
    EQUAL(riowrite(client, source, sizeof source, 101, 0), sizeof source - 1);
    EQUAL(rwrite(client, "w", 1), 1);
    EQUAL(rread(server, &note, 1), 1);
    CHECK(!mapped[0] && !memcmp(mapped + 1, source, sizeof source - 1));
    OK(riounmap(server, mapped, sizeof mapped));
    FAILS(riounmap(server, mapped, sizeof mapped), EINVAL);
}

CASE(options_read_back_and_bad_arguments_are_refused)
{
    struct ibv_path_data path;
    socklen_t length = sizeof path;
    connect_pair();
    EQUAL(get(server, SOL_SOCKET, SO_RCVBUF), 6002);
    EQUAL(get(server, SOL_RDMA, RDMA_RQSIZE), 16);
    set(client, IPPROTO_TCP, TCP_NODELAY, 1);
    EQUAL(get(client, IPPROTO_TCP, TCP_NODELAY), 1);
    OK(rgetsockopt(client, SOL_RDMA, RDMA_ROUTE, &path, &length));
    EQUAL(length, sizeof path);
    EQUAL(path.path.pkey, 0xffff);
    EQUAL(128 << (path.path.mtu & 63), get(client, IPPROTO_TCP, TCP_MAXSEG));
    FAILS(rsetsockopt(client, SOL_RDMA, RDMA_SQSIZE, &length, sizeof length), EINVAL);
    FAILS(rsetsockopt(client, SOL_SOCKET, SO_MARK, &length, sizeof length), ENOPROTOOPT);
    FAILS(rsocket(AF_UNIX, SOCK_STREAM, 0), EAFNOSUPPORT);
    FAILS(rwrite(client, NULL, 1), EFAULT);
    FAILS(rsend(client, "a", 1, MSG_OOB), EOPNOTSUPP);
    FAILS(rread(0, &path, 1), EBADF);
    FAILS(rread(rsocket(AF_INET6, SOCK_STREAM, 0), &path, 1), ENOTCONN);
}

CASE(a_killed_peer_ends_the_stream)
{
    struct sockaddr_in address;
    char byte;
    split();
    if (!initiator) {
        int listener = bound(SOCK_STREAM, &address);
        OK(rlisten(listener, 1));
        tell(&address, sizeof address);
        EQUAL(rwrite(raccept(listener, NULL, NULL), "a", 1), 1);
        pause();
    }
    hear(&address, sizeof address);
    OK(rconnect(client = rsocket(AF_INET, SOCK_STREAM, 0), ANY(&address), sizeof address));
    EQUAL(rread(client, &byte, 1), 1);
    OK(kill(target_pid, SIGKILL));
    target_pid = 0, peer_socket = -1;
    EQUAL(rread(client, &byte, 1), 0);
    FAILS(rwrite(client, "b", 1), ECONNRESET);
}

CASE(datagrams_keep_their_bounds_and_name_their_sender)
{
    struct sockaddr_in address, source;
    static char bytes[4096];
    server = bound(SOCK_DGRAM, &address);
    client = rsocket(AF_INET, SOCK_DGRAM, 0);
    FAILS(rwrite(client, "a", 1), EDESTADDRREQ);
    OK(rconnect(client, ANY(&address), sizeof address));
    FAILS(rwrite(client, bytes, 2041), EMSGSIZE);
    for (int length = 0; length <= 2040; length += 10) {
        memset(bytes, length, length);
        EQUAL(rwrite(client, bytes, length), length);
        EQUAL(rrecvfrom(server, bytes + 2048, 2048, 0, ANY(&source), &(socklen_t){sizeof source}), length);
        CHECK(!memcmp(bytes, bytes + 2048, length));
        EQUAL(rsendto(server, "abc", 3, 0, ANY(&source), sizeof source), 3);
        struct msghdr message = {.msg_iov = &(struct iovec){bytes, 2}, .msg_iovlen = 1};
        EQUAL(rrecvmsg(client, &message, 0), 2);
        EQUAL(message.msg_flags, MSG_TRUNC);
    }
    OK(rclose(client));
    OK(rclose(server));
}
