//! Runs `dma_buf.c`, and `gpu.c` on a stand-in for the CUDA driver.

use std::fs;

use crate::c_programs::check_case;
use crate::guest::programs;
use crate::harness::Link::{self, *};
use crate::harness::{Fabric, Recipe};

const STAND_IN: Recipe = Recipe { compiler: "cc", files: &[], libraries: &["-shared", "-fPIC"], package: "gcc" };

fn with_stand_in(link: Link) -> Fabric {
    let fabric = link.fabric().with_variable("LD_LIBRARY_PATH", ".");
    fs::copy(STAND_IN.build("cuda_stand_in"), fabric.home().join("libcuda.so.1")).unwrap();
    fabric
}

fn run(link: Link, program: &str, case: &str) {
    check_case(&with_stand_in(link).start_case(&[], program, case).succeed());
}

programs! {
    dma_buf {
        data_moves_between_dma_bufs_and_the_heap: run Link::ALL,
        a_write_reaches_device_memory_through_its_dma_buf: run Link::ALL,
        what_is_no_dma_buf_or_lies_outside_one_is_refused: run [OneHost],
        a_process_without_a_gpu_driver_is_told_that_gpu_memory_does_not_work: run [OneHost],
    }
    gpu {
        data_moves_between_all_kinds_of_memory: run Link::ALL,
        data_moves_between_the_dma_bufs_of_gpu_memory: run Link::ALL,
        a_scatter_list_may_mix_kinds_of_memory: run Link::WITHOUT_CM,
        a_write_reaches_no_later_allocation_at_the_same_address: run Link::WITHOUT_CM,
        a_write_takes_nothing_from_a_later_allocation: run Link::ALL,
        gpu_memory_is_claimed_once_the_driver_is_loaded: run [OneHost],
    }
}
