"""The cpu back end: Rust kernels, recorded once and replayed in one call a step."""
