/* The calls that need no device, and the calls of other vendors' cards. */
#include <dlfcn.h>
#include <infiniband/efadv.h>
#include <infiniband/mlx5dv.h>

#include "rig.h"

int ibv_read_sysfs_file(const char *dir, const char *file, char *buf, size_t size);

CASE(values_have_their_usual_texts)
{
    OK(strcmp(ibv_wc_status_str(IBV_WC_RETRY_EXC_ERR), "transport retry counter exceeded"));
    OK(strcmp(ibv_event_type_str(IBV_EVENT_CQ_ERR), "CQ error"));
    OK(strcmp(ibv_node_type_str(IBV_NODE_RNIC), "iWARP NIC"));
    OK(strcmp(ibv_port_state_str(IBV_PORT_ACTIVE), "active"));
    OK(strcmp(ibv_node_type_str(IBV_NODE_UNKNOWN), "unknown"));
    OK(strcmp(ibv_wc_status_str(1000), "unknown"));
}

CASE(rates_convert_both_ways)
{
    for (int rate = IBV_RATE_2_5_GBPS; rate <= IBV_RATE_1200_GBPS; rate++) {
        EQUAL(mbps_to_ibv_rate(ibv_rate_to_mbps(rate)), rate);
        int multiple = ibv_rate_to_mult(rate);
        EQUAL(mult_to_ibv_rate(multiple), multiple < 0 ? IBV_RATE_MAX : rate);
    }
    EQUAL(ibv_rate_to_mbps(IBV_RATE_5_GBPS), 5000);
    EQUAL(ibv_rate_to_mult(IBV_RATE_40_GBPS), 16);
    EQUAL(ibv_rate_to_mbps(IBV_RATE_MAX), -1);
}

CASE(an_attribute_file_is_read_without_its_newline)
{
    char text[6];
    OK(system("echo hello > fits; echo hello there > long"));
    EQUAL(ibv_read_sysfs_file(".", "fits", text, sizeof text), 5);
    OK(strcmp(text, "hello"));
    EQUAL(ibv_read_sysfs_file(".", "long", text, sizeof text), -1);
    CHECK(ibv_read_sysfs_file(".", "absent", text, sizeof text) == -1 && errno == ENOENT);
}

static void *look_up(const char *library, const char *name, const char *version)
{
    void *handle = dlopen(library, RTLD_NOW);
    CHECK(handle);
    void *symbol = dlvsym(handle, name, version);
    CHECK(symbol);
    return symbol;
}

CASE(every_library_name_leads_to_one_instance)
{
    void *preloaded = dlsym(RTLD_DEFAULT, "ibv_fork_init");
    CHECK(look_up("libibverbs.so.1", "ibv_fork_init", "IBVERBS_1.1") == preloaded);
    CHECK(look_up("libibverbs.so", "ibv_fork_init", "IBVERBS_1.1") == preloaded);
    CHECK(look_up("libmlx5.so.1", "ibv_fork_init", "IBVERBS_1.1") == preloaded);
    CHECK(!dlvsym(RTLD_DEFAULT, "ibv_fork_init", "IBVERBS_1.8"));
}

CASE(probes_for_other_cards_fail_silently)
{
    struct end *e = open_end(WITH());
    __typeof__(mlx5dv_is_supported) *is_mlx5 = look_up("libmlx5.so.1", "mlx5dv_is_supported", "MLX5_1.8");
    __typeof__(efadv_query_device) *query_efa = look_up("libefa.so.1", "efadv_query_device", "EFA_1.1");
    struct efadv_device_attr attr;
    CHECK(!is_mlx5(e->context->device));
    EQUAL(query_efa(e->context, &attr, sizeof attr), EOPNOTSUPP);
    REFUSED(ibv_reg_dmabuf_mr(e->pd, 0, 4096, 0, -1, 0), EOPNOTSUPP);
    EQUAL(ibv_query_ece(e->qp, &(struct ibv_ece){0}), EOPNOTSUPP);
}

CASE(a_call_that_needs_a_driver_says_so)
{
    REFUSED(ibv_import_device(0), EOPNOTSUPP);
    stderr_names("ibv_import_device");
}
