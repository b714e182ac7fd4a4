"""A released import path. The code is where this line points."""

from .apps.commands import main as main
