"""Where and how the process runs: devices, ranks, threads, mapped memory and compiled kernels."""
