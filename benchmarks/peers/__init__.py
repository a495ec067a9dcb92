"""The estimators that torch_ope is compared with."""
