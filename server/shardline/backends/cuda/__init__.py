"""The cuda back end: FlashInfer, cuBLAS and Triton, with CUDA graphs. Only `runtime.py` needs a GPU."""
