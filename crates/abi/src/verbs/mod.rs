//! libibverbs: one file for each family of calls.

mod address;
mod channel;
mod context;
mod cq;
mod cq_ex;
mod dma_buf;
mod domain;
mod handle;
mod memory;
mod port;
mod post;
mod qp;
mod qp_ex;
mod query;
mod srq;
mod wall_clock;

pub(crate) use channel::*;
pub(crate) use context::*;
pub(crate) use cq::*;
pub(crate) use domain::*;
pub(crate) use handle::*;
pub(crate) use memory::*;
pub(crate) use port::*;
pub(crate) use post::*;
pub(crate) use qp::*;
pub(crate) use query::*;
pub(crate) use srq::*;
