"""Runs a step's plan on a device."""
