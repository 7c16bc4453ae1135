"""Loggers, plots and tables."""
