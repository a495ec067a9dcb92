"""Feature maps φ(s, a): agents' layers, users' networks, and one-hot tables."""
