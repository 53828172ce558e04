//! An exchange whose type of token is known only at run time.

use tenon::ep::{Encoding, Exchange, Handle, Rows, Settings};
use tenon::{DType, E4m3, Error, Float, Group, Result};

use super::lease::{Lease, Spares};
use crate::buffer::Buffer;
use crate::error::invalid;

/// The calls of [`Exchange`], on buffers. A buffer of the wrong type is the caller's to `reject`.
pub(super) trait AnyExchange: Send {
    fn local_experts(&self) -> Vec<u32>;
    fn mode(&self) -> String;
    fn load(&self) -> Vec<u64>;
    fn reset_load(&mut self);
    fn reject(&mut self, call: &str, error: Error) -> Error;
    fn dispatch(&mut self, inputs: &[Buffer; 3], fp8: bool) -> Result<(Lease, Handle)>;
    fn dispatch_again(&mut self, handle: &Handle, tokens: &Buffer, fp8: bool) -> Result<Lease>;
    fn combine(&mut self, how: Combine, _: &Handle, input: &Buffer, out: &mut Buffer)
    -> Result<()>;
}

#[derive(Clone, Copy)]
pub(super) enum Combine {
    Weighted,
    Unweighted,
    Scalars,
}

pub(super) type Open = fn(&mut Group, Settings) -> Result<Box<dyn AnyExchange>>;

/// What makes an exchange for the type that NumPy and PyTorch call `name`.
pub(super) fn opener(name: &str) -> Result<Open> {
    match name {
        "float32" => Ok(open::<f32>),
        "float16" => Ok(open::<tenon::f16>),
        "bfloat16" => Ok(open::<tenon::bf16>),
        _ => Err(invalid(format!("`dtype` is {name}, but must be float32, float16 or bfloat16"))),
    }
}

struct Typed<T: Float> {
    exchange: Exchange<T>,
    plain: Spares<T>,
    fp8: Spares<E4m3>,
}

fn open<T: Float>(group: &mut Group, settings: Settings) -> Result<Box<dyn AnyExchange>> {
    let exchange = Exchange::<T>::new(group, settings)?;
    Ok(Box::new(Typed { exchange, plain: Spares::new(), fp8: Spares::new() }))
}

impl<T: Float> AnyExchange for Typed<T> {
    fn local_experts(&self) -> Vec<u32> {
        self.exchange.local_experts().to_vec()
    }

    fn mode(&self) -> String {
        self.exchange.mode().to_string()
    }

    fn load(&self) -> Vec<u64> {
        self.exchange.load().to_vec()
    }

    fn reset_load(&mut self) {
        self.exchange.reset_load();
    }

    fn reject(&mut self, call: &str, error: Error) -> Error {
        self.exchange.reject(call, error)
    }

    fn dispatch(&mut self, inputs: &[Buffer; 3], fp8: bool) -> Result<(Lease, Handle)> {
        match fp8 {
            true => self.fp8.lend(|rows| dispatch(&mut self.exchange, inputs, rows)),
            false => self.plain.lend(|rows| dispatch(&mut self.exchange, inputs, rows)),
        }
    }

    fn dispatch_again(&mut self, handle: &Handle, tokens: &Buffer, fp8: bool) -> Result<Lease> {
        let (exchange, tokens) = (&mut self.exchange, tokens.slice()?);
        let (lease, ()) = match fp8 {
            true => self.fp8.lend(|rows| exchange.dispatch_again(handle, tokens, rows)),
            false => self.plain.lend(|rows| exchange.dispatch_again(handle, tokens, rows)),
        }?;
        Ok(lease)
    }

    fn combine(
        &mut self,
        how: Combine,
        handle: &Handle,
        input: &Buffer,
        out: &mut Buffer,
    ) -> Result<()> {
        let exchange = &mut self.exchange;
        match how {
            Combine::Weighted => exchange.combine(handle, input.slice()?, out.slice_mut()?),
            Combine::Unweighted => {
                exchange.combine_unweighted(handle, input.slice()?, out.slice_mut()?)
            }
            Combine::Scalars => exchange.combine_scalars(handle, input.slice()?, out.slice_mut()?),
        }
    }
}

fn dispatch<T: Float, R: Encoding<T>>(
    exchange: &mut Exchange<T>,
    [tokens, ids, weights]: &[Buffer; 3],
    rows: &mut Rows<R>,
) -> Result<Handle> {
    let (tokens, weights) = (tokens.slice()?, weights.slice()?);
    match ids.dtype() {
        Some(DType::I32) => exchange.dispatch(tokens, ids.slice::<i32>()?, weights, rows),
        Some(DType::I64) => exchange.dispatch(tokens, ids.slice::<i64>()?, weights, rows),
        _ => Err(invalid(format!("`ids` holds {}, but must hold int32 or int64", ids.scalar()))),
    }
}
