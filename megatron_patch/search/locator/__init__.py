"""Heads that turn the state before `[LOC]` into boxes and a heat map, on top of any chat family."""
