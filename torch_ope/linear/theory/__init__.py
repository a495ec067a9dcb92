"""The parts of the paper that no job runs: its other algorithms, and examples with exact values."""
