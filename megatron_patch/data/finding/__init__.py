"""From a dataset's address to its files. `sources` reads their rows, and imports nothing from here."""
