/* As constructors.c, through libfabric. */
#include "fabric_rig.h"
#include "plugin.h"

static const char *provider;

static struct node open_providers_node(void)
{
    struct node node = {0};
    struct fi_info *hints = fi_allocinfo();
    hints->fabric_attr->prov_name = strdup(provider);
    hints->ep_attr->type = FI_EP_RDM;
    hints->caps = FI_MSG;
    hints->domain_attr->mr_mode = FI_MR_PROV_KEY | FI_MR_ALLOCATED | FI_MR_VIRT_ADDR;
    OK(fi_getinfo(VERSION, "127.0.0.1", NULL, FI_SOURCE, hints, &node.info));
    fi_freeinfo(hints);
    OK(fi_fabric(node.info->fabric_attr, &node.fabric, NULL));
    OK(fi_eq_open(node.fabric, &(struct fi_eq_attr){0}, &node.eq, NULL));
    open_endpoint(&node, node.info, (struct shape){0});
    return node;
}

static void send_a_message(void)
{
    enum { LENGTH = 300000 };
    struct node from = open_providers_node(), to = open_providers_node();
    fi_addr_t address = introduce(&from, &to);
    uint8_t *sent = pattern(LENGTH, moment), *received = guards(LENGTH);
    struct fi_cq_err_entry entry;
    OK(fi_recv(to.ep, received, LENGTH, NULL, FI_ADDR_UNSPEC, NULL));
    bool is_posted = false;
    for (int done = 0; done < 2; sched_yield()) {
        ssize_t result = is_posted ? 0 : fi_send(from.ep, sent, LENGTH, NULL, address, NULL);
        CHECK(!result || result == -FI_EAGAIN);
        is_posted = !result;
        for (int end = 0; end < 2; end++) {
            done += poll_entry(end ? &to : &from, &entry);
            OK(entry.err);
        }
    }
    check_pattern(received, LENGTH, moment);
    close_node(&from);
    close_node(&to);
}

CASE(our_provider_carries_a_message)
{
    provider = "softfabric";
    at_each_moment(send_a_message);
}

CASE(the_verbs_provider_carries_a_message)
{
    provider = "verbs;ofi_rxm";
    at_each_moment(send_a_message);
}
