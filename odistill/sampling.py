"""A released import path."""

from .engine.sampling import *
