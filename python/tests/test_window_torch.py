"""PyTorch's tensors in windows."""

import gc

import pytest

from ranks import Cases

torch = pytest.importorskip("torch")
cases = Cases(size=2)


@cases.each("float32", "bfloat16", "float8_e4m3fn", "int64", "bool", "complex64")
def a_view_is_a_tensor_that_puts_change(group, name):
    dtype, other = getattr(torch, name), 1 - group.rank
    window = group.window(6, 1, dtype)
    view = window.view()
    view[:2] = torch.tensor([0, 1]).to(dtype)
    window.put(other, 2, range(2))
    window.put_signal(other, 4, torch.tensor([1, 0]).to(dtype), 0, 1)
    window.wait(other, 0, 1)
    assert (view.dtype, view.tolist()) == (dtype, [0, 1, 0, 1, 1, 0])
    window.read(3, part := torch.empty(3, dtype=dtype))
    assert part.tolist() == [1, 1, 0]


@cases.add
def a_tensor_outlives_its_window_and_cannot_free_its_memory(group):
    with group.window(1 << 20, 0, torch.float32) as window:
        part = window.view()[5:].view(-1, 1).detach()
        with pytest.raises(RuntimeError, match="not resizable"):
            window.view().untyped_storage().resize_(0)
    del window
    gc.collect()
    assert part.add_(1).sum() == len(part)


@cases.add
def a_window_of_signals_has_an_empty_view(group):
    view = group.window(0, 1, torch.int8).view()
    assert (view.dtype, view.shape) == (torch.int8, (0,))


test_on_two_ranks = cases.test()
