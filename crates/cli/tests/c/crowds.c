/* Cases for two hosts with many processes or connections, a slow cable, or a target that is stopped. */
#include <fcntl.h>
#include <linux/if_tun.h>
#include <net/if.h>
#include <netinet/in.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include "rig.h"

/* Sets an option on the library's UDP sockets: the one on port 4791, or those that it sends from. */
static void set_on_sockets(bool is_receiving, int option, int value)
{
    int count = 0;
    for (int fd = 3; fd < 1024; fd++) {
        struct sockaddr_in6 name = {0};
        if (!getsockname(fd, &name, &(socklen_t){sizeof name}) && (name.sin6_family == AF_INET || name.sin6_family == AF_INET6))
            count += (name.sin6_port == htons(4791)) == is_receiving && !setsockopt(fd, SOL_SOCKET, option, &value, sizeof value);
    }
    CHECK(count);
}

enum { RECEIVERS = 64, DATAGRAMS = 50, DATAGRAM = 64, GRH = 40 };

static void receive_datagrams(int report)
{
    struct end *e = open_end(WITH(.type = IBV_QPT_UD));
    bring_up(e);
    for (int i = 0; i < DATAGRAMS; i++)
        receive(e, i * 128, GRH + DATAGRAM);
    EQUAL(write(report, &e->self, sizeof e->self), sizeof e->self);
    for (int i = 0; i < DATAGRAMS; i++) {
        RECEIVED(e, IBV_WC_SUCCESS);
        check_filled(e->buffer + i * 128 + GRH, DATAGRAM, e->self.qpn + i);
    }
    exit(0);
}

/* The harness has the target's interface hold packets back to merge them, as a card's driver does. */
CASE(each_of_64_processes_gets_its_own_datagrams)
{
    static struct address receivers[RECEIVERS];
    int reports[2], status;
    split();
    if (!initiator) {
        OK(pipe(reports));
        for (int i = 0; i < RECEIVERS; i++) {
            if (!fork())
                receive_datagrams(reports[1]);
            EQUAL(read(reports[0], &receivers[i], sizeof receivers[i]), sizeof receivers[i]);
        }
        tell(receivers, sizeof receivers);
        while (wait(&status) > 0)
            OK(status);
        return;
    }
    struct end *e = open_end(WITH(.type = IBV_QPT_UD));
    bring_up(e);
    hear(receivers, sizeof receivers);
    struct ibv_ah_attr to = {.is_global = 1, .port_num = 1, .grh = {.dgid = receivers[0].gid, .sgid_index = GID_INDEX}};
    struct ibv_ah *handle = ibv_create_ah(e->pd, &to);
    for (int i = 0; i < DATAGRAMS * RECEIVERS; i++) {
        struct request r;
        prepare(&r, e, IBV_WR_SEND, 0, DATAGRAM);
        aim_datagram(&r, handle, receivers[i % RECEIVERS].qpn);
        fill(e->buffer, DATAGRAM, r.wr.wr.ud.remote_qpn + i / RECEIVERS);
        OK(post(e, &r.wr));
        EQUAL(spin_for_completion(e->send_cq).status, IBV_WC_SUCCESS);
    }
}

/* A socket that sends no checksums refuses runs of packets, as some interfaces and sandboxes do. */
CASE(the_first_run_that_the_kernel_refuses_is_sent_packet_by_packet)
{
    enum { LENGTH = 10000 };
    struct end *e = connected_pair(WITH(.type = IBV_QPT_UC));
    if (!initiator)
        receive(e, 0, LENGTH);
    meet();
    if (initiator) {
        set_on_sockets(false, SO_NO_CHECK, 1);
        fill(e->buffer, LENGTH, 1);
        perform(e, IBV_WR_SEND, 0, LENGTH);
    } else {
        RECEIVED(e, IBV_WC_SUCCESS);
        check_filled(e->buffer, LENGTH, 1);
    }
}

static int open_tunnel(const char *peer)
{
    char line[100];
    int fd = open("/dev/net/tun", O_RDWR | O_NONBLOCK);
    OK(ioctl(fd, TUNSETIFF, &(struct ifreq){.ifr_name = "slow", .ifr_flags = IFF_TUN | IFF_NO_PI}));
    snprintf(line, sizeof line, "PATH=/usr/sbin:$PATH; ip link set slow up qlen 20000 && ip route add %s dev slow", peer);
    OK(system(line));
    return fd;
}

/* Leads both hosts' packets through a process that delays each and loses one in a hundred, as not every kernel has netem. */
static void lay_slow_cable(double delay)
{
    static struct { double due; int to, length; char bytes[1500]; } flying[1 << 14];
    int here = open("/proc/self/ns/net", O_RDONLY);
    struct pollfd ends[2] = {{open_tunnel("10.77.0.1"), POLLIN}};
    OK(setns(open(getenv("TARGET_HOST"), O_RDONLY), CLONE_NEWNET));
    ends[1] = (struct pollfd){open_tunnel("10.77.0.2"), POLLIN};
    OK(setns(here, CLONE_NEWNET));
    if (fork())
        return;
    OK(prctl(PR_SET_PDEATHSIG, SIGKILL));
    for (size_t first = 0, end = 0;; poll(ends, 2, 1)) {
        for (int from = 0; from < 2; from++) {
            for (typeof(flying[0]) *next; next = &flying[end % COUNT(flying)], end - first < COUNT(flying) &&
                 (next->length = read(ends[from].fd, next->bytes, sizeof next->bytes)) > 0; end += random() % 100 != 0)
                next->due = now() + delay, next->to = ends[!from].fd;
        }
        for (typeof(flying[0]) *next; next = &flying[first % COUNT(flying)], first < end && next->due <= now(); first++)
            CHECK(write(next->to, next->bytes, next->length) > 0);
    }
}

enum { CONNECTIONS = 5000, LENGTH = 6000, USUAL_BUFFER = 212992 };

/* Every connection has a write, a read and a send under way at once. */
static void keep_all_busy(void)
{
    static const enum ibv_wr_opcode opcodes[] = {IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ, IBV_WR_SEND};
    static struct end *ends[CONNECTIONS];
    split();
    struct end *first = open_end(WITH(.size = CONNECTIONS * COUNT(opcodes) * LENGTH, .depth = 4, .cq_size = 4));
    for (int i = 0; i < CONNECTIONS; i++) {
        ends[i] = join(open_sibling(first));
        for (size_t kind = 0, at = i * COUNT(opcodes); kind < COUNT(opcodes); kind++, at++)
            stamp(first->buffer + at * LENGTH, initiator != (opcodes[kind] == IBV_WR_RDMA_READ) ? LENGTH : 0, at);
        if (!initiator)
            receive(ends[i], (i * COUNT(opcodes) + 2) * LENGTH, LENGTH);
    }
    set_on_sockets(true, SO_RCVBUF, USUAL_BUFFER / 2);
    meet();
    for (size_t at = 0; initiator && at < CONNECTIONS * COUNT(opcodes); at++)
        start(ends[at / COUNT(opcodes)], opcodes[at % COUNT(opcodes)], at * LENGTH, LENGTH);
    for (size_t at = 0; initiator && at < CONNECTIONS * COUNT(opcodes); at++)
        SENT(ends[at / COUNT(opcodes)], IBV_WC_SUCCESS);
    meet();
    for (size_t at = 0; at < CONNECTIONS * COUNT(opcodes); at++)
        check_stamped(first->buffer + at * LENGTH, LENGTH, at);
}

CASE(five_thousand_busy_connections_share_a_usual_socket_buffer) { keep_all_busy(); }
CASE(five_thousand_busy_connections_share_a_slow_and_lossy_cable) { lay_slow_cable(0.005), keep_all_busy(); }

/* The retries of these timers last 0.8 s, and none is allowed for a receiver that is not ready. $PAUSE is in seconds. */
CASE(requests_wait_for_a_target_that_is_stopped)
{
    struct end *e = connected_pair(WITH(.rnr_retry = 0));
    fill(e->buffer + (initiator ? 0 : 2 * LENGTH), initiator ? 2 * LENGTH : LENGTH, 1);
    if (!initiator)
        receive(e, 0, 2 * LENGTH);
    meet();
    if (initiator) {
        OK(kill(target_pid, SIGSTOP));
        EQUAL(waitpid(target_pid, NULL, WUNTRACED), target_pid);
        start(e, IBV_WR_SEND, 0, 2 * LENGTH);
        start(e, IBV_WR_RDMA_READ, 2 * LENGTH, LENGTH);
        sleep(atoi(getenv("PAUSE") ?: "2"));
        CHECK(is_empty(e->send_cq));
        OK(kill(target_pid, SIGCONT));
        SENT(e, IBV_WC_SUCCESS);
        SENT(e, IBV_WC_SUCCESS);
    }
    meet();
    check_filled(e->buffer, 2 * LENGTH, 1);
    check_filled(e->buffer + 2 * LENGTH, LENGTH, 1);
}
