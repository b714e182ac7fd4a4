"""A released import path."""

from .views.figures import panels as panels
