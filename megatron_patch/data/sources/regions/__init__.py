"""The public region datasets. Each reader joins its files into rows of the `regions` dialect, one for each image."""
