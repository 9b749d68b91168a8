/* The counters under /sys. */
#include <fcntl.h>

#include "rig.h"

static int open_counter(const char *name)
{
    char path[200];
    snprintf(path, sizeof path, "/sys/class/infiniband/soft0/ports/1/%s", name);
    int file = open(path, O_RDONLY);
    CHECK(file >= 0);
    return file;
}

static long value_in(int file)
{
    char text[32] = "";
    CHECK(pread(file, text, sizeof text - 1, 0) > 0);
    return atol(text);
}

static long counter(const char *name)
{
    int file = open_counter(name);
    long value = value_in(file);
    close(file);
    return value;
}

/* Two queue pairs of one process. The first is ready, and aimed at the second. */
static struct end *aimed(struct options options, struct end **target)
{
    struct end *e = open_end(options);
    *target = open_sibling(e);
    e->peer = (*target)->self;
    (*target)->peer = e->self;
    bring_up(e);
    return e;
}

CASE(an_open_file_stays_current_and_its_thread_ends_with_it)
{
    struct end *e = open_end(WITH());
    bring_up(e);
    int threads = running_threads(), file = open_counter("hw_counters/messages");
    for (int count = 0; count < 3; count++) {
        WAIT_UNTIL(value_in(file) == count);
        perform(e, IBV_WR_RDMA_WRITE, 0, 8);
        /* Opening it afresh puts a new file in its place. */
        WAIT_UNTIL(count != 1 || counter("hw_counters/messages") == 2);
    }
    close(file);
    WAIT_UNTIL(running_threads() == threads);
}

CASE(a_message_without_a_receive_is_counted)
{
    struct end *target, *e = aimed(WITH(.rnr_retry = 0), &target);
    bring_up(target);
    EQUAL(counter("hw_counters/out_of_buffer"), 0);
    start(e, IBV_WR_SEND, 0, 8);
    SENT(e, IBV_WC_RNR_RETRY_EXC_ERR);
    WAIT_UNTIL(counter("hw_counters/req_rnr_retries_exceeded") == 1);
    CHECK(counter("hw_counters/out_of_buffer") && counter("hw_counters/rnr_nak_retry_err"));
    EQUAL(counter("hw_counters/local_ack_timeout_err"), 0);
}

CASE(each_timeout_is_counted)
{
    struct end *target, *e = aimed(WITH(.timeout = 11, .retry_cnt = 2), &target);
    start(e, IBV_WR_SEND, 0, 8);
    SENT(e, IBV_WC_RETRY_EXC_ERR);
    WAIT_UNTIL(counter("hw_counters/req_transport_retries_exceeded") == 1);
    EQUAL(counter("hw_counters/local_ack_timeout_err"), 3);
}

CASE(a_refusal_is_counted_on_both_sides)
{
    struct end *target, *e = aimed(WITH(), &target);
    bring_up(target);
    e->peer.rkey ^= 1;
    start(e, IBV_WR_RDMA_WRITE, 0, 8);
    SENT(e, IBV_WC_REM_ACCESS_ERR);
    WAIT_UNTIL(counter("hw_counters/req_remote_access_errors") == 1 && counter("hw_counters/resp_remote_access_errors") == 1);
}

CASE(a_port_that_goes_down_is_counted)
{
    open_device();
    INJECT("port-down");
    INJECT("port-down");
    INJECT("port-up");
    INJECT("port-down");
    WAIT_UNTIL(counter("counters/link_downed") == 2);
    EQUAL(counter("counters/symbol_error"), 0);
}

/* It runs over RoCE, under loss and duplication. */
CASE(packets_out_of_sequence_are_counted)
{
    struct end *target, *e = aimed(WITH(), &target);
    bring_up(target);
    const char *names[] = {"hw_counters/out_of_sequence", "hw_counters/packet_seq_err", "hw_counters/duplicate_request",
                           "hw_counters/implied_nak_seq_err"};
    for (size_t i = 0; i < COUNT(names); i++)
        WAIT_UNTIL((perform(e, IBV_WR_RDMA_WRITE, 0, 32768), perform(e, IBV_WR_RDMA_READ, 0, 32768), counter(names[i])));
}
