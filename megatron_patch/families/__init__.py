"""The built-in chat families, one folder each. Shared code imports none of them."""
