"""Passes that rewrite a program for any backend."""
