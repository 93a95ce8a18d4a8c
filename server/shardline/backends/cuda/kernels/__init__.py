"""Triton kernels, each with the function that launches it.

A model's sizes are compile-time constants and a step's counts are never specialized on, so that warm-up meets every
variant, and a row's arithmetic is the same in any batch.
"""
