"""A released import path. The code is where this line points."""

from .course.exercises import print_verdict

check = print_verdict
