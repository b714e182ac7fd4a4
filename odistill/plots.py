"""A released import path. The code is where this line points."""

from .views.figures import panels as panels
