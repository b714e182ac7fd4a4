"""A released import path."""

from .llm.models import *
