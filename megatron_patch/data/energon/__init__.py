"""Where this package meets Energon."""
