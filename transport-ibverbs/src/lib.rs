//! Tenon's RDMA transport, for InfiniBand and RoCE cards of any vendor.

#![cfg(target_os = "linux")]

#[doc(hidden)]
pub mod survey;
