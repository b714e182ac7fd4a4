"""A released import path."""

from .llm.adapters import trainable as trainable
