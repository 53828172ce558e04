//! The settings of an exchange, the check that all ranks agree on them, and the [`ExchangePlan`] of
//! sizes and routes that follows from them on a group.

use std::borrow::Cow;

use tenon_collectives::ext::{CallKind, GroupExt, OperationExt};
use tenon_collectives::{Group, Operation};
use tenon_cpu_kernels::{DType, Fp8Format};
use tenon_engine::mix;
use tenon_transport_core::Result;

use crate::error::invalid;
use crate::layout::Layout;
use crate::memory::collect;
use crate::paths::Paths;
use crate::placement::Replicas;
use crate::{Mode, Placement};

/// The upper limit of each count in the settings. It keeps every product of two or three of them
/// within 64 bits.
const LARGEST: usize = 1 << 24;

/// The shape of an MoE layer, and how to run it. All ranks must give an exchange the same.
#[derive(Clone, Debug)]
#[must_use]
pub struct Settings {
    hidden: usize,
    experts: usize,
    top_k: usize,
    max_tokens: usize,
    mode: Mode,
    alignment: usize,
    chunk: Option<usize>,
    power_of_two_scales: bool,
    placement: Option<Placement>,
}

/// A back end's limits on its rings, from which the default `chunk` is chosen.
#[derive(Clone, Copy, Debug)]
pub struct RingLimits {
    /// By default a chunk of throughput mode has about this many bytes of tokens ...
    pub chunk_bytes: usize,
    /// ... unless the window would then be larger than this.
    pub window_bytes: usize,
    /// Whether ranks that share memory are sure to map each other's windows.
    pub maps_neighbours: bool,
}

/// The sizes and routes that follow from [`Settings`] on one group.
#[derive(Debug)]
#[non_exhaustive]
pub struct ExchangePlan {
    /// The sizes in the window.
    pub layout: Layout,
    /// Which ranks send to which.
    pub paths: Paths,
    /// How tokens travel.
    pub mode: Mode,
    /// The size of the window, without its signals.
    pub window_bytes: usize,
    /// The most tokens of one rank.
    pub max_tokens: usize,
    /// The most rows that a dispatch can bring.
    pub max_rows: usize,
    /// What each expert's first row is a multiple of.
    pub alignment: usize,
    /// Whether the scales of FP8 are rounded up.
    pub power_of_two_scales: bool,
    /// The ids of this rank's experts.
    pub local_experts: Vec<u32>,
    /// Where each expert is.
    pub replicas: Replicas,
    /// The length of a rank's block of counts: its tokens, and the rows for each of the most
    /// experts that any rank holds.
    pub counts_stride: usize,
}

impl ExchangePlan {
    /// The most picks of one rank's tokens.
    pub fn max_picks(&self) -> usize {
        self.max_tokens * self.layout.top_k
    }

    /// The bytes in the arrays of a `Rows`, at the largest size that `RowsExt::resize` gives them.
    pub(crate) fn rows_bytes(&self) -> usize {
        let formats = [self.layout.plain, self.layout.fp8];
        let [plain, fp8] = formats.map(|format| format.values + format.scales());
        self.max_rows * (plain.max(fp8) + size_of::<f32>())
            + (2 * self.local_experts.len() + 1) * size_of::<u32>()
    }

    /// The most rounds of a call.
    pub fn max_rounds(&self) -> usize {
        self.max_tokens.div_ceil(self.layout.chunk)
    }
}

impl Settings {
    /// For tokens of `hidden` values that each pick `top_k` of `experts`, in calls of up to
    /// `max_tokens` on a rank.
    pub fn new(hidden: usize, experts: usize, top_k: usize, max_tokens: usize) -> Self {
        Self {
            hidden,
            experts,
            top_k,
            max_tokens,
            mode: Mode::for_tokens(max_tokens),
            alignment: 1,
            chunk: None,
            power_of_two_scales: false,
            placement: None,
        }
    }

    /// Sets the mode. By default it is [the usual one](Mode::for_tokens) for `max_tokens`.
    pub fn mode(self, mode: Mode) -> Self {
        Self { mode, ..self }
    }

    /// Has each expert's rows start at a multiple of `rows`, with rows of zeros between.
    pub fn alignment(self, rows: usize) -> Self {
        Self { alignment: rows, ..self }
    }

    /// The tokens in a slot of throughput mode's rings. By default, about 256 KiB of them on the
    /// host, and 8 MiB on a GPU.
    pub fn chunk(self, tokens: usize) -> Self {
        Self { chunk: Some(tokens), ..self }
    }

    /// Rounds the scales of FP8 up to powers of two.
    pub fn power_of_two_scales(self, round: bool) -> Self {
        Self { power_of_two_scales: round, ..self }
    }

    /// Sets which ranks hold which experts. By default they are spread [evenly](Placement::even).
    pub fn placement(self, placement: Placement) -> Self {
        Self { placement: Some(placement), ..self }
    }

    fn placed_on(&self, ranks: usize) -> Result<Cow<'_, Placement>> {
        let even = || Placement::try_even(self.experts, ranks).map(Cow::Owned);
        self.placement.as_ref().map_or_else(even, |placement| Ok(Cow::Borrowed(placement)))
    }

    fn counts(&self) -> [(&'static str, usize); 6] {
        [
            ("hidden", self.hidden),
            ("experts", self.experts),
            ("top_k", self.top_k),
            ("max_tokens", self.max_tokens),
            ("alignment", self.alignment),
            ("chunk", self.chunk.unwrap_or(1)),
        ]
    }

    /// Checks the settings, and makes the plan for tokens whose values have `element` bytes.
    pub(crate) fn plan(
        &self,
        element: usize,
        limits: RingLimits,
        group: &Group,
    ) -> Result<ExchangePlan> {
        let wrong = self.counts().into_iter().find(|(_, count)| !(1..=LARGEST).contains(count));
        if let Some((name, count)) = wrong {
            return Err(invalid(format!("`{name}` is {count}, but must be from 1 to {LARGEST}")));
        }
        let paths = Paths::new(group.cluster(), group.rank(), self.mode);
        // Where some peer is not mapped, chunks are staged in a mirror of the rings.
        let mapped = limits.maps_neighbours && group.cluster().shares_memory();
        let slots = paths.most_slots() * if mapped { 1 } else { 2 };
        let layout = |chunk| Layout::new(self.hidden, self.top_k, element, chunk);
        let chunk = match self.mode {
            Mode::LowLatency => self.max_tokens,
            Mode::Throughput => self.chunk.unwrap_or_else(|| {
                let affordable = limits.window_bytes / slots.max(1) / layout(1).slot();
                (limits.chunk_bytes / (self.hidden * element)).min(affordable)
            }),
        };
        let layout = layout(chunk.clamp(1, self.max_tokens));
        let placement = self.placed_on(group.size())?;
        let padding = placement.widest() * (self.alignment - 1);
        let max_rows =
            (group.size() * self.max_tokens).saturating_mul(self.top_k).saturating_add(padding);
        let numbered = u32::try_from(max_rows).is_ok();
        let window_bytes =
            slots.checked_mul(layout.slot()).filter(|_| numbered).ok_or_else(|| {
                invalid(format!(
                    "`max_tokens` is {}, which is too many for {} ranks",
                    self.max_tokens,
                    group.size()
                ))
            })?;
        Ok(ExchangePlan {
            layout,
            paths,
            mode: self.mode,
            window_bytes,
            max_tokens: self.max_tokens,
            max_rows,
            alignment: self.alignment,
            power_of_two_scales: self.power_of_two_scales,
            local_experts: collect(placement.experts_of(group.rank()).iter().copied())?,
            replicas: placement.replicas(self.experts, group.size())?,
            counts_stride: 1 + placement.widest(),
        })
    }

    /// Fails, on every rank alike, unless all have these settings, `dtype` and kind of memory.
    /// Returns the variant of FP8 that all ranks prefer, or else e4m3, which every space can make.
    pub(crate) fn agree(
        &self,
        dtype: DType,
        on_host: bool,
        preferred: Fp8Format,
        group: &mut Group,
    ) -> Result<Fp8Format> {
        type Show = fn(u64) -> String;
        let number: Show = |value| value.to_string();
        let placement = self.placed_on(group.size());
        let placement = placement.map_err(|e| group.communicator().reject("Exchange::new", e))?;
        let ids = placement.lists().iter().flat_map(|ids| ids.iter().chain([&u32::MAX]));
        let mut fields: Vec<(&str, u64, Show)> = vec![
            ("dtype", dtype as u64, |code| {
                DType::ALL.get(code as usize).map_or("?".into(), DType::to_string)
            }),
            ("space", on_host.into(), |host| if host != 0 { "host" } else { "GPU" }.into()),
            ("mode", self.mode as u64, |code| {
                Mode::ALL.get(code as usize).map_or("?".into(), Mode::to_string)
            }),
            ("power_of_two_scales", self.power_of_two_scales.into(), |on| (on != 0).to_string()),
            ("placement", ids.fold(0, |hash, &id| mix(hash, id.into())), |hash| {
                format!("hashing to {hash:016x}")
            }),
            ("chunk", self.chunk.unwrap_or(0) as u64, |n| {
                if n == 0 { "unset".into() } else { n.to_string() }
            }),
        ];
        // The counts come first, since a difference in one shows in the placement too.
        fields.splice(
            ..0,
            self.counts()[..5].iter().map(|&(name, count)| (name, count as u64, number)),
        );

        let own: Vec<_> = fields.iter().map(|field| field.1).chain([preferred as u64]).collect();
        let mut all = own.repeat(group.size());
        group.run(Operation::all_gather(&mut all).described_as(CallKind::Exchange.call()))?;
        for (index, (name, _, show)) in fields.iter().enumerate() {
            let value = |rank: usize| all[rank * own.len() + index];
            let differs = |rank: &usize| value(*rank) != value(group.rank());
            if let Some(rank) = (0..group.size()).find(differs) {
                let has = |rank| format!("has `{name}` {}", show(value(rank)));
                let remedy = "give every rank the same settings";
                return Err(group.communicator().mismatch(
                    rank,
                    &has(rank),
                    &has(group.rank()),
                    remedy,
                ));
            }
        }
        let is_unanimous = all.chunks(own.len()).all(|theirs| theirs.last() == own.last());
        Ok(if is_unanimous { preferred } else { Fp8Format::E4m3 })
    }
}
