"""Writes to, and gathers from, the FP8 caches that hold their own descales."""
