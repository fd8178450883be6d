"""Devices, process groups and launching."""
