"""Readers of data sets, and the cache of decoded images."""
