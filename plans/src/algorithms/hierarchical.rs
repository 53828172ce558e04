//! Plans for several nodes, composed of one phase within each node and one between them.

use super::{Builder, Team, doubling, one, own_block, pairwise, ring, tree};
use crate::{Algorithm, Cluster, Collective};

/// As many rails as the smallest node has ranks. Rail `r` joins rank `r` of every node.
fn rail_count(cluster: &Cluster) -> usize {
    cluster.nodes().iter().map(Vec::len).min().unwrap_or(1)
}

/// An allreduce has a block for each node on each rail.
pub(super) fn blocks(cluster: &Cluster) -> usize {
    rail_count(cluster) * cluster.nodes().len()
}

/// The index of this rank's node, and the team of that node's ranks.
fn own_node(plan: &Builder, cluster: &Cluster) -> (usize, Team) {
    let mut teams = cluster.nodes().iter().enumerate();
    let own = teams.find_map(|(node, ranks)| Some((node, Team::of(ranks.iter().copied(), plan)?)));
    own.unwrap_or_else(|| (0, Team::everyone(plan)))
}

/// Allreduce, reduce-scatter and all-gather. Each block travels between nodes on one rail, around
/// a ring, so with K nodes each sends (K - 1) / K of the data in each half of an allreduce.
///
/// A ring would round a 16-bit partial result again at every hop. So a plan that widens sends each
/// straight to the node that finishes the block, which takes the same bytes.
pub(super) fn rails(mut builder: Builder, cluster: &Cluster) -> Builder {
    let plan = &mut builder;
    let (collective, nodes, rails) =
        (plan.plan_spec.collective, cluster.nodes(), rail_count(cluster));
    let (node, local) = own_node(plan, cluster);
    // The blocks that belong to `node` and cross the network on `rail`. A large node has ranks that
    // are on no rail. Their blocks are spread over the rails, whose ranks relay them.
    let rail_blocks = |node: usize, rail: usize| -> Vec<usize> {
        match collective {
            _ if rail >= rails => Vec::new(),
            Collective::AllReduce => vec![rail * nodes.len() + node],
            _ => nodes[node].iter().copied().skip(rail).step_by(rails).collect(),
        }
    };
    let within = |rail| (0..nodes.len()).flat_map(|node| rail_blocks(node, rail)).collect();
    let between = |node| rail_blocks(node, local.me);
    let rail = Team::of(nodes.iter().filter_map(|ranks| ranks.get(local.me).copied()), plan);
    let rail = rail.filter(|_| local.me < rails).map(|rail| rail.representing(nodes));
    let (me, relay) = (plan.rank, local.ranks[local.me % rails]);
    let relayed = || between(node).into_iter().filter(|&block| block != me);

    if collective == Collective::AllGather {
        relayed().for_each(|rank| plan.recv(rank, one(rank)));
        if relay == me {
            plan.copy_to_destination(one(me))
        } else {
            plan.send(relay, one(me))
        }
        plan.join();
    } else {
        pairwise::reduce_scatter(plan, &local, &within);
        match &rail {
            Some(rail) if plan.widens() => {
                pairwise::reduce_scatter(plan, rail, &between);
            }
            Some(rail) => ring::reduce_scatter(plan, rail, &between),
            None => {}
        }
        between(node).into_iter().for_each(|block| plan.finish(one(block)));
    }
    if collective == Collective::ReduceScatter {
        relayed().for_each(|rank| plan.send_and_free(rank, one(rank)));
        if relay != me {
            plan.recv(relay, one(me));
        }
    } else {
        rail.iter().for_each(|rail| ring::all_gather(plan, rail, &between));
        pairwise::all_gather(plan, &local, &within);
    }
    builder
}

/// Broadcast, reduce, barrier and small allreduce. Only one rank of each node, its leader, uses the
/// network, so the data enters or leaves each node once. The root leads its own node.
pub(super) fn leaders(mut builder: Builder, cluster: &Cluster) -> Builder {
    let plan = &mut builder;
    let (root, collective) = (plan.plan_spec.root, plan.plan_spec.collective);
    let local = own_node(plan, cluster).1.rooted_at(root);
    let leaders =
        cluster.nodes().iter().map(|ranks| if ranks.contains(&root) { root } else { ranks[0] });
    let leaders =
        Team::of(leaders, plan).map(|team| team.representing(cluster.nodes()).rooted_at(root));
    let pipelined = plan.plan_spec.algorithm == Algorithm::Hierarchical;

    if collective != Collective::Broadcast {
        tree::reduce(plan, &local, 0..1);
    }
    if let Some(leaders) = &leaders {
        match collective {
            Collective::Broadcast if pipelined => ring::chain_broadcast(plan, leaders),
            Collective::Broadcast => tree::broadcast(plan, leaders),
            Collective::Reduce if pipelined => ring::chain_reduce(plan, leaders),
            Collective::Reduce => tree::reduce(plan, leaders, 0..1),
            _ => doubling::all_reduce(plan, leaders),
        }
    }
    if collective != Collective::Reduce {
        tree::broadcast(plan, &local);
    } else if plan.rank == root {
        plan.finish(0..1);
    }
    builder
}

/// A large reduce that widens, with a block for each node but the root's. The leaders of those
/// nodes reduce a block each, and send it to the root. As in a chain, each sends as many bytes as
/// the message has, but a partial result is rounded on two hops at most.
pub(super) fn widened_reduce(mut builder: Builder, cluster: &Cluster) -> Builder {
    let plan = &mut builder;
    let (root, local) =
        (plan.plan_spec.root, own_node(plan, cluster).1.rooted_at(plan.plan_spec.root));
    let others: Vec<_> = cluster.nodes().iter().filter(|ranks| !ranks.contains(&root)).collect();
    let theirs = plan.packed(others.iter().map(|ranks| ranks.len()).sum());

    tree::reduce(plan, &local, 0..others.len());
    if let Some(leaders) = Team::of(others.iter().map(|ranks| ranks[0]), plan) {
        let leaders = leaders.representing(others.iter().copied());
        pairwise::reduce_scatter(plan, &leaders, &own_block);
        plan.convert(one(leaders.me), theirs);
        plan.send_and_free(root, one(leaders.me));
    } else if plan.rank == root {
        plan.prepare_to_reduce(std::iter::once(0..others.len()));
        for (block, ranks) in others.iter().enumerate() {
            plan.recv_reduce(ranks[0], one(block), theirs);
        }
        plan.join();
        (0..others.len()).for_each(|block| plan.finish(one(block)));
    }
    builder
}
