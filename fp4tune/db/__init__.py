"""The store of winners and trials."""
