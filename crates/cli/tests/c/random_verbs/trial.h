/* What the trials share. A trial prints one line: what it does, and then each result as a field `| name: values`. */
#pragma once

#include <errno.h>
#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define ONE_OF(...) ((const int[]){__VA_ARGS__}[below(COUNT(((const int[]){__VA_ARGS__})))])
/* For a call that is not the subject of the trial. */
#define NEED(condition) ((condition) ? (void)0 : give_up(#condition))

enum {
    QKEY = 0x1234,
    REMOTE_ACCESS = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC,
    FULL_ACCESS = IBV_ACCESS_LOCAL_WRITE | REMOTE_ACCESS | IBV_ACCESS_MW_BIND,
};

extern struct ibv_context *context;
extern struct ibv_device_attr device;
extern struct ibv_port_attr port;
/* Leads back to this port. */
extern struct ibv_ah_attr loopback;
extern unsigned settle_microseconds;

__attribute__((noreturn)) void give_up(const char *what);
uint32_t below(uint32_t limit);
void field(const char *name);
/* Prints `ok`, or the name of the errno. */
void show_errno(int number);
const char *type_name(enum ibv_qp_type);
const char *state_name(enum ibv_qp_state);
enum ibv_qp_state state_of(struct ibv_qp *);
/* Every attribute that any transition may need, and those that the one up to `state` does. */
struct ibv_qp_attr attributes(enum ibv_qp_state state, uint32_t peer);
int mask_for(enum ibv_qp_type, enum ibv_qp_state state);
/* Gives the device time for what no completion announces. */
void settle(void);

void try_requests(void);
void try_calls(void);
void try_ids(void);
/* Returns once the ids of all trials have been destroyed. */
void wait_for_clearing(void);
