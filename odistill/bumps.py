"""A released import path."""

from .course.bumps import *
