//! Tenon's allreduce as one of candle's operations.

use std::sync::Mutex;

use candle_core::backend::BackendStorage;
use candle_core::cpu_backend::unary_map;
use candle_core::{CpuStorage, CustomOp1, Error, Layout, Result, Shape, bail};
use tenon::{Element, Group, Op};

/// Sums a tensor over the ranks of a group, who must all apply it to the same shape and type.
pub struct AllReduce {
    /// candle calls an operation through `&self`, and a collective takes `&mut Group`.
    group: Mutex<Group>,
}

impl AllReduce {
    pub fn new(group: Group) -> Self {
        Self { group: Mutex::new(group) }
    }

    fn sum<T: Element>(&self, storage: &[T], layout: &Layout) -> Result<Vec<T>> {
        // A tensor is a view of its storage, and may be transposed, narrowed or broadcast. This
        // copies its elements in order, and the copy is then summed in place.
        let mut values = unary_map(storage, layout, |value| value);
        let mut group = self.group.lock().map_err(Error::msg)?;
        group.all_reduce(&mut values, Op::Sum).map_err(Error::wrap)?;
        Ok(values)
    }
}

impl CustomOp1 for AllReduce {
    fn name(&self) -> &'static str {
        "all-reduce"
    }

    fn cpu_fwd(&self, storage: &CpuStorage, layout: &Layout) -> Result<(CpuStorage, Shape)> {
        // Both libraries take `f16` and `bf16` from the `half` crate, so nothing is converted.
        let sum = match storage {
            CpuStorage::F32(values) => CpuStorage::F32(self.sum(values, layout)?),
            CpuStorage::F16(values) => CpuStorage::F16(self.sum(values, layout)?),
            CpuStorage::BF16(values) => CpuStorage::BF16(self.sum(values, layout)?),
            other => bail!("all-reduce got {:?}; convert it to f32, f16 or bf16", other.dtype()),
        };
        Ok((sum, layout.shape().clone()))
    }
}
