"""What all tests share: a seed for torch, and without a GPU, Triton's interpreter."""

import os

import pytest
import torch

# Triton reads the switch once, whoever imports it first.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_runtest_setup():
    """torch's seed differs in each process, and even a tiny model keeps part of its random initialization."""
    torch.manual_seed(0)


def pytest_runtest_call():
    """Again, so that a test draws the same values whether or not it was the one to build a shared fixture."""
    torch.manual_seed(0)


@pytest.fixture
def one_torch_thread():
    """For many small operations, in which torch's threads would spin while other tests need the cores."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
