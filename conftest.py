"""Without a GPU, Triton's interpreter runs its kernels. Triton reads the switch once, whoever imports it first."""

import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture
def one_torch_thread():
    """For many small operations, in which torch's threads would spin while other tests need the cores."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
