"""`make gpu-check`: everything that only a real GPU can show, in one run."""
