"""Only for loading old pickles."""
