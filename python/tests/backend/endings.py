"""Ways for a job to end, other than by `destroy_process_group`."""

import os
import signal
import sys
from datetime import timedelta

import tenon.torch  # noqa: F401
import torch
import torch.distributed as dist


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
