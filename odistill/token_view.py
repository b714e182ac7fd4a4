"""A released import path."""

from .views.trace import *
