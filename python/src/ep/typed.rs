//! An exchange whose type of token is known only at run time.

use tenon::ep::{Encoding, Exchange, Footprint, Handle, Rows, Settings};
use tenon::{DType, E4m3, Error, Float, Group, Result};
use tenon_ep::ext::{ExchangeExt, suspend};

use super::pool::{RowsMemory, RowsPool};
use crate::buffer::Buffer;
use crate::error::invalid;

/// The calls of [`Exchange`], on buffers. A buffer of the wrong type is the caller's to `reject`.
pub(super) trait AnyExchange: Send {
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
    /// The type that NumPy and PyTorch call `name`.
    pub(super) fn named(name: &str) -> Result<Self> {
        match name {
            "float32" => Ok(Self::of::<f32>()),
            "float16" => Ok(Self::of::<tenon::f16>()),
            "bfloat16" => Ok(Self::of::<tenon::bf16>()),
            _ => {
                Err(invalid(format!("`dtype` is {name}, but must be float32, float16 or bfloat16")))
            }
        }
    }

    fn of<T: Float>() -> Self {
        Self { open: open::<T>, footprint: Settings::footprint::<T> }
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
    match ids.dtype() {
        Some(DType::I32) => exchange.dispatch(tokens, ids.slice::<i32>()?, weights, rows),
        Some(DType::I64) => exchange.dispatch(tokens, ids.slice::<i64>()?, weights, rows),
        _ => Err(unfit_ids(ids)),
    }
}

fn send_dispatch<T: Float, R: Encoding<T>>(
    exchange: &mut Exchange<T>,
    [tokens, ids, weights]: &[Buffer; 3],
) -> Result<Handle> {
    let (tokens, weights) = (tokens.slice()?, weights.slice()?);
    let sent = match ids.dtype() {
        Some(DType::I32) => exchange.send_dispatch::<R, i32>(tokens, ids.slice()?, weights),
        Some(DType::I64) => exchange.send_dispatch::<R, i64>(tokens, ids.slice()?, weights),
        _ => Err(unfit_ids(ids)),
    };
    Ok(suspend(sent?))
}

fn unfit_ids(ids: &Buffer) -> Error {
    invalid(format!("`ids` holds {}, but must hold int32 or int64", ids.scalar()))
}
