//! An exchange whose type of token is known only at run time.

use std::any::Any;

use tenon::ep::{Encoding, Exchange, Footprint, Handle, Rows, Settings};
use tenon::{E4m3, Error, Float, Group, Result};
use tenon_ep::ext::{ExchangeExt, suspend};

use super::pool::{RowsMemory, RowsPool};
use crate::buffer::Buffer;
use crate::error::invalid;
use crate::float::{FloatType, with_float};

/// Evaluates `$body` with `$ids` as the elements of `$buffer`, which may be of either type of id.
macro_rules! with_ids {
    ($buffer:expr, $ids:ident => $body:expr) => {
        with_ids!($buffer, $ids => $body; I32 i32, I64 i64)
    };
    ($buffer:expr, $ids:ident => $body:expr; $($variant:ident $id:ty),*) => {
        match $buffer.dtype() {
            $(Some(tenon::DType::$variant) => {
                let $ids = $buffer.slice::<$id>()?;
                $body
            })*
            _ => Err($crate::error::invalid(format!(
                "`ids` holds {}, but must hold int32 or int64",
                $buffer.scalar()
            ))),
        }
    };
}
pub(crate) use with_ids;

/// The calls of [`Exchange`], on buffers. A buffer of the wrong type is the caller's to `reject`.
pub(super) trait AnyExchange: Send {
    /// The [`Exchange`] itself.
    fn as_any(&mut self) -> &mut dyn Any;
    fn local_experts(&self) -> Vec<u32>;
    fn mode(&self) -> String;
    fn load(&self) -> Vec<u64>;
    fn reset_load(&mut self);
    fn reject(&mut self, call: &str, error: Error) -> Error;
    fn dispatch(&mut self, inputs: &[Buffer; 3], fp8: bool) -> Result<(RowsMemory, Handle)>;
    fn dispatch_again(&mut self, handle: &Handle, tokens: &Buffer, fp8: bool)
    -> Result<RowsMemory>;
    fn combine(&mut self, how: Combine, _: &Handle, input: &Buffer, out: &mut Buffer)
    -> Result<()>;
    fn send_dispatch(&mut self, inputs: &[Buffer; 3], fp8: bool) -> Result<()>;
    fn receive_dispatch(&mut self) -> Result<(RowsMemory, Handle)>;
    fn send_combine(&mut self, handle: &Handle, results: &Buffer) -> Result<()>;
    fn receive_combine(&mut self, handle: &Handle, out: &mut Buffer) -> Result<()>;
}

#[derive(Clone, Copy)]
pub(super) enum Combine {
    Weighted,
    Unweighted,
    Scalars,
}

/// The functions that depend on the type of token, and come before there is an exchange.
pub(super) struct TokenType {
    pub(super) open: fn(&mut Group, Settings) -> Result<Box<dyn AnyExchange>>,
    pub(super) footprint: fn(&Settings, &Group) -> Result<Footprint>,
}

impl TokenType {
    pub(super) fn of(float: FloatType) -> Self {
        with_float!(float, T => Self { open: open::<T>, footprint: Settings::footprint::<T> })
    }
}

struct Typed<T: Float> {
    exchange: Exchange<T>,
    plain: RowsPool<T>,
    fp8: RowsPool<E4m3>,
    /// The dispatch that has been sent and not received, and whether it is in FP8.
    sent: Option<(Handle, bool)>,
}

fn open<T: Float>(group: &mut Group, settings: Settings) -> Result<Box<dyn AnyExchange>> {
    let exchange = Exchange::<T>::new(group, settings)?;
    Ok(Box::new(Typed { exchange, plain: RowsPool::new(), fp8: RowsPool::new(), sent: None }))
}

impl<T: Float> AnyExchange for Typed<T> {
    fn as_any(&mut self) -> &mut dyn Any {
        &mut self.exchange
    }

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

    fn dispatch(&mut self, inputs: &[Buffer; 3], fp8: bool) -> Result<(RowsMemory, Handle)> {
        match fp8 {
            true => self.fp8.fill(|rows| dispatch(&mut self.exchange, inputs, rows)),
            false => self.plain.fill(|rows| dispatch(&mut self.exchange, inputs, rows)),
        }
    }

    fn dispatch_again(
        &mut self,
        handle: &Handle,
        tokens: &Buffer,
        fp8: bool,
    ) -> Result<RowsMemory> {
        let (exchange, tokens) = (&mut self.exchange, tokens.slice()?);
        let (memory, ()) = match fp8 {
            true => self.fp8.fill(|rows| exchange.dispatch_again(handle, tokens, rows)),
            false => self.plain.fill(|rows| exchange.dispatch_again(handle, tokens, rows)),
        }?;
        Ok(memory)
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

    fn send_dispatch(&mut self, inputs: &[Buffer; 3], fp8: bool) -> Result<()> {
        let handle = match fp8 {
            true => send_dispatch::<T, E4m3>(&mut self.exchange, inputs),
            false => send_dispatch::<T, T>(&mut self.exchange, inputs),
        }?;
        self.sent = Some((handle, fp8));
        Ok(())
    }

    fn receive_dispatch(&mut self) -> Result<(RowsMemory, Handle)> {
        let (handle, fp8) = self.sent.take().ok_or_else(|| invalid("no dispatch has been sent"))?;
        match fp8 {
            true => self.fp8.fill(|rows| self.exchange.resume_dispatch(handle)?.receive(rows)),
            false => self.plain.fill(|rows| self.exchange.resume_dispatch(handle)?.receive(rows)),
        }
    }

    fn send_combine(&mut self, handle: &Handle, results: &Buffer) -> Result<()> {
        self.exchange.send_combine(handle, results.slice()?).map(drop)
    }

    fn receive_combine(&mut self, handle: &Handle, out: &mut Buffer) -> Result<()> {
        self.exchange.resume_combine(handle)?.receive(out.slice_mut()?)
    }
}

fn dispatch<T: Float, R: Encoding<T>>(
    exchange: &mut Exchange<T>,
    [tokens, ids, weights]: &[Buffer; 3],
    rows: &mut Rows<R>,
) -> Result<Handle> {
    let (tokens, weights) = (tokens.slice()?, weights.slice()?);
    with_ids!(ids, ids => exchange.dispatch(tokens, ids, weights, rows))
}

fn send_dispatch<T: Float, R: Encoding<T>>(
    exchange: &mut Exchange<T>,
    [tokens, ids, weights]: &[Buffer; 3],
) -> Result<Handle> {
    let (tokens, weights) = (tokens.slice()?, weights.slice()?);
    with_ids!(ids, ids => exchange.send_dispatch::<R, _>(tokens, ids, weights).map(suspend))
}
