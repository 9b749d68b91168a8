/* libfabric's control path: hints, addresses, connections, events, and what is refused. */
#include "fabric_rig.h"

#include <arpa/inet.h>
#include <malloc.h>
#include <signal.h>
#include <sys/wait.h>

#define ASK(change, expected) \
    do { \
        struct fi_info *hints = hints_for((struct shape){0}); \
        change; \
        EQUAL(fi_getinfo(VERSION, NULL, NULL, 0, hints, &info), expected); \
        fi_freeinfo(hints); \
    } while (0)

CASE(hints_are_honoured)
{
    struct fi_info *info;
    ASK(hints->caps |= FI_COLLECTIVE, -FI_ENODATA);
    ASK(hints->caps |= FI_HMEM, -FI_ENODATA);
    ASK(hints->ep_attr->type = FI_EP_DGRAM, -FI_ENODATA);
    ASK(hints->ep_attr->tx_ctx_cnt = 257, -FI_ENODATA);
    ASK(hints->tx_attr->inject_size = 4097, -FI_ENODATA);
    ASK(hints->tx_attr->msg_order = FI_ORDER_STRICT, -FI_ENODATA);
    ASK(hints->tx_attr->op_flags = FI_COMMIT_COMPLETE, -FI_ENODATA);
    ASK(hints->domain_attr->name = strdup("other"), -FI_ENODATA);
    ASK(hints->addr_format = FI_ADDR_STR, -FI_ENODATA);

    ASK((hints->caps = FI_TAGGED | FI_SEND, hints->domain_attr->threading = FI_THREAD_DOMAIN), 0);
    EQUAL(info->caps & (FI_MSG | FI_TAGGED | FI_RMA | FI_SEND | FI_RECV | FI_DIRECTED_RECV), FI_TAGGED | FI_SEND);
    CHECK(!info->next && !info->mode && !info->domain_attr->mr_mode && info->domain_attr->threading == FI_THREAD_DOMAIN);
    ASK((hints->caps = 0, hints->domain_attr->mr_mode = 0), 0);
    EQUAL(info->caps & (FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC | FI_RMA_EVENT), FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC);
    EQUAL(info->domain_attr->mr_mode, 0);
    ASK(hints->domain_attr->mr_mode |= FI_MR_LOCAL | FI_MR_ENDPOINT, 0);
    EQUAL(info->domain_attr->mr_mode, FI_MR_PROV_KEY | FI_MR_ALLOCATED | FI_MR_VIRT_ADDR);
    EQUAL(info->domain_attr->av_type, FI_AV_UNSPEC);
    EQUAL(info->domain_attr->data_progress, FI_PROGRESS_AUTO);

    struct fi_info *hints = hints_for((struct shape){0});
    OK(fi_getinfo(VERSION, "127.0.0.1", "4711", 0, hints, &info));
    EQUAL(((struct sockaddr_in *)info->dest_addr)->sin_port, htons(4711));
    OK(fi_getinfo(VERSION, "127.0.0.1", "4712", FI_SOURCE, hints, &info));
    struct node node = open_fabric((struct shape){0});
    struct sockaddr_in name;
    open_endpoint(&node, fi_dupinfo(info), (struct shape){0});
    OK(fi_getname(&node.ep->fid, &name, &(size_t){sizeof name}));
    CHECK(!info->dest_addr && name.sin_port == htons(4712) && name.sin_addr.s_addr == htonl(INADDR_LOOPBACK));
}

static void check_address(struct node *node, fi_addr_t address, const char *expected)
{
    struct sockaddr_in6 name;
    char text[64];
    OK(fi_av_lookup(node->av, address, &name, &(size_t){sizeof name}));
    size_t length = sizeof text;
    OK(strcmp(fi_av_straddr(node->av, &name, text, &length), expected));
    EQUAL(length, strlen(expected) + 1);
}

CASE(an_address_vector_keeps_what_it_is_given)
{
    struct node node = open_node((struct shape){0});
    struct sockaddr_in names[3];
    fi_addr_t addresses[4];
    int statuses[3];
    for (int i = 0; i < 3; i++)
        names[i] = (struct sockaddr_in){AF_INET, htons(i == 1 ? 0 : 10 + i), {htonl(INADDR_LOOPBACK)}};
    EQUAL(fi_av_insert(node.av, names, 3, addresses, FI_SYNC_ERR, statuses), 2);
    CHECK(addresses[0] == 0 && addresses[1] == FI_ADDR_NOTAVAIL && addresses[2] == 1);
    CHECK(!statuses[0] && statuses[1] == FI_EINVAL && !statuses[2]);
    stderr_names("needs a host and a port");
    check_address(&node, 1, "fi_sockaddr_in://127.0.0.1:12");

    OK(fi_av_remove(node.av, addresses, 1, 0));
    EQUAL(fi_inject(node.ep, NULL, 0, 0), -FI_EINVAL);
    stderr_names("has no address 0x0");
    EQUAL(fi_av_insertsvc(node.av, "::1", "80", addresses, 0, NULL), 1);
    EQUAL(addresses[0], 0);
    check_address(&node, 0, "fi_sockaddr_in6://[::1]:80");
    EQUAL(fi_av_insertsym(node.av, "127.0.0.9", 2, "500", 2, addresses, 0, NULL), 4);
    check_address(&node, addresses[1], "fi_sockaddr_in://127.0.0.9:501");
    check_address(&node, addresses[2], "fi_sockaddr_in://127.0.0.10:500");
}

CASE(calls_out_of_order_or_out_of_bounds_are_refused_with_a_reason)
{
    static char big[4097];
    struct node node = open_node((struct shape){0}), other = open_node((struct shape){0});
    fi_addr_t self = introduce(&node, &node);
    struct iovec five[] = {{big, 1}, {big, 1}, {big, 1}, {big, 1}, {big, 1}};
    struct fid_ep *ep;
    struct fid_mr *mr;
    REFUSES(fi_inject(node.ep, big, sizeof big, self), FI_EMSGSIZE, "4097 bytes, above the limit of 4096");
    REFUSES(fi_send(node.ep, big, node.info->ep_attr->max_msg_size + 1, NULL, self, NULL), FI_EMSGSIZE, "the transfer");
    REFUSES(fi_sendv(node.ep, five, NULL, 5, self, NULL), FI_EINVAL, "iov_limit");
    REFUSES(fi_send(node.ep, NULL, 1, NULL, self, NULL), FI_EINVAL, "a buffer is NULL");
    REFUSES(fi_sendmsg(node.ep, &(struct fi_msg){0}, FI_TRIGGER), FI_EBADFLAGS, "flags 0x100000");
    REFUSES(fi_cq_sread(node.cq, big, 1, NULL, -1), FI_ENOSYS, "FI_WAIT_NONE");
    REFUSES(fi_mr_reg(node.domain, (void *)4096, 1, FI_REMOTE_READ, 0, 0, 0, &mr, NULL), FI_EFAULT, "nothing is mapped");
    REFUSES(fi_join(node.ep, big, 0, NULL, NULL), FI_ENOSYS, "multicast");
    REFUSES(fi_close(&node.cq->fid), FI_EBUSY, "completion queue is still used");
    REFUSES(fi_close(&node.domain->fid), FI_EBUSY, "domain is still used");
    REFUSES(fi_close(&node.fabric->fid), FI_EBUSY, "fabric is still used");

    node.info->caps = node.info->tx_attr->caps = node.info->rx_attr->caps = FI_MSG | FI_SEND;
    OK(fi_endpoint(node.domain, node.info, &ep, NULL));
    REFUSES(fi_inject(ep, big, 1, self), FI_EOPBADSTATE, "call fi_enable");
    REFUSES(fi_enable(ep), FI_ENOCQ, "bind a completion queue");
    REFUSES(fi_ep_bind(ep, &other.cq->fid, FI_TRANSMIT), FI_EDOMAIN, "another domain");
    OK(fi_ep_bind(ep, &node.cq->fid, FI_TRANSMIT));
    REFUSES(fi_enable(ep), FI_ENOAV, "bind an address vector");
    OK(fi_ep_bind(ep, &node.av->fid, 0) | fi_enable(ep));
    REFUSES(fi_tinject(ep, big, 1, self, 0), FI_EOPNOTSUPP, "without FI_TAGGED");
    EQUAL(fi_atomicvalid(ep, FI_UINT8, FI_SUM, &(size_t){0}), -FI_EOPNOTSUPP);
    OK(fi_close(&ep->fid));

    for (size_t i = 0; i < node.info->rx_attr->size; i++)
        OK(fi_recv(node.ep, big, 1, NULL, 0, NULL));
    EQUAL(fi_recv(node.ep, big, 1, NULL, 0, NULL), -FI_EAGAIN);
    expect_nothing(&node);
    close_node(&node);
}

static const struct shape connected = {.connected = true};

CASE(a_connection_carries_data_both_ways_and_shuts_down)
{
    struct sockaddr_in name, peer;
    struct fi_eq_cm_entry *entry = malloc(200);
    size_t most;
    split();
    struct node node = open_fabric(connected);
    struct fid_pep *pep = listen_in_target(&node, &name, sizeof name);
    if (initiator) {
        open_endpoint(&node, node.info, connected);
        OK(fi_getopt(&node.ep->fid, FI_OPT_ENDPOINT, FI_OPT_CM_DATA_SIZE, &most, &(size_t){sizeof most}));
        REFUSES(fi_inject(node.ep, NULL, 0, 0), FI_ENOTCONN, "not connected");
        /* What does not fit is dropped. */
        OK(fi_connect(node.ep, &name, pattern(most + 300, 1), most + 300));
        EQUAL(expect_event(&node, FI_CONNECTED, entry, 200), 5);
        check_pattern(entry->data, 5, 2);
        OK(fi_getpeer(node.ep, &peer, &(size_t){sizeof peer}));
        OK(memcmp(&peer, &name, sizeof name));
    } else {
        OK(fi_getopt(&pep->fid, FI_OPT_ENDPOINT, FI_OPT_CM_DATA_SIZE, &most, &(size_t){sizeof most}));
        EQUAL(expect_event(&node, FI_CONNREQ, entry, 200), most);
        CHECK(entry->fid == &pep->fid);
        check_pattern(entry->data, most, 1);
        open_endpoint(&node, entry->info, connected);
        fi_freeinfo(entry->info);
        OK(fi_accept(node.ep, pattern(5, 2), 5));
        expect_event(&node, FI_CONNECTED, entry, 200);
        OK(fi_close(&pep->fid));
    }
    CHECK(entry->fid == &node.ep->fid);
    OK(fi_recv(node.ep, NULL, 0, NULL, 0, CONTEXT(1)));
    OK(fi_recv(node.ep, NULL, 0, NULL, 0, CONTEXT(2)));
    meet();
    if (initiator)
        OK(fi_inject(node.ep, NULL, 0, 0) | fi_shutdown(node.ep, 0));
    expect_event(&node, FI_SHUTDOWN, entry, 200);
    expect(&node, 1, FI_MSG | FI_RECV, initiator ? FI_ECANCELED : 0);
    expect(&node, 2, FI_MSG | FI_RECV, FI_ECANCELED);
    close_node(&node);
}

CASE(a_reject_carries_its_data)
{
    struct sockaddr_in name;
    struct fi_eq_cm_entry entry;
    struct fi_eq_err_entry failure = {0};
    uint32_t kind;
    split();
    struct node node = open_fabric(connected);
    struct fid_pep *pep = listen_in_target(&node, &name, sizeof name);
    if (!initiator) {
        expect_event(&node, FI_CONNREQ, &entry, sizeof entry);
        OK(fi_reject(pep, entry.info->handle, "busy", 5));
        return;
    }
    open_endpoint(&node, node.info, connected);
    OK(fi_connect(node.ep, &name, NULL, 0));
    EQUAL(fi_eq_sread(node.eq, &kind, &entry, sizeof entry, 20000, 0), -FI_EAVAIL);
    EQUAL(fi_eq_readerr(node.eq, &failure, 0), sizeof failure);
    CHECK(failure.err == FI_ECONNREFUSED && failure.fid == &node.ep->fid && failure.context == &node);
    CHECK(failure.err_data_size == 5 && !strcmp(failure.err_data, "busy"));
    CHECK(strstr(fi_eq_strerror(node.eq, failure.prov_errno, NULL, NULL, 0), "refused"));
    stderr_names("RDMA_CM_EVENT_REJECTED");
}

CASE(a_send_to_nobody_fails)
{
    struct node node = open_node((struct shape){0}), gone = open_node((struct shape){0});
    fi_addr_t nobody = introduce(&node, &gone);
    close_node(&gone);
    OK(fi_send(node.ep, NULL, 0, NULL, nobody, CONTEXT(1)));
    expect(&node, 1, FI_MSG | FI_SEND, FI_ECONNREFUSED);
    OK(fi_inject(node.ep, NULL, 0, nobody));
    expect(&node, 0, FI_MSG | FI_SEND, FI_ECONNREFUSED);
    stderr_names("nobody listens");
}

CASE(the_death_of_a_peer_fails_what_waits_for_it)
{
    static char message[100000];
    struct node node = pair((struct shape){0});
    drain(&node);
    OK(fi_inject(node.ep, "short", 6, node.peer));
    OK(fi_send(node.ep, message, sizeof message, NULL, node.peer, CONTEXT(1)));
    drain(&node);
    if (!initiator)
        raise(SIGKILL);
    EQUAL(waitpid(target_pid, NULL, 0), target_pid);
    (target_pid = 0, peer_socket = -1);
    expect(&node, 1, FI_MSG | FI_SEND, FI_ECONNRESET);
    /* What had arrived whole is still there. */
    OK(fi_recv(node.ep, message, sizeof message, NULL, 0, CONTEXT(2)));
    expect(&node, 2, FI_MSG | FI_RECV, 0);
    OK(strcmp(message, "short"));
    OK(fi_recv(node.ep, message, sizeof message, NULL, 0, CONTEXT(3)));
    expect(&node, 3, FI_MSG | FI_RECV, FI_ECONNRESET);
    close_node(&node);
}

CASE(an_event_queue_returns_what_is_written_to_it)
{
    struct node node = open_fabric(connected);
    struct fi_eq_entry written = {.context = CONTEXT(1), .data = 2}, got;
    uint32_t kind;
    EQUAL(fi_eq_sread(node.eq, &kind, &got, sizeof got, 10, 0), -FI_EAGAIN);
    EQUAL(fi_eq_write(node.eq, FI_NOTIFY, &written, sizeof written, 0), sizeof written);
    EQUAL(fi_eq_read(node.eq, &kind, &got, sizeof got - 1, 0), -FI_ETOOSMALL);
    EQUAL(fi_eq_read(node.eq, &kind, &got, sizeof got, FI_PEEK), sizeof got);
    EQUAL(fi_eq_read(node.eq, &kind, &got, sizeof got, 0), sizeof got);
    CHECK(kind == FI_NOTIFY && !memcmp(&got, &written, sizeof got));
    EQUAL(fi_eq_read(node.eq, &kind, &got, sizeof got, 0), -FI_EAGAIN);
}

/* Programs unload libraries straight after a close. The descriptors are the last thing that a thread lets go of. */
CASE(closing_a_domain_or_a_listener_leaves_nothing_running)
{
    struct node node = open_fabric(connected);
    struct fid_pep *pep;
    /* The first domain keeps the process on the fabric meanwhile. */
    OK(fi_domain(node.fabric, node.info, &node.domain, NULL));
    int descriptors = open_descriptors();
    for (int round = 0; round < 100; round++) {
        struct fid_domain *domain;
        OK(fi_domain(node.fabric, node.info, &domain, NULL));
        OK(fi_close(&domain->fid));
        EQUAL(open_descriptors(), descriptors);
        OK(fi_passive_ep(node.fabric, node.info, &pep, NULL));
        OK(fi_pep_bind(pep, &node.eq->fid, 0));
        OK(fi_listen(pep));
        OK(fi_close(&pep->fid));
        EQUAL(open_descriptors(), descriptors);
    }
}

static long status_field(const char *name)
{
    char line[256];
    long value = -1;
    FILE *file = fopen("/proc/self/status", "r");
    while (fgets(line, sizeof line, file))
        if (!strncmp(line, name, strlen(name)))
            value = atol(line + strlen(name));
    fclose(file);
    return value;
}

CASE(ten_thousand_fabrics_and_domains_leave_nothing_behind)
{
    struct node node = open_node((struct shape){0});
    long heap = 0, mapped = 0, threads = status_field("Threads:"), descriptors = open_descriptors();
    for (int round = 0; round < 11000; round++) {
        struct fid_fabric *fabric;
        struct fid_domain *domain;
        /* By then the device has begun to reuse the numbers of closed objects. */
        if (round == 1000)
            heap = mallinfo2().uordblks, mapped = status_field("VmSize:");
        OK(fi_fabric(node.info->fabric_attr, &fabric, NULL));
        OK(fi_domain(fabric, node.info, &domain, NULL));
        OK(fi_close(&domain->fid));
        OK(fi_close(&fabric->fid));
    }
    heap = mallinfo2().uordblks - heap, mapped = status_field("VmSize:") - mapped;
    if (heap > 40000 || mapped > 2000)
        FAIL("the heap grew by %ld bytes, and mapped memory by %ld KiB", heap, mapped);
    EQUAL(open_descriptors(), descriptors);
    WAIT_UNTIL(status_field("Threads:") <= threads);
}

static struct fi_info *reserve_address(struct node *node, struct fid_pep **pep, struct sockaddr_in *name)
{
    struct fi_info *hints = hints_for(connected), *info;
    OK(fi_passive_ep(node->fabric, node->info, pep, NULL));
    OK(fi_getname(&(*pep)->fid, name, &(size_t){sizeof *name}));
    hints->handle = &(*pep)->fid;
    OK(fi_getinfo(VERSION, NULL, NULL, 0, hints, &info));
    CHECK(info->handle == hints->handle && !memcmp(info->src_addr, name, sizeof *name));
    return info;
}

CASE(an_endpoint_inherits_a_reserved_address_and_its_domains_event_queue)
{
    struct sockaddr_in name, reserved, peer;
    struct fi_eq_cm_entry entry;
    struct fid_pep *reserver = NULL;
    split();
    struct node node = open_fabric(connected);
    listen_in_target(&node, &name, sizeof name);
    if (!initiator)
        expect_event(&node, FI_CONNREQ, &entry, sizeof entry);
    struct fi_info *info = initiator ? reserve_address(&node, &reserver, &reserved) : entry.info;
    OK(fi_domain(node.fabric, info, &node.domain, NULL));
    OK(fi_domain_bind(node.domain, &node.eq->fid, 0));
    OK(fi_cq_open(node.domain, &(struct fi_cq_attr){0}, &node.cq, NULL));
    OK(fi_endpoint(node.domain, info, &node.ep, NULL));
    OK(fi_ep_bind(node.ep, &node.cq->fid, FI_TRANSMIT | FI_RECV));
    if (initiator)
        OK(fi_close(&reserver->fid));
    OK(initiator ? fi_connect(node.ep, &name, NULL, 0) : fi_accept(node.ep, NULL, 0));
    expect_event(&node, FI_CONNECTED, &entry, sizeof entry);
    CHECK(entry.fid == &node.ep->fid);
    if (initiator) {
        tell(&reserved, sizeof reserved);
    } else {
        hear(&reserved, sizeof reserved);
        OK(fi_getpeer(node.ep, &peer, &(size_t){sizeof peer}));
        OK(memcmp(&peer, &reserved, sizeof peer));
    }
    meet();
    if (initiator)
        close_node(&node);
    meet();
}

/* Newer headers call the slots that they add without looking at the table's size. */
CASE(a_slot_that_a_newer_libfabric_adds_says_that_it_is_absent)
{
    struct node node = open_node((struct shape){0});
    struct fid_cntr *counter;
    OK(fi_cntr_open(node.domain, &(struct fi_cntr_attr){0}, &counter, NULL));
    size_t *tables[] = {
        &node.cq->ops->size, &node.ep->ops->size, &counter->ops->size, &node.av->ops->size, &node.domain->ops->size,
    };
    for (size_t i = 0; i < COUNT(tables); i++)
        for (int slot = 0; slot < 4; slot++)
            EQUAL(((int (**)(void))((char *)tables[i] + *tables[i]))[slot](), -FI_ENOSYS);
    stderr_names("a newer libfabric");
}

CASE(endpoints_talk_over_ipv6)
{
    struct node node = open_fabric((struct shape){0});
    struct fi_info *info;
    struct sockaddr_in6 name;
    uint8_t *in = guards(10000);
    OK(fi_getinfo(VERSION, "::1", NULL, FI_SOURCE, hints_for((struct shape){0}), &info));
    EQUAL(info->addr_format, FI_SOCKADDR_IN6);
    struct node other = node;
    open_endpoint(&node, info, (struct shape){0});
    open_endpoint(&other, info, (struct shape){0});
    OK(fi_getname(&other.ep->fid, &name, &(size_t){sizeof name}));
    CHECK(name.sin6_family == AF_INET6 && IN6_IS_ADDR_LOOPBACK(&name.sin6_addr));
    EQUAL(fi_av_insert(node.av, &name, 1, &node.peer, 0, NULL), 1);
    OK(fi_send(node.ep, pattern(10000, 1), 10000, NULL, node.peer, CONTEXT(1)));
    OK(fi_recv(other.ep, in, 10000, NULL, 0, CONTEXT(2)));
    expect(&other, 2, FI_MSG | FI_RECV, 0);
    expect(&node, 1, FI_MSG | FI_SEND, 0);
    check_pattern(in, 10000, 1);
}

CASE(an_address_vector_keeps_scopes_and_mapped_addresses)
{
    struct node node = open_node((struct shape){0});
    struct sockaddr_in own;
    OK(fi_getname(&node.ep->fid, &own, &(size_t){sizeof own}));
    struct sockaddr_in6 names[] = {{AF_INET6, htons(80), 0, {.s6_addr = {0xfe, 0x80, [15] = 1}}, 7},
                                   {AF_INET6, own.sin_port, 0, {.s6_addr = {[10] = 0xff, 0xff}}}}, found;
    memcpy(names[1].sin6_addr.s6_addr + 12, &own.sin_addr, 4);
    fi_addr_t addresses[2];
    EQUAL(fi_av_insert(node.av, names, 2, addresses, 0, NULL), 2);
    for (int i = 0; i < 2; i++) {
        OK(fi_av_lookup(node.av, addresses[i], &found, &(size_t){sizeof found}));
        OK(memcmp(&found, names + i, sizeof found));
    }
    OK(fi_recv(node.ep, &found, sizeof found, NULL, addresses[1], CONTEXT(1)));
    OK(fi_inject(node.ep, "a", 1, addresses[1]));
    expect(&node, 1, FI_MSG | FI_RECV, 0);
}

CASE(either_family_of_ip_may_be_asked_for)
{
    enum { SOCKADDR_IP = 17 };
    struct fi_info *hints = hints_for((struct shape){0}), *info;
    hints->addr_format = SOCKADDR_IP;
    OK(fi_getinfo(VERSION, "::1", NULL, FI_SOURCE, hints, &info));
    EQUAL(info->addr_format, FI_SOCKADDR_IN6);
    OK(fi_getinfo(VERSION, "127.0.0.1", NULL, FI_SOURCE, hints, &info));
    EQUAL(info->addr_format, FI_SOCKADDR_IN);
}

CASE(an_asynchronous_address_vector_reports_each_failure_and_then_the_count)
{
    struct node node = open_node((struct shape){0});
    struct sockaddr_in names[] = {{AF_INET, htons(10), {htonl(INADDR_LOOPBACK)}}, {AF_INET}};
    struct fi_eq_err_entry failure = {0};
    struct fi_eq_entry done;
    struct fid_av *av;
    fi_addr_t addresses[2];
    uint32_t kind;
    OK(fi_av_open(node.domain, &(struct fi_av_attr){.flags = FI_EVENT}, &av, NULL));
    REFUSES(fi_av_insert(av, names, 2, addresses, 0, CONTEXT(1)), FI_ENOEQ, "bind an event queue");
    OK(fi_av_bind(av, &node.eq->fid, 0));
    OK(fi_av_insert(av, names, 2, addresses, 0, CONTEXT(1)));
    EQUAL(fi_eq_read(node.eq, &kind, &done, sizeof done, 0), -FI_EAVAIL);
    EQUAL(fi_eq_readerr(node.eq, &failure, 0), sizeof failure);
    CHECK(failure.fid == &av->fid && failure.context == CONTEXT(1) && failure.data == 1 && failure.err == FI_EINVAL);
    EQUAL(fi_eq_read(node.eq, &kind, &done, sizeof done, 0), sizeof done);
    CHECK(kind == FI_AV_COMPLETE && done.fid == &av->fid && done.context == CONTEXT(1) && done.data == 1);
    CHECK(addresses[0] == 0 && addresses[1] == FI_ADDR_NOTAVAIL);
    OK(fi_close(&av->fid));
    close_node(&node);
}

CASE(a_peers_next_request_comes_after_its_last_connection)
{
    struct sockaddr_in name;
    struct fi_eq_cm_entry entry;
    split();
    struct node node = open_fabric(connected);
    listen_in_target(&node, &name, sizeof name);
    OK(fi_domain(node.fabric, node.info, &node.domain, NULL));
    OK(fi_domain_bind(node.domain, &node.eq->fid, 0));
    OK(fi_cq_open(node.domain, &(struct fi_cq_attr){0}, &node.cq, NULL));
    for (int round = 0; round < 200; round++) {
        if (!initiator)
            expect_event(&node, FI_CONNREQ, &entry, sizeof entry);
        OK(fi_endpoint(node.domain, initiator ? node.info : entry.info, &node.ep, NULL));
        OK(fi_ep_bind(node.ep, &node.cq->fid, FI_TRANSMIT | FI_RECV));
        OK(initiator ? fi_connect(node.ep, &name, NULL, 0) : fi_accept(node.ep, NULL, 0));
        expect_event(&node, FI_CONNECTED, &entry, sizeof entry);
    }
    meet();
}
