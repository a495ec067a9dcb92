"""What users can set. Free of torch, so that `--help` answers at once."""
