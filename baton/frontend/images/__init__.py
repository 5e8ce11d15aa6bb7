"""Turns the images of a chat into tokens and pixels, before its request is placed."""
