"""`groupwise convert`: from a recipe of TRL, open-r1 or verl to a config."""

from groupwise.services.convert.command import convert

__all__ = ["convert"]
