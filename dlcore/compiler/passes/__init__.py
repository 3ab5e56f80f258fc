"""Holds the passes that rewrite a program for any backend."""
