"""The CUDA source of dlcore. This folder installs as the package `dlcore.kernels`."""
