//! The cases of `af_ib.c`, on each link that has GIDs.

use crate::c_programs::{assert_lists_all, check_case};
use crate::harness::{Fabric, Link};
use crate::roce::run_case;

const ON_EVERY_LINK: [&str; 3] = [
    "a_connection_by_gid_carries_92_bytes",
    "a_datagram_lookup_by_gid_carries_216_bytes",
    "a_service_id_names_the_port_space",
];
const ON_A_SUBNET: &str = "each_node_has_its_own_service_ids";

#[test]
fn every_case_is_listed() {
    assert_lists_all("af_ib", &[&ON_EVERY_LINK[..], &[ON_A_SUBNET]].concat());
}

#[test]
fn ids_meet_by_gid_on_one_host() {
    for link in Link::WITHOUT_CM {
        ON_EVERY_LINK.iter().for_each(|case| check_case(&link.fabric().start_case(&[], "af_ib", case).succeed()));
    }
}

#[test]
fn ids_meet_by_gid_between_hosts() {
    run_case(&Fabric::on_two_hosts(), &[], "af_ib", ON_EVERY_LINK[0]);
}

#[test]
fn each_node_has_its_own_service_ids() {
    check_case(&Link::InfiniBand.fabric().start_case(&[], "af_ib", ON_A_SUBNET).succeed());
}
