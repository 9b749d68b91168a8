#include "fabric_rig.h"

#include <netinet/in.h>

struct fi_info *hints_for(struct shape shape)
{
    struct fi_info *hints = fi_allocinfo();
    hints->fabric_attr->prov_name = strdup("softfabric");
    hints->ep_attr->type = shape.connected ? FI_EP_MSG : FI_EP_RDM;
    hints->caps = FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC | shape.more_caps;
    hints->domain_attr->mr_mode = FI_MR_PROV_KEY | FI_MR_ALLOCATED | (shape.offsets ? 0 : FI_MR_VIRT_ADDR);
    if (shape.own_keys)
        hints->domain_attr->mr_mode = 0;
    if (shape.datagram)
        hints->ep_attr->type = FI_EP_DGRAM, hints->caps = FI_MSG;
    return hints;
}

struct node open_fabric(struct shape shape)
{
    struct node node = {0};
    struct fi_info *hints = hints_for(shape);
    OK(fi_getinfo(VERSION, NULL, shape.every_address ? "0" : NULL, shape.every_address ? FI_SOURCE : 0, hints, &node.info));
    fi_freeinfo(hints);
    OK(fi_fabric(node.info->fabric_attr, &node.fabric, NULL));
    OK(fi_eq_open(node.fabric, &(struct fi_eq_attr){.wait_obj = FI_WAIT_UNSPEC, .flags = FI_WRITE}, &node.eq, NULL));
    return node;
}

void open_endpoint(struct node *node, struct fi_info *info, struct shape shape)
{
    struct fi_cq_attr attributes = {
        .format = shape.format ?: FI_CQ_FORMAT_TAGGED, .wait_obj = shape.wait, .wait_cond = shape.condition,
    };
    OK(fi_domain(node->fabric, info, &node->domain, NULL));
    OK(fi_cq_open(node->domain, &attributes, &node->cq, NULL));
    OK(fi_endpoint(node->domain, info, &node->ep, node));
    OK(fi_ep_bind(node->ep, &node->cq->fid, FI_TRANSMIT | FI_RECV | shape.bind_flags));
    if (!shape.connected)
        OK(fi_av_open(node->domain, &(struct fi_av_attr){0}, &node->av, NULL));
    OK(fi_ep_bind(node->ep, shape.connected ? &node->eq->fid : &node->av->fid, 0));
    if (shape.before_enable)
        shape.before_enable(node);
    OK(fi_enable(node->ep));
}

struct node open_node(struct shape shape)
{
    struct node node = open_fabric(shape);
    open_endpoint(&node, node.info, shape);
    return node;
}

void close_node(struct node *node)
{
    OK(fi_close(&node->ep->fid));
    OK(fi_close(&node->cq->fid));
    if (node->av)
        OK(fi_close(&node->av->fid));
    OK(fi_close(&node->domain->fid));
    OK(fi_close(&node->eq->fid));
    OK(fi_close(&node->fabric->fid));
    fi_freeinfo(node->info);
}

fi_addr_t introduce(struct node *node, struct node *other)
{
    struct sockaddr_in name;
    fi_addr_t address;
    OK(fi_getname(&other->ep->fid, &name, &(size_t){sizeof name}));
    EQUAL(fi_av_insert(node->av, &name, 1, &address, 0, NULL), 1);
    return address;
}

struct fid_pep *listen_in_target(struct node *node, void *name, size_t size)
{
    struct fid_pep *pep = NULL;
    if (initiator) {
        hear(name, size);
        return NULL;
    }
    OK(fi_passive_ep(node->fabric, node->info, &pep, NULL));
    OK(fi_pep_bind(pep, &node->eq->fid, 0));
    OK(fi_listen(pep));
    OK(fi_getname(&pep->fid, name, &size));
    tell(name, size);
    return pep;
}

size_t expect_event(struct node *node, uint32_t kind, struct fi_eq_cm_entry *entry, size_t size)
{
    uint32_t got;
    ssize_t length = fi_eq_sread(node->eq, &got, entry, size, 20000, 0);
    if (length < 0)
        FAIL("no event of kind %u: %s", kind, fi_strerror(-length));
    EQUAL(got, kind);
    return length - sizeof *entry;
}

struct node pair(struct shape shape)
{
    struct sockaddr_in name;
    struct fi_eq_cm_entry entry;
    split();
    struct node node = open_fabric(shape);
    if (!shape.connected) {
        open_endpoint(&node, node.info, shape);
        OK(fi_getname(&node.ep->fid, &name, &(size_t){sizeof name}));
        tell(&name, sizeof name);
        hear(&name, sizeof name);
        EQUAL(fi_av_insert(node.av, &name, 1, &node.peer, 0, NULL), 1);
        return node;
    }
    struct fid_pep *pep = listen_in_target(&node, &name, sizeof name);
    if (initiator) {
        open_endpoint(&node, node.info, shape);
        OK(fi_connect(node.ep, &name, NULL, 0));
    } else {
        expect_event(&node, FI_CONNREQ, &entry, sizeof entry);
        open_endpoint(&node, entry.info, shape);
        OK(fi_accept(node.ep, NULL, 0));
        OK(fi_close(&pep->fid));
    }
    expect_event(&node, FI_CONNECTED, &entry, sizeof entry);
    return node;
}

struct remote expose(struct node *node, void *buffer, size_t length, uint64_t access)
{
    struct remote remote;
    struct fid_mr *mr;
    if (initiator) {
        hear(&remote, sizeof remote);
        return remote;
    }
    static uint64_t key = 0xabcd000000000000;
    OK(fi_mr_reg(node->domain, buffer, length, access, 0, key++, 0, &mr, NULL));
    remote = (struct remote){node->info->domain_attr->mr_mode & FI_MR_VIRT_ADDR ? (uintptr_t)buffer : 0, fi_mr_key(mr)};
    tell(&remote, sizeof remote);
    return remote;
}

bool poll_entry(struct node *node, struct fi_cq_err_entry *entry)
{
    *entry = (struct fi_cq_err_entry){0};
    ssize_t count = fi_cq_read(node->cq, entry, 1);
    if (count == -FI_EAVAIL) {
        count = fi_cq_readerr(node->cq, entry, 0);
        CHECK(entry->err > 0);
    }
    CHECK(count == 1 || count == -FI_EAGAIN);
    return count == 1;
}

struct fi_cq_err_entry next_entry(struct node *node)
{
    struct fi_cq_err_entry entry;
    for (double deadline = now() + 20; !poll_entry(node, &entry); sched_yield())
        CHECK(now() < deadline);
    return entry;
}

struct fi_cq_err_entry expect(struct node *node, uintptr_t context, uint64_t flags, int error)
{
    struct fi_cq_err_entry entry = next_entry(node);
    EQUAL(entry.err, error);
    EQUAL((uintptr_t)entry.op_context, context);
    EQUAL(entry.flags, flags);
    return entry;
}

void expect_nothing(struct node *node)
{
    struct fi_cq_err_entry entry;
    if (poll_entry(node, &entry))
        FAIL("a completion for context %p, with flags %#lx and error %d", entry.op_context, entry.flags, entry.err);
}

void drain(struct node *node)
{
    const uint64_t tag = 0xd7a1d7a1d7a1d7a1;
    struct fi_msg_tagged last = {.addr = node->peer, .tag = tag, .context = CONTEXT(tag)};
    OK(fi_trecvmsg(node->ep, &last, FI_COMPLETION));
    POST(fi_tinject(node->ep, NULL, 0, node->peer, tag));
    expect(node, tag, FI_TAGGED | FI_RECV, 0);
    meet();
}

static uint8_t byte_at(size_t index, unsigned salt)
{
    return (index * 31 + (index >> 8) + (index >> 16) + salt * 7) % 233;
}

uint8_t *guards(size_t length)
{
    uint8_t *bytes = malloc(length + 16);
    CHECK(bytes);
    return memset(bytes, GUARD, length + 16);
}

uint8_t *pattern(size_t length, unsigned salt)
{
    uint8_t *bytes = guards(length);
    for (size_t i = 0; i < length; i++)
        bytes[i] = byte_at(i, salt);
    return bytes;
}

void check_pattern(const uint8_t *bytes, size_t length, unsigned salt)
{
    for (size_t i = 0; i < length; i++)
        if (bytes[i] != byte_at(i, salt))
            FAIL("byte %zu of %zu is %#x, not %#x", i, length, bytes[i], byte_at(i, salt));
}

void check_guards(const uint8_t *bytes, size_t length)
{
    for (size_t i = 0; i < length; i++)
        if (bytes[i] != GUARD)
            FAIL("guard byte %zu is %#x", i, bytes[i]);
}
