//! The parts of `<infiniband/mlx5dv.h>` that Tenon uses, under the header's names. A struct within
//! a struct is flattened, so that `sq.buf` is `sq_buf`.

#![allow(non_camel_case_types)]

use std::ffi::c_void;

use bytemuck::Zeroable;
use tenon_verbs::sys::{ibv_cq, ibv_qp};

pub(super) const MLX5DV_OBJ_QP: u64 = 1;
pub(super) const MLX5DV_OBJ_CQ: u64 = 1 << 1;
pub(super) const MLX5_SEND_WQE_BB: u32 = 64;

#[repr(C)]
#[derive(Zeroable)]
pub(super) struct mlx5dv_qp {
    pub(super) dbrec: *mut c_void,
    pub(super) sq_buf: *mut c_void,
    pub(super) sq_wqe_cnt: u32,
    pub(super) sq_stride: u32,
    _rq: [u64; 2],
    pub(super) bf_reg: *mut u64,
    _bf_size: u32,
    /// A mask of the optional fields that are wanted, and those fields.
    _rest: [u64; 5],
}

#[repr(C)]
#[derive(Zeroable)]
pub(super) struct mlx5dv_cq {
    pub(super) buf: *mut c_void,
    pub(super) dbrec: *mut c_void,
    pub(super) cqe_cnt: u32,
    pub(super) cqe_size: u32,
    _rest: [u64; 3],
}

#[repr(C)]
#[derive(Zeroable)]
pub(super) struct mlx5dv_obj {
    pub(super) qp_in: *mut ibv_qp,
    pub(super) qp_out: *mut mlx5dv_qp,
    pub(super) cq_in: *mut ibv_cq,
    pub(super) cq_out: *mut mlx5dv_cq,
    _rest: [*mut c_void; 10],
}
