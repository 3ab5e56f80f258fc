"""Runs lowered programs on the CPU: scheduling, threads, memory and the kernel cache."""
