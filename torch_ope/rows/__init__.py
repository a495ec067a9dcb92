"""The log as rows of features, and the passes that sum them into moments."""
