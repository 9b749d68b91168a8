/* An endpoint of the libfabric provider with all that it needs, and checks on its completions. */
#pragma once

#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_tagged.h>
#include <sched.h>

#include "runner.h"

#define VERSION FI_VERSION(FI_MAJOR_VERSION, FI_MINOR_VERSION)
#define CONTEXT(number) ((void *)(uintptr_t)(number))
#define GUARD 0xee
/* A call that may ask to be tried again. */
#define POST(call) \
    do { \
        ssize_t result_; \
        while ((result_ = (call)) == -FI_EAGAIN) \
            sched_yield(); \
        if (result_) \
            FAIL("%s: %s", #call, fi_strerror(-result_)); \
    } while (0)

#define REFUSES(call, code, words) \
    EQUAL(call, -code); \
    stderr_names(words)

struct node {
    struct fi_info *info;
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_eq *eq;
    struct fid_av *av;
    struct fid_cq *cq;
    struct fid_ep *ep;
    fi_addr_t peer;
};

/* Zero gives an RDM endpoint with every kind of transfer, virtual addresses, and tagged entries. */
struct shape {
    bool connected;
    bool offsets;
    /* No bit of mr_mode, so the program chooses keys. */
    bool own_keys;
    bool datagram;
    bool every_address;
    uint64_t more_caps;
    uint64_t bind_flags;
    enum fi_cq_format format;
    enum fi_wait_obj wait;
    enum fi_cq_wait_cond condition;
    void (*before_enable)(struct node *);
};

struct remote {
    uint64_t address, key;
};

struct fi_info *hints_for(struct shape shape);
/* The steps of `open_node`. The second takes its domain's and its endpoint's attributes from `info`. */
struct node open_fabric(struct shape shape);
void open_endpoint(struct node *node, struct fi_info *info, struct shape shape);
struct node open_node(struct shape shape);
void close_node(struct node *node);
/* Returns the address of `other` in the vector of `node`. */
fi_addr_t introduce(struct node *node, struct node *other);
/* Splits, and gives each process a node whose peer is the other's. */
struct node pair(struct shape shape);
/* Has the target listen, and tells the initiator where. Returns NULL in the initiator. */
struct fid_pep *listen_in_target(struct node *node, void *name, size_t size);
/* Returns the length of its data. */
size_t expect_event(struct node *node, uint32_t kind, struct fi_eq_cm_entry *entry, size_t size);

/* Registers the target's buffer, and tells the initiator. */
struct remote expose(struct node *node, void *buffer, size_t length, uint64_t access);

/* The next completion, failed or not. */
bool poll_entry(struct node *node, struct fi_cq_err_entry *entry);
struct fi_cq_err_entry next_entry(struct node *node);
struct fi_cq_err_entry expect(struct node *node, uintptr_t context, uint64_t flags, int error);
void expect_nothing(struct node *node);
/* Returns once the other process has all that this one has sent it. Both call it, with no completion due. */
void drain(struct node *node);

/* Bytes that depend on `salt`, followed by 16 guard bytes. */
uint8_t *pattern(size_t length, unsigned salt);
uint8_t *guards(size_t length);
void check_pattern(const uint8_t *bytes, size_t length, unsigned salt);
void check_guards(const uint8_t *bytes, size_t length);
