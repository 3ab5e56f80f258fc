"""Runs operations eagerly, or traces them into a program that is fused, bound and replayed."""
