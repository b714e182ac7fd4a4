"""A released import path. The code is where this line points."""

from .llm.adapters import trainable as trainable
