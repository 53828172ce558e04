//! An exchange whose type of token and kind of memory are known only at run time.

use std::any::Any;
use std::time::Duration;

use tenon::ep::{
    DetachedCombine, DetachedDispatch, Dispatching, Encoding, Exchange, Footprint, Handle, Host,
    Rows, Settings,
};
use tenon::gpu::Stream;
use tenon::{E4m3, E4m3Fnuz, Error, Float, Fp8Format, Group, Result};
use tenon_ep::ext::ExchangeExt;

use super::pool::{RowsMemory, RowsPool};
use super::side::{Allocate, AnyHandle, Side};
use crate::buffer::Buffer;
use crate::error::invalid;
use crate::float::{FloatType, with_float};

/// Evaluates `$body` with `$id` as the type of the elements of `$buffer`, which are ids.
macro_rules! with_id {
    ($buffer:expr, $id:ident => $body:expr) => {
        with_id!($buffer, $id => $body; I32 i32, I64 i64)
    };
    ($buffer:expr, $id:ident => $body:expr; $($variant:ident $rust:ty),*) => {
        match $buffer.dtype() {
            $(Some(tenon::DType::$variant) => {
                type $id = $rust;
                $body
            })*
            _ => Err($crate::error::invalid(format!(
                "`ids` holds {}, but must hold int32 or int64",
                $buffer.scalar()
            ))),
        }
    };
}
pub(crate) use with_id;

/// The variant of FP8 in which tokens travel, if any.
pub(super) type Fp8 = Option<Fp8Format>;

/// What a dispatch gives: on the host the memory of its rows, and in any case its routing.
pub(super) type Dispatched = (Option<RowsMemory>, AnyHandle);

/// The calls of [`Exchange`], on buffers. A buffer of the wrong type is the caller's to `reject`.
pub(super) trait AnyExchange: Send {
    /// The [`Exchange`] itself.
    fn as_any(&mut self) -> &mut dyn Any;
    fn local_experts(&self) -> Vec<u32>;
    fn mode(&self) -> String;
    fn fp8_format(&self) -> Fp8Format;
    fn timeout(&self) -> Duration;
    fn set_timeout(&mut self, timeout: Duration);
    /// Has later calls work on `stream`, or else in the host's memory.
    fn move_to(&mut self, stream: Option<&Stream>) -> Result<()>;
    fn check(&mut self) -> Result<()>;
    fn load(&self) -> Result<Vec<u64>>;
    fn reset_load(&mut self);
    fn reject(&mut self, call: &str, error: Error) -> Error;
    fn dispatch(&mut self, inputs: &[Buffer; 3], fp8: Fp8, _: Allocate) -> Result<Dispatched>;
    fn dispatch_again(
        &mut self,
        handle: &AnyHandle,
        tokens: &Buffer,
        fp8: Fp8,
        allocate: Allocate,
    ) -> Result<Option<RowsMemory>>;
    fn combine(
        &mut self,
        _: Combine,
        _: &AnyHandle,
        input: &Buffer,
        out: &mut Buffer,
    ) -> Result<()>;
    fn send_dispatch(&mut self, inputs: &[Buffer; 3], fp8: Fp8) -> Result<()>;
    fn receive_dispatch(&mut self, allocate: Allocate) -> Result<Dispatched>;
    fn send_combine(&mut self, handle: &AnyHandle, results: &Buffer) -> Result<()>;
    fn receive_combine(&mut self, out: &mut Buffer) -> Result<()>;
    /// Whether the call in flight, if there is one, can be received without waiting.
    fn test(&mut self) -> Result<bool>;
}

#[derive(Clone, Copy)]
pub(super) enum Combine {
    Weighted,
    Unweighted,
    Scalars,
}

/// Makes an exchange for tokens of this type, on `stream` or else in the host's memory.
pub(super) fn open(
    group: &mut Group,
    token: FloatType,
    settings: Settings,
    stream: Option<&Stream>,
) -> Result<Box<dyn AnyExchange>> {
    with_float!(token, T => Ok(match stream {
        None => Box::new(Typed::new(Exchange::<T>::new(group, settings)?)),
        Some(stream) => Box::new(Typed::new(Exchange::<T, _>::on(group, settings, stream)?)),
    }))
}

/// The memory that [`open`] would take.
pub(super) fn footprint(
    group: &Group,
    token: FloatType,
    settings: &Settings,
    is_on_gpu: bool,
) -> Result<Footprint> {
    with_float!(token, T => match is_on_gpu {
        false => settings.footprint_in::<T, Host>(group),
        true => settings.footprint_in::<T, Stream>(group),
    })
}

struct Typed<T: Float, S: Side> {
    exchange: Exchange<T, S>,
    plain: RowsPool<T>,
    fp8: RowsPool<E4m3>,
    fnuz: RowsPool<E4m3Fnuz>,
    sent: Option<Sent<T, S>>,
}

/// The call that has been sent and not received.
enum Sent<T, S: Side> {
    Plain(DetachedDispatch<T, T, S>),
    Fp8(DetachedDispatch<T, E4m3, S>),
    Fnuz(DetachedDispatch<T, E4m3Fnuz, S>),
    Combine(DetachedCombine<T, S>),
}

impl<T: Float, S: Side> Typed<T, S> {
    fn new(exchange: Exchange<T, S>) -> Self {
        Self {
            exchange,
            plain: RowsPool::new(),
            fp8: RowsPool::new(),
            fnuz: RowsPool::new(),
            sent: None,
        }
    }
}

impl<T: Float, S: Side> AnyExchange for Typed<T, S>
where
    Self: Send,
{
    fn as_any(&mut self) -> &mut dyn Any {
        &mut self.exchange
    }

    fn local_experts(&self) -> Vec<u32> {
        self.exchange.local_experts().to_vec()
    }

    fn mode(&self) -> String {
        self.exchange.mode().to_string()
    }

    fn fp8_format(&self) -> Fp8Format {
        self.exchange.fp8_format()
    }

    fn timeout(&self) -> Duration {
        self.exchange.timeout()
    }

    fn set_timeout(&mut self, timeout: Duration) {
        self.exchange.set_timeout(timeout);
    }

    fn move_to(&mut self, stream: Option<&Stream>) -> Result<()> {
        self.exchange.set_stream(S::of(stream)?)
    }

    fn check(&mut self) -> Result<()> {
        self.exchange.check()
    }

    fn load(&self) -> Result<Vec<u64>> {
        S::load(&self.exchange)
    }

    fn reset_load(&mut self) {
        self.exchange.reset_load();
    }

    fn reject(&mut self, call: &str, error: Error) -> Error {
        self.exchange.reject(call, error)
    }

    fn dispatch(&mut self, inputs: &[Buffer; 3], fp8: Fp8, new: Allocate) -> Result<Dispatched> {
        let (memory, handle) = match fp8 {
            Some(Fp8Format::E4m3) => {
                S::fill(&self.fp8, new, |rows| dispatch(&mut self.exchange, inputs, rows))
            }
            Some(Fp8Format::E4m3Fnuz) => {
                S::fill(&self.fnuz, new, |rows| dispatch(&mut self.exchange, inputs, rows))
            }
            None => S::fill(&self.plain, new, |rows| dispatch(&mut self.exchange, inputs, rows)),
        }?;
        Ok((memory, S::wrap(handle)))
    }

    fn dispatch_again(
        &mut self,
        handle: &AnyHandle,
        tokens: &Buffer,
        fp8: Fp8,
        new: Allocate,
    ) -> Result<Option<RowsMemory>> {
        let (exchange, handle, tokens) = (&mut self.exchange, S::unwrap(handle)?, S::view(tokens)?);
        let (memory, ()) = match fp8 {
            Some(Fp8Format::E4m3) => {
                S::fill(&self.fp8, new, |rows| exchange.dispatch_again(handle, tokens, rows))
            }
            Some(Fp8Format::E4m3Fnuz) => {
                S::fill(&self.fnuz, new, |rows| exchange.dispatch_again(handle, tokens, rows))
            }
            None => S::fill(&self.plain, new, |rows| exchange.dispatch_again(handle, tokens, rows)),
        }?;
        Ok(memory)
    }

    fn combine(
        &mut self,
        how: Combine,
        handle: &AnyHandle,
        input: &Buffer,
        out: &mut Buffer,
    ) -> Result<()> {
        let (exchange, handle) = (&mut self.exchange, S::unwrap(handle)?);
        match how {
            Combine::Weighted => exchange.combine(handle, S::view(input)?, S::view_mut(out)?),
            Combine::Unweighted => {
                exchange.combine_unweighted(handle, S::view(input)?, S::view_mut(out)?)
            }
            Combine::Scalars => S::combine_scalars(exchange, handle, input, out),
        }
    }

    fn send_dispatch(&mut self, inputs: &[Buffer; 3], fp8: Fp8) -> Result<()> {
        self.sent = Some(match fp8 {
            Some(Fp8Format::E4m3) => Sent::Fp8(send_dispatch(&mut self.exchange, inputs)?),
            Some(Fp8Format::E4m3Fnuz) => Sent::Fnuz(send_dispatch(&mut self.exchange, inputs)?),
            None => Sent::Plain(send_dispatch(&mut self.exchange, inputs)?),
        });
        Ok(())
    }

    fn receive_dispatch(&mut self, new: Allocate) -> Result<Dispatched> {
        let exchange = &mut self.exchange;
        let (memory, handle) = match self.sent.take() {
            Some(Sent::Fp8(sent)) => S::fill(&self.fp8, new, |rows| sent.receive(exchange, rows)),
            Some(Sent::Fnuz(sent)) => S::fill(&self.fnuz, new, |rows| sent.receive(exchange, rows)),
            Some(Sent::Plain(sent)) => {
                S::fill(&self.plain, new, |rows| sent.receive(exchange, rows))
            }
            _ => Err(invalid("no dispatch has been sent; call `send_dispatch` first")),
        }?;
        Ok((memory, S::wrap(handle)))
    }

    fn send_combine(&mut self, handle: &AnyHandle, results: &Buffer) -> Result<()> {
        let sent = self.exchange.send_combine(S::unwrap(handle)?, S::view(results)?)?;
        self.sent = Some(Sent::Combine(sent.detach()));
        Ok(())
    }

    fn receive_combine(&mut self, out: &mut Buffer) -> Result<()> {
        match self.sent.take() {
            Some(Sent::Combine(sent)) => sent.receive(&mut self.exchange, S::view_mut(out)?),
            _ => Err(invalid("no combine has been sent; call `send_combine` first")),
        }
    }

    fn test(&mut self) -> Result<bool> {
        match &self.sent {
            Some(Sent::Plain(sent)) => sent.test(&mut self.exchange),
            Some(Sent::Fp8(sent)) => sent.test(&mut self.exchange),
            Some(Sent::Fnuz(sent)) => sent.test(&mut self.exchange),
            Some(Sent::Combine(sent)) => sent.test(&mut self.exchange),
            None => self.exchange.check().map(|()| true),
        }
    }
}

fn dispatch<T: Float, R: Encoding<T>, S: Side>(
    exchange: &mut Exchange<T, S>,
    [tokens, ids, weights]: &[Buffer; 3],
    rows: &mut Rows<R, S>,
) -> Result<Handle<S>> {
    let (tokens, weights) = (S::view(tokens)?, S::view(weights)?);
    with_id!(ids, I => exchange.dispatch::<R, I>(tokens, S::view(ids)?, weights, rows))
}

fn send_dispatch<T: Float, R: Encoding<T>, S: Side>(
    exchange: &mut Exchange<T, S>,
    [tokens, ids, weights]: &[Buffer; 3],
) -> Result<DetachedDispatch<T, R, S>> {
    let (tokens, weights) = (S::view(tokens)?, S::view(weights)?);
    with_id!(ids, I => exchange.send_dispatch::<R, I>(tokens, S::view(ids)?, weights).map(Dispatching::detach))
}
