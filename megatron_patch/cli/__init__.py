"""The command line: one thin module per command, with heavy imports only when it runs."""
