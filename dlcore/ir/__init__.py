"""Defines the IR: values, primitive operations and elementwise formulas."""
