"""From annotation files to shards, and from shards to samples. No model is named here."""
