"""What programs are made of: values, primitive operations and pointwise formulas."""
