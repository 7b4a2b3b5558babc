"""The Triton kernels. Only code that is about to launch one imports these, so a CPU needs no Triton.

All arithmetic is in fp32, whatever is loaded and stored, and row offsets are 64-bit.
"""
