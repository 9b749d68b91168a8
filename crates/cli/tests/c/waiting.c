/* What a call waits for, and what ends the wait: a signal, the peer's answer, or an agent that is stopped or gone. */
#include <fcntl.h>
#include <netdb.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/time.h>

#include "ids.h"

static void do_nothing(int signal) {}

static Id *synchronous(enum rdma_port_space space)
{
    Id *id;
    OK(rdma_create_id(NULL, &id, NULL, space));
    return id;
}

static Id *routed_synchronously(void)
{
    Id *id = synchronous(RDMA_PS_TCP);
    OK(rdma_resolve_addr(id, NULL, address("127.0.0.1", PORT), 1000));
    OK(rdma_resolve_route(id, 1000));
    return with_qp(id);
}

CASE(a_signal_interrupts_a_synchronous_connect)
{
    listening(RDMA_PS_TCP);
    Id *id = routed_synchronously();
    OK(sigaction(SIGALRM, &(struct sigaction){.sa_handler = do_nothing}, NULL));
    OK(setitimer(ITIMER_REAL, &(struct itimerval){{0, 20000}, {0, 20000}}, NULL));
    FAILS(rdma_connect(id, NULL), EINTR);
}

CASE(a_name_that_does_not_resolve_gives_the_resolvers_code)
{
    struct rdma_addrinfo *found, numeric = {.ai_flags = RAI_NUMERICHOST};
    EQUAL(rdma_getaddrinfo("no number", "1", &numeric, &found), EAI_NONAME);
    EQUAL(rdma_getaddrinfo("127.0.0.1", "no service", &numeric, &found), EAI_SERVICE);
}

CASE(an_event_without_private_data_has_a_null_pointer)
{
    Id *listener = listening(RDMA_PS_TCP);
    connecting(RDMA_PS_TCP);
    struct rdma_cm_event *request = take(listener, EVENT(CONNECT_REQUEST));
    EQUAL(request->param.conn.private_data_len, 0);
    CHECK(!request->param.conn.private_data);
}

CASE(a_synchronous_listener_ends_before_the_ids_that_it_gave)
{
    Id *listener = synchronous(RDMA_PS_UDP), *server;
    OK(rdma_bind_addr(listener, address("127.0.0.1", PORT)));
    OK(rdma_listen(listener, 1));
    Id *client = connecting(RDMA_PS_UDP);
    OK(rdma_get_request(listener, &server));
    OK(rdma_accept(with_qp(server), NULL));
    expect(client, EVENT(ESTABLISHED));
    OK(rdma_destroy_id(listener));
}

CASE(a_reply_whose_handshake_has_failed_establishes_nothing)
{
    Id *listener = listening(RDMA_PS_TCP), *client = connecting(RDMA_PS_TCP), *server = accepted(listener);
    CHECK(is_readable(client->channel, 20000));
    OK(kill(the_agent(), SIGKILL));
    expect(server, EVENT(UNREACHABLE));
    expect_status(client, EVENT(CONNECT_ERROR), -ECONNABORTED);
    expect(client, EVENT(UNREACHABLE));
    stderr_names("the agent ended");
}

static bool stderr_is_empty(void) { return lseek(2, 0, SEEK_CUR) == 0; }

CASE(disconnected_waits_for_the_peers_program)
{
    Id *listener = listening(RDMA_PS_TCP);
    for (int destroys = 0; destroys < 2; destroys++) {
        Id *client = connecting(RDMA_PS_TCP), *server = accepted(listener);
        expect(client, EVENT(ESTABLISHED));
        expect(server, EVENT(ESTABLISHED));
        OK(rdma_disconnect(client));
        expect(server, EVENT(DISCONNECTED));
        WAIT_UNTIL(!stderr_is_empty());
        /* The agent answers this after whatever it had to say of the disconnect. */
        OK(rdma_bind_addr(new_id(RDMA_PS_TCP), address("127.0.0.1", 0)));
        CHECK(!is_readable(client->channel, 0));
        rdma_destroy_qp(server);
        OK(destroys ? rdma_destroy_id(server) : rdma_disconnect(server));
        expect_status(client, EVENT(DISCONNECTED), 0);
        if (!destroys)
            OK(rdma_destroy_id(server));
    }
    stderr_names("DISCONNECTED waits for 127.0.0.1:%d to call rdma_disconnect or destroy its id", PORT);
}

static struct ibv_xrcd *open_domain(int file, int flags)
{
    struct ibv_xrcd_init_attr attr = {IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, file, flags};
    return ibv_open_xrcd(rdma_get_devices(NULL)[0], &attr);
}

CASE(an_xrc_domain_exists_while_some_process_has_it_open)
{
    int file = open("domain", O_RDONLY | O_CREAT, 0600);
    REFUSED(open_domain(file, 0), EAGAIN);
    split();
    struct ibv_xrcd *domain = NULL;
    if (initiator)
        CHECK(domain = open_domain(file, O_CREAT | O_EXCL));
    meet();
    REFUSED(open_domain(file, O_CREAT | O_EXCL), EINVAL);
    if (!initiator)
        CHECK(domain = open_domain(file, 0));
    meet();
    if (initiator) {
        OK(ibv_close_xrcd(domain));
        REFUSED(open_domain(file, O_CREAT | O_EXCL), EINVAL);
    }
    meet();
    if (!initiator) {
        OK(ibv_close_xrcd(domain));
        CHECK(open_domain(file, O_CREAT | O_EXCL));
    }
}

CASE(a_stopped_agent_delays_no_call_for_long)
{
    Id *bound = new_id(RDMA_PS_TCP), *client = routed_synchronously(), *many[1000];
    for (size_t i = 0; i < COUNT(many); i++) {
        OK(rdma_create_id(bound->channel, &many[i], NULL, RDMA_PS_TCP));
        OK(rdma_resolve_addr(many[i], NULL, address("127.0.0.1", PORT + 1), 1000));
        OK(rdma_resolve_route(expect(bound, EVENT(ADDR_RESOLVED)), 1000));
        expect(bound, EVENT(ROUTE_RESOLVED));
    }
    int file = open(".", O_RDONLY), resume = stop_the_agent_of(getpid());
    split();
    if (!initiator) {
        close(resume);
        REFUSED(rdma_create_event_channel(), ETIMEDOUT);
        REFUSED(ibv_open_device(ibv_get_device_list(NULL)[0]), ETIMEDOUT);
        meet();
        return;
    }
    FAILS(rdma_bind_addr(bound, address("127.0.0.1", PORT)), ETIMEDOUT);
    FAILS(rdma_connect(client, NULL), ETIMEDOUT);
    REFUSED(open_domain(file, O_CREAT), ETIMEDOUT);
    /* These are more than the agent's socket holds, and none may be lost. */
    for (size_t i = 0; i < COUNT(many); i++)
        OK(rdma_connect(many[i], &(struct rdma_conn_param){.qp_num = 100 + i}));
    meet();
    close(resume);
    for (size_t i = 0; i < COUNT(many); i++)
        expect(bound, EVENT(REJECTED));
    OK(rdma_bind_addr(bound, address("127.0.0.1", PORT)));
    CHECK(open_domain(file, O_CREAT));
    stderr_names("rdma_bind_addr: the fabric's agent does not answer: it is probably stopped");
    stderr_names("ibv_open_device: the fabric's agent does not answer");
}

/* Starts processes that stay on the fabric, until one fails. Returns how many joined, with that one's errno. */
static int join_processes(int most)
{
    int ends[2], outcome = 0, count = 0;
    OK(pipe(ends));
    for (; count < most && !outcome; count += !outcome) {
        if (!fork()) {
            OK(prctl(PR_SET_PDEATHSIG, SIGKILL));
            outcome = rdma_create_event_channel() ? 0 : errno;
            EQUAL(write(ends[1], &outcome, sizeof outcome), sizeof outcome);
            pause();
        }
        EQUAL(read(ends[0], &outcome, sizeof outcome), sizeof outcome);
    }
    errno = outcome;
    return count;
}

CASE(an_agent_that_is_a_thread_raises_its_descriptor_limit)
{
    OK(unsetenv("SOFTFABRIC_AGENT"));
    OK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){64, 1024}));
    EQUAL(join_processes(40), 40);
}

CASE(an_agent_at_its_hard_limit_says_so)
{
    OK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){64, 64}));
    CHECK(join_processes(40) > 5);
    EQUAL(errno, ENFILE);
    stderr_names("used up its 64 descriptors");
}
