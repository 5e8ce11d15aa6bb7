"""Turns YAML and flags into one validated cluster plan."""
