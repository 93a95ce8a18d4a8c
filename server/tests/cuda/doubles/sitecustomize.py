"""With this folder on PYTHONPATH, a shard serves from the cuda back end on CPU tensors."""

import os
import warnings

os.environ["TRITON_INTERPRET"] = "1"  # before Triton is imported; on a machine with a GPU, nothing else sets it

from fake_runtime import FakeRuntime

from shardline.backends import selection
from shardline.backends.cuda.backend import CudaBackend


def choose_backend(options, stored, native, local_rank=None):
    dtype, cache_dtype = selection.DTYPES[options.dtype], selection.CACHE_DTYPES.get(options.kv_cache_dtype)
    return CudaBackend(FakeRuntime(), dtype, cache_dtype, options.cuda_graphs, options.deterministic)


selection.choose_backend = choose_backend
warnings.filterwarnings("ignore", category=RuntimeWarning, module="triton")
