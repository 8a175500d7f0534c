"""Comparisons with other libraries, plots and reports."""
