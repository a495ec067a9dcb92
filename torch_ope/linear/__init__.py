"""The estimator of Duan & Wang (2020): tensors in, tensors out."""
