"""Running operations: at once, or recorded into a program that is fused, bound and replayed."""
