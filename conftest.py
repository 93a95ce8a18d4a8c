"""Without a GPU, Triton's interpreter runs its kernels. Triton reads the switch once, whoever imports it first."""

import os

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
