"""Training the feature network."""
