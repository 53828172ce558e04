"""Jobs that admit replacements, and jobs that merge."""

import signal

import pytest
import tenon

from ranks import run, start


def heal():
    world = tenon.connect()
    weights = b"" if world.newcomers else b"weights"
    if not world.newcomers:
        assert world.waiting() == 0 and world.grow() is None
        world.barrier()
        print("ready", flush=True)
        if world.rank == 0:
            signal.pause()
        with pytest.raises(tenon.RankFailedError):
            world.barrier()
        world = world.shrink().grow(wait=60)
    return list(world.members), world.newcomers, world.broadcast_bytes(weights, root=1)


@pytest.mark.short
def test_a_replacement_takes_rank_0s_place_and_gets_its_weights_from_a_peer():
    with start(heal, 3, secret="s") as ranks:
        assert [rank.stdout.readline() for rank in ranks] == ["ready\n"] * 3
        with ranks[0].replaced() as replacement:
            results = [rank.result() for rank in [replacement, *ranks[1:]]]
    assert results == [([0, 1, 2], [0], b"weights")] * 3


def pass_a_cache(store, is_prefill):
    world = tenon.connect()
    both = world.merge(store=store, secret="both", first=is_prefill)
    cache = both.broadcast_bytes(b"cache" if is_prefill else None)
    both.barrier()
    print(both.rank, both.size, cache.decode(), flush=True)
    if is_prefill:
        signal.pause()
    with pytest.raises(tenon.RankFailedError):
        both.barrier()
    return world.all_gather_bytes(bytes([world.rank]))


def test_two_jobs_merge_and_one_outlives_the_other(tmp_path):
    store = f"file://{tmp_path}"
    with (
        start(pass_a_cache, 1, store, True) as prefill,
        start(pass_a_cache, 2, store, False) as decode,
    ):
        lines = [rank.stdout.readline() for rank in prefill + decode]
        assert lines == [f"{rank} 3 cache\n" for rank in range(3)]
        prefill[0].kill()
        assert [rank.result() for rank in decode] == [[b"\0", b"\1"]] * 2


def pass_bad_arguments():
    world = tenon.connect()
    with pytest.raises(tenon.InvalidArgumentError, match="wait"):
        world.duplicate().grow(wait="soon")
    with pytest.raises(tenon.Error, match="store"):
        world.duplicate().merge(first=True, stoer="file:///nowhere")
    world.barrier()


def test_bad_arguments_are_errors_that_name_them():
    run(pass_bad_arguments, 2)
