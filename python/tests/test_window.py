"""Windows: puts, signals, views and bad arguments, between ranks that share memory and over TCP."""

import array
import gc
import weakref

import numpy as np
import pytest
import tenon

from ranks import Cases

CULPRIT = 2
cases, over_tcp = Cases(size=3, transport="shm"), Cases(size=3, transport="tcp")
over_tcp.checks = cases.checks


def neighbours(group):
    return (group.rank + 1) % group.size, (group.rank - 1) % group.size


@cases.each("float16", "float64", "int8", "uint32", "bool", "complex128", "longdouble")
def a_put_lands_at_its_offset_in_elements(group, dtype):
    (right, left), window = neighbours(group), group.window(10, 2, np.dtype(dtype))
    assert len(window) == 10 and f"{dtype}, 2 signals" in repr(window)
    window.put(right, 3, np.arange(group.rank, group.rank + 4).astype(dtype).reshape(2, 2))
    window.put(right, 10, np.zeros(0, dtype))
    window.signal(right, 1, 2**64 - 1)
    assert window.wait(left, 1, 1) == 2**64 - 1
    assert window.wait(left, 0, 0) == window.wait(right, 1, 0) == 0

    expected = np.array([0, 0, 0, *range(left, left + 4), 0, 0, 0]).astype(dtype)
    np.testing.assert_array_equal(window.view(), expected, strict=True)
    window.read(2, part := np.ones(3, dtype))
    np.testing.assert_array_equal(part, expected[2:5])


@cases.add
def any_buffer_will_do(group):
    (right, left), window = neighbours(group), group.window(4, 1, "uint8")
    window.write(0, array.array("B", [7, 8]))
    window.put_signal(to=right, offset=2, payload=bytes([group.rank] * 2), signal=0, value=1)
    window.wait(source=left, signal=0, value=1)
    window.read(offset=0, into=(whole := bytearray(4)))
    assert list(whole) == [7, 8, left, left]


@cases.each("array", "view", "range")
def a_payload_is_free_after_the_put_or_for_a_range_the_flush(group, kind):
    (right, left), count = neighbours(group), 1 << 20
    window = group.window(2 * count, 1, np.int32)
    source = np.empty(count, np.int32) if kind == "array" else window.view()[:count]
    source[:] = np.arange(count) + group.rank
    window.put_signal(right, count, range(count) if kind == "range" else source, 0, 1)
    if kind == "range":
        window.flush()
    source[:] = -1
    window.wait(left, 0, 1)
    np.testing.assert_array_equal(window.view()[count:], np.arange(count) + left)


@cases.add
def a_view_may_overlap_what_it_is_copied_to(group):
    count = 1 << 18
    window = group.window(count + 1, 0, np.int32)
    view = window.view()
    for shift in [
        lambda: window.put(group.rank, 1, view[:-1]),
        lambda: window.put(group.rank, 1, range(count)),
        lambda: window.write(1, view[:-1]),
        lambda: window.read(0, view[1:]),
    ]:
        view[:] = np.arange(count + 1)
        shift()
        np.testing.assert_array_equal(view[1:], np.arange(count))


@cases.each("closed", "dropped")
def a_view_outlives_its_window_and_group(world, how):
    group = world.duplicate()
    window = group.window(1 << 20, 1, np.float32)
    view, gone = window.view()[5:], weakref.ref(window)
    view[:] = 3
    if how == "closed":
        window.close()
        group.close()
    del window, group
    gc.collect()
    assert gone() is None
    # If the memory had been unmapped, this would be likely to take its place.
    world.window(1 << 20, 1, np.float32).view()[:] = 9
    view += 1
    assert (view == 4).all()


@cases.add
def a_window_outlives_its_group(world):
    with world.duplicate() as group:
        window = group.window(0, 1, "float32")
    right, left = neighbours(world)
    window.signal(right, 0, 5)
    assert (window.wait(left, 0, 5), window.view().shape) == (5, (0,))


@cases.add
def a_closed_window_refuses_calls_and_ignores_puts(group):
    with group.window(4, 1, "uint8") as window:
        if group.rank == 0:
            group.barrier()
            window.put_signal(1, 0, b"late", 0, 1)
            window.flush()
    if group.rank != 0:
        group.barrier()
    window.close()
    for call in [window.flush, window.view, lambda: window.wait(0, 0, 0)]:
        with pytest.raises(tenon.InvalidArgumentError, match="window has been closed"):
            call()
    group.barrier()


@cases.add
def a_wait_that_times_out_leaves_the_window_usable(group):
    group.timeout, usual = 2, group.timeout
    (right, left), window = neighbours(group), group.window(0, 1, "uint8")
    group.timeout = usual
    with pytest.raises(tenon.TimeoutError) as caught:
        window.wait(left, 0, 1)
    assert caught.value.ranks == (left,)
    group.barrier()
    window.signal(right, 0, 1)
    assert window.wait(left, 0, 1) == 1


@cases.add
def an_exception_that_leaves_a_window_reaches_the_peers(group):
    kind = KeyError if group.rank == CULPRIT else tenon.AbortedError
    with pytest.raises(kind, match="lost"), group.window(0, 1, "uint8") as window:
        if group.rank == CULPRIT:
            raise KeyError("lost")
        window.wait(CULPRIT, 0, 1)


@cases.add
def a_bad_argument_fails_every_rank(world):
    four = np.zeros(4, np.float32)
    mistakes = {
        "`to` is rank 3, but the group has 3": lambda w: w.put(3, 0, four),
        "`to`: expected an integer": lambda w: w.signal(-1, 0, 1),
        "`source` is rank 3": lambda w: w.wait(3, 0, 1),
        "`source`: expected an integer": lambda w: w.wait(None, 0, 1),
        "4 elements from 5 on, but the window has 8": lambda w: w.put(0, 5, four),
        f"from {2**62} on": lambda w: w.write(2**62, four),
        f"from {2**64 - 1} on": lambda w: w.read(2**64 - 1, four),
        "`offset`: expected an integer": lambda w: w.put(0, 2**64, four),
        "`offset` asks for 2 elements from 7": lambda w: w.put(0, 7, range(2)),
        "`payload` asks for 9 elements": lambda w: w.put(0, 0, range(9)),
        r"range\(4, 2\), but must run upwards": lambda w: w.put(0, 0, range(4, 2)),
        r"range\(0, 4, 2\)": lambda w: w.put(0, 0, range(0, 4, 2)),
        r"range\(-1, 2\)": lambda w: w.put(0, 0, range(-1, 2)),
        "within the window": lambda w: w.put(0, 0, range(2**70)),
        "`payload` holds int32, but must hold float32": lambda w: w.put(0, 0, four.view(np.int32)),
        "`payload` is a list": lambda w: w.put_signal(0, 0, [1.0], 0, 1),
        "`elements` is not contiguous": lambda w: w.write(0, four[::2]),
        "`into` is read-only": lambda w: w.read(0, np.frombuffer(bytes(4), np.float32)),
        "`signal` is 2, but the window has 2": lambda w: w.put_signal(0, 0, four, 2, 1),
        "`signal` is 9": lambda w: w.wait(0, 9, 1),
        "`value`: expected an integer": lambda w: w.signal(0, 0, 2**64),
        "may only grow": lambda w: (w.signal(0, 1, 2), w.signal(0, 1, 1)),
    }
    for words, mistake in mistakes.items():
        window = world.duplicate().window(8, 2, np.float32)
        world.barrier()
        with pytest.raises(tenon.InvalidArgumentError, match=words) as caught:
            mistake(window) if world.rank == CULPRIT else window.wait(CULPRIT, 0, 1)
        assert caught.value.ranks == (CULPRIT,)


@cases.add
def a_bad_window_fails_every_rank(world):
    for kind, words, mistake in [
        (tenon.InvalidArgumentError, "`len`", {"len": -1}),
        (tenon.InvalidArgumentError, "`signals`", {"signals": 1.5}),
        (tenon.InvalidArgumentError, "more than memory holds", {"len": 2**63}),
        (tenon.InvalidArgumentError, "more than memory holds", {"signals": 2**63}),
        (tenon.Error, "(?i)cannot allocate", {"len": 2**58}),
        (tenon.InvalidArgumentError, "`dtype` is None", {"dtype": None}),
        (tenon.InvalidArgumentError, "`dtype`", {"dtype": np.dtype(">f4")}),
        (tenon.MismatchError, r"window\(9 . f32", {"len": 9}),
        (tenon.MismatchError, "2 signals", {"signals": 2}),
        (tenon.MismatchError, "i32", {"dtype": np.int32}),
        (tenon.MismatchError, "complex32", {"dtype": "complex32"}),
    ]:
        group, arguments = world.duplicate(), {"len": 8, "signals": 1, "dtype": "float32"}
        world.barrier()
        with pytest.raises(kind, match=words):
            group.window(**arguments | (mistake if world.rank == CULPRIT else {}))


@cases.add
def a_type_that_numpy_lacks_has_no_numpy_view(group):
    window = group.window(4, 0, "float8_e5m2")
    with pytest.raises(tenon.InvalidArgumentError, match="PyTorch `dtype`"):
        window.view()
    group.barrier()


test_in_shared_memory = cases.test()
test_over_tcp = over_tcp.test()
