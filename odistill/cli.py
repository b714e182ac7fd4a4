"""A released import path."""

from .apps.commands import main as main
