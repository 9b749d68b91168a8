//! End-to-end tests: the built `softfabric` binary runs Debian's programs and the C programs in `tests/c`.

mod applications;
mod bench_command;
mod c_programs;
mod capture;
mod check;
mod clients;
mod closing;
mod cm_clients;
mod env_command;
mod explain;
mod faults;
mod guest;
mod harness;
mod infiniband;
mod iwarp;
mod libfabric_cases;
mod libfabric_clients;
mod loading;
mod monitoring;
mod rdma_core;
mod roce;
mod rsockets;
mod run_command;
mod status;
mod symbols;
mod sysfs;
