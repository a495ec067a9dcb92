"""Arguments and config files."""
