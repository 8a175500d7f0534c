"""Checking and timing candidates, on a GPU or from a recording."""
