"""A released import path."""

from .engine.comparing import *
