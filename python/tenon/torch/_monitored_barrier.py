"""A barrier that names every rank which is missing, however short its timeout.

Each rank tells every other that it has arrived, so each knows who is missing when it times out.
"""

import time

import tenon

from ._call import OWN_TAGS


def monitored_barrier(group: tenon.Group, seconds: float) -> None:
    """Fails the group if a rank is missing, so that its late arrival passes no later barrier."""
    deadline, members = time.monotonic() + seconds, group.members
    peers = [peer for peer in range(group.size) if peer != group.rank]
    arrivals = [group.recv(bytearray(), peer, OWN_TAGS, async_op=True) for peer in peers]
    sends = [group.send(b"", peer, OWN_TAGS, async_op=True) for peer in peers]

    missing: set[int] = set()
    loss: tenon.RankFailedError | None = None
    for peer, arrival in zip(peers, arrivals, strict=True):
        try:
            try:
                arrival.wait(max(deadline - time.monotonic(), 0))
            except tenon.TimeoutError:
                # If it was a peer's time that ran out, the group has failed, and this raises.
                if not arrival.test():
                    missing.add(members[peer])
        except tenon.RankFailedError as error:
            loss = loss or error
            missing.update(error.ranks)
    if not missing:
        for send in sends:
            send.wait()
        return

    ranks = sorted(missing)
    # Scripts look for these words, which are Gloo's.
    message = f"Rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))} failed to pass "
    message += f"monitoredBarrier; {loss or 'if that is only slowness, make the timeout longer'}"
    if time.monotonic() >= deadline:
        me = members[group.rank]
        message = f"Rank {me} timed out in monitoredBarrier after {seconds:g} s: {message}"
    group._fail(message, ranks, timed_out=True)
    failure = (tenon.RankFailedError if loss else tenon.TimeoutError)(message)
    failure.ranks = tuple(ranks)
    raise failure
