"""Evaluating models, and checking a run before it starts"""
