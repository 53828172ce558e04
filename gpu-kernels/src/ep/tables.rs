//! An exchange's plan in device memory: tables of the experts' placement and of the sources' trees,
//! and the counters that last from call to call.

use std::iter::once;

use bytemuck::{Pod, cast_slice};
use tenon_cpu_kernels::DType;
use tenon_ep::backend::{ExchangePlan, Paths, reserve, zeros};
use tenon_ep::layout::Ring;
use tenon_transport_core::Result;

use super::handles::HandleMemory;
use super::sizes::Sizes;
use super::step::{
    BF16, F16, F32, Fixed, HERE, Link, NONE, Range, RecordCounts, Reply, Rings, Route, RouteTables,
    Term,
};
use crate::{Channel, GpuBuffer, Stream};

/// The sources whose tokens take the same number of hops to reach this rank. One step handles them
/// all.
#[derive(Clone, Copy, Debug)]
pub(super) struct Stage {
    pub(super) positions: Range,
    /// Their links to parents and to children.
    pub(super) parents: Range,
    pub(super) children: Range,
}

/// The sources' trees, where they pass through this rank.
pub(super) struct Trees {
    /// This rank itself, the sources that send to it directly, and those whose tokens are
    /// forwarded.
    stages: [Stage; 3],
    links: Vec<Link>,
    first_children: Vec<u32>,
    next_hops: Vec<u32>,
}

impl Trees {
    pub(super) fn new(paths: &Paths) -> Result<Self> {
        let link = |source: usize, peer: usize| Link {
            source: source as u32,
            peer: peer as u32,
            ..Link::default()
        };
        let sources: Vec<_> =
            once(paths.me).chain(paths.sources(true)).chain(paths.sources(false)).collect();
        let mut links: Vec<_> =
            sources.iter().map(|&source| link(source, paths.parent(source))).collect();
        let (mut first_children, mut next_hops) = (vec![links.len() as u32], Vec::new());
        reserve(&mut next_hops, sources.len() * paths.size(), 0)?;
        for &source in &sources {
            let mut to_child = vec![NONE; paths.size()];
            for child in paths.children(source) {
                to_child[child] = links.len() as u32;
                links.push(link(source, child));
            }
            first_children.push(links.len() as u32);
            next_hops.extend((0..paths.size()).map(
                |holder| match paths.next_hop(source, holder) {
                    Some(child) => to_child[child],
                    None if holder == paths.me => HERE,
                    None => NONE,
                },
            ));
        }

        let forwarded = 1 + paths.sources(true).count();
        let stages = [(0, 1), (1, forwarded), (forwarded, sources.len())].map(|(start, end)| {
            let positions = Range { start: start as u32, end: end as u32 };
            let children = Range { start: first_children[start], end: first_children[end] };
            Stage {
                positions,
                parents: Range { start: positions.start.max(1), ..positions },
                children,
            }
        });
        for range in stages.iter().flat_map(|stage| [stage.parents, stage.children]) {
            assign_slots(&mut links[range.start as usize..range.end as usize], paths.size());
        }
        Ok(Self { stages, links, first_children, next_hops })
    }

    /// Where the parts of a handle's memory end, in the order of [`RouteTables`].
    pub(super) fn handle_ends(&self, plan: &ExchangePlan) -> [usize; 5] {
        let rounds = plan.max_rounds();
        let tokens = plan.paths.size() * rounds * plan.layout.chunk;
        let (routes, chunks) = (tokens * plan.layout.top_k, rounds * self.links.len());
        let mut end = 0;
        let parts = [
            routes * size_of::<Term>(),
            routes * size_of::<Route>(),
            tokens * size_of::<Reply>(),
            chunks * size_of::<RecordCounts>(),
            size_of::<u64>(),
        ];
        parts.map(|bytes| {
            end += bytes;
            end
        })
    }
}

/// Orders the chunks that one step sends to each peer, or receives from it, within that peer's
/// ring.
fn assign_slots(links: &mut [Link], ranks: usize) {
    let mut chunks = vec![0; ranks];
    for link in &mut *links {
        link.before = chunks[link.peer as usize];
        chunks[link.peer as usize] += 1;
    }
    links.iter_mut().for_each(|link| link.after = chunks[link.peer as usize] - 1 - link.before);
}

/// The device memory that an exchange holds, apart from its window.
#[derive(Debug)]
pub(super) struct Tables {
    pub(super) fixed: Fixed,
    pub(super) stages: [Stage; 3],
    pub(super) load: GpuBuffer<u64>,
    pub(super) expected: GpuBuffer<u32>,
    handle_ends: [usize; 5],
    _rest: [GpuBuffer<u8>; 2],
}

impl Tables {
    /// The bytes of device memory that [`new`](Self::new) allocates.
    pub(super) fn footprint(plan: &ExchangePlan, sizes: &Sizes, trees: &Trees) -> Result<usize> {
        let load = plan.replicas.experts() * size_of::<u64>();
        let expected = plan.paths.size() * plan.counts_stride * size_of::<u32>();
        // No allocation is smaller than a byte.
        let scratch = (sizes.kept + sizes.spilled()).max(1);
        Ok(image(plan, trees)?.0.len() + load + expected + scratch)
    }

    pub(super) fn new(
        stream: &Stream,
        plan: &ExchangePlan,
        sizes: &Sizes,
        dtype: DType,
        channel: &Channel,
    ) -> Result<Self> {
        let (ExchangePlan { layout, paths, replicas, .. }, trees) =
            (plan, Trees::new(&plan.paths)?);
        let (image, starts) = image(plan, &trees)?;
        let load = stream.zeros(replicas.experts())?;
        let expected = stream.zeros(paths.size() * plan.counts_stride)?;
        let scratch = stream.zeros::<u8>(sizes.kept + sizes.spilled())?;
        let rest = stream.upload(&image)?;
        let mut addresses = starts.map(|start| rest.address() + start as u64).into_iter();
        let mut next = || addresses.next().unwrap_or_default();
        let fixed = Fixed {
            channel: channel.descriptor(),
            first_replicas: next(),
            replicas: next(),
            local_ids: next(),
            load: load.address(),
            links: next(),
            first_children: next(),
            next_hops: next(),
            rings: next(),
            arrived: next(),
            expected: expected.address(),
            received: next(),
            starts: next(),
            dispatches: next(),
            finished_blocks: next(),
            halted: next(),
            kept: scratch.address(),
            workspaces: if sizes.spills() { scratch.address() + sizes.kept as u64 } else { 0 },
            workspace_bytes: sizes.workspace,
            slot: sizes.slot,
            mirror: sizes.window / 2,
            records_at: sizes.records_at,
            token_at: sizes.token_at,
            lone_record: layout.result(layout.plain.values / layout.hidden),
            sum_record: layout.result(size_of::<f32>()),
            rank: paths.me as u32,
            ranks: paths.size() as u32,
            experts: replicas.experts() as u32,
            local_experts: plan.local_experts.len() as u32,
            counts_stride: plan.counts_stride as u32,
            alignment: plan.alignment as u32,
            hidden: layout.hidden as u32,
            top_k: layout.top_k as u32,
            chunk: layout.chunk as u32,
            most_rounds: plan.max_rounds() as u32,
            link_count: trees.links.len() as u32,
            max_rows: plan.max_rows as u32,
            power_of_two_scales: plan.power_of_two_scales.into(),
            element: match dtype {
                DType::Bf16 => BF16,
                DType::F16 => F16,
                _ => F32,
            },
        };
        let (stages, handle_ends) = (trees.stages, trees.handle_ends(plan));
        Ok(Self { fixed, stages, load, expected, handle_ends, _rest: [rest, scratch] })
    }

    pub(super) fn handle_bytes(&self) -> usize {
        self.handle_ends[4]
    }

    /// The addresses of the routing tables in a handle's `memory`.
    pub(super) fn route_tables(&self, memory: &HandleMemory) -> RouteTables {
        let terms = memory.tables.as_ref().map_or(0, |tables| tables.address());
        let [routes, replies, record_counts, dispatch, _] =
            self.handle_ends.map(|end| terms + end as u64);
        RouteTables { terms, routes, replies, record_counts, dispatch }
    }
}

/// The tables end to end, and where each starts, in the order of [`Fixed`].
fn image(plan: &ExchangePlan, trees: &Trees) -> Result<(Vec<u8>, [usize; 13])> {
    let ExchangePlan { paths, replicas, .. } = plan;
    let rings = (0..paths.size()).map(|peer| {
        let Ring { slots, recv_start, send_start } = paths.ring(peer);
        Rings { slots, recv_start, send_start, written: 0, consumed: 0 }
    });
    let (mut image, counts) = (Vec::new(), zeros::<u32>(paths.size() * plan.counts_stride)?);
    let starts = [
        append(&mut image, &replicas.starts)?,
        append(&mut image, &replicas.picks)?,
        append(&mut image, &plan.local_experts)?,
        append(&mut image, &trees.links)?,
        append(&mut image, &trees.first_children)?,
        append(&mut image, &trees.next_hops)?,
        append(&mut image, &rings.collect::<Vec<_>>())?,
        append(&mut image, &zeros::<u64>(trees.links.len())?)?,
        append(&mut image, &counts)?,
        append(&mut image, &counts)?,
        append(&mut image, &[0u64])?,
        append(&mut image, &[0u32])?,
        append(&mut image, &[0u32])?,
    ];
    Ok((image, starts))
}

/// Adds `table` to `image`, and returns where it starts.
fn append<T: Pod>(image: &mut Vec<u8>, table: &[T]) -> Result<usize> {
    let padding = image.len().next_multiple_of(16) - image.len();
    reserve(image, padding + size_of_val(table), usize::MAX)?;
    let start = image.len() + padding;
    image.resize(start, 0);
    image.extend_from_slice(cast_slice(table));
    Ok(start)
}
