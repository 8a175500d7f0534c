"""Readers for the ways in which other libraries store 4-bit layers."""
