"""What `ep_implementation="tenon"` calls: experts that are spread over ranks.

The ranks of a tensor-parallel group hold the same batch. Each computes a part of the output, and
one allreduce sums the parts. If those ranks hold all the experts, a rank's part is what its own
experts give, and no token travels. Otherwise its part is a share of the tokens, which it sends to
their experts through an exchange.
"""

# ruff: noqa: ANN401 (autograd's contexts and transformers' modules have no useful type)

from __future__ import annotations

import weakref
from array import array
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import PrefixStore
from torch.distributed.device_mesh import DeviceMesh
from transformers.distributed.expert_parallel import EPImplementation

import tenon
from tenon import _arrays
from tenon.ep import Exchange
from tenon.torch._moe import Share
from tenon.torch._operations import Operations
from tenon.torch._options import connect

from ._experts import Block, not_covered, uncompiled

# The tokens of the smallest exchange, which is in low-latency mode, and the step to the next.
_FEWEST_TOKENS, _GROWTH = 128, 8


class ExpertParallel(EPImplementation):
    """It runs Tenon's experts, whatever `experts_implementation` says."""

    def __init__(self, experts: Any, ep_mesh: DeviceMesh, tp_mesh: DeviceMesh) -> None:
        super().__init__(experts, ep_mesh, tp_mesh)
        if ep_mesh.device_type != "cpu":
            problem = f"their mesh is on the device {ep_mesh.device_type}"
            raise not_covered(experts, problem, "hide the accelerator from PyTorch")
        self._module = experts
        # An id that equals the number of experts means none.
        local, total = experts.num_experts, ep_mesh.size() * experts.num_experts
        self._own = Share(ep_mesh.get_local_rank() * local, local, total)
        self._all = Share(0, total, total)
        self._same_batch = _Peers.of(tp_mesh).group if tp_mesh.size() > 1 else None
        self._owners = None if self.shares_batch else _Peers.of(ep_mesh)

    @uncompiled
    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        tokens, ids, weights = hidden_states, top_k_index, top_k_weights
        block, group = Block(self._module), self._same_batch
        if group is not None and _arrays.is_tracked(tokens, weights):
            tokens, weights = _share(group, tokens, weights)
        if self._owners is None:
            part = block(tokens, ids, weights, self._own)
        else:
            part = self._exchanged(self._owners, block, tokens, ids, weights)
        if group is None:
            return part
        if part.requires_grad:
            return _sum(group, part)
        group.all_reduce(part)
        return part

    def _exchanged(
        self, owners: _Peers, block: Block, tokens: Tensor, ids: Tensor, weights: Tensor
    ) -> Tensor:
        count, hidden = tokens.shape
        exchange = owners.exchange(count, hidden, self._all.experts, ids.shape[1], block.dtype)
        with exchange._checking("dispatch"):
            ids = self._all.local_ids(ids)
        if (group := self._same_batch) is not None:
            ids[: count * group.rank // group.size] = -1
            ids[count * (group.rank + 1) // group.size :] = -1
        return block(tokens, ids, weights, self._all, exchange)


class _Peers:
    """The ranks of one of PyTorch's process groups, and the exchanges that all layers share."""

    def __init__(self, group: tenon.Group) -> None:
        self.group = group
        self._exchanges: dict[tuple[object, ...], Exchange] = {}

    @classmethod
    def of(cls, mesh: DeviceMesh) -> _Peers:
        ranks = mesh.get_group()
        if ranks not in _peers:
            _peers[ranks] = cls(_group_of(ranks))
        return _peers[ranks]

    def exchange(
        self, tokens: int, hidden: int, experts: int, top_k: int, dtype: torch.dtype
    ) -> Exchange:
        """An exchange with room for the rank that has the most `tokens`. All ranks call this."""
        most = array("q", [tokens])
        self.group.all_reduce(most, "max")
        room = _FEWEST_TOKENS
        while room < most[0]:
            room *= _GROWTH
        key = (room, hidden, experts, top_k, dtype)
        if key not in self._exchanges:
            self._exchanges[key] = Exchange(
                self.group,
                hidden=hidden,
                experts=experts,
                top_k=top_k,
                max_tokens=room,
                dtype=dtype,
            )
        return self._exchanges[key]


# They last as long as the process group. If they went with the last model that used them, one rank
# might connect again for the next model while another had yet to collect its garbage.
_peers: weakref.WeakKeyDictionary[dist.ProcessGroup, _Peers] = weakref.WeakKeyDictionary()


def _group_of(ranks: dist.ProcessGroup) -> tenon.Group:
    """Tenon's group behind `ranks`, or if they have another back end, a new one of those ranks."""
    backend: Any = (
        ranks if isinstance(ranks, Operations) else ranks._get_backend(torch.device("cpu"))
    )
    if isinstance(backend, Operations):
        return backend._group
    timeout = getattr(getattr(backend, "options", None), "_timeout", dist.default_pg_timeout)
    store = PrefixStore("tenon.transformers", ranks.get_group_store())
    return connect(store, ranks.rank(), ranks.size(), timeout, {})


class _Share(torch.autograd.Function):
    """Marks inputs that all ranks hold, and for which each will get only a part of the gradient."""

    @staticmethod
    def forward(ctx: Any, group: tenon.Group, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.group = group
        return inputs

    @staticmethod
    def backward(ctx: Any, *parts: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(_sum(ctx.group, part) for part in parts)


class _Sum(torch.autograd.Function):
    """Sums the ranks' parts. All then compute the same loss, so each has the whole gradient."""

    @staticmethod
    def forward(ctx: Any, group: tenon.Group, part: Tensor) -> Tensor:
        total = part.clone(memory_format=torch.contiguous_format)
        group.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, grad


_share: Callable[..., tuple[Tensor, Tensor]] = _Share.apply
_sum: Callable[..., Tensor] = _Sum.apply
