import pytest

import stand_in


@pytest.fixture
def on_the_stand_in(monkeypatch):
    """Has the ranks that a test starts use the stand-in CUDA driver."""
    for name, value in stand_in.environment().items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def pytorch_on_the_stand_in(monkeypatch, _pytorch_environment):
    """The same, for ranks that use PyTorch's CUDA tensors."""
    for name, value in _pytorch_environment.items():
        monkeypatch.setenv(name, value)


@pytest.fixture(scope="session")
def _pytorch_environment(tmp_path_factory):
    return stand_in.pytorch_environment(tmp_path_factory.mktemp("stand_in"))
