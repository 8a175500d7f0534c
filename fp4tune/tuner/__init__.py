"""Searching for the fastest correct config."""
