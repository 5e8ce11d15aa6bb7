"""Turns a plan into running processes: the local and Ray launchers, supervision and changes of membership."""
