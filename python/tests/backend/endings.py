"""Ways for a job to end, other than by `destroy_process_group`."""

import gc
import os
import signal
import sys
from datetime import timedelta

import pytest
import tenon.torch
import torch
import torch.distributed as dist
import torch.distributed.distributed_c10d as c10d


def kill():
    """Rank 1 dies in a backward pass. The others report that, and leave the next error uncaught."""
    spare = dist.new_group()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    loss = model(torch.ones(4)).sum()
    # Its peers may not have finished making the model otherwise.
    if dist.get_rank() == 1:
        dist.recv(torch.ones(1), 0)
        dist.recv(torch.ones(1), 2)
        loss.register_hook(lambda _: os.kill(os.getpid(), signal.SIGKILL))
    else:
        dist.send(torch.ones(1), 1)
    try:
        loss.backward()
    except RuntimeError as error:
        print("backward:", error, file=sys.stderr)
    dist.all_reduce(torch.ones(4), group=spare)


def shrink():
    """Rank 1 dies. The others shrink the default group, and go on in it and in a group of it."""
    dist.new_group()
    dist.barrier()
    if dist.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(tenon.RankFailedError) as caught:
        dist.all_reduce(torch.ones(1))
    dist.shrink_group(list(caught.value.ranks), shrink_flags=getattr(c10d, sys.argv[2]))
    for group in None, dist.new_group():
        dist.all_reduce(total := torch.tensor(dist.get_rank() + 1), group=group)
        assert total == 3
    dist.destroy_process_group()


def debug():
    """Under TORCH_DISTRIBUTED_DEBUG=DETAIL, shapes must agree as well as lengths."""
    gc.collect()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    model(torch.ones(4)).sum().backward()
    for group in None, dist.new_group():
        dist.all_reduce(total := torch.tensor(1), group=group)
        assert total == 2
    with pytest.raises(RuntimeError, match="mismatch between collectives"):
        dist.all_reduce(torch.ones([(2, 3), (3, 2)][dist.get_rank()]))
    dist.destroy_process_group()


def leave():
    """Each rank exits with futures of a receive and a collective that will never be matched."""
    groups = [dist.new_group(), dist.new_group()]
    dist.irecv(torch.ones(1)).get_future()
    dist.all_reduce(torch.ones(1), group=groups[dist.get_rank()], async_op=True).get_future()


def restart():
    """The second attempt finds the keys of the first in the agent's store."""
    attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
    dist.all_reduce(total := torch.tensor(1))
    os.write(1, f"attempt {attempt} sums to {total}\n".encode())
    sys.exit(attempt == "0")


# Longer than the tests wait, so no ending can rest on it.
dist.init_process_group("tenon", timeout=timedelta(minutes=10))
globals()[sys.argv[1]]()
