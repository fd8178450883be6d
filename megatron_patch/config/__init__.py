"""The typed run configuration and its validation."""
