"""A released import path."""

from .llm.models import *
from .llm.outlines import *
