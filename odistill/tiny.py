"""A released import path."""

from .course.tiny import *
