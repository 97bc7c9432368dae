"""The parts of ``tools/benchmark.py``.

The peer's package is also called ``captioning``, so only ``ours`` imports that name at the top, and
only our own processes import ``ours``.
"""
