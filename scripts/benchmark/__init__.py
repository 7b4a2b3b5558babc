"""The benchmarks: counts of FLOPs and timings of both engines, and the page that reports them."""
