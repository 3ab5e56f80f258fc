"""Every primitive on every device, against the NumPy backend in float64."""
