"""A released import path. The code is where this line points."""

from .llm.models import *
from .llm.outlines import *
